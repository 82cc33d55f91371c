"""A directory of images and videos without labels."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cucssod.archives import list_files
from cucssod.data.dataset import Annotations, Dataset
from cucssod.data.mask_names import remove_model_outputs, select_source_images
from cucssod.data.names import IMAGE_SUFFIXES, is_image, is_video
from cucssod.errors import InputError

log = logging.getLogger(__name__)
UNSUPPORTED_SUFFIXES = (".heic", ".heif", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".dcm", ".jp2", ".jxl")


def list_directory_images(directory: Path) -> Dataset:
    files = list_files(directory)
    if unsupported := [name for name in files if name.lower().endswith(UNSUPPORTED_SUFFIXES)]:
        log.warning(
            f"{directory}: {len(unsupported)} images such as {unsupported[0]} are left out. "
            "Convert them to JPEG or PNG."
        )
    image_names = select_source_images(directory, files)
    video_names = list(filter(is_video, remove_model_outputs(directory, files)))
    if not (image_names or video_names):
        raise InputError(
            f"{directory} holds no image ({', '.join(IMAGE_SUFFIXES)}) and no video. Give a directory that has some."
        )
    if excluded_count := sum(map(is_image, files)) - len(image_names):
        log.info(f"{directory}: {excluded_count} files are masks or a model's drawings, and are left out.")
    return build_image_dataset(directory, directory, image_names, video_names)


def build_image_dataset(
    source: Path, directory: Path, names: Sequence[str], video_names: Sequence[str] = ()
) -> Dataset:
    ids: list[int | str] = list(range(1, len(names) + 1))
    sizes = np.zeros((len(names), 2), np.int64)
    boxes, videos = Annotations.from_columns(), {name: str(directory / name) for name in video_names}
    return Dataset(source, [], ids, list(names), sizes, boxes, [directory], format="images", videos=videos)
