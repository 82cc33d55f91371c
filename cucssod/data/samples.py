"""Images with more than 8 bits per sample or with extra bands, which Pillow truncates or cannot open."""

import math
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageFile, TiffImagePlugin

MAX_DECODED_BYTES = 4 * 2**30
OUTLIER_FRACTION = 1e-5  # of the pixels, at each end of the value range
MAX_MAGNITUDE = 1e30  # float rasters mark missing data with the limits of their type
Tag = ExifTags.Base
GDAL_NODATA_TAG = 42113
MIN_IS_WHITE, MIN_IS_BLACK, RGB, YCBCR = 0, 1, 2, 6  # values of PhotometricInterpretation
ASSOCIATED_ALPHA, UNASSOCIATED_ALPHA = 1, 2  # values of ExtraSamples


class TiffHeader(ImageFile.ImageFile):
    """The upright size and the tags of a TIFF whose sample layout has no Pillow mode. It cannot load pixels."""

    format = "TIFF"

    def _open(self) -> None:
        assert self.fp is not None
        self.fp.seek(0)
        header = self.fp.read(16)
        is_bigtiff = 43 in header[2:4]
        self.tag_v2 = tags = TiffImagePlugin.ImageFileDirectory_v2(header if is_bigtiff else header[:8])
        self.fp.seek(tags.next)
        tags.load(self.fp)
        size = int(tags[Tag.ImageWidth]), int(tags[Tag.ImageLength])
        self._size, self._mode = size[::-1] if tags.get(Tag.Orientation) in (5, 6, 7, 8) else size, "RGB"
        if (photometric := tags.get(Tag.PhotometricInterpretation)) not in (MIN_IS_WHITE, MIN_IS_BLACK, RGB, YCBCR):
            raise ValueError(f"its sample layout with PhotometricInterpretation={photometric} is not supported")
        band_count, bit_depth = tags.get(Tag.SamplesPerPixel, 1), max(tags.get(Tag.BitsPerSample, [1]))
        if math.prod(size) * band_count * math.ceil(bit_depth / 8) > MAX_DECODED_BYTES:
            raise ValueError(f"its {band_count} bands of {bit_depth} bits exceed the limit of 4 GB when decoded")


def needs_sample_decoder(image: Image.Image) -> bool:
    """Return whether `image`, which is open but not loaded, has to be read with `decode_samples`."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        tags = image.tag_v2
        is_8_bit = max(tags.get(Tag.BitsPerSample, [1])) <= 8 and set(tags.get(Tag.SampleFormat, [1])) == {1}
        if (photometric := tags.get(Tag.PhotometricInterpretation)) == RGB:
            return not is_8_bit
        # Of a planar multiband TIFF, Pillow reads only the first band.
        return photometric in (MIN_IS_WHITE, MIN_IS_BLACK) and (not is_8_bit or tags.get(Tag.SamplesPerPixel, 1) > 1)
    if isinstance(image, ImageFile.ImageFile) and image.format == "PNG":
        return any(";16" in str(tile.args) for tile in image.tile)
    return isinstance(image, TiffHeader)


def decode_samples(image: Image.Image) -> np.ndarray:
    """Decode the file of `image` at its full bit depth, and return RGB [h, w, 3] uint8 in the stored orientation."""
    assert isinstance(image, ImageFile.ImageFile) and image.fp is not None
    samples = _decode_file(image.fp, str(image.format))
    if not isinstance(image, TiffImagePlugin.TiffImageFile | TiffHeader):
        has_alpha = samples.shape[2] in (2, 4)
        return convert_samples(samples[..., :-1], samples[..., -1]) if has_alpha else convert_samples(samples)

    tags = image.tag_v2
    if tags.get(Tag.PlanarConfiguration) == 2 and tags.get(Tag.SamplesPerPixel, 1) > 1:
        samples = np.moveaxis(samples, 0, 2)
    # ExtraSamples describes the last bands.
    extra_types = dict(zip(reversed(range(samples.shape[2])), reversed(tags.get(Tag.ExtraSamples, ())), strict=False))
    alpha_bands = [
        band for band, kind in extra_types.items() if band and kind in (ASSOCIATED_ALPHA, UNASSOCIATED_ALPHA)
    ]
    color_bands = [band for band in range(samples.shape[2]) if band not in alpha_bands]
    return convert_samples(
        samples[..., color_bands[: 3 if len(color_bands) >= 3 else 1]],
        samples[..., alpha_bands[-1]] if alpha_bands else None,
        nodata=float(tags.get(GDAL_NODATA_TAG) or "nan"),
        is_inverted=tags.get(Tag.PhotometricInterpretation) == MIN_IS_WHITE,
        is_premultiplied=ASSOCIATED_ALPHA in extra_types.values(),
    )


def _decode_file(file: IO[bytes], image_format: str) -> np.ndarray:
    """Return the samples of the first page as [h, w, bands], or as [bands, h, w] for a planar TIFF."""
    import imagecodecs  # most datasets never need it

    file.seek(0)
    try:
        samples = (imagecodecs.png_decode if image_format == "PNG" else imagecodecs.tiff_decode)(file.read())
    except (RuntimeError, IndexError) as error:
        raise ValueError(error) from None
    if samples.dtype.kind not in "uif" or samples.ndim > 3:
        raise ValueError(f"samples of type {samples.dtype} and shape {samples.shape} are not supported")
    return np.atleast_3d(samples)


def convert_samples(
    colors: np.ndarray,
    alpha: np.ndarray | None = None,
    *,
    nodata: float = math.nan,
    is_inverted: bool = False,
    is_premultiplied: bool = False,
) -> np.ndarray:
    """Scale `colors` [h, w, 1 or 3] to RGB [h, w, 3] uint8, and composite them onto white with `alpha` [h, w].

    Sensors fill 10, 12 or 16 bits, so the range in use is stretched. All bands share it, which preserves hue.
    Samples that are NaN, infinite or equal to `nodata` become black.
    """
    with np.errstate(over="ignore"):
        values = colors.astype(np.float32)
        is_valid = (np.abs(values) < MAX_MAGNITUDE) & (values != np.float32(nodata))
    low, high = 0.0, 255.0
    if colors.dtype != np.uint8:
        is_visible = is_valid if alpha is None else is_valid & (alpha[..., None] > 0)
        low, high = _compute_value_range(values[is_visible], colors.shape[2])
    values[~is_valid] = high if is_inverted else low
    values.clip(low, high, out=values)
    values -= low
    values *= 255 / ((high - low) or 1)
    if is_inverted:
        np.subtract(255, values, out=values)
    if alpha is not None:
        # Above 8 bits, the alpha band may also fill fewer bits than its type has.
        opacity = np.nan_to_num(alpha[..., None].astype(np.float32)).clip(min=0)
        opacity /= 255 if alpha.dtype == np.uint8 else opacity.max() or 1
        values *= 1 if is_premultiplied else opacity
        values += 255 * (1 - opacity)
    pixels = values.clip(0, 255, out=values).round(out=values).astype(np.uint8, order="C")
    return pixels if pixels.shape[2] == 3 else pixels.repeat(3, axis=2)


def _compute_value_range(values: np.ndarray, band_count: int) -> tuple[float, float]:
    """Return the values that map to black and to white. `values` [N] is reordered in place."""
    if not values.size:
        return 0, 1
    low, high = min(float(values.min()), 0), float(values.max())
    outlier_count = min(band_count * math.ceil(OUTLIER_FRACTION * values.size / band_count), values.size - 1)
    ranks = [outlier_count, values.size - 1 - outlier_count]
    values.partition(ranks)
    first, last = values[ranks].tolist()
    if (spread := last - first) > 0:  # neither a thermal camera's offset nor a hot pixel may compress the contrast
        low, high = max(low, first - spread), min(high, last + spread)
    return low, high
