"""Matching the images of two datasets by file name. Ids are not used, because each export assigns its own."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from cucssod.archives import is_file
from cucssod.data.dataset import Dataset
from cucssod.data.locate import rank_image_directories
from cucssod.data.names import get_base_name
from cucssod.data.validation import find_identical_files
from cucssod.errors import InputError


def match_images(predictions: Dataset, ground_truth: Dataset) -> np.ndarray:
    """Return [N] the index in `ground_truth` of each image of `predictions`, or -1."""
    for key in (str, get_base_name):
        predicted_indices, true_indices = (
            _index_unique_keys(list(map(key, dataset.file_names))) for dataset in (predictions, ground_truth)
        )
        matches = np.full(len(predictions), -1)
        for name, index in predicted_indices.items():
            matches[index] = true_indices.get(name, -1)
        if (matches >= 0).any() and not _has_different_content(predictions, ground_truth, matches):
            _check_sizes(predictions, ground_truth, matches)
            return matches
    raise InputError(
        f"{predictions.source} and {ground_truth.source} have no image in common: their file names differ, or "
        "refer to different files. Give the ground truth of the images that were labeled."
    )


def _has_different_content(predictions: Dataset, ground_truth: Dataset, matches: np.ndarray) -> bool:
    """Return whether both files of the first match exist and differ, as train/0001.jpg and val/0001.jpg do."""
    index = int((matches >= 0).argmax())
    predicted_path, true_path = (
        rank_image_directories(predictions)[0] / predictions.file_names[index],
        rank_image_directories(ground_truth)[0] / ground_truth.file_names[matches[index]],
    )
    return (
        is_file(predicted_path)
        and is_file(true_path)
        and not find_identical_files([str(predicted_path)], [str(true_path)])[0]
    )


def _index_unique_keys(keys: Sequence[object]) -> dict[object, int]:
    counts = Counter(keys)
    return {key: index for index, key in enumerate(keys) if counts[key] == 1}


def _check_sizes(predictions: Dataset, ground_truth: Dataset, matches: np.ndarray) -> None:
    predicted_sizes, true_sizes = predictions.sizes, ground_truth.sizes[matches]
    is_different = (
        (matches >= 0)
        & predicted_sizes.all(axis=1)
        & true_sizes.all(axis=1)
        & (predicted_sizes != true_sizes).any(axis=1)
    )
    if is_different.any():
        index = int(is_different.argmax())
        raise InputError(
            f"{predictions.file_names[index]} has size {predicted_sizes[index].tolist()} in {predictions.source} but "
            f"{true_sizes[index].tolist()} in {ground_truth.source}, so their boxes cannot be compared. "
            "Give the ground truth of the images that were labeled."
        )
