"""The properties that a CUDA graph needs of the default step. The meta device stands in for an accelerator."""

from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torchvision.ops import nms
from torchvision.transforms.v2 import functional as vision

from cucssod.data.locate import locate_images
from cucssod.data.read import read_labeled
from cucssod.engine.device import DeviceContext
from cucssod.engine.distributed import DistributedContext
from cucssod.engine.ema import update_teacher
from cucssod.engine.meter import Meter
from cucssod.engine.optimizer import OptimizerWrapper
from cucssod.loading.batch import collate_images
from cucssod.loading.buckets import ShapeBuckets, plan_shape_buckets
from cucssod.loading.loader import TrainingBatches
from cucssod.loading.settings import ViewSettings
from cucssod.loading.transforms import adjust_sharpness
from cucssod.methods.base import TrainingData
from cucssod.methods.pseudo_labels import PseudoLabelSet
from cucssod.ops.boxes import IGNORE_LABEL, Boxes
from cucssod.ops.nms import FIXED_SHAPE_ITERATIONS, compute_fixed_shape_keep_mask
from cucssod.structures import compute_padded_size
from tests.helpers import build_tiny_method, create_random_boxes

META, CPU = torch.device("meta"), torch.device("cpu")
SETTINGS = {"budget.steps": 100, "rounds.count": 1, "model.encoder.enabled": False, "views.paste": 4}
SETTINGS |= {"views.fixed_shapes": True, "views.scale": [0.5, 1.25], "batch.labeled": 2, "batch.unlabeled": 2}


class HostTensorRecorder(TorchDispatchMode):
    """Records the operators that take a tensor from the host, except scalars, which are kernel arguments."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(torch.is_tensor(value) and value.is_cpu and value.ndim for value in tree_leaves(args)):
            self.operators.append(operator)
        return operator(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def dataset(shapes):
    """Return labelled images, a third of whose boxes are ignore regions."""
    dataset = locate_images(read_labeled(shapes.labeled))
    is_region = np.arange(len(dataset.boxes)) % 3 == 0
    return replace(dataset, boxes=dataset.boxes[~is_region], ignore_regions=dataset.boxes[is_region].sort_by_image())


def build_default_stages(dataset, device, **settings):
    """Return the default method, and its burn-in and its first round, each with its batches."""
    method = build_tiny_method(**SETTINGS | settings).to(device)
    method.load_pseudo_labels = lambda data, round_number: PseudoLabelSet(dataset, 1.5, {"top_score": 1.0}, True)
    burn_in, *_, first_round = method.build_stages(TrainingData(dataset, dataset))
    streams = (burn_in.streams, first_round.streams())
    batches = [TrainingBatches(sources, method.settings.views, device, (0,)).iter_from_step(0) for sources in streams]
    return method, list(zip((burn_in, first_round), batches, strict=True))


@pytest.mark.parametrize("stage_index", [0, 1], ids=["burn-in", "round"])
def test_default_step_has_no_host_read_and_no_upload(stage_index, dataset, monkeypatch):
    """Meta tensors have no values, so reading one raises an error."""
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda kind: False)  # autocast does not support meta
    monkeypatch.setattr(DeviceContext, "autocast", lambda self: torch.enable_grad())
    method, stages = build_default_stages(dataset, META, **{"views.scale": [1, 1]})
    (stage, batches), processes = stages[stage_index], DistributedContext()
    optimizer = OptimizerWrapper(stage.updates[0], method.settings.optimizer, DeviceContext(META, "fp32", processes))
    for batch in islice(batches, 2):  # the first step at a size fills the caches
        with HostTensorRecorder() as recorder:
            Meter(processes).add_step(1, [optimizer.step(batch, 1e-3)])
            update_teacher(stage.get_ema_groups(1, 100))
    assert recorder.operators == []


def test_accelerator_run_has_at_most_eight_shapes_and_a_cpu_run_has_the_smallest_ones(dataset):
    shapes = set()
    for _, batches in build_default_stages(dataset, META, **{"views.size": 320, "views.paste": 1})[1]:
        for batch in islice(batches, 20):
            box_counts = [views.get_targets().mask.shape[1] for views in batch.values()]
            shapes.add((*collate_images(*batch.values()).pixels.shape, max(box_counts)))
    assert 4 < len(shapes) <= 8
    for batch in islice(build_default_stages(dataset, CPU, **{"views.size": 320})[1][0][1], 3):
        assert collate_images(batch["labeled"]).pixels.shape[:1:-1] == compute_padded_size(batch["labeled"].images)


def test_buckets_hold_every_view_and_one_portrait_image_enlarges_only_the_last(dataset):
    sizes = np.tile((640, 480), (len(dataset), 1))
    sizes[0] = 480, 640
    buckets = plan_shape_buckets([replace(dataset, sizes=sizes)], ViewSettings(size=640, scale=(0.5, 1.3)))
    assert buckets.image_sizes == [(448, 352), (576, 448), (704, 544), (832, 832)]
    assert buckets.select_image_size(320, 480) == (704, 544)
    assert [ShapeBuckets([], 10).select_box_count(count) for count in (1, 10, 11, 20, 21)] == [10, 10, 20, 20, 40]


def test_targets_from_the_host_equal_boxes_transformed_by_tensor_operations(dataset):
    for batch in islice(build_default_stages(dataset, CPU, **{"views.degrees": 30})[1][1][1], 10):
        views, targets = batch["strong"], batch["strong"].get_targets()
        for index, row in enumerate(views.rows):
            boxes, regions = dataset.get_image_boxes(row), dataset.get_ignore_regions(row)
            xyxy = torch.tensor(np.vstack([boxes.xyxy, regions])).float().expand(2, -1, -1)
            labels = torch.tensor([*boxes.label, *[IGNORE_LABEL] * len(regions)]).expand(2, -1)
            original = Boxes(xyxy, labels, torch.ones_like(labels, dtype=torch.bool))
            expected = views.with_pasted(original.warp(torch.tensor(views.matrices).float(), views.sizes))
            actual_mask, expected_mask = targets.mask[index], expected.mask[index]
            assert_close(targets.xyxy[index, actual_mask], expected.xyxy[index, expected_mask], atol=1e-3, rtol=0)
            assert_close(targets.labels[index, actual_mask], expected.labels[index, expected_mask])


@pytest.mark.parametrize("iou", [0.1, 0.4, 0.7])
def test_fixed_shape_nms_equals_torchvision(iou):
    xyxy, mask = create_random_boxes(4, 500), torch.rand(4, 500) < 0.9
    mask[3] = False
    with torch.autocast("cpu"):
        keep_mask = compute_fixed_shape_keep_mask(xyxy, mask, iou)
    for boxes, is_valid, actual in zip(xyxy, mask, keep_mask, strict=True):
        indices = is_valid.nonzero()[:, 0]
        assert actual.nonzero()[:, 0].tolist() == indices[nms(boxes[indices], -indices.float(), iou)].tolist()


def test_fixed_shape_nms_drops_the_end_of_a_longer_chain_and_keeps_no_suppressed_box():
    offsets = torch.arange(2 * FIXED_SHAPE_ITERATIONS)  # each box suppresses only the next one
    xyxy = torch.tensor([0.0, 0, 8, 8]) + offsets[:, None] * torch.tensor([1, 0, 1, 0])
    (keep_mask,) = compute_fixed_shape_keep_mask(xyxy[None], offsets[None] >= 0, 0.7)
    assert offsets[keep_mask].tolist() == list(range(0, FIXED_SHAPE_ITERATIONS, 2))


@pytest.mark.parametrize("size", [(40, 30), (2, 9)])
@pytest.mark.parametrize("factor", [0.28, 1, 1.72])
def test_sharpness_equals_torchvision(factor, size):
    pixels = torch.randint(256, (*size, 3), dtype=torch.uint8).permute(2, 0, 1)
    assert_close(adjust_sharpness(pixels, factor), vision.adjust_sharpness(pixels, factor), atol=1, rtol=0)
