"""Reading a directory of YOLO text predictions, such as Ultralytics writes with save_txt and save_conf."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from cucssod.archives import is_dir, is_file, list_files
from cucssod.data.dataset import Dataset
from cucssod.data.formats.builder import DatasetBuilder
from cucssod.data.formats.layout import ReadOptions
from cucssod.data.formats.yolo import ImageRows, add_rows, has_rows, read_rows
from cucssod.data.formats.yolo_rows import infer_column_layout, split_row
from cucssod.data.formats.yolo_settings import (
    YAML_SUFFIXES,
    YoloSettings,
    has_yaml_key,
    is_class_file_name,
    read_yolo_settings,
)
from cucssod.data.mask_names import LISTING
from cucssod.data.masks import BACKGROUND
from cucssod.data.names import get_pairing_key, is_image
from cucssod.data.path_suffix_index import PathSuffixIndex
from cucssod.data.problems import raise_or_warn
from cucssod.data.rasterize import rasterize_dataset
from cucssod.errors import InputError

log = logging.getLogger(__name__)
FORMATS_WITH_CLASS_ORDER = ("yolo", "coco", "cvat", "masks")


def is_yolo_predictions(path: Path) -> bool:
    """Return whether `path` is a directory or zip file that has YOLO rows, and is no other output or run."""
    if not is_dir(path) or any(is_file(path / name) for name in (LISTING, "config.toml", "model.safetensors")):
        return False
    return any(has_rows(str(path / name)) for name in _list_prediction_files(path))


def _list_prediction_files(directory: Path) -> list[str]:
    names = list_files(directory)
    return [name for name in names if name.lower().endswith(".txt") and not is_class_file_name(Path(name).name)]


def read_yolo_predictions(directory: Path, ground_truth: Dataset, class_names: Sequence[str]) -> Dataset:
    """Return the images of `ground_truth`, which must have sizes, with the predictions for its task as labels.

    An image without a file has no detections.
    """
    paths = _match_files(directory, ground_truth)
    records = [ImageRows("", path, list(read_rows(path))) for path in paths]
    rows = [row for record in records for _, row in record.rows]
    settings = _read_class_file(directory) or _infer_classes(directory, ground_truth, class_names, rows)
    names, layout = list(filter(None, settings.classes.values())), infer_column_layout(rows, 0)
    builder, scores = DatasetBuilder(directory, "yolo", ground_truth.image_directories, names, ground_truth.task), []
    for name, size, record in zip(ground_truth.file_names, ground_truth.sizes.tolist(), records, strict=True):
        builder.add_image(name, size, record.label_path)
        scores += add_rows(builder, record, layout, settings.classes)
    dataset = builder.build_dataset()
    raise_or_warn(dataset.problems)
    if ground_truth.masks:
        return rasterize_dataset(dataset, ReadOptions(class_names=class_names))
    if unscored_count := np.count_nonzero(np.isnan(scores)):
        raise InputError(
            f"{directory}: {unscored_count} rows have no confidence, which AP ranks them by. Write it after the "
            "coordinates, as Ultralytics does with save_conf=True. The predictions are the first argument."
        )
    return replace(dataset, boxes=replace(dataset.boxes, score=np.array(scores, np.float64)))


def _match_files(directory: Path, ground_truth: Dataset) -> list[str]:
    """Return the prediction file of each image of `ground_truth`, or ""."""
    keys = [name if is_image(name) else f"{name}." for name in ground_truth.file_names]
    suffix_index = PathSuffixIndex(keys, get_pairing_key)
    base_names = {get_pairing_key(key).rpartition("/")[2] for key in keys}
    paths: dict[str, str] = {}
    names = [name for name in _list_prediction_files(directory) if has_rows(str(directory / name))]
    for name in names:
        path = (directory / name).as_posix()
        if key := suffix_index.find_path(name):
            if paths.setdefault(key, path) != path:
                raise InputError(f"{paths[key]} and {path} are both for {key}. Give the directory of one prediction.")
        elif "/" not in (stem := get_pairing_key(name)) and stem in base_names:
            raise InputError(
                f"{path} matches several images of {ground_truth.source}. Put the predictions into subdirectories "
                "that are named like those of the images."
            )
    if not paths:
        raise InputError(
            f"No file in {directory}, such as {names[0]}, is named after an image of {ground_truth.source}, such as "
            f"{keys[0]}. Give the ground truth of the images that were predicted; DATA:SPLIT picks a split."
        )
    if len(paths) < len(names):
        log.info(f"{directory}: {len(names) - len(paths)} files are for other images, and are not scored.")
    if len(paths) < len(keys):
        log.info(f"{directory}: {len(keys) - len(paths)} of {len(keys)} images have no prediction.")
    return [paths.get(key, "") for key in keys]


def _read_class_file(directory: Path) -> YoloSettings | None:
    """Return the classes of a list or a YAML file in `directory`, or beside it if it is named labels."""
    for parent in (directory, *[directory.absolute().parent] * (directory.name.lower() == "labels")):
        for path in (parent / name for name in list_files(parent, deep=False) if is_class_file_name(name)):
            if path.suffix.lower() not in YAML_SUFFIXES or has_yaml_key(path, "names"):
                return read_yolo_settings(path)
    return None


def _infer_classes(
    directory: Path, ground_truth: Dataset, class_names: Sequence[str], rows: Sequence[str]
) -> YoloSettings:
    """Number the classes from 0 in the order of the ground truth, or of `class_names` if its format has none."""
    classes = sorted(ground_truth.classes)
    names = [category.name for category in classes if not (ground_truth.masks and category.name == BACKGROUND)]
    if ground_truth.format not in FORMATS_WITH_CLASS_ORDER and len(names) > 1:
        if not class_names:
            raise InputError(
                f"{directory} has class ids, but {ground_truth.source} does not number its classes. Put the model's "
                "class names into a classes.txt there, one per line from class 0."
            )
        names = list(class_names)
    elif ground_truth.format == "coco" and names[1:]:
        # Roboflow's COCO files begin with a category without objects, which its YOLO export does not have.
        first_label = ground_truth.class_names.index(names[0])
        has_placeholder = not ground_truth.class_counts[first_label] and (ground_truth.masks or classes[0].id == 0)
        if has_placeholder and str(len(names) - 1) not in {split_row(row)[0] for row in rows if split_row(row)}:
            names = names[1:]
    if ground_truth.format != "yolo":
        examples = ", ".join(f"{class_id} as {name}" for class_id, name in enumerate(names[:3]))
        log.info(
            f"{directory}: reading class {examples}{' and so on' * (len(names) > 3)}. A classes.txt there overrides it."
        )
    return YoloSettings(dict(enumerate(names)))
