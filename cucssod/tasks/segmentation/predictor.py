"""Running a trained segmenter on a dataset."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from cucssod.data.dataset import Category, Dataset, with_others_as_background
from cucssod.data.images import ImageError
from cucssod.data.masks import IGNORE
from cucssod.data.read import check_class_names
from cucssod.engine.device import DeviceContext
from cucssod.inference.model_file import SegmenterMetadata, load_segmenter
from cucssod.inference.segmentation import SegmentationPrediction, predict_masks
from cucssod.loading.crop_settings import CropSettings
from cucssod.metrics.iou import IouAccumulator
from cucssod.models.segmenter import Segmenter
from cucssod.models.settings import DropoutSettings
from cucssod.runs.model_lookup import find_model_file
from cucssod.tasks import inference
from cucssod.tasks.inference import InferenceResult, ProgressCallback, ShardFunction

# A visitor reduces the prediction for an image to a row of the column "values".
Visitor = Callable[[SegmentationPrediction], np.ndarray | None]


@dataclass(frozen=True)
class SegmenterRunner:
    network: Segmenter
    views: CropSettings
    hardware: DeviceContext
    classes: list[Category]
    label_map: np.ndarray | None = None  # [C] the index in `classes` of each of the network's labels

    @staticmethod
    def from_run(
        run: Path, hardware: DeviceContext, class_names: Sequence[str] = ()
    ) -> tuple[SegmenterRunner, SegmenterMetadata]:
        """Load the segmenter of `run`. If `class_names` is not empty, all other classes become background."""
        network, metadata = load_segmenter(find_model_file(run))
        inference.log_model_metadata(run, metadata)
        names = check_class_names(class_names, metadata.class_names, str(run)) or metadata.class_names
        classes, label_map = with_others_as_background(metadata.classes, names)
        network, label_map = network.to(hardware.device), label_map.astype(np.uint8)
        return SegmenterRunner(network, metadata.views, hardware, classes, label_map), metadata

    @property
    def class_names(self) -> list[str]:
        return [category.name for category in self.classes]

    def build_shard_function(self, visitor: Visitor, dropout: DropoutSettings | None, seed: int) -> ShardFunction:
        """Return a function that segments a shard, and calls `visitor` on each prediction in the same process."""

        def infer_shard(chunk: Dataset, start: int, shard: slice, advance: ProgressCallback | None) -> InferenceResult:
            indices, values, errors = range(len(chunk))[shard], {}, {}

            def skip_image(index: int, error: ImageError) -> None:
                errors[index] = str(error)

            reseed = partial(self.hardware.seed_generators, seed)
            for prediction in predict_masks(self.network, chunk, self.views, indices, skip_image, dropout, reseed):
                labels = prediction.labels if self.label_map is None else self.label_map[prediction.labels]
                values[prediction.row] = visitor(replace(prediction, row=start + prediction.row, labels=labels))
                if advance:
                    advance(len(values) / len(indices))
            return {"image": np.array(list(values), int), "values": np.array(list(values.values()))}, errors

        return infer_shard

    def count_overlaps(
        self, ground_truth: Dataset, advance: ProgressCallback | None = None
    ) -> tuple[IouAccumulator, dict[int, str]]:
        """Compare the predictions with `ground_truth`, which has the model's classes.

        An unreadable image counts as missed, and its error message is returned.
        """
        overlaps = IouAccumulator(len(ground_truth), len(ground_truth.classes))

        def add_prediction(prediction: SegmentationPrediction) -> None:
            overlaps.add_image(prediction.row, ground_truth.read_mask(prediction.row), prediction.labels)

        infer = self.build_shard_function(add_prediction, None, 0)
        _, errors = inference.run_inference(infer, ground_truth, self.hardware, advance)
        overlaps = IouAccumulator.merge_shards(self.hardware.processes.gather(overlaps))
        for index in errors:
            overlaps.add_image(index, mask := ground_truth.read_mask(index), np.full_like(mask, IGNORE))
        return overlaps, errors
