"""Mapping mask values to classes, from a class list or a label map file, or else from the values themselves."""

import re
from collections.abc import Sequence
from pathlib import Path

from cucssod.archives import list_files
from cucssod.data.formats.class_list import IGNORED_NAMES, read_class_list
from cucssod.data.masks import COLOR_OFFSET, IGNORE, MAX_UNNAMED, VOC_VOID, LabelMap, encode_color_key
from cucssod.data.names import normalize_class_name
from cucssod.errors import InputError

LABEL_MAP_FILE_NAMES = (
    "labelmap.txt", "label_map.txt", "label_colors.txt", "class_dict.csv", "_classes.csv", "classes.csv",
    "classes.txt", "class_names.txt", "label_names.txt",
)  # fmt: skip
UNNAMED = re.compile(r"background|class \d+")
MIN_INSTANCE_COUNTS = 4  # nested classes, such as an organ and its lesions, give fewer distinct counts
# The label ids of the 19 classes that the Cityscapes benchmark evaluates. It ignores the other ids, up to 33.
CITYSCAPES_LABEL_MAP: LabelMap = dict.fromkeys(range(34)) | {
    7: "road", 8: "sidewalk", 11: "building", 12: "wall", 13: "fence", 17: "pole", 19: "traffic light",
    20: "traffic sign", 21: "vegetation", 22: "terrain", 23: "sky", 24: "person", 25: "rider", 26: "car", 27: "truck",
    28: "bus", 31: "train", 32: "motorcycle", 33: "bicycle",
}  # fmt: skip


def find_label_map_file(directory: Path) -> Path | None:
    file_names = {name.lower(): name for name in list_files(directory, deep=False)}
    return next((directory / file_names[name] for name in LABEL_MAP_FILE_NAMES if name in file_names), None)


def read_label_map_file(path: Path) -> LabelMap:
    entries, alternative, ambiguity = read_class_list(path)
    # If the first line is a header, no mask value reveals it: every value still has a class.
    if 0 < len(alternative) < len(entries):
        raise InputError(f"{path}: {ambiguity}")
    if not 0 < len(entries) <= IGNORE + 1:
        raise InputError(f"{path} lists {len(entries)} classes. List from 1 to {IGNORE}, one per line.")
    label_map: dict[int, str | None] = {}
    for entry in entries:
        name = normalize_class_name(entry.name)
        keys = [entry.id, *([encode_color_key(*(min(255, channel) for channel in entry.color))] if entry.color else [])]
        if not name or any(key in label_map for key in keys):
            raise InputError(
                f"{path}: the class {name!r} with value {entry.id} has no name, or repeats the value or color of an "
                "earlier class. Give each class a name and its own value and color."
            )
        label_map |= dict.fromkeys(keys, None if name.lower() in IGNORED_NAMES else name)
    return label_map


def has_instance_ids(values_per_mask: Sequence[set[int]]) -> bool:
    """Return whether every mask has the values from 1 to a count that varies, as numbered objects do."""
    object_values = [values - {0, IGNORE} for values in values_per_mask]
    are_consecutive = all(len(values) == max(values, default=0) for values in object_values)
    return are_consecutive and len({len(values) for values in object_values if values}) >= MIN_INSTANCE_COUNTS


def _is_likely_binary(label_map: LabelMap, keys_per_mask: Sequence[set[int]]) -> bool:
    """Return whether 255 is probably the object. As an ignore value, it usually occurs with other nonzero values."""
    is_binary = [keys <= {0, IGNORE} for keys in keys_per_mask if IGNORE in keys]
    values = {key for key in label_map if key < COLOR_OFFSET}
    return values in (set(), {0}, {0, 1}) and 2 * sum(is_binary) > len(is_binary)


def find_non_binary_mask(label_map: LabelMap, keys_per_mask: Sequence[set[int]]) -> int | None:
    """Return the index of a mask that is not binary although most masks are, which makes 255 ambiguous."""
    if not _is_likely_binary(label_map, keys_per_mask):
        return None
    # Tools write the object as 1 or as 255, but none as both.
    return next(
        (index for index, keys in enumerate(keys_per_mask) if not (keys <= {0, 1} or keys <= {0, IGNORE})), None
    )


def complete_label_map(label_map: LabelMap, keys_per_mask: Sequence[set[int]], ignore_value: int | None) -> LabelMap:
    """Return `label_map` with the conventional entries added. `keys_per_mask` excludes `ignore_value`."""
    values = {key for keys in keys_per_mask for key in keys}
    result = dict(label_map)
    if not label_map:
        max_value = max((value for value in values if value <= MAX_UNNAMED), default=0)
        result = {value: f"class {value}" if value else "background" for value in range(max(1, max_value) + 1)}
    elif list(label_map) == [0]:
        result = {0: "background", 1: label_map[0]}
    is_binary = _is_likely_binary(label_map, keys_per_mask) and values <= {0, 1, IGNORE}
    result.setdefault(IGNORE, result[1] if is_binary else None)
    result.setdefault(VOC_VOID, None)
    if ignore_value is None:
        return result
    ignored_name = None if ignore_value == IGNORE else result.get(ignore_value)
    return {key: None if name == ignored_name else name for key, name in result.items()} | {ignore_value: None}
