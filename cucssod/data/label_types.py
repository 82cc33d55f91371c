"""The dataset operations that differ between boxes and masks and need no model."""

from pathlib import Path
from typing import Any

import numpy as np

from cucssod.data.dataset import Dataset, TaskName
from cucssod.data.formats.coco_masks import encode_coco_masks
from cucssod.data.formats.coco_writer import CocoSubsets, ConvertedSubsets, encode_coco
from cucssod.data.formats.mask_listing import encode_listing
from cucssod.data.synthetic import SHAPES, draw_dataset
from cucssod.files import write_bytes


def select_box_images(dataset: Dataset) -> Dataset:
    """Return the images that are labelled with boxes. A mask dataset has none: its boxes are placeholders."""
    return dataset.select_subset(np.zeros(len(dataset), bool)) if dataset.masks else dataset


def count_class_pixels(dataset: Dataset) -> dict[str, int]:
    """Return the number of mask pixels of each class. The result is empty for boxes."""
    areas = np.bincount(dataset.boxes.label, dataset.boxes.area, len(dataset.classes)) if dataset.masks else ()
    return dict(zip(dataset.class_names, map(int, areas), strict=False))


def encode_subset(
    dataset: Dataset,
    subsets: CocoSubsets | ConvertedSubsets,
    path: Path,
    keep: np.ndarray,
    annotated: bool,
    origin: Any,
) -> bytes:
    """Return the content of the file `path`, which lists the images where `keep` [N] is true."""
    if not (dataset.masks and annotated):
        return subsets.encode_subset(keep, path, annotated=annotated, **origin)
    subset = dataset.select_subset(keep)
    if dataset.format == "masks":
        return encode_listing(subset, path, **origin)
    return encode_coco_masks(subset, map(subset.read_mask, range(len(subset))), path, **origin)


def draw_labeled_dataset(directory: Path, task: TaskName, image_count: int, seed: int) -> Path:
    """Draw synthetic images in `directory`, and return the path from which they are read with their labels."""
    if task == "detection":
        path = directory.with_suffix(".json")
        write_bytes(path, encode_coco(draw_dataset(directory, image_count, seed), path))
        return path
    draw_dataset(directory / "images", image_count, seed, masks=directory / "masks")
    write_bytes(directory / "classes.txt", "\n".join(["background", *SHAPES]).encode())
    return directory
