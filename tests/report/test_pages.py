"""Tests of the HTML pages and CSV tables. The page tests need headless Chromium."""

import csv
import shutil

import pytest

import cucssod
from cucssod.data.dataset import Category
from cucssod.engine.run_directory import RunDirectory
from cucssod.inference.model_file import load_detector, save_model
from tests.helpers import CPU, LOW_THRESHOLD_SETTINGS, TINY, TINY_MASKS, read_json, write_json

CLASS_NAMES = ["<script>alert(1)</script>", "=1+1", '"><img src=x onerror=alert(1)>', "自転車 " + "long" * 20]


@pytest.fixture(scope="module")
def report_directory(trained, segmenter, shapes, drawn_masks, tmp_path_factory):
    """Return a directory of reports whose class names and file names look like markup and formulas."""
    root, (detector, metadata) = tmp_path_factory.mktemp("reports"), load_detector(RunDirectory(trained.run).model)
    classes = [Category(category.id, name) for category, name in zip(metadata.classes, CLASS_NAMES, strict=True)]
    save_model(model := root / "model.safetensors", detector, metadata.model_copy(update={"classes": classes}))
    coco = read_json(shapes.val) | {"categories": [category._asdict() for category in classes], "cucssod": None}
    for image in coco["images"]:
        image["file_name"] = shutil.copy(
            shapes.root / "val" / image["file_name"], root / f"=a&lt;'{image['id']}.jpg"
        ).name
    coco["annotations"] = coco["annotations"][8:]  # guarantees errors to show, even for a perfect model
    data = write_json(root / "data.json", coco)
    cucssod.train(
        data, shapes.pool, val=data, init=model, out=root / "run", steps=30, settings=LOW_THRESHOLD_SETTINGS, **TINY
    )
    cucssod.compare([model, root / "run"], data, out=root, **CPU)
    cucssod.uncertainty(model, data, out=root, select=4, **CPU)

    masks = shutil.copytree(drawn_masks / "val", root / "masks-data")
    (masks / "classes.txt").write_text("\n".join(["background", *CLASS_NAMES]), encoding="utf-8")
    cucssod.train(masks, shapes.pool, val=masks, init=segmenter.run, out=root / "masks", steps=12, **TINY_MASKS)
    cucssod.uncertainty(
        root / "masks", shutil.copytree(masks / "images", root / "=pool"), out=root / "masks", select=2, **CPU
    )
    return root


@pytest.mark.parametrize("width", [1280, 375])
@pytest.mark.parametrize(
    "name", ["run/report.html", "evaluation.html", "review.html", "masks/report.html", "masks/review.html"]
)
@pytest.mark.slow
def test_page_is_self_contained_fits_viewport_and_escapes_names(name, width, report_directory, browser):
    page, events = browser.new_page(viewport={"width": width, "height": 800}), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, events.append)
    page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
    page.goto(url := (report_directory / name).as_uri())
    assert events == [url]
    assert all(
        text in page.text_content("body") for text in (["=pool"] if name == "masks/review.html" else CLASS_NAMES)
    )
    assert page.locator("figure image, .card img").count() > 0 and page.locator("img[onerror]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.slow
def test_review_page_filters_by_class_and_sorts(report_directory, browser):
    page = browser.new_page()
    page.goto((report_directory / "review.html").as_uri())
    crops = page.locator("#boxes .card")
    crop_count = crops.count()
    page.select_option("#class", label="=1+1")
    page.select_option("#order", label="Lowest score")
    captions = [text.split() for text in crops.locator(".caption").all_text_contents()]
    assert 1 < len(captions) < crop_count and {words[0] for words in captions} == {"=1+1"}
    assert [words[1] for words in captions] == sorted(words[1] for words in captions)


@pytest.mark.parametrize("name", ["images.csv", "boxes.csv", "label-errors.csv"])
def test_csv_cells_escape_formulas(name, report_directory):
    with (report_directory / name).open(encoding="utf-8") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert any(cell.startswith("'=") for cell in cells) and not any(cell.startswith("=") for cell in cells)
