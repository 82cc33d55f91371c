"""Detection of invalid boxes and of identical image files."""

import hashlib
import os
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from cucssod.archives import get_file_size, open_file
from cucssod.data.dataset import Dataset
from cucssod.data.problems import Kind, Problem
from cucssod.errors import InputError

RECORD_NAMES = {"coco": "annotation", "yolo": "line", "voc": "object", "cvat": "shape", "labelme": "shape"}


def find_box_problems(dataset: Dataset) -> tuple[np.ndarray, list[Problem]]:
    """Return [M] whether each box is valid, and the problems. An image size of 0 means unknown."""
    boxes, xyxy = dataset.boxes, dataset.boxes.xyxy
    sizes = np.where(dataset.sizes > 0, dataset.sizes, np.inf)[boxes.image]
    is_visible = (np.minimum(xyxy[:, 2:], sizes) > np.maximum(xyxy[:, :2], 0)).all(axis=1)
    # Only a box that is trained on can make another one redundant.
    is_trainable = boxes.accepted & ~boxes.crowd & ~boxes.ignored
    order = np.lexsort((*boxes.xywh.T, boxes.label, boxes.image))
    order = order[is_trainable[order]]
    rows = np.column_stack([boxes.image, boxes.label, boxes.xywh])[order]
    is_repeated = np.zeros(len(boxes), bool)
    is_repeated[order[1:]] = (rows[1:] == rows[:-1]).all(axis=1)
    causes: list[tuple[np.ndarray, Kind, str]] = [
        (~is_visible & is_trainable, "empty box", "has no area inside its image. Training leaves it out."),
        (is_repeated & is_visible, "repeated box", "is there twice. Training takes it once."),
        (
            boxes.crowd,
            "crowd region",
            "is a crowd: training takes it as neither object nor background. Set iscrowd to 0 if it is one object.",
        ),
        (
            boxes.ignored & ~boxes.crowd,
            "ignore region",
            "is ignored: training takes it as neither object nor background. Set ignore to 0 to use it.",
        ),
    ]
    return is_visible & ~is_repeated, [problem for cause in causes for problem in describe_boxes(dataset, *cause)]


def find_rejected_boxes(dataset: Dataset) -> list[Problem]:
    """Return one problem for each pseudo-label that did not pass the filters."""
    cause = "has accepted=false, so training skips it. Set accepted to true if it is correct."
    return describe_boxes(dataset, ~dataset.boxes.accepted, "rejected pseudo-label", cause)


def describe_boxes(dataset: Dataset, selected: np.ndarray, kind: Kind, cause: str) -> list[Problem]:
    """Return one problem for each box in `selected`, which holds indices or flags [M]."""
    boxes, problems = dataset.boxes[selected], []
    unit = RECORD_NAMES.get(dataset.format, "region")
    for image, box_id, xywh in zip(boxes.image.tolist(), boxes.id.tolist(), boxes.xywh.round(2).tolist(), strict=True):
        file = dataset.label_files[image] if dataset.label_files else str(dataset.source)
        message = f"{file}, {unit} {box_id} (image {dataset.file_names[image]}): the box {xywh} {cause}"
        problems.append(Problem(kind, file, box_id, message))
    return problems


def check_pixel_units(dataset: Dataset) -> None:
    if len(dataset.boxes) and 0 < dataset.boxes.xywh.max() <= 1.01:
        raise InputError(
            f"{dataset.source}: no box value is above 1, so they look like fractions of the image. "
            "This format needs pixels: multiply them by the image's width and height."
        )


def find_first_copies(paths: Sequence[str]) -> np.ndarray:
    """Return [N] the index of the first file with the same bytes as each of `paths`."""
    indices, fingerprints = list(range(len(paths))), dict[int, object]()
    for compute_fingerprint in _FINGERPRINT_FUNCTIONS:
        fingerprints = {index: compute_fingerprint(paths[index]) for index in indices}
        counts = Counter(fingerprints.values())
        indices = [index for index in indices if counts[fingerprints[index]] > 1]
    first_indices, index_by_fingerprint = np.arange(len(paths)), dict[object, int]()
    first_indices[indices] = [index_by_fingerprint.setdefault(fingerprints[index], index) for index in indices]
    return first_indices


def find_identical_files(paths: Sequence[str], originals: Sequence[str]) -> np.ndarray:
    """Return [N] whether each of `paths` has the same bytes as one of `originals`."""
    indices = list(range(len(paths)))
    for compute_fingerprint in _FINGERPRINT_FUNCTIONS:
        fingerprints = {index: compute_fingerprint(paths[index]) for index in indices}
        original_fingerprints = {path: compute_fingerprint(path) for path in originals}
        shared = set(fingerprints.values()) & set(original_fingerprints.values())
        indices = [index for index in indices if fingerprints[index] in shared]
        originals = [path for path in original_fingerprints if original_fingerprints[path] in shared]
    return np.isin(np.arange(len(paths)), indices)


def _compute_digest(path: str, max_bytes: int = -1) -> bytes:
    """Return the SHA-256 of the file. An unreadable file matches only itself, and is reported when decoded."""
    try:
        with open_file(path) as file:
            return hashlib.sha256(file.read(max_bytes)).digest()
    except OSError:
        return os.fsencode(path)


def _get_file_size(path: str) -> int | str:
    """Return `path` for a file without a size, such as a dangling link, so that it equals no other file."""
    try:
        return get_file_size(path)
    except OSError:
        return path


# Ordered by cost; each is computed only for files that still match. A camera's raw files all have the same size.
_FINGERPRINT_FUNCTIONS: tuple[Callable[[str], object], ...] = (
    _get_file_size,
    partial(_compute_digest, max_bytes=2**16),
    _compute_digest,
)
