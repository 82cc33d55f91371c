"""The segmenter that `load` returns, and its results."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cucssod.data.dataset import Dataset
from cucssod.engine.device import open_device_context
from cucssod.inference.image_inputs import ImageLike, ImageSource, predict_images
from cucssod.inference.segmentation import SegmentationPrediction
from cucssod.report.drawing import draw_mask
from cucssod.tasks import inference
from cucssod.tasks.image_result import ImageResult
from cucssod.tasks.segmentation.predictor import SegmenterRunner


@dataclass(frozen=True, eq=False)
class SegmentationResult(ImageResult):
    """The prediction for one image, as arrays [height, width] of the upright image."""

    mask: np.ndarray  # uint8 indices into `classes`
    classes: list[str]
    confidence: np.ndarray
    uncertainty: np.ndarray  # CUC

    @property
    def class_ids(self) -> np.ndarray:
        """The values that occur in `mask`, in ascending order."""
        return np.flatnonzero(np.bincount(self.mask.ravel()))

    @property
    def names(self) -> list[str]:
        """The names of `class_ids`."""
        return [self.classes[class_id] for class_id in self.class_ids]

    def _draw_prediction(self, image: Image.Image, scale: float) -> Image.Image:
        return draw_mask(image, self.mask, dict(zip(self.class_ids.tolist(), self.names, strict=True)))


class SegmentationPredictor:
    def __init__(self, run: Path, device: str, precision: str) -> None:
        with open_device_context(device, precision, alone=True) as hardware:
            self._model, self._metadata = SegmenterRunner.from_run(run, hardware)
        self.classes = self._metadata.class_names

    def __call__(self, image: ImageLike | Iterable[ImageLike]) -> Any:
        """Return the `SegmentationResult` of a path, a Pillow image, an array or a tensor, or a list for a batch.

        A batch is an iterable of images, or an array or tensor with 4 dimensions.
        """
        return predict_images(image, self._predict_chunk)

    def _predict_chunk(self, dataset: Dataset, sources: list[ImageSource]) -> list[SegmentationResult]:
        predictions: list[SegmentationPrediction] = []
        infer = self._model.build_shard_function(predictions.append, self._metadata.rule.dropout, 0)
        with self._model.hardware.fork_random_state():
            inference.run_inference(infer, dataset, self._model.hardware, None)
        predictions.sort(key=lambda prediction: prediction.row)
        return [
            SegmentationResult(item.labels, self.classes, item.confidence, item.uncertainty, _source=source)
            for item, source in zip(predictions, sources, strict=True)
        ]
