"""Naming and copying a dataset's images under an output directory."""

import os
import shutil
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path, PurePosixPath

from cucssod.archives import open_file
from cucssod.data.frame_names import remove_cache_prefix
from cucssod.data.names import normalize_path
from cucssod.files import MAX_NAME_BYTES, fit_file_name, open_atomic, replace_directory_atomically


def get_common_directory(paths: Sequence[str]) -> Path:
    return Path(os.path.commonpath(list(set(map(os.path.dirname, paths)))))


def get_relative_names(paths: Sequence[str]) -> list[str]:
    """Return each path relative to the common directory. Unlike a name in a label file, it never contains ".."."""
    paths_without_drive = [os.path.splitdrive(os.path.abspath(path))[1] for path in remove_cache_prefix(paths)]
    root = get_common_directory(paths_without_drive)
    return [Path(path).relative_to(root).as_posix() for path in paths_without_drive]


def with_distinct_stems(names: Sequence[str]) -> list[str]:
    """Return `names` with unique stems that are short enough for a suffix such as .txt.

    a.jpg and a.png would share a label file or a visualization, so the second becomes a-2.png.
    """
    used_stems, distinct = set[str](), []
    for path in map(PurePosixPath, names):
        parent = "".join(f"{fit_file_name(part)}/" for part in path.parts[:-1])
        stem_bytes = MAX_NAME_BYTES - max(len(os.fsencode(path.suffix)), len(".txt"))
        for number in count(1):
            stem = parent + fit_file_name(path.stem, f"-{number}" if number > 1 else "", stem_bytes)
            if normalize_path(stem) not in used_stems:
                break
        used_stems.add(normalize_path(stem))
        distinct.append(stem + path.suffix)
    return distinct


def build_output_names(paths: Sequence[str], suffix: str) -> list[Path]:
    """Return the relative path, ending in `suffix`, of the output file for each image."""
    return [Path(name).with_suffix(suffix) for name in with_distinct_stems(get_relative_names(paths))]


def copy_images(paths: Sequence[str], indices: Iterable[int], output_directory: Path) -> None:
    """Replace `output_directory` with one that contains copies of the images at `indices`."""
    names = get_relative_names(paths)
    with replace_directory_atomically(output_directory) as temporary_directory:
        for index in indices:
            copy_image(paths[index], temporary_directory.joinpath(*map(fit_file_name, names[index].split("/"))))


def copy_image(path: str, target: Path) -> None:
    with open_file(path) as source, open_atomic(target) as copy:
        shutil.copyfileobj(source, copy)
