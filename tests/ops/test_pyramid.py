import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torchvision.ops import roi_align

from cucssod.ops.gather import gather_weighted_sum
from cucssod.ops.pyramid import MultiScaleFeatures
from tests.helpers import create_random_boxes

STRIDES = (4, 8, 16)


def build_random_pyramid():
    levels = [torch.randn(2, 5, 64 // stride, 96 // stride, requires_grad=True) for stride in STRIDES]
    return MultiScaleFeatures(levels, STRIDES, torch.tensor([[96.0, 64]] * 2), torch.zeros(2, dtype=torch.bool))


@pytest.mark.parametrize(("bins", "samples"), [(7, 2), (3, 1), (2, 3)])
@pytest.mark.parametrize("seed", range(3))
def test_roi_align_equals_torchvision_in_values_and_gradients(seed, bins, samples):
    torch.manual_seed(seed)
    pyramid = build_random_pyramid()
    xyxy = create_random_boxes(60, side=130) - 20  # many extend beyond the image
    image_index, level = torch.randint(2, (60,)), torch.randint(3, (60,))
    rois = torch.cat([image_index[:, None], xyxy], 1)
    pooled_per_level = [
        roi_align(features, rois, bins, 1 / stride, samples, aligned=True)
        for features, stride in zip(pyramid.levels, STRIDES, strict=True)
    ]
    expected = torch.stack(pooled_per_level)[level, torch.arange(60)]
    actual = pyramid.roi_align(xyxy, image_index, level, bins, samples).permute(0, 3, 1, 2)

    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    upstream = torch.randn_like(expected)
    gradients = [torch.autograd.grad(pooled, pyramid.levels, upstream) for pooled in (actual, expected)]
    assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_no_rois_give_no_features_and_zero_gradients():
    pyramid, empty = build_random_pyramid(), torch.zeros(0, dtype=torch.long)
    pooled = pyramid.roi_align(torch.zeros(0, 4), empty, empty, 7, 2)
    assert pooled.shape == (0, 7, 7, 5)
    assert not any(gradient.any() for gradient in torch.autograd.grad(pooled.sum(), pyramid.levels))


def test_patches_equal_unfold():
    pyramid = build_random_pyramid()
    unfolded = torch.cat([F.unfold(level, 3, padding=1) for level in pyramid.levels], 2)  # [B, C * 9, cells]
    expected = unfolded.view(2, 5, 9, -1).permute(0, 3, 2, 1).flatten(2)
    assert_close(pyramid.gather_patches(torch.arange(pyramid.cell_count).expand(2, -1)), expected)


def test_bf16_gradients_accumulate_in_fp32():
    table = torch.zeros(3, 8, dtype=torch.bfloat16, requires_grad=True)
    gather_weighted_sum(table, torch.ones(4096, 1, dtype=torch.int32), torch.ones(4096, 1)).sum().backward()
    assert table.grad[:, 0].tolist() == [0, 4096, 0]  # a bf16 sum would stop at 256
