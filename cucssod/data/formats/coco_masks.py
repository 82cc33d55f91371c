"""Writing semantic masks as COCO JSON, with one run-length annotation for each class in an image."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from pycocotools import mask as coco_mask

from cucssod.data.dataset import Dataset
from cucssod.data.formats.coco_writer import build_header, build_image_records
from cucssod.data.masks import BACKGROUND, IGNORE

IGNORED_PIXELS_CLASS = "ignore"


def list_region_classes(class_names: Sequence[str]) -> dict[int, str]:
    """Return the class of each mask value that is written. Pixels outside all regions are read as background."""
    return {value: name for value, name in enumerate(class_names) if name != BACKGROUND} | {
        IGNORE: IGNORED_PIXELS_CLASS
    }


def iterate_regions(labels: np.ndarray, classes: dict[int, str]) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each value of `classes` that occurs in `labels` [h, w], with its binary mask."""
    for value in np.flatnonzero(np.bincount(labels.ravel())).tolist():
        if value in classes:
            yield value, labels == value


def encode_coco_masks(
    dataset: Dataset, masks: Iterable[np.ndarray], path: Path, *, iscrowd: int = 0, **provenance: Any
) -> bytes:
    """Return the content of a COCO file at `path`. `masks` yields the class indices [h, w] of each image."""
    classes = list_region_classes(dataset.class_names)
    category_ids = {value: category_id for category_id, value in enumerate(classes, 1)}
    annotations: list[dict[str, Any]] = []
    for image_id, labels in zip(dataset.image_ids, masks, strict=True):
        for value, pixels in iterate_regions(labels, classes):
            encoded = coco_mask.encode(np.asfortranarray(pixels).view(np.uint8))
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": category_ids[value],
                    "segmentation": {"size": list(labels.shape), "counts": encoded["counts"].decode()},
                    "bbox": coco_mask.toBbox(encoded).tolist(),
                    "area": int(coco_mask.area(encoded)),
                    "iscrowd": iscrowd,
                }
            )
    provenance = {"task": "segmentation", "labeled_by_a_model": dataset.pseudo_labeled} | provenance
    return msgspec.json.encode(
        build_header(dataset, path, provenance)
        | {
            "categories": [{"id": category_ids[value], "name": name} for value, name in classes.items()],
            "images": build_image_records(dataset),
            "annotations": annotations,
        }
    )
