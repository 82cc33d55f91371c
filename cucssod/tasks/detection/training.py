"""The training set-up of a detector."""

import logging
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from cucssod.data.dataset import Annotations, Dataset
from cucssod.inference.calibration import calibrate_scores
from cucssod.inference.detection import CAPACITY_FRACTION
from cucssod.inference.model_file import DetectorMetadata, load_detector, save_model
from cucssod.loading.settings import ViewSettings
from cucssod.loading.tiling import build_covering_tiles, estimate_object_count, tile_dense_scenes
from cucssod.methods.settings.detection import CucInRoundsSettings, DetectionRunSettings
from cucssod.methods.supervised import Supervised
from cucssod.metrics.bootstrap import Difference, bootstrap_map_difference
from cucssod.metrics.coco import score_boxes
from cucssod.metrics.detection_limit import COCO_MAX_DETECTIONS
from cucssod.models.base import Detector
from cucssod.models.build import build_detector
from cucssod.models.settings import DetectorSettings
from cucssod.models.transformers.model import TransformersDetector
from cucssod.report.evaluation import Evaluation, describe_evaluation
from cucssod.runs.external_teacher import load_external_teacher
from cucssod.runs.initialization import initialize_detector, initialize_pretrained_detector
from cucssod.runs.model_selection import select_model
from cucssod.runs.training_data import build_training_data
from cucssod.tasks.detection.predictor import detect_objects
from cucssod.tasks.training import TrainingJob, TrainingSetup

log = logging.getLogger(__name__)


class DetectionTrainingJob(TrainingJob[Annotations]):
    baseline_method = Supervised
    settings: DetectionRunSettings

    def prepare_training(self, *, resuming: bool) -> TrainingSetup:
        select = partial(select_model, self.settings, self.labeled, self.weights, self.init, self.hardware)
        self.settings = self.hardware.processes.run_on_main_process(select)  # which config.toml then stores
        run, names = self.settings, self.labeled.class_names
        if resuming:
            student = build_detector(run.model, len(names))
        elif run.model.transformers.name:
            student = initialize_pretrained_detector(run.model, names, self.weights, self.init)
            self.settings = run = run.model_copy(update={"model": student.settings})
        else:
            student = initialize_detector(run.model, names, self.weights, self.init)
        if isinstance(student, TransformersDetector):
            run = run.model_copy(update={"views": _resolve_views(run.views, student)})
        run = run.resolve_auto_size(self.labeled)
        views = tile_dense_scenes(self.labeled, run.views, CAPACITY_FRACTION * student.max_object_capacity)
        data = build_training_data(self.datasets, self.audit, views)
        if isinstance(run, CucInRoundsSettings) and run.rounds.teacher:
            load_teacher = cache(partial(load_external_teacher, Path(run.rounds.teacher), self.labeled.classes, views))
            data = replace(data, load_teacher=load_teacher)
            if not resuming:
                load_teacher()  # an unsuitable teacher is rejected before any work
        # Inference raises the limits further for a denser image.
        student.settings = model = run.model.with_object_capacity(estimate_object_count(data.labeled))
        cause = (
            "The objects are small" if views == run.views else "The scenes have more objects than the model has queries"
        )
        remarks = f" {cause}, so images are cut into tiles of {views.tile} pixels." * bool(views.tile)
        remarks += f" The encoder is {model.encoder.name}." * (model.encoder.enabled is True)
        remarks += f" An image may have {model.detections.limit} detections." * (
            model.detections.limit > COCO_MAX_DETECTIONS
        )
        images = len(build_covering_tiles(self.val, views) if self.val and views.tile else self.val or ())
        learner = self.method(run.model_copy(update={"model": model, "views": views}), student)
        return TrainingSetup(learner, data, views, images, remarks)

    def evaluate_model(
        self, model: Detector, settings: DetectionRunSettings, val: Dataset
    ) -> tuple[dict[str, float], Annotations]:
        # An unreadable validation image lowers every model's score equally, so it does not end the run.
        predictions, errors = detect_objects(model, val, settings.views, self.hardware)
        for message in errors.values():
            log.warning(f"Counted as missed: {message}")
        scores = score_boxes(val, predictions)
        return {"map": scores.map, "map_50": scores.map_50}, predictions

    def save_model_file(self, learner: Supervised, path: Path, model: Detector, role: str, step: int) -> None:
        refiner, fields = learner.get_trained_refiner(), self.describe_model(learner, role, step)
        fields["model"] = _remove_local_paths(fields["model"])
        metadata = DetectorMetadata(**fields, refiner=refiner.settings if refiner else None)
        save_model(path, model, metadata, refiner)

    def finalize_model_file(self, learner: Supervised) -> None:
        if learner.get_trained_refiner():
            detector, metadata = load_detector(self.directory.model)
            detector.refiner = None
            self.save_model_file(learner, self.directory.model, detector, metadata.role, metadata.step)
        if isinstance(learner.student, TransformersDetector):
            detector, metadata = load_detector(self.directory.model)
            # The scores on the training images are too high, so those are the last resort.
            images = (self.val,) if self.val else (self.unlabeled or self.labeled, self.labeled)
            with self.hardware.autocast():
                settings = calibrate_scores(detector.to(self.hardware.device), metadata.views, *images)
            save_model(self.directory.model, detector, metadata.model_copy(update={"model": settings}))

    def load_model_file(self, path: Path) -> tuple[Detector, DetectorMetadata]:
        return load_detector(path)

    def describe_predictions(self, val: Dataset, predictions: Annotations) -> Evaluation:
        return describe_evaluation(val, predictions, score_boxes(val, predictions))

    def compute_difference(self, val: Dataset, first: Annotations, second: Annotations) -> Difference:
        return bootstrap_map_difference(val, first, second)


def _remove_local_paths(settings: DetectorSettings) -> DetectorSettings:
    """Return `settings` for a model file, which may be shared."""
    name = settings.transformers.name
    name = Path(name).resolve().name if name and (Path(name).is_absolute() or Path(name).is_dir()) else name
    encoder = settings.encoder.model_copy(update={"weights": ""})
    transformers = settings.transformers.model_copy(update={"name": name})
    return settings.model_copy(update={"encoder": encoder, "transformers": transformers})


def _resolve_views(views: ViewSettings, detector: TransformersDetector) -> ViewSettings:
    """Return `views` with the detector's way of resizing, and with an automatic size that is not below its own."""
    definition, (min_size, max_size) = detector.definition, views.auto_sizes
    auto_sizes = (min(max(min_size, definition.size[0]), max_size), max_size)
    return views.model_copy(
        update={"auto_sizes": auto_sizes} | ({"resize": "square"} if definition.resize == "square" else {})
    )
