"""Merging tiles, with a simulated detector whose errors are known."""

import json
import runpy
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.ops import batched_nms

from cucssod.data.dataset import Annotations, Category, Dataset
from cucssod.loading.settings import ViewSettings
from cucssod.loading.tile_merge import merge_tile_detections
from cucssod.loading.tiling import build_covering_tiles
from tests.helpers import ROOT

IMAGE_SIZE, TILE_SIDE = (600, 450), 100


def build_tiles(largest_box, image_count=1):
    views = ViewSettings(size=max(IMAGE_SIZE), tile=TILE_SIDE, largest_box=largest_box)
    names = [f"{index}.png" for index in range(image_count)]
    sizes, classes = np.array([IMAGE_SIZE] * image_count), [Category(1, "a"), Category(2, "b")]
    return build_covering_tiles(
        Dataset(None, classes, names, names, sizes, Annotations.from_columns(), [], names), views
    ), views


def sample_objects(seed, max_side):
    """Return separate squares [N, 4] of one class, as xyxy. Each one above 50 pixels contains a small one."""
    generator, boxes, nested_boxes = np.random.default_rng(seed), np.empty((0, 4)), []
    for side in [*generator.uniform(20, max_side, 12), *generator.uniform(12, 20, 60)]:
        start = generator.uniform(0, np.array(IMAGE_SIZE) - side)
        if ((start > boxes[:, 2:] + 12) | (start + side < boxes[:, :2] - 12)).any(axis=1).all():
            boxes = np.vstack([boxes, [*start, *(start + side)]])
            if side > 50:
                nested_boxes.append(np.tile(start + generator.uniform(5, side - 20, 2), 2) + np.array([0, 0, 15, 15]))
    return np.vstack([boxes, *nested_boxes])


def simulate_detections(tiles, objects, seed):
    """Detect the visible part of each object in each tile, with the errors that NMS does not remove."""
    generator, rows = np.random.default_rng(seed), []
    for tile, (corner, size) in enumerate(zip(tiles.corners, tiles.sizes, strict=True)):
        for box in objects - np.tile(corner, 2):
            visible, label, score = box.clip(0, np.tile(size, 2)), 0, generator.uniform(0.8, 1)
            if (visible[2:] - visible[:2]).min() < 6:
                continue
            if size.max() > TILE_SIDE and box[2] - box[0] < 20:  # a small object at a coarse level
                if (visible != box).any():
                    continue
                if generator.random() < 0.8:
                    visible = (box + generator.uniform(3, 9, 4) * [-1, -1, 1, 1]).clip(0, np.tile(size, 2))
                else:
                    label = 1
                score = generator.uniform(0.5, 0.8)
            elif not tiles.is_coarsest[tile] and box[2] - box[0] < 20 and generator.random() < 0.5:
                visible += 2 * np.sign(visible - box)  # a fragment's box ends short of the tile edge
            rows.append((tile, label, [*visible[:2], *(visible[2:] - visible[:2])], score))
    *columns, scores = zip(*rows, strict=True)
    return Annotations.from_columns(*columns, score=scores)


def merge_with_nms(tiles, predictions, views):
    merged = merge_tile_detections(tiles, predictions, views)
    groups = 2 * merged.image + merged.label
    return merged[batched_nms(*map(torch.from_numpy, (merged.xyxy, merged.score, groups)), 0.5).numpy()]


def assert_same_boxes(actual, expected, tolerance):
    distances = np.abs(actual[:, None] - expected).max(axis=2)
    assert len(actual) == len(expected) and distances.min(axis=0).max() <= tolerance


# With largest_box=15 there is one level, and most objects exceed the overlap of its tiles.
SCENES = pytest.mark.parametrize(("largest_box", "max_side"), [(30, 30), (150, 150), (15, 45), (15, 250)])


@SCENES
@pytest.mark.parametrize("seed", range(3))
def test_each_small_large_and_nested_object_gets_one_box(largest_box, max_side, seed):
    (tiles, views), objects = build_tiles(largest_box), sample_objects(seed, max_side)
    merged = merge_with_nms(tiles, simulate_detections(tiles, objects, seed), views)
    assert_same_boxes(merged.xyxy, objects, tolerance=6)


def test_an_object_that_only_the_coarse_level_detects_is_kept():
    tiles, views = build_tiles(largest_box=150, image_count=2)
    first = np.flatnonzero(tiles.source_indices == 1)[0]
    coarse = np.flatnonzero((tiles.source_indices == 1) & tiles.is_coarsest)[0]
    large, nested, isolated = [10, 10, 60, 60], [30, 30, 15, 15], [200, 200, 20, 20]
    predictions = Annotations.from_columns(
        [coarse, first, coarse], [0] * 3, [large, nested, isolated], score=[0.6, 0.9, 0.5]
    )
    merged = merge_with_nms(tiles, predictions, views)
    assert merged.xywh.tolist() == [nested, large, isolated] and merged.image.tolist() == [1] * 3
    assert not len(merge_tile_detections(tiles, predictions[:0], views))


@SCENES
@pytest.mark.parametrize("is_empty", [False, True])
def test_the_onnx_example_merges_as_predict_does(largest_box, max_side, is_empty, tmp_path, monkeypatch, capsys):
    tiles, views = build_tiles(largest_box)
    predictions = simulate_detections(tiles, sample_objects(0, max_side), 0)[: 0 if is_empty else None]
    predictions.xywh[:, 2:] *= np.random.default_rng(0).uniform(0.7, 1.05, (len(predictions), 2)).clip(max=1)
    outputs = (predictions[predictions.image == tile] for tile in range(len(tiles)))
    metadata = {"size": views.size, "tile": views.tile, "largest_box": largest_box, "nms_iou": 0.5}
    session = SimpleNamespace(
        get_modelmeta=lambda: SimpleNamespace(custom_metadata_map={"cucssod": json.dumps(metadata)}),
        run=lambda *_: ((boxes := next(outputs)).xyxy, boxes.score, boxes.label, boxes.label.astype(str)),
    )
    monkeypatch.setitem(sys.modules, "onnxruntime", SimpleNamespace(InferenceSession=lambda path: session))
    Image.new("RGB", IMAGE_SIZE).save(tmp_path / "image.png")
    monkeypatch.setattr(sys, "argv", ["onnx_tiles.py", "model.onnx", str(tmp_path / "image.png")])
    runpy.run_path(str(ROOT / "examples" / "onnx_tiles.py"))
    printed = np.array([line.split()[:4] for line in capsys.readouterr().out.splitlines()], float).reshape(-1, 4)
    np.testing.assert_allclose(printed, merge_with_nms(tiles, predictions, views).xyxy, atol=0.051)
