"""Copying sampled frames out of the cache, so that labels which refer to them outlive it."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from cucssod.archives import is_archived
from cucssod.data.copies import copy_image
from cucssod.data.dataset import Dataset
from cucssod.data.frame_names import get_cache_root
from cucssod.files import fit_file_name, replace_directory_atomically


def get_frame_directory(labels_path: Path) -> Path:
    path = Path(os.path.abspath(labels_path))
    return path.parent / fit_file_name(path.name, "-frames")


def export_frames(dataset: Dataset, directory: Path, *, with_images: bool) -> Dataset:
    """Replace `directory` with the frames of the located `dataset`, and return the dataset that refers to them.

    `with_images` also copies the images that lie beside the videos.
    """
    root, prefix, paths = directory.resolve(), f"{get_cache_root()}{os.sep}", list(dataset.paths)
    with replace_directory_atomically(directory) as scratch:
        for index, (path, name) in enumerate(zip(dataset.paths, dataset.file_names, strict=True)):
            if with_images or path.startswith(prefix):
                copy_image(path, scratch / name)
                if not is_archived(path):  # The modification time is part of the key of cached predictions.
                    shutil.copystat(path, scratch / name)
                paths[index] = str(root / name)
    others = [other for other in dataset.image_directories if not other.is_relative_to(prefix)]
    return replace(dataset, paths=paths, image_directories=[root, *([] if with_images else others)])
