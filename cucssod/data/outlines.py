"""Rasterizing one polygon, ellipse or run-length mask. Time and memory depend on its extent, not on the image's."""

import base64
import io
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from cucssod.data.problems import RecordError

# Each count has up to 6 characters with the continuation bit, then one without it.
COMPRESSED_COUNTS = re.compile(r"(?:[P-o]{0,6}+[0-O])++")
MAX_PERIMETER = 10**7  # in pixels; pycocotools allocates 80 bytes for each
ELLIPSE_VERTEX_COUNT = 180
Size = tuple[int, int]  # width, height


class Region(NamedTuple):
    """A binary mask, and the position of its first pixel. It may extend beyond the image."""

    left: int
    top: int
    pixels: np.ndarray  # [h, w] bool


Rasterizer = Callable[[Size], Region]  # receives the image size, and raises RecordError for an invalid shape


class Outline(NamedTuple):
    """The shapes of one object. An object that has only a box has none."""

    parts: Sequence[Rasterizer] = ()
    z_order: int = 0  # a higher one covers a lower one


def rasterize_polygon(coordinates: Sequence[float], size: Size) -> Region:
    """Return pycocotools' mask of the polygon [x, y, x, y, ...]."""
    if len(coordinates) % 2:
        raise RecordError(f"its polygon has {len(coordinates)} coordinates, which are not x, y pairs. Redraw it.")
    if len(coordinates) < 6:
        return Region(0, 0, np.zeros((0, 0), bool))
    # The path starts at the origin, so that the limit also applies to the polygon's position.
    if not np.abs(np.diff(np.reshape(coordinates, (-1, 2)), axis=0, prepend=0)).sum() <= MAX_PERIMETER:
        raise RecordError(f"its polygon is not finite, or longer than {MAX_PERIMETER:,} pixels. Redraw it.")
    (encoded,) = coco_mask.frPyObjects([list(coordinates)], size[1], size[0])
    return rasterize_coco_counts(encoded["counts"].decode(), size, size)


def rasterize_ellipse(x: float, y: float, x_radius: float, y_radius: float, degrees: float, size: Size) -> Region:
    """Return the mask of an ellipse that is rotated clockwise about its center (x, y)."""
    angles = np.linspace(0, 2 * math.pi, ELLIPSE_VERTEX_COUNT, endpoint=False)
    points = (x_radius * np.cos(angles) + 1j * y_radius * np.sin(angles)) * np.exp(1j * math.radians(degrees))
    return rasterize_polygon(np.column_stack([x + points.real, y + points.imag]).ravel().tolist(), size)


def rasterize_coco_counts(counts: Sequence[int] | str, mask_size: Size, size: Size) -> Region:
    """Return the mask of COCO's column-major run lengths, compressed or not."""
    if mask_size != size:
        raise RecordError("its mask is {} x {}, but its image is {} x {}. Export it again.".format(*mask_size, *size))
    run_lengths = _decode_counts(counts) if isinstance(counts, str) else counts
    _, left, pixels = rasterize_row_counts(run_lengths, 0, 0, size[::-1], size)
    return Region(left, 0, pixels.T)


def rasterize_row_counts(
    counts: Sequence[int] | np.ndarray, left: int, top: int, mask_size: Size, size: Size
) -> Region:
    """Return a row-major mask at (left, top). `counts` alternates background and foreground run lengths."""
    (width, height), lengths = mask_size, np.asarray(counts, np.int64)
    if min(mask_size) < 1 or lengths.min(initial=0) < 0 or lengths.sum(dtype=np.float64) != width * height:
        raise RecordError(f"its run lengths do not add up to {width * height} pixels. Export the mask again.")
    if width * height > 4 * size[0] * size[1]:
        raise RecordError(f"its mask of {width} x {height} pixels is larger than its image. Export it again.")
    ends = lengths.cumsum()[: len(lengths) // 2 * 2]  # without the last run, if that is background
    if not len(ends):
        return Region(left, top, np.zeros((0, 0), bool))
    first_row = int(ends[0]) // width
    lengths = np.append(np.diff(ends, prepend=first_row * width), -ends[-1] % width)
    return Region(left, top + first_row, np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(-1, width))


def _decode_counts(text: str) -> np.ndarray:
    """Decode signed integers of 5 bits per character. From the fourth on, each is relative to the one two before."""
    if not COMPRESSED_COUNTS.fullmatch(text):
        raise RecordError("`counts` is not a compressed run-length encoding. Export the mask again.")
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - ord("0")
    is_last = codes < 32
    starts = np.flatnonzero(np.append(True, is_last[:-1]))
    shifts = 5 * (np.arange(len(codes)) - np.repeat(starts, np.diff(starts, append=len(codes))))
    counts = np.add.reduceat((codes % 32 - 32 * (is_last & (codes >= 16))) << shifts, starts)
    for first_index in (1, 2):
        counts[first_index::2] = counts[first_index::2].cumsum()
    return counts


def decode_png_mask(text: str, field_name: str) -> np.ndarray:
    """Return [h, w] bool of a base64 PNG: the pixels with alpha > 0, or without alpha those that are not black."""
    try:
        with Image.open(io.BytesIO(base64.b64decode(text)), formats=["PNG"]) as image:
            samples = np.asarray(image.getchannel("A") if "A" in image.getbands() else image)
    except OSError, ValueError, SyntaxError, Image.DecompressionBombError:
        raise RecordError(f"`{field_name}` is not a PNG mask. Redraw or remove the region.") from None
    return samples.reshape(*samples.shape[:2], -1).any(axis=2)
