"""Segmentation layouts: list files, Pascal VOC, and masks next to their images or in sibling directories."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from cucssod.archives import is_file, list_files
from cucssod.data.dataset import Dataset
from cucssod.data.formats.label_map import CITYSCAPES_LABEL_MAP, UNNAMED, find_label_map_file, read_label_map_file
from cucssod.data.formats.layout import Layout, ReadOptions, group_by_split
from cucssod.data.formats.mask_listing import is_listing, read_listing_metadata
from cucssod.data.formats.mask_pairs import MaskReader
from cucssod.data.formats.pairs import Pair, get_relative_name, read_path_list
from cucssod.data.formats.path_lists import LIST_SUFFIXES, count_list_columns, read_pair_list
from cucssod.data.formats.yolo_masks import build_label_map
from cucssod.data.formats.yolo_settings import YAML_SUFFIXES, has_yaml_key, read_yolo_settings
from cucssod.data.mask_names import (
    CITYSCAPES_LABEL_IDS,
    LISTING,
    group_masks_by_image,
    is_instance_mask,
    parse_directory_name,
    parse_image_path,
)
from cucssod.data.masks import LabelMap
from cucssod.data.names import find_path_split, is_image, parse_split_name
from cucssod.errors import InputError

MAX_SAMPLED_LISTS = 200
VOC_LIST_DIRECTORY = ("ImageSets", "Segmentation")


def detect_list_layout(path: Path, options: ReadOptions) -> Layout | None:
    """Return the layout of the text file `path`, or None if it does not list images."""
    absolute = Path(os.path.abspath(path))
    if absolute.parent.parts[-2:] == VOC_LIST_DIRECTORY and path.suffix.lower() == ".txt":
        root = absolute.parents[2]
        layout = _detect_paired_layout(path, root, list_files(root), options)
        return layout and Layout("masks", {"": layout.splits[_normalize_split_name(path.stem)]})
    if not (column_count := count_list_columns(absolute)):
        return None
    return Layout("masks" if column_count == 2 else "images", {"": partial(_read_list, path, options)})


def detect_mask_layout(source: Path, root: Path, names: Sequence[str], options: ReadOptions) -> Layout | None:
    """Return the layout of the directory `root`, whose files are `names`, or None if it has no masks."""
    list_paths = [root / name for name in names if name.lower().endswith(LIST_SUFFIXES) and "/" not in name]
    # A table beside the data may be an index of all files, so it counts only under the name of a split.
    list_paths = [path for path in list_paths if path.suffix.lower() == ".txt" or parse_split_name(path.stem)]
    column_counts = {path: count for path in list_paths[:MAX_SAMPLED_LISTS] if (count := count_list_columns(path))}
    paired = _detect_paired_layout(source, root, names, options) or _detect_sibling_layout(source, root, options)
    if 2 not in column_counts.values():
        return paired
    splits = {_normalize_split_name(path.stem): partial(_read_list, path, options) for path in column_counts}
    return Layout("masks", splits, paired.whole if paired else None)


def _normalize_split_name(stem: str) -> str:
    return parse_split_name(stem) or stem.lower()


def _read_pairs(
    source: Path, root: Path, options: ReadOptions, pairs: Sequence[Pair], label_map_paths: Sequence[Path]
) -> Dataset:
    if not options.needs_labels:
        return MaskReader(source, root, needs_labels=False)(pairs)
    labeled_pairs = [pair for pair in pairs if pair.image and pair.labels]
    for pair in labeled_pairs:
        if is_instance_mask(pair.labels, pair.image):
            raise InputError(
                f"{source}: by its name, {pair.labels} is an instance mask, whose values number objects and not "
                "classes. Give the semantic masks, such as SegmentationClass/ or *_labelIds.png."
            )
    label_map, pseudo_labeled = _read_shared_label_map(label_map_paths)
    if not label_map and labeled_pairs and all(CITYSCAPES_LABEL_IDS.search(pair.labels) for pair in labeled_pairs):
        label_map = CITYSCAPES_LABEL_MAP
    # --classes names the values, unless it selects among their default names.
    if not label_map and not all(map(UNNAMED.fullmatch, options.class_names)):
        label_map = dict(enumerate(options.class_names))
    return replace(MaskReader(source, root, label_map, options.ignore_value)(pairs), pseudo_labeled=pseudo_labeled)


def _find_label_map(directory: Path) -> Path | None:
    """Return the file in `directory` that gives the classes of mask values."""
    if is_file(directory / LISTING) and is_listing(directory / LISTING):
        return directory / LISTING
    yaml_paths = (
        directory / name for name in list_files(directory, deep=False) if name.lower().endswith(YAML_SUFFIXES)
    )
    semantic_paths = (path for path in yaml_paths if has_yaml_key(path, "masks_dir") and has_yaml_key(path, "names"))
    return next(semantic_paths, None) or find_label_map_file(directory)


def _read_label_map(path: Path) -> tuple[LabelMap, bool]:
    """Return the class of each mask value, and whether a model predicted the masks."""
    if path.name == LISTING:
        return read_listing_metadata(path)
    if path.suffix.lower() in YAML_SUFFIXES:
        return build_label_map(path, settings := read_yolo_settings(path)), settings.pseudo_labeled
    return read_label_map_file(path), False


def _find_label_maps(pairs: Sequence[Pair], root: Path) -> list[Path]:
    """Return the label map nearest to each mask. It may be above `root`, if `root` is one split."""
    top_directory = root.parent if parse_split_name(root.name) else root

    @cache
    def find_nearest(directory: Path) -> Path | None:
        parent = directory.parent if top_directory in directory.parents else top_directory
        return _find_label_map(directory) or (find_nearest(parent) if directory != top_directory else None)

    directories = {os.path.dirname(pair.labels) for pair in pairs if pair.image and pair.labels}
    return sorted(set(filter(None, map(find_nearest, map(Path, directories)))))


def _read_shared_label_map(paths: Sequence[Path]) -> tuple[LabelMap, bool]:
    label_maps = list(map(_read_label_map, paths))
    for path, (label_map, _) in zip(paths, label_maps, strict=True):
        if label_map != label_maps[0][0]:
            raise InputError(f"{paths[0]} and {path} number the classes differently. Give each part by itself.")
    return label_maps[0][0] if paths else {}, any(pseudo_labeled for _, pseudo_labeled in label_maps)


def _read_list(path: Path, options: ReadOptions) -> Dataset:
    root, pairs = read_pair_list(path, options.image_directories, needs_masks=options.needs_labels)
    adjacent_path = find_label_map_file(Path(os.path.abspath(path)).parent)
    return _read_pairs(path, root, options, pairs, [adjacent_path] if adjacent_path else _find_label_maps(pairs, root))


def _detect_sibling_layout(source: Path, directory: Path, options: ReadOptions) -> Layout | None:
    """Return the layout of which `directory` is the image or mask part, such as masks/ or images/train/."""
    for candidate in (directory, directory.parent):
        remainder, mask_word_count, image_word_count = parse_directory_name(candidate.name)
        if (mask_word_count or image_word_count) and candidate.parent.is_dir():
            roles = {other.name: parse_directory_name(other.name) for other in candidate.parent.iterdir()}
            siblings = [
                name for name, role in roles.items() if role[0] == remainder and bool(role[1]) != bool(mask_word_count)
            ]
            subdirectories = [
                Path(name, directory.relative_to(candidate)).as_posix() for name in (candidate.name, *siblings)
            ]
            names = (
                [f"{part}/{name}" for part in subdirectories for name in list_files(candidate.parent / part)]
                if siblings
                else []
            )
            return _detect_paired_layout(source, candidate.parent, names, options)
    return None


def _detect_paired_layout(source: Path, root: Path, names: Sequence[str], options: ReadOptions) -> Layout | None:
    image_masks = group_masks_by_image(filter(is_image, names))
    if not any(image_masks.values()):
        return None
    image_directories = {os.path.dirname(image) for image, masks in image_masks.items() if masks}
    min_word_count = min(parse_image_path(masks[0])[1] for masks in image_masks.values() if masks)
    prefix, pairs = root.as_posix(), []
    for image, masks in image_masks.items():
        # VOC's original masks take precedence over those of its augmented set.
        if len(masks) > 1 and not all("segmentationclass" in mask.lower() for mask in masks):
            raise InputError(f"{root / image} has two masks, {masks[0]} and {masks[1]}. Give one mask directory.")
        if not masks and parse_image_path(image)[1] >= min_word_count:
            pairs.append(Pair("", f"{prefix}/{image}"))
        elif masks or os.path.dirname(image) in image_directories:
            pairs.append(Pair(f"{prefix}/{image}", f"{prefix}/{min(masks)}" if masks else ""))

    def read_pairs(selected_pairs: list[Pair]) -> Dataset:
        label_map_paths = _find_label_maps(selected_pairs, root) or _find_label_maps(pairs, root)
        return _read_pairs(source, root, options, selected_pairs, label_map_paths)

    list_directory = root.joinpath(*VOC_LIST_DIRECTORY)
    if list_names := [name for name in list_files(list_directory, deep=False) if name.lower().endswith(".txt")]:
        splits = {
            _normalize_split_name(name[:-4]): partial(_read_voc_list, list_directory / name, root, pairs, read_pairs)
            for name in list_names
        }
        return Layout("masks", splits, partial(read_pairs, pairs))

    def get_split(pair: Pair) -> str:
        name = get_relative_name(pair.path, root)
        return find_path_split(name) or find_path_split(
            "/".join(parse_directory_name(part)[0] for part in name.split("/"))
        )

    return Layout("masks", group_by_split(pairs, get_split, read_pairs), partial(read_pairs, pairs))


def _read_voc_list(
    path: Path, root: Path, pairs: Sequence[Pair], read_pairs: Callable[[list[Pair]], Dataset]
) -> Dataset:
    by_name = {get_relative_name(pair.image, root).partition("/")[2].rpartition(".")[0]: pair for pair in pairs}
    selected_pairs = []
    for name in dict.fromkeys(read_path_list(path)):
        pair = by_name.get(name) or Pair(f"{root.as_posix()}/JPEGImages/{name}.jpg", "")
        selected_pairs.append(replace(pair, labels=pair.labels or f"{root.as_posix()}/SegmentationClass/{name}.png"))
    return read_pairs(selected_pairs)
