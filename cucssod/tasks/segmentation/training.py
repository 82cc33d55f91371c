"""The training set-up of a segmenter."""

import logging
from pathlib import Path

from cucssod.data.dataset import Dataset
from cucssod.errors import InputError
from cucssod.inference.model_file import SegmenterMetadata, load_segmenter, save_model
from cucssod.loading.crop_settings import CropSettings
from cucssod.methods.base import TrainingData
from cucssod.methods.segmentation.supervised import SupervisedSegmentation
from cucssod.methods.settings.segmentation import FixMatchSettings, SegmentationSettings
from cucssod.metrics.bootstrap import Difference, bootstrap_difference
from cucssod.metrics.iou import IouAccumulator
from cucssod.models.segmenter import Segmenter
from cucssod.report.mask_evaluation import MaskEvaluation, describe_masks
from cucssod.runs.initialization import initialize_segmenter
from cucssod.tasks.segmentation.predictor import SegmenterRunner
from cucssod.tasks.training import TrainingJob, TrainingSetup

log = logging.getLogger(__name__)


class SegmentationTrainingJob(TrainingJob[IouAccumulator]):
    baseline_method = SupervisedSegmentation
    settings: SegmentationSettings

    def prepare_training(self, *, resuming: bool) -> TrainingSetup:
        labeled, model = self.labeled, self.settings.model
        present_classes = [name for name, count in zip(labeled.class_names, labeled.class_counts, strict=True) if count]
        if len(present_classes) < 2:
            raise InputError(
                f"The masks of {labeled.source} show only the class {present_classes[0]}, but two are needed. "
                "Check their values with `cucssod check`. 255 marks unlabelled pixels unless a class list names it."
            )
        if absent_classes := [name for name in labeled.class_names if name not in present_classes]:
            log.warning(
                f"No labelled mask shows these classes, so they cannot be learned: {', '.join(absent_classes[:20])}."
            )
        views = self.settings.views.resolve_auto_size(labeled)
        self._check_batch_norm(views)
        if resuming:
            student = Segmenter(model, len(labeled.classes))
        else:
            student = initialize_segmenter(model, labeled.class_names, self.weights, self.init)
        remarks = f" {model.architecture} trains on crops of {views.window[0]} x {views.window[1]}"
        remarks += ", and predicts in sliding windows." if views.needs_sliding_window(int(views.size)) else "."
        remarks += " Flips are off, since a class has a left or right side." * (views.flip != self.settings.views.flip)
        learner = self.method(self.settings.model_copy(update={"views": views}), student)
        data = TrainingData(labeled, self.unlabeled, processes=self.hardware.processes.count)
        return TrainingSetup(learner, data, views.to_view_settings(), len(self.val or ()), remarks)

    def _check_batch_norm(self, views: CropSettings) -> None:
        run, side = self.settings, max(views.window)
        passes: list[tuple[str, int, float]] = [("labeled", side, run.batch.labeled)]
        if isinstance(run, FixMatchSettings):
            passes += [("labeled", side, run.batch.labeled * run.pseudo.labeled_share)]
            passes += [("unlabeled", round(side * views.shrink), run.batch.unlabeled)] * (views.shrink < 1)
        for name, pixels, images in passes:
            if pixels <= 32 and images <= self.hardware.processes.count:
                raise InputError(
                    f"One crop of {pixels} pixels leaves batch norm a single value. Raise --size or batch.{name}."
                )

    def evaluate_model(
        self, model: Segmenter, settings: SegmentationSettings, val: Dataset
    ) -> tuple[dict[str, float], IouAccumulator]:
        runner = SegmenterRunner(model, settings.views, self.hardware, self.labeled.classes)
        overlaps, errors = runner.count_overlaps(val)
        for message in errors.values():
            log.warning(f"Counted as missed: {message}")
        return {"miou": overlaps.compute_scores(val.class_names).miou}, overlaps

    def save_model_file(
        self, learner: SupervisedSegmentation, path: Path, model: Segmenter, role: str, step: int
    ) -> None:
        save_model(path, model, SegmenterMetadata(**self.describe_model(learner, role, step)))

    def load_model_file(self, path: Path) -> tuple[Segmenter, SegmenterMetadata]:
        return load_segmenter(path)

    def describe_predictions(self, val: Dataset, predictions: IouAccumulator) -> MaskEvaluation:
        return describe_masks(val, predictions)

    def compute_difference(self, val: Dataset, first: IouAccumulator, second: IouAccumulator) -> Difference:
        return bootstrap_difference(
            len(val), lambda weights: first.compute_mean_ious(weights) - second.compute_mean_ious(weights)
        )
