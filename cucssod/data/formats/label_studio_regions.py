"""The regions of one Label Studio annotation. Coordinates are percentages of the upright image.

`image_rotation` records only how the editor displayed the image. The coordinates do not depend on it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import msgspec
import numpy as np
from PIL import Image

from cucssod.data import outlines
from cucssod.data.dataset import MAX_COORDINATE
from cucssod.data.formats.builder import compute_ellipse_box, get_bounding_box, parse_number
from cucssod.data.formats.run_lengths import EMPTY_BOX, compute_brush_box, decode_brush
from cucssod.data.problems import RecordError

GEOMETRY_KEYS = ("x", "y", "width", "height", "radiusX", "radiusY", "points", "vertices", "rle", "imageDataURL")
Side = Annotated[float, msgspec.Meta(ge=0, le=MAX_COORDINATE)]


class UnsupportedShape(ValueError):
    """The region is valid but has no bounding box. The message names its shape."""


class Result(msgspec.Struct):
    """The output of one control tag for one region, or for the whole image."""

    id: str | int | None = None
    type: str = ""
    from_name: str = ""
    to_name: str = ""
    item_index: int | None = None
    value: dict[str, Any] | None = None
    original_width: Side | None = None
    original_height: Side | None = None

    @property
    def geometry(self) -> dict[str, Any]:
        return {key: self.value[key] for key in GEOMETRY_KEYS if key in self.value} if self.value else {}

    @property
    def size(self) -> tuple[int, int]:
        """Return (0, 0) if it is unknown. The editor writes 1 x 1 for an image that has not loaded."""
        size = round(self.original_width or 0), round(self.original_height or 0)
        return size if all(size) and size != (1, 1) else (0, 0)

    @property
    def labels(self) -> list[str]:
        """Return the values of <Labels>, <RectangleLabels> and the like."""
        values = self.value or {}
        return [name for key in values if key.endswith("labels") for name in _get_names(values[key])]

    @property
    def choices(self) -> list[str]:
        """Return the values of <Choices>, and the leaves of the paths of <Taxonomy>."""
        values = self.value or {}
        return _get_names(values.get("choices")) + _get_names(values.get("taxonomy"))


@dataclass
class Region:
    number: int  # 1-based index of its first result
    results: list[Result]

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(name for result in self.results for name in result.labels))

    @property
    def choices(self) -> list[str]:
        return list(dict.fromkeys(name for result in self.results for name in result.choices))


def group_results(results: Sequence[Result]) -> list[Region]:
    """Join the results of each region: they repeat its geometry and its id. JSON-MIN has no ids."""
    regions: dict[object, Region] = {}
    first_by_id: dict[object, Region] = {}
    occurrences, without_geometry = Counter[object](), defaultdict(list)
    for index, result in enumerate(results, 1):
        identity = result.to_name, result.id
        if not (geometry := result.geometry):
            without_geometry[identity].append(Region(index, [result]))
            continue
        key = identity, result.item_index, msgspec.json.encode(geometry)
        # One control tag has one result per region, so a repeated key is another region with equal geometry.
        occurrences[key, result.from_name, result.type] += 1
        region = regions.setdefault((key, occurrences[key, result.from_name, result.type]), Region(index, []))
        region.results.append(result)
        if result.id is not None:
            first_by_id.setdefault(identity, region)
    unattached = []
    for identity, parts in without_geometry.items():
        if identity in first_by_id:
            first_by_id[identity].results += [part.results[0] for part in parts]
        else:  # Choices and text about the whole image are not regions.
            unattached += [part for part in parts if part.labels or "sequence" in (part.results[0].value or {})]
    return [*regions.values(), *unattached]


def compute_region_box(region: Region, width: int, height: int) -> Sequence[float]:
    """Return [x0, y0, x1, y1] in an image of `width` x `height` pixels."""
    result = region.results[0]
    value = result.value or {}

    def get_number(key: str) -> float:
        return _to_number(value.get(key), key)

    def get_pixels(x_key: str, y_key: str) -> tuple[float, float]:
        return get_number(x_key) * width / 100, get_number(y_key) * height / 100

    if "rle" in value or "imageDataURL" in value:
        (x0, y0, x1, y1), (mask_width, mask_height) = _compute_mask_box(value, result.size, width, height)
        return x0 * width / mask_width, y0 * height / mask_height, x1 * width / mask_width, y1 * height / mask_height
    if "points" in value or "vertices" in value:
        points = _get_polygon_points(value)
        return get_bounding_box([x * width / 100 for x, _ in points], [y * height / 100 for _, y in points])
    degrees = get_number("rotation") if value.get("rotation") else 0
    if "radiusX" in value or result.type.startswith("ellipse"):
        return compute_ellipse_box(*get_pixels("x", "y"), *get_pixels("radiusX", "radiusY"), degrees)
    is_keypoint = result.type.startswith("keypoint") or "keypointlabels" in value
    if not is_keypoint and ("height" in value or "rectanglelabels" in value or result.type.startswith("rectangle")):
        # A rectangle is rotated clockwise about (x, y), its top left corner.
        (x, y), (box_width, box_height) = get_pixels("x", "y"), get_pixels("width", "height")
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        corners = [(dx, dy) for dx in (0, box_width) for dy in (0, box_height)]
        return get_bounding_box(
            [x + dx * cos - dy * sin for dx, dy in corners], [y + dx * sin + dy * cos for dx, dy in corners]
        )
    raise UnsupportedShape("a keypoint" if "x" in value else f"a result of type {result.type or result.from_name!r}")


def build_region_outline(region: Region, width: int, height: int) -> outlines.Outline:
    """Return the outline of a region for which `compute_region_box` succeeds. A rectangle has none."""
    result = region.results[0]
    value = result.value or {}
    if "rle" in value or "imageDataURL" in value:
        return outlines.Outline([partial(_rasterize_mask, value, result.size)])
    if "points" in value or "vertices" in value:
        coordinates = (np.array(_get_polygon_points(value)) * (width, height) / 100).ravel().tolist()
        return outlines.Outline([partial(outlines.rasterize_polygon, coordinates)])
    if "radiusX" in value:
        sides = {"x": width, "y": height, "radiusX": width, "radiusY": height}
        x, y, x_radius, y_radius = (_to_number(value.get(key), key) * side / 100 for key, side in sides.items())
        degrees = _to_number(value.get("rotation") or 0, "rotation")
        return outlines.Outline([partial(outlines.rasterize_ellipse, x, y, x_radius, y_radius, degrees)])
    return outlines.Outline()


def _rasterize_mask(value: dict[str, Any], original_size: outlines.Size, size: outlines.Size) -> outlines.Region:
    """Return a brush or bitmask region, resized to the image."""
    if "rle" in value:
        width, height = original_size if all(original_size) else size
        boundaries = np.ravel(decode_brush(value["rle"], width, height))
        counts = np.diff(boundaries, prepend=0, append=width * height)
        region = outlines.rasterize_row_counts(counts, 0, 0, (width, height), size)
        if (width, height) == size or not region.pixels.size:
            return region
        pixels = np.pad(region.pixels, ((region.top, height - region.top - len(region.pixels)), (0, 0)))
    else:
        pixels = _decode_bitmask(value)
    return outlines.Region(0, 0, np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.NEAREST)) != 0)


def _decode_bitmask(value: dict[str, Any]) -> np.ndarray:
    return outlines.decode_png_mask(str(value["imageDataURL"]).partition(",")[2], "imageDataURL")


def _get_names(values: object) -> list[str]:
    items = values if isinstance(values, list) else [values]
    leaves = (item[-1] if isinstance(item, list) and item else item for item in items)
    return [str(leaf) for leaf in leaves if isinstance(leaf, str | int | float) and leaf != ""]


def _to_number(value: object, name: str) -> float:
    return parse_number(None if value is None else str(value), name)


def _get_polygon_points(value: dict[str, Any]) -> list[tuple[float, float]]:
    try:
        points = value.get("points")
        if points is None:
            if not value.get("closed") or any(vertex.get("isBezier") for vertex in value["vertices"]):
                raise UnsupportedShape("an open or curved vector path")
            points = [(vertex["x"], vertex["y"]) for vertex in value["vertices"]]
        if pairs := [(_to_number(x, "x"), _to_number(y, "y")) for x, y in points]:
            return pairs
    except RecordError, UnsupportedShape:
        raise
    except AttributeError, KeyError, TypeError, ValueError:
        pass
    raise RecordError("the polygon's points are not a list of [x, y] pairs. Redraw or remove the region.")


def _compute_mask_box(
    value: dict[str, Any], original_size: tuple[int, int], width: int, height: int
) -> tuple[Sequence[float], tuple[int, int]]:
    """Return the box of a brush or bitmask region in the mask's pixels, and the mask's size."""
    if "rle" in value:
        size = original_size if all(original_size) else (width, height)
        return compute_brush_box(value["rle"], *size), size
    mask = Image.fromarray(_decode_bitmask(value))
    return mask.getbbox() or EMPTY_BOX, mask.size
