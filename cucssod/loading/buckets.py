"""The few shapes to which an accelerator pads its training batches, because it plans its kernels once per shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cucssod.data.dataset import Dataset
from cucssod.loading.settings import ViewSettings
from cucssod.structures import SIZE_DIVISIBILITY

SIZE_COUNT = 4  # per batch size, of which a run has two: with and without unlabelled images
SIZE_QUANTILE, BOX_COUNT_QUANTILE = 0.9, 0.99  # so that a few outliers do not enlarge every batch
BOXES_PER_PATCH = 4  # reserved per pasted patch, which also contains the neighbors of its object


@dataclass(frozen=True)
class ShapeBuckets:
    image_sizes: Sequence[tuple[int, int]]  # widths and heights in ascending order
    box_count: int

    def select_image_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the first size that contains `width` x `height`, or that size itself if none does."""
        return next((size for size in self.image_sizes if size[0] >= width and size[1] >= height), (width, height))

    def select_box_count(self, count: int) -> int:
        """Return `box_count`, doubled as often as `count` boxes per image require."""
        return self.box_count << ((count - 1) // self.box_count).bit_length()


def plan_shape_buckets(datasets: Sequence[Dataset], settings: ViewSettings) -> ShapeBuckets:
    """Return buckets that divide the range `settings.scale` evenly. The largest holds every view of `datasets`.

    The others depend only on the first dataset, the labelled one, so that all stages of a run share them.
    """

    def compute_size(image_sizes: np.ndarray, factor: float, quantile: float) -> tuple[int, int]:
        unique_sizes, counts = np.unique(image_sizes, axis=0, return_counts=True)
        view_sizes = [settings.get_resized_shape(width, height, factor) for width, height in unique_sizes.tolist()]
        sides = np.quantile(np.repeat(view_sizes, counts, axis=0), quantile, axis=0)
        width, height = (SIZE_DIVISIBILITY * math.ceil(side / SIZE_DIVISIBILITY) for side in sides)
        return width, height

    labeled, (*factors, max_factor) = datasets[0], np.linspace(*settings.scale, SIZE_COUNT + 1)[1:].tolist()
    sizes = [compute_size(labeled.sizes, factor, SIZE_QUANTILE) for factor in factors]
    sizes.append(compute_size(np.vstack([dataset.sizes for dataset in datasets]), max_factor, 1))
    box_count = math.ceil(np.quantile(labeled.image_counts, BOX_COUNT_QUANTILE)) + BOXES_PER_PATCH * settings.paste
    return ShapeBuckets(sizes, max(1, box_count))
