"""Reading COCO JSON: datasets and results lists."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import nan
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from cucssod.data.dataset import MAX_COORDINATE, Annotations, Category, Dataset, TaskName, has_model_scores
from cucssod.data.formats import coco_exporters
from cucssod.data.formats.coco_records import (
    AnnotationRecord,
    ImageRecord,
    build_outline,
    decode_annotations,
    decode_images,
    describe_annotation,
)
from cucssod.data.formats.coco_results import assign_image_ids, find_category_offset
from cucssod.data.locate import find_image_paths
from cucssod.data.names import normalize_class_name
from cucssod.data.problems import Problem, raise_or_warn
from cucssod.errors import InputError
from cucssod.files import LARGE_FILE_BYTES, check_version, read_text

FORMAT_VERSION = 1  # of the `cucssod` key in the splits and pseudo-labels that cucssod writes
STRING_OR_NON_FINITE = re.compile(r'"(?:[^"\\]++|\\.)*+"?|NaN|-?Infinity')
NON_FINITE_REPLACEMENTS = {"NaN": "null", "Infinity": '"Infinity"', "-Infinity": '"-Infinity"'}


class _Category(msgspec.Struct):
    id: int
    name: str | int


class _Metadata(msgspec.Struct):
    format: int
    image_folders: list[str] = []
    model: Any = None
    labeled_by_a_model: bool | None = None  # `split` records it, because a subset's scores may suggest otherwise.
    task: TaskName = "detection"  # the default for reading the file


class _Listing(msgspec.Struct):
    images: list[msgspec.Raw]
    categories: list[_Category] | None = None
    info: Any = None
    cucssod: _Metadata | None = None


class _File(_Listing):
    annotations: list[msgspec.Raw] | None = None


class ParsedCoco(NamedTuple):
    dataset: Dataset
    images: list[ImageRecord]  # one for each image of `dataset`
    annotations: list[AnnotationRecord]  # one for each box of `dataset`
    default_task: TaskName


def decode_json[T](path: Path, text: str, schema: type[T], format_name: str = "COCO's") -> T:
    if "NaN" in text or "Infinity" in text:  # Python's json module writes these tokens, which are not valid JSON.
        text = STRING_OR_NON_FINITE.sub(lambda match: NON_FINITE_REPLACEMENTS.get(match[0], match[0]), text)
    try:
        return msgspec.json.decode(text, type=schema, strict=False)
    except msgspec.ValidationError as error:
        hint = " A dataset is an object with `images`, `annotations` and `categories`." * (format_name == "COCO's")
        message = f"{path} is not in {format_name} form: {error}.{hint} Fix the file or export it again."
        raise InputError(message) from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply for a label file. Check that it is the right file.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        byte = re.search(r"byte (\d+)", str(error))
        content, offset = text.encode(errors="replace"), int(byte[1]) if byte else len(text)
        excerpt = content[max(0, offset - 20) : offset + 20].decode(errors="replace")
        location = f"on line {content.count(10, 0, offset) + 1} near {excerpt!r}"
        raise InputError(f"{path} is not valid JSON: {error}, {location}. Fix the file or export it again.") from None


def read_coco(
    path: Path, *, annotations: bool = True, image_directories: Sequence[Path] = (), task: TaskName | None = None
) -> Dataset:
    text = read_text(path, LARGE_FILE_BYTES)
    parsed = parse_coco(path, text, annotations=annotations, image_directories=image_directories)
    if annotations and (task or parsed.default_task) == "segmentation":
        return replace(parsed.dataset, outlines=list(map(build_outline, parsed.annotations)))
    return parsed.dataset


def read_predictions(path: Path, ground_truth: Dataset) -> Dataset | Annotations:
    """Return a pseudo-label file, or the boxes of a results list with `ground_truth`'s image and class indices."""
    text = read_text(path, LARGE_FILE_BYTES)
    if not re.match(r"\s*\[", text):
        dataset = parse_coco(path, text).dataset
        raise_or_warn(dataset.problems)
        return dataset
    records, problems = decode_annotations(path, decode_json(path, text, list[msgspec.Raw]))
    raise_or_warn(problems)
    if ground_truth.format != "coco" and not (
        ground_truth.format == "yolo" and all(record.file_name for record in records)
    ):
        raise InputError(
            f"{path} names images and classes by id, but {ground_truth.source} has no ids. Score against the COCO "
            "file that the ids are from; `cucssod split --percent 100` writes one."
        )
    offset = find_category_offset(path, records, ground_truth)
    if any(ground_truth.file_names) and any(record.file_name for record in records):
        assign_image_ids(path, records, ground_truth)
    labels = {category.id + offset: label for label, category in enumerate(ground_truth.classes)}
    boxes, _, problems = _build_boxes(path, records, ground_truth.image_ids, labels, str(ground_truth.source))
    raise_or_warn(problems)
    return boxes


def parse_coco(
    path: Path, text: str, *, annotations: bool = True, image_directories: Sequence[Path] = ()
) -> ParsedCoco:
    file = decode_json(path, text, _File if annotations else _Listing)
    if not (images := decode_images(path, file.images)):
        raise InputError(f"{path} lists no images. Give a COCO file whose `images` is not empty.")
    _check_unique(path, "image", [image.id for image in images])
    _check_unique(path, "category", [category.id for category in file.categories or []])
    directories = list_default_directories(path)
    if file.cucssod:
        check_version(path, file.cucssod.format, FORMAT_VERSION)
        directories = [path.resolve().parent / directory for directory in file.cucssod.image_folders] + directories
    records, problems = decode_annotations(path, getattr(file, "annotations", None) or [])

    coco_exporters.fill_lvis_file_names(images)
    coco_exporters.clear_cvat_crowd_flags(records)
    coco_exporters.apply_cvat_attributes(records)
    if records:
        coco_exporters.warn_about_partial_labels(path, images)
    if isinstance(file.info, dict) and file.info.get("contributor") == "Label Studio":
        images, records, skipped = coco_exporters.select_label_studio_records(path, images, records)
        problems += skipped
        paths = find_image_paths(path, [image.file_name or "" for image in images], directories, image_directories)
        coco_exporters.correct_label_studio_frames(images, records, paths)

    image_ids = [image.id for image in images]
    classes, labels = _build_classes(file.categories or [], records)
    boxes, records, invalid = _build_boxes(path, records, image_ids, labels, "this file")
    dataset = Dataset(
        path,
        classes,
        image_ids,
        [image.file_name or "" for image in images],
        np.array([(image.width or 0, image.height or 0) for image in images], np.int64),
        boxes,
        directories,
        pseudo_labeled=_is_pseudo_labeled(file.cucssod, boxes.score, records),
        problems=problems + invalid,
    )
    return ParsedCoco(dataset, images, records, file.cucssod.task if file.cucssod else "detection")


def list_default_directories(path: Path) -> list[Path]:
    """Return the usual image directories of a label file, its split's first: splits often reuse file names."""
    directory = path.absolute().parent
    split = re.sub(r"^(instances|image_info)_|\.\d+@.*$", "", path.stem)
    # COCO keeps annotations/ beside train2017/, and the published folds lie one level below that.
    dataset_roots = [parent.parent for parent in (directory, directory.parent) if parent.name.lower() == "annotations"]
    roots = [directory, *dataset_roots]
    split_directories = [root / child / split for root in roots for child in ("", "images")]
    return split_directories + [root / child for root in roots for child in ("", "images", "data")]


def _is_pseudo_labeled(metadata: _Metadata | None, scores: np.ndarray, records: Sequence[AnnotationRecord]) -> bool:
    """Return whether a model predicted all boxes. A box without a score shows that a person edited the file."""
    if metadata and metadata.labeled_by_a_model is not None:
        return metadata.labeled_by_a_model
    if metadata and metadata.model is not None:
        return bool(np.isfinite(scores).all())
    # CVAT gives a person's box the default of the `score` attribute.
    return has_model_scores(scores) and not any(record.is_from_cvat and record.score in (0, 1) for record in records)


def _build_classes(
    categories: Sequence[_Category], records: Sequence[AnnotationRecord]
) -> tuple[list[Category], dict[int, int]]:
    """Return the classes, and the class index of each category id. Categories with one name are one class."""
    names = {category.id: normalize_class_name(category.name) or str(category.id) for category in categories}
    used_ids = set(map(attrgetter("category_id"), records))
    ids: dict[str, int] = {}
    for category_id, name in names.items():
        if name not in ids or (category_id in used_ids and ids[name] not in used_ids):
            ids[name] = category_id
    indices = {name: index for index, name in enumerate(ids)}
    classes = [Category(category_id, name) for name, category_id in ids.items()]
    return classes, {category_id: indices[name] for category_id, name in names.items()}


def _build_boxes(
    path: Path, records: list[AnnotationRecord], image_ids: Sequence[int | str], labels: dict[int, int], id_source: str
) -> tuple[Annotations, list[AnnotationRecord], list[Problem]]:
    """Return the valid boxes, their records, and one problem for each other record."""
    problems, valid = [], np.ones(len(records), bool)

    def get_column(name: str, dtype: type) -> np.ndarray:
        return np.array(list(map(attrgetter(name), records)), dtype)

    def reject_rows(rows: np.ndarray, describe_cause: Callable[[AnnotationRecord], str]) -> None:
        for row in np.flatnonzero(rows & valid).tolist():
            valid[row] = False
            problems.append(describe_annotation(path, records[row], "invalid box", describe_cause(records[row])))

    def look_up_indices(name: str, table: dict[Any, int]) -> np.ndarray:
        keys = list(map(attrgetter(name), records))
        by_text = {str(key): index for key, index in table.items()}  # 7 and "7" are one id
        by_key = {key: by_text.get(str(key), -1) for key in set(keys)}
        indices = np.fromiter(map(by_key.__getitem__, keys), np.int64, len(keys))
        cause = f"which {id_source} does not list. Use the listed ids, or remove the box."
        reject_rows(indices < 0, lambda record: f"{name} {getattr(record, name)!r}, {cause}")
        return indices

    def describe_bbox(record: AnnotationRecord) -> str:
        return f"bbox {[nan if value is None else value for value in (record.bbox or ())[:8]]}. {expected}"

    bboxes = (record.bbox if record.bbox and len(record.bbox) == 4 else (nan,) * 4 for record in records)
    xywh = np.fromiter(bboxes, (np.float64, 4), len(records))
    expected = "Write it as four finite numbers [x, y, width, height] in pixels, or remove it."
    reject_rows(~(np.abs(xywh) < MAX_COORDINATE).all(axis=1), describe_bbox)
    reject_rows(xywh[:, 2:].min(axis=1) < 0, lambda record: f"a negative width or height in {describe_bbox(record)}")
    image = look_up_indices("image_id", {image_id: index for index, image_id in enumerate(image_ids)})
    label = look_up_indices("category_id", labels)
    xywh[~valid] = 0
    area = get_column("area", np.float64)
    ids = (record.id if type(record.id) is int and abs(record.id) < 2**63 else record.number for record in records)
    boxes = Annotations.from_columns(
        image,
        label,
        xywh,
        area=np.where(np.isfinite(area) & (area > 0), area, xywh[:, 2] * xywh[:, 3]),  # some tools write 0, or nothing
        crowd=get_column("iscrowd", bool),
        ignored=get_column("ignore", bool),
        visible=np.fromiter(map(_compute_visible_fraction, records), np.float32, len(records)),
        accepted=get_column("accepted", bool),
        score=get_column("score", np.float64),
        id=np.fromiter(ids, np.int64, len(records)),
    )
    if problems:
        return boxes[valid], [records[row] for row in np.flatnonzero(valid)], problems
    return boxes, records, problems


def _compute_visible_fraction(record: AnnotationRecord) -> float:
    """Read CityPersons' fields. A box without them is fully visible."""
    if record.vis_ratio is not None:
        return min(1, max(0, record.vis_ratio))
    visible, full = record.vis_bbox, record.bbox
    if not (visible and full and len(visible) == len(full) == 4 and (area := (full[2] or 0) * (full[3] or 0)) > 0):
        return 1
    return min(1, max(0, visible[2] * visible[3] / area))


def _check_unique(path: Path, kind: str, ids: Sequence[int | str]) -> None:
    for record_id, count in Counter(map(str, ids)).most_common(1):
        if count > 1:
            raise InputError(f"{path}: {kind} id {record_id} is used {count} times. Give each {kind} its own id.")
