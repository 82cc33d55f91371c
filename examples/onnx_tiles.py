"""Detect objects in a large image with an exported tiled model. It needs neither cucssod nor torch.

python onnx_tiles.py model.onnx image.jpg
"""

import json
import sys
from itertools import product

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

MIN_SCORE = 0.5
session = onnxruntime.InferenceSession(sys.argv[1])
about = json.loads(session.get_modelmeta().custom_metadata_map["cucssod"])
pixels = np.asarray(ImageOps.exif_transpose(Image.open(sys.argv[2])).convert("RGB"))
size, tile = np.array(pixels.shape[1::-1]), about["tile"] or about["size"]

# Tiles overlap by the largest object. If that is over a quarter of a tile, tiles of four times the side follow.
levels, outputs, side, largest, is_last = [], [], tile * size.max() / about["size"], about["largest_box"], False
while not is_last:
    shape = np.minimum(round(side), size)
    is_last = (shape == size).all() or largest <= tile / 4
    stride = side * (1 - min(1 / 4, (largest + 8) / tile))
    xs, ys = (np.linspace(0, extent, 1 + int(np.ceil(extent / stride))).round().astype(int) for extent in size - shape)
    levels.append(np.array([(x, y, x + shape[0], y + shape[1]) for y, x in product(ys, xs)]))
    for window in levels[-1]:
        left, top, right, bottom = window
        boxes, scores, _, names = session.run(None, {"image": pixels[top:bottom, left:right]})
        selected = scores > MIN_SCORE
        boxes = boxes[selected] + [left, top, left, top]
        outputs.append((boxes, scores[selected], names[selected], np.tile(window, (len(boxes), 1))))
    side, largest = 4 * side, largest / 4
boxes, scores, names, windows = map(np.concatenate, zip(*outputs, strict=True))


def compute_sides(xyxy: np.ndarray) -> np.ndarray:
    return (xyxy[..., 2:] - xyxy[..., :2]).clip(min=0)


def compute_intersections(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    starts, ends = np.maximum(first[..., :2], second[..., :2]), np.minimum(first[..., 2:], second[..., 2:])
    return (ends - starts).clip(min=0).prod(axis=-1)


# The merge rules below are those of `cucssod predict`. `i` and `j` index the pairs of overlapping detections.
pairs = [(i, j) for i, box in enumerate(boxes) for j in np.flatnonzero(compute_intersections(box, boxes))]
i, j = np.array([pair for pair in pairs if (windows[pair[0]] != windows[pair[1]]).any()], int).reshape(-1, 2).T
window_sides, areas = compute_sides(windows).max(axis=1), compute_sides(boxes).prod(axis=1)
margins = 1.5 * window_sides[:, None] / tile
is_truncated = (np.abs(boxes - windows) < margins) & (windows != [0, 0, *size])
is_complete = ~is_truncated.any(axis=1)

# Two detections match if they agree within the region that both tiles show.
intersections, visible_areas = compute_intersections(boxes[i], boxes[j]), compute_intersections(boxes[i], windows[j])
is_match = intersections > 0.5 * (visible_areas + compute_intersections(boxes[j], windows[i]) - intersections)
is_same_class, is_better = names[i] == names[j], scores[j] > scores[i]
confirms = is_match & is_same_class & (scores[j] >= 0.5 * scores[i])

# The reference tile of a detection is the most centered one at the finest level that the box fits.
references = windows.copy()
for level in reversed(levels):
    side = compute_sides(level).max()
    fits = (window_sides == side) | ((window_sides > side) & (compute_sides(boxes).max(axis=1) <= 0.75 * side))
    offsets = (boxes[fits, None] - level).reshape(-1, len(level), 2, 2).mean(axis=2)
    references[fits] = level[np.abs(offsets).sum(axis=2).argmin(axis=1)]

# A better-scored detection in the reference tile supersedes one that this tile does not confirm.
is_reference, keep_mask = (references[i] == windows[j]).all(axis=1), np.ones(len(boxes), bool)
is_inaccurate_copy = (window_sides[i] > window_sides[j]) & (areas[i] < 8 * areas[j])
supersedes = is_better & (is_match | is_same_class & (is_inaccurate_copy | (intersections > 0.5 * areas[i])))
keep_mask[i[is_reference & supersedes]] = False
keep_mask[i[is_reference & confirms & ~(is_better & is_complete[j] & (visible_areas >= 0.8 * areas[i]))]] = True

# Join the fragments of objects that no tile shows whole, and drop other truncated boxes unless they are large.
is_coarsest = window_sides == compute_sides(levels[-1]).max()
is_link = confirms & (is_coarsest & ~is_complete)[i] & (is_coarsest & ~is_complete)[j]
joined = boxes * [-1, -1, 1, 1]
while (joined[j[is_link]] > joined[i[is_link]]).any():
    np.maximum.at(joined, i[is_link], joined[j[is_link]])
joined *= [-1, -1, 1, 1]
is_oversized = is_coarsest[:, None] & (compute_sides(joined) > window_sides[:, None] / 4)
keep_mask &= ~(is_truncated & (np.abs(joined - boxes) < margins) & ~np.tile(is_oversized, 2)).any(axis=1)
boxes, areas = joined, compute_sides(joined).prod(axis=1)

# Drop the fragments whose box ends short of the tile edge, then apply NMS.
is_fragment = (areas[j] > areas[i]) & (compute_intersections(boxes[j], windows[i]) < 0.8 * areas[j])
keep_mask[i[confirms & is_fragment & keep_mask[j]]] = False
for index in np.argsort(-scores):
    if keep_mask[index]:
        print(*boxes[index].round(1), f"{scores[index]:.3f}", names[index])
        intersections = compute_intersections(boxes[index], boxes)
        keep_mask &= (names != names[index]) | (
            intersections <= about["nms_iou"] * (areas + areas[index] - intersections)
        )
