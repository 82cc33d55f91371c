"""Ultralytics NDJSON: a dataset record, and then one record per image with its YOLO rows."""

import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Annotated

import msgspec

from cucssod.archives import is_file, list_files
from cucssod.data.dataset import Dataset, TaskName
from cucssod.data.formats.builder import DatasetBuilder
from cucssod.data.formats.layout import Layout, ReadOptions, group_by_split
from cucssod.data.formats.yolo import ImageRows, build_dataset
from cucssod.data.formats.yolo_settings import YoloSettings
from cucssod.data.names import is_image, parse_split_name
from cucssod.data.path_suffix_index import PathSuffixIndex
from cucssod.errors import InputError
from cucssod.files import LARGE_FILE_BYTES, read_head, read_text

NDJSON_SUFFIXES = (".ndjson", ".jsonl")
TASKS_WITHOUT_SHAPES = ("classify", "depth")


class _DatasetRecord(msgspec.Struct):
    task: str = "detect"
    class_names: dict[int, str | int] | list[str] | None = None
    path: str | None = None  # of the directory that contains images/SPLIT/, relative to the NDJSON file


class _ImageRecord(msgspec.Struct):
    file: Annotated[str, msgspec.Meta(min_length=1)]
    split: str | None = None
    annotations: dict[str, list[list[float] | int]] | None = None


def is_ultralytics_ndjson(path: Path) -> bool:
    first_line = read_head(path, 2**20).lstrip(b"\xef\xbb\xbf\xff\xfe \t\r\n").partition(b"\n")[0]
    return bool(re.match(rb'\{.*?"type"\s*:\s*"dataset"', first_line)) or (
        path.suffix.lower() in NDJSON_SUFFIXES and b'"class_names"' in first_line
    )


def build_ndjson_layout(path: Path, options: ReadOptions) -> Layout:
    text = read_text(path, LARGE_FILE_BYTES)
    lines = [(number, line) for number, line in enumerate(re.split(r"\r\n?|\n", text), 1) if line.strip()]
    header = _decode_record(path, *lines[0], _DatasetRecord)
    if options.needs_labels and header.task in TASKS_WITHOUT_SHAPES:
        raise InputError(f"{path} has task={header.task!r}, so it has no boxes. Export a detection dataset.")
    records = [(line_number, _decode_record(path, line_number, line, _ImageRecord)) for line_number, line in lines[1:]]
    root = Path(os.path.abspath(path)).parent
    image_root = Path(os.path.normpath(root / (header.path or "").replace("\\", "/")))
    rows_by_line = {
        number: _format_rows(record, header.task, options.task) if options.needs_labels else []
        for number, record in records
    }
    settings = YoloSettings(_get_classes(header, options, [row for rows in rows_by_line.values() for row in rows]))

    @cache
    def index_images() -> PathSuffixIndex:
        directories = {root, *(Path(os.path.abspath(directory)) for directory in options.image_directories)}
        return PathSuffixIndex(
            {
                (directory / name).as_posix()
                for directory in directories
                for name in filter(is_image, list_files(directory))
            }
        )

    def read_records(split_records: Sequence[tuple[int, _ImageRecord]]) -> Dataset:
        class_names = list(filter(None, settings.classes.values()))
        builder, images = DatasetBuilder(path, "yolo", [root], class_names, options.task), []
        for line_number, record in split_records:
            image_path = (image_root / "images" / (record.split or "") / record.file).as_posix()
            if not is_file(image_path):
                image_path = index_images().find_path(record.file, parse_split_name(record.split or ""))
            if image_path:
                rows = [(line_number, row) for row in rows_by_line[line_number]]
                images.append(ImageRows(image_path, str(path) if record.annotations else "", rows))
            else:
                cause = (
                    f"the image {record.file} was not found, and its `url` is not downloaded. Download the images, "
                    "and give their directory with --images."
                )
                builder.report_problem("missing image", str(path), cause, line_number, f"line {line_number}")
        return build_dataset(builder, root, images, settings)

    return Layout("yolo", group_by_split(records, _get_split, read_records))


def _get_split(entry: tuple[int, _ImageRecord]) -> str:
    name = entry[1].split or ""
    return parse_split_name(name) or name.lower()


def _decode_record[T](path: Path, line_number: int, line: str, record_type: type[T]) -> T:
    try:
        return msgspec.json.decode(line, type=record_type, strict=False)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise InputError(
            f"{path}, line {line_number} is not an Ultralytics NDJSON record: {error}. Correct the line or export "
            "the dataset again."
        ) from None


def _format_rows(record: _ImageRecord, task: str, requested_task: TaskName | None) -> list[str]:
    """Return the rows as a label file has them. Several keys describe the same objects, so only the first counts."""
    preferred_key = "segments" if requested_task == "segmentation" else None
    for key, annotations in sorted((record.annotations or {}).items(), key=lambda item: item[0] != preferred_key):
        if rows := [row for row in annotations if isinstance(row, list) and row]:
            is_pose = key == "pose" or task == "pose"
            return [" ".join(map(str, row[:5] if is_pose else row)) for row in rows]
    return []


def _get_classes(header: _DatasetRecord, options: ReadOptions, rows: Sequence[str]) -> dict[int, str]:
    if names := header.class_names:
        items = names.items() if isinstance(names, dict) else enumerate(names)
        return dict(sorted((class_id, str(name)) for class_id, name in items))
    class_ids = sorted({int(match[0]) for row in rows if (match := re.match(r"\d{1,9}(?=\.0 )", row))})
    default_names = {class_id: f"class_{class_id}" for class_id in class_ids}
    return (
        dict(enumerate(options.class_names))
        if set(options.class_names) - set(default_names.values())
        else default_names
    )
