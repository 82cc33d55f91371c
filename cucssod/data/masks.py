"""Decoding mask files into class labels, and encoding labels as PNG."""

import io
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple, Self

import numpy as np
from PIL import Image, ImageOps

from cucssod.data.images import ImageError, open_image
from cucssod.data.samples import needs_sample_decoder

IGNORE = 255  # the label of pixels that losses and metrics exclude; also the maximum number of classes
BACKGROUND = "background"
COLOR_OFFSET = 1 << 32  # a key is a pixel value, or this offset plus a color 0xRRGGBB
VOC_VOID = COLOR_OFFSET + 0xE0E0C0
MAX_COLORS = 1024
MAX_UNNAMED = 63  # larger values are display intensities or anti-aliasing, unless a class list names them
LabelMap = Mapping[int, str | None]  # the class name of each key; None if the key is ignored


class DecodedMask(NamedTuple):
    codes: np.ndarray  # [h, w] indices into `keys`
    keys: np.ndarray
    counts: np.ndarray  # the pixel count of each key
    palette_colors: tuple[int, ...] = ()  # the color of each key, if the keys are palette indices


@dataclass(frozen=True)
class Mask:
    path: str
    label_map: LabelMap
    entry: str = ""  # the array name, if `path` is an .npz file of a run's pseudo-labels

    def read_labels(self, classes: Sequence[str]) -> np.ndarray:
        """Return [h, w] uint8 indices into `classes`, or IGNORE."""
        if self.entry:
            with np.load(self.path) as stored:
                return stored[self.entry]
        codes, keys, *_ = decode_mask(self.path, self.label_map)
        return self._build_lookup_table(keys.tolist(), classes)[codes]

    def _build_lookup_table(self, keys: Sequence[int], classes: Sequence[str]) -> np.ndarray:
        indices = {name: label for label, name in enumerate(classes)}
        return np.array([indices.get(self.label_map.get(key) or "", IGNORE) for key in keys], np.uint8)


@dataclass(frozen=True, kw_only=True)
class CompressedMask(Mask):
    """A mask in memory, which was rasterized from the labels in `path`."""

    content: bytes = field(repr=False)
    shape: tuple[int, ...]

    @classmethod
    def from_labels(cls, path: str, label_map: LabelMap, labels: np.ndarray) -> Self:
        return cls(path, label_map, content=zlib.compress(labels.tobytes(), level=1), shape=labels.shape)

    def read_labels(self, classes: Sequence[str]) -> np.ndarray:
        lookup_table = self._build_lookup_table(range(256), classes).tobytes()
        values = bytearray(zlib.decompress(self.content)).translate(lookup_table)
        return np.frombuffer(values, np.uint8).reshape(self.shape)


def encode_color_key(red: int, green: int, blue: int) -> int:
    return COLOR_OFFSET + (red << 16 | green << 8 | blue)


def describe_key(key: int) -> str:
    return f"the value {key}" if key < COLOR_OFFSET else f"the colour {tuple((key - COLOR_OFFSET).to_bytes(3))}"


def decode_mask(path: str, label_map: LabelMap) -> DecodedMask:
    """Decode a mask file. `label_map` determines whether palette indices and greys are values or colors."""
    colors = {key for key in label_map if key >= COLOR_OFFSET} - {VOC_VOID}
    with open_image(path) as stored:
        # Pillow would keep only the high byte of each sample.
        if stored.mode in ("LA", "RGB", "RGBA") and needs_sample_decoder(stored):
            raise ImageError(f"{path} has several bands of more than 8 bits. Save the mask as an 8-bit PNG.")
        image = ImageOps.exif_transpose(stored)
        if stored.format == "JPEG":
            image = _binarize_jpeg(image, path)
        elif (
            image.mode in ("LA", "RGBA")
            and image.convert("L").getbbox() is None
            and image.getchannel("A").getextrema()[0] == 0
        ):
            image = image.getchannel("A")  # black on a transparent background
        if image.mode in ("1", "L", "P"):
            image = image.convert("L") if image.mode == "1" else image
            counts = np.array(image.histogram()[:256])
            keys, palette_colors = _compute_byte_keys(image, counts > 0, label_map, colors)
            return DecodedMask(np.asarray(image), keys, counts, palette_colors)
        if image.mode.startswith(("I", "F")):
            keys, codes, counts = np.unique(np.asarray(image), return_inverse=True, return_counts=True)
            if len(keys) > MAX_COLORS or not (np.abs(keys) < 2**31).all() or (keys % 1).any():
                raise ImageError(f"{path} does not hold class numbers. Save the mask as an 8-bit PNG.")
            return DecodedMask(codes, keys.astype(np.int64), counts)
        rgb = Image.alpha_composite(Image.new("RGBA", image.size, "black"), image.convert("RGBA")).convert("RGB")
    if not (color_counts := rgb.getcolors(MAX_COLORS)):
        raise ImageError(f"{path} has over {MAX_COLORS} colours, so it is no mask. Save masks as PNG, unsmoothed.")
    counts, unique_colors = map(np.array, zip(*sorted(color_counts, key=lambda pair: pair[1]), strict=True))
    packed = _pack_colors(unique_colors)
    is_value = _is_grey(unique_colors) & ~np.isin(packed, list(colors))
    return DecodedMask(
        np.searchsorted(packed, _pack_colors(np.asarray(rgb))), np.where(is_value, unique_colors[:, 0], packed), counts
    )


def _binarize_jpeg(image: Image.Image, path: str) -> Image.Image:
    """Threshold a black-and-white JPEG mask. Compression artifacts corrupt any other values."""
    grey = image.convert("L")
    counts = np.array(grey.histogram())
    is_dark = counts[1:].any() and not counts[128:].any()
    if is_dark or counts[24:232].sum() > max(0.5 * counts[232:].sum(), 0.002 * counts.sum()):
        raise ImageError(f"{path} is a JPEG, whose compression altered its values. Export the masks again as PNG.")
    return grey.point(lambda value: 255 * (value > 127))


def _compute_byte_keys(
    image: Image.Image, is_used: np.ndarray, label_map: LabelMap, colors: set[int]
) -> tuple[np.ndarray, tuple[int, ...]]:
    """Return [256] the key of each byte value of a greyscale or palette image, and the palette's colors."""
    values = np.arange(256)
    if image.mode == "L":
        greys = _pack_colors(values.repeat(3).reshape(-1, 3))
        return (np.where(np.isin(greys, list(colors)), greys, values) if colors <= set(greys.tolist()) else values), ()
    color_table = np.zeros((256, 3), np.int64)
    stored_palette = np.reshape(image.getpalette() or [], (-1, 3))[:256]
    color_table[: len(stored_palette)] = stored_palette
    packed, is_grey = _pack_colors(color_table), _is_grey(color_table).all()
    # VOC's palette and a grey one only visualize the values. Any other encodes classes, if these have colors.
    is_display_palette = is_grey or (color_table == get_voc_palette())[is_used].all()
    if colors and (set(packed[is_used].tolist()) <= {*colors, VOC_VOID} or not is_display_palette):
        return packed, ()
    # PNG optimizers store a greyscale image as a palette of its grey levels, in any order.
    grey_levels = set(color_table[:, 0].tolist())
    if is_grey and len(grey_levels) > 1 and grey_levels <= {IGNORE, *label_map, *range(MAX_UNNAMED + 1)}:
        return color_table[:, 0], ()
    return values, tuple(packed.tolist())


def is_mask_like(path: str) -> bool:
    """Return whether nearly all pixels have one of a few values, or, as with many instances, that of their neighbor."""
    try:
        codes, _, counts, _ = decode_mask(path, {})
    except ImageError:
        return False
    return np.sort(counts)[-32:].sum() > 0.95 * counts.sum() or (codes[1:] == codes[:-1]).sum() > 0.75 * codes.size


def _pack_colors(rgb: np.ndarray) -> np.ndarray:
    return COLOR_OFFSET + (rgb[..., 0].astype(np.int64) << 16 | rgb[..., 1].astype(np.int64) << 8 | rgb[..., 2])


def _is_grey(rgb: np.ndarray) -> np.ndarray:
    return rgb.min(axis=-1) == rgb.max(axis=-1)


@cache
def get_voc_palette() -> np.ndarray:
    """Return Pascal VOC's colors [256, 3], which spread a label's bits over the channels. IGNORE is pale yellow."""
    bits = np.arange(256)[:, None, None] >> (3 * np.arange(3)[:, None] + np.arange(3)) & 1  # [label, round, channel]
    return (bits << (7 - np.arange(3)[:, None])).sum(axis=1).astype(np.uint8)


def encode_mask(labels: np.ndarray) -> bytes:
    image = Image.fromarray(labels)
    image.putpalette(get_voc_palette().tobytes())
    image.save(file := io.BytesIO(), "png", compress_level=3)
    return file.getvalue()
