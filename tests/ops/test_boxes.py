import pytest
import torch
from torch.testing import assert_close
from torchvision.models.detection._utils import BoxCoder, Matcher
from torchvision.ops import batched_nms, box_iou

from cucssod.ops import matching
from cucssod.ops.boxes import apply_affine_to_boxes, compute_pairwise_iou, decode_boxes, encode_boxes, join_images
from cucssod.ops.matching import Matches, match_candidates, sample_matches
from cucssod.ops.nms import apply_batched_nms, apply_box_voting
from tests.helpers import as_boxes, create_random_boxes


@pytest.mark.parametrize(("stds", "weights"), [((1, 1), (1, 1, 1, 1)), ((0.1, 0.2), (10, 10, 5, 5))])
def test_box_coding_equals_torchvision(stds, weights):
    targets, references, coder = create_random_boxes(50), create_random_boxes(50), BoxCoder(weights)
    assert_close(
        encode_boxes(targets, references, stds), coder.encode_single(targets, references), atol=1e-4, rtol=1e-4
    )

    deltas = (torch.randn(50, 4) * 12).requires_grad_()  # large enough to reach MAX_LOG_SCALE
    actual, expected = decode_boxes(deltas, references, stds), coder.decode_single(deltas, references)
    assert_close(actual, expected, atol=1e-3, rtol=1e-4)
    upstream = torch.randn(50, 4)
    gradients = [torch.autograd.grad(boxes, deltas, upstream) for boxes in (actual, expected)]
    assert_close(*gradients, atol=1e-3, rtol=1e-4)


def test_iou_equals_torchvision():
    first, second = create_random_boxes(3, 7), create_random_boxes(3, 20)
    assert_close(
        compute_pairwise_iou(first, second), torch.stack([box_iou(a, b) for a, b in zip(first, second, strict=True)])
    )


@pytest.mark.parametrize("max_pairs", [1 << 24, 1000])
@pytest.mark.parametrize(("negative_iou", "positive_iou", "low_quality_iou"), [(0.3, 0.7, 0.0), (0.5, 0.5, None)])
@pytest.mark.parametrize("seed", range(3))
def test_matching_equals_torchvision(seed, negative_iou, positive_iou, low_quality_iou, max_pairs, monkeypatch):
    monkeypatch.setattr(matching, "MAX_PAIRS", max_pairs)
    torch.manual_seed(seed)
    candidates, targets, mask = create_random_boxes(1, 400), create_random_boxes(3, 9), torch.rand(3, 9) < 0.7
    matches = match_candidates(candidates, as_boxes(targets, mask), negative_iou, positive_iou, low_quality_iou)
    for image_index in range(3):
        valid_indices = mask[image_index].nonzero()[:, 0]
        expected = Matcher(positive_iou, negative_iou, low_quality_iou is not None)(
            box_iou(targets[image_index, valid_indices], candidates[0])
        )
        assert torch.equal(matches.positive[image_index], expected >= 0)
        assert torch.equal(matches.negative[image_index], expected == Matcher.BELOW_LOW_THRESHOLD)
        assert torch.equal(matches.target[image_index][expected >= 0], valid_indices[expected[expected >= 0]])


def test_best_anchor_below_the_low_quality_iou_is_not_positive():
    anchors, box = torch.tensor([[[0.0, 0, 10, 10]]]), as_boxes(torch.tensor([[[0.0, 0, 10, 2]]]))  # IoU 0.2
    assert match_candidates(anchors, box, 0.3, 0.7, low_quality_iou=0.1).positive.item()
    assert not match_candidates(anchors, box, 0.3, 0.7, low_quality_iou=0.3).positive.item()


def test_image_without_boxes_is_all_background():
    no_boxes = as_boxes(create_random_boxes(1, 3), torch.zeros(1, 3, dtype=torch.bool))
    assert match_candidates(create_random_boxes(1, 50), no_boxes, 0.3, 0.7, low_quality_iou=0).negative.all()


@pytest.mark.parametrize(
    ("positive_count", "negative_count", "expected"), [(50, 50, (8, 24)), (3, 90, (3, 29)), (20, 5, (8, 5))]
)
def test_sampling_selects_valid_candidates_up_to_the_positive_fraction(positive_count, negative_count, expected):
    rank = torch.randperm(120)[None]
    valid = rank < positive_count + negative_count
    matches = Matches(rank, (rank < positive_count) | (rank >= 115), (rank >= positive_count) & (rank < 115))
    index, mask = sample_matches(matches, valid, 32, 0.25)
    sampled_indices = index[mask]
    assert len(sampled_indices.unique()) == len(sampled_indices) and valid[0, sampled_indices].all()
    assert (matches.positive[0, sampled_indices].sum(), matches.negative[0, sampled_indices].sum()) == expected


def test_sampling_is_uniform():
    positive = (torch.arange(40) < 10).expand(4000, -1)
    index, _ = sample_matches(Matches(positive.long(), positive, ~positive), torch.ones_like(positive), 8, 0.25)
    assert_close(index.flatten().bincount() / 4000, torch.full((40,), 0.2), atol=0.03, rtol=0)


@pytest.mark.parametrize("limit", [1, 5, 40, 1000])
@pytest.mark.parametrize("iou", [0.1, 0.7])
def test_nms_on_a_prefix_equals_nms_on_all_boxes(limit, iou):
    boxes = as_boxes(create_random_boxes(4, 300), torch.rand(4, 300) < 0.9, torch.randint(3, (4, 300)))
    boxes.mask[3] = False
    index, mask = apply_batched_nms(boxes, iou, limit)
    for image_index in range(4):
        valid_indices = boxes.mask[image_index].nonzero()[:, 0]
        expected = valid_indices[
            batched_nms(
                boxes.xyxy[image_index, valid_indices],
                -valid_indices.float(),
                boxes.labels[image_index, valid_indices],
                iou,
            )
        ]
        assert index[image_index][mask[image_index]].tolist() == expected[:limit].tolist()


def test_affine_transform_encloses_the_corners_even_under_autocast():
    xyxy, matrices = create_random_boxes(2, 5, side=1000), torch.randn(2, 3, 3)
    corners = xyxy[..., [0, 1, 2, 1, 0, 3, 2, 3]].view(2, 5, 4, 2)
    transformed = torch.einsum("bij,bkcj->bkci", matrices[:, :2, :2], corners) + matrices[:, None, None, :2, 2]
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(
            apply_affine_to_boxes(xyxy, matrices),
            torch.cat([transformed.amin(2), transformed.amax(2)], -1),
            atol=1e-3,
            rtol=1e-5,
        )


def test_joined_images_keep_each_box_at_its_index():
    first, second = as_boxes(create_random_boxes(1, 4)), as_boxes(create_random_boxes(2, 2))
    joined = join_images(first, second)
    assert joined.mask.sum(1).tolist() == [4, 2, 2]
    assert torch.equal(joined.xyxy[1:, :2], second.xyxy)


def test_box_voting_averages_overlapping_boxes_by_class_probability():
    xyxy = torch.tensor([[[0.0, 0, 100, 100], [10, 0, 100, 100], [0, 8, 100, 100], [50, 0, 100, 100]]])
    probabilities = torch.tensor([[[0.6, 0.1], [0.3, 0.1], [0, 0.9], [0.9, 0]]])
    with torch.autocast("cpu"):
        mean = apply_box_voting(as_boxes(xyxy[:, :1]), xyxy, probabilities, 0.7)
    assert mean[0, 0].tolist() == pytest.approx([10 / 3, 0, 100, 100])
