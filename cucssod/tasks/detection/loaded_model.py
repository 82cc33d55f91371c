"""The detector that `load` returns, and its results."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cucssod.data.dataset import Annotations, Dataset
from cucssod.engine.device import open_device_context
from cucssod.inference.image_inputs import ImageLike, ImageSource, predict_images
from cucssod.report.drawing import draw_boxes
from cucssod.tasks import inference
from cucssod.tasks.detection.predictor import detect_objects, open_detector
from cucssod.tasks.image_result import ImageResult


@dataclass(frozen=True, eq=False)
class DetectionResult(ImageResult):
    """The N detections in one image, by descending score."""

    boxes: np.ndarray  # [N, 4] x0, y0, x1, y1 in the upright image's pixels
    names: list[str]
    scores: np.ndarray  # [N]
    uncertainties: np.ndarray  # [N] CUC
    box_uncertainties: np.ndarray  # [N] jitter
    class_ids: np.ndarray  # [N] indices into the model's `classes`
    category_ids: np.ndarray  # [N] the ids of those classes in the training labels

    def __len__(self) -> int:
        return len(self.names)

    def _draw_prediction(self, image: Image.Image, scale: float) -> Image.Image:
        return draw_boxes(image, self.boxes * scale, self.class_ids, self.names, self.scores)


class DetectionPredictor:
    def __init__(self, run: Path, device: str, precision: str) -> None:
        with open_device_context(device, precision, alone=True) as self._hardware:
            self._model, self._metadata = open_detector(run, self._hardware)
        self.classes = self._metadata.class_names
        self.category_ids = [category.id for category in self._metadata.classes]

    def __call__(self, image: ImageLike | Iterable[ImageLike], min_score: float = 0.5) -> Any:
        """Return the `DetectionResult` of a path, a Pillow image, an array or a tensor, or a list of them for a batch.

        A batch is an iterable of images, or an array or tensor with 4 dimensions.
        """
        inference.check_min_score(min_score)
        rule = self._metadata.rule.with_candidate_threshold(min_score)

        def predict_chunk(dataset: Dataset, sources: list[ImageSource]) -> list[DetectionResult]:
            with self._hardware.fork_random_state():
                boxes, _ = detect_objects(self._model, dataset, self._metadata.views, self._hardware, rule)
            dataset = replace(dataset, boxes=boxes)
            return [self._create_result(dataset.get_image_boxes(index), source) for index, source in enumerate(sources)]

        return predict_images(image, predict_chunk)

    def _create_result(self, boxes: Annotations, source: ImageSource) -> DetectionResult:
        return DetectionResult(
            boxes=boxes.xyxy,
            names=[self.classes[label] for label in boxes.label],
            scores=boxes.score,
            uncertainties=boxes.uncertainty,
            box_uncertainties=boxes.box_uncertainty,
            class_ids=boxes.label,
            category_ids=np.array(self.category_ids)[boxes.label],
            _source=source,
        )
