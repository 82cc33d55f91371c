"""The `eval` command for masks. Scoring files does not import torch."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

from cucssod.data.align import match_images
from cucssod.data.dataset import Dataset, merge_class_lists
from cucssod.data.formats.yolo_predictions import is_yolo_predictions
from cucssod.data.read import read_labeled
from cucssod.errors import InputError
from cucssod.files import as_paths
from cucssod.metrics.coco import align_ground_truth_classes, check_shared_classes
from cucssod.metrics.iou import IouAccumulator, MaskScores
from cucssod.report.mask_evaluation import describe_masks
from cucssod.tasks.evaluator import EvalOptions, Evaluator

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MaskEvalResult(MaskScores):
    metric: ClassVar[str] = "miou"
    images: int
    precision: float  # of the pixels that have a label. In pseudo-labels some have none, and count as wrong elsewhere
    training_images: int = 0  # of `images`: those that the model was trained on, and their near-duplicates
    unseen_score: float | None = None  # the mIoU on the others; None if there is no such overlap, or no other image


class SegmentationEvaluator(Evaluator):
    def __init__(self, options: EvalOptions, unfiltered: Dataset) -> None:
        if options.metric == "miss-rate":
            raise InputError(f"--metric miss-rate is for boxes, and {options.data} has masks. Omit it.")
        super().__init__(options, unfiltered)

    def score_predictions(self, source: Path, is_model: bool) -> MaskEvalResult:
        if not is_model:
            predictions = self._read_predictions(source)
            ground_truth, overlaps = _compare_masks(predictions, self.ground_truth)
        elif next(source.glob("*.png"), None) and not (source / "config.toml").exists():
            raise InputError(
                f"{source} does not say which images its masks are of. Give a .txt list with an image and its mask on "
                "each line, or a directory that `predict` wrote."
            )
        else:
            ground_truth, overlaps = _compare_model(source, self.locate_images(), self.options)
        if self.page:
            self.evaluations[str(source)] = describe_masks(self.find_image_files(ground_truth), overlaps)
        scores = overlaps.compute_scores(ground_truth.class_names)
        result = MaskEvalResult(**vars(scores), images=len(ground_truth), precision=overlaps.precision)
        if not is_model:
            return result
        return self.add_unseen_score(
            result, source, ground_truth, lambda keep: float(overlaps.compute_mean_ious(keep[None])[0])
        )

    def _read_predictions(self, source: Path) -> Dataset:
        if is_yolo_predictions(source):
            return self.read_text_predictions(source)
        directories = as_paths(self.options.images)
        return read_labeled(source, "val", directories, self.options.classes, task="segmentation")


def _compare_model(run: Path, ground_truth: Dataset, options: EvalOptions) -> tuple[Dataset, IouAccumulator]:
    # Imported here, so that scoring files does not import torch.
    from cucssod.engine.device import open_device_context
    from cucssod.tasks.inference import require_all_images
    from cucssod.tasks.segmentation.predictor import SegmenterRunner

    with open_device_context(options.device, options.precision) as hardware:
        model, _ = SegmenterRunner.from_run(run, hardware, options.classes)
        ground_truth = align_ground_truth_classes(ground_truth, model.classes, "the model")
        return ground_truth, require_all_images(model.count_overlaps(ground_truth, options.advance))


def _compare_masks(predictions: Dataset, ground_truth: Dataset) -> tuple[Dataset, IouAccumulator]:
    """Compare the masks of the images that both datasets list."""
    check_shared_classes(ground_truth, predictions.classes, str(predictions.source))
    table = match_images(predictions, ground_truth)
    all_classes = merge_class_lists(ground_truth.classes, predictions.classes)
    if not len(indices := np.flatnonzero(table >= 0)) == len(predictions) == len(ground_truth):
        log.info(f"Scoring the {len(indices)} images that both list, of {len(predictions)} and {len(ground_truth)}.")
    predictions = predictions.select_images(indices).with_classes(all_classes)
    ground_truth = ground_truth.select_images(table[indices]).with_classes(all_classes)
    overlaps = IouAccumulator(len(ground_truth), len(all_classes))
    for index in range(len(ground_truth)):
        overlaps.add_image(index, ground_truth.read_mask(index), predictions.read_mask(index))
    return ground_truth, overlaps
