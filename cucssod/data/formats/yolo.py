"""YOLO: a text file for each image, with a row of fractions for each object."""

import os
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cucssod.archives import is_dir, is_file, list_files
from cucssod.data.dataset import Dataset, TaskName
from cucssod.data.formats.builder import DatasetBuilder
from cucssod.data.formats.layout import Layout, group_by_split
from cucssod.data.formats.pairs import (
    Pair,
    find_pair_split,
    get_relative_name,
    list_files_with_siblings,
    pair_files,
    read_path_list,
    select_labeled_directories,
)
from cucssod.data.formats.yolo_rows import ColumnLayout, infer_column_layout, parse_row
from cucssod.data.formats.yolo_settings import YoloSettings
from cucssod.data.images import ImageError, read_size
from cucssod.data.names import get_pairing_key, parse_split_name
from cucssod.data.outlines import Outline, rasterize_polygon
from cucssod.data.path_suffix_index import PathSuffixIndex
from cucssod.data.problems import RecordError
from cucssod.errors import InputError
from cucssod.files import read_head, read_text

ROW = re.compile(rb"(?m)^\W*\d+(\.0*)?([ \t,;]+[-\d.,e]+){4}")


class ImageRows(NamedTuple):
    image_path: str
    label_path: str  # "" if the image has no label file
    rows: Sequence[tuple[int, str]]  # each with its line number


def has_rows(path: str) -> bool:
    """Whether a text file begins like labels, and not like a README or a list."""
    return bool(ROW.search(read_head(path, 1000)))


def build_yolo_layout(
    source: Path, root: Path, settings: YoloSettings, images: Sequence[Path], task: TaskName | None = None
) -> Layout:
    reader = YoloReader(source, root, settings, images, task)

    def build_layout(sources: Mapping[str, Sequence[Path]]) -> Layout:
        return Layout("yolo", {split: partial(reader.read_sources, paths) for split, paths in sources.items()})

    if reader.has_sources():
        return build_layout(settings.sources)
    by_directory = group_by_split(
        select_labeled_directories(reader.scan_directory(root)), partial(find_pair_split, root=root), reader.read_pairs
    )
    # Darknet's lists may divide one directory.
    label_paths = {Path(pair.labels) for pair in reader.scan_directory(root) if pair.image}
    lists = {
        parse_split_name(name[:-4]): [root / name] for name in list_files(root, deep=False) if name.endswith(".txt")
    }
    lists = {split: paths for split, paths in lists.items() if split and paths[0] not in label_paths}
    return build_layout(lists) if set(lists) - set(by_directory) else Layout("yolo", by_directory)


@dataclass
class YoloReader:
    source: Path
    root: Path
    settings: YoloSettings
    images: Sequence[Path]
    task: TaskName | None = None

    def __post_init__(self) -> None:
        self._pairs_by_directory: dict[Path, list[Pair]] = {}

    def has_sources(self) -> bool:
        """Return whether any path in the YAML file leads to images or labels."""
        return any(is_file(path) or (is_dir(path) and self.scan_directory(path)) for path in self.settings.source_paths)

    def list_all_pairs(self) -> list[Pair]:
        """Return the pairs of all splits that exist."""
        paths = [path for path in self.settings.source_paths if is_file(path) or is_dir(path)]
        return self.resolve_sources(paths if self.has_sources() else [self.root])

    def scan_directory(self, directory: Path) -> list[Pair]:
        if directory not in self._pairs_by_directory:
            pairs = pair_files(list_files_with_siblings(directory), ".txt", self.images)
            self._pairs_by_directory[directory] = [pair for pair in pairs if pair.image or has_rows(pair.labels)]
        return self._pairs_by_directory[directory]

    def _resolve_list(self, path: Path) -> list[Pair]:
        """Return the pairs of a list of images, whose paths may be relative to any directory."""
        lines = [line.replace("\\", "/").strip('"') for line in read_path_list(path)]
        parents = {Path(os.path.abspath(path.parent / line)).parent for line in lines if is_file(path.parent / line)}
        outside = sorted(directory for directory in parents if not directory.is_relative_to(self.root))
        pairs = {pair.path: pair for directory in (self.root, *outside) for pair in self.scan_directory(directory)}
        by_name, by_stem = PathSuffixIndex(pairs), PathSuffixIndex(pairs, get_pairing_key)
        return [pairs.get(by_name.find_path(line) or by_stem.find_path(line)) or Pair("", "", line) for line in lines]

    def resolve_sources(self, paths: Sequence[Path]) -> list[Pair]:
        for path in paths:
            if not (is_dir(path) or is_file(path)):
                raise InputError(f"{self.source} names {path}, which does not exist. Correct that path.")
        pair_lists = (self.scan_directory(path) if is_dir(path) else self._resolve_list(path) for path in paths)
        return list(dict.fromkeys(pair for pairs in pair_lists for pair in pairs))

    def read_sources(self, paths: Sequence[Path]) -> Dataset:
        return self.read_pairs(self.resolve_sources(paths))

    def read_pairs(self, pairs: Sequence[Pair]) -> Dataset:
        settings = replace(self.settings, classes=self._classes)
        builder = DatasetBuilder(
            self.source, "yolo", [self.root], list(filter(None, settings.classes.values())), self.task
        )
        has_images, records = any(pair.image for pair in pairs), []
        for pair in pairs:
            if pair.image:
                try:
                    records.append(ImageRows(pair.image, pair.labels, list(read_rows(pair.labels))))
                except InputError as error:
                    builder.report_error("unreadable labels", pair.labels, error)
            elif pair.labels and has_images:
                builder.report_problem("unused labels", pair.labels, "it belongs to no image, so it is left out.")
            else:
                cause = f"{self.source} has this image, but its file was not found. Give its directory with --images."
                builder.report_problem("missing image", pair.labels or pair.listed_as, cause)
        return build_dataset(builder, self.root, records, settings)

    @cached_property
    def _classes(self) -> dict[int, str]:
        """The interpretation of the class list that has every class id of the labels, in all splits."""
        if not self.settings.alternative_classes:
            return self.settings.classes
        rows = (row for pair in self.list_all_pairs() if pair.image for _, row in read_rows(pair.labels))
        class_ids = {int(match[1]) for row in rows if (match := re.match(r"\W*([0-9]{1,9})\b", row))}
        interpretations = (self.settings.classes, self.settings.alternative_classes)
        consistent = [classes for classes in interpretations if class_ids <= classes.keys()]
        if len(consistent) > 1:
            raise InputError(self.settings.ambiguity_message)
        return (
            consistent[0] if consistent else max(interpretations, key=lambda classes: len(class_ids & classes.keys()))
        )


def read_rows(label_path: str) -> Iterator[tuple[int, str]]:
    for line_number, line in enumerate(read_text(Path(label_path)).splitlines() if label_path else [], 1):
        if row := line.partition("#")[0].strip():
            yield line_number, row


def build_dataset(builder: DatasetBuilder, root: Path, records: Sequence[ImageRows], settings: YoloSettings) -> Dataset:
    """Add `records` to `builder`. The result is pseudo-labeled if every row has a confidence."""
    rows: Iterable[str] = (row for record in records for _, row in record.rows)
    layout, confidences = infer_column_layout(rows, settings.keypoint_value_count), []
    for record in records:
        try:
            width, height = read_size(record.image_path)
        except ImageError as error:
            builder.report_error("unreadable image", record.image_path, error)
            continue
        builder.add_image(get_relative_name(record.image_path, root), (width, height), record.label_path)
        confidences += add_rows(builder, record, layout, settings.classes)
    dataset, scores = builder.build_dataset(first_class_id=0), np.array(confidences)
    # A column of only 0 and 1 holds track ids, or the constant confidence of manual labels.
    if np.isfinite(scores).all() and (scores % 1).any():
        return replace(dataset, boxes=replace(dataset.boxes, score=scores), pseudo_labeled=True)
    return replace(dataset, pseudo_labeled=settings.pseudo_labeled)


def add_rows(builder: DatasetBuilder, record: ImageRows, layout: ColumnLayout, classes: dict[int, str]) -> list[float]:
    """Add the rows of `record` to the builder's last image, and return the confidence of each valid row."""
    size, confidences = builder.sizes[-1], []
    for line_number, row in record.rows:
        try:
            class_id, xyxy, confidence, polygon = parse_row(row, layout)
            if class_id not in classes:
                raise RecordError(
                    f"class {class_id:g} is not among the {len(classes)} class names, whose ids start "
                    f"at {min(classes, default=0)}. Add its name or correct the row."
                )
            has_outline = polygon and builder.keeps_outlines
            parts = [partial(rasterize_polygon, _scale_coordinates(polygon, size))] if has_outline else []
            builder.add_box(classes[int(class_id)], _scale_coordinates(xyxy, size), line_number, outline=Outline(parts))
            confidences.append(confidence)
        except RecordError as cause:
            builder.report_problem("invalid box", record.label_path, cause, line_number, f"line {line_number}")
    return confidences


def _scale_coordinates(fractions: Sequence[float], size: Sequence[float]) -> Sequence[float]:
    return array("d", [value * size[index % 2] for index, value in enumerate(fractions)])
