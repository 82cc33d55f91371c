"""FixMatch (Sohn et al., 2020) for segmentation, following UniMatch's implementation, with optional CUC and EMAD."""

import math
from dataclasses import replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from cucssod.data.masks import IGNORE
from cucssod.engine.stage import LabelStage, Losses, Stage
from cucssod.engine.state import TrainerState
from cucssod.errors import InputError
from cucssod.inference.segmentation import PixelThresholds
from cucssod.loading.batch import AugmentedBatch
from cucssod.loading.loader import Batch, DataSource
from cucssod.methods.base import TrainingData
from cucssod.methods.ema import build_ema_groups, build_emad_groups, build_teacher_student_stage, create_frozen_copy
from cucssod.methods.segmentation.losses import compute_cross_entropy, compute_dice_loss, compute_labeled_losses
from cucssod.methods.segmentation.supervised import SupervisedSegmentation
from cucssod.methods.settings.segmentation import FIXMATCH_DEFAULTS, FixMatchSettings
from cucssod.models.segmenter import Segmenter
from cucssod.models.settings import DropoutSettings
from cucssod.ops.mask_ops import apply_pamr


class PixelLabels(NamedTuple):
    labels: Tensor  # [B, H, W], IGNORE where a filter rejects the pixel
    is_valid: Tensor  # [B, H, W], false for padding


class FixMatch(SupervisedSegmentation):
    Settings: ClassVar[type[FixMatchSettings]] = FixMatchSettings
    defaults = FIXMATCH_DEFAULTS
    needs_unlabeled = True
    settings: FixMatchSettings

    def __init__(self, settings: FixMatchSettings, student: Segmenter) -> None:
        super().__init__(settings, student)
        self.teacher = create_frozen_copy(student) if settings.pseudo.source == "teacher" else None

    def check_start(self, *, trained: bool) -> None:
        if self.settings.emad.enabled and self.teacher is None:
            raise InputError("emad.enabled updates a teacher, and this run has none. Add --set pseudo.source=teacher.")

    def get_strong_view_names(self) -> list[str]:
        return ["strong"]

    def build_stages(self, data: TrainingData) -> list[Stage | LabelStage]:
        settings, update = self.settings, self.build_update(self.compute_losses)
        strong = dict.fromkeys(self.get_strong_view_names(), ("weak", self.transforms.make_strong_view))
        unlabeled = DataSource(
            data.unlabeled_dataset, settings.batch.unlabeled, {"weak": self.transforms.make_weak_view}, derived=strong
        )
        count_per_rank = math.ceil(settings.pseudo.labeled_share * settings.batch.labeled / data.processes)
        labeled = replace(self.build_labeled_streams(data)["labeled"], count=count_per_rank * data.processes)
        streams = {"labeled": labeled, "unlabeled": unlabeled}
        burn_in = self.build_supervised_stage("burn-in", settings.teacher.burn_in, data)
        burn_in = replace(burn_in, min_steps=settings.pseudo.after_steps)
        if self.teacher is None:
            return [burn_in, Stage("semi-supervised", 1 - burn_in.budget_fraction, streams, [update], ["student"])]
        models, emad = (self.teacher, self.student), settings.emad
        groups = (
            build_emad_groups(*models, emad) if emad.enabled else build_ema_groups(*models, statistics_momentum=None)
        )
        return [burn_in, build_teacher_student_stage(self, streams, update, groups)]

    def compute_losses(self, batch: Batch) -> Losses:
        labeled, (pseudo_labels, metrics) = batch["labeled"], self.predict_pseudo_labels(batch)
        strong, target = self.apply_cutmix(batch, "strong", pseudo_labels)
        if self.settings.views.shrink < 1:
            labeled_logits, strong_logits = self.student(labeled.stack_images()), self.student(strong)
        else:
            logits = self.student(torch.cat([labeled.stack_images(), strong]))
            labeled_logits, strong_logits = logits.split([len(labeled), len(strong)])
        strong_loss = self.compute_unlabeled_loss(strong_logits, target)
        return Losses(self.combine_losses(labeled_logits, labeled, strong=strong_loss), metrics)

    def combine_losses(self, logits: Tensor, labeled: AugmentedBatch, **unlabeled: Tensor) -> dict[str, Tensor]:
        """Return the labeled and unlabeled loss terms. The papers weight each of the two groups by one half."""
        unlabeled_terms = {
            f"unlabeled_{name}": self.settings.pseudo.weight / 2 * loss for name, loss in unlabeled.items()
        }
        return compute_labeled_losses(logits, labeled.get_masks(), self.settings.loss, weight=0.5) | unlabeled_terms

    @torch.no_grad()
    def predict_pseudo_labels(
        self, batch: Batch, logits: Tensor | None = None
    ) -> tuple[PixelLabels, dict[str, Tensor]]:
        """Return the pseudo-labels, and the fraction of pixels that remains after each filter.

        `logits` are the student's on the weak view, if they are already computed.
        """
        weak, cuc, num_classes = batch["weak"], self.settings.cuc, self.student.classes
        if logits is None or self.teacher or cuc.filter:
            predictions = (
                (self.teacher or self.student).eval().predict_probabilities(weak.images, cuc if cuc.filter else None)
            )
            self.student.train()
        else:
            predictions = logits.softmax(1)
        probabilities, iterations = predictions[:, :num_classes], self.settings.pseudo.smoothing
        if iterations:
            probabilities = apply_pamr(probabilities, weak.stack_images(), iterations)
        confidence, labels = probabilities.max(1)
        is_valid = weak.get_valid_pixel_mask()
        keep = is_valid & (confidence >= self.settings.pseudo.confidence)
        metrics = {"pseudo/confidence": keep.sum() / is_valid.sum()}
        if cuc.filter:
            keep &= predictions[:, num_classes] < cuc.max_uncertainty
            metrics["pseudo/cuc"] = keep.sum() / is_valid.sum()
        return PixelLabels(labels.where(keep, IGNORE), is_valid), metrics | {"pixels_used": keep.sum() / len(weak)}

    def apply_cutmix(self, batch: Batch, view_name: str, pseudo: PixelLabels) -> tuple[Tensor, PixelLabels]:
        """Return a strong view and its labels. Each image may get a region of the previous one, with its labels."""
        strong = batch[view_name]
        if self.settings.views.shrink < 1:
            pseudo = PixelLabels(batch["weak"].transform_masks(pseudo.labels, strong), strong.get_valid_pixel_mask())
        cutmix_mask, images = self.transforms.sample_cutmix_masks(pseudo.labels), strong.stack_images()
        mixed = PixelLabels(*(values.roll(1, 0).where(cutmix_mask, values) for values in pseudo))
        return images.roll(1, 0).where(cutmix_mask[:, None], images), mixed

    def compute_unlabeled_loss(self, logits: Tensor, target: PixelLabels) -> Tensor:
        if (loss_name := self.settings.pseudo.loss) == "dice":
            return compute_dice_loss(logits, target.labels)
        # The normalizer counts all valid pixels, so the loss is small if few pixels are confident.
        cross_entropy = compute_cross_entropy(logits, target.labels, normalizer_mask=target.is_valid)
        return (cross_entropy + compute_dice_loss(logits, target.labels)) / 2 if loss_name == "both" else cross_entropy

    def build_pseudo_label_thresholds(self) -> PixelThresholds:
        cuc = self.settings.cuc
        return PixelThresholds(
            # Training needs no threshold, since its pseudo-labels keep changing. Stored pseudo-labels need one.
            min_confidence=self.settings.pseudo.confidence or PixelThresholds().min_confidence,
            max_uncertainty=cuc.max_uncertainty if cuc.filter else 1,
            dropout=DropoutSettings(dropout=cuc.dropout, passes=cuc.passes),
        )

    def get_warnings(self, state: TrainerState) -> dict[str, str]:
        empty_filters = [
            name.removeprefix("pseudo/") for name, total in state.totals.items() if "/" in name and total == 0
        ]
        message = "No pixel has passed the {} filter, so none was used. Train for longer, or relax its threshold."
        return ({"filter": message.format(empty_filters[0])} if empty_filters else {}) | super().get_warnings(state)
