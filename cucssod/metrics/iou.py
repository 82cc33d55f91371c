"""Intersection over union of masks. Pixels are summed over all images, excluding ignored pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cucssod.data.masks import IGNORE

WORST_IMAGE_COUNT = 8


@dataclass(frozen=True)
class ClassIou:
    pixels: int  # in the ground truth
    iou: float | None  # None for a class that is in neither the ground truth nor the prediction


@dataclass(frozen=True)
class MaskScores:
    miou: float
    pixel_accuracy: float
    per_class: dict[str, ClassIou]


class IouAccumulator:
    """Pixel counts of N images and C classes, accumulated one image at a time."""

    def __init__(self, image_count: int, class_count: int) -> None:
        # [ground truth, prediction]; the last column counts the pixels that are predicted as IGNORE.
        self.confusion = np.zeros((class_count, class_count + 1), np.int64)
        self.intersections, self.unions = np.zeros((2, image_count, class_count), np.int64)
        self.worst_images: list[tuple[float, int, np.ndarray]] = []  # (error rate, image index, predicted mask)

    def add_image(self, image_index: int, ground_truth: np.ndarray, prediction: np.ndarray) -> None:
        """Accumulate one image. `ground_truth` and `prediction` are [h, w] uint8."""
        class_count = len(self.confusion)
        pair_codes = (ground_truth.astype(np.uint16) << 8 | prediction).ravel()
        pair_counts = np.bincount(pair_codes, minlength=2**16).reshape(256, 256)
        confusion = pair_counts[:class_count, [*range(class_count), IGNORE]]
        self.confusion += confusion
        self.intersections[image_index] = confusion.diagonal()
        self.unions[image_index] = confusion.sum(axis=1) + confusion.sum(axis=0)[:-1] - confusion.diagonal()
        error_rate = float(confusion.sum() - confusion.trace()) / ground_truth.size
        self._update_worst_images([(error_rate, image_index, prediction)])

    def _update_worst_images(self, entries: list[tuple[float, int, np.ndarray]]) -> None:
        ranked = sorted(self.worst_images + entries, key=lambda entry: (-entry[0], entry[1]))
        self.worst_images = ranked[:WORST_IMAGE_COUNT]

    @staticmethod
    def merge_shards(shards: Sequence[IouAccumulator]) -> IouAccumulator:
        """Return the sum of `shards`, which have accumulated disjoint images of one dataset."""
        total = IouAccumulator(*shards[0].intersections.shape)
        for shard in shards:
            total.confusion += shard.confusion
            total.intersections += shard.intersections
            total.unions += shard.unions
            total._update_worst_images(shard.worst_images)
        return total

    def compute_mean_ious(self, weights: np.ndarray) -> np.ndarray:
        """Return the mIoU [S] of each resample. `weights` [S, N] is the multiplicity of each image."""
        intersections, unions = weights @ self.intersections.astype(float), weights @ self.unions.astype(float)
        return (intersections / unions.clip(min=1)).sum(axis=1) / (unions > 0).sum(axis=1).clip(min=1)

    def compute_scores(self, class_names: Sequence[str]) -> MaskScores:
        columns = (self.confusion.sum(axis=1), self.intersections.sum(axis=0), self.unions.sum(axis=0))
        per_class = {
            name: ClassIou(pixels, intersection / union if union else None)
            for name, (pixels, intersection, union) in zip(class_names, np.column_stack(columns).tolist(), strict=True)
        }
        accuracy = float(self.intersections.sum() / max(1, int(self.confusion.sum())))
        return MaskScores(float(self.compute_mean_ious(np.ones((1, len(self.unions))))[0]), accuracy, per_class)

    @property
    def precision(self) -> float:
        """The accuracy on the pixels that are not predicted as IGNORE."""
        return float(self.intersections.sum() / max(1, int(self.confusion[:, :-1].sum())))
