"""Tests of regions that are neither object nor background."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.ops import box_area

import cucssod
from cucssod.data.dataset import Annotations
from cucssod.data.locate import locate_images
from cucssod.data.read import read_labeled
from cucssod.loading.settings import ViewSettings
from cucssod.loading.tiling import build_covering_tiles
from cucssod.methods import Supervised
from cucssod.models.build import build_detector
from cucssod.ops.boxes import IGNORE_LABEL
from cucssod.ops.matching import match_candidates
from cucssod.structures import Targets
from tests.helpers import (
    TINY,
    as_boxes,
    build_tiny_settings,
    create_random_boxes,
    make_image_batch,
    read_json,
    write_json,
)


@pytest.mark.parametrize("seed", range(5))
def test_candidates_on_a_region_are_not_negative_and_positives_are_unchanged(seed):
    torch.manual_seed(seed)
    candidates, xyxy = create_random_boxes(1, 400), create_random_boxes(1, 6)
    matches = match_candidates(candidates, as_boxes(xyxy, labels=torch.tensor([[0, 1, 2, 0, -1, -1]])), 0.3, 0.5)
    without_regions = match_candidates(candidates, as_boxes(xyxy[:, :4]), 0.3, 0.5)

    is_covered = torch.zeros(400, dtype=torch.bool)
    for region in xyxy[0, 4:]:
        clipped = candidates[0].clamp(region[:2].repeat(2), region[2:].repeat(2))
        is_covered |= box_area(clipped) > box_area(candidates[0]) / 2
    assert (is_covered & without_regions.negative).any()
    assert matches.negative.equal(without_regions.negative & ~is_covered)
    assert matches.positive.equal(without_regions.positive)


def test_image_that_is_one_ignore_region_has_no_roi_loss():
    detector, images = build_detector(build_tiny_settings().model, 4), make_image_batch((64, 64))
    region = as_boxes(torch.tensor([[[0.0, 0, 64, 64]]]), labels=torch.tensor([[IGNORE_LABEL]]))
    ignored, background = (
        detector.compute_losses(detector(images, targets), targets)
        for targets in map(Targets.from_boxes, (region, region.where(False)))
    )
    assert ignored["class"] == 0 < background["class"]


def test_tiles_get_the_clipped_parts_of_a_region(shapes):
    image = locate_images(read_labeled(shapes.labeled)).select_images(np.arange(1))
    image = replace(image, ignore_regions=Annotations.from_columns([0], [0], [[10, 20, 60, 15]]))
    tiles = build_covering_tiles(image, ViewSettings(size=int(image.sizes.max()), tile=48, largest_box=4))
    expected = np.zeros(image.sizes[0, ::-1], bool)
    expected[20:35, 10:70] = True
    for index, ((x, y), (width, height)) in enumerate(zip(tiles.corners, tiles.sizes, strict=True)):
        actual = np.zeros((height, width), bool)
        for x0, y0, x1, y1 in tiles.get_ignore_regions(index).astype(int):
            actual[y0:y1, x0:x1] = True
        np.testing.assert_array_equal(actual, expected[y : y + height, x : x + width])
    assert len(tiles.ignore_regions) > 1


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["iscrowd", "ignore"])
def test_flagged_annotations_reach_the_loss_as_ignore_regions(flag, shapes, tmp_path):
    coco, step_targets = read_json(shapes.labeled), []
    for image in coco["images"]:
        region = {"id": 10_000 + image["id"], "image_id": image["id"], "category_id": 5, "bbox": [2, 2, 30, 30]}
        coco["annotations"].append(region | {flag: 1})

    class Recording(Supervised):
        def compute_student_losses(self, outputs, targets):
            step_targets.append(targets)
            return super().compute_student_losses(outputs, targets)

    labeled = write_json(tmp_path / "labeled.json", coco)
    cucssod.train(labeled, out=tmp_path / "run", method=Recording, steps=1, images=shapes.root / "labeled", **TINY)
    (targets,) = step_targets
    assert targets.is_ignored.sum(1).tolist() == [1] * 8 and not (targets.is_ignored & targets.mask).any()
