"""Reviewing boxes in Chromium. The predictions are constructed, so that every downloaded box is known."""

from dataclasses import replace

import numpy as np
import pytest

import cucssod
from cucssod.data.dataset import Annotations, Category
from cucssod.data.locate import locate_images
from cucssod.data.read import read_labeled, read_unlabeled
from cucssod.metrics.label_quality import match_predictions
from cucssod.metrics.uncertainty import assess_uncertainty
from cucssod.report.review_page import write_review_page
from tests.helpers import SMALL_BATCH, TINY, draw_scene

pytestmark = pytest.mark.slow
CLASSES = [Category(0, "cat"), Category(5, "</script><img src=x onerror=alert(1)>"), Category(9, "自転車")]
FILE_NAMES = ["a/0.jpg", "b/0.jpg", "b/é &1.jpg"]
SIZE = (200, 100)
PREDICTIONS = [  # image, label, xywh, score
    (0, 0, [10, 10, 40, 40], 0.9),
    (0, 0, [60, 10, 40, 40], 0.8),
    (0, 1, [110, 10, 40, 40], 0.7),
    (0, 2, [10, 60, 30, 30], 0.6),
    (0, 2, [50, 60, 30, 30], 0.3),
    (1, 1, [20, 20, 60, 60], 0.9),
    (2, 2, [20, 20, 60, 60], 0.9),
]


@pytest.fixture
def predictions(tmp_path):
    for seed, name in enumerate(FILE_NAMES):
        (path := tmp_path / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        draw_scene(seed, SIZE).save(path)
    image, label, xywh, score = zip(*PREDICTIONS, strict=True)
    uncertainties = dict.fromkeys(("uncertainty", "box_uncertainty"), np.linspace(0.1, 0.2, len(score)))
    boxes = Annotations.from_columns(image, label, xywh, score=score, **uncertainties)
    return replace(locate_images(read_unlabeled(tmp_path / "images")), classes=CLASSES, boxes=boxes)


@pytest.fixture
def open_page(browser, predictions, tmp_path):
    """Return a function that writes and opens the page. The test fails on any script error or dialog."""
    errors = []

    def open_page(labels=None, init_script="", **options):
        ground_truth = labels and replace(predictions, boxes=labels)
        assessment = labels and assess_uncertainty(match_predictions(ground_truth, predictions.boxes))
        write_review_page(path := tmp_path / "out" / "review.html", predictions, np.arange(3), ground_truth, assessment)
        page = browser.new_page(**options)
        for event in ("console", "pageerror", "dialog"):
            page.on(event, errors.append)
        page.add_init_script(init_script)
        page.goto(path.as_uri())
        return page

    yield open_page
    assert errors == []


def to_screen(page, x, y):
    bounds = page.locator("#viewport img").bounding_box()
    return bounds["x"] + x * bounds["width"] / SIZE[0], bounds["y"] + y * bounds["height"] / SIZE[1]


def drag_mouse(page, start, end):
    page.mouse.move(*to_screen(page, *start))
    page.mouse.down()
    page.mouse.move(*to_screen(page, *end), steps=2)
    page.mouse.up()


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def download_labels(page, button, directory):
    with page.expect_download() as download:
        page.click(button)
    download.value.save_as(path := directory / "elsewhere" / "Downloads" / download.value.suggested_filename)
    return path


def list_boxes(path):
    """Return the file name, the class index and the rounded xywh of each box, as `train` reads them."""
    dataset = locate_images(read_labeled(path))
    assert dataset.classes == CLASSES and not dataset.pseudo_labeled
    columns = zip(dataset.boxes.image, dataset.boxes.label.tolist(), dataset.boxes.xywh.round().tolist(), strict=True)
    return [(dataset.file_names[image], label, xywh) for image, label, xywh in columns]


def test_decisions_survive_a_reload_and_are_trained_on(open_page, predictions, tmp_path):
    page = open_page()
    page.locator("#page-score").fill("0.5")
    page.locator("#selected .card").first.click()
    press_keys(page, "a", "r", "3")  # each decision selects the next pending box
    drag_mouse(page, (150, 50), (160, 55))  # the corner of the relabelled box
    press_keys(page, "d", "2")
    page.mouse.move(*to_screen(page, 140, 75))
    page.mouse.wheel(0, -200)
    page.wait_for_function("document.querySelector('#viewport img').offsetWidth > innerWidth")
    drag_mouse(page, (170, 90), (120, 70))
    drag_mouse(page, (100, 60), (110, 90))
    press_keys(page, "u", "f")  # finishing accepts the box of score 0.6, and opens the second image
    page.click("[data-action=rejectBox]")
    page.reload()
    assert page.locator("#selected .card.finished").count() == 1 and page.input_value("#page-score") == "0.5"
    page.locator("#selected .card").nth(1).click()
    press_keys(page, "f", "Escape")

    path = download_labels(page, "#download", tmp_path)
    expected = [(0, [10, 10, 40, 40]), (2, [110, 10, 50, 45]), (2, [10, 60, 30, 30]), (1, [120, 70, 50, 20])]
    assert list_boxes(path) == [("a/0.jpg", *box) for box in expected]
    assert locate_images(read_labeled(path)).paths == predictions.paths[:2]
    result = cucssod.train(path, out=tmp_path / "run", val="none", steps=2, settings=SMALL_BATCH, **TINY)
    assert result.steps == 2 and cucssod.load(result.run).classes == [category.name for category in CLASSES]


def test_touch_selects_moves_and_zooms(open_page, tmp_path):
    page = open_page(viewport={"width": 375, "height": 700}, has_touch=True, is_mobile=True)
    session = page.context.new_cdp_session(page)

    def drag_fingers(*paths):
        steps = [[{"x": x, "y": y} for x, y in (to_screen(page, *path[i]) for path in paths)] for i in (0, 1)]
        for event, points in zip(("touchStart", "touchMove", "touchEnd"), [*steps, []], strict=True):
            session.send("Input.dispatchTouchEvent", {"type": event, "touchPoints": points})

    page.locator("#selected .card").nth(1).tap()
    page.touchscreen.tap(*to_screen(page, 150, 50))
    assert page.locator("#viewport .focused").count() == 0
    page.touchscreen.tap(*to_screen(page, 50, 50))
    drag_fingers([(50, 50), (80, 60)])
    width = page.locator("#viewport img").bounding_box()["width"]
    drag_fingers([(120, 50), (100, 50)], [(160, 50), (180, 50)])
    assert page.locator("#viewport img").bounding_box()["width"] == pytest.approx(2 * width, rel=0.02)
    page.locator("[data-action=finishImage]").tap()
    page.locator("[data-action=close]").tap()
    assert list_boxes(download_labels(page, "#download", tmp_path)) == [("b/0.jpg", 1, [50, 30, 60, 60])]


def test_label_error_is_shown_in_context_and_corrected(open_page, predictions, tmp_path):
    # The second label has the wrong class, and the last one is a crowd.
    labels = replace(predictions.boxes, label=np.array([0, 2, 1, 2, 2, 1, 2]), crowd=np.arange(7) == 6)
    page = open_page(labels)
    card = page.locator("#label-errors .card")
    assert page.locator("#weak-model").count() == 0 and card.text_content().count("wrong class") == 1
    assert card.locator(".box.accepted").count() == 4 and card.locator(".box.pending").count() == 1
    card.click()
    press_keys(page, "a", "f")
    path = download_labels(page, "#download-all", tmp_path)
    assert sorted(list_boxes(path)) == sorted((FILE_NAMES[image], label, xywh) for image, label, xywh, _ in PREDICTIONS)
    assert read_labeled(path).boxes.crowd.tolist() == labels.crowd.tolist()


def test_weak_model_and_unavailable_storage_are_reported(open_page, predictions):
    labels = replace(predictions.boxes, label=(predictions.boxes.label + 1) % 3)
    page = open_page(labels, "Storage.prototype.setItem = () => { throw new DOMException('quota') }")
    assert "too weak" in page.text_content("#weak-model") and not page.locator("#label-errors").is_visible()
    page.locator("#selected .card").first.click()
    assert page.locator(".storage-warning:visible").count() == 0
    press_keys(page, "f")
    assert page.locator("dialog .storage-warning").is_visible()
