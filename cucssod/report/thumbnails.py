"""Thumbnails for pages. Boxes are overlaid in SVG, so that names in any script remain text."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from PIL import Image

from cucssod.data.dataset import Dataset
from cucssod.data.images import ImageError, read_image
from cucssod.data.names import get_base_name
from cucssod.report.overlays import blend_overlay

CROP_SIDE, FULL_IMAGE_SIDE = 200, 400
CONTEXT_RATIO = 1.8  # the side of a crop divided by the longer side of its boxes


@dataclass(frozen=True)
class DrawnBox:
    xywh: Sequence[float]
    is_ground_truth: bool
    text: str = ""


@dataclass(frozen=True)
class ThumbnailSpec:
    image_index: int
    boxes: list[DrawnBox]
    caption: str
    is_full_image: bool = False  # otherwise the thumbnail is a square crop around `boxes`
    overlay: Image.Image | None = None  # covers the full image


@dataclass(frozen=True)
class Thumbnail:
    url: str
    size: tuple[int, int]
    boxes: list[DrawnBox]  # in thumbnail pixels
    caption: str
    file_name: str
    short_name: str


def render_thumbnails(dataset: Dataset, specs: Sequence[ThumbnailSpec]) -> list[Thumbnail]:
    """Return the thumbnails in the order of `specs`, omitting those whose image is missing or unreadable."""

    @lru_cache(1)
    def decode_image(image_index: int, scale: float) -> Image.Image:
        return Image.fromarray(read_image(dataset.paths[image_index], dataset.sizes[image_index].tolist(), scale))

    thumbnails = {}
    for index, spec in sorted(enumerate(specs), key=lambda entry: entry[1].image_index):
        size = dataset.sizes[spec.image_index]
        if not (dataset.paths and dataset.paths[spec.image_index] and size.all()):
            continue
        origin, crop_size = (np.zeros(2), size) if spec.is_full_image else compute_crop(spec.boxes, size)
        scale = (FULL_IMAGE_SIDE if spec.is_full_image else CROP_SIDE) / crop_size.max()
        try:
            image = decode_image(spec.image_index, min(1, 2.0 ** np.ceil(np.log2(scale))))
        except ImageError:
            continue
        window = (np.concatenate([origin, origin + crop_size]) * np.tile(image.size / size, 2)).clip(0, image.size * 2)
        crop = image.resize(tuple(np.maximum(1, crop_size * scale).round().astype(int).tolist()), box=tuple(window))
        crop = blend_overlay(crop, spec.overlay) if spec.overlay else crop
        offset = np.append(origin, [0, 0])
        boxes = [replace(box, xywh=((box.xywh - offset) * scale).round(1).tolist()) for box in spec.boxes]
        name = dataset.file_names[spec.image_index]
        thumbnails[index] = Thumbnail(encode_data_url(crop), crop.size, boxes, spec.caption, name, get_base_name(name))
    return [thumbnails[index] for index in sorted(thumbnails)]


def encode_data_url(image: Image.Image) -> str:
    image.save(file := io.BytesIO(), "jpeg", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(file.getvalue()).decode()


def compute_crop(boxes: Sequence[DrawnBox], image_size: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the origin and the size of a square crop around `boxes`, clipped to the image."""
    xywh = np.array([box.xywh for box in boxes])
    start, end = xywh[:, :2].min(axis=0), (xywh[:, :2] + xywh[:, 2:]).max(axis=0)
    crop_size = np.minimum(max(32, CONTEXT_RATIO * (end - start).max()), image_size)
    return ((start + end - crop_size) / 2).clip(0, image_size - crop_size), crop_size
