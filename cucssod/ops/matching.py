"""Assigning anchors and proposals to target boxes, and sampling them for the losses."""

from typing import NamedTuple

import torch
from torch import Tensor

from cucssod.ops.boxes import (
    IGNORE_LABEL,
    Boxes,
    compute_box_areas,
    compute_pairwise_intersection,
    convert_intersection_to_iou,
)
from cucssod.ops.selection import should_keep_padding

MAX_PAIRS = 1 << 24  # IoUs in memory at once; all pairs of a crowded image would take gigabytes
MAX_ACCELERATOR_PAIRS = 1 << 26  # the same where each chunk costs kernel launches
IGNORED_COVERAGE = 0.5  # the fraction of a candidate's area in an ignore region, from which it is not a negative


class Matches(NamedTuple):
    target: Tensor  # [B, N] the index of the target with the highest IoU
    positive: Tensor  # [B, N]
    negative: Tensor  # [B, N]


def match_candidates(
    candidates: Tensor, targets: Boxes, negative_iou: float, positive_iou: float, low_quality_iou: float | None = None
) -> Matches:
    """Match `candidates` [B or 1, N, 4] to `targets` by IoU, to select positives and negatives.

    A candidate is positive from `positive_iou` and negative below `negative_iou`. With `low_quality_iou`, each target's
    best candidates are also positive if their IoU reaches it. A target with `IGNORE_LABEL` matches nothing, and the
    candidates that lie on it are not negative.
    """
    shape = (len(targets.mask), candidates.shape[1])
    best_iou = candidates.new_zeros(shape)
    target = torch.zeros_like(best_iou, dtype=torch.long)
    is_low_quality_match = torch.zeros_like(best_iou, dtype=torch.bool)
    is_region, is_ignored = targets.mask & (targets.labels == IGNORE_LABEL), torch.zeros_like(is_low_quality_match)
    xyxy = targets.xyxy.where(targets.mask[..., None], 0)  # an empty box overlaps nothing
    # The infinite area gives a region an IoU of 0, so that objects and regions share one intersection.
    areas, candidate_areas = compute_box_areas(xyxy).masked_fill(is_region, torch.inf), compute_box_areas(candidates)
    may_have_regions = should_keep_padding(xyxy) or bool(is_region.any())
    chunk_size = max(1, (MAX_PAIRS if xyxy.is_cpu else MAX_ACCELERATOR_PAIRS) // best_iou.numel())
    for start in range(0, xyxy.shape[1], chunk_size):
        chunk = slice(start, start + chunk_size)
        intersection = compute_pairwise_intersection(xyxy[:, chunk], candidates)  # [B, chunk, N]
        if may_have_regions:
            is_ignored |= (intersection * is_region[:, chunk, None]).amax(1) > IGNORED_COVERAGE * candidate_areas
        iou = convert_intersection_to_iou(intersection, areas[:, chunk], candidate_areas)
        chunk_best_iou, index = iou.max(1)
        target = torch.where(chunk_best_iou > best_iou, index + start, target)
        best_iou = torch.maximum(best_iou, chunk_best_iou)
        if low_quality_iou is not None:
            required_iou = iou.amax(2, keepdim=True).clamp_(min=max(low_quality_iou, 1e-6))
            is_low_quality_match |= iou.sub_(required_iou).amax(1) >= 0
    positive = (best_iou >= positive_iou) | is_low_quality_match
    return Matches(target, positive, (best_iou < negative_iou) & ~positive & ~is_ignored)


def sample_matches(matches: Matches, valid: Tensor, count: int, positive_fraction: float) -> tuple[Tensor, Tensor]:
    """Sample up to `count` of each image's `valid` [B, N] candidates, and return their index and mask [B, count].

    Positives come first, and are at most `positive_fraction` of `count`. Negatives fill the remainder.
    """
    count, max_positives = min(count, valid.shape[1]), min(int(count * positive_fraction), valid.shape[1])
    random_keys = torch.rand(valid.shape, device=valid.device)
    positive_keys, positive_indices = random_keys.where(matches.positive & valid, -2).topk(max_positives, sorted=False)
    priority = random_keys.where(matches.negative & valid, -1)
    priority.scatter_reduce_(1, positive_indices, positive_keys.where(positive_keys < 0, positive_keys + 1), "amax")
    priority, index = priority.topk(count)
    return index, priority >= 0
