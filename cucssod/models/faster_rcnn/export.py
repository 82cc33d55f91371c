"""Faster R-CNN inference in operators that an ONNX graph supports.

`FasterRCNN.predict_boxes` packs boxes by counts that it reads on the host. This module keeps fixed shapes, and tests
check that the two agree. B counts the images, and P the proposals per image.
"""

from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import nms, roi_align

from cucssod.models.export import BatchedExportModule, copy_with_plain_layers
from cucssod.models.faster_rcnn.roi_head import DELTA_STDS, SAMPLES_PER_BIN
from cucssod.models.faster_rcnn.rpn import NMS_IOU, find_inside_anchors, generate_level_anchors
from cucssod.ops.boxes import Boxes, clip_boxes, decode_boxes, gather_per_image, has_area
from cucssod.ops.nms import apply_box_voting

PAIRS_PER_DETECTION = 10  # (proposal, class) pairs that go into NMS; no proposal has ten probable classes
EXCLUDED_LOGIT = -1e4  # of an anchor outside the image; it is finite, also in fp16


class ExportableFasterRCNN(BatchedExportModule):
    def __init__(self, detector: nn.Module) -> None:
        """Copy `detector`, which is a `FasterRCNN`."""
        super().__init__()
        self.detector: Any = copy_with_plain_layers(detector)

    def forward(self, batch: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        detector, settings = self.detector, self.detector.settings.detections
        head, levels = detector.roi_head, detector.fpn(detector.backbone(batch), *batch.shape[2:])
        proposals, is_valid = self._generate_proposals(levels, sizes)
        pooler = _StackedPooler(levels[: head.level_count], detector.fpn.strides)

        def compute_hidden(xyxy: Tensor) -> Tensor:
            box_levels = head.assign_boxes_to_levels(xyxy, detector.fpn.strides[0])
            return head.compute_hidden(head.first(pooler.pool_boxes(xyxy, box_levels, head.settings.bins)).relu())

        def regress_boxes(hidden: Tensor, xyxy: Tensor) -> Tensor:
            return clip_boxes(head.regress_boxes(hidden, xyxy.flatten(0, 1)).view_as(xyxy), sizes)

        if settings.refine:
            proposals = regress_boxes(compute_hidden(proposals), proposals)
        hidden = compute_hidden(proposals)
        probabilities = head.classifier(hidden).softmax(-1)[:, :-1].unflatten(0, is_valid.shape) * is_valid[..., None]
        pair_count = PAIRS_PER_DETECTION * max(proposals.shape[1], settings.limit)
        scores, pair_index = self._select_top(probabilities.flatten(1), pair_count)
        proposal_index, labels = pair_index // head.num_classes, pair_index % head.num_classes
        deltas = head.regressor(hidden).view(len(sizes), -1, 4)
        deltas = gather_per_image(deltas, pair_index if head.settings.class_boxes else proposal_index)
        xyxy = clip_boxes(decode_boxes(deltas, gather_per_image(proposals, proposal_index), DELTA_STDS), sizes)
        candidates = Boxes(xyxy, labels, (scores > settings.min_score) & has_area(xyxy))
        index, mask = _apply_nms(candidates, settings.nms_iou, settings.limit)
        boxes = Boxes(gather_per_image(xyxy, index), labels.gather(1, index), mask)
        xyxy = boxes.xyxy
        if settings.vote_iou < 1:
            xyxy = apply_box_voting(boxes, regress_boxes(hidden, proposals), probabilities, settings.vote_iou)
        return xyxy, scores.gather(1, index) * mask, boxes.labels

    def _generate_proposals(self, levels: list[Tensor], sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the proposals' xyxy [B, P, 4] and their validity mask [B, P]."""
        rpn, settings, per_level = self.detector.rpn, self.detector.settings.rpn, []
        for level_index, (level, stride) in enumerate(zip(levels, self.detector.fpn.strides, strict=True)):
            anchors, cells = generate_level_anchors(rpn.shapes, level.shape[2], level.shape[3], stride)
            inside = find_inside_anchors(cells, sizes, len(rpn.shapes))
            hidden, count = rpn.conv(level).relu().permute(0, 2, 3, 1), min(settings.test_candidates, self.max_top_k)
            logits = rpn.objectness(hidden).flatten(1).where(inside, EXCLUDED_LOGIT)
            # A small level has fewer anchors.
            logits, top_indices = F.pad(logits, (0, count), value=EXCLUDED_LOGIT).topk(count)
            top_indices = top_indices * (logits > EXCLUDED_LOGIT)
            deltas = gather_per_image(rpn.deltas(hidden).reshape(len(sizes), -1, 4), top_indices)
            per_level.append((logits, deltas, anchors[top_indices], torch.full_like(top_indices, level_index)))
        logits, deltas, anchors, level_indices = (torch.cat(column, 1) for column in zip(*per_level, strict=True))
        logits, order = self._select_top(logits, logits.shape[1])
        xyxy = clip_boxes(gather_per_image(decode_boxes(deltas, anchors), order), sizes)
        candidates = Boxes(xyxy, level_indices.gather(1, order), has_area(xyxy) & (logits > EXCLUDED_LOGIT))
        index, mask = _apply_nms(candidates, NMS_IOU, settings.proposals)
        return gather_per_image(xyxy, index), mask

    def _select_top(self, scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Return up to `count` of the highest `scores` [B, N] per image in descending order, and their indices."""
        return scores.topk(min(count, scores.shape[1], self.max_top_k))


class _StackedPooler:
    """RoIAlign on all levels in one call, so that no shape depends on how many boxes a level has.

    The levels lie below one another in one map. Each has a border of repeated cells, which gives the samples at its
    edges the values that RoIAlign gives them on the level alone.
    """

    def __init__(self, levels: list[Tensor], strides: list[int]) -> None:
        width = levels[0].shape[3]
        padded = [F.pad(level, (1, 1 + width - level.shape[3], 1, 1), mode="replicate") for level in levels]
        self.stacked_map, self.strides = torch.cat(padded, 2), strides
        self.first_rows = list(accumulate((level.shape[2] for level in padded[:-1]), initial=1))

    def pool_boxes(self, xyxy: Tensor, box_levels: Tensor, bins: int) -> Tensor:
        """Return the features [B * P, bins * bins * C] of xyxy [B, P, 4] on the levels `box_levels` [B, P]."""
        scales = torch.tensor([1 / stride for stride in self.strides])[box_levels]
        first_rows = torch.zeros_like(scales)
        for level_index, first_row in enumerate(self.first_rows):
            first_rows = first_rows + (box_levels == level_index).float() * first_row
        offsets = torch.stack([torch.ones_like(scales), first_rows] * 2, -1)
        image_index = torch.arange(len(xyxy), dtype=xyxy.dtype)[:, None, None].expand_as(xyxy[..., :1])
        rois = torch.cat([image_index, xyxy * scales[..., None] + offsets], -1).flatten(0, 1)
        pooled = roi_align(self.stacked_map, rois, bins, 1.0, SAMPLES_PER_BIN, aligned=True)
        return pooled.permute(0, 2, 3, 1).flatten(1)


def _apply_nms(boxes: Boxes, iou: float, limit: int) -> tuple[Tensor, Tensor]:
    """Return the index and mask [B, limit] of the boxes that NMS keeps. `boxes` is sorted by descending score."""
    offset_xyxy = (boxes.xyxy + boxes.labels[..., None] * (boxes.xyxy.max() + 1)) * boxes.mask[..., None]
    priority = torch.arange(boxes.mask.shape[1], 0, -1).float()
    is_selected = torch.stack([(0 * priority).scatter(0, nms(xyxy, priority, iou), 1.0) for xyxy in offset_xyxy])
    priority, index = (priority * is_selected * boxes.mask).topk(min(limit, len(priority)))
    return index, priority > 0
