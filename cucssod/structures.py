"""The padded batches that a detector takes and returns. B counts the images, and K the boxes per image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from cucssod.ops.boxes import IGNORE_LABEL, Boxes, PerImage
from cucssod.ops.transfer import copy_to_device

SIZE_DIVISIBILITY = 32  # the height and width of a detector's input are multiples of this


@dataclass(frozen=True)
class ImageBatch(PerImage):
    """Images that are padded to one size at their right and bottom edges."""

    pixels: Tensor  # [B, 3, H, W] uint8 RGB, channels last; the padding is 0
    sizes: Tensor  # [B, 2] width and height without the padding
    is_flipped: Tensor  # [B] whether views.marked_flip flipped the image, which may change the class of an object

    @staticmethod
    def from_images(
        images: Sequence[Tensor], is_flipped: Sequence[bool] = (), size_divisibility: int = SIZE_DIVISIBILITY
    ) -> ImageBatch:
        """Pad `images`, each [3, h, w] uint8, to the smallest common size that is a multiple of `size_divisibility`."""
        sizes, device = [(image.shape[2], image.shape[1]) for image in images], images[0].device
        pixels = pad_images(images, *compute_padded_size(images, size_divisibility))
        flags = copy_to_device(is_flipped or [False] * len(images), device, torch.bool)
        return ImageBatch(pixels, copy_to_device(sizes, device, torch.float32), flags)


def compute_padded_size(images: Sequence[Tensor], size_divisibility: int = SIZE_DIVISIBILITY) -> tuple[int, int]:
    """Return the smallest width and height that contain all `images` and are multiples of `size_divisibility`."""
    width, height = (
        math.ceil(max(image.shape[axis] for image in images) / size_divisibility) * size_divisibility for axis in (2, 1)
    )
    return width, height


def pad_images(images: Sequence[Tensor], width: int, height: int) -> Tensor:
    """Pad `images`, each [3, h, w], with zeros to one tensor [B, 3, height, width], channels last."""
    pixels = images[0].new_zeros(len(images), height, width, 3).permute(0, 3, 1, 2)
    for padded_image, image in zip(pixels, images, strict=True):
        padded_image[:, : image.shape[1], : image.shape[2]] = image
    return pixels


@dataclass(frozen=True)
class Targets(Boxes):
    """The ground-truth boxes or pseudo-boxes that a detector trains on."""

    class_weights: Tensor  # [B, K] each box's weight in the class loss: 1 - u for CUC, the blend weight for Mixup
    is_ignored: Tensor  # [B, K] regions that are neither object nor background; `mask` is false for them

    @staticmethod
    def from_boxes(boxes: Boxes, class_weights: Tensor | None = None) -> Targets:
        """Attach `class_weights` [B, N] to the first N boxes per image. The others, such as pasted ones, get 1.

        Boxes with the label `IGNORE_LABEL` become ignore regions.
        """
        weights = boxes.xyxy[:, :0, 0] if class_weights is None else class_weights
        padding = (0, boxes.mask.shape[1] - weights.shape[1])
        is_ignored = boxes.mask & (boxes.labels == IGNORE_LABEL)
        weights = F.pad(weights, padding, value=1)
        return Targets(boxes.xyxy, boxes.labels.clamp(min=0), boxes.mask & ~is_ignored, weights, is_ignored)

    def to_boxes(self) -> Boxes:
        """Return the objects and the ignore regions, which get `IGNORE_LABEL`."""
        return Boxes(self.xyxy, self.labels.masked_fill(self.is_ignored, IGNORE_LABEL), self.mask | self.is_ignored)


@dataclass(frozen=True)
class Detections(Boxes):
    """A detector's predictions for each image, in order of descending score."""

    scores: Tensor  # [B, K]
    embeddings: Tensor  # [B, K, D] the feature vector from which the detector classified each box
