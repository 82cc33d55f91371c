"""The library's loss, extended by class weights per box and by ignore regions. Q counts the queries per image.

The library's losses take no weights, and each architecture has its own. All are sums over the queries, so scaling the
gradient of a query's logits equals weighting its class loss. The logged loss value remains unweighted.
"""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torchvision.ops import box_convert

from cucssod.ops.boxes import compute_box_areas, compute_pairwise_intersection, compute_pairwise_iou
from cucssod.structures import Targets

MIN_IGNORED_FRACTION = 0.5  # of a query's box inside an ignore region
# The pairs of logits and boxes among the arguments of the library's loss functions.
PREDICTION_ARGUMENTS = {
    "logits": "pred_boxes",
    "outputs_class": "outputs_coord",
    "enc_topk_logits": "enc_topk_bboxes",
    "enc_outputs_class": "enc_outputs_coord",
}


def normalize_targets(targets: Targets, sizes: Tensor) -> Targets:
    """Divide the boxes by the widths and heights `sizes` [B, 2]."""
    return replace(targets, xyxy=targets.xyxy / sizes.repeat(1, 2)[:, None])


def build_library_labels(targets: Targets) -> list[dict[str, Tensor]]:
    """Return the normalized `targets` as the `labels` argument of a network."""
    rows = zip(targets.labels, box_convert(targets.xyxy, "xyxy", "cxcywh"), targets.mask, strict=True)
    return [{"class_labels": labels[mask], "boxes": boxes[mask]} for labels, boxes, mask in rows]


def wrap_loss_function(loss_function: Callable, targets: Targets) -> Callable:
    """Return a replacement for a network's `loss_function` that runs in fp32 and weights the normalized `targets`."""
    signature = inspect.signature(loss_function)
    is_weighted = bool((targets.is_ignored | (targets.mask & (targets.class_weights != 1))).any())
    # The outputs of all decoder layers are [B, layers, Q, ...] in the RT-DETR family, and else [layers, B, Q, ...].
    layered_batch_axis = 0 if "denoising_meta_values" in signature.parameters else 1

    def compute_loss(*args: Any, **kwargs: Any) -> tuple[Tensor, Any, Any]:
        call = signature.bind(*args, **kwargs)
        arguments = call.arguments
        arguments |= {name: value.float() for name, value in arguments.items() if isinstance(value, Tensor)}
        if not arguments["pred_boxes"].isfinite().all():  # the library would raise; the trainer reports divergence
            return arguments["pred_boxes"].sum(), {}, None
        for logits_name, boxes_name in PREDICTION_ARGUMENTS.items():
            if is_weighted and (logits := arguments.get(logits_name)) is not None:
                batch_axis = layered_batch_axis if logits.ndim == 4 else 0
                arguments[logits_name], arguments[boxes_name] = _WeightClassGradients.apply(
                    logits, arguments[boxes_name], targets, batch_axis
                )
        with torch.autocast(targets.xyxy.device.type, enabled=False):
            return loss_function(*call.args, **call.kwargs)

    return compute_loss


def compute_query_weights(xyxy: Tensor, is_matched: Tensor, targets: Targets) -> Tensor:
    """Return the class loss weights [B, Q] of the queries with the normalized boxes xyxy [B, Q, 4].

    A matched query has the weight of the target that it overlaps most. Another has 0 on an ignore region, and else 1.
    """
    nearest = compute_pairwise_iou(xyxy, targets.xyxy).where(targets.mask[:, None], -1).argmax(2)
    intersections = compute_pairwise_intersection(xyxy, targets.xyxy) * targets.is_ignored[:, None]
    is_ignored = intersections.amax(2) > MIN_IGNORED_FRACTION * compute_box_areas(xyxy)
    return torch.where(is_matched, targets.class_weights.gather(1, nearest), ~is_ignored)


class _WeightClassGradients(torch.autograd.Function):
    """The identity on logits and boxes, whose backward pass applies `compute_query_weights` to the logits' gradient."""

    @staticmethod
    def forward(context: Any, logits: Tensor, boxes: Tensor, targets: Targets, batch_axis: int) -> tuple[Tensor, ...]:
        context.save_for_backward(boxes)
        context.targets, context.batch_axis = targets, batch_axis
        return logits.view_as(logits), boxes.view_as(boxes)

    @staticmethod
    def backward(context: Any, logit_gradients: Tensor, box_gradients: Tensor) -> tuple[Tensor | None, ...]:
        boxes, gradients = (tensor.movedim(context.batch_axis, 0) for tensor in (*context.saved_tensors, box_gradients))
        # Only matched queries have a box loss, so the library's matching need not be repeated.
        is_matched = gradients.any(-1)
        xyxy = box_convert(boxes.flatten(1, -2), "cxcywh", "xyxy")
        weights = compute_query_weights(xyxy, is_matched.flatten(1), context.targets).view(is_matched.shape)
        return logit_gradients * weights.movedim(0, context.batch_axis)[..., None], box_gradients, None, None
