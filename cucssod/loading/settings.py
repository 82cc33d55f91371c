"""Settings of image sizes, augmentation and batches."""

from typing import Annotated, Literal, Self, get_args

import numpy as np
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from cucssod.data.dataset import Dataset
from cucssod.settings import ConfigModel, Fraction

ColorTransformName = Literal[
    "identity", "autocontrast", "equalize", "saturation", "contrast", "brightness", "sharpness", "solarize",
    "posterize",
]  # fmt: skip
MAX_SIDE = 65536
Side = Annotated[int, Field(ge=32, le=MAX_SIDE)]
Factor = Annotated[float, Field(ge=0.05, le=8)]


class ViewSettings(ConfigModel):
    size: Side | tuple[Side, Side] | Literal["auto"] = (1333, 800)
    """A number N resizes images to fit N x N pixels. [long, short] resizes the short side to `short`, unless the long
    side would then exceed `long`. "auto" derives N from the labelled boxes."""
    resize: Literal["round", "floor", "square"] = "round"
    """"round" and "floor" keep the aspect ratio, and differ in how they round the long side. "square" stretches every
    image to N x N. A pretrained detector that was trained on such squares selects it."""
    auto_sizes: tuple[Side, Side] = (160, 448)
    """The minimum and maximum N that "auto" may select without tiling."""
    auto_box_side: PositiveInt = 24
    """"auto" selects the N at which a quarter of the labelled boxes have a side below this many pixels."""
    auto_tile: Side = 320
    """If the maximum N would leave those boxes at half of auto_box_side or less, "auto" selects a larger N and tiles
    with this side."""
    tile: Side | Literal[0] = 0
    """Above 0, images are resized to N and split into tiles with this side, in training and in prediction."""
    largest_box: NonNegativeFloat = 0
    """The longest side of an object at size N, which determines the overlap of tiles and whether coarser tile levels
    are added. 0 derives it from the labelled boxes."""
    scale: tuple[Factor, Factor] = (0.5, 1.5)
    """The range of the random factor by which training multiplies N, or `short`."""
    scale_per: Literal["image", "batch"] = "image"
    """With "image", each view has its own random scale factor. With "batch", the student's views share one, which
    reduces padding, and the teacher gets images at the inference size."""
    fixed_shapes: bool = False
    """With scale_per="batch" on an accelerator, pad the training batches to one of four sizes and to one box count, as
    a captured graph needs. This adds up to half as many pixels."""
    stretch: Annotated[float, Field(ge=1, le=4)] = 1
    """The maximum factor by which the aspect ratio of the student's views is changed."""
    flip: Fraction = 0.5
    """The probability of a horizontal flip. It produces wrong labels if a class depends on direction."""
    marked_flip: Fraction = 0
    """The probability that a student's view is flipped horizontally and flagged as flipped. Flagged views train
    separate classifier weights (model.roi.mirror_weights), so a flipped left-turn sign is not learned as a left
    turn."""
    colors: tuple[ColorTransformName, ...] = Field(get_args(ColorTransformName), min_length=1)
    """The color augmentations. Each labelled or strong view gets one of them at random."""
    keep_hue: bool = False
    """Apply one curve to all channels in autocontrast and equalize. Per-channel curves can turn both a red and a green
    light white."""
    shift: Fraction = 0.1
    """The maximum translation of a strong view, as a fraction of its side. Each strong view is translated, rotated or
    sheared."""
    degrees: Annotated[NonNegativeFloat, Field(le=180)] = 30
    """The maximum rotation or shear angle of a strong view, in degrees."""
    erase_patches: NonNegativeInt = 4
    """The maximum number of rectangles that random erasing fills in a strong view. 0 disables it."""
    erase_side: Fraction = 0.2
    """The maximum side of an erased rectangle, as a fraction of the image's side."""

    paste: Annotated[int, Field(ge=0, le=100)] = 0
    """The maximum number of labelled objects that copy-paste adds to each of the student's views. 0 disables it."""

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        if self.scale[0] > self.scale[1]:
            raise ValueError(f"views.scale is {list(self.scale)}. Put the smaller factor first.")
        if isinstance(self.size, tuple) and self.size[0] < self.size[1]:
            raise ValueError(f"views.size is {list(self.size)}. Put the long side first.")
        if self.tile and isinstance(self.size, tuple):
            raise ValueError("views.tile needs views.size to be one number.")
        return self

    def resolve_auto_size(self, labeled: Dataset) -> Self:
        """Return these settings with `size`, `tile` and `largest_box` resolved from the boxes of `labeled`.

        A higher resolution than the small objects need only costs time.
        """
        long_sides = labeled.sizes.max(axis=1)[labeled.boxes.image]
        relative_sides = labeled.boxes.xywh[:, 2:] / long_sides[:, None]
        size, tile = self.size, self.tile
        if size == "auto":
            target_size = self.auto_box_side / np.quantile(np.sqrt(relative_sides.prod(axis=1)), 0.25)
            native_size = np.median(long_sides)
            # Tiling is many times slower, so it accepts smaller objects. Upscaling adds no detail.
            tiled_size = min(target_size * 2 / 3, 2 * native_size, MAX_SIDE)
            if tiled_size >= 4 / 3 * self.auto_sizes[1]:
                size, tile = 32 * round(tiled_size / 32), tile or self.auto_tile
            else:
                size = sorted([32 * round(min(target_size, MAX_SIDE) / 32), *self.auto_sizes])[1]
        largest_box = self.largest_box
        if tile and not largest_box and isinstance(size, int):
            largest_box = round(1.2 * size * float(relative_sides.max()), 1)
        return self.model_copy(update={"size": size, "tile": tile, "largest_box": largest_box})

    def with_half_windows(self, dataset: Dataset) -> Self:
        """Return settings whose tiles show half the side that these show, and suit the boxes of `dataset`."""
        assert self.size != "auto"
        tile = self.tile or int(np.min(self.size))
        size = min(MAX_SIDE, 2 * (int(np.max(self.size)) if self.tile else tile))
        return self.model_copy(update={"size": size, "tile": tile, "largest_box": 0}).resolve_auto_size(dataset)

    def get_resize_scale(self, width: int, height: int, factor: float = 1.0) -> float:
        """Return the number of view pixels per pixel of an image of `width` x `height`."""
        assert self.size != "auto"
        if self.resize == "square" and not self.tile:  # the scale of the short side, which is the larger one
            return factor * int(np.min(self.size)) / min(width, height)
        if isinstance(self.size, int):
            return factor * self.size / max(width, height)
        return min(self.size[0] / max(width, height), factor * self.size[1] / min(width, height))

    def get_resized_shape(self, width: int, height: int, factor: float = 1.0) -> tuple[int, int]:
        """Return the width and height of the view of an image or, with tiling, of a tile."""
        scale = factor * self.tile / max(width, height) if self.tile else self.get_resize_scale(width, height, factor)
        long, short = max(width, height), min(width, height)
        if self.resize == "square":
            return (max(1, round(scale * (long if self.tile else short))),) * 2
        if self.resize == "floor" and width != height and not self.tile:
            # The order of these operations is that of transformers' image processors, so the result is equal.
            max_long, max_short = (factor * side for side in np.broadcast_to(self.size, 2).tolist())
            resized_short = min(max_short, max_long * short / long)
            sides = max(1, int(resized_short * long / short)), max(1, round(resized_short))
            return sides if width > height else sides[::-1]
        return max(1, round(width * scale)), max(1, round(height * scale))


class BatchSettings(ConfigModel):
    labeled: PositiveInt = 1
    """The number of labelled images per step, summed over all processes."""
    unlabeled: PositiveInt = 4
    """The number of unlabelled images per step, summed over all processes."""
