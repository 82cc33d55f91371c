"""The image and annotation records of COCO JSON. Each keeps its JSON text, so `split` can copy unknown fields."""

from array import array
from collections.abc import Sequence
from functools import partial
from math import nan
from pathlib import Path
from typing import Annotated, Any

import msgspec

from cucssod.data.dataset import MAX_COORDINATE
from cucssod.data.formats.builder import get_bounding_box, get_rotated_box_bounds
from cucssod.data.formats.run_lengths import compute_coco_mask_box
from cucssod.data.outlines import Outline, Rasterizer, Region, Size, rasterize_coco_counts, rasterize_polygon
from cucssod.data.problems import Kind, Problem, RecordError
from cucssod.errors import InputError

Side = Annotated[float, msgspec.Meta(ge=0, le=MAX_COORDINATE)]
Count = Annotated[int, msgspec.Meta(ge=0, le=2**32 - 1)]
MaskSide = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
NULL = msgspec.Raw(b"null")


class Record(msgspec.Struct, gc=False, kw_only=True):
    # The decoder does not fill these two: no COCO file has their keys.
    text: msgspec.Raw = msgspec.field(default=NULL, name="cucssod.text")
    number: int = msgspec.field(default=0, name="cucssod.number")  # 1-based index in the record's list

    def update_fields(self, **values: Any) -> None:
        """Set `values` in both the attributes and `text`."""
        for name, value in values.items():
            setattr(self, name, value)
        fields = msgspec.json.decode(self.text, type=dict[str, msgspec.Raw])
        self.text = msgspec.Raw(msgspec.json.encode(fields | values))


class ImageRecord(Record):
    id: int | str
    file_name: str | None = None
    width: Side | None = None
    height: Side | None = None
    coco_url: Any = None
    not_exhaustive_category_ids: Any = None


class CvatAttributes(msgspec.Struct, gc=False):
    """Users define attributes too, so a value may have any type."""

    occluded: Any = None  # CVAT writes it for every shape.
    rotation: Any = 0  # degrees
    iscrowd: Any = None
    ignore: Any = None


class AnnotationRecord(Record):
    category_id: int
    image_id: int | str | None = None
    file_name: str | None = None  # Ultralytics writes it in results lists.
    bbox: tuple[float | None, ...] | None = None
    segmentation: msgspec.Raw = NULL  # Most of a file, so it is decoded only on demand.
    keypoints: msgspec.Raw = NULL
    id: int | str | None = None
    area: float | None = None
    iscrowd: bool | float | None = False
    ignore: bool | float | None = False
    vis_ratio: float | None = None
    vis_bbox: tuple[float, ...] | None = None
    accepted: bool = True
    score: float | None = nan
    attributes: CvatAttributes | list[Any] | str | None = None

    @property
    def is_from_cvat(self) -> bool:
        return isinstance(self.attributes, CvatAttributes) and self.attributes.occluded is not None

    @property
    def has_run_lengths(self) -> bool:
        return memoryview(self.segmentation)[:1] == b"{"

    @property
    def has_segmentation(self) -> bool:
        return bool(bytes(self.segmentation).removeprefix(b"null").strip(b'[]{}" \t\r\n'))


class _RunLengths(msgspec.Struct):
    size: tuple[MaskSide, MaskSide]  # height, width
    counts: list[Count] | str


class _Identity(msgspec.Struct):
    id: int | str | None = None
    image_id: int | str | None = None


def decode_images(path: Path, texts: Sequence[msgspec.Raw]) -> list[ImageRecord]:
    decoder, records = msgspec.json.Decoder(ImageRecord, strict=False), []
    for number, text in enumerate(texts, 1):
        try:
            record = decoder.decode(text)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"{path}: entry {number} of `images` is invalid: {error}. Fix or remove it.") from None
        record.text, record.number = text, number
        records.append(record)
    return records


def decode_annotations(path: Path, texts: Sequence[msgspec.Raw]) -> tuple[list[AnnotationRecord], list[Problem]]:
    """Return the records that have valid types and a shape with a box, and one problem for each other record."""
    decoder, records, problems = msgspec.json.Decoder(AnnotationRecord, strict=False), [], []
    for number, text in enumerate(texts, 1):
        try:
            record = decoder.decode(text)
            record.text, record.number = text, number
            if record.attributes or not (record.bbox and any(record.bbox)):
                _resolve_bbox(record)
        except (msgspec.DecodeError, RecursionError, RecordError) as error:
            cause = f"an invalid field: {error}. Fix or remove the annotation."
            problems.append(describe_annotation(path, _decode_identity(text, number), "invalid box", cause))
            continue
        if not record.bbox and record.keypoints != NULL:
            problems.append(describe_keypoints(path, record))
        else:
            records.append(record)
    return records, problems


def describe_annotation(path: Path, record: AnnotationRecord, kind: Kind, cause: str) -> Problem:
    name = f"box number {record.number}" if record.id is None else f"annotation {record.id}"
    message = f"{path}: {name} (image {record.file_name or record.image_id}) has {cause}"
    return Problem(kind, str(path), record.number if record.id is None else record.id, message)


def describe_keypoints(path: Path, record: AnnotationRecord) -> Problem:
    cause = "only keypoints, so it is skipped. Draw a box if they mark an object."
    return describe_annotation(path, record, "unused labels", cause)


def decode_polygons(record: AnnotationRecord) -> list[list[float]]:
    """Return the polygons as [x, y, x, y, ...] lists. Some tools write a single polygon without the outer list."""
    values = msgspec.json.decode(record.segmentation, type=list[list[float] | float], strict=False)
    polygons = [value for value in values if isinstance(value, list)]
    return polygons or [[value for value in values if not isinstance(value, list)]]


def build_outline(record: AnnotationRecord) -> Outline:
    """Return the shapes in `segmentation`. If it is invalid, rasterizing them raises RecordError."""
    parts: list[Rasterizer] = []
    try:
        if record.has_run_lengths and record.has_segmentation:
            mask = msgspec.json.decode(record.segmentation, type=_RunLengths, strict=False)
            parts = [partial(rasterize_coco_counts, mask.counts, mask.size[::-1])]
        elif record.has_segmentation:
            polygons = (array("d", polygon) for polygon in decode_polygons(record) if len(polygon) > 4)
            parts = [partial(rasterize_polygon, polygon) for polygon in polygons]
    except msgspec.DecodeError as error:
        parts = [partial(_reject_segmentation, str(error))]
    return Outline(parts)


def _reject_segmentation(cause: str, size: Size) -> Region:
    raise RecordError(f"its `segmentation` is invalid ({cause}). Fix or remove the annotation.")


def _decode_identity(text: msgspec.Raw, number: int) -> AnnotationRecord:
    """Return a record with only the ids of an invalid annotation, if those are valid."""
    try:
        identity = msgspec.json.decode(text, type=_Identity, strict=False)
    except msgspec.DecodeError, RecursionError:
        identity = _Identity()
    return AnnotationRecord(category_id=0, id=identity.id, image_id=identity.image_id, number=number)


def _resolve_bbox(record: AnnotationRecord) -> None:
    """Derive a missing `bbox` from `segmentation`, or apply CVAT's `rotation`. `text` keeps the original fields."""
    values = [value for value in record.bbox or () if value is not None]
    if not any(values) and record.has_segmentation:
        x0, y0, x1, y1 = _compute_segmentation_box(record)
    # The bbox of a polygon or mask, such as that of a rotated ellipse, already includes the rotation.
    elif (degrees := _get_rotation(record)) and not record.has_segmentation:
        if len(values) != 4 or min(values[2:]) < 0:
            return
        x, y, width, height = values
        x0, y0, x1, y1 = get_rotated_box_bounds([x, y, x + width, y + height], degrees)
    else:
        return
    record.bbox = (x0, y0, x1 - x0, y1 - y0)


def _get_rotation(record: AnnotationRecord) -> float:
    """Return CVAT's rotation in degrees, or 0 for a user's attribute of that name that is not an angle."""
    try:
        degrees = msgspec.convert(getattr(record.attributes, "rotation", 0), float, strict=False)
    except msgspec.ValidationError:
        return 0
    return degrees if abs(degrees) <= 360 else 0


def _compute_segmentation_box(record: AnnotationRecord) -> Sequence[float]:
    if record.has_run_lengths:
        mask = msgspec.json.decode(record.segmentation, type=_RunLengths, strict=False)
        return compute_coco_mask_box(mask.counts, *mask.size)
    polygons = decode_polygons(record)
    if not any(polygons) or any(len(polygon) % 2 for polygon in polygons):
        raise RecordError("there is no `bbox`, and `segmentation` is not a list of x, y pairs")
    values = [value for polygon in polygons for value in polygon]
    return get_bounding_box(values[0::2], values[1::2])
