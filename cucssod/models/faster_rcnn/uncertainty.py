"""The RoI head's class uncertainty (CUC) and box uncertainty (jitter).

All boxes of a call share the random draws. Each box still gets independent passes, and its result does not depend on
the other boxes in the batch.
"""

import torch
from torch import Tensor

from cucssod.models.faster_rcnn.roi_head import ROIS_PER_CHUNK, RoiHead
from cucssod.models.settings import DropoutSettings, JitterSettings
from cucssod.ops.boxes import Boxes, get_box_sizes
from cucssod.ops.pyramid import MultiScaleFeatures
from cucssod.ops.selection import PackedIndex, apply_in_chunks


def sample_dropout_masks(head: RoiHead, settings: DropoutSettings) -> Tensor:
    """Return the factors [2, passes, 1, D] that follow the first and the second shared layer."""
    keep_probability = 1 - settings.dropout
    draws = torch.rand(2, settings.passes, 1, head.settings.width, device=head.first.weight.device)
    return (draws < keep_probability) / keep_probability


def compute_class_variance(head: RoiHead, embeddings: Tensor, labels: Tensor, masks: Tensor) -> Tensor:
    """Return the variance [R] of the probability of labels [R] for embeddings [R, D] under the dropout `masks`."""
    if not len(labels):
        return labels.float()
    first_masks, second_masks = masks.to(embeddings.dtype)

    def compute_chunk(embeddings: Tensor, labels: Tensor) -> Tensor:
        hidden = head.second(embeddings * first_masks).relu_().mul_(second_masks)  # [passes, R, D]
        probabilities = head.classifier(hidden).float().softmax(-1)
        return probabilities.gather(2, labels[:, None].expand(len(hidden), -1, 1))[..., 0].var(0)

    return apply_in_chunks(compute_chunk, ROIS_PER_CHUNK // len(first_masks), embeddings, labels)


def compute_box_jitter(head: RoiHead, features: MultiScaleFeatures, boxes: Boxes, settings: JitterSettings) -> Tensor:
    """Return the standard deviation [B, K] of each box's regressed jittered copies, as a fraction of its size."""
    selection = PackedIndex(boxes.mask)
    xyxy, image_index, copy_count = selection.pack(boxes.xyxy), selection.image, settings.copies
    noise = settings.noise * torch.randn(copy_count, 1, 4, device=xyxy.device)
    if not len(xyxy):
        return torch.zeros_like(boxes.mask, dtype=torch.float32)
    jittered = (xyxy + noise * get_box_sizes(xyxy).clamp(min=1).repeat(1, 2)).flatten(0, 1)
    hidden = head.compute_hidden(head.embed_rois(features, jittered, image_index.repeat(copy_count)))
    refined = head.regress_boxes(hidden, jittered, selection.pack(boxes.labels).repeat(copy_count))
    refined = torch.minimum(refined.view(copy_count, -1, 4).clamp(min=0), features.sizes[image_index].repeat(1, 2))
    deviation = refined.std(0) / get_box_sizes(refined.mean(0)).clamp(min=1).repeat(1, 2)
    return selection.unpack(deviation.mean(1))
