"""Copy-paste augmentation of the student's views, which oversamples the objects of rare classes.

With few labelled images, a model overfits to their backgrounds and frequent classes. Copy-paste counteracts both.
"""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from cachetools import LRUCache, cached

from cucssod.data.images import ImageError
from cucssod.loading.image_reader import ImageReader
from cucssod.loading.transforms import Augmenter, PastedObjects, View, flip_view, resize_view
from cucssod.ops.transfer import copy_to_device

MARGINS = (0.05, 0.4)  # fractions of the box's side; a cut along the box edge would leak the box position
MAX_SIDE_FRACTION = 0.6  # of the target view's side
MIN_VISIBLE = 0.6  # the fraction of a box that must be visible for it to keep its label
CLASS_BALANCE_POWER = 0.5  # a class is sampled in proportion to this power of its box count
MAX_OCCLUSION = 0.15  # the fraction of an existing box that all patches together may occlude
REGIONS_PER_SCALE, FALLBACK_SCALES = 32, (1, 0.6)
CACHE_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Patch:
    """An image crop of a labelled box with its context."""

    pixels: np.ndarray  # [h, w, 3]
    box: np.ndarray  # [4] the labelled box, in the patch's coordinates
    xyxy: np.ndarray  # [N, 4] all boxes that intersect the patch
    labels: np.ndarray  # [N]
    scale: np.ndarray  # [2] view pixels per patch pixel, at the base size


class InstanceBank:
    """The boxes of one or more datasets, as patches for copy-paste.

    If the patches exceed the cache, groups of images are used in rotation, so that not every patch needs a decoding.
    """

    def __init__(self, *readers: ImageReader) -> None:
        self.readers, annotations = readers, [reader.source_dataset.boxes for reader in readers]
        # [N, 3] each box's dataset index, image index and box index
        box_keys = np.vstack(
            [np.c_[np.full(len(boxes), index), boxes.image, : len(boxes)] for index, boxes in enumerate(annotations)]
        )
        labels = np.concatenate([boxes.label for boxes in annotations])
        weights = np.bincount(labels)[labels] ** (CLASS_BALANCE_POWER - 1)
        images, image_indices = np.unique(box_keys[:, :2], axis=0, return_inverse=True)
        group_count = max(1, min(len(images), math.ceil(sum(map(_estimate_patch_bytes, readers)) / CACHE_BYTES)))
        self.steps_per_group = max(1, len(images) // group_count)  # about one image is decoded per step
        group_masks = (image_indices.ravel() % group_count == group for group in range(group_count))
        self._groups = [(box_keys[mask], np.cumsum(weights[mask]) / weights[mask].sum()) for mask in group_masks]
        cache: LRUCache = LRUCache(
            CACHE_BYTES, lambda patches: 1 + sum(patch.pixels.nbytes for patch in patches.values())
        )
        self._get_cached_patches = cached(cache, condition=threading.Condition())(self._extract_patches)

    def sample_patches(self, rng: np.random.Generator, step: int) -> list[Patch]:
        """Sample the patches for one view."""
        box_keys, cumulative_weights = self._groups[step // self.steps_per_group % len(self._groups)]
        count = rng.integers(self.readers[0].settings.paste + 1) if len(box_keys) else 0
        sampled_keys = box_keys[np.searchsorted(cumulative_weights[:-1], rng.random(count))].tolist()
        patches = (self._get_cached_patches(*image_key).get(box_index) for *image_key, box_index in sampled_keys)
        return list(filter(None, patches))

    def _extract_patches(self, dataset_index: int, image_index: int) -> dict[int, Patch]:
        """Extract all patches of an image at once, by box index, because decoding dominates the cost."""
        reader = self.readers[dataset_index]
        try:
            pixels = reader.read_source_image(image_index)
        except ImageError:  # the loader logs it when it samples this image
            return {}
        size, box_indices = reader.source_dataset.sizes[image_index], reader.source_dataset.get_box_indices(image_index)
        decode_scale = np.array(pixels.shape[1::-1]) / size
        boxes, scale = reader.source_dataset.boxes[box_indices], reader.settings.get_resize_scale(*size) / decode_scale
        xyxy = (boxes.xyxy * np.tile(decode_scale, 2)).clip(0, np.tile(pixels.shape[1::-1], 2))
        patches = {}
        for box_index, box in zip(box_indices.tolist(), xyxy, strict=True):
            x0, y0, x1, y1 = window = _expand_box(box, MARGINS[1], pixels)
            is_intersecting, corner = compute_coverage(xyxy, window[None])[:, 0] > 0, np.tile(window[:2], 2)
            patches[box_index] = Patch(
                pixels[y0:y1, x0:x1].copy(),
                box - corner,
                xyxy[is_intersecting] - corner,
                boxes.label[is_intersecting],
                scale,
            )
        return patches


def _estimate_patch_bytes(reader: ImageReader) -> float:
    """Estimate the total size of all patches of a dataset."""
    sizes, boxes = reader.source_dataset.sizes, reader.source_dataset.boxes
    return reader.estimate_decoded_bytes(
        np.minimum(boxes.xywh[:, 2:] * (1 + 2 * MARGINS[1]), sizes[boxes.image]), boxes.image
    )


def paste_patches(target: View, existing_xyxy: np.ndarray, patches: Sequence[Patch], augmenter: Augmenter) -> View:
    """Paste into `target` those `patches` that fit beside its boxes `existing_xyxy` [N, 4], in image coordinates."""
    if not patches:
        return target
    rng, settings = augmenter.rng, augmenter.settings
    pixels = target.pixels.clone()
    existing_xyxy = transform_xyxy(existing_xyxy, target.matrix)
    pasted = PastedObjects()
    occlusion: np.ndarray = np.zeros(len(existing_xyxy))
    for patch in patches:
        window = _expand_box(patch.box, rng.uniform(*MARGINS, 4), patch.pixels)
        scale = patch.scale * rng.uniform(*settings.scale) / settings.stretch ** (rng.random() * rng.permutation(2))
        regions = _sample_regions((window[2:] - window[:2]) * scale, np.array(target.size), rng)
        # [boxes, regions]
        new_occlusion = occlusion[:, None] + compute_coverage(np.vstack([existing_xyxy, pasted.xyxy]), regions)
        if not (fits := (new_occlusion <= MAX_OCCLUSION).all(axis=0)).any():
            continue
        # Select the largest size that fits, and then the region with the least occlusion.
        best_index = np.lexsort((new_occlusion.sum(axis=0), np.arange(len(regions)) // REGIONS_PER_SCALE, ~fits))[0]
        x0, y0, x1, y1 = region = regions[best_index].tolist()
        view, xyxy, labels = _render_patch(patch, window, (x1 - x0, y1 - y0), target, augmenter)
        pixels[:, y0:y1, x0:x1] = view.pixels
        occlusion = np.append(new_occlusion[:, best_index], np.zeros(len(labels)))
        pasted = PastedObjects(
            np.vstack([pasted.regions, region]),
            np.vstack([pasted.xyxy, xyxy + np.tile(region[:2], 2)]),
            np.concatenate([pasted.labels, labels]),
        )
    return replace(target, pixels=pixels, pasted=pasted)


def _sample_regions(size: np.ndarray, view_size: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample regions [P, 4] within `view_size` [2] for a patch of `size` [2], and then for smaller copies."""
    scales = np.repeat(FALLBACK_SCALES, REGIONS_PER_SCALE)[:, None] * min(1, *(MAX_SIDE_FRACTION * view_size / size))
    sizes = np.maximum(1, size * scales).astype(int)
    corners = rng.integers(view_size - sizes + 1)
    return np.hstack([corners, corners + sizes])


def _render_patch(
    patch: Patch, window: np.ndarray, size: tuple[int, int], target: View, augmenter: Augmenter
) -> tuple[View, np.ndarray, np.ndarray]:
    """Return the `window` of `patch` resized to `size`, with its visible boxes [N, 4] and their labels [N]."""
    (x0, y0, x1, y1), window_size = window, window[2:] - window[:2]
    pixels = copy_to_device(np.ascontiguousarray(patch.pixels[y0:y1, x0:x1]), target.pixels.device)
    view = augmenter.augment_colors(resize_view(View.from_pixels(pixels, (x1 - x0, y1 - y0)), size))
    view = flip_view(view) if target.is_flipped else view  # the flip flag applies to every object
    is_visible = compute_coverage(patch.xyxy, window[None])[:, 0] >= MIN_VISIBLE
    corner, limits = np.tile(window[:2], 2), np.tile(window_size, 2)
    xyxy = (patch.xyxy[is_visible] - corner).clip(0, limits)
    return view, transform_xyxy(xyxy, view.matrix), patch.labels[is_visible]


def compute_coverage(boxes: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Return the fraction [N, P] of each of `boxes` [N, 4] that lies in each of `regions` [P, 4]."""
    start, end = np.maximum(boxes[:, None, :2], regions[:, :2]), np.minimum(boxes[:, None, 2:], regions[:, 2:])
    intersection_sides = end - start
    return intersection_sides.clip(min=0).prod(axis=2) / (boxes[:, 2:] - boxes[:, :2]).prod(axis=1, keepdims=True).clip(
        min=1e-9
    )


def transform_xyxy(xyxy: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return the bounding boxes of xyxy [N, 4] after the affine `matrix` [3, 3], as `apply_affine_to_boxes` does."""
    corners = xyxy[:, [[0, 1], [2, 1], [0, 3], [2, 3]]] @ matrix[:2, :2].T + matrix[:2, 2]
    return np.hstack([corners.min(axis=1), corners.max(axis=1)])


def _expand_box(xyxy: np.ndarray, margins: np.ndarray | float, pixels: np.ndarray) -> np.ndarray:
    """Expand the box `xyxy` by `margins` to an integer window [4] within `pixels`, at least one pixel in size."""
    sides, signed_margins = np.tile(xyxy[2:] - xyxy[:2], 2), margins * np.array([-1, -1, 1, 1])
    expanded, size = xyxy + sides * signed_margins, np.array(pixels.shape[1::-1])
    start = np.floor(expanded[:2]).clip(0, size - 1)
    return np.concatenate([start, np.ceil(expanded[2:]).clip(start + 1, size)]).astype(int)
