"""Tiling of large images with small objects. Training and prediction treat each tile as an image."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from cucssod.data.dataset import Annotations, Dataset
from cucssod.loading.settings import ViewSettings

LEVEL_STEP = 4  # the ratio of the window sides of consecutive levels
MIN_VISIBLE = 0.4  # the fraction of a box that must lie in a window for it to keep its label
MIN_BOX_SIDE = 5  # view pixels; smaller boxes are not detectable, and are dropped at coarse levels
MAX_TRAINING_TILES = 400_000
MIN_WINDOW_SIDE = 64  # source pixels; a dense image is not split into smaller windows
OBJECT_COUNT_QUANTILE = 0.95  # of the images; a few dense ones must not slow every step


@dataclass(frozen=True, kw_only=True)
class Tiles(Dataset):
    """A dataset whose images are windows of the images of `source_dataset`. Boxes are in window coordinates."""

    source_dataset: Dataset
    source_indices: np.ndarray  # [N] the index of each tile's source image, ascending
    corners: np.ndarray  # [N, 2] the window's top-left corner in its source image
    is_coarsest: np.ndarray  # [N] whether the tile belongs to the coarsest level of its source image

    def select_images(self, images: np.ndarray) -> Self:
        return replace(
            super().select_images(images),
            source_indices=self.source_indices[images],
            corners=self.corners[images],
            is_coarsest=self.is_coarsest[images],
        )

    @property
    def is_finest(self) -> np.ndarray:
        """[N] whether each tile belongs to the finest level of its source image."""
        sides, min_sides = self.sizes.max(axis=1), self.source_dataset.sizes.max(axis=1)
        np.minimum.at(min_sides, self.source_indices, sides)
        return sides == min_sides[self.source_indices]


def estimate_object_count(images: Dataset) -> int:
    """Return the number of objects that few of the images, or of the finest tiles, exceed."""
    counts = images.image_counts[images.is_finest] if isinstance(images, Tiles) else images.image_counts
    return int(np.quantile(counts[counts > 0], OBJECT_COUNT_QUANTILE, method="higher")) if counts.any() else 0


def can_halve_windows(images: Dataset, settings: ViewSettings) -> np.ndarray:
    """Return [N] whether half of each image's finest window would still have a side of `MIN_WINDOW_SIDE`."""
    window_fraction = settings.tile / settings.size if settings.tile and isinstance(settings.size, int) else 1
    return images.sizes.max(axis=1) * window_fraction >= 2 * MIN_WINDOW_SIDE


def tile_dense_scenes(labeled: Dataset, settings: ViewSettings, max_object_count: float) -> ViewSettings:
    """Return `settings` with tiles that are small enough to contain at most `max_object_count` objects."""
    if estimate_object_count(labeled) <= max_object_count:
        return settings
    while np.median(can_halve_windows(labeled, settings)):
        if settings.tile and estimate_object_count(build_covering_tiles(labeled, settings)) <= max_object_count:
            break
        settings = settings.with_half_windows(labeled)
    return settings


def build_tile_grid(size: np.ndarray, settings: ViewSettings) -> np.ndarray:
    """Return windows [W, 5] over an image of `size`, such that each object is complete in at least one.

    The columns are x, y, width, height and is_coarsest.
    """
    levels, side, largest_box = [], settings.tile / settings.get_resize_scale(*size), settings.largest_box
    while True:
        window = np.minimum(max(1, round(side)), size)
        is_coarsest = bool((window == size).all() or largest_box <= settings.tile / LEVEL_STEP)
        stride = side * (1 - min(1 / LEVEL_STEP, (largest_box + 8) / settings.tile))
        xs, ys = (
            np.linspace(0, max_offset, 1 + int(np.ceil(max_offset / stride))).round() for max_offset in size - window
        )
        levels += [(x, y, *window, is_coarsest) for y in ys for x in xs]
        if is_coarsest:
            return np.array(levels, np.int64)
        side, largest_box = side * LEVEL_STEP, largest_box / LEVEL_STEP


def build_covering_tiles(
    source_dataset: Dataset, settings: ViewSettings, rng: np.random.Generator | None = None
) -> Tiles:
    """Return the tile grids of all images. With `rng`, each is subsampled to stay within MAX_TRAINING_TILES in all."""
    windows = _build_tile_grids(source_dataset, settings)
    if rng is not None:
        max_per_image = max(1, MAX_TRAINING_TILES // len(source_dataset))
        windows = [
            image_windows
            if len(image_windows) <= max_per_image
            else rng.choice(image_windows, max_per_image, replace=False)
            for image_windows in windows
        ]
    return _build_tiles(source_dataset, windows, settings)


def sample_training_tiles(source_dataset: Dataset, settings: ViewSettings, rng: np.random.Generator) -> Tiles:
    """Return the tile grids, which are mostly background, and equally many random windows around the boxes."""
    grids = _build_tile_grids(source_dataset, settings)
    repeats = max(1, round(sum(map(len, grids)) / len(source_dataset.boxes)))
    windows = []
    for image_index, grid in enumerate(grids):
        boxes = np.repeat(source_dataset.get_image_boxes(image_index).xywh, repeats, axis=0)
        level_windows = grid[np.unique(grid[:, 2:4].max(axis=1), return_index=True)[1]]  # [levels, 5], the finest first
        is_too_fine = boxes[:, None, 2:].max(axis=2) > level_windows[:, 2:4].max(axis=1) / 2
        box_windows = level_windows[is_too_fine.sum(axis=1).clip(max=len(level_windows) - 1)]
        corners = boxes[:, :2] - rng.random((len(boxes), 2)) * (box_windows[:, 2:4] - boxes[:, 2:])
        box_windows[:, :2] = corners.clip(0, source_dataset.sizes[image_index] - box_windows[:, 2:4])
        windows.append(
            rng.permutation(np.vstack([grid, box_windows]))[: max(2, MAX_TRAINING_TILES // len(source_dataset))]
        )
    return _build_tiles(source_dataset, windows, settings)


def _build_tile_grids(source_dataset: Dataset, settings: ViewSettings) -> list[np.ndarray]:
    sizes, size_indices = np.unique(source_dataset.sizes, axis=0, return_inverse=True)
    grids = [build_tile_grid(size, settings) for size in sizes]
    return [grids[index] for index in size_indices]


def _clip_to_windows(xyxy: np.ndarray, windows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the corner and the sides [W, M, 2] of the part of each of xyxy [M, 4] in each of `windows` [W, 5]."""
    corner, sides = windows[:, None, :2], windows[:, None, 2:4]
    start = (xyxy[:, :2] - corner).clip(min=0)
    return start, ((xyxy[:, 2:] - corner).clip(max=sides) - start).clip(min=0)


def _build_tiles(source_dataset: Dataset, windows: list[np.ndarray], settings: ViewSettings) -> Tiles:
    """Build the dataset of `windows`, which has an array [W, 5] for each image of `source_dataset`."""
    parts, region_parts, first_tile_index = [], [], 0
    for image_index, image_windows in enumerate(windows):
        if len(regions := source_dataset.get_ignore_regions(image_index)):
            start, visible_sides = _clip_to_windows(regions, image_windows)
            tile_indices, _ = pairs = np.nonzero(visible_sides.all(axis=2))
            xywh = np.hstack([start[pairs], visible_sides[pairs]])
            region_parts.append(Annotations.from_columns(first_tile_index + tile_indices, 0 * tile_indices, xywh))
        if len(boxes := source_dataset.get_image_boxes(image_index)):
            start, visible_sides = _clip_to_windows(boxes.xyxy, image_windows)
            min_sides = MIN_BOX_SIDE * image_windows[:, 2:4].max(axis=1, keepdims=True) / settings.tile
            is_finest = min_sides == min_sides.min()
            is_visible = visible_sides.prod(axis=2) >= MIN_VISIBLE * boxes.xywh[:, 2:].prod(axis=1)
            tile_indices, box_indices = np.nonzero(is_visible & (is_finest | (visible_sides.max(axis=2) >= min_sides)))
            parts.append(
                replace(
                    boxes[box_indices],
                    image=first_tile_index + tile_indices,
                    xywh=np.hstack([start[tile_indices, box_indices], visible_sides[tile_indices, box_indices]]),
                )
            )
        first_tile_index += len(image_windows)
    table, tile_sources = np.vstack(windows), np.repeat(np.arange(len(source_dataset)), list(map(len, windows)))
    paths = [source_dataset.paths[index] for index in tile_sources.tolist()]
    ids: list[int | str] = list(range(1, len(paths) + 1))
    return Tiles(
        *(
            source_dataset.source,
            source_dataset.classes,
            ids,
            paths,
            table[:, 2:4],
            Annotations.concatenate(parts),
            [],
            paths,
        ),
        ignore_regions=Annotations.concatenate(region_parts),
        source_dataset=source_dataset,
        source_indices=tile_sources,
        corners=table[:, :2],
        is_coarsest=table[:, 4].astype(bool),
    )
