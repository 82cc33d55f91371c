"""Self-training in rounds: the teacher labels the unlabeled images before each round, and not at each step.

That leaves time for test-time augmentation and label refinement, and lets copy-paste use the pseudo-labeled objects.
"""

import copy
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cucssod.data.dataset import Annotations, Dataset
from cucssod.engine.settings import OptimizerSettings
from cucssod.engine.stage import LabelStage, Stage
from cucssod.engine.state import TrainerState
from cucssod.errors import InputError
from cucssod.inference.calibration import calibrate_scores
from cucssod.inference.detection import PseudoLabelThresholds, unpad_detections
from cucssod.loading.loader import DataSource
from cucssod.loading.sampling import Sampler
from cucssod.loading.tiling import Tiles
from cucssod.methods.base import TrainingData
from cucssod.methods.cuc import add_cuc_threshold, build_cuc_filters
from cucssod.methods.ema import build_ema_groups, build_emad_groups, build_teacher_student_stage, create_frozen_copy
from cucssod.methods.label_refinement import BoxFeatures, LabelRefiner, fit_label_refiner
from cucssod.methods.pseudo_labels import Candidates, Filter, PseudoLabelSet, apply_filters, count_per_image
from cucssod.methods.settings.detection import SOFT_TEACHER_CUC_DEFAULTS, CucInRoundsSettings
from cucssod.methods.soft_teacher_cuc import SoftTeacherCUC
from cucssod.methods.supervised import DEFAULT_SCORE_THRESHOLD, Supervised
from cucssod.methods.thresholds import ClassThresholds, estimate_class_counts
from cucssod.methods.tta import MIN_SCORE, Columns, PseudoLabelGenerator, concat_columns, select_classes
from cucssod.models.base import Detector
from cucssod.ops.boxes import Boxes, gather_per_image
from cucssod.ops.nms import apply_batched_nms

log = logging.getLogger(__name__)
UNLABELED_TIME_FRACTION, LABELED_TIME_FRACTION = 0.25, 0.04  # of a timed run, for all rounds together
STEPS_PER_PREDICTION = 1  # with --steps, one image is labeled per this many steps
MAX_UNLABELED_IMAGES, MAX_LABELED_IMAGES = 20_000, 320  # per round
MAX_FITTED_BOXES = 20_000  # the label refinement is fitted on this many of the first predicted boxes
MIN_BURN_IN_EPOCHS = 8
ENCODER_PASSES = 3  # the encoder's cost for one image, in forward passes of the detector
TEACHER_PASSES = 2.5  # the same for the teacher's views of one unlabelled image
MIN_UNLABELED_RATIO = 0.25  # to the labeled images; fewer pseudo-labeled ones do not justify half of each step


class PerStepDelegate(SoftTeacherCUC):
    """Runs a `CucInRounds` that has no rounds: it trains that method's modules, and applies that method's filters."""

    def __init__(self, owner: CucInRounds) -> None:
        Supervised.__init__(self, owner.settings, owner.student)
        self.teacher, self.thresholds = owner.teacher, owner.thresholds  # type: ignore[assignment]
        self.owner_filters = owner.filters

    def filters(self, candidates: Candidates) -> list[Filter]:
        return self.owner_filters(candidates)


class CucInRounds(Supervised):
    """The default method. Without rounds, it delegates to the per-step teacher `SoftTeacherCUC`."""

    Settings = CucInRoundsSettings
    defaults = SOFT_TEACHER_CUC_DEFAULTS
    needs_unlabeled = True
    settings: CucInRoundsSettings
    skip_reason = ""  # the warning that explains why the latest round's pseudo-boxes are not used

    def __init__(self, settings: CucInRoundsSettings, student: Detector) -> None:
        super().__init__(settings, student)
        self.teacher = create_frozen_copy(student)
        # Only the per-step teacher uses the thresholds, but every checkpoint of this method contains them.
        self.thresholds = ClassThresholds(student.num_classes, settings.pseudo.class_share)
        rounds = settings.rounds
        self.round_count = 1 if rounds.teacher else rounds.count * (rounds.tiles or not settings.views.tile)
        # The linear probe would need the features of two models' boxes.
        encoder = "" if rounds.teacher else rounds.encoder
        own_weights = settings.model.encoder.weights if settings.model.encoder.name == encoder else ""
        weights = Path(path) if (path := rounds.encoder_weights or own_weights) else None
        self.label_generator = PseudoLabelGenerator(settings.views, settings.cuc, encoder, weights)

    @cached_property  # which, unlike an assignment, does not register the delegate as a submodule
    def delegate(self) -> PerStepDelegate | None:
        return None if self.round_count else PerStepDelegate(self)

    def check_start(self, *, trained: bool) -> None:
        if not self.round_count:
            return
        if not (trained or self.settings.teacher.burn_in or self.settings.rounds.teacher):
            raise InputError(
                "With teacher.burn_in=0, an untrained model would label the first round. "
                "Raise it, or start from a model with --init."
            )
        self.label_generator.prepare_encoder()

    def build_stages(self, data: TrainingData) -> list[Stage | LabelStage]:
        settings = self.settings
        burn_in = self.build_supervised_stage("burn-in", settings.teacher.burn_in, data)
        if settings.rounds.count and settings.rounds.after_steps and not settings.rounds.teacher:
            epoch_steps = MIN_BURN_IN_EPOCHS * len(data.labeled) // settings.batch.labeled
            burn_in = replace(burn_in, min_steps=max(settings.rounds.after_steps, epoch_steps))
        if self.delegate:
            return [burn_in, *self.delegate.build_stages(data)[1:]]
        stages: list[Stage | LabelStage] = [burn_in]
        for round_number in range(1, self.round_count + 1):
            stages += [*self.build_label_stages(data, round_number), self.build_training_stage(data, round_number)]
        return stages

    def build_label_stages(self, data: TrainingData, round_number: int) -> Iterator[LabelStage]:
        """Yield the stages that store a round's features of the labeled images and predictions for the others."""
        get_teacher = cache(partial(self._calibrate_teacher, self.teacher if round_number > 1 else self.student, data))
        image_budget = math.ceil(self.settings.budget.step_count / STEPS_PER_PREDICTION / self.round_count)
        extract_features = self.label_generator.extract_labeled_features
        predict_boxes, unlabeled = self.label_generator.predict_unlabeled_images, data.unlabeled_dataset
        if self.settings.rounds.teacher:
            predict_boxes = partial(self._predict_with_external_teacher, data)

        def predict_shard(predict: Callable[..., Columns], dataset: Dataset, image_indices: list[int]) -> Columns:
            return predict(get_teacher(), dataset, image_indices)

        for name, dataset, predict, max_images, time_fraction, teacher_passes in (
            ("labeled", data.reference, extract_features, MAX_LABELED_IMAGES, LABELED_TIME_FRACTION, 1),
            ("pool", unlabeled, predict_boxes, MAX_UNLABELED_IMAGES, UNLABELED_TIME_FRACTION, TEACHER_PASSES),
        ):
            image_count = min(image_budget or max_images, max_images)  # a timed run has no image budget
            stage = self.build_label_stage(
                f"{name}-{round_number}", dataset, partial(predict_shard, predict, dataset), image_count
            )
            forward_passes = teacher_passes + ENCODER_PASSES * bool(self.label_generator.encoder_name)
            stage = replace(stage, time_fraction=time_fraction / self.round_count, forward_passes=forward_passes)
            if isinstance(dataset, Tiles):  # the tiles of an image are consecutive, so that it is decoded once
                sampler = Sampler(dataset.sizes, 1, 1, (self.settings.seed, stage.name), dataset.source_indices)
                stage = replace(stage, image_indices=sampler.get_epoch_order(0)[:image_count])
            yield stage

    def _calibrate_teacher(self, teacher: Detector, data: TrainingData) -> Detector:
        """Return a pretrained detector with its scores on the scale of the thresholds, or else `teacher` itself."""
        if not (teacher.settings.transformers.name and len(images := data.reference)):
            return teacher
        images, calibrated = images.source_dataset if isinstance(images, Tiles) else images, copy.copy(teacher)
        calibrated.settings = calibrate_scores(teacher, self.settings.views, images)
        return calibrated

    def _predict_with_external_teacher(
        self, data: TrainingData, student: Detector, dataset: Dataset, image_indices: list[int]
    ) -> Columns:
        """Return the external teacher's boxes, and the boxes of `student` for the classes that the teacher lacks."""
        assert data.load_teacher is not None
        teacher = data.load_teacher()
        generator = replace(self.label_generator, views=teacher.views)
        columns = generator.predict_unlabeled_images(teacher.detector.to(student.device), dataset, image_indices)
        if not columns:  # no image was readable
            return columns
        columns = select_classes(columns, teacher.class_indices)
        if (is_unknown := teacher.class_indices < 0).any():
            own_columns = self.label_generator.predict_unlabeled_images(student, dataset, image_indices)
            own_columns = select_classes(own_columns, np.where(is_unknown, np.arange(len(is_unknown)), -1))
            return concat_columns([columns, own_columns]) | {"seen": columns["seen"]}
        return columns

    def build_training_stage(self, data: TrainingData, round_number: int) -> Stage:
        """Return the stage that trains on a round's pseudo-labels, which are loaded once, when it starts."""
        get_labels, emad = cache(partial(self.load_pseudo_labels, data, round_number)), self.settings.emad
        update = self.build_update(lambda batch: self.compute_offline_losses(batch, get_labels()))
        update = replace(update, optimizer=_halve_head_learning_rate(self.settings.optimizer))
        models = (self.teacher, self.student)
        groups = build_emad_groups(*models, emad) if emad.enabled else build_ema_groups(*models, statistics_momentum=0)
        stage = build_teacher_student_stage(self, lambda: self.build_round_streams(data, get_labels()), update, groups)
        return replace(stage, budget_fraction=stage.budget_fraction / self.round_count)

    def build_round_streams(self, data: TrainingData, pseudo_labels: PseudoLabelSet) -> dict[str, DataSource]:
        """Return the round's streams, in which copy-paste also takes objects from the pseudo-labeled images."""
        streams = self.build_streams(data, pseudo_labels.dataset, weak=False)
        is_paste_source = pseudo_labels.loss_weight > 0
        return {
            name: replace(stream, is_paste_source=stream.is_paste_source or is_paste_source)
            for name, stream in streams.items()
        }

    def filters(self, candidates: Candidates) -> list[Filter]:
        """Return the filters in the order of their metrics. In rounds, a box must pass all, and trains every loss."""
        if self.delegate:
            return SoftTeacherCUC.filters(self.delegate, candidates)
        threshold, penalty = self.settings.pseudo.class_score, self.settings.rounds.jitter_penalty
        is_certain = candidates.scores * compute_certainty(candidates, penalty) > threshold if penalty else True
        cuc_filters = [
            cuc._replace(keep=cuc.keep & is_certain) for cuc in build_cuc_filters(candidates, self.settings.cuc)
        ]
        return [Filter("class_score", candidates.scores > threshold), *cuc_filters]

    def load_pseudo_labels(self, data: TrainingData, round_number: int) -> PseudoLabelSet:
        """Return a round's pseudo-labels. Images without one are excluded, because they may have undetected objects."""
        boxes, image_indices, metrics = self._filter_stored_predictions(data, round_number)
        boxes, regions = boxes[boxes.accepted], boxes[~boxes.accepted].sort_by_image()
        metrics |= data.audit.evaluate_stored_boxes(boxes, image_indices) if data.audit else {}
        log.info(
            f"Round {round_number} found {len(boxes)} pseudo-boxes in {len(image_indices)} of "
            f"{len(data.unlabeled_dataset)} unlabelled images."
        )
        dataset = replace(data.unlabeled_dataset, classes=data.labeled.classes, boxes=boxes, ignore_regions=regions)
        dataset = dataset.select_subset(dataset.image_counts > 0)
        # Many labeled tiles show the same object, or none.
        labeled = data.labeled
        labeled_count = (
            min(len(labeled), len(labeled.source_dataset.boxes)) if isinstance(labeled, Tiles) else len(labeled)
        )
        self.skip_reason = ""
        if 0 < len(dataset) < MIN_UNLABELED_RATIO * labeled_count:
            self.skip_reason = (
                f"Only {len(dataset)} unlabelled images have pseudo-boxes, beside {labeled_count} labelled ones. "
                "They are not used, since the gain would not justify the time. Add more, or train for longer."
            )
            return PseudoLabelSet(None, 0, metrics)
        weight = self.settings.pseudo.weight * min(1, len(dataset) / labeled_count)
        return PseudoLabelSet(dataset, weight, metrics | {"stored_boxes": len(boxes)}, self.settings.cuc.weighted_loss)

    def _filter_stored_predictions(
        self, data: TrainingData, round_number: int
    ) -> tuple[Annotations, np.ndarray, dict[str, float]]:
        """Return the accepted and the ignored boxes, the indices of the predicted images, and the filters' metrics."""
        refine_labels, boxes, indices, shard_metrics = _fit_label_refiner(data, round_number), [], [], []
        rounds = self.settings.rounds
        for shard in _read_shards(data, f"pool-{round_number}"):
            candidates = _build_candidates(shard, refine_labels, self.settings.model.detections.nms_iou)
            masks, counts = apply_filters(candidates, self.filters(candidates), self.student.num_classes)
            is_accepted = torch.stack(list(masks.values())).all(0)
            used = candidates.where(is_accepted | (candidates.scores > rounds.ignore_score))
            counts["ignored"] = count_per_image(used.mask & ~is_accepted)
            measures = {"uncertainty": 1 - compute_certainty(used, rounds.jitter_penalty), "accepted": is_accepted}
            boxes.append(unpad_detections(used, shard["seen"].tolist(), **measures))
            indices.append(shard["seen"])
            shard_metrics.append({name: float(count) for name, count in counts.items()})
        data.check_unlabeled_indices(image_indices := np.concatenate([np.empty(0, int), *indices]))
        columns = {name: [metrics[name] for metrics in shard_metrics] for name in shard_metrics[0]}
        means = {name: float(np.average(values, weights=list(map(len, indices)))) for name, values in columns.items()}
        return Annotations.concatenate(boxes), image_indices, means | {"top_score": max(columns["top_score"])}

    def build_pseudo_label_thresholds(self) -> PseudoLabelThresholds:
        if self.delegate:
            return self.delegate.build_pseudo_label_thresholds()
        pseudo = self.settings.pseudo
        scores = [max(DEFAULT_SCORE_THRESHOLD, pseudo.class_score)] * self.student.num_classes
        rule = PseudoLabelThresholds(
            candidate_score=pseudo.candidate_score, min_scores=scores, jitter=self.settings.jitter
        )
        return add_cuc_threshold(rule, self.settings.cuc)

    def get_warnings(self, state: TrainerState) -> dict[str, str]:
        warnings = {"filter": self.skip_reason, "encoder": self.label_generator.encoder_warning}
        return super().get_warnings(state) | {topic: warning for topic, warning in warnings.items() if warning}


def compute_certainty(candidates: Candidates, jitter_penalty: float) -> Tensor:
    """Return [B, K] from 0 to 1. It falls with the variance under dropout, and with the box's spread over the views."""
    return (1 - candidates.uncertainty) * (-jitter_penalty * candidates.jitter).exp()


def _halve_head_learning_rate(optimizer: OptimizerSettings) -> OptimizerSettings:
    """Halve the learning rate, which suits the heads after the burn-in, but keep that of the backbone."""
    return optimizer.model_copy(update={"rate": optimizer.rate / 2, "backbone_rate": 2 * optimizer.backbone_rate})


def _fit_label_refiner(data: TrainingData, round_number: int) -> LabelRefiner:
    """Fit the label refinement on the round's labeled boxes and its first `MAX_FITTED_BOXES` predicted boxes."""
    num_classes, labeled, predicted = len(data.labeled.classes), list[BoxFeatures](), list[BoxFeatures]()
    for shard in _read_shards(data, f"labeled-{round_number}") if data.reference else ():
        labeled.append(_build_box_features(shard, F.one_hot(torch.from_numpy(shard["label"]), num_classes + 1)))
    for shard in _read_shards(data, f"pool-{round_number}"):
        predicted.append(_build_box_features(shard, shard["probabilities"]))
        if sum(len(boxes.features) for boxes in predicted) >= MAX_FITTED_BOXES:
            break
    counts = torch.from_numpy(estimate_class_counts((data.reference or data.labeled).class_counts)).float()
    return fit_label_refiner(
        _concat_box_features(labeled, num_classes), _concat_box_features(predicted, num_classes), counts
    )


def _build_candidates(shard: Columns, refine_labels: LabelRefiner, nms_iou: float) -> Candidates:
    """Return a shard's N boxes with refined labels, after NMS, as one padded batch in the source images' pixels."""
    scores, labels = refine_labels(_build_box_features(shard, shard["probabilities"]))[:, :-1].max(1)
    is_in_image = torch.from_numpy(shard["image"][None] == shard["seen"][:, None])  # [B, N]
    sorted_scores, order = F.pad(scores * is_in_image, (0, 1)).sort(dim=1, descending=True, stable=True)
    box_count = max(1, int(is_in_image.sum(1).max()))
    order, mask = order[:, :box_count], sorted_scores[:, :box_count] > MIN_SCORE
    boxes = Boxes(_gather_padded(order, shard["xyxy"]), _gather_padded(order, labels), mask)
    index, mask = apply_batched_nms(boxes, nms_iou, box_count)
    gather = partial(_gather_padded, gather_per_image(order, index))
    xyxy, jitter, uncertainty = (gather(shard[name]) for name in ("xyxy", "jitter", "uncertainty"))
    return Candidates(xyxy, gather(labels), mask, gather(scores), xyxy[..., :0], jitter, uncertainty)


def _read_shards(data: TrainingData, stage_name: str) -> Iterator[Columns]:
    """Yield the stored shards of a label stage, except those in which no image was readable."""
    return filter(None, (dict(shard) for _, shard in data.store.iter_shards(stage_name)))


def _build_box_features(shard: Columns, probabilities: Tensor | np.ndarray) -> BoxFeatures:
    return BoxFeatures(torch.as_tensor(probabilities).float(), torch.from_numpy(shard["features"]).float())


def _concat_box_features(shards: list[BoxFeatures], num_classes: int) -> BoxFeatures:
    """Concatenate `shards`. Features are dropped unless all have them, since a resumed run may lack the encoder."""
    shards = shards or [BoxFeatures(torch.empty(0, num_classes + 1), torch.empty(0, 0))]
    width = min(shard.features.shape[1] for shard in shards)
    features = torch.cat([shard.features[:, :width] for shard in shards])
    return BoxFeatures(torch.cat([shard.probabilities for shard in shards]), features)


def _gather_padded(index: Tensor, column: Tensor | np.ndarray) -> Tensor:
    """Return the rows `index` [B, K] of column [N, ...] as [B, K, ...]. Index N selects a row of zeros."""
    column = torch.as_tensor(column)
    return torch.cat([column, column.new_zeros(1, *column.shape[1:])])[index]
