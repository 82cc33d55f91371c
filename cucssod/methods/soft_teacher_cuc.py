"""SoftTeacher-CUC (Lei, Rao, Yang and Xiong): Soft Teacher with three changes, each of which can be switched off.

The paper's formulas and code are not available. docs/methods.md says which details are our interpretation.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from cucssod.inference.detection import PseudoLabelThresholds
from cucssod.methods.cuc import add_cuc_threshold, build_cuc_filters
from cucssod.methods.ema import EmaGroupSpecs, build_emad_groups
from cucssod.methods.pseudo_labels import Candidates, Filter
from cucssod.methods.settings.detection import (
    SOFT_TEACHER_CUC_DEFAULTS,
    SoftTeacherCucSettings,
)
from cucssod.methods.soft_teacher import SoftTeacher
from cucssod.models.faster_rcnn.roi_head import Rois
from cucssod.models.faster_rcnn.uncertainty import compute_class_variance, sample_dropout_masks
from cucssod.ops.boxes import gather_per_image
from cucssod.ops.pyramid import MultiScaleFeatures


class SoftTeacherCUC(SoftTeacher):
    Settings = SoftTeacherCucSettings
    defaults = SOFT_TEACHER_CUC_DEFAULTS
    settings: SoftTeacherCucSettings

    # 1. CUC: the score threshold is lower, and a filter on the variance under dropout compensates.

    def predict_candidates(self, features: MultiScaleFeatures) -> Candidates:
        candidates = super().predict_candidates(features)
        uncertainty = self.teacher.estimate_class_uncertainty(candidates, candidates.embeddings, self.settings.cuc)
        return replace(candidates, uncertainty=uncertainty)

    def filters(self, candidates: Candidates) -> list[Filter]:
        score_filter, *other_filters = super().filters(candidates)
        return [score_filter, *build_cuc_filters(candidates, self.settings.cuc), *other_filters]

    # 2. The weighted loss: a RoI's weight decreases with the teacher's class uncertainty.

    def compute_foreground_weights(self, rois: Rois, candidates: Candidates) -> Tensor | float:
        if not self.settings.cuc.weighted_loss:
            return super().compute_foreground_weights(rois, candidates)
        # Targets after the candidates come from copy-paste, and have weight 1.
        weights = F.pad(1 - candidates.uncertainty, (0, 1), value=1)
        return gather_per_image(weights, rois.target.clamp(max=weights.shape[1] - 1))

    def compute_background_weights(self, embeddings: Tensor) -> Tensor:
        head, probabilities = self.teacher.roi_head, super().compute_background_weights(embeddings)
        if not self.settings.cuc.weighted_loss:
            return probabilities
        background = torch.full_like(probabilities, head.num_classes, dtype=torch.long)
        masks = sample_dropout_masks(head, self.settings.cuc)
        return probabilities * (1 - compute_class_variance(head, embeddings, background, masks))

    # 3. EMAD: the RoI head has a momentum of its own, and batch-norm statistics are averaged too.

    def build_teacher_groups(self) -> EmaGroupSpecs:
        emad = self.settings.emad
        return build_emad_groups(self.teacher, self.student, emad) if emad.enabled else super().build_teacher_groups()

    def build_pseudo_label_thresholds(self) -> PseudoLabelThresholds:
        return add_cuc_threshold(super().build_pseudo_label_thresholds(), self.settings.cuc)
