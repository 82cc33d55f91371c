"""Settings of image sizes, crops and augmentation for segmentation."""

import re
from typing import Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator

from cucssod.data.active_learning import rank_within_groups
from cucssod.data.dataset import Dataset
from cucssod.data.masks import IGNORE
from cucssod.loading.settings import Factor, Side, ViewSettings
from cucssod.settings import ConfigModel, Fraction

MAX_SAMPLED_MASKS, MIN_MASK_IOU = 12, 0.8
LEFT_RIGHT_PATTERN = re.compile(r"(?i)(^|[^a-z])(left|right|l|r)([^a-z]|$)")
CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")


class CropSettings(ConfigModel):
    size: Side | Literal["auto"] = "auto"
    """Images are resized to fit N x N pixels. "auto" derives N from the labelled masks."""
    auto_sizes: tuple[Side, Side] | tuple[()] = ()
    """The range in which "auto" selects the smallest N that preserves the masks' detail. If empty, N is the median long
    side of the images."""
    crop: Side | tuple[Side, Side] = 321
    """The side, or the width and height, of a training crop. It is limited to the size of a typical resized image."""
    whole_up_to: NonNegativeFloat = 2
    """An image whose long side exceeds this multiple of the crop size is predicted with sliding windows of the crop
    size."""
    scale: tuple[Factor, Factor] = (0.5, 2)
    """The range of the random factor by which training multiplies N."""
    pool_scale: tuple[Factor, Factor] | tuple[()] = ()
    """If set, this replaces `scale` for the weak views of unlabelled images. A higher resolution gives better
    pseudo-labels."""
    shrink: float = Field(1, ge=0.5, le=1)
    """Below 1, a strong view is a flipped crop of the weak view, resized to this fraction of its size."""
    overhang: Fraction = 0
    """A crop is sampled up to this fraction of its side beyond the image border and then clamped, so that borders are
    sampled more often."""
    aimed: Fraction = 0
    """With sliding-window prediction, the probability that a labelled crop is placed on a pixel of a minority class."""
    flip: Fraction = 0.5
    """The probability of a horizontal flip. It is set to 0 if a class name contains left or right."""
    labeled_colors: Fraction = 0
    """The probability that a labelled view gets the color augmentations (jitter, hue, greyscale and blur)."""
    strong_colors: Fraction = 1
    """The probability that a strong view gets the color augmentations."""
    jitter: Fraction = 0.5
    """The maximum relative change of brightness, contrast and saturation."""
    hue: float = Field(0.25, ge=0, le=0.5)
    """The maximum hue shift. Both this and greyscale produce wrong labels if color defines a class."""
    greyscale: Fraction = 0.2
    """The probability that the color augmentations convert a view to greyscale."""
    blur: Fraction = 0.5
    """The probability that the color augmentations apply a Gaussian blur."""
    cutmix: Fraction = 0.5
    """The probability that CutMix replaces a rectangle of a strong view with that of another image."""
    cutout: NonNegativeInt = 32
    """The side, in pixels, of the three squares that Cutout erases in the three-stage method."""

    @model_validator(mode="after")
    def _validate_scales(self) -> Self:
        for name, factors in (("scale", self.scale), ("pool_scale", self.pool_scale)):
            if list(factors) != sorted(factors):
                raise ValueError(f"views.{name} is {list(factors)}. Put the smaller factor first.")
        return self

    @property
    def window(self) -> tuple[int, int]:
        return self.crop if isinstance(self.crop, tuple) else (self.crop, self.crop)

    def to_view_settings(self) -> ViewSettings:
        return ViewSettings(size=self.size, scale=(self.scale[0], max((self.scale[1], *self.pool_scale))))

    def resolve_auto_size(self, labeled: Dataset) -> Self:
        """Return these settings with `size`, `crop` and `flip` resolved from the `labeled` dataset."""
        size = max(32, int(np.median(labeled.sizes.max(axis=1))))
        if self.size != "auto":
            size = self.size
        elif self.auto_sizes:
            size = _find_min_size(labeled, min(self.auto_sizes), min(size, max(self.auto_sizes)))
        median_size = np.median(size * labeled.sizes / labeled.sizes.max(axis=1, keepdims=True), axis=0)
        crop = tuple(np.minimum(self.window, median_size.round()).clip(min=32).astype(int).tolist())
        spaced_names = (CAMEL_CASE_BOUNDARY.sub(" ", name) for name in labeled.class_names)
        flip = 0 if any(map(LEFT_RIGHT_PATTERN.search, spaced_names)) else self.flip
        return self.model_copy(update={"size": size, "crop": crop, "flip": flip})

    def needs_sliding_window(self, side: int) -> bool:
        """Return whether an image with the long side `side` is predicted with sliding windows."""
        return side > self.whole_up_to * max(self.window)


def _find_min_size(labeled: Dataset, min_size: int, max_size: int) -> int:
    """Return the smallest input size at which the masks survive downsampling with a mean IoU of MIN_MASK_IOU.

    A model predicts at about half its input resolution, so thin structures need a larger size than compact ones.
    """
    # Sample the classes round-robin, rarest first, so that a defect in one image of twenty is included.
    regions = labeled.boxes
    order = np.lexsort((labeled.class_counts[regions.label], rank_within_groups(regions.label, regions.image)))
    masks = [
        labeled.read_mask(image_index)
        for image_index in list(dict.fromkeys(regions.image[order].tolist()))[:MAX_SAMPLED_MASKS]
    ]
    # Large masks are compared on a grid of sample points.
    grids = [[np.arange(0, side, max(mask.shape) // 500 + 1) for side in mask.shape] for mask in masks]
    ground_truth = np.concatenate([mask[np.ix_(*grid)].ravel() for mask, grid in zip(masks, grids, strict=True)])
    size = min_size
    while size < max_size:
        downsampled_masks = []
        for mask, grid in zip(masks, grids, strict=True):
            cell_size = 2 * max(mask.shape) / size
            centers = [
                ((positions // cell_size + 0.5) * cell_size).astype(int).clip(max=positions[-1]) for positions in grid
            ]
            downsampled_masks.append(mask[np.ix_(*centers)].ravel())
        downsampled, is_valid = np.concatenate(downsampled_masks), ground_truth != IGNORE
        # The largest class survives any downsampling, and would dominate the IoU of a small foreground.
        minority_classes = np.setdiff1d(
            ground_truth[is_valid], np.bincount(ground_truth[is_valid], minlength=1).argmax()
        )
        intersections, true_areas, downsampled_areas = (
            np.bincount(labels, minlength=IGNORE + 1)[minority_classes]
            for labels in (ground_truth[ground_truth == downsampled], ground_truth, downsampled[is_valid])
        )
        if (
            not len(minority_classes)
            or (intersections / (true_areas + downsampled_areas - intersections)).mean() >= MIN_MASK_IOU
        ):
            break
        size = min(max_size, size * 3 // 2)
    return size
