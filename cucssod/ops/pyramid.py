"""A feature pyramid with sparse reads: RoIAlign, and the 3 x 3 patches around anchors."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from cucssod.ops.gather import gather_weighted_sum
from cucssod.ops.transfer import copy_to_device


class MultiScaleFeatures:
    """The feature maps of a batch. Cells are indexed by level, then row, then column."""

    def __init__(self, levels: Sequence[Tensor], strides: Sequence[int], sizes: Tensor, is_flipped: Tensor) -> None:
        """Each level is [B, C, H, W]. `sizes` [B, 2] and `is_flipped` [B] are those of the `ImageBatch`."""
        self.levels, self.strides, self.sizes, self.is_flipped = levels, strides, sizes, is_flipped
        cells = [level.permute(0, 2, 3, 1).flatten(1, 2) for level in levels]
        self.level_shapes = tuple((*level.shape[2:], stride) for level, stride in zip(levels, strides, strict=True))
        self.cell_count = sum(level.shape[1] for level in cells)
        self.table = torch.cat(cells, 1).flatten(0, 1)  # [B * cells, C]
        self.layout = _upload_layout(self.level_shapes, sizes.device)

    def roi_align(self, xyxy: Tensor, image_index: Tensor, level: Tensor, bins: int, samples: int) -> Tensor:
        """Pool xyxy [R, 4] from image_index [R] and level [R] to [R, bins, bins, C], as RoIAlign with aligned=True."""
        layout = self.layout[:, level, None]
        start, _, width, stride = layout  # each [R, 1]
        corners = (xyxy / stride - 0.5).T[..., None]  # [4, R, 1]
        (xs, ys), (x_weights, y_weights) = _compute_bilinear_taps(
            corners[:2], corners[2:], layout[1:3].flip(0), bins, samples
        )
        ys = ys * width[..., None] + (image_index.int()[:, None] * self.cell_count + start)[..., None]

        taps = 2 * samples

        def expand_vertical(values: Tensor) -> Tensor:
            return values.repeat_interleave(taps, dim=2)[:, :, None]  # [R, bins, 1, taps * taps]

        def expand_horizontal(values: Tensor) -> Tensor:
            return values.repeat(1, 1, taps)[:, None]  # [R, 1, bins, taps * taps]

        rows = expand_vertical(ys) + expand_horizontal(xs)
        weights = expand_vertical(y_weights) * expand_horizontal(x_weights)
        pooled = gather_weighted_sum(self.table, rows.flatten(0, 2), weights.flatten(0, 2))
        return pooled.view(len(xyxy), bins, bins, self.table.shape[1])

    def gather_patches(self, cells: Tensor) -> Tensor:
        """Return the inputs [B, N, 3 * 3 * C] of a zero-padded 3 x 3 convolution at `cells` [B, N]."""
        cells = cells.int()
        level = torch.bucketize(cells, self.layout[0], right=True) - 1
        start, height, width, _ = self.layout[:, level, None]  # each [B, N, 1]
        neighbor = torch.arange(9, device=cells.device, dtype=torch.int32)
        y = (cells[..., None] - start) // width + neighbor // 3 - 1
        x = (cells[..., None] - start) % width + neighbor % 3 - 1
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        image_index = torch.arange(len(cells), device=cells.device, dtype=torch.int32)[:, None, None]
        rows = (image_index * self.cell_count + start + y * width + x) * inside
        return gather_weighted_sum(self.table, rows.view(-1, 1), inside.view(-1, 1)).view(*cells.shape, -1)


@lru_cache(maxsize=1024)
def _upload_layout(level_shapes: tuple[tuple[int, ...], ...], device: torch.device) -> Tensor:
    """Return each level's first cell, height, width and stride [4, levels], from the last three."""
    starts = accumulate((height * width for height, width, _ in level_shapes[:-1]), initial=0)
    return copy_to_device([list(starts), *zip(*level_shapes, strict=True)], device, torch.int32)


def _compute_bilinear_taps(
    start: Tensor, end: Tensor, length: Tensor, bins: int, samples: int
) -> tuple[Tensor, Tensor]:
    """Return the cells that each bin averages along x and y, and their weights. Both are [2, R, bins, 2 * samples]."""
    point_count = bins * samples
    # [2, R, points]
    positions = start + (end - start) * ((torch.arange(point_count, device=start.device) + 0.5) / point_count)
    weight = ((positions >= -1) & (positions <= length)) / samples
    positions = torch.minimum(positions.nan_to_num().clamp(min=0), length - 1)
    lower = positions.int()
    fraction = positions - lower
    cells = torch.stack([lower, torch.minimum(lower + 1, length - 1)], -1)
    weights = torch.stack([(1 - fraction) * weight, fraction * weight], -1)
    return cells.reshape(2, -1, bins, 2 * samples), weights.reshape(2, -1, bins, 2 * samples)
