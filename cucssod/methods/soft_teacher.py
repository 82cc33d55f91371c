"""Soft Teacher (Xu et al., 2021), following its reference implementation."""

from dataclasses import replace

import torch
from torch import Tensor

from cucssod.engine.stage import LabelStage, Losses, Stage
from cucssod.inference.detection import PseudoLabelThresholds
from cucssod.loading.batch import collate_images
from cucssod.loading.loader import Batch
from cucssod.methods.base import TrainingData
from cucssod.methods.ema import EmaGroupSpecs, build_ema_groups, build_teacher_student_stage, create_frozen_copy
from cucssod.methods.pseudo_labels import Candidates, Filter, apply_filters, count_per_image
from cucssod.methods.settings.detection import SoftTeacherSettings
from cucssod.methods.supervised import Supervised
from cucssod.methods.thresholds import ClassThresholds
from cucssod.models.faster_rcnn.model import FasterRCNN, FasterRCNNOutputs
from cucssod.models.faster_rcnn.roi_head import Rois, compute_box_loss, compute_class_loss
from cucssod.ops.boxes import join_images
from cucssod.ops.pyramid import MultiScaleFeatures
from cucssod.ops.selection import PackedIndex
from cucssod.structures import Targets


class SoftTeacher(Supervised):
    Settings = SoftTeacherSettings
    needs_unlabeled = True
    detector_class = FasterRCNN
    settings: SoftTeacherSettings
    student: FasterRCNN

    def __init__(self, settings: SoftTeacherSettings, student: FasterRCNN) -> None:
        super().__init__(settings, student)
        self.teacher = create_frozen_copy(student)
        self.thresholds = ClassThresholds(student.num_classes, settings.pseudo.class_share)

    def build_stages(self, data: TrainingData) -> list[Stage | LabelStage]:
        self.thresholds.set_class_prior(data.unbiased_sample or data.reference or data.labeled)
        self.audit = data.audit
        update = self.build_update(self.compute_losses, shared_statistics=[self.thresholds.counts])
        semi_supervised = build_teacher_student_stage(
            self, self.build_streams(data, data.unlabeled_dataset), update, self.build_teacher_groups()
        )
        burn_in = self.build_supervised_stage("burn-in", self.settings.teacher.burn_in, data)
        return [burn_in, semi_supervised]

    def build_teacher_groups(self) -> EmaGroupSpecs:
        # The reference implementation freezes batch norm. Running statistics are copied: stale ones break the teacher.
        return build_ema_groups(self.teacher, self.student, statistics_momentum=0)

    def compute_losses(self, batch: Batch) -> Losses:
        student, labeled, weak, strong = self.student, batch["labeled"], batch["weak"], batch["strong"]
        ground_truth, labeled_slice, unlabeled_slice = (
            labeled.get_targets(),
            slice(len(labeled)),
            slice(len(labeled), None),
        )

        # The teacher labels the weak view, and the filters select the boxes for each loss.
        with torch.no_grad():
            weak_features = self.teacher.extract_features(collate_images(weak))
            candidates = self.predict_candidates(weak_features)
            self.thresholds.update_histogram(candidates)
            masks, metrics = apply_filters(candidates, self.filters(candidates), student.num_classes)
        if self.audit:
            metrics |= self.audit.evaluate_batch(weak, candidates.where(masks["class"]))
        strong_boxes = weak.transform_boxes(candidates, to=strong)
        pseudo_boxes = {loss: strong.with_pasted(strong_boxes.where(mask)) for loss, mask in masks.items()}
        metrics["pseudo/used"] = count_per_image(strong_boxes.mask & (masks["class"] | masks["rpn"] | masks["box"]))

        # The student processes the labeled images and the strong views in one forward pass.
        features = student.extract_features(collate_images(labeled, strong))
        proposals = student.generate_proposals(features, training=True)
        rpn_losses = student.rpn.compute_losses(features, join_images(ground_truth, pseudo_boxes["rpn"]))
        rois = student.roi_head.sample_rois(proposals, join_images(ground_truth, pseudo_boxes["class"]))
        # A high score does not mean a tight box, so regression has its own targets. Only positives have a loss.
        box_rois = student.roi_head.sample_rois(proposals, join_images(ground_truth.where(False), pseudo_boxes["box"]))
        outputs, box_outputs = student.roi_head(features, rois, student.roi_head.select_positives(box_rois))

        with torch.no_grad():
            # A RoI that is clipped to zero area in the weak view still needs its weight, so the mask is kept.
            weak_rois = replace(strong.transform_boxes(rois[unlabeled_slice], to=weak), mask=rois.mask[unlabeled_slice])
            weights = self.compute_roi_weights(weak_features, weak_rois, candidates)
        unlabeled_losses = rpn_losses[unlabeled_slice].compute_means() | {
            "class": compute_class_loss(outputs[unlabeled_slice], rois[unlabeled_slice], weights),
            "box": compute_box_loss(box_outputs[unlabeled_slice], box_rois[unlabeled_slice]),
        }
        terms = student.compute_losses(
            FasterRCNNOutputs(rpn_losses, rois, outputs)[labeled_slice], Targets.from_boxes(ground_truth)
        )
        return Losses(terms | self.scale_unlabeled_losses(self.settings.pseudo.weight, unlabeled_losses), metrics)

    def predict_candidates(self, features: MultiScaleFeatures) -> Candidates:
        detections = self.teacher.predict_boxes(features, self.settings.pseudo.candidate_score, training=True)
        jitter = self.teacher.estimate_box_uncertainty(features, detections, self.settings.jitter)
        return Candidates(**vars(detections), jitter=jitter, uncertainty=torch.zeros_like(jitter))

    def filters(self, candidates: Candidates) -> list[Filter]:
        """Return the filters in the order of their metrics. Extend this list to add a custom filter."""
        pseudo = self.settings.pseudo
        return [
            Filter("class_score", candidates.scores > self.compute_class_thresholds()[candidates.labels], ("class",)),
            Filter("rpn_score", candidates.scores > pseudo.rpn_score, ("rpn",)),
            Filter("jitter", candidates.jitter < pseudo.max_jitter, ("box",)),
        ]

    def compute_class_thresholds(self) -> Tensor:
        """Return the score threshold [C] of each class."""
        pseudo = self.settings.pseudo
        return (self.thresholds.compute_thresholds() * bool(pseudo.class_share)).clamp(min=pseudo.class_score)

    def compute_roi_weights(self, features: MultiScaleFeatures, rois: Rois, candidates: Candidates) -> Tensor:
        """Return weights [B, R]. A background RoI may be a missed object, so the teacher's probability weights it."""
        head, background = self.teacher.roi_head, PackedIndex(rois.mask & ~rois.positive)
        weights = self.compute_background_weights(
            head.embed_rois(features, background.pack(rois.xyxy), background.image)
        )
        return background.unpack(weights).where(~rois.positive, self.compute_foreground_weights(rois, candidates))

    def compute_background_weights(self, embeddings: Tensor) -> Tensor:
        """Return the weights [R] of the background RoIs from the teacher's embeddings [R, D]."""
        return self.teacher.roi_head.predict_probabilities(embeddings)[:, -1]

    def compute_foreground_weights(self, rois: Rois, candidates: Candidates) -> Tensor | float:
        return 1.0

    def build_pseudo_label_thresholds(self) -> PseudoLabelThresholds:
        pseudo = self.settings.pseudo
        if pseudo.class_share and not self.thresholds.images:  # a model from the burn-in has no thresholds yet
            return super().build_pseudo_label_thresholds()
        return PseudoLabelThresholds(
            candidate_score=pseudo.candidate_score,
            min_scores=[round(score, 6) for score in self.compute_class_thresholds().tolist()],
            max_uncertainty=1,
            jitter=self.settings.jitter,
        )
