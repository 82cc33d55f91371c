"""Bounding boxes of run-length masks, computed without allocating the masks, and Label Studio's brush encoding."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import msgspec
import numpy as np
from pycocotools import mask as coco_mask

from cucssod.data.outlines import COMPRESSED_COUNTS
from cucssod.data.problems import RecordError

EMPTY_BOX = (0, 0, 0, 0)
BRUSH_LENGTH_BITS = (3, 4, 8, 16)  # the widths that a run's length may have, as in Label Studio's own encoder


def compute_counts_box(counts: Sequence[int], width: int) -> Sequence[float]:
    """Return [x0, y0, x1, y1] of a row-major mask. `counts` alternates background and foreground run lengths."""
    return _compute_runs_box(list(pairwise(accumulate(counts)))[::2], width)


def compute_coco_mask_box(counts: Sequence[int] | str, height: int, width: int) -> Sequence[float]:
    """Return [x0, y0, x1, y1] of COCO's column-major encoding, compressed or not."""
    if not isinstance(counts, str):
        y0, x0, y1, x1 = compute_counts_box(counts, height)
        return x0, y0, x1, y1
    if not COMPRESSED_COUNTS.fullmatch(counts):
        raise RecordError("`counts` is not a compressed run-length encoding")
    x, y, box_width, box_height = coco_mask.toBbox({"size": [height, width], "counts": counts}).tolist()
    return x, y, x + box_width, y + box_height


def compute_brush_box(rle: object, width: int, height: int) -> Sequence[float]:
    """Return [x0, y0, x1, y1] of the pixels with alpha > 0 in Label Studio's bit-packed RGBA encoding."""
    return _compute_runs_box(decode_brush(rle, width, height), width)


def decode_brush(rle: object, width: int, height: int) -> list[tuple[int, int]]:
    """Return the ascending [start, end) ranges of the row-major pixel indices with alpha > 0."""
    try:
        content = bytes(msgspec.convert(rle, list[int], strict=False))
        runs = list(_decode_brush_runs(content, 4 * width * height))
    except ValueError:
        raise RecordError(
            f"`rle` does not encode a {width} x {height} RGBA mask. Redraw or remove the region."
        ) from None
    # Alpha is the last of a pixel's 4 samples, so the samples [start, end) hold the alpha of these pixels.
    return [(start // 4, end // 4) for start, end in runs]


def encode_brush(pixels: np.ndarray) -> list[int]:
    """Return the bytes of a brush region. All four samples are 255 where `pixels` [h, w] is true, and 0 elsewhere."""
    flat, max_length = pixels.ravel(), 2 ** BRUSH_LENGTH_BITS[-1]
    boundaries = [0, *(np.flatnonzero(flat[1:] != flat[:-1]) + 1).tolist(), flat.size]
    fields = [f"{4 * flat.size:032b}{8 - 1:05b}", *(f"{bit_count - 1:04b}" for bit_count in BRUSH_LENGTH_BITS)]
    for start, end in pairwise(boundaries):
        for offset in range(4 * start, 4 * end, max_length):
            length = min(max_length, 4 * end - offset)
            index = next(index for index, bit_count in enumerate(BRUSH_LENGTH_BITS) if length <= 2**bit_count)
            fields.append(f"1{index:02b}{length - 1:0{BRUSH_LENGTH_BITS[index]}b}{255 * int(flat[start]):08b}")
    return np.packbits(np.frombuffer("".join(fields).encode(), np.uint8) - ord("0")).tolist()


def _decode_brush_runs(content: bytes, sample_count: int) -> Iterator[tuple[int, int]]:
    """Yield the [start, end) ranges of nonzero samples. Raise ValueError if `content` is invalid."""
    bits, offset = f"{int.from_bytes(content):0{8 * len(content)}b}", 0

    def read_bits(bit_count: int) -> int:
        nonlocal offset
        if (offset := offset + bit_count) > len(bits):
            raise ValueError
        return int(bits[offset - bit_count : offset], 2)

    if read_bits(32) != sample_count:
        raise ValueError
    sample_bits = read_bits(5) + 1
    length_bits = [read_bits(4) + 1 for _ in range(4)]
    start = 0
    while start < sample_count:
        is_repeated, length = read_bits(1), read_bits(length_bits[read_bits(2)]) + 1
        for run_length in [length] if is_repeated else [1] * length:
            if read_bits(sample_bits):
                yield start, min(start + run_length, sample_count)
            start += run_length


def _compute_runs_box(runs: Sequence[tuple[int, int]], width: int) -> Sequence[float]:
    """`runs` holds the ascending [start, end) ranges of the foreground's row-major pixel indices."""
    if not (runs := [(start, end - 1) for start, end in runs if end > start]):
        return EMPTY_BOX
    y0, y1 = runs[0][0] // width, runs[-1][1] // width + 1
    if any(first // width != last // width for first, last in runs):  # The run touches both side edges.
        return 0, y0, width, y1
    return min(first % width for first, _ in runs), y0, max(last % width for _, last in runs) + 1, y1
