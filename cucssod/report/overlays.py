"""Mask and heat-map overlays for images."""

from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

from cucssod.data.dataset import Dataset
from cucssod.data.images import read_image
from cucssod.data.masks import get_voc_palette

OPACITY = 170
MAX_HEAT_STD = 0.35  # the standard deviation of a probability at which a heat map saturates


def colorize_mask(labels: np.ndarray) -> Image.Image:
    """Return `labels` in the palette of the mask files. Class 0, background by convention, is transparent."""
    image = Image.fromarray(labels)
    image.putpalette(
        np.column_stack([get_voc_palette(), OPACITY * (np.arange(256) > 0)]).astype(np.uint8).tobytes(), "RGBA"
    )
    return image


def render_heat_map(uncertainty: np.ndarray) -> Image.Image:
    """Return a heat map of `uncertainty`. The colour scale is fixed, so that images are comparable."""
    image = Image.fromarray((np.sqrt(uncertainty.clip(0, MAX_HEAT_STD**2)) * (255 / MAX_HEAT_STD)).astype(np.uint8))
    image.putpalette(_build_heat_palette(), "RGBA")
    return image


@cache
def _build_heat_palette() -> bytes:
    """Return an RGBA palette from translucent black through red to yellow."""
    stops = np.array([[0, 0, 0, 90], [220, 30, 30, 160], [255, 240, 60, 200]])
    return (
        np.column_stack([np.interp(range(256), (0, 128, 255), column) for column in stops.T]).astype(np.uint8).tobytes()
    )


def blend_overlay(image: Image.Image, overlay: Image.Image) -> Image.Image:
    layer = overlay.resize(image.size, Image.Resampling.NEAREST).convert("RGBA")
    return Image.composite(layer.convert("RGB"), image, layer)


def write_overlay(path: Path, dataset: Dataset, image_index: int, overlay: Image.Image) -> None:
    """Write the image with `overlay` as a JPEG file. The write is not atomic: `path` must be in a scratch directory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(read_image(dataset.paths[image_index], dataset.sizes[image_index].tolist()))
    blend_overlay(image, overlay).save(path, "jpeg", quality=90)
