"""The record of the ground-truth images that a model was trained on, including those of its --init model.

The model file holds their digests, which identify copies and reveal nothing of the images. The thumbnails, which also
identify near-duplicates, stay in the run directory.
"""

import base64
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from cucssod.data.dataset import Dataset
from cucssod.data.duplicates import Signatures, find_duplicate_images
from cucssod.errors import InputError
from cucssod.files import open_atomic
from cucssod.inference.model_file import read_metadata
from cucssod.runs.model_lookup import find_model_file

RECORD_NAME = "training-images.npz"


def encode_digests(signatures: Signatures) -> str:
    """Return the value of a model file's `training_digests`."""
    return base64.b64encode(np.unique(signatures.digests).astype("<u8").tobytes()).decode()


def write_training_record(run_directory: Path, inherited: Signatures, current: Signatures) -> None:
    """Store the signatures of the --init model's images, `inherited`, and of this run's, `current`."""
    with open_atomic(run_directory / RECORD_NAME) as file:
        np.savez_compressed(file, **vars(inherited + current), inherited_count=len(inherited))


def find_training_images(run: Path, dataset: Dataset) -> np.ndarray:
    """Return [N] whether the model of `run` was trained on each image of `dataset`, or on a near-duplicate."""
    return find_duplicate_images(dataset.paths, read_training_record(run))


def read_training_record(run: Path) -> Signatures:
    """Return the signatures of the training images of a run or a model file. They are empty if it has no record."""
    metadata = read_metadata(path := find_model_file(run))
    try:
        digests = np.frombuffer(base64.b64decode(metadata.training_digests), "<u8")
    except ValueError as error:
        raise InputError(f"{path}: training_digests is damaged ({error}). Copy the file again.") from None
    stored, _ = _read_record_file(path.parent)
    stored = stored[np.isin(stored.digests, digests)]  # the file may belong to another model in that directory
    return stored + Signatures.from_digests(np.setdiff1d(digests, stored.digests))


def read_inherited_record(run_directory: Path) -> Signatures:
    """Return the part of a run's record that came from --init, so that resuming does not need that model."""
    stored, inherited_count = _read_record_file(run_directory)
    return stored[:inherited_count]


def _read_record_file(run_directory: Path) -> tuple[Signatures, int]:
    if not (path := run_directory / RECORD_NAME).exists():
        return Signatures.from_digests(), 0
    try:
        with np.load(path) as arrays:
            return Signatures(arrays["digests"], arrays["thumbnails"]), int(arrays["inherited_count"])
    except OSError, ValueError, KeyError, EOFError, BadZipFile:
        raise InputError(f"{path} is damaged. Restore it from a copy, or delete it.") from None
