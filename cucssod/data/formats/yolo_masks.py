"""Ultralytics semantic segmentation: a YAML file, and a `masks_dir` that mirrors the images directory."""

import os
import re
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

from cucssod.archives import is_dir, list_files
from cucssod.data.dataset import Dataset
from cucssod.data.formats.class_list import IGNORED_NAMES
from cucssod.data.formats.layout import Layout, ReadOptions, group_by_split
from cucssod.data.formats.mask_pairs import MaskReader
from cucssod.data.formats.pairs import Pair, find_pair_split
from cucssod.data.formats.yolo import YoloReader
from cucssod.data.formats.yolo_settings import YoloSettings
from cucssod.data.masks import IGNORE, LabelMap
from cucssod.data.names import is_image, normalize_class_name, normalize_path
from cucssod.errors import InputError

DEFAULT_MASKS_DIRECTORY = "masks"


def build_label_map(path: Path, settings: YoloSettings) -> LabelMap:
    """Return the class of each mask value, after `label_mapping`."""
    names = {class_id: normalize_class_name(name) for class_id, name in settings.classes.items()}
    if list(names) == [0] and settings.label_mapping:  # a single class is the foreground of binary masks
        names = {0: "background", 1: names[0]}
    classes = {class_id: None if name.lower() in IGNORED_NAMES else name for class_id, name in names.items()}
    for value, class_id in settings.label_mapping.items():
        if class_id not in classes and class_id != IGNORE:
            raise InputError(
                f"{path}: `label_mapping` maps {value} to {class_id}, which is not in `names`. Use a class id or "
                "ignore_label."
            )
    mapping = {class_id: class_id for class_id in classes} | settings.label_mapping
    # The classes keep the order of their ids.
    return {value: classes.get(mapping[value]) for value in sorted(mapping, key=mapping.__getitem__) if value >= 0}


def build_semantic_layout(source: Path, root: Path, settings: YoloSettings, options: ReadOptions) -> Layout | None:
    """Return None if the YAML file has no `masks_dir`, and the dataset has label files or no default mask directory."""
    reader, masks_directory = YoloReader(source, root, settings, options.image_directories), settings.masks_directory

    @cache
    def index_masks(directory: str) -> dict[str, str]:
        # PNG files come last, so they replace other formats.
        names = sorted(
            filter(is_image, list_files(directory, deep=False)), key=lambda name: name.lower().endswith(".png")
        )
        return {normalize_path(name).rpartition(".")[0]: f"{directory}/{name}" for name in names}

    def find_mask(image_path: str) -> str:
        if not (match := re.fullmatch(r"(?is)(.*)/images(/.*|)/([^/]+)\.\w+", image_path)):
            return ""
        directory = os.path.normpath(Path(match[1], masks_directory or DEFAULT_MASKS_DIRECTORY, match[2].lstrip("/")))
        return index_masks(Path(directory).as_posix()).get(normalize_path(match[3]), "")

    def read_pairs(pairs: Sequence[Pair]) -> Dataset:
        if missing := [pair.listed_as for pair in pairs if pair.listed_as]:
            raise InputError(f"{source} lists the image {missing[0]}, which was not found. Correct or remove the path.")
        mask_pairs = [Pair(pair.image, find_mask(pair.image)) for pair in pairs if pair.image]
        if options.needs_labels and mask_pairs and not any(pair.labels for pair in mask_pairs):
            raise InputError(
                f"{source}: no image has a mask. The mask of {mask_pairs[0].image} must have the same path, with "
                f"{masks_directory or DEFAULT_MASKS_DIRECTORY}/ in place of images/. Correct `masks_dir`."
            )
        return MaskReader(source, root, build_label_map(source, settings), options.ignore_value, options.needs_labels)(
            mask_pairs
        )

    def read_sources(paths: Sequence[Path]) -> Dataset:
        return read_pairs(reader.resolve_sources(paths))

    # This spares a detection dataset a second scan.
    ancestors = {parent for path in (root, *settings.source_paths) for parent in (path, *path.parents[:3])}
    if not (masks_directory or any(is_dir(parent / DEFAULT_MASKS_DIRECTORY) for parent in ancestors)):
        return None
    pairs = reader.list_all_pairs()
    if not masks_directory and (any(pair.labels for pair in pairs) or not any(find_mask(pair.image) for pair in pairs)):
        return None
    if reader.has_sources():
        return Layout("masks", {split: partial(read_sources, paths) for split, paths in settings.sources.items()})
    directories = {os.path.dirname(pair.image) for pair in pairs if find_mask(pair.image)}
    pairs = [pair for pair in pairs if os.path.dirname(pair.image) in directories]
    return Layout("masks", group_by_split(pairs, partial(find_pair_split, root=root), read_pairs))
