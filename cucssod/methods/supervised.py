"""Training a detector on the labeled images alone: the baseline, the burn-in, and the base of the other methods."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from cucssod.data.dataset import Dataset
from cucssod.engine.stage import LabelStage, Losses, Stage, Update
from cucssod.engine.state import TrainerState
from cucssod.errors import InputError
from cucssod.inference.detection import PseudoLabelThresholds
from cucssod.loading.batch import AugmentedBatch, collate_images
from cucssod.loading.loader import Batch, DataSource
from cucssod.loading.transforms import Augmenter
from cucssod.methods.base import Method, TrainingData
from cucssod.methods.pseudo_label_metrics import PseudoLabelEvaluator
from cucssod.methods.pseudo_labels import PseudoLabelSet, count_per_image
from cucssod.methods.settings.detection import DetectionRunSettings
from cucssod.models.base import Detector
from cucssod.models.build import get_detector_class
from cucssod.models.refiner import Refiner
from cucssod.ops.boxes import Boxes, join_images
from cucssod.structures import Targets

DEFAULT_SCORE_THRESHOLD = 0.7  # for `pseudolabel`, if the method has no teacher threshold or label refinement


class Supervised(Method):
    task = "detection"
    Settings: ClassVar[type[DetectionRunSettings]] = DetectionRunSettings
    detector_class: ClassVar[type[nn.Module]] = Detector  # a method whose paper is defined on RoIs narrows this
    settings: DetectionRunSettings
    student: Detector
    audit: PseudoLabelEvaluator | None = None  # for methods that label at each step

    def __init__(self, settings: DetectionRunSettings, student: Detector) -> None:
        self.check_detector(settings)
        super().__init__(settings, student)

    @classmethod
    def check_detector(cls, settings: DetectionRunSettings) -> None:
        """Raise InputError if this method cannot train the detector that `settings` name, or if they contradict it."""
        model = settings.model
        if not issubclass(get_detector_class(model.detector), cls.detector_class):
            raise InputError(
                f"--method {settings.method} needs {cls.detector_class.__name__} here, but model.detector="
                f"{model.detector!r}. Any detector works with supervised, stac and instant-teaching, and with "
                "soft-teacher-cuc if rounds.count > 0."
            )
        if (model.detector == "transformers") != bool(model.transformers.name):
            raise InputError(
                f"model.detector={model.detector!r} contradicts model.transformers.name={model.transformers.name!r}. "
                "Give --model NAME, and no --config with the settings of another detector."
            )
        if model.transformers.name and settings.views.marked_flip:
            raise InputError("views.marked_flip needs faster-rcnn. Set it to 0; views.flip gives plain flips.")

    def build_stages(self, data: TrainingData) -> list[Stage | LabelStage]:
        return [self.build_supervised_stage("supervised", 1, data)]

    def build_supervised_stage(self, name: str, budget_fraction: float, data: TrainingData) -> Stage:
        updates = [self.build_update(self.compute_supervised_losses)]
        return Stage(name, budget_fraction, self.build_streams(data), updates, models=["student"])

    def build_streams(
        self, data: TrainingData, unlabeled: Dataset | None = None, *, weak: bool = True
    ) -> dict[str, DataSource]:
        """Return the stream of labeled images and, with `unlabeled`, the stream of its strong and weak views."""
        batch, views = self.settings.batch, {"labeled": Augmenter.make_labeled_view}
        streams = {
            "labeled": DataSource(data.labeled, batch.labeled, views, is_paste_source=True, paste_into="labeled")
        }
        views = ({"weak": Augmenter.make_weak_view} if weak else {}) | {"strong": Augmenter.make_strong_view}
        if unlabeled:
            streams["unlabeled"] = DataSource(unlabeled, batch.unlabeled, views, paste_into="strong")
        return streams

    def build_update(
        self, compute_losses: Callable[[Batch], Losses], shared_statistics: Sequence[Tensor] = ()
    ) -> Update:
        """Return the update that trains the student on `compute_losses`."""
        backbone = nn.ModuleList(self.student.get_module_groups()["backbone"])
        class_parameters = list(map(self.student.get_parameter, self.student.get_class_parameters()))
        return Update(self.student, compute_losses, backbone, class_parameters, shared_statistics)

    def compute_supervised_losses(self, batch: Batch) -> Losses:
        targets = Targets.from_boxes(batch["labeled"].get_targets())
        return Losses(self.compute_student_losses(self.student(collate_images(batch["labeled"]), targets), targets))

    def compute_student_losses(self, outputs: Any, targets: Targets) -> dict[str, Tensor]:
        """Return the loss terms of the student's `outputs` on either labeled or unlabeled images."""
        return self.student.compute_losses(outputs, targets)

    def compute_joint_losses(
        self, labeled: AugmentedBatch, unlabeled: AugmentedBatch, pseudo_targets: Targets, unlabeled_weight: float
    ) -> dict[str, Tensor]:
        """Run the student once on both batches, and return the loss terms of each, normalized separately."""
        targets, labeled_count = join_images(Targets.from_boxes(labeled.get_targets()), pseudo_targets), len(labeled)
        outputs = self.student(collate_images(labeled, unlabeled), targets)
        unlabeled_losses = self.compute_student_losses(outputs[labeled_count:], targets[labeled_count:])
        labeled_losses = self.compute_student_losses(outputs[:labeled_count], targets[:labeled_count])
        return labeled_losses | self.scale_unlabeled_losses(unlabeled_weight, unlabeled_losses)

    def compute_offline_losses(self, batch: Batch, pseudo_labels: PseudoLabelSet) -> Losses:
        """Return the losses of a step whose strong views, if it has any, are drawn from `pseudo_labels.dataset`."""
        labeled, strong = batch["labeled"], batch.get("strong")
        used_count = strong.boxes_per_image if strong else 0
        metrics = {**pseudo_labels.metrics, "pseudo/used": used_count}
        if strong is None:
            return Losses(self.compute_supervised_losses(batch).terms, metrics)
        class_weights = 1 - strong.get_uncertainties() if pseudo_labels.weight_by_certainty else None
        targets = Targets.from_boxes(strong.get_targets(), class_weights)
        return Losses(self.compute_joint_losses(labeled, strong, targets, pseudo_labels.loss_weight), metrics)

    @torch.no_grad()
    def predict_pseudo_boxes(self, model: Detector, batch: Batch, threshold: float) -> tuple[Boxes, dict[str, Tensor]]:
        """Return the detections above `threshold` in the weak views, moved into the strong views, and their metrics."""
        weak, strong = batch["weak"], batch["strong"]
        detections = model.predict_boxes(model.extract_features(collate_images(weak)), threshold, training=True)
        metrics = self.audit.evaluate_batch(weak, detections) if self.audit else {}
        boxes = weak.transform_boxes(detections, to=strong)
        return strong.with_pasted(boxes), metrics | {"pseudo/used": count_per_image(boxes.mask)}

    def scale_unlabeled_losses(self, weight: float, losses: dict[str, Tensor]) -> dict[str, Tensor]:
        return {f"unlabeled_{name}": weight * loss for name, loss in losses.items()}

    def build_pseudo_label_thresholds(self) -> PseudoLabelThresholds:
        """Return the thresholds that `pseudolabel` applies to this run's detections."""
        return PseudoLabelThresholds(min_scores=[DEFAULT_SCORE_THRESHOLD] * self.student.num_classes)

    def build_score_thresholds(self, score: float) -> PseudoLabelThresholds:
        scores = [score] * self.student.num_classes
        return PseudoLabelThresholds(candidate_score=min(0.5, score), min_scores=scores, max_uncertainty=1)

    def get_trained_refiner(self) -> Refiner | None:
        """Return the crop classifier to save in the model file with the detector, if there is one."""
        return None

    def get_warnings(self, state: TrainerState) -> dict[str, str]:
        warnings = {}
        if empty_metrics := [name for name, total in state.totals.items() if name.startswith("pseudo/") and total == 0]:
            name = empty_metrics[0].removeprefix("pseudo/")
            cause = {"candidates": "No detection exceeded the candidate score", "used": "No box was confident enough"}
            best_score_text = (
                f"; the teacher's best score was {state.peaks['top_score']:.3f}" if "top_score" in state.peaks else ""
            )
            effect = "" if self.count_used_pseudo_labels(state) else " No pseudo-box was used."
            warnings["filter"] = (
                f"{cause.get(name, f'No pseudo-box has passed the {name} filter')}{best_score_text}.{effect} "
                "Train for longer, or relax that filter's threshold."
            )
        return warnings | super().get_warnings(state)
