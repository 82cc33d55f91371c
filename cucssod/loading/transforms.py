"""Soft Teacher's weak, labelled and strong augmentations, which run on the device that holds the pixels."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import functional as vision

from cucssod.loading.settings import ColorTransformName, ViewSettings
from cucssod.ops.transfer import copy_to_device

FILL = 125
BLUR_KERNEL = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13  # Pillow's SMOOTH filter


class PastedObjects(NamedTuple):
    """The objects that copy-paste added to a view, in the view's coordinates."""

    regions: np.ndarray = np.empty((0, 4))  # [P, 4]
    xyxy: np.ndarray = np.empty((0, 4))  # [N, 4] the ground-truth boxes in the regions
    labels: np.ndarray = np.empty(0, np.int64)  # [N]


@dataclass(frozen=True)
class View:
    pixels: Tensor  # [3, h, w] uint8
    matrix: np.ndarray  # [3, 3] from the original image's coordinates to this view's
    original_size: tuple[int, int]  # the original image's width and height
    is_flipped: bool = False  # whether views.marked_flip flipped it, so that separate class weights apply
    pasted: PastedObjects = PastedObjects()  # noqa: RUF009 (never mutated)
    mask: np.ndarray | None = None  # [H, W] the labels of the original image

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[2], self.pixels.shape[1]

    @staticmethod
    def from_pixels(pixels: Tensor, original_size: tuple[int, int]) -> View:
        """Create a view of `pixels` [h, w, 3], which may be a downscaled copy of an image of `original_size`."""
        matrix = np.diag([pixels.shape[1] / original_size[0], pixels.shape[0] / original_size[1], 1])
        return View(pixels.permute(2, 0, 1), matrix, original_size)


@dataclass(frozen=True)
class Augmenter:
    """Creates the augmented views of one training step."""

    settings: ViewSettings
    rng: np.random.Generator
    batch_factor: float

    def make_weak_view(self, view: View) -> View:
        size = self.settings.get_resized_shape(*view.original_size, self._sample_scale_factor(batch_factor=1.0))
        return self._apply_random_flip(resize_view(view, size))

    def make_labeled_view(self, view: View) -> View:
        return self.augment_colors(self._apply_flagged_flip(self._apply_random_flip(self._apply_random_resize(view))))

    def make_strong_view(self, view: View) -> View:
        first, second = (self.augment_colors, self._apply_random_affine)[:: self.rng.choice([1, -1])]
        view = self._apply_flagged_flip(self._apply_random_flip(self._apply_random_resize(view)))
        return self._apply_random_erasing(second(first(view)))

    def _sample_scale_factor(self, batch_factor: float) -> float:
        return batch_factor if self.settings.scale_per == "batch" else self.rng.uniform(*self.settings.scale)

    def _apply_random_resize(self, view: View) -> View:
        size = list(self.settings.get_resized_shape(*view.original_size, self._sample_scale_factor(self.batch_factor)))
        # Stretching only shrinks one side, so that the batch needs no additional padding.
        axis = self.rng.integers(2)
        size[axis] = max(1, round(size[axis] / self.settings.stretch ** self.rng.random()))
        return resize_view(view, (size[0], size[1]))

    def _apply_random_flip(self, view: View) -> View:
        return flip_view(view) if self.rng.random() < self.settings.flip else view

    def _apply_flagged_flip(self, view: View) -> View:
        probability = self.settings.marked_flip
        return replace(flip_view(view), is_flipped=True) if probability and self.rng.random() < probability else view

    def augment_colors(self, view: View) -> View:
        transform_name = self.settings.colors[self.rng.integers(len(self.settings.colors))]
        has_shared_curve = self.settings.keep_hue and transform_name in ("autocontrast", "equalize")
        # As [1, 3 * h, w], the three channels are one grayscale image with one histogram.
        pixels = view.pixels.flatten(0, 1)[None] if has_shared_curve else view.pixels
        transformed = COLOR_TRANSFORMS[transform_name](pixels, int(self.rng.integers(1, 10)))
        return replace(view, pixels=transformed.reshape(view.pixels.shape))

    def _apply_random_affine(self, view: View) -> View:
        width, height = view.size
        amount, second_amount = self.rng.uniform(-1, 1, 2)
        shift, max_radians = amount * self.settings.shift, math.radians(self.settings.degrees)
        kind = self.rng.integers(4 if max_radians else 2)
        if kind < 2:
            return translate_view(view, *((round(shift * width), 0), (0, round(shift * height)))[kind])
        if kind == 2:
            return rotate_view(view, amount * max_radians)
        # The reference code shears by tanh of the angle, along x and then y, about the top-left corner.
        shear_x, shear_y = np.eye(3), np.eye(3)
        shear_x[0, 1], shear_y[1, 0] = math.tanh(amount * max_radians), math.tanh(second_amount * max_radians)
        return warp_view(view, shear_y @ shear_x)

    def _apply_random_erasing(self, view: View) -> View:
        if not self.settings.erase_patches:
            return view
        (width, height), pixels = view.size, view.pixels.clone()
        for _ in range(self.rng.integers(1, self.settings.erase_patches + 1)):
            side_fraction = self.rng.uniform(0, self.settings.erase_side)
            w, h = int(side_fraction * width), int(side_fraction * height)
            x, y = self.rng.integers(width - w + 1), self.rng.integers(height - h + 1)
            pixels[:, y : y + h, x : x + w] = FILL
        return replace(view, pixels=pixels)


def resize_view(view: View, size: tuple[int, int]) -> View:
    pixels = vision.resize(view.pixels, [size[1], size[0]], antialias=True)
    return _update_view(view, pixels, np.diag([size[0] / view.size[0], size[1] / view.size[1], 1]))


def flip_view(view: View) -> View:
    return _update_view(view, view.pixels.flip(2), _build_translation(view.size[0], 0) @ np.diag([-1, 1, 1]))


def translate_view(view: View, x: int, y: int) -> View:
    return _update_view(view, F.pad(view.pixels, (x, -x, y, -y), value=FILL), _build_translation(x, y))


def crop_view(view: View, x: int, y: int, width: int, height: int) -> View:
    return _update_view(view, view.pixels[:, y : y + height, x : x + width], _build_translation(-x, -y))


def rotate_view(view: View, radians: float) -> View:
    (width, height), cos, sin = view.size, math.cos(radians), math.sin(radians)
    rotation = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
    return warp_view(
        view, _build_translation(width / 2, height / 2) @ rotation @ _build_translation(-width / 2, -height / 2)
    )


def warp_view(view: View, matrix: np.ndarray) -> View:
    """Apply the affine `matrix` [3, 3] to `view`, keeping its size."""
    (width, height), device = view.size, view.pixels.device
    to_grid = _build_translation(-1, -1) @ np.diag([2 / width, 2 / height, 1]) @ np.linalg.inv(matrix)
    xs, ys = torch.arange(width, device=device) + 0.5, torch.arange(height, device=device)[:, None] + 0.5
    grid = torch.stack([a * xs + (b * ys + c) for a, b, c in to_grid[:2].tolist()], -1)  # [h, w, 2]
    # grid_sample pads with 0, so FILL is subtracted before it and added after it.
    sampled = F.grid_sample(view.pixels[None].float() - FILL, grid[None], align_corners=False)[0]
    return _update_view(view, sampled.add_(FILL + 0.5).to(torch.uint8), matrix)


def _update_view(view: View, pixels: Tensor, matrix: np.ndarray) -> View:
    return replace(view, pixels=pixels, matrix=matrix @ view.matrix)


def _build_translation(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], np.float64)


def adjust_sharpness(pixels: Tensor, factor: float) -> Tensor:
    """Equals torchvision's function for `pixels` [3, h, w], whose blocking upload of the kernel would stall a GPU."""
    if min(pixels.shape[1:]) < 3:
        return pixels
    values, kernel = pixels.float(), copy_to_device(np.tile(BLUR_KERNEL, (3, 1, 1, 1)), pixels.device)
    values[:, 1:-1, 1:-1].lerp_(F.conv2d(values, kernel, groups=3).float().round_(), 1 - factor)
    return values.clamp_(0, 255).byte()


def _build_enhancer(adjust: Callable[[Tensor, float], Tensor]) -> Callable[[Tensor, int], Tensor]:
    return lambda pixels, level: adjust(pixels, 0.1 + 0.18 * level)


# Each function takes pixels and a level from 1 to 9. Contiguous planes let per-channel statistics vectorize.
COLOR_TRANSFORMS: dict[ColorTransformName, Callable[[Tensor, int], Tensor]] = {
    "identity": lambda pixels, level: pixels,
    "autocontrast": lambda pixels, level: vision.autocontrast(pixels.contiguous()),
    "equalize": lambda pixels, level: vision.equalize(pixels.contiguous()),
    "saturation": _build_enhancer(vision.adjust_saturation),
    "contrast": _build_enhancer(vision.adjust_contrast),
    "brightness": _build_enhancer(vision.adjust_brightness),
    "sharpness": _build_enhancer(adjust_sharpness),
    "solarize": lambda pixels, level: vision.solarize(pixels, int(25.6 * level)),
    "posterize": lambda pixels, level: vision.posterize(pixels, 4 - int(0.4 * level)),
}
