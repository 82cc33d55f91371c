"""The inputs of the models that `load` returns: paths, Pillow images, arrays and tensors, alone or in batches."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from cucssod.data.dataset import Annotations
from cucssod.data.images import read_image, read_size, to_rgb
from cucssod.data.samples import convert_samples
from cucssod.errors import InputError
from cucssod.files import PathLike
from cucssod.loading.image_reader import InMemoryDataset

ImageLike = PathLike | Image.Image | np.ndarray | torch.Tensor
# An absolute path, or RGB pixels [h, w, 3] uint8. A result keeps the path of a file, because pixels would fill memory.
ImageSource = str | np.ndarray
CHANNEL_COUNTS = (1, 3, 4)
MAX_CHUNK_PIXELS = 100_000_000  # of the decoded images that are predicted together
MAX_OVERSHOOT = 0.25  # the fraction of the range by which bicubic resizing may exceed it
MAX_STANDARDIZED_VALUE = 4  # pixels that are normalized by a mean and a standard deviation stay below this


def predict_images[Result](
    images: ImageLike | Iterable[ImageLike],
    predict_chunk: Callable[[InMemoryDataset, list[ImageSource]], list[Result]],
) -> Result | list[Result]:
    """Return the result of one image, or a list of results for an iterable or a 4-dimensional array or tensor."""
    sources: Iterable[ImageSource]
    if isinstance(images, np.ndarray | torch.Tensor):
        is_batch = images.ndim == 4
        # The values of the whole batch determine their range, so that a dark image is scaled like the others.
        sources = _convert_array(images) if is_batch else [_create_source(images)]
    elif isinstance(images, Iterable) and not isinstance(images, str | bytes | Mapping):
        is_batch, sources = True, map(_create_source, images)
    else:
        is_batch, sources = False, [_create_source(images)]
    results = [result for chunk in _read_chunks(sources) for result in predict_chunk(*chunk)]
    return results if is_batch else results[0]


def read_source_pixels(source: ImageSource) -> np.ndarray:
    return read_image(source, read_size(source)) if isinstance(source, str) else source


def _read_chunks(sources: Iterable[ImageSource]) -> Iterator[tuple[InMemoryDataset, list[ImageSource]]]:
    chunk_sources, chunk_pixels, pixel_count = [], [], 0
    for source in sources:
        chunk_sources.append(source)
        chunk_pixels.append(pixels := read_source_pixels(source))
        pixel_count += pixels.size // 3
        if pixel_count >= MAX_CHUNK_PIXELS:
            yield _build_dataset(chunk_pixels), chunk_sources
            chunk_sources, chunk_pixels, pixel_count = [], [], 0
    if chunk_sources:
        yield _build_dataset(chunk_pixels), chunk_sources


def _build_dataset(images: list[np.ndarray]) -> InMemoryDataset:
    sizes, names = np.array([pixels.shape[1::-1] for pixels in images]), [""] * len(images)
    return InMemoryDataset(
        Path(), [], list(range(len(images))), names, sizes, Annotations.from_columns(), [], names, pixels=images
    )


def _create_source(image: object) -> ImageSource:
    """Return the source of one image. Pixels are copied, because the caller may reuse its buffer."""
    if isinstance(image, str | os.PathLike):
        return str(Path(image).absolute())
    if isinstance(image, Image.Image):
        return to_rgb(ImageOps.exif_transpose(image))
    if not isinstance(image, np.ndarray | torch.Tensor):
        raise InputError(f"An image is a path, a Pillow image, a NumPy array or a tensor, not {type(image).__name__}.")
    if image.ndim not in (2, 3):
        raise InputError(f"The shape {list(image.shape)} is not that of one image, which has 2 or 3 dimensions.")
    return next(_convert_array(image))


def _convert_array(images: np.ndarray | torch.Tensor) -> Iterator[np.ndarray]:
    """Yield RGB [h, w, 3] uint8 for an image with 2 or 3 dimensions, or for each image of a batch with 4."""
    shape, is_tensor = list(images.shape), isinstance(images, torch.Tensor)
    if isinstance(images, torch.Tensor):
        images = images.detach().cpu()
        images = (images.float() if images.is_floating_point() else images).numpy()
    batch = images[None, :, :, None] if images.ndim == 2 else images[None] if images.ndim == 3 else images
    if not len(batch):
        return
    fits_first, fits_last = len(shape) > 2 and batch.shape[1] in CHANNEL_COUNTS, batch.shape[3] in CHANNEL_COUNTS
    if not batch.size or not (fits_first or fits_last):
        raise InputError(
            f"The shape {shape} is not that of an image or a batch. Expected [height, width], or 1, 3 or 4 channels "
            "in [height, width, channels] or [channels, height, width]. A batch has 4 dimensions."
        )
    # If both layouts fit, the library's convention decides: channels first in torch, and last in NumPy.
    if fits_first and (is_tensor or not fits_last):
        batch = batch.transpose(0, 2, 3, 1)
    scale = None if batch.dtype in (np.uint8, np.uint16) else _infer_value_scale(batch)
    for pixels in batch:
        if scale is not None:
            pixels = (pixels.astype(np.float32) * scale).round().clip(0, 255).astype(np.uint8)
        if pixels.dtype == np.uint16:  # as a 16-bit file is read
            yield convert_samples(pixels[..., :3], pixels[..., 3] if pixels.shape[2] == 4 else None)
        else:
            yield to_rgb(Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels))


def _infer_value_scale(values: np.ndarray) -> int:
    """Return the factor that maps `values` to the range from 0 to 255."""
    expected = "Expected uint8, uint16, floats from 0 to 1, or numbers from 0 to 255."
    if values.dtype.kind not in "fiu":
        raise InputError(f"An image has the dtype {values.dtype}. {expected}")
    low, high, is_float = float(values.min()), float(values.max()), values.dtype.kind == "f"
    if is_float and low >= -MAX_OVERSHOOT and high <= 1 + MAX_OVERSHOOT:
        return 255
    if (
        is_float
        and high >= MAX_STANDARDIZED_VALUE
        and low >= -MAX_OVERSHOOT * high
        and high <= 255 * (1 + MAX_OVERSHOOT)
    ):
        return 1
    if not is_float and low >= 0 and high <= 255:
        return 1
    raise InputError(
        f"An image has {values.dtype} values from {low:.4g} to {high:.4g}. {expected} "
        "Do not normalize images by a mean and a standard deviation: the model does that."
    )
