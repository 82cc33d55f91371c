"""CVAT for images 1.1: one XML file."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from cucssod.data.dataset import Dataset, TaskName
from cucssod.data.formats.builder import (
    DatasetBuilder,
    compute_ellipse_box,
    find_region_flags,
    get_bounding_box,
    get_rotated_box_bounds,
    is_true,
    parse_number,
)
from cucssod.data.formats.layout import Layout, group_by_split
from cucssod.data.formats.run_lengths import compute_counts_box
from cucssod.data.formats.xml import read_xml
from cucssod.data.names import parse_split_name
from cucssod.data.outlines import Outline, Rasterizer, rasterize_ellipse, rasterize_polygon, rasterize_row_counts
from cucssod.data.problems import Kind, RecordError
from cucssod.errors import InputError

LABEL_TYPES_WITHOUT_BOX = ("tag", "points", "polyline", "skeleton", "cuboid")


class _Shape(NamedTuple):
    number: int  # 1-based index in its <image>
    element: Element
    xyxy: Sequence[float]
    parts: Sequence[Rasterizer]  # empty for a box


Geometry = tuple[Sequence[float], Sequence[Rasterizer]]  # the last two fields of a shape


def build_cvat_layout(path: Path, task: TaskName | None = None) -> Layout:
    root = read_xml(path)
    if root.find("track") is not None:
        raise InputError(f'{path} holds video tracks. Export it again as "CVAT for images", which has their boxes.')
    if not (images := root.findall("image")):
        raise InputError(f'{path} lists no images. Export the task again as "CVAT for images".')
    classes = [
        name
        for label in root.iterfind("meta/*/labels/label")
        if (name := label.findtext("name", "").strip())
        and label.findtext("type", "").strip() not in LABEL_TYPES_WITHOUT_BOX
    ]

    def get_split(image: Element) -> str:
        return parse_split_name(subset := image.get("subset", "")) or subset.lower()

    return Layout("cvat", group_by_split(images, get_split, partial(_read_images, path, classes, task)))


def _read_images(path: Path, classes: Sequence[str], task: TaskName | None, images: Sequence[Element]) -> Dataset:
    directory = path.absolute().parent
    builder = DatasetBuilder(
        path,
        "cvat",
        [directory / "images" / images[0].get("subset", ""), directory / "images", directory],
        classes,
        task,
    )
    for image in images:
        name = image.get("name", "")
        try:
            if not name:
                raise RecordError("it has no name. Give it the name of its file.")
            width, height = (parse_number(image.get(key) or "0", key) for key in ("width", "height"))
            builder.add_image(name, (width, height), str(path))
        except RecordError as cause:
            builder.report_problem("unreadable labels", str(path), cause, location=f"image {name or image.get('id')}")
            continue
        _add_shapes(builder, image)
    # Editing a shape changes its source from "auto", and a new shape has "manual".
    sources = {shape.get("source") for image in images for shape in image if shape.tag in SHAPE_PARSERS}
    return replace(builder.build_dataset(), pseudo_labeled=sources == {"auto"})


def _add_shapes(builder: DatasetBuilder, image: Element) -> None:
    def report_shape(kind: Kind, index: int, cause: object) -> None:
        builder.report_problem(kind, str(builder.source), cause, index, f"image {image.get('name')}, shape {index}")

    groups: dict[object, list[_Shape]] = {}
    for index, element in enumerate(image, 1):
        if element.tag == "tag" or is_true(element.get("outside")):
            continue
        if element.tag not in SHAPE_PARSERS:
            cause = f"<{element.tag}> has no box, so it is skipped. Draw a box if it marks an object."
            report_shape("unused labels", index, cause)
            continue
        try:
            shape = _Shape(index, element, *SHAPE_PARSERS[element.tag](element))
        except RecordError as error:
            report_shape("invalid box", index, error)
            continue
        group_id = element.get("group_id", "").strip().lstrip("0")
        groups.setdefault((group_id, element.get("label")) if group_id else index, []).append(shape)
    objects = (shape for group in groups.values() for shape in _merge_group(group, builder.keeps_outlines))
    for index, element, xyxy, parts in objects:
        flags = find_region_flags(item.get("name", "") for item in element.iterfind("attribute") if is_true(item.text))
        try:
            z_order = int(parse_number(element.get("z_order") or "0", "z_order")) if builder.keeps_outlines else 0
            builder.add_box(element.get("label"), xyxy, index, flags, Outline(parts, z_order))
        except RecordError as error:
            report_shape("invalid box", index, error)


def _merge_group(shapes: list[_Shape], keeps_outlines: bool) -> list[_Shape]:
    """Return the objects in a group of one label: its outlines for masks, or else its boxes or its merged outlines."""
    if keeps_outlines:
        return [shape for shape in shapes if shape.parts] or shapes
    if boxes := [shape for shape in shapes if shape.element.tag == "box"]:
        return boxes
    xs, ys = ([value for shape in shapes for value in shape.xyxy[axis::2]] for axis in (0, 1))
    return [shapes[0]._replace(xyxy=get_bounding_box(xs, ys))] if len(shapes) > 1 else shapes


def _parse_attributes(shape: Element, *keys: str) -> list[float]:
    return [parse_number(shape.get(key), key) for key in keys]


def _parse_rotation(shape: Element) -> float:
    return parse_number(shape.get("rotation", "0"), "rotation")


def _parse_box(shape: Element) -> Geometry:
    return get_rotated_box_bounds(_parse_attributes(shape, "xtl", "ytl", "xbr", "ybr"), _parse_rotation(shape)), []


def _parse_ellipse(shape: Element) -> Geometry:
    x, y, x_radius, y_radius = _parse_attributes(shape, "cx", "cy", "rx", "ry")
    ellipse = (x, y, x_radius, y_radius, _parse_rotation(shape))
    return compute_ellipse_box(*ellipse), [partial(rasterize_ellipse, *ellipse)]


def _parse_polygon(shape: Element) -> Geometry:
    points = [point.split(",") for point in shape.get("points", "").strip("; ").split(";")]
    if any(len(point) != 2 for point in points):
        raise RecordError('its points are not written as "x,y;x,y" with decimal points. Fix them or remove it.')
    values = [parse_number(text, name) for point in points for text, name in zip(point, "xy", strict=True)]
    return get_bounding_box(values[0::2], values[1::2]), [partial(rasterize_polygon, values)]


def _parse_mask(shape: Element) -> Geometry:
    left, top, width, height = _parse_attributes(shape, "left", "top", "width", "height")
    counts = [int(count) for count in re.findall(r"[0-9]{1,18}", shape.get("rle", ""))]
    parts = [partial(rasterize_row_counts, counts, int(left), int(top), (int(width), int(height)))]
    if width < 1 or not width.is_integer() or sum(counts) != width * height:
        return (left, top, left + width, top + height), parts
    # The editor crops a mask to its pixels, but an uploaded mask may span the whole image.
    x0, y0, x1, y1 = compute_counts_box(counts, int(width))
    return (left + x0, top + y0, left + x1, top + y1), parts


SHAPE_PARSERS = {"box": _parse_box, "ellipse": _parse_ellipse, "polygon": _parse_polygon, "mask": _parse_mask}
