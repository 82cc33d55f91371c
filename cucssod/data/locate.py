"""Resolving the file names of a dataset to image files."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cucssod.archives import is_dir, is_file, list_files
from cucssod.data.dataset import Annotations, Dataset
from cucssod.data.images import ImageError, check_size, read_size
from cucssod.data.names import find_path_split, is_image, normalize_path
from cucssod.data.path_suffix_index import PathSuffixIndex
from cucssod.errors import InputError
from cucssod.files import is_dangling_link

log = logging.getLogger(__name__)
MAX_SIZE_CHECKS = 1000  # headers read in advance; every image is checked again when it is decoded


def check_image_directories(image_directories: Sequence[Path]) -> None:
    for directory in image_directories:
        if not is_dir(directory):
            raise InputError(f"--images {directory}: no such directory. Check the path.")


def rank_image_directories(dataset: Dataset, image_directories: Sequence[Path] = ()) -> list[Path]:
    """Return the directories to search, ranked by how many sampled images they contain.

    Those that contain none are dropped, unless the user gave them or no directory would remain.
    """
    check_image_directories(image_directories)
    directories = list(
        dict.fromkeys(
            Path(os.path.realpath(directory)) for directory in [*dataset.image_directories, *image_directories]
        )
    )
    # Video frames follow the images and have another directory, so the last name is always sampled.
    names = dataset.file_names[:-1][:: len(dataset) // 64 + 1] + dataset.file_names[-1:]
    sample = [name.replace("\\", "/") for name in names]
    hit_counts = {directory: sum(is_file(directory / name) for name in sample) for directory in directories}
    user_directories = {directory.resolve() for directory in image_directories}
    candidates = [directory for directory in directories if hit_counts[directory] or directory in user_directories]
    return sorted(candidates, key=lambda directory: -hit_counts[directory]) or directories


def find_files(dataset: Dataset, image_directories: Sequence[Path] = ()) -> Dataset:
    """Return `dataset` with `paths` filled in. The path of a missing image is ""."""
    directories = rank_image_directories(dataset, image_directories)
    roots = [str(directory) for directory in directories]

    def resolve_name(name: str) -> str:
        relative_path = name.replace("\\", "/")
        for root in roots:
            if is_file(path := os.path.join(root, relative_path)):
                # Normalize the path, so that the same file compares equal across datasets.
                return os.path.realpath(path) if ".." in name else os.path.normpath(path)
        candidates = (os.path.join(root, relative_path) for root in roots)
        return next(map(os.path.normpath, filter(is_dangling_link, candidates)), "")

    paths = [resolve_name(name) for name in dataset.file_names]
    if not all(paths):
        source_directory = dataset.source if is_dir(dataset.source) else dataset.source.absolute().parent
        other_directories = [
            directory for directory in directories if not source_directory.resolve().is_relative_to(directory)
        ]
        _resolve_by_suffix(dataset, paths, [*image_directories, source_directory, *other_directories])
    return replace(dataset, paths=paths, image_directories=directories)


def find_image_paths(
    source: Path, file_names: list[str], directories: list[Path], image_directories: Sequence[Path]
) -> dict[str, str]:
    """Return the path of each file name, or "", for a reader that needs image headers to interpret `source`."""
    sizes = np.zeros((len(file_names), 2), np.int64)
    listing = Dataset(
        source, [], list(range(len(file_names))), file_names, sizes, Annotations.from_columns(), directories
    )
    return dict(zip(file_names, find_files(listing, [*filter(is_dir, image_directories)]).paths, strict=True))


def describe_dangling_link(path: str) -> str:
    return f"{path} is a symbolic link to {os.readlink(path)}, which does not exist. Restore or remove the image."


def locate_images(dataset: Dataset, image_directories: Sequence[Path] = ()) -> Dataset:
    """Return `dataset` with `paths` and any missing sizes filled in. Raise InputError if an image is missing."""
    dataset = find_files(dataset, image_directories)
    if missing_names := [name for name, path in zip(dataset.file_names, dataset.paths, strict=True) if not path]:
        raise InputError(
            f"{dataset.source}: {len(missing_names)} of {len(dataset)} images were not found; the first was looked "
            f"for at {dataset.image_directories[0] / missing_names[0]}. Give their directory with --images."
        )
    return _fill_sizes(dataset)


def read_missing_sizes(dataset: Dataset, image_directories: Sequence[Path]) -> np.ndarray:
    """Return the image sizes [N, 2]. Only the images whose labels state no size are opened."""
    sizes, is_missing = dataset.sizes.copy(), ~dataset.sizes.all(axis=1)
    if is_missing.any():
        located = locate_images(dataset.select_subset(is_missing), image_directories)
        if len(located) < is_missing.sum():
            raise InputError(f"{dataset.source} states no size for an unreadable image. Replace or remove the image.")
        sizes[is_missing] = located.sizes
    return sizes


def _resolve_by_suffix(dataset: Dataset, paths: list[str], directories: Sequence[Path]) -> None:
    """Fill in the missing `paths` that match one file unambiguously. Exports often keep another machine's paths."""
    roots = set(map(os.path.realpath, directories))
    files = {
        os.path.join(root, os.path.normpath(name)) for root in roots for name in list_files(root) if is_image(name)
    }
    path_index, stem_index = (
        PathSuffixIndex(files),
        PathSuffixIndex(files, lambda path: normalize_path(path).rpartition(".")[0]),
    )
    split = find_path_split(f"{dataset.source.parent.name}/{dataset.source.stem}/")
    names = {index: dataset.file_names[index] for index, path in enumerate(paths) if not path}
    # CVAT names a video's frames without a suffix.
    candidates = {
        index: path_index.find_path(name, split) or stem_index.find_path(f"{name}.", split)
        for index, name in names.items()
    }
    match_counts = Counter([*paths, *candidates.values()])
    resolved = [index for index, path in candidates.items() if path and match_counts[path] == 1]
    for index in resolved:
        paths[index] = candidates[index]
    if resolved:
        example = paths[resolved[0]]
        log.warning(f"{dataset.source}: {len(resolved)} images were found by their base name, such as {example}.")


def _fill_sizes(dataset: Dataset) -> Dataset:
    sizes = dataset.sizes.copy()
    has_size = sizes.all(axis=1)
    has_boxes = dataset.image_counts > 0
    is_readable = ~np.fromiter(map(is_dangling_link, dataset.paths), bool, len(dataset))
    if is_readable.any():
        for index in np.flatnonzero(~is_readable):
            log.warning(f"Skipped: {describe_dangling_link(dataset.paths[index])}")
    elif len(dataset):
        raise InputError(f"{dataset.source}: none of its images exists. {describe_dangling_link(dataset.paths[0])}")
    to_check = np.flatnonzero(has_size & has_boxes & is_readable)
    for index in to_check[:: len(to_check) // MAX_SIZE_CHECKS + 1]:
        check_size(dataset.paths[index], sizes[index].tolist())
    for index in np.flatnonzero(~has_size & is_readable):
        try:
            sizes[index] = read_size(dataset.paths[index])
        except ImageError as error:
            if has_boxes[index]:
                raise
            log.warning(f"Skipped: {error}")
            is_readable[index] = False
    if not is_readable.any():
        raise InputError(f"{dataset.source}: none of its images can be read. Check the files.")
    dataset = replace(dataset, sizes=sizes)
    return dataset if is_readable.all() else dataset.select_subset(is_readable)
