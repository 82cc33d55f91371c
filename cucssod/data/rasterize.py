"""Converting a dataset's outlines into one semantic mask per image."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cucssod.data.dataset import Category, Dataset, build_class_regions
from cucssod.data.formats.class_list import IGNORED_NAMES
from cucssod.data.formats.layout import ReadOptions
from cucssod.data.images import MAX_PIXELS
from cucssod.data.locate import read_missing_sizes
from cucssod.data.masks import BACKGROUND, IGNORE, CompressedMask
from cucssod.data.names import IGNORE_CLASS, normalize_class_name
from cucssod.data.outlines import Outline, Region
from cucssod.data.problems import Kind, Problem, RecordError
from cucssod.data.validation import check_pixel_units, describe_boxes
from cucssod.errors import InputError


def rasterize_dataset(dataset: Dataset, options: ReadOptions) -> Dataset:
    """Return `dataset` with masks in place of its `outlines`.

    Ignored regions are painted first. Objects follow by z-order, and within one z-order from the largest to the
    smallest, so that an object inside another stays visible.
    """
    outlines, boxes = dataset.outlines or [], dataset.boxes
    has_outline = np.array([bool(outline.parts) for outline in outlines], bool)
    if len(boxes) and not has_outline.any():
        raise InputError(
            f"{dataset.source} has boxes, but segmentation needs polygons or masks. Give data that has some. "
            "If `cucssod split` wrote it, repeat that with --task segmentation."
        )
    check_pixel_units(dataset)
    names, class_values = _assign_mask_values(dataset, options.class_names)
    # Some exporters set iscrowd on every mask, because COCO uses run lengths only for crowds.
    is_crowd = boxes.crowd & ~boxes.crowd[has_outline].all()
    is_ignored = is_crowd | boxes.ignored | ~boxes.accepted | ~has_outline
    values, is_object = np.where(is_ignored, IGNORE, class_values[boxes.label]), class_values[boxes.label] != IGNORE
    causes: list[tuple[np.ndarray, Kind, str]] = [
        (is_crowd, "crowd region", "is a crowd, so its pixels are ignored. Set iscrowd to 0 to train on them."),
        (~has_outline & ~is_crowd, "ignore region", "has no polygon or mask, so its pixels are ignored. Draw one."),
    ]
    problems = [
        problem for flags, kind, cause in causes for problem in describe_boxes(dataset, flags & is_object, kind, cause)
    ]

    dataset = replace(dataset, sizes=read_missing_sizes(dataset, options.image_directories))
    _check_image_sizes(dataset)
    label_map = dict(enumerate(names)) | {IGNORE: None}
    masks, pixel_counts = [], np.zeros((len(dataset), len(names)))
    for image_index in range(len(dataset)):
        labels = _draw_mask(dataset, image_index, outlines, values, problems)
        for value in {0, *values[dataset.get_box_indices(image_index)].tolist()} - {IGNORE}:
            pixel_counts[image_index, value] = np.count_nonzero(labels == value)
        masks.append(CompressedMask.from_labels(str(dataset.source), label_map, labels))
    first_value = int(names[0] not in dataset.class_names and len(boxes) > 0 and not pixel_counts[:, 0].any())
    if first_value:  # The outlines cover every pixel, so there is no background class.
        label_map[0] = None
    return replace(
        dataset,
        classes=[Category(*entry) for entry in enumerate(names[first_value:])],
        boxes=build_class_regions(pixel_counts[:, first_value:], dataset.sizes),
        masks=list(masks),
        outlines=None,
        problems=dataset.problems + problems,
    )


def _assign_mask_values(dataset: Dataset, requested_names: Sequence[str]) -> tuple[list[str], np.ndarray]:
    """Return the class names of the masks, background first, and the mask value [C] of each class of `dataset`."""
    ignored_names = {name for name in dataset.class_names if name.lower() in (*IGNORED_NAMES, IGNORE_CLASS)}
    background = next((name for name in dataset.class_names if name.strip("_").lower() == BACKGROUND), BACKGROUND)
    names = [name for name in dataset.class_names if name not in ignored_names and name != background]
    if len(names) >= IGNORE and requested_names:
        names = [name for name in names if name in set(map(normalize_class_name, requested_names))]
    if len(names) >= IGNORE:
        raise InputError(
            f"{dataset.source} has {len(names)} classes, and masks may have {IGNORE - 1} besides the background. "
            "Select some with --classes."
        )
    values = {name: value for value, name in enumerate(names, 1)} | dict.fromkeys(ignored_names, IGNORE)
    return [background, *names], np.array([values.get(name, 0) for name in dataset.class_names], np.int64)


def _check_image_sizes(dataset: Dataset) -> None:
    if (is_too_large := dataset.sizes.prod(axis=1) > MAX_PIXELS).any():
        name = dataset.file_names[int(is_too_large.argmax())]
        raise InputError(f"{dataset.source}: {name} has more than {MAX_PIXELS:,} pixels, which is the limit. Tile it.")


def _draw_mask(
    dataset: Dataset, image_index: int, outlines: Sequence[Outline], values: np.ndarray, problems: list[Problem]
) -> np.ndarray:
    """Return the mask values [h, w] of an image. Each invalid outline is appended to `problems`."""
    width, height = dataset.sizes[image_index].tolist()

    def rasterize_object(box_index: int) -> list[Region]:
        if parts := outlines[box_index].parts:
            return [_clip_region(rasterize_part((width, height)), width, height) for rasterize_part in parts]
        x0, y0, x1, y1 = dataset.boxes[box_index : box_index + 1].xyxy[0].clip(0, [width, height] * 2)
        left, top = int(x0), int(y0)
        return [Region(left, top, np.ones((int(np.ceil(y1)) - top, int(np.ceil(x1)) - left), bool))]

    sort_keys = {}
    for box_index in dataset.get_box_indices(image_index).tolist():
        try:  # The regions are not kept, because all those of a dense image may not fit in memory.
            area = sum(np.count_nonzero(region.pixels) for region in rasterize_object(box_index))
        except RecordError as cause:
            problems += describe_boxes(dataset, np.array([box_index]), "invalid mask", f"cannot be drawn: {cause}")
        else:
            is_beneath = values[box_index] == IGNORE and not outlines[box_index].z_order
            sort_keys[box_index] = (not is_beneath, outlines[box_index].z_order, -area)
    labels = np.zeros((height, width), np.uint8)
    for box_index in sorted(sort_keys, key=sort_keys.__getitem__):
        for left, top, pixels in rasterize_object(box_index):
            window = labels[top : top + pixels.shape[0], left : left + pixels.shape[1]]
            np.copyto(window, np.uint8(values[box_index]), where=pixels)
    return labels


def _clip_region(region: Region, width: int, height: int) -> Region:
    left, top, pixels = region
    rows, columns = slice(max(0, -top), max(0, height - top)), slice(max(0, -left), max(0, width - left))
    return Region(max(0, left), max(0, top), pixels[rows, columns])


def find_empty_masks(dataset: Dataset) -> np.ndarray:
    """Return [N] whether each image of a rasterized dataset is background throughout."""
    boxes = dataset.boxes[(dataset.boxes.label == 0) & (dataset.class_names[0].strip("_").lower() == BACKGROUND)]
    return np.bincount(boxes.image, boxes.area, len(dataset)) == dataset.sizes.prod(axis=1)
