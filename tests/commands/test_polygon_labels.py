"""A segmenter's labels in the annotation tools' formats, and `--min-score`."""

import numpy as np
import pytest

import cucssod
from cucssod.data.read import read_labeled
from cucssod.errors import InputError
from tests.helpers import ROOT, TINY_MASKS, read_json, write_json

STORED = ROOT / "tests" / "stored" / "v1"
DETECTOR, SEGMENTER = STORED / "run" / "model.safetensors", STORED / "masks" / "run" / "model.safetensors"
CPU = {"device": "cpu", "precision": "fp32"}


@pytest.mark.parametrize("format", ["cvat", "label-studio"])
def test_tool_formats_hold_the_same_masks_as_the_directory(format, tmp_path):
    options = CPU | {"min_score": 0.6}
    result = cucssod.pseudolabel(SEGMENTER, STORED / "images", out=tmp_path / "a.json", format=format, **options)
    cucssod.pseudolabel(SEGMENTER, STORED / "images", out=tmp_path / "masks", **options)
    assert 0 < result.accepted_share < 1 and result.min_confidence == 0.6
    expected = read_labeled(tmp_path / "masks")
    actual = read_labeled(result.out, task="segmentation").with_classes(expected.classes)
    assert actual.pseudo_labeled and len(list(tmp_path.iterdir())) == 3
    for index in range(len(expected)):
        np.testing.assert_array_equal(actual.read_mask(index), expected.read_mask(index))
    ground_truth = STORED / "masks" / "data"
    assert cucssod.evaluate(result.out, ground_truth).miou == cucssod.evaluate(tmp_path / "masks", ground_truth).miou


def test_min_score_accepts_the_boxes_that_predict_keeps(tmp_path):
    expected = cucssod.predict(DETECTOR, STORED / "images", out=tmp_path, min_score=0.15, draw=False, **CPU)
    result = cucssod.pseudolabel(DETECTOR, STORED / "images", out=tmp_path / "a.json", min_score=0.15, **CPU)
    assert read_json(result.out)["annotations"] == read_json(expected.predictions)["annotations"] != []
    with pytest.raises(InputError, match="Give only one"):
        cucssod.pseudolabel(DETECTOR, STORED / "images", out=tmp_path / "b.json", min_score=0.1, min_precision=0.9)


@pytest.mark.slow
def test_segmenter_trains_on_polygons_and_implies_the_task(tmp_path):
    coco = read_json(STORED / "data.json")
    for box in coco["annotations"]:
        x, y, width, height = box["bbox"]
        box["segmentation"] = [[x, y, x + width, y, x, y + height]]
    del coco["cucssod"]
    write_json(path := tmp_path / "polygons.json", coco)
    images = STORED / "images"
    run = cucssod.train(path, images=images, val=path, task="segmentation", out=tmp_path / "run", steps=2, **TINY_MASKS)
    assert run.task == "segmentation"
    assert cucssod.evaluate(run.run, path, images=images, **CPU).miou == pytest.approx(run.score)
