"""Box geometry, and the padded batch of boxes that a training step uses. Boxes are xyxy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_LOG_SCALE = math.log(1000 / 16)  # keeps exp() of an untrained head's output finite
MIN_SIDE = 0.01  # in pixels; a box with a smaller side has no area
IGNORE_LABEL = -1  # of a training box that is neither object nor background: a crowd, or an uncertain pseudo-box


@dataclass(frozen=True)
class PerImage:
    """A dataclass of tensors whose first dimension is the image, so that they are sliced together."""

    def __getitem__(self, image_slice: slice) -> Self:
        return type(self)(*(getattr(self, field.name)[image_slice] for field in fields(self)))


@dataclass(frozen=True)
class Boxes(PerImage):
    """A padded batch of boxes. Filters change only `mask`, because boolean indexing synchronizes with the GPU."""

    xyxy: Tensor  # [B, K, 4], K >= 1
    labels: Tensor  # [B, K]
    mask: Tensor  # [B, K], false for padding

    def where(self, keep: Tensor | bool) -> Self:
        return replace(self, mask=self.mask & keep)

    def warp(self, matrices: Tensor, sizes: Tensor) -> Self:
        """Transform the boxes by `matrices` [B, 3, 3], clip them to `sizes` [B, 2], and mask those without area."""
        xyxy = clip_boxes(apply_affine_to_boxes(self.xyxy, matrices), sizes)
        return replace(self, xyxy=xyxy, mask=self.mask & has_area(xyxy))


def join_images[BoxesT: Boxes](*parts: BoxesT) -> BoxesT:
    """Concatenate several batches along the image dimension. The result has the class of the first batch."""
    box_count, boxes_class = max(part.mask.shape[1] for part in parts), type(parts[0])

    def concat_padded(tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat(
            [F.pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, box_count - tensor.shape[1])) for tensor in tensors]
        )

    return boxes_class(*(concat_padded([getattr(part, field.name) for part in parts]) for field in fields(boxes_class)))


def join_boxes(*parts: Boxes) -> Boxes:
    """Concatenate several sets of boxes of the same images along the box dimension."""
    return Boxes(*(torch.cat([getattr(part, field.name) for part in parts], 1) for field in fields(Boxes)))


def gather_per_image(values: Tensor, index: Tensor) -> Tensor:
    """Gather the entries `index` [B, K] of each image's `values` [B, N, ...], which gives [B, K, ...]."""
    return values[torch.arange(len(index), device=index.device)[:, None], index]


def get_box_sizes(xyxy: Tensor) -> Tensor:
    """Return the width and height [..., 2] of the boxes xyxy [..., 4]."""
    return xyxy[..., 2:] - xyxy[..., :2]


def compute_box_areas(xyxy: Tensor) -> Tensor:
    x0, y0, x1, y1 = xyxy.unbind(-1)
    return (x1 - x0) * (y1 - y0)


def has_area(xyxy: Tensor) -> Tensor:
    x0, y0, x1, y1 = xyxy.unbind(-1)
    return (x1 - x0 > MIN_SIDE) & (y1 - y0 > MIN_SIDE)


def clip_boxes(xyxy: Tensor, sizes: Tensor) -> Tensor:
    """Clip xyxy [B, K, 4] to the images' widths and heights `sizes` [B, 2]."""
    return torch.minimum(xyxy.clamp(min=0), sizes.repeat(1, 2)[:, None])


def apply_affine_to_boxes(xyxy: Tensor, matrices: Tensor) -> Tensor:
    """Return the bounding boxes of xyxy [B, K, 4] after the affine `matrices` [B, 3, 3]."""
    # Elementwise products and sums, because autocast would round a matrix product to bf16.
    linear, shift = matrices[:, None, :2, :2], matrices[:, None, :2, 2]
    half_size = get_box_sizes(xyxy) / 2
    center = (linear * (xyxy[..., :2] + half_size)[..., None, :]).sum(-1) + shift
    half_size = (linear.abs() * half_size[..., None, :]).sum(-1)
    return torch.cat([center - half_size, center + half_size], -1)


def compute_pairwise_intersection(first: Tensor, second: Tensor) -> Tensor:
    """Return the intersection areas [B, K, N] of the boxes `first` [B, K, 4] and `second` [B or 1, N, 4]."""
    ax0, ay0, ax1, ay1 = first[..., None].unbind(-2)
    bx0, by0, bx1, by1 = second.mT.contiguous()[:, None].unbind(-2)
    intersection = torch.minimum(ax1, bx1).sub_(torch.maximum(ax0, bx0)).clamp_(min=0)
    return intersection.mul_(torch.minimum(ay1, by1).sub_(torch.maximum(ay0, by0)).clamp_(min=0))


def compute_pairwise_iou(first: Tensor, second: Tensor) -> Tensor:
    """Return the IoUs [B, K, N] of the boxes `first` [B, K, 4] and `second` [B or 1, N, 4]."""
    intersection = compute_pairwise_intersection(first, second)
    return convert_intersection_to_iou(intersection, compute_box_areas(first), compute_box_areas(second))


def convert_intersection_to_iou(intersection: Tensor, first_areas: Tensor, second_areas: Tensor) -> Tensor:
    """Overwrite `intersection` [B, K, N] with the IoUs of boxes with the areas [B, K] and [B or 1, N]."""
    union = (first_areas[..., None] + second_areas[:, None]).sub_(intersection)
    return intersection.div_(union.clamp_(min=1e-9))


def encode_boxes(targets: Tensor, references: Tensor, stds: tuple[float, float] = (1, 1)) -> Tensor:
    """Return Faster R-CNN's deltas [..., 4] from `references` to `targets`, divided by the (shift, scale) `stds`."""
    # The lower bound keeps the deltas of padding finite.
    size, reference_size = get_box_sizes(targets).clamp(min=1e-3), get_box_sizes(references).clamp(min=1e-3)
    shift = (targets[..., :2] + size / 2 - references[..., :2] - reference_size / 2) / reference_size
    return torch.cat([shift / stds[0], (size / reference_size).log() / stds[1]], -1)


def decode_boxes(deltas: Tensor, references: Tensor, stds: tuple[float, float] = (1, 1)) -> Tensor:
    """Apply `deltas` [..., 4] to `references`. This is the inverse of `encode_boxes`."""
    deltas, size = deltas.float(), get_box_sizes(references)
    center = references[..., :2] + size * (0.5 + deltas[..., :2] * stds[0])
    half_size = size / 2 * (deltas[..., 2:] * stds[1]).clamp(max=MAX_LOG_SCALE).exp()
    return torch.cat([center - half_size, center + half_size], -1)
