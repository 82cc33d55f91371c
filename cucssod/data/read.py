"""The dataset reader that all commands use. DATA is a path, which may end in :SPLIT."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import get_args

from cucssod.archives import is_dir, is_file, list_files
from cucssod.data.dataset import Dataset, TaskName
from cucssod.data.format_detection import detect_layout
from cucssod.data.formats.image_directory import list_directory_images
from cucssod.data.formats.layout import Layout, ReadOptions
from cucssod.data.locate import check_image_directories
from cucssod.data.mask_names import LISTING
from cucssod.data.names import SPLITS, find_sibling_directories, is_image, normalize_class_name, parse_split_name
from cucssod.data.problems import raise_or_warn
from cucssod.data.rasterize import find_empty_masks, rasterize_dataset
from cucssod.errors import InputError

log = logging.getLogger(__name__)
# The splits to use for each purpose, in order of preference.
SPLITS_BY_PURPOSE = {"train": ("train", "trainval", "", "default"), "val": ("val", "test")}


def parse_data_argument(data: Path) -> tuple[Path, str | None]:
    """Split `data` into a path and a split name. An existing path takes precedence, even if it has colons."""
    path, colon, split = str(data).rpartition(":")
    if colon and split and path and not _is_existing_path(data) and _is_existing_path(Path(path)):
        return Path(path), split
    return data, None


def open_data(data: Path, options: ReadOptions) -> Layout:
    """Detect the layout of `data`. If `data` names a split, the layout has only that split."""
    if options.task not in (None, *get_args(TaskName)):
        raise InputError(f"--task {options.task} is unknown. Use detection or segmentation.")
    path, requested_split = parse_data_argument(data)
    try:
        check_image_directories(options.image_directories)
        layout = detect_layout(path, options)
    except OSError as error:
        raise _build_read_error(path, error) from None
    if not layout.splits:
        raise InputError(f"{path}: no image with labels was found. Check the directories and listed paths.")
    if layout.format == "masks" and options.task == "detection":
        raise InputError(f"--task detection: {data} has masks, and no boxes. Remove --task.")
    splits = {name: partial(_read_and_convert, read, options) for name, read in layout.splits.items()}
    layout = Layout(layout.format, splits, layout.whole and partial(_read_and_convert, layout.whole, options))
    if requested_split is None:
        return layout
    for name in (requested_split, parse_split_name(requested_split) or requested_split.lower()):
        if name in layout.splits:
            return Layout(layout.format, {name: layout.splits[name]})
    choices = f"Its splits are {_format_split_names(layout)}." if len(layout.splits) > 1 else f"Give {path} alone."
    raise InputError(f"{path} has no split {requested_split!r}. {choices}")


def _read_and_convert(read: Callable[[], Dataset], options: ReadOptions) -> Dataset:
    """Read a dataset, and convert its outlines to masks and its videos to images."""
    dataset = read()
    if dataset.videos and options.samples_videos:
        from cucssod.data.frame_cache import sample_videos  # it loads FFmpeg

        return sample_videos(dataset)
    return dataset if dataset.outlines is None else rasterize_dataset(dataset, options)


def read_labeled(
    data: Path,
    purpose: str = "train",
    images: Sequence[Path] = (),
    classes: Sequence[str] = (),
    ignore: int | None = None,
    *,
    limit: bool = True,
    task: TaskName | None = None,
) -> Dataset:
    """Read the split for `purpose` (train or val), unless `data` names one. With `limit`, keep only `classes`."""
    layout = open_data(data, ReadOptions(images, classes, ignore, task=task))
    if layout.format == "images":
        raise InputError(
            f"{data} has no labels that can be read. Give COCO, YOLO, Pascal VOC, CVAT or LabelMe labels, or masks."
        )
    dataset = _read_split(data, layout, purpose)
    raise_or_warn(dataset.problems)
    if dataset.format == "yolo" and not dataset.pseudo_labeled and (count := dataset.label_files.count("")):
        log.warning(
            f"{data}: {count} of {len(dataset)} images have no label file or annotations, which in YOLO means "
            "background. If they are not labeled yet, train with --empty unlabeled."
        )
    dataset = select_classes(dataset, classes) if limit else dataset
    if not len(dataset.boxes) or (dataset.masks and layout.format != "masks" and find_empty_masks(dataset).all()):
        label_kind = "labelled pixel" if dataset.masks or layout.format == "masks" else "boxes"
        raise InputError(f"{data} has no {label_kind}, but labels are needed here. Give labelled data.")
    return _validate_dataset(dataset)


def select_classes(dataset: Dataset, classes: Sequence[str]) -> Dataset:
    """Return `dataset` restricted to the `classes` given with --classes."""
    names = check_class_names(classes, dataset.class_names, str(dataset.source)) if dataset.classes else []
    return dataset.restrict_classes(names) if names and set(dataset.class_names) - set(names) else dataset


def check_class_names(classes: Sequence[str], known_names: Sequence[str], owner: str) -> list[str]:
    names = list(map(normalize_class_name, classes))
    if unknown_names := [name for name in names if name not in known_names]:
        message = f"--classes {unknown_names[0]}: {owner} has no such class, only {', '.join(known_names[:30])}."
        if len(unknown_names) == len(names):
            raise InputError(f"{message} Spell it as it is there.")
        log.warning(message)
    return names


def read_unlabeled(
    data: Path, purpose: str | None = None, images: Sequence[Path] = (), *, samples_videos: bool = True
) -> Dataset:
    """Read only the images, so that their labels cannot leak into training.

    A directory yields all its images, or the split for `purpose` if one is given and the directory has splits.
    Videos yield sampled frames, or without `samples_videos` are only listed in the result's `videos`.
    """
    options = ReadOptions(images, needs_labels=False, samples_videos=samples_videos)
    is_plain_directory = _is_existing_path(data) and is_dir(data) and not is_file(data / LISTING)
    if is_plain_directory and not (purpose and _has_splits(data, purpose)):
        dataset = _read_and_convert(partial(list_directory_images, data), options)
    else:
        dataset = _read_split(data, open_data(data, options), purpose or "train")
    raise_or_warn(problem for problem in dataset.problems if "image" in problem.kind or "video" in problem.kind)
    return _validate_dataset(dataset.drop_labels().with_unannotated_images())


def read_with_any_labels(data: Path, images: Sequence[Path], classes: Sequence[str]) -> Dataset:
    """Read images with their boxes, if any. If there are several splits, read the training split."""
    layout = open_data(data, ReadOptions(images, classes, detects_masks=False))
    if layout.format == "masks":
        return read_unlabeled(data, "train", images)
    dataset = _read_split(data, layout, "train")
    if dataset.masks:
        return read_unlabeled(data, "train", images)
    if dataset.pseudo_labeled and is_dir(data):  # earlier output stored among the images
        return read_unlabeled(data)
    raise_or_warn(dataset.problems)
    return _validate_dataset(select_classes(dataset, classes).with_unannotated_images())


def _has_splits(directory: Path, purpose: str) -> bool:
    if all(is_image(name) and "/" not in name for name in list_files(directory)) and not find_sibling_directories(
        directory.absolute()
    ):
        return False  # a flat image directory, for which format detection would take seconds
    try:
        splits = open_data(directory, ReadOptions(needs_labels=False)).splits
    except InputError:  # other files among unlabeled images are irrelevant
        return False
    return purpose in splits and len(splits) > 1


def _read_split(data: Path, layout: Layout, purpose: str) -> Dataset:
    if len(layout.splits) == 1:
        ((name, read),) = layout.splits.items()
        if parse_split_name(name) and name not in SPLITS_BY_PURPOSE[purpose] and parse_data_argument(data)[1] is None:
            log.warning(f"{data} has no {purpose} split, so its only split, {name}, is used.")
        return read()
    for name in SPLITS_BY_PURPOSE[purpose]:
        if name in layout.splits:
            others = ", ".join(f"{data}:{other}" for other in SPLITS if other in layout.splits and other != name)
            log.info(f"Using {data}{name and ':'}{name}{others and ', and not '}{others}.")
            return layout.splits[name]()
    example = next(filter(None, layout.splits))
    raise InputError(
        f"{data} has no {purpose} split, only {_format_split_names(layout)}. "
        f"Name the one to use, as in {data}:{example}."
    )


def _validate_dataset(dataset: Dataset) -> Dataset:
    if not (len(dataset) or dataset.videos):
        raise InputError(f"{dataset.source} has no image that can be read. Check the files with `cucssod check`.")
    for name in (*dataset.file_names, *dataset.videos, *dataset.class_names):
        if not name.isascii() and name != name.encode(errors="replace").decode():
            raise InputError(f"{dataset.source}: JSON cannot hold the name {name}, which is not UTF-8. Rename it.")
    return dataset


def _format_split_names(layout: Layout) -> str:
    return ", ".join(list(filter(None, layout.splits))[:20])


def _is_existing_path(path: Path) -> bool:
    try:
        return is_file(path) or is_dir(path)
    except OSError as error:
        raise _build_read_error(path, error) from None


def _build_read_error(path: Path, error: OSError) -> InputError:
    return InputError(f"{error.filename or path} cannot be read ({error.strerror}).")
