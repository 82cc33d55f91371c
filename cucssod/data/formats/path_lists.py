"""Lists of image and mask paths, as in UniMatch's splits, and resolving paths from another machine."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from cucssod.archives import is_file
from cucssod.data.formats.pairs import LIST_COMMENT, Pair, read_path_list
from cucssod.data.names import IMAGE_SUFFIXES, has_same_split, is_image
from cucssod.errors import InputError
from cucssod.files import read_head

TABLE_SUFFIXES = (".csv", ".tsv")
LIST_SUFFIXES = (".txt", ".lst", ".list", *TABLE_SUFFIXES)
MAX_LINE_LENGTH, HEAD_BYTES, SAMPLE_SIZE = 2000, 8000, 16
_PATH = rf"\"?([^\"]+?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\"?"
ROW = re.compile(rf"{_PATH}(?:[\s,;|]+{_PATH})?[\s,;]*", re.IGNORECASE)  # an image, and optionally its mask
HEADER = re.compile(r"(?i)[^./\\]*(image|img|file|path|mask|label)[^./\\]*")
MASK_FIRST_HEADER = re.compile(r"(?i)\W*(mask|label|annotation|gt|target|seg).*\b(image|img)")


def count_list_columns(path: Path) -> int:
    """Return 1 for a list of images, 2 for a list of images and masks, and 0 for any other file."""
    head = read_head(path, HEAD_BYTES).decode(errors="replace")
    lines = (line.strip("\ufeff\ufffd \t") for line in head.splitlines())
    _, body = _split_header(path, [line for line in lines if not LIST_COMMENT.match(line)])
    return len(_parse_paths(path, body[0])) if body else 0


def _split_header(path: Path, lines: Sequence[str]) -> tuple[str, list[str]]:
    """Return the column header, or "", and the lines below it. Only a table may have titles above its header."""
    lines = [line for line in lines if line.strip(",;\t ")]
    if path.suffix.lower() in TABLE_SUFFIXES:
        start = next((index for index, line in enumerate(lines[:4]) if _parse_paths(path, line)), 0)
    else:
        start = int(bool(lines and HEADER.fullmatch(lines[0][:MAX_LINE_LENGTH])))
    return lines[start - 1] if start else "", lines[start:]


def _parse_paths(path: Path, line: str) -> list[str]:
    """Return the one or two paths of a line, or none if it is invalid. A table may have other columns too."""
    if len(line := line.replace("\\", "/")) >= MAX_LINE_LENGTH:
        return []
    if path.suffix.lower() in TABLE_SUFFIXES and re.search(r"[,;\t]", line):
        cells = (cell.strip('" ') for cell in re.findall(r' *"[^"]*"|[^,;\t]+', line))
        return paths if len(paths := list(filter(is_image, cells))) <= 2 else []
    return list(filter(None, match.groups())) if (match := ROW.fullmatch(line)) else []


def read_pair_list(path: Path, image_directories: Sequence[Path], *, needs_masks: bool) -> tuple[Path, list[Pair]]:
    """Return the dataset's root directory, and the absolute paths of each row."""
    rows = _parse_rows(path, needs_masks)
    # UniMatch keeps its lists in splits/NAME/SPLIT/, apart from the data.
    directory = Path(os.path.abspath(path)).parent
    roots = [directory, *(Path(os.path.abspath(other)) for other in image_directories), *list(directory.parents)[:3]]
    sample = [name for row in rows[:: len(rows) // SAMPLE_SIZE + 1] for name in row if name]
    root = max(roots, key=lambda root: sum(is_file(root / name) for name in sample))
    file_names = defaultdict(list)
    for name in (name for row in rows for name in row[: 1 + needs_masks] if name):
        file_names[name.rpartition("/")[0]].append(name.rpartition("/")[2])
    resolved = {listed: _resolve_directory(listed, names, root, roots) for listed, names in file_names.items()}

    def resolve_path(name: str) -> str:
        listed, _, file_name = name.rpartition("/")
        return name and Path(os.path.normpath(resolved.get(listed, root / listed) / file_name)).as_posix()

    pairs = list(dict.fromkeys(Pair(*map(resolve_path, row)) for row in rows))
    if needs_masks and pairs[0].labels:
        # An image is not its own mask, even where both directories resolve to the same one.
        if not any(is_file(pair.labels) and pair.labels != pair.image for pair in pairs):
            raise InputError(
                f"{path}: the mask {rows[0][1]} was not found. Give the dataset's directory with --images."
            )
        common_roots = (other for other in (root, *roots) if Path(pairs[0].labels).is_relative_to(other))
        root = next(common_roots, root)
    return root, pairs


def _parse_rows(path: Path, needs_masks: bool) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    header, lines = _split_header(path, read_path_list(path))
    is_mask_first = bool(MASK_FIRST_HEADER.match(header[:MAX_LINE_LENGTH]))
    for line in lines:
        paths = _parse_paths(path, line)[:: -1 if is_mask_first else 1]
        if not paths or (rows and needs_masks and (len(paths) == 2) != bool(rows[0][1])):
            expected = "an image path, a space and a mask path" if rows and rows[0][1] else "one image path"
            raise InputError(
                f"{path}: the line {line[:100]!r} does not match the first, which has {expected}. Correct it."
            )
        rows.append((*paths, "")[:2])
    if not rows:
        raise InputError(f"{path} lists no image. Write one path per line.")
    return rows


def _resolve_directory(listed: str, file_names: Sequence[str], root: Path, roots: Sequence[Path]) -> Path:
    """Return `root / listed`, or else the longest suffix of `listed` that contains the files under one of `roots`."""
    sample, parts = file_names[:: len(file_names) // SAMPLE_SIZE + 1], listed.split("/")
    suffixes = [parts[start:] for start in range(1, len(parts)) if has_same_split(parts, parts[start:])]
    candidates = [root / listed, *(other.joinpath(*suffix) for suffix in suffixes for other in roots)]
    # --images may name the directory itself, and a list may lie beside its files.
    if re.match(r"/|[a-zA-Z]:", listed) and has_same_split(parts, ["."]):
        candidates += roots[:-3] or roots[:1]
    matches = (directory for directory in candidates if any(is_file(directory / name) for name in sample))
    return next(matches, root / listed)
