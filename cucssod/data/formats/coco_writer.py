"""Writing COCO JSON. File names are unchanged; the `cucssod` key records their base directories."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from pathlib import Path
from typing import IO, Any

import msgspec
import numpy as np

from cucssod.data.dataset import Dataset
from cucssod.data.formats.coco import FORMAT_VERSION, decode_json, parse_coco
from cucssod.data.frame_names import describe_frame
from cucssod.files import LARGE_FILE_BYTES, open_atomic, read_text


def encode_coco(dataset: Dataset, path: Path, **provenance: Any) -> bytes:
    """Return the content of a COCO file at `path`. Scored boxes also get their uncertainties and `accepted`."""
    records = {"images": build_image_records(dataset), "annotations": build_box_records(dataset)}
    return msgspec.json.encode(build_header(dataset, path, provenance) | records)


def build_header(dataset: Dataset, path: Path, provenance: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of a COCO file at `path`, without `images` and `annotations`."""
    return {
        "info": {},
        "licenses": [],
        "cucssod": _build_metadata(dataset.image_directories, path, provenance),
        "categories": [category._asdict() for category in dataset.classes],
    }


def build_image_records(dataset: Dataset) -> list[dict[str, Any]]:
    images = zip(dataset.image_ids, dataset.file_names, dataset.sizes.tolist(), strict=True)
    return [
        {"id": image_id, "file_name": name, "width": width, "height": height} | describe_frame(name)
        for image_id, name, (width, height) in images
    ]


def build_box_records(dataset: Dataset, first_id: int = 1) -> list[dict[str, Any]]:
    boxes = dataset.boxes
    columns: dict[str, list[Any]] = {
        "id": list(range(first_id, first_id + len(boxes))),
        "image_id": [dataset.image_ids[image] for image in boxes.image.tolist()],
        "category_id": [dataset.classes[label].id for label in boxes.label.tolist()],
        "bbox": boxes.xywh.round(2).tolist(),
        "area": boxes.area.round(2).tolist(),
        "iscrowd": boxes.crowd.astype(int).tolist(),
    }
    if not np.isnan(boxes.score).all():
        score_columns = ("score", "uncertainty", "box_uncertainty")
        columns |= {name: getattr(boxes, name).round(8).tolist() for name in score_columns}
        columns["accepted"] = boxes.accepted.tolist()
    if not np.isnan(boxes.refined_score).all():
        columns["prc_score"] = boxes.refined_score.round(8).tolist()
    if boxes.ignored.any() or (boxes.visible < 1).any():
        columns |= {"ignore": boxes.ignored.astype(int).tolist(), "vis_ratio": boxes.visible.tolist()}
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


class CocoAppender:
    """Appends images with their boxes to a COCO file, so that memory does not depend on the file's length."""

    def __init__(self, file: IO[bytes], annotation_file: IO[bytes]) -> None:
        self.file, self.annotation_file = file, annotation_file
        self.image_count = self.box_count = 0

    def append_dataset(self, dataset: Dataset) -> None:
        """Append `dataset`, which has the file's classes. Its image ids must not be in the file yet."""
        for file, count, records in (
            (self.file, self.image_count, build_image_records(dataset)),
            (self.annotation_file, self.box_count, build_box_records(dataset, self.box_count + 1)),
        ):
            file.write(b"," * bool(count and records) + msgspec.json.encode(records)[1:-1])
        self.image_count += len(dataset)
        self.box_count += len(dataset.boxes)


@contextmanager
def open_coco_appender(dataset: Dataset, path: Path, **provenance: Any) -> Iterator[CocoAppender]:
    """Yield an appender whose file begins with `dataset`, and replaces `path` when the block completes."""
    with open_atomic(path) as file, tempfile.TemporaryFile(dir=path.parent) as annotation_file:
        file.write(msgspec.json.encode(build_header(dataset, path, provenance))[:-1] + b',"images":[')
        appender = CocoAppender(file, annotation_file)
        appender.append_dataset(dataset)
        yield appender
        file.write(b'],"annotations":[')
        annotation_file.seek(0)
        shutil.copyfileobj(annotation_file, file)
        file.write(b"]}")


class CocoSubsets:
    """Subsets of a COCO file. Records are copied unparsed, which preserves masks and custom fields."""

    def __init__(self, dataset: Dataset) -> None:
        """Load the records of `dataset`, which must be the unmodified result of `read_coco`."""
        text = read_text(dataset.source, LARGE_FILE_BYTES)
        self.dataset = dataset
        self.keys: dict[str, Any] = decode_json(dataset.source, text, dict[str, msgspec.Raw])
        del self.keys["images"]
        self.keys.pop("annotations", None)
        parsed = parse_coco(dataset.source, text, image_directories=dataset.image_directories)
        self.images = [record.text for record in parsed.images]
        self.annotations = [record.text for record in parsed.annotations]

    def encode_subset(self, is_selected: np.ndarray, path: Path, *, annotated: bool, **provenance: Any) -> bytes:
        """Return the content of a COCO file at `path` with the images for which `is_selected` [N] is true."""
        is_box_selected = is_selected[self.dataset.boxes.image].tolist() if annotated else []
        provenance |= _describe_label_source(self.dataset) if annotated else {}
        return msgspec.json.encode(
            {"info": {}, "licenses": []}
            | self.keys
            | {
                "cucssod": _build_metadata(self.dataset.image_directories, path, provenance),
                "images": list(compress(self.images, is_selected.tolist())),
                "annotations": list(compress(self.annotations, is_box_selected)),
            }
        )


class ConvertedSubsets:
    """Subsets of a dataset in another format, converted to COCO files."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset

    def encode_subset(self, is_selected: np.ndarray, path: Path, *, annotated: bool, **provenance: Any) -> bytes:
        subset = self.dataset.select_subset(is_selected)
        provenance |= _describe_label_source(self.dataset) if annotated else {}
        return encode_coco(subset if annotated else subset.drop_labels(), path, **provenance)


def _describe_label_source(dataset: Dataset) -> dict[str, bool]:
    """Return the metadata that preserves `pseudo_labeled` in a subset, whatever scores the subset has."""
    has_scores = np.isfinite(dataset.boxes.score).any()
    return {"labeled_by_a_model": dataset.pseudo_labeled} if dataset.pseudo_labeled or has_scores else {}


def _build_metadata(image_directories: Sequence[Path], path: Path, provenance: dict[str, Any]) -> dict[str, Any]:
    """Return the value of the `cucssod` key. Directories are relative, so images and labels can move together."""
    base_directory = path.parent.resolve()
    return {
        "format": FORMAT_VERSION,
        "image_folders": [get_relative_path(directory, base_directory) for directory in image_directories],
        **provenance,
    }


def get_relative_path(path: Path, start: Path) -> str:
    """Return `path` relative to `start`, or absolute if it is on another Windows drive."""
    path = path.resolve()
    return (Path(os.path.relpath(path, start)) if path.drive == start.drive else path).as_posix()
