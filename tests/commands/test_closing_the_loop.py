"""Labels for other tools, the next images to label, predictions and the exported model."""

import csv
import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from PIL import Image

import cucssod
from cucssod.data.images import read_image, rotate_boxes_upright
from cucssod.data.locate import locate_images
from cucssod.data.read import read_labeled
from cucssod.engine.run_directory import RunDirectory
from cucssod.files import replace_directory_atomically
from cucssod.inference.model_file import load_detector, save_model
from cucssod.models.build import build_detector
from tests.helpers import CPU, ROOT, read_json, write_json, write_mosaic_dataset
from tests.onnx_runtimes import each_runtime, open_runtime


def group_boxes_by_image(path, images=()):
    dataset = locate_images(read_labeled(path, images=images), images)
    names = [
        [dataset.class_names[label] for label in dataset.get_image_boxes(row).label] for row in range(len(dataset))
    ]
    return [name.rpartition("/")[2] for name in dataset.paths], names, dataset.boxes.xywh


@pytest.mark.parametrize(("format", "name"), [("yolo", "out"), ("cvat", "out.json"), ("label-studio", "out.json")])
def test_each_format_reads_back_as_the_same_boxes(format, name, trained, shapes, tmp_path):
    shutil.copytree(shapes.pool, pool := tmp_path / "größe & 50% ?")
    expected = group_boxes_by_image(cucssod.pseudolabel(trained.run, pool, out=tmp_path / "coco.json", **CPU).out)
    predictions = group_boxes_by_image(
        cucssod.pseudolabel(trained.run, pool, out=tmp_path / name, format=format, **CPU).out
    )
    assert predictions[:2] == expected[:2] and len(predictions[2]) > 20
    np.testing.assert_allclose(predictions[2], expected[2], atol=0.01)
    assert read_labeled(tmp_path / name).pseudo_labeled


def test_output_meets_each_labeling_tools_constraints(trained, shapes, tmp_path):
    cvat = read_json(cucssod.pseudolabel(trained.run, shapes.pool, out=tmp_path / "a.json", format="cvat", **CPU).out)
    assert [category["id"] for category in cvat["categories"]] == [1, 2, 3, 4]
    declared = {attribute["name"] for attribute in read_json(tmp_path / "a.labels.json")[0]["attributes"]}
    assert "score" not in declared  # CVAT would export it on a person's boxes too
    assert all(box["segmentation"] == [] and set(box["attributes"]) == declared for box in cvat["annotations"])

    cucssod.pseudolabel(trained.run, shapes.pool, out=tmp_path / "b.json", format="label-studio", **CPU)
    tasks, config = read_json(tmp_path / "b.json"), ElementTree.parse(tmp_path / "b.config.xml")
    assert tasks[0]["data"] == {"image": "/data/local-files/?d=pool/0001.jpg"}
    regions = [region for task in tasks for (prediction,) in [task["predictions"]] for region in prediction["result"]]
    assert len({region["id"] for region in regions}) == len(regions) > len(tasks)
    assert {r["value"]["rectanglelabels"][0] for r in regions} == {label.get("value") for label in config.iter("Label")}


def test_label_studios_corrections_are_read_and_untouched_tasks_are_not_background(tmp_path):
    def build_annotation(updated, **value):
        region = {"type": "rectanglelabels", "original_width": 640, "original_height": 480, "value": value}
        return {"updated_at": updated, "result": [region, {"type": "choices", "value": {"choices": ["day"]}}]}

    box = {"x": 10, "y": 25, "width": 50, "height": 50, "rectanglelabels": ["helmet"]}
    tasks = [
        {
            "data": {"image": "/data/upload/1/a.jpg"},
            "annotations": [build_annotation("2", **box), build_annotation("1", **box | {"x": 0})],
        },
        {
            "data": {"image": "b.jpg"},
            "annotations": [build_annotation("1", **box | {"x": 50, "rotation": 90})],
            "predictions": [7],
        },
        {"data": {"image": "c.jpg"}, "annotations": [], "predictions": [build_annotation("1", **box)]},
    ]
    dataset = read_labeled(write_json(tmp_path / "export.json", tasks))
    assert len(dataset) == 2
    np.testing.assert_allclose(dataset.boxes.xywh, [[64, 120, 320, 240], [80, 120, 240, 320]])


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_on_stored_pixels_follow_their_objects_upright(orientation, tmp_path):
    pixels, exif = np.zeros((40, 60, 3), np.uint8), Image.Exif()
    pixels[4:12, 10:30], exif[0x0112] = 255, orientation
    Image.fromarray(pixels).save(path := str(tmp_path / "a.png"), exif=exif)
    size, (box,) = rotate_boxes_upright(path, [60, 40], np.array([[10.0, 4, 20, 8]]))
    ys, xs = np.nonzero(read_image(path, size)[..., 0])
    assert (size, box.tolist()) == ([40, 60], [xs.min(), ys.min(), np.ptp(xs) + 1, np.ptp(ys) + 1])


def test_directory_is_replaced_only_if_unmodified(trained, shapes, tmp_path):
    def write_labels(**options):
        return cucssod.pseudolabel(trained.run, shapes.pool, out=tmp_path / "yolo", format="yolo", **CPU, **options)

    write_labels()
    with pytest.raises(cucssod.InputError, match="--overwrite"):
        write_labels()
    write_labels(overwrite=True)
    (corrected := tmp_path / "yolo" / "labels" / "0001.txt").write_text("0 0.5 0.5 0.1 0.1\n")
    with pytest.raises(cucssod.InputError, match=r"0001\.txt was added or changed"):
        write_labels(overwrite=True)
    assert corrected.read_text() == "0 0.5 0.5 0.1 0.1\n" and [path.name for path in tmp_path.iterdir()] == ["yolo"]


@pytest.mark.parametrize("min_precision", [None, 0.8])
def test_expected_precision_matches_the_written_labels(min_precision, trained, shapes, tmp_path):
    options = {"out": tmp_path / "labels.json", "val": shapes.val, "min_precision": min_precision}
    result = cucssod.pseudolabel(trained.run, shapes.val, **options, **CPU)
    quality = cucssod.evaluate(result.out, shapes.val).label_quality
    assert (result.expected_precision, result.expected_recall) == pytest.approx((quality.precision, quality.recall))
    assert quality.precision >= (min_precision or 0.5)
    with pytest.raises(cucssod.InputError, match="No threshold"):
        cucssod.pseudolabel(trained.run, shapes.val, overwrite=True, **options | {"min_precision": 0.999}, **CPU)


def test_selected_images_are_copied_and_have_no_labels_yet(trained, shapes, tmp_path):
    coco = read_json(shapes.labeled)
    coco["annotations"] = [box for box in coco["annotations"] if box["image_id"] <= 15]
    options = {"out": tmp_path, "select": 6, "images": shapes.root / "labeled"}
    result = cucssod.uncertainty(trained.run, write_json(tmp_path / "some.json", coco), **options, **CPU)
    assert len(set(result.selected)) == 6 and min(result.selected) > "0015.jpg"
    assert [image["file_name"] for image in read_json(tmp_path / "selected.json")["images"]] == result.selected
    for name in result.selected:
        assert (tmp_path / "selected" / name).read_bytes() == (shapes.root / "labeled" / name).read_bytes()


def test_excluded_images_are_not_selected_and_no_stale_selection_stays(trained, shapes, tmp_path):
    (done := tmp_path / "done").mkdir()
    for path in sorted(shapes.pool.iterdir())[4:]:
        shutil.copy(path, done / f"copy of {path.name}")
    options = {"out": tmp_path / "review", "overwrite": True, **CPU}
    selected = cucssod.uncertainty(trained.run, shapes.pool, select=9, exclude=done, **options).selected
    assert sorted(selected) == [f"000{number}.jpg" for number in range(1, 5)]
    cucssod.uncertainty(trained.run, done, **options)
    assert not list((tmp_path / "review").glob("selected*"))


def test_directory_modified_during_replacement_is_preserved(tmp_path):
    with pytest.raises(cucssod.RunError, match="meanwhile"), replace_directory_atomically(tmp_path / "out") as scratch:
        (scratch / "new.txt").touch()
        (tmp_path / "out").mkdir()
        (tmp_path / "out" / "mine.txt").touch()
    assert (tmp_path / "out" / "mine.txt").exists() and (scratch / "new.txt").exists()


def test_injected_label_errors_rank_first(trained, shapes, tmp_path):
    coco = read_json(shapes.labeled)
    removed, changed = coco["annotations"][:12:3], coco["annotations"][20:32:3]
    coco["annotations"] = [box for box in coco["annotations"] if box not in removed]
    for box in changed:
        box["category_id"] = 0 if box["category_id"] else 5
    data = write_json(tmp_path / "planted.json", coco)
    result = cucssod.uncertainty(trained.run, data, out=tmp_path, images=shapes.root / "labeled", **CPU)
    with (tmp_path / "label-errors.csv").open(encoding="utf-8") as file:
        first = list(csv.DictReader(file))[:10]
    assert (
        len({int(row["label_id"]) for row in first if row["cause"] == "wrong class"} & {b["id"] for b in changed}) >= 3
    )
    assert sum(row["cause"] == "missing label" for row in first) >= 3
    assert set(result.auroc) == {"score", "cuc", "jitter", "score_and_cuc"}


def test_predict_and_load_agree_for_every_image_type(trained, shapes, tmp_path):
    (source_images := tmp_path / "photos" / "day").mkdir(parents=True)
    Image.open(shapes.pool / "0001.jpg").resize((200, 150)).save(path := source_images / "a.png")
    shutil.copy(shapes.pool / "0002.jpg", source_images / "a.jpg")
    result = cucssod.predict(trained.run, source_images.parent, out=tmp_path / "out", **CPU)
    assert sorted(path.name for path in result.drawings.glob("*.jpg")) == ["a-2.jpg", "a.jpg"]
    expected = [box for box in read_json(result.predictions)["annotations"] if box["image_id"] == 2]
    assert cucssod.predict(trained.run, path, out=tmp_path / "one", **CPU).boxes == len(expected) > 0

    model = cucssod.load(RunDirectory(trained.run).model, **CPU)
    for image in (path, str(path), Image.open(path), np.asarray(Image.open(path).convert("RGBA"))):
        predictions = model(image)
        np.testing.assert_allclose(predictions.boxes[:, :2], [box["bbox"][:2] for box in expected], atol=0.02)
        np.testing.assert_allclose(predictions.uncertainties, [box["uncertainty"] for box in expected], atol=1e-5)
        assert set(predictions.names) <= set(model.classes)


def test_eval_reports_mean_and_deviation_of_repeated_runs(train, trained, shapes, cli):
    runs = [train(f"seed {seed}", unlabeled=(), init=trained.run, seed=seed, steps=5).run for seed in range(2)]
    result = json.loads(cli("eval", *runs, trained.run, shapes.val, "--json").stdout)
    maps = [result["runs"][str(run)]["map"] for run in runs]
    first, second = result["groups"]
    assert (first["name"], first["runs"], second["deviation"]) == ("supervised, 40 labelled", 2, None)
    assert (first["mean"], first["deviation"]) == pytest.approx((np.mean(maps), np.std(maps, ddof=1)))


def save_modified_model(trained, path, **changes):
    detector, metadata = load_detector(RunDirectory(trained.run).model)
    metadata = metadata.model_copy(
        update={key: getattr(metadata, key).model_copy(update=new) for key, new in changes.items()}
    )
    (model_copy := build_detector(metadata.model, len(metadata.classes))).load_state_dict(detector.state_dict())
    save_model(path, model_copy, metadata)
    return path


@pytest.fixture(scope="module")
def dynamic_export(trained, tmp_path_factory):
    return cucssod.export(trained.run, out=tmp_path_factory.mktemp("export") / "model.onnx").out


@each_runtime
def test_dynamic_export_gives_the_same_boxes_at_any_size(runtime, dynamic_export, trained, shapes):
    onnx.checker.check_model(dynamic_export, full_check=True)
    assert str(ROOT).encode() not in dynamic_export.read_bytes()
    run_graph, model = open_runtime(runtime, dynamic_export.read_bytes()), cucssod.load(trained.run, **CPU)
    for size in [(640, 480), (517, 333), (96, 96), (50, 70)]:
        pixels = np.asarray(Image.open(shapes.pool / "0001.jpg").resize(size))
        (boxes, scores, labels, names), predictions = run_graph(pixels), model(pixels, 0.3)
        is_confident = scores > 0.3
        assert (
            names[is_confident].tolist()
            == predictions.names
            == [model.classes[label] for label in labels[is_confident]]
            != []
        )
        # The two round differently when resizing, which occasionally changes the result of box voting.
        np.testing.assert_allclose(
            boxes[is_confident], predictions.boxes, atol=0.01 if size == (96, 96) else 0.015 * max(size)
        )
        np.testing.assert_allclose(scores[is_confident], predictions.scores, atol=0.03)
    assert run_graph(np.zeros((1, 900, 3), np.uint8))[0].shape[1:] == (4,)


def test_tiling_example_matches_predict(trained, shapes, tmp_path, caplog):
    pytest.importorskip("onnxruntime")
    source_image = write_mosaic_dataset(shapes, tmp_path / "sheet", 5, 3).with_name("sheet.png")
    model = save_modified_model(
        trained, tmp_path / "model.safetensors", views={"size": 480, "tile": 160, "largest_box": 40}
    )
    assert cucssod.export(model, out=tmp_path / "model.onnx").tile == 160 and "one tile at a time" in caplog.text
    command = [sys.executable, ROOT / "examples" / "onnx_tiles.py", tmp_path / "model.onnx", source_image]
    printed = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    example_boxes, loaded_boxes = (
        np.array([line.split()[:4] for line in printed], float),
        cucssod.load(model, **CPU)(source_image).boxes,
    )
    assert len(loaded_boxes) > 20 and abs(len(example_boxes) - len(loaded_boxes)) <= 2
    assert np.mean(np.abs(loaded_boxes[:, None] - example_boxes).max(axis=2).min(axis=1) < 1) > 0.9
