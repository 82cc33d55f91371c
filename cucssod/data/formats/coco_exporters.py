"""Corrections for the exporters whose COCO JSON departs from COCO's conventions.

Each updates the records' text too and is idempotent, so `split` writes files that any COCO reader reads correctly.
"""

import logging
from collections.abc import Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from urllib.parse import unquote

import msgspec

from cucssod.data.formats.builder import is_true
from cucssod.data.formats.coco_records import (
    NULL,
    AnnotationRecord,
    ImageRecord,
    decode_polygons,
    describe_keypoints,
)
from cucssod.data.images import ImageError, check_size, read_size
from cucssod.data.problems import Problem

log = logging.getLogger(__name__)


def fill_lvis_file_names(images: Sequence[ImageRecord]) -> None:
    """LVIS has no `file_name`. Its `coco_url` ends with the split directory and the file name."""
    for image in images:
        if not image.file_name and isinstance(image.coco_url, str) and image.coco_url:
            url_path = image.coco_url.partition("?")[0].split("://", 1)[-1]
            image.update_fields(file_name=unquote("/".join(url_path.split("/")[1:][-2:])) or url_path)


def warn_about_partial_labels(path: Path, images: Sequence[ImageRecord]) -> None:
    if any(image.not_exhaustive_category_ids is not None for image in images):
        log.warning(
            f"{path} has LVIS's `not_exhaustive_category_ids`, so an image has labels for only some classes. "
            "Unlabelled objects count as background, and `eval` gives COCO's AP, which is lower than LVIS's."
        )


def clear_cvat_crowd_flags(annotations: Sequence[AnnotationRecord]) -> None:
    """CVAT sets iscrowd=1 on every mask and ellipse, only because it stores them as run lengths."""
    for record in annotations:
        is_cvat_mask = record.iscrowd and record.is_from_cvat and record.has_run_lengths
        if is_cvat_mask and not is_true(getattr(record.attributes, "iscrowd", None)):
            record.update_fields(iscrowd=0)


def apply_cvat_attributes(annotations: Sequence[AnnotationRecord]) -> None:
    """CVAT writes a label's checkboxes, such as `iscrowd` and `ignore`, only under `attributes`."""
    for record in filter(attrgetter("attributes"), annotations):
        for name in ("iscrowd", "ignore"):
            if is_true(getattr(record.attributes, name, None)) and not getattr(record, name):
                record.update_fields(**{name: 1})


def select_label_studio_records(
    path: Path, images: Sequence[ImageRecord], annotations: Sequence[AnnotationRecord]
) -> tuple[list[ImageRecord], list[AnnotationRecord], list[Problem]]:
    """Drop the records of Label Studio's export that are not objects of an image's latest annotation.

    It lists an image once per annotation, the latest first, and joins all keypoints of an image into one record.
    """
    latest: dict[object, ImageRecord] = {}
    problems, superseded_ids = [], set()
    for image in images:
        if latest.setdefault(image.file_name or image.number, image) is not image:
            superseded_ids.add(image.id)
            message = f"{path}: image {image.id} repeats {image.file_name}. Only its first entry is used."
            problems.append(Problem("unused labels", str(path), image.id, message))
    objects = []
    for record in annotations:
        if record.keypoints != NULL and record.area is None:
            problems.append(describe_keypoints(path, record))
        elif record.image_id not in superseded_ids:
            objects.append(record)
    return list(latest.values()), objects, problems


def correct_label_studio_frames(
    images: Sequence[ImageRecord], annotations: Sequence[AnnotationRecord], paths: Mapping[str, str]
) -> None:
    """Move images with an EXIF rotation to the upright frame. `paths` maps each `file_name` to its file.

    The editor shows the upright image, but the export has the stored size. It scales the editor's percentages by the
    upright size for rectangles, and by the stored size for polygons.
    """
    aspect_ratios = {}
    for image in images:
        size = round(image.width or 0), round(image.height or 0)
        if _is_stored_size(paths[image.file_name or ""], size):
            aspect_ratios[str(image.id)] = size[1] / size[0]
            image.update_fields(width=size[1], height=size[0])
    for record in annotations:
        if (ratio := aspect_ratios.get(str(record.image_id))) and record.has_segmentation:
            _scale_polygons(record, ratio)


def _is_stored_size(path: str, size: tuple[int, int]) -> bool:
    """Return whether `size` is that of the stored pixels, and differs from the upright size."""
    try:
        if not path or read_size(path) == size:
            return False
        check_size(path, size)
    except ImageError:  # It is reported when the images are located.
        return False
    return True


def _scale_polygons(record: AnnotationRecord, ratio: float) -> None:
    """Multiply x by `ratio` and divide y by it, which preserves `area`."""

    def scale_values(values: Sequence[float | None]) -> list[float | None]:
        return [value and value * (ratio, 1 / ratio)[index % 2] for index, value in enumerate(values)]

    try:
        polygons = list(map(scale_values, decode_polygons(record)))
    except msgspec.DecodeError:  # The exporter writes only polygons, so another tool added this record.
        return
    segmentation = msgspec.Raw(msgspec.json.encode(polygons))
    record.update_fields(bbox=tuple(scale_values(record.bbox or ())), segmentation=segmentation)
