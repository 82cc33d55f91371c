"""Reconciling the detections of an image's overlapping tiles.

NMS alone leaves duplicates: a tile that shows part of an object, or shows it at a low resolution, gives a box whose IoU
with the accurate box is low. Suppressing every contained box would remove nested objects. So two detections are
compared only within the region that both tiles show, and the tile with the best view of a detection decides whether it
is a separate object.
"""

from dataclasses import dataclass, replace

import numpy as np

from cucssod.data.dataset import Annotations
from cucssod.loading.settings import ViewSettings
from cucssod.loading.tiling import LEVEL_STEP, Tiles

EDGE_MARGIN = 1.5  # view pixels; a box this close to an interior tile edge counts as truncated
MATCH_IOU = 0.5  # of two boxes of one object, within the region that both tiles show
MIN_SCORE_RATIO = 0.5  # a detection confirms or replaces another only with this fraction of its score
MAX_FRAGMENT_FRACTION = 0.8  # a tile that shows less of an object's area detects a fragment of it
MAX_SIDE_FRACTION = 0.75  # of a tile; up to it, some tile shows the MIN_VISIBLE of a box that training labels
MAX_AREA_RATIO = 8  # of an inaccurate box from a coarse level to the accurate box


@dataclass(frozen=True)
class TileDetections:
    """The N detections in the T tiles of one image, sorted by tile. Coordinates are the image's."""

    windows: np.ndarray  # [T, 4] xyxy
    tile_indices: np.ndarray  # [N]
    boxes: np.ndarray  # [N, 4] xyxy
    labels: np.ndarray  # [N]
    scores: np.ndarray  # [N]


def merge_tile_detections(tiles: Tiles, predictions: Annotations, settings: ViewSettings) -> Annotations:
    """Return the `predictions` in `tiles` as predictions in their images, without fragments and inaccurate copies.

    `tiles` comes from `build_covering_tiles`. Accurate copies of one object remain, for NMS.
    """
    predictions, parts = predictions.sort_by_image(), []
    windows = np.hstack([tiles.corners, tiles.corners + tiles.sizes])
    for image_index in np.unique(tiles.source_indices[predictions.image]).tolist():
        first, end = np.searchsorted(tiles.source_indices, [image_index, image_index + 1])
        part = predictions[slice(*np.searchsorted(predictions.image, [first, end]))]
        boxes = part.xyxy + np.tile(tiles.corners[part.image], 2)
        detections = TileDetections(windows[first:end], part.image - first, boxes, part.label, part.score)
        boxes, keep_mask = _filter_detections(detections, tiles.is_coarsest[part.image], settings.tile)
        xywh = np.hstack([boxes[:, :2], _compute_sides(boxes)])
        parts.append(replace(part, image=np.full(len(part), image_index), xywh=xywh)[keep_mask])
    return Annotations.concatenate(parts)


def _filter_detections(
    detections: TileDetections, is_coarsest: np.ndarray, tile_side: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the final boxes [N, 4] and which of them to keep [N]."""
    windows = detections.windows[detections.tile_indices]
    window_sides = _compute_sides(windows).max(axis=1, keepdims=True)
    margins = EDGE_MARGIN * window_sides / tile_side
    image_bounds = [0, 0, *detections.windows[:, 2:].max(axis=0)]
    is_truncated = (np.abs(detections.boxes - windows) < margins) & (windows != image_bounds)  # [N, 4]
    matches, is_superseded = _compare_tiles(detections, ~is_truncated.any(axis=1))

    # An object that exceeds the overlap of the coarsest tiles is whole in none, so its fragments are joined.
    is_joinable = is_coarsest & is_truncated.any(axis=1)
    links = matches[:, is_joinable[matches].all(axis=0)]
    boxes = _join_boxes(detections.boxes, links)
    is_truncated &= np.abs(boxes - detections.boxes) < margins
    # If a large one stays truncated, a partial box is better than none.
    is_oversized = is_coarsest[:, None] & (_compute_sides(boxes) > window_sides / LEVEL_STEP)
    keep_mask = ~is_superseded & ~(is_truncated & ~np.tile(is_oversized, 2)).any(axis=1)

    # The box of a fragment may also end short of the tile edge.
    fragments, wholes = matches
    areas = _compute_areas(boxes)
    visible_areas = _compute_areas(_compute_intersection(boxes[wholes], windows[fragments]))
    is_replaced = (areas[wholes] > areas[fragments]) & (visible_areas < MAX_FRAGMENT_FRACTION * areas[wholes])
    keep_mask[fragments[is_replaced & keep_mask[wholes]]] = False
    return boxes, keep_mask


def _compare_tiles(detections: TileDetections, is_complete: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compare the detections of each tile with those of the tiles that overlap it.

    Return the index pairs [2, P] in which the second detection confirms the first, and whether each detection [N] is
    superseded by a better-scored one of its reference tile. `is_complete` [N] is false for truncated boxes.
    """
    windows, boxes, labels, scores = detections.windows, detections.boxes, detections.labels, detections.scores
    tile_indices, window_areas, areas = detections.tile_indices, _compute_areas(windows), _compute_areas(boxes)
    rows_by_tile = np.split(np.arange(len(boxes)), np.searchsorted(tile_indices, np.arange(1, len(windows))))
    reference_tiles = _find_reference_tiles(detections)
    matches, is_superseded = [], np.zeros(len(boxes), bool)
    for tile in np.unique(tile_indices):
        neighbors = np.flatnonzero(_compute_areas(_compute_intersection(windows, windows[tile])))
        rows, own_rows = np.concatenate([rows_by_tile[index] for index in neighbors]), rows_by_tile[tile]
        rows = rows[(tile_indices[rows] != tile) & _are_overlapping(boxes[rows], windows[tile])]
        indices, own_indices = _are_overlapping(boxes[rows, None], boxes[own_rows]).nonzero()
        other, own = rows[indices], own_rows[own_indices]

        intersections = _compute_areas(_compute_intersection(boxes[other], boxes[own]))
        other_areas = _compute_areas(_compute_intersection(boxes[other], windows[tile]))
        own_areas = _compute_areas(_compute_intersection(boxes[own], windows[tile_indices[other]]))
        is_match = intersections > MATCH_IOU * (other_areas + own_areas - intersections)
        is_same_class = labels[other] == labels[own]
        confirms = is_match & is_same_class & (scores[own] >= MIN_SCORE_RATIO * scores[other])
        matches.append(np.stack([other[confirms], own[confirms]]))

        is_coarser = window_areas[tile_indices[other]] > window_areas[tile]
        is_inaccurate_copy = is_coarser & (areas[other] < MAX_AREA_RATIO * areas[own])
        is_contained = intersections > MATCH_IOU * areas[other]
        is_reference, is_better = reference_tiles[other] == tile, scores[own] > scores[other]
        supersedes = is_better & (is_match | is_same_class & (is_contained | is_inaccurate_copy))
        is_superseded[other[is_reference & supersedes]] = True
        # A confirmed detection stays, unless the confirming box is a better one of the whole object.
        is_replacement = is_better & is_complete[own] & (other_areas >= MAX_FRAGMENT_FRACTION * areas[other])
        is_superseded[other[is_reference & confirms & ~is_replacement]] = False
    return np.hstack(matches), is_superseded


def _find_reference_tiles(detections: TileDetections) -> np.ndarray:
    """Return the tile [N] with the best view of each detection: the most centered one at the finest level that fits.

    A box fits its own level, and a finer one if its side is at most MAX_SIDE_FRACTION of that level's tiles.
    """
    windows, boxes = detections.windows, detections.boxes
    window_sides, box_sides = _compute_sides(windows).max(axis=1), _compute_sides(boxes).max(axis=1)
    window_centers, box_centers = (corners.reshape(-1, 2, 2).mean(axis=1) for corners in (windows, boxes))
    reference_tiles = detections.tile_indices.copy()
    for side in np.unique(window_sides)[::-1]:
        level_tiles = np.flatnonzero(window_sides == side)  # a grid in row-major order
        own_sides = window_sides[detections.tile_indices]
        fits = (own_sides == side) | ((own_sides > side) & (box_sides <= MAX_SIDE_FRACTION * side))
        xs, ys = (np.unique(window_centers[level_tiles, axis]) for axis in (0, 1))
        columns = np.searchsorted((xs[1:] + xs[:-1]) / 2, box_centers[fits, 0])
        rows = np.searchsorted((ys[1:] + ys[:-1]) / 2, box_centers[fits, 1])
        reference_tiles[fits] = level_tiles[rows * len(xs) + columns]
    return reference_tiles


def _join_boxes(boxes: np.ndarray, links: np.ndarray) -> np.ndarray:
    """Extend the first box of each of `links` [2, P] over the second, transitively."""
    signs = np.array([-1, -1, 1, 1])
    extents, previous = boxes * signs, None
    while previous is None or (extents > previous).any():
        previous = extents.copy()
        np.maximum.at(extents, links[0], previous[links[1]])
    return extents * signs


def _compute_sides(boxes: np.ndarray) -> np.ndarray:
    return boxes[..., 2:] - boxes[..., :2]


def _compute_areas(boxes: np.ndarray) -> np.ndarray:
    return _compute_sides(boxes).clip(min=0).prod(axis=-1)


def _compute_intersection(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.where([True, True, False, False], np.maximum(first, second), np.minimum(first, second))


def _are_overlapping(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return whether the boxes [..., 4] intersect, after broadcasting. It allocates no array of coordinates."""
    x_overlaps = (first[..., 0] < second[..., 2]) & (second[..., 0] < first[..., 2])
    return x_overlaps & (first[..., 1] < second[..., 3]) & (second[..., 1] < first[..., 3])
