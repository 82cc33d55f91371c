"""The base class of the results of a loaded model, which draws them and shows them in a notebook."""

import io
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from PIL import Image

from cucssod.inference.image_inputs import ImageSource, read_source_pixels

MIN_NOTEBOOK_SIDE, MAX_NOTEBOOK_SIDE = 480, 960


@dataclass(frozen=True, eq=False)
class ImageResult(ABC):
    _source: ImageSource = field(repr=False, kw_only=True)

    @abstractmethod
    def _draw_prediction(self, image: Image.Image, scale: float) -> Image.Image:
        """Return `image`, which is the source resized by `scale`, with the prediction drawn on it."""

    def plot(self) -> Image.Image:
        """Return the image at its own size with the prediction drawn on it. An image file is read again."""
        return self._draw_prediction(Image.fromarray(read_source_pixels(self._source)), 1)

    def _repr_png_(self) -> bytes:
        """Return the drawing that a notebook shows. Its size keeps the names legible and the notebook small."""
        image = Image.fromarray(read_source_pixels(self._source))
        scale = min(max(MIN_NOTEBOOK_SIDE, *image.size), MAX_NOTEBOOK_SIDE) / max(image.size)
        image = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))))
        self._draw_prediction(image, scale).save(file := io.BytesIO(), "png", compress_level=3)
        return file.getvalue()
