"""Images with more than 8 bits per sample or with extra bands."""

import io
import struct
import zipfile
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps

from cucssod.data.images import ImageError, check_size, read_image, read_size
from cucssod.data.masks import decode_mask

SIZE = (40, 24)
# Whole rows of 0 and of 255 pin the ends of the value range.
EXPECTED = np.random.default_rng(0).integers(256, size=(24, 40, 3), dtype=np.uint8)
EXPECTED[0], EXPECTED[-1] = 0, 255


def scale_samples(pixels, maximum=4095, dtype=np.uint16):
    samples = pixels * (maximum / 255)
    return (samples if np.dtype(dtype).kind == "f" else samples.round()).astype(dtype)


def write_tiff(directory, samples, **options):
    tifffile.imwrite(path := directory / "image.tif", samples, **options)
    return str(path)


@pytest.mark.parametrize("maximum", [1023, 4095, 65535])
@pytest.mark.parametrize("band_count", [1, 2, 3, 4])
def test_a_16_bit_png_gives_the_pixels_of_its_8_bit_version(band_count, maximum, tmp_path):
    pixels = EXPECTED[..., : 3 if band_count > 2 else 1]
    if band_count % 2 == 0:
        pixels = np.dstack([pixels, np.tile(np.uint8([255, 0, 102, 255]), (24, 10))])
    (tmp_path / "16.png").write_bytes(imagecodecs.png_encode(scale_samples(pixels, maximum).squeeze()))
    Image.fromarray(pixels.squeeze()).save(tmp_path / "8.png")
    actual, expected = (read_image(str(tmp_path / name), SIZE) for name in ("16.png", "8.png"))
    np.testing.assert_allclose(actual, expected.astype(int), atol=1)


@pytest.mark.parametrize(
    ("dtype", "maximum"),
    [("u1", 255), ("u2", 4095), ("i2", 10_000), ("u4", 10**6), ("f2", 1), ("f4", 1), ("f8", 0.3)],
)
@pytest.mark.parametrize(("band_count", "photometric"), [(1, 1), (2, 1), (3, 1), (3, 2), (4, 2), (5, 2), (13, 1)])
def test_a_tiff_gives_its_first_bands_in_any_layout(band_count, photometric, dtype, maximum, tmp_path, capfd):
    pixels = np.dstack([EXPECTED, np.full((24, 40, 10), 99)])[..., :band_count]
    samples = scale_samples(pixels, maximum, dtype)
    extra_samples = [0] * (band_count - (3 if photometric == 2 else 1))
    layouts = [
        (samples, {"planarconfig": "contig", "byteorder": ">", "bigtiff": True}),
        (np.moveaxis(samples, 2, 0), {"planarconfig": "separate", "compression": "lzw", "tile": (16, 16)}),
    ]
    for array, options in layouts:
        options |= {"extrasamples": extra_samples} if band_count > 1 else {"planarconfig": None}
        path = write_tiff(tmp_path, array.squeeze(), photometric=photometric, **options)
        assert read_size(path) == SIZE
        np.testing.assert_array_equal(read_image(path, SIZE), EXPECTED if band_count > 2 else EXPECTED[..., [0, 0, 0]])
    assert not capfd.readouterr().err


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_applies_as_in_an_8_bit_image(orientation, tmp_path):
    reference = Image.fromarray(EXPECTED)
    (exif := reference.getexif())[ExifTags.Base.Orientation] = orientation
    expected = ImageOps.exif_transpose(reference)
    chunk, png = b"eXIf" + exif.tobytes()[6:], imagecodecs.png_encode(scale_samples(EXPECTED))
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    (png_path := tmp_path / "image.png").write_bytes(png[:33] + chunk + png[33:])  # after the IHDR chunk
    np.testing.assert_array_equal(read_image(str(png_path), expected.size), expected)
    if orientation > 4:
        np.testing.assert_array_equal(read_image(str(png_path), SIZE), EXPECTED)
    for dtype in ("u2", "f4"):  # Pillow parses the header of the first only
        tag = (ExifTags.Base.Orientation.value, "H", 1, orientation)
        path = write_tiff(tmp_path, scale_samples(EXPECTED, dtype=dtype), photometric="rgb", extratags=[tag])
        assert read_size(path) == expected.size
        np.testing.assert_array_equal(read_image(path, expected.size), expected)


@pytest.mark.parametrize("missing", [np.nan, np.inf, np.finfo(np.float32).min, -9999])
def test_missing_data_is_black_and_does_not_change_the_value_range(missing, tmp_path):
    samples, expected = scale_samples(EXPECTED, 1, "f4"), EXPECTED.copy()
    samples[:, :10], expected[:, :10] = missing, 0
    path = write_tiff(tmp_path, samples, photometric="rgb", extratags=[(42113, "s", 0, "-9999")])
    np.testing.assert_array_equal(read_image(path, SIZE), expected)


@pytest.mark.parametrize("alpha_type", ["assocalpha", "unassalpha"])
def test_a_gray_tiff_with_alpha_is_composited_onto_white(alpha_type, tmp_path):
    gray, opacity = EXPECTED[..., 0], np.tile([1, 0, 0.4, 1], (24, 10))
    bands = np.dstack([gray * opacity if alpha_type == "assocalpha" else gray, 255 * opacity])
    path = write_tiff(tmp_path, scale_samples(bands), photometric="minisblack", extrasamples=[alpha_type])
    np.testing.assert_allclose(read_image(path, SIZE)[..., 1], gray * opacity + 255 * (1 - opacity), atol=1)


def test_a_min_is_white_tiff_in_a_zip_file_is_inverted(tmp_path):
    path = write_tiff(tmp_path, scale_samples(EXPECTED[..., 0]), photometric="miniswhite", bitspersample=12)
    with zipfile.ZipFile(tmp_path / "export.zip", "w") as archive:
        archive.write(path, "image.tif")
    actual = read_image(str(tmp_path / "export.zip" / "image.tif"), SIZE)
    np.testing.assert_array_equal(actual[..., 2], 255 - EXPECTED[..., 0])


def test_truncated_and_unsupported_files_are_image_errors(tmp_path):
    tifffile.imwrite(tiff := io.BytesIO(), scale_samples(EXPECTED, 1, "f4"), photometric="rgb")
    tifffile.imwrite(complex_tiff := io.BytesIO(), EXPECTED[..., 0].astype(np.complex64))
    png = imagecodecs.png_encode(scale_samples(EXPECTED))
    for content in (png[:-500], tiff.getvalue()[:-500], tiff.getvalue()[:6], complex_tiff.getvalue()):
        (path := tmp_path / "image").write_bytes(content)
        with pytest.raises(ImageError, match="cannot be read as an image"):
            read_image(str(path), SIZE)


def test_a_tiff_above_the_decoded_size_limit_is_rejected_from_its_header(tmp_path, monkeypatch):
    monkeypatch.setattr("cucssod.data.samples.MAX_DECODED_BYTES", 24 * 40 * 3 * 4 - 1)
    with pytest.raises(ImageError, match="3 bands of 32 bits exceed the limit"):
        check_size(write_tiff(tmp_path, scale_samples(EXPECTED, 1, "f4"), photometric="rgb"), SIZE)


def test_a_mask_with_16_bit_colour_is_refused_and_not_truncated_to_background(tmp_path):
    (path := tmp_path / "mask.png").write_bytes(imagecodecs.png_encode(np.ones((4, 6, 3), np.uint16)))
    with pytest.raises(ImageError, match="8-bit PNG"):
        decode_mask(str(path), {})
