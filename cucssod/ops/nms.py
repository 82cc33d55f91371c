"""Non-maximum suppression of a padded batch."""

import torch
from torch import Tensor
from torchvision.ops import nms

from cucssod.ops import selection
from cucssod.ops.boxes import Boxes, compute_pairwise_iou, gather_per_image
from cucssod.ops.matching import MAX_ACCELERATOR_PAIRS, MAX_PAIRS

MIN_BOXES_PER_CPU_CALL = 64  # smaller groups share one NMS call, because its overhead outweighs their comparisons
FIXED_SHAPE_ITERATIONS = 31  # must be odd; the proposals of trained RPNs needed up to 19


def apply_batched_nms(boxes: Boxes, iou_threshold: float, limit: int) -> tuple[Tensor, Tensor]:
    """Return the index and mask [B, K] of each image's first `limit` boxes that NMS keeps within their label.

    Each image's boxes must be sorted by descending score.
    """
    # NMS is quadratic and no box suppresses a higher-scored one, so a prefix that keeps `limit` boxes is exact.
    prefix_length = 2 * limit
    while True:
        keep_mask = _compute_keep_mask(
            boxes.xyxy[:, :prefix_length], boxes.labels[:, :prefix_length], boxes.mask[:, :prefix_length], iou_threshold
        )
        keep_counts, remaining_counts = torch.stack([keep_mask.sum(1), boxes.mask[:, prefix_length:].sum(1)]).tolist()
        if all(count >= limit or not remaining for count, remaining in zip(keep_counts, remaining_counts, strict=True)):
            break
        prefix_length *= 2
    box_count = max(1, min(limit, max(keep_counts)))
    index = keep_mask.byte().argsort(dim=1, descending=True, stable=True)[:, :box_count]
    return index, keep_mask.gather(1, index)


def apply_grouped_nms(
    xyxy: Tensor, scores: Tensor, iou_threshold: float, limit: int, *, training: bool
) -> tuple[Tensor, Tensor]:
    """Return the index into G * N and the mask [B, K] of the best `limit` boxes that NMS keeps within their group.

    Each group of xyxy [B, G, N, 4] must be sorted by descending `scores` [B, G, N], which are -inf for padding.
    In `training`, an accelerator reads nothing on the host, unless the pairs of boxes would take too much memory.
    """
    mask, group_size = scores > -torch.inf, scores.shape[2]
    if training and selection.should_keep_padding(mask) and mask.numel() * group_size <= MAX_ACCELERATOR_PAIRS:
        mask = compute_fixed_shape_keep_mask(xyxy.flatten(0, 1), mask.flatten(0, 1), iou_threshold).view_as(mask)
        scores, index = scores.where(mask, -torch.inf).flatten(1).topk(min(limit, mask[0].numel()))
        return index, scores > -torch.inf
    order = scores.flatten(1).argsort(dim=1, descending=True, stable=True)
    boxes = Boxes(gather_per_image(xyxy.flatten(1, 2), order), order // group_size, mask.flatten(1).gather(1, order))
    index, mask = apply_batched_nms(boxes, iou_threshold, limit)
    return order.gather(1, index), mask


def compute_fixed_shape_keep_mask(xyxy: Tensor, mask: Tensor, iou_threshold: float) -> Tensor:
    """Return the mask [G, N] of the boxes xyxy [G, N, 4] that NMS keeps, by Cluster-NMS (Zheng et al., 2021).

    Each iteration keeps the boxes that no previously kept box suppresses, and so resolves one more link in every chain
    of suppressions. A box at the end of a chain longer than `FIXED_SHAPE_ITERATIONS` may be dropped although NMS keeps
    it. Because that number is odd, no box is kept that NMS drops.
    """
    suppresses = (compute_pairwise_iou(xyxy, xyxy) > iou_threshold).triu_(1).half()
    is_valid = mask[:, None].half()
    keep, counts = is_valid.clone(), torch.empty_like(is_valid)
    for _ in range(FIXED_SHAPE_ITERATIONS):
        # With `out`, autocast does not copy the matrix to its own dtype in each iteration.
        torch.bmm(keep, suppresses, out=counts)
        keep, counts = counts.lt_(is_valid), keep
    return keep[:, 0].bool()


def apply_box_voting(boxes: Boxes, voters: Tensor, probabilities: Tensor, iou_threshold: float) -> Tensor:
    """Replace each of `boxes` by the mean [B, K, 4] of the `voters` [B, P, 4] with an IoU above `iou_threshold`.

    The weights are the voters' `probabilities` [B, P, C] of its label, so the result depends on no score threshold.
    """
    means, chunk_size = [], max(1, MAX_PAIRS // voters[..., 0].numel())
    for xyxy, labels in zip(boxes.xyxy.split(chunk_size, 1), boxes.labels.split(chunk_size, 1), strict=True):
        votes = gather_per_image(probabilities.mT, labels) * (
            compute_pairwise_iou(xyxy, voters) > iou_threshold
        )  # [B, K, P]
        # Elementwise products and sums, because autocast would round a matrix product to bf16.
        sums = torch.stack([(votes * coordinate[:, None]).sum(2) for coordinate in voters.unbind(2)], 2)
        vote_sums = votes.sum(2)
        means.append(torch.where(vote_sums[..., None] > 0, sums / vote_sums[..., None], xyxy))
    return torch.cat(means, 1)


def _compute_keep_mask(xyxy: Tensor, labels: Tensor, mask: Tensor, iou_threshold: float) -> Tensor:
    """Return the mask [B, N] of the boxes that NMS keeps.

    Labels are offset along x and images along y, so that one call handles many (image, label) groups.
    """
    xyxy = xyxy.where(mask[..., None], 0)  # an empty box suppresses nothing
    image_index = torch.arange(len(mask), device=mask.device)[:, None].expand_as(mask)
    offset_xyxy = (xyxy + torch.stack([labels, image_index, labels, image_index], -1) * (xyxy.max() + 1)).flatten(0, 1)
    priority = -torch.arange(len(offset_xyxy), device=mask.device, dtype=offset_xyxy.dtype)
    if selection.should_keep_padding(mask):
        keep_indices = nms(offset_xyxy, priority, iou_threshold)
    else:
        indices, call_sizes = _split_into_calls(labels, image_index, mask)
        calls = zip(
            *(values.split(call_sizes) for values in (indices, offset_xyxy[indices], priority[indices])), strict=True
        )
        keep_indices = torch.cat([index[nms(call_xyxy, scores, iou_threshold)] for index, call_xyxy, scores in calls])
    return torch.zeros_like(mask).flatten().index_fill_(0, keep_indices, True).view_as(mask) & mask


def _split_into_calls(labels: Tensor, image_index: Tensor, mask: Tensor) -> tuple[Tensor, list[int]]:
    """Return the box indices and the size of each NMS call on a CPU, where one call would compare different groups."""
    indices = mask.flatten().nonzero()[:, 0]
    groups, order = (labels * len(mask) + image_index).flatten()[indices].sort()
    call_sizes = [0]
    for group_size in groups.unique_consecutive(return_counts=True)[1].tolist():
        if call_sizes[-1] >= MIN_BOXES_PER_CPU_CALL:
            call_sizes.append(0)
        call_sizes[-1] += group_size
    return indices[order], call_sizes
