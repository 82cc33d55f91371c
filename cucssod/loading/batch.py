"""A batch of augmented views, with the matrices that transform boxes and masks between views."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cucssod.data.dataset import Annotations
from cucssod.data.masks import IGNORE
from cucssod.loading.buckets import ShapeBuckets
from cucssod.loading.copy_paste import MIN_VISIBLE, compute_coverage, transform_xyxy
from cucssod.loading.transforms import View
from cucssod.ops.boxes import (
    IGNORE_LABEL,
    MIN_SIDE,
    Boxes,
    compute_box_areas,
    compute_pairwise_intersection,
    join_boxes,
)
from cucssod.ops.mask_ops import warp_mask
from cucssod.ops.transfer import copy_to_device
from cucssod.structures import ImageBatch, compute_padded_size, pad_images


class AugmentedBatch:
    buckets: ShapeBuckets | None = None  # the shapes to pad to, if not the smallest possible ones

    def __init__(
        self,
        views: Sequence[View],
        rows: Sequence[int] = (),
        annotations: Sequence[Annotations] = (),
        ignore_regions: Sequence[np.ndarray] = (),
    ) -> None:
        self.rows = rows  # each image's index in its dataset
        self.images = [view.pixels for view in views]  # each [3, h, w] uint8
        self.matrices = np.stack([view.matrix for view in views])
        self.device = self.images[0].device
        self.sizes = self._to_float_tensor([view.size for view in views])  # [B, 2]
        self._original_sizes = [view.original_size for view in views]
        self.is_flipped = [view.is_flipped for view in views]  # whether views.marked_flip flipped each view
        self.flip_flags = copy_to_device(self.is_flipped, self.device)  # [B] the same on the device
        self._annotations, self._pasted = annotations, [view.pasted for view in views]
        self._views, self._ignore_regions = views, ignore_regions  # each xyxy [N, 4] in the image's coordinates

    def __len__(self) -> int:
        return len(self.images)

    @property
    def boxes_per_image(self) -> float:
        return sum(map(len, self._annotations)) / len(self)

    def upload_targets(self, buckets: ShapeBuckets | None) -> None:
        """Pad to `buckets`, and copy the targets to the device now, so that computing the losses copies nothing."""
        self.buckets = buckets
        self.get_targets()

    def get_targets(self) -> Boxes:
        """Return the annotated boxes in the coordinates of these views, then any ignore regions and pasted boxes."""
        return self._targets[0]

    def get_uncertainties(self) -> Tensor:
        """Return the uncertainty [B, K] of each target. It is 0 for ignore regions and pasted boxes."""
        return self._targets[1]

    @cached_property
    def _targets(self) -> tuple[Boxes, Tensor]:
        # NumPy transforms these few boxes in less time than launching the kernels would take.
        rows, no_regions = [], [np.empty((0, 4))] * len(self)
        for view, boxes, regions in zip(
            self._views, self._annotations, self._ignore_regions or no_regions, strict=True
        ):
            xyxy = transform_xyxy(np.vstack([boxes.xyxy, regions]), view.matrix).clip(0, view.size * 2)
            labels = np.concatenate([boxes.label, np.full(len(regions), IGNORE_LABEL), view.pasted.labels])
            is_visible = compute_coverage(xyxy, view.pasted.regions).sum(axis=1) <= 1 - MIN_VISIBLE
            is_visible[len(boxes) :] = True  # a patch does not end an ignore region
            mask = is_visible & (xyxy[:, 2:] - xyxy[:, :2] > MIN_SIDE).all(axis=1)
            mask = np.append(mask, np.ones(len(view.pasted.labels), bool))
            rows.append((np.vstack([xyxy, view.pasted.xyxy]), labels, mask, boxes.uncertainty))
        dtypes = [np.float32, np.int64, np.bool, np.float32]
        *columns, uncertainties = self._upload_padded(rows, dtypes, self.buckets)
        return Boxes(*columns), uncertainties

    def map_views(self, transform_view: Callable[[View], View]) -> AugmentedBatch:
        return AugmentedBatch(
            list(map(transform_view, self._views)), self.rows, self._annotations, self._ignore_regions
        )

    def with_images(self, images: Sequence[Tensor]) -> AugmentedBatch:
        """Return these views with their pixels replaced by `images`, each [3, h, w] uint8."""
        return AugmentedBatch(
            [replace(view, pixels=image) for view, image in zip(self._views, images, strict=True)], self.rows
        )

    def with_pasted(self, boxes: Boxes) -> Boxes:
        """Mask the `boxes` that pasted regions occlude, and append the pasted boxes."""
        if not any(len(pasted.regions) for pasted in self._pasted):
            return boxes
        regions, pasted_boxes = self._pasted_boxes
        occluded_fraction = compute_pairwise_intersection(boxes.xyxy, regions).sum(2) / compute_box_areas(boxes.xyxy)
        is_visible = (occluded_fraction <= 1 - MIN_VISIBLE) | (boxes.labels == IGNORE_LABEL)
        return join_boxes(boxes.where(is_visible), pasted_boxes)

    @cached_property
    def _pasted_boxes(self) -> tuple[Tensor, Boxes]:
        """The pasted regions [B, P, 4], and the boxes in them."""
        (regions,) = self._upload_padded([(pasted.regions,) for pasted in self._pasted], [np.float32])
        rows = [(pasted.xyxy, pasted.labels, np.ones(len(pasted.labels))) for pasted in self._pasted]
        return regions, Boxes(*self._upload_padded(rows, [np.float32, np.int64, np.bool]))

    def _upload_padded(
        self, rows: Sequence[Sequence[np.ndarray]], dtypes: Sequence[type], buckets: ShapeBuckets | None = None
    ) -> list[Tensor]:
        """Return a tensor [B, K, ...] for each of `dtypes` from the images' arrays [N, ...], padded with zeros."""
        box_count = max(1, *(len(row[0]) for row in rows))
        box_count = buckets.select_box_count(box_count) if buckets else box_count
        tensors = []
        for arrays, dtype in zip(zip(*rows, strict=True), dtypes, strict=True):
            padded: np.ndarray = np.zeros((len(self), box_count, *arrays[0].shape[1:]), dtype)
            for padded_array, array in zip(padded, arrays, strict=True):
                padded_array[: len(array)] = array
            tensors.append(copy_to_device(padded, self.device))
        return tensors

    def transform_boxes[BoxesT: Boxes](self, boxes: BoxesT, to: AugmentedBatch) -> BoxesT:
        """Transform `boxes` from these views to the views `to` of the same images."""
        return boxes.warp(self._to_float_tensor(to.matrices @ np.linalg.inv(self.matrices)), to.sizes)

    def to_original[BoxesT: Boxes](self, boxes: BoxesT) -> BoxesT:
        return boxes.warp(
            self._to_float_tensor(np.linalg.inv(self.matrices)), self._to_float_tensor(self._original_sizes)
        )

    def stack_images(self) -> Tensor:
        """Return the images as one tensor [B, 3, H, W]. All views must have the same size."""
        return torch.stack(self.images)

    def get_masks(self) -> Tensor:
        """Return the label masks [B, H, W] in the coordinates of these views."""
        return self._warp_masks([copy_to_device(view.mask, self.device) for view in self._views], self.matrices)

    def get_valid_pixel_mask(self) -> Tensor:
        """Return a mask [B, H, W] that is true for image pixels and false for padding."""
        single_pixel = torch.zeros(1, 1, dtype=torch.uint8, device=self.device)
        pixel_to_image = np.stack([np.diag([*size, 1]) for size in self._original_sizes])
        return self._warp_masks([single_pixel] * len(self), self.matrices @ pixel_to_image) != IGNORE

    def transform_masks(self, labels: Tensor, to: AugmentedBatch) -> Tensor:
        """Transform `labels` [B, H, W] from these views to the views `to` of the same images."""
        return to._warp_masks(list(labels), to.matrices @ np.linalg.inv(self.matrices))

    def _warp_masks(self, masks: Sequence[Tensor], matrices: np.ndarray) -> Tensor:
        height, width = self.images[0].shape[1:]
        pairs = zip(masks, matrices, strict=True)
        return torch.stack([warp_mask(mask, matrix, (width, height), IGNORE) for mask, matrix in pairs]).long()

    def _to_float_tensor(self, values: object) -> Tensor:
        return copy_to_device(values, self.device, torch.float32)


def collate_images(*batches: AugmentedBatch) -> ImageBatch:
    """Pad the images of all `batches`, in order, into one input for a detector."""
    images = [image for views in batches for image in views.images]
    size, buckets = compute_padded_size(images), batches[0].buckets
    pixels = pad_images(images, *(buckets.select_image_size(*size) if buckets else size))
    sizes, flip_flags = zip(*((views.sizes, views.flip_flags) for views in batches), strict=True)
    return ImageBatch(pixels, torch.cat(sizes), torch.cat(flip_flags))
