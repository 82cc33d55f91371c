"""A YOLO dataset's class names, and the paths and options in its YAML file."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import yaml

from cucssod.archives import is_dir, is_file, list_files
from cucssod.data.formats.class_list import ClassEntry, read_class_list
from cucssod.data.formats.coco import decode_json
from cucssod.data.masks import IGNORE
from cucssod.data.names import has_same_split, parse_split_name
from cucssod.errors import InputError
from cucssod.files import read_head, read_lines, read_text

MAX_YAML_BYTES, MAX_CLASS_COUNT = 2**20, 100_000
PSEUDO_LABELS_KEY = "labeled_by_a_model"  # our addition, because Ultralytics cannot train on rows with a confidence
YAML_SUFFIXES = (".yaml", ".yml")
ROBOFLOW_CLASS_LIST = "_darknet.labels"
NAME_LISTS = ("classes.txt", "labels.txt", "class_names.txt", "classes.csv", ROBOFLOW_CLASS_LIST)


@dataclass(frozen=True)
class YoloSettings:
    classes: dict[int, str]
    sources: dict[str, list[Path]] = field(default_factory=dict)  # of each split: directories, or lists of images
    keypoint_value_count: int = 0  # per row, after the box
    pseudo_labeled: bool = False
    has_default_names: bool = False  # the YAML file has `nc`, but no `names`
    masks_directory: str = ""
    label_mapping: dict[int, int] = field(default_factory=dict)  # from mask value to class id or IGNORE
    # A second interpretation of the class list, and the error to raise if the labels fit both.
    alternative_classes: dict[int, str] = field(default_factory=dict)
    ambiguity_message: str = ""

    @property
    def source_paths(self) -> list[Path]:
        return [path for paths in self.sources.values() for path in paths]


class _Category(msgspec.Struct):
    id: int
    name: str


class _LabelStudioNotes(msgspec.Struct):
    categories: list[_Category]


def is_class_file_name(name: str) -> bool:
    """Whether a file of this name may hold the classes."""
    return name.lower().endswith((*YAML_SUFFIXES, ".names")) or name.lower() in NAME_LISTS


def has_yaml_key(path: Path, key_pattern: str) -> bool:
    """Return whether `path` is a YAML file with a key that matches `key_pattern`, without parsing the file."""
    pattern = rf"(?m)^[^#\n]*?(?<![a-zA-Z_])({key_pattern})\W*?:".encode()
    return path.suffix.lower() in YAML_SUFFIXES and bool(re.search(pattern, read_head(path, MAX_YAML_BYTES)))


def read_yolo_settings(path: Path) -> YoloSettings:
    if path.suffix.lower() not in YAML_SUFFIXES:
        return _read_list_settings(path)
    table = _read_yaml(path)
    sources = {}
    for key, value in table.items():
        if split := parse_split_name(key):
            entries = [entry for entry in (value if isinstance(value, list) else [value]) if isinstance(entry, str)]
            resolved = {
                entry: _resolve_source(path.parent, table.get("path"), entry)
                for entry in entries
                if not _is_null(entry)
            }
            # Files often name a test split that was never made. Any other path is refused once it is needed.
            if split != "test" or any(resolved.values()):
                sources[split] = [resolved[entry] or path.parent / entry for entry in resolved]
    masks_directory = table.get("masks_dir", "")
    return replace(
        _parse_classes(path, table),
        sources={split: paths for split, paths in sources.items() if paths},
        keypoint_value_count=_count_keypoint_values(path, table.get("kpt_shape", "")),
        pseudo_labeled=str(table.get(PSEUDO_LABELS_KEY)).lower() == "true",
        masks_directory="" if _is_null(masks_directory) else Path(str(masks_directory).replace("\\", "/")).as_posix(),
        label_mapping=_parse_label_mapping(path, table.get("label_mapping", "")),
    )


def apply_class_names(path: Path, settings: YoloSettings, names: Sequence[str]) -> YoloSettings:
    """Name the classes with --classes if `path` does not name them."""
    if settings.classes and not (settings.has_default_names and set(names) - set(settings.classes.values())):
        return settings
    if settings.classes and len(names) != len(settings.classes):
        raise InputError(
            f"{path} has nc={len(settings.classes)} and no `names`, but --classes gives {len(names)} names. "
            "Give every class, in order from class 0."
        )
    return replace(settings, classes=dict(enumerate(names)))


def _read_list_settings(path: Path) -> YoloSettings:
    if path.name == ROBOFLOW_CLASS_LIST:  # generated, so every line is a name
        return YoloSettings(dict(enumerate(read_lines(path))))
    # Label Studio's ids follow the `category` attributes of its labels, and only notes.json records them.
    notes_path = path.with_name("notes.json")
    if is_file(notes_path) and b'"Label Studio"' in read_head(notes_path, MAX_YAML_BYTES):
        categories = decode_json(notes_path, read_text(notes_path), _LabelStudioNotes, "Label Studio's").categories
        if [category.name.strip() for category in categories] == read_lines(path):
            return YoloSettings(dict(sorted((category.id, category.name) for category in categories)))
    entries, alternative, ambiguity = read_class_list(path)
    return YoloSettings(
        _index_entries(path, entries),
        alternative_classes=_index_entries(path, alternative),
        ambiguity_message=ambiguity and f"{path}: {ambiguity}",
    )


def _index_entries(path: Path, entries: Sequence[ClassEntry]) -> dict[int, str]:
    classes: dict[int, str] = {}
    for class_id, name, _ in sorted(entries):
        if classes.setdefault(class_id, name) != name:
            raise InputError(f"{path}: {classes[class_id]!r} and {name!r} both have id {class_id}. Change one of them.")
    return classes


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        # This loader obeys no tag and leaves all values as text, so a class named "no" or "007" stays that.
        table = yaml.load(read_text(path, MAX_YAML_BYTES), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else " ".join(str(error).split())
        raise InputError(
            f"{path} is not valid YAML: {cause[:300]}. Fix it; a Windows path needs single quotes or none."
        ) from None
    return table if isinstance(table, dict) else {}


def _is_null(value: object) -> bool:
    return value in ("", "~", "null", "Null", "NULL")


def _parse_integer(path: Path, key: str, value: object) -> int:
    if not (isinstance(value, str) and (match := re.fullmatch(r"([-+]?[0-9]{1,9})(\.0*)?", value.strip()))):
        description = repr(value[:40]) if isinstance(value, str) else "a collection"
        raise InputError(f"{path}: `{key}` has {description} where an integer is expected. Correct that entry.")
    return int(match[1])


def _parse_classes(path: Path, table: dict[str, Any]) -> YoloSettings:
    names, class_count = table.get("names", ""), table.get("nc", "")
    class_count = None if _is_null(class_count) else _parse_integer(path, "nc", class_count)
    if _is_null(names) and class_count:
        file_names = (name for name in list_files(path.parent, deep=False) if not name.lower().endswith(YAML_SUFFIXES))
        if not (names := next(filter(is_class_file_name, file_names), "")):
            if not 0 < class_count <= MAX_CLASS_COUNT:
                raise InputError(f"{path}: `nc` is {class_count}. Give a class count from 1 to {MAX_CLASS_COUNT:,}.")
            return YoloSettings({index: f"class_{index}" for index in range(class_count)}, has_default_names=True)
    if isinstance(names, str) and names.isprintable() and is_file(path.parent / names):
        settings = _read_list_settings(path.parent / names)
        if len(settings.alternative_classes) == class_count != len(settings.classes):
            settings = YoloSettings(settings.alternative_classes)
    else:
        names_by_id = dict(enumerate(names)) if isinstance(names, list) else names
        if not (isinstance(names_by_id, dict) and {type(name) for name in names_by_id.values()} == {str}):
            raise InputError(f"{path} has no list of class names under `names`. Write it as names: [cat, dog].")
        entries = [ClassEntry(_parse_integer(path, "names", str(key)), name) for key, name in names_by_id.items()]
        settings = YoloSettings(_index_entries(path, entries))
    if class_count not in (None, len(settings.classes)):
        raise InputError(
            f"{path}: `nc` is {class_count}, but {len(settings.classes)} classes are named. Make them agree."
        )
    return settings


def _count_keypoint_values(path: Path, shape: object) -> int:
    if _is_null(shape):
        return 0
    if not (isinstance(shape, list) and len(shape) == 2):
        raise InputError(f"{path}: `kpt_shape` must be [keypoint count, values per keypoint], as in [17, 3].")
    return max(0, _parse_integer(path, "kpt_shape", shape[0]) * _parse_integer(path, "kpt_shape", shape[1]))


def _parse_label_mapping(path: Path, mapping: object) -> dict[int, int]:
    if _is_null(mapping):
        return {}
    if not isinstance(mapping, dict):
        raise InputError(f"{path}: `label_mapping` must map mask values to class ids, as in `7: 0`.")
    return {
        _parse_integer(path, "label_mapping", value): (
            IGNORE if _is_null(target) or target == "ignore_label" else _parse_integer(path, "label_mapping", target)
        )
        for value, target in mapping.items()
    }


def _resolve_source(directory: Path, base: object, entry: str) -> Path | None:
    """Resolve a path of the YAML file. Of another machine's path, the longest suffix under `directory` counts."""
    parts = (entry := entry.replace("\\", "/")).split("/")
    literal = [directory / base.replace("\\", "/") / entry] if isinstance(base, str) else []
    # Roboflow writes ../train/images for a directory beside the file.
    candidates = [*literal, directory / entry.removeprefix("../"), directory / entry]
    suffixes = (parts[start:] for start in range(1, len(parts)))
    candidates += [directory.joinpath(*suffix) for suffix in suffixes if has_same_split(parts, suffix)]
    existing = (path for path in candidates if is_dir(path) or (path.suffix.lower() == ".txt" and is_file(path)))
    return next((Path(os.path.abspath(path)) for path in existing), None)
