"""Segmentation augmentations: a weak view that is a fixed-size random crop, and the papers' strong augmentations."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import functional as vision

from cucssod.data.masks import IGNORE
from cucssod.loading.crop_settings import CropSettings
from cucssod.loading.transforms import (
    COLOR_TRANSFORMS,
    FILL,
    Augmenter,
    View,
    crop_view,
    flip_view,
    resize_view,
    rotate_view,
    translate_view,
    warp_view,
)

MAX_SEARCH_SIDE = 1024  # a mask with a longer side is subsampled
CUTMIX_AREAS, CUTMIX_RATIO = (0.02, 0.4), 0.3
RAND_AUGMENT_OP_COUNT, CUTOUT_COUNT = 3, 3


@dataclass(frozen=True)
class SegmentationTransforms:
    """The random views of an image and its mask. Each `make_*_view` method is a view function of a `DataSource`."""

    settings: CropSettings

    def make_weak_view(self, augmenter: Augmenter, view: View) -> View:
        return self._sample_crop(augmenter, view, self.settings.pool_scale or self.settings.scale)

    def _sample_crop(
        self, augmenter: Augmenter, view: View, scale: tuple[float, float], anchor_point: np.ndarray | None = None
    ) -> View:
        """Return a randomly scaled crop that contains `anchor_point`, which is given as fractions of the image sides.

        Only the cropped region is resized.
        """
        rng, window = augmenter.rng, np.array(self.settings.window)
        scaled_size = np.array(augmenter.settings.get_resized_shape(*view.original_size, rng.uniform(*scale)))
        visible_size = np.minimum(window, scaled_size)
        region_size = (visible_size * view.size / scaled_size).round().clip(1, view.size).astype(int)
        max_corner, overhang = view.size - region_size, (self.settings.overhang * region_size).astype(int)
        if anchor_point is None:
            corner = rng.integers(-overhang, max_corner + overhang + 1)
        else:
            corner = (anchor_point * view.size).astype(int) - rng.integers(region_size)
        x, y = corner.clip(0, max_corner).tolist()
        view = resize_view(crop_view(view, x, y, *region_size.tolist()), tuple(visible_size.tolist()))
        view = flip_view(view) if rng.random() < self.settings.flip else view
        right_padding, bottom_padding = (window - visible_size).tolist()
        return replace(view, pixels=F.pad(view.pixels, (0, right_padding, 0, bottom_padding), value=FILL))

    def make_labeled_view(self, augmenter: Augmenter, view: View) -> View:
        rng, anchor_point = augmenter.rng, None
        # Uniformly sampled crops of a large image would rarely contain a small defect.
        if (
            view.mask is not None
            and self.settings.aimed
            and self.settings.needs_sliding_window(int(self.settings.size))
            and rng.random() < self.settings.aimed
        ):
            anchor_point = _sample_minority_class_point(view.mask, rng)
        view = self._sample_crop(augmenter, view, self.settings.scale, anchor_point)
        return self.augment_colors(augmenter, view) if rng.random() < self.settings.labeled_colors else view

    def make_strong_view(self, augmenter: Augmenter, view: View) -> View:
        """Return the strong view, before CutMix, of the weak `view`."""
        rng, sides = augmenter.rng, np.array(view.size)
        if self.settings.shrink < 1:
            region_size = (sides * rng.uniform(self.settings.shrink, 1)).round().astype(int)
            view = crop_view(view, *rng.integers(sides - region_size + 1).tolist(), *region_size.tolist())
            view = resize_view(view, tuple((sides * self.settings.shrink).round().astype(int).tolist()))
            view = flip_view(view) if self.settings.flip else view
        return self.augment_colors(augmenter, view) if rng.random() < self.settings.strong_colors else view

    def augment_colors(self, augmenter: Augmenter, view: View) -> View:
        """Apply UniMatch's color augmentations."""
        rng, pixels = augmenter.rng, view.pixels.contiguous()
        if rng.random() < 0.8:
            factors = [
                *rng.uniform(1 - self.settings.jitter, 1 + self.settings.jitter, 3),
                rng.uniform(-self.settings.hue, self.settings.hue),
            ]
            adjustments = (
                vision.adjust_brightness,
                vision.adjust_contrast,
                vision.adjust_saturation,
                vision.adjust_hue,
            )
            for index in rng.permutation(4 if self.settings.hue else 3):
                pixels = adjustments[index](pixels, float(factors[index]))
        if rng.random() < self.settings.greyscale:
            pixels = vision.rgb_to_grayscale(pixels, 3)
        if rng.random() < self.settings.blur:
            pixels = _apply_gaussian_blur(pixels, rng.uniform(0.1, 2))
        return replace(view, pixels=pixels)

    def apply_rand_augment(self, augmenter: Augmenter, view: View) -> View:
        """Apply RandAugment and then Cutout, which gives the three-stage method's strong view."""
        rng, color_transforms = augmenter.rng, list(COLOR_TRANSFORMS.values())
        for choice in rng.integers(len(color_transforms) + 5, size=RAND_AUGMENT_OP_COUNT)[
            rng.random(RAND_AUGMENT_OP_COUNT) < 0.5
        ]:
            level, geometric_index = int(rng.integers(1, 10)), choice - len(color_transforms)
            signed_level, shear = level * int(rng.choice([-1, 1])), np.eye(3)
            if geometric_index < 0:
                view = replace(view, pixels=color_transforms[choice](view.pixels, level))
            elif geometric_index < 2:
                shear[geometric_index, 1 - geometric_index] = 0.03 * signed_level
                view = warp_view(view, shear)
            elif geometric_index < 4:
                view = translate_view(view, *((signed_level, 0), (0, signed_level))[geometric_index - 2])
            else:
                view = rotate_view(view, math.radians(3 * signed_level))
        pixels = view.pixels.clone()
        for x, y in (rng.integers(view.size, size=(CUTOUT_COUNT, 2)) - self.settings.cutout // 2).tolist():
            pixels[:, max(0, y) : y + self.settings.cutout, max(0, x) : x + self.settings.cutout] = FILL
        return replace(view, pixels=pixels)

    def sample_cutmix_masks(self, like: Tensor) -> Tensor:
        """Return masks of the shape of `like` [B, H, W] that are true inside each image's CutMix box, if it has one."""
        rng, boxes = np.random.default_rng(int(torch.randint(2**62, ()))), torch.zeros_like(like, dtype=torch.bool)
        sides = np.array(like.shape[1:])
        for box in (box for box in boxes if rng.random() < self.settings.cutmix):
            area_fraction, ratio = rng.uniform(*CUTMIX_AREAS), np.inf
            while area_fraction * max(ratio, 1 / ratio) > 1:
                ratio = rng.uniform(CUTMIX_RATIO, 1 / CUTMIX_RATIO)
            box_size = (sides * np.sqrt([area_fraction * ratio, area_fraction / ratio])).astype(int)
            (y, x), (height, width) = rng.integers(sides - box_size + 1), box_size
            box[y : y + height, x : x + width] = True
        return boxes


def _sample_minority_class_point(mask: np.ndarray, rng: np.random.Generator) -> np.ndarray | None:
    """Return x and y, as fractions of the sides, of a random pixel. Its class is uniform over all but the largest."""
    stride = max(mask.shape) // MAX_SEARCH_SIDE + 1
    counts = np.bincount((subsampled := mask[::stride, ::stride]).ravel())[:IGNORE]
    if not len(minority_classes := np.setdiff1d(np.flatnonzero(counts), counts.argmax())):
        return None
    position = rng.choice(np.argwhere(subsampled == rng.choice(minority_classes)))
    return ((stride * position + 0.5) / mask.shape)[::-1]


def _apply_gaussian_blur(pixels: Tensor, sigma: float) -> Tensor:
    """Apply a Gaussian blur as two matrix products, which is several times as fast as torchvision's convolution."""

    def build_kernel_matrix(side: int) -> Tensor:
        positions = torch.arange(side, device=pixels.device)
        weights = (-0.5 * ((positions[:, None] - positions) / sigma).square()).clamp(min=-30).exp()
        return weights / weights.sum(1, keepdim=True)

    return (
        (build_kernel_matrix(pixels.shape[1]) @ pixels.float() @ build_kernel_matrix(pixels.shape[2]).T)
        .round_()
        .to(torch.uint8)
    )
