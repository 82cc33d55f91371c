"""Parsing YOLO rows: a class id, then a box, a polygon or a pose, and optionally a confidence and a track id.

One row does not always determine its column layout, so all rows of a split decide it together.
"""

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cucssod.data.formats.builder import get_bounding_box, parse_number
from cucssod.data.problems import RecordError

# The corners of a rotated box may lie outside the image, but not this far. Beyond it the values are pixels.
MIN_COORDINATE, MAX_COORDINATE = -0.5, 1.5
MIN_POSE_VALUE_COUNT = 10  # fewer may be an oriented box, with or without a confidence
POSE_SAMPLE_SIZE = 200


class ColumnLayout(NamedTuple):
    keypoint_value_count: int = 0
    has_plain_boxes: bool = False
    has_plain_polygons: bool = False
    has_track_ids: bool = False  # some row ends with a confidence and an integer that cannot be a coordinate
    has_undeclared_keypoints: bool = False


class ParsedRow(NamedTuple):
    class_id: float
    xyxy: Sequence[float]  # as fractions of the image size
    confidence: float  # NaN if the row has none
    polygon: Sequence[float] = ()  # [x, y, x, y, ...] as fractions; empty for a box


def split_row(row: str) -> list[str]:
    # Commas separate values where a decimal point shows that they are not decimal commas.
    return [field.strip("\"'") for field in re.split(r"[\s,;]+" if "." in row else r"[\s;]+", row) if field]


def infer_column_layout(rows: Iterable[str], keypoint_value_count: int) -> ColumnLayout:
    """`keypoint_value_count` is that of `kpt_shape`, or 0."""
    if keypoint_value_count:
        return ColumnLayout(keypoint_value_count)
    has_plain_boxes = has_plain_polygons = has_track_ids = False
    has_visibility_flags, long_row_lengths, sample = True, set(), list[list[float]]()
    for row in rows:
        fields = split_row(row)[1:]
        has_plain_boxes |= len(fields) == 4
        if len(fields) < 6:
            continue
        long_row_lengths.add(len(fields))
        try:
            if len(fields) % 2 == 0:
                last_pair = [parse_number(field, "a value") for field in fields[-2:]]
                has_track_ids |= _has_track_id(last_pair)
                has_plain_polygons |= not (_has_track_id(last_pair) or last_pair[1].is_integer())
            has_visibility_flags = has_visibility_flags and {
                parse_number(flag, "a value") for flag in fields[6::3]
            } <= {
                0,
                1,
                2,
            }
            if len(sample) < POSE_SAMPLE_SIZE:
                sample.append([parse_number(field, "a value") for field in fields])
        except RecordError:  # parse_row reports it
            continue
    value_count = long_row_lengths.pop() if len(long_row_lengths) == 1 else 0
    if has_visibility_flags and value_count % 3 == 1:
        return ColumnLayout(value_count - 4)
    is_pose = value_count >= MIN_POSE_VALUE_COUNT and 2 * sum(map(_is_pose, sample)) > len(sample)
    return ColumnLayout(0, has_plain_boxes, has_plain_polygons, has_track_ids, is_pose)


def _has_track_id(last_pair: Sequence[float]) -> bool:
    """Return whether two values are a confidence and a track id, in either order, and cannot be a point."""
    confidence, track_id = sorted(last_pair)
    return 0 <= confidence <= 1 and track_id > MAX_COORDINATE and track_id.is_integer()


def _is_pose(values: Sequence[float]) -> bool:
    """Return whether `values` is a box around keypoints. As a polygon, it has the outlier vertex (width, height)."""
    center_x, center_y, width, height = values[:4]

    def is_inside(x: float, y: float) -> bool:
        return abs(x - center_x) <= 0.55 * width and abs(y - center_y) <= 0.55 * height

    point_lists = (zip(values[4:-2:stride], values[5:-2:stride], strict=False) for stride in (2, 3))
    return not is_inside(width, height) and any(
        all(is_inside(x, y) or x <= 0 >= y for x, y in points) for points in point_lists
    )


def parse_row(row: str, layout: ColumnLayout) -> ParsedRow:
    fields = split_row(row)
    if len(fields) < 5:
        raise RecordError(
            f"it has {len(fields)} values. Write a class id and then center x, center y, width and height, or the "
            "vertices of a polygon."
        )
    class_id, *values = (parse_number(field, "a value") for field in fields)
    if layout.keypoint_value_count:
        coordinates, trailing_values = values[:4], values[4 + layout.keypoint_value_count :]
    else:
        end = len(values) - _count_trailing_values(values, fields[-1], layout)
        coordinates, trailing_values = values[:end], values[end:]
    if min(coordinates) < MIN_COORDINATE or max(coordinates) > MAX_COORDINATE:
        raise RecordError(
            f"{max(coordinates, key=abs):g} is not a fraction of the image. Divide pixels by its width and height."
        )
    for value in trailing_values:
        if not (0 <= value <= 1 or value.is_integer()):
            raise RecordError(
                f"{value:g} follows the coordinates, but is neither a confidence from 0 to 1 nor a track id. "
                "Write a rotated box as its four corners."
            )
    confidence = next((value for value in trailing_values if 0 <= value <= 1), math.nan)
    if len(coordinates) > 4:
        return ParsedRow(class_id, get_bounding_box(coordinates[::2], coordinates[1::2]), confidence, coordinates)
    x, y, width, height = coordinates
    return ParsedRow(class_id, (x - width / 2, y - height / 2, x + width / 2, y + height / 2), confidence)


def _count_trailing_values(values: Sequence[float], last_field: str, layout: ColumnLayout) -> int:
    """Return how many of the last values are a confidence or a track id, and not coordinates."""
    if len(values) < 6:
        return len(values) - 4
    if layout.has_undeclared_keypoints:
        raise RecordError(
            "it looks like a box with keypoints, and not like a polygon. Declare the keypoints in a data.yaml, as in "
            "kpt_shape: [17, 3]."
        )
    if len(values) % 2:
        if layout.has_plain_polygons and not values[-1].is_integer():
            raise RecordError(
                f"it has an odd number of coordinates ({len(values)}), unlike the other polygons. Add the missing "
                "coordinate, or remove the confidence."
            )
        return 1
    if _has_track_id(values[-2:]):
        return 2
    has_plain_rows = layout.has_plain_boxes or layout.has_plain_polygons
    if layout.has_track_ids and not has_plain_rows:
        return 2
    # What remains in question is a last value of 0 or 1: a track id, or a vertex on the image border.
    if values[-1] not in (0, 1) or not 0 < values[-2] <= 1:
        return 0
    if not layout.has_track_ids:
        if has_plain_rows or not last_field.isdecimal() or values[-1] in values[1:-2:2]:
            return 0
        if len(values) == 6:
            return 2
        if values[-1] == 0:  # Ultralytics numbers its tracks from 1
            return 0
    raise RecordError(
        f"its last values, {values[-2]:g} and {last_field}, may be a polygon vertex or a confidence and a track id. "
        "Remove the track id column, or keep tracker output apart from other labels."
    )
