"""The annotation tools' own code reads the exported labels. `make install-oracles` installs it."""

import importlib
import os
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from cucssod.data.dataset import Category
from cucssod.data.formats.image_directory import build_image_dataset
from cucssod.data.locate import locate_images
from cucssod.data.masks import CompressedMask
from cucssod.data.read import read_labeled
from cucssod.data.write import write_labels
from tests.data import exports
from tests.helpers import read_json, write_json

ORIGIN = {"model": {"role": "teacher", "step": 1}}


def import_oracle(name):
    """CI installs the oracles, so there a missing one is a failure."""
    return importlib.import_module(name) if os.environ.get("CI") else pytest.importorskip(name)


@pytest.fixture
def labels(tmp_path):
    """Some boxes touch the edge, and the category ids start at 0."""
    exports.write_yolo_labelimg(tmp_path / "photos", exports.generate_image_specs(0, count=60))
    dataset = locate_images(read_labeled(tmp_path / "photos"))
    score_columns = dict.fromkeys(("score", "uncertainty", "box_uncertainty"), np.full(len(dataset.boxes), 0.25))
    return replace(dataset, boxes=replace(dataset.boxes, **score_columns))


def test_label_studios_validator_accepts_the_tasks(labels, tmp_path):
    sdk = import_oracle("label_studio_sdk.label_interface")
    write_labels("label-studio", labels, tmp_path / "tasks.json", ORIGIN)
    interface = sdk.LabelInterface((tmp_path / "tasks.config.xml").read_text(encoding="utf-8"))
    interface.validate()
    predictions = [task["predictions"][0] for task in read_json(tmp_path / "tasks.json")]
    assert [interface.validate_prediction(one, return_errors=True) for one in predictions] == [[]] * len(labels)
    predictions[0]["result"][0]["value"]["x"] = 101
    assert not interface.validate_prediction(predictions[0])


def test_datumaro_reads_the_cvat_file(labels, tmp_path):
    datumaro = import_oracle("datumaro")
    write_labels("cvat", labels, tmp_path / "labels.json", ORIGIN)
    for directory in ("annotations", "images/default"):  # the layout that Datumaro requires
        (tmp_path / "upload" / directory).mkdir(parents=True)
    (tmp_path / "labels.json").rename(tmp_path / "upload" / "annotations" / "instances_default.json")
    imported_dataset = datumaro.Dataset.import_from(str(tmp_path / "upload"), "coco_instances")
    names = imported_dataset.categories()[datumaro.AnnotationType.label]
    boxes = [box for item in imported_dataset for box in item.annotations]
    boxes.sort(key=lambda box: box.id)
    assert [names[box.label].name for box in boxes] == [labels.class_names[label] for label in labels.boxes.label]
    np.testing.assert_allclose([box.get_bbox() for box in boxes], labels.boxes.xywh, atol=0.02)
    assert boxes[0].attributes["model_score"] == 0.25


@pytest.fixture
def masks(tmp_path):
    """Return masks with holes, ignored pixels and long runs, and their dataset. One image has an EXIF rotation."""
    names, rng = ["background", "road", "a <b> & c"], np.random.default_rng(0)
    expected = [rng.choice(np.uint8([0, 1, 2, 255]), (10, 15)).repeat(20, 0).repeat(10, 1) for _ in range(2)]
    expected[0][:120], expected[1][::7, ::3] = 1, 2
    stored = [np.rot90(expected[0]), expected[1]]
    for index, (labels, orientation) in enumerate(zip(stored, (6, 1), strict=True)):
        (exif := Image.Exif())[0x0112] = orientation
        Image.new("RGB", labels.shape[::-1]).save(tmp_path / f"{index}.jpg", exif=exif)
    dataset = locate_images(build_image_dataset(tmp_path, tmp_path, ["0.jpg", "1.jpg"]))
    return expected, replace(
        dataset,
        classes=[Category(*entry) for entry in enumerate(names)],
        sizes=np.array([labels.shape[::-1] for labels in stored]),
        masks=[CompressedMask.from_labels("", dict(enumerate(names)), labels) for labels in stored],
    )


def assert_same_masks(path, expected, classes):
    dataset = read_labeled(path, task="segmentation").with_classes(classes)
    assert not dataset.pseudo_labeled
    np.testing.assert_array_equal([dataset.read_mask(index) for index in np.argsort(dataset.file_names)], expected)


@pytest.mark.parametrize("format", ["coco_instances", "cvat"])
def test_masks_survive_a_round_trip_through_datumaro(format, masks, tmp_path):
    datumaro, (expected, dataset) = import_oracle("datumaro"), masks
    (tmp_path / "upload" / "images" / "default").mkdir(parents=True)
    write_labels("cvat", dataset, tmp_path / "labels.json", ORIGIN)
    (tmp_path / "upload" / "annotations").mkdir()
    (tmp_path / "labels.json").rename(tmp_path / "upload" / "annotations" / "instances_default.json")
    imported_dataset = datumaro.Dataset.import_from(str(tmp_path / "upload"), "coco_instances")
    for item in imported_dataset:  # CVAT's importer does not keep this attribute either
        for annotation in item.annotations if format == "cvat" else ():
            annotation.attributes.pop("is_crowd", None)
    imported_dataset.export(str(tmp_path / "export"), format, save_media=False)
    assert_same_masks(tmp_path / "export", expected, dataset.classes)


def test_masks_survive_a_round_trip_through_label_studios_sdk(masks, tmp_path):
    sdk, brush = import_oracle("label_studio_sdk.label_interface"), import_oracle("label_studio_sdk.converter.brush")
    expected, dataset = masks
    write_labels("label-studio", dataset, tmp_path / "tasks.json", ORIGIN)
    interface = sdk.LabelInterface((tmp_path / "tasks.config.xml").read_text(encoding="utf-8"))
    tasks, values = read_json(tmp_path / "tasks.json"), {"road": 1, "a <b> & c": 2, "ignore": 255}
    for task, labels in zip(tasks, expected, strict=True):
        assert interface.validate_prediction(task["predictions"][0], return_errors=True) == []
        task["annotations"] = task.pop("predictions")
        for region in (result["value"] for result in task["annotations"][0]["result"]):
            alpha = brush.decode_rle(region["rle"]).reshape(*labels.shape, 4)[..., 3]
            np.testing.assert_array_equal(alpha, 255 * (labels == values[region["brushlabels"][0]]))
            region["rle"] = brush.mask2rle(alpha)
    write_json(tmp_path / "tasks.json", tasks)
    assert_same_masks(tmp_path / "tasks.json", expected, dataset.classes)
