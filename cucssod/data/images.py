"""Decoding image files in the coordinate frame of their labels."""

import logging
import struct
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from cucssod.archives import open_file
from cucssod.data.samples import TiffHeader, convert_samples, decode_samples, needs_sample_decoder
from cucssod.errors import InputError

MAX_PIXELS = 250_000_000  # a phone's largest photos have 200 million
MAX_FILE_BYTES = 2**30  # for an image in a zip file, which is extracted into memory
# Pillow detects the format from the content, and runs external programs for some other formats.
FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "AVIF")
if Image.MAX_IMAGE_PIXELS:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # `open_image` enforces MAX_PIXELS
# Without a handler, Python prints what these libraries log about files that decode correctly or get an ImageError.
for library in ("PIL", "imagecodecs"):
    logging.getLogger(library).addHandler(logging.NullHandler())


class ImageError(InputError):
    """An image file cannot be used."""


class ImageSizeError(ImageError):
    """The size of an image differs from the size in its labels."""


@contextmanager
def open_image(path: str) -> Iterator[Image.Image]:
    try:
        with open_file(path, MAX_FILE_BYTES) as file, _parse_header(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except ImageError:
        raise
    except Image.DecompressionBombError:
        raise ImageError(f"{path} has more than {MAX_PIXELS:,} pixels, which is the limit. Tile it.") from None
    except Image.UnidentifiedImageError:
        raise ImageError(f"{path} cannot be read as an image ({', '.join(FORMATS)}). Replace or remove it.") from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, struct.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ImageError(f"{path} cannot be read as an image ({cause}). Replace or remove it.") from None


def _parse_header(file: IO[bytes]) -> Image.Image:
    try:
        return Image.open(file, formats=FORMATS)
    except Image.UnidentifiedImageError:
        file.seek(0)
        if file.read(4) not in TiffImagePlugin.PREFIXES:
            raise
        return TiffHeader(file)


def _get_upright_size(image: Image.Image) -> tuple[int, int]:
    # Pillow has already rotated a TIFF's size. PNG's getexif override would decode the pixels to find the tag.
    orientation = 1 if image.format == "TIFF" else Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    return image.size[::-1] if orientation in (5, 6, 7, 8) else image.size


def _is_upright(image: Image.Image, path: str, size: tuple[int, ...]) -> bool:
    """Return whether labels of `size` refer to the image after EXIF rotation, and not to the stored pixels."""
    upright_size = _get_upright_size(image)
    if size not in (upright_size, image.size):
        raise ImageSizeError(
            f"{path} is {upright_size[0]} x {upright_size[1]}, but its labels say {size[0]} x {size[1]}, so boxes "
            "would miss their objects. Use the images that were labeled, or correct the sizes and boxes."
        )
    return size == upright_size


def read_size(path: str) -> tuple[int, int]:
    """Return the width and height after EXIF rotation, reading only the header."""
    with open_image(path) as image:
        return _get_upright_size(image)


def check_size(path: str, size: Sequence[int]) -> None:
    with open_image(path) as image:
        _is_upright(image, path, tuple(size))


def read_image(path: str, size: Sequence[int], scale: float = 1.0) -> np.ndarray:
    """Return RGB [h, w, 3] uint8 in the coordinate frame of `size` (width, height).

    A JPEG may be downscaled to no less than `scale`, which decodes faster.
    """
    with open_image(path) as image:
        is_upright = _is_upright(image, path, tuple(size))
        if needs_sample_decoder(image):
            image = _decode_with_orientation(image)
        image.draft(None, (max(1, round(image.width * scale)), max(1, round(image.height * scale))))
        if is_upright:
            ImageOps.exif_transpose(image, in_place=True)
        return to_rgb(image)


def _decode_with_orientation(image: Image.Image) -> Image.Image:
    """Return the samples of `image` as an 8-bit RGB image that has the same EXIF orientation."""
    tags = getattr(image, "tag_v2", None) or Image.Image.getexif(image)
    decoded = Image.fromarray(decode_samples(image))
    decoded.getexif()[ExifTags.Base.Orientation] = tags.get(ExifTags.Base.Orientation, 1)
    return decoded


def to_rgb(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        return convert_samples(np.asarray(image)[..., None])
    if image.has_transparency_data:
        # The color of a transparent pixel is arbitrary, and the annotator saw a blank background.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def rotate_boxes_upright(path: str, size: Sequence[int], xywh: np.ndarray) -> tuple[Sequence[int], np.ndarray]:
    """Return the size and the boxes after EXIF rotation, given `xywh` [N, 4] in the frame of `size`."""
    with open_image(path) as image:
        if _is_upright(image, path, tuple(size)):
            return size, xywh
        orientation = Image.Image.getexif(image)[ExifTags.Base.Orientation]
    rotated = xywh[:, [1, 0, 3, 2]]
    for axis, is_flipped in enumerate((orientation in (6, 7), orientation in (7, 8))):
        if is_flipped:
            rotated[:, axis] = size[1 - axis] - rotated[:, axis] - rotated[:, axis + 2]
    return size[::-1], rotated


def rotate_mask_upright(path: str, labels: np.ndarray) -> np.ndarray:
    """Return the mask `labels` [h, w] of an image after EXIF rotation. It may be of the stored pixels."""
    with open_image(path) as image:
        if _is_upright(image, path, labels.shape[::-1]):
            return labels
        orientation = Image.Image.getexif(image)[ExifTags.Base.Orientation]
    return labels.T[:: -1 if orientation in (7, 8) else 1, :: -1 if orientation in (6, 7) else 1]
