"""LabelMe: a JSON file for each image. AnyLabeling and X-AnyLabeling write the same format."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from cucssod.data.dataset import MAX_COORDINATE, Dataset, has_model_scores
from cucssod.data.formats.builder import DatasetBuilder, find_region_flags, get_bounding_box, is_true
from cucssod.data.formats.coco import decode_json
from cucssod.data.formats.layout import Layout, ReadOptions, group_by_split
from cucssod.data.formats.pairs import (
    Pair,
    find_pair_split,
    get_relative_name,
    list_files_with_siblings,
    pair_files,
    select_labeled_directories,
)
from cucssod.data.masks import BACKGROUND
from cucssod.data.names import get_base_name, normalize_path
from cucssod.data.outlines import Outline, Rasterizer, Region, decode_png_mask, rasterize_ellipse, rasterize_polygon
from cucssod.data.problems import RecordError
from cucssod.errors import InputError
from cucssod.files import LARGE_FILE_BYTES, read_head, read_text

HEAD_BYTES = 2**16
SIGNATURE = re.compile(rb'"shapes"\s*:\s*\[|"image(Path|Data)"\s*:')
TYPES_WITHOUT_AREA = ("point", "points", "line", "linestrip", "cuboid")
BACKGROUND_LABEL = "_background_"  # cuts a hole into the shapes before it
Coordinate = Annotated[float, msgspec.Meta(gt=-MAX_COORDINATE, lt=MAX_COORDINATE)]


class _File(msgspec.Struct, rename="camel"):
    shapes: list[msgspec.Raw]
    image_path: str | None = None
    image_width: Coordinate | None = None
    image_height: Coordinate | None = None


class _Shape(msgspec.Struct):
    points: list[tuple[Coordinate, Coordinate]]
    label: str | int | None = None
    shape_type: str | None = None  # early versions have only polygons
    group_id: int | str | None = None
    flags: dict[str, Any] | None = None
    mask: str | None = None
    score: float | None = None


class _Part(NamedTuple):
    number: int  # 1-based index in `shapes`
    shape: _Shape
    xyxy: Sequence[float]
    rasterize: Rasterizer


def is_labelme_file(path: str | Path) -> bool:
    head = read_head(path, HEAD_BYTES)
    return bool(re.match(rb"[^\w[{]*\{", head) and SIGNATURE.search(head) and not re.search(rb'"images"\s*:', head))


def build_labelme_layout(source: Path, root: Path, options: ReadOptions) -> Layout:
    """Return the layout of `source`, which is the directory `root` or one JSON file in it."""
    pairs = pair_files(list_files_with_siblings(root), ".json", options.image_directories)
    read = partial(_read_pairs, source, root, options)
    if source.suffix.lower() == ".json":
        source_pairs = [pair for pair in pairs if pair.labels == (root / source.name).as_posix()]
        return Layout("labelme", {"": partial(read, source_pairs or [Pair("", str(source))])})
    pairs = select_labeled_directories([pair for pair in pairs if pair.image or is_labelme_file(pair.labels)])
    return Layout("labelme", group_by_split(pairs, partial(find_pair_split, root=root), read))


def _read_pairs(source: Path, root: Path, options: ReadOptions, pairs: Sequence[Pair]) -> Dataset:
    builder, scores = DatasetBuilder(source, "labelme", [root], task=options.task), list[float]()
    for pair in (pair for pair in pairs if pair.labels):
        path = Path(pair.labels)
        try:
            file = decode_json(path, read_text(path, LARGE_FILE_BYTES // 4), _File, "LabelMe's")
            # Renaming the files leaves imagePath stale, so the name of the JSON file takes precedence.
            image_path = pair.image or (path.parent / (file.image_path or path.stem).replace("\\", "/")).as_posix()
            size = (file.image_width or 0, file.image_height or 0)
            builder.add_image(get_relative_name(image_path, root), size, pair.labels)
        except InputError as error:
            builder.report_error("unreadable labels", pair.labels, error)
        except RecordError as cause:
            builder.report_problem("unreadable labels", pair.labels, cause)
        else:
            scores += _add_shapes(builder, pair.labels, file.shapes)
    dataset = replace(builder.build_dataset(), pseudo_labeled=has_model_scores(scores))
    # LabelMe writes no file for an image that was skipped, so such an image is not known to be background.
    listed_names = {normalize_path(get_base_name(name)) for name in dataset.file_names}
    unannotated_images = [
        pair.image
        for pair in pairs
        if not pair.labels and normalize_path(get_base_name(pair.image)) not in listed_names
    ]
    return replace(dataset.with_class_names(sorted(dataset.class_names)), unannotated_images=unannotated_images)


def _add_shapes(builder: DatasetBuilder, path: str, texts: Sequence[msgspec.Raw]) -> list[float]:
    """Add the shapes of the last image, and return their scores. Outlines of one group and label are one object."""
    groups: dict[object, list[_Part]] = {}
    for number, text in enumerate(texts, 1):
        try:
            shape = msgspec.json.decode(text, type=_Shape, strict=False)
            if shape.shape_type in TYPES_WITHOUT_AREA:
                cause = f"a {shape.shape_type} has no area, so it is skipped. Draw a polygon if it marks an object."
                builder.report_problem("unused labels", path, cause, number, f"shape {number}")
            elif shape.label != BACKGROUND_LABEL or builder.keeps_outlines:
                is_grouped = shape.group_id is not None and shape.shape_type != "rectangle"
                key = (shape.group_id, shape.label) if is_grouped and not builder.keeps_outlines else number
                part = _Part(number, shape, *_parse_geometry(shape))
                groups.setdefault(key, []).append(part)
        except (msgspec.DecodeError, RecursionError) as error:
            builder.report_problem("invalid box", path, f"{error}. Fix or remove it.", number, f"shape {number}")
        except RecordError as error:
            builder.report_problem("invalid box", path, error, number, f"shape {number}")
    for parts in groups.values():
        number, shape, _, rasterize = parts[0]
        name = BACKGROUND if shape.label == BACKGROUND_LABEL else "" if shape.label is None else str(shape.label)
        xs, ys = ([value for part in parts for value in part.xyxy[axis::2]] for axis in (0, 1))
        flags = find_region_flags(flag for flag, value in (shape.flags or {}).items() if is_true(value))
        try:
            builder.add_box(name, get_bounding_box(xs, ys), number, flags, Outline([rasterize], z_order=number))
        except RecordError as error:
            builder.report_problem("invalid box", path, error, number, f"shape {number}")
    return [parts[0].shape.score or math.nan for parts in groups.values()]


def _parse_geometry(shape: _Shape) -> tuple[Sequence[float], Rasterizer]:
    """Return the box [x0, y0, x1, y1] of `shape`, and the function that rasterizes it."""
    points, shape_type = shape.points, shape.shape_type or "polygon"
    if len(points) < 2 or (len(points) == 2 and shape_type not in ("rectangle", "circle", "mask", "polygon")):
        raise RecordError(f"a {shape_type[:40]} cannot have {len(points)} points. Redraw or remove it.")
    x0, y0, x1, y1 = xyxy = get_bounding_box(*zip(*points, strict=True))
    if shape_type == "circle":
        (x, y), radius = points[0], math.dist(points[0], points[1])
        return (x - radius, y - radius, x + radius, y + radius), partial(rasterize_ellipse, x, y, radius, radius, 0)
    if shape_type == "mask":
        height, width = (pixels := decode_png_mask(shape.mask or "", "mask")).shape
        left, top, bits = int(x0), int(y0), np.packbits(pixels, axis=1)
        box = (left, top, left + width, top + height)
        return box, lambda size: Region(left, top, np.unpackbits(bits, axis=1, count=width).view(bool))
    if shape_type == "rectangle" and len(points) == 2:
        points = [(x0, y0), (x1, y0), (x1, y1), (x0, y1)]
    return xyxy, partial(rasterize_polygon, [value for point in points for value in point])
