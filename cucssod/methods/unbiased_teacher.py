"""Unbiased Teacher (Liu et al., 2021): focal loss against the teacher's bias, and no regression on pseudo-boxes."""

from torch import Tensor

from cucssod.engine.stage import LabelStage, Losses, Stage
from cucssod.inference.detection import PseudoLabelThresholds
from cucssod.loading.loader import Batch
from cucssod.methods.base import TrainingData
from cucssod.methods.ema import build_ema_groups, build_teacher_student_stage, create_frozen_copy
from cucssod.methods.settings.detection import UNBIASED_TEACHER_DEFAULTS, UnbiasedTeacherSettings
from cucssod.methods.supervised import Supervised
from cucssod.models.faster_rcnn.model import FasterRCNN, FasterRCNNOutputs
from cucssod.structures import Targets


class UnbiasedTeacher(Supervised):
    Settings = UnbiasedTeacherSettings
    defaults = UNBIASED_TEACHER_DEFAULTS
    needs_unlabeled = True
    detector_class = FasterRCNN
    settings: UnbiasedTeacherSettings
    student: FasterRCNN

    def __init__(self, settings: UnbiasedTeacherSettings, student: FasterRCNN) -> None:
        super().__init__(settings, student)
        self.teacher = create_frozen_copy(student)

    def build_stages(self, data: TrainingData) -> list[Stage | LabelStage]:
        self.audit = data.audit
        groups = build_ema_groups(self.teacher, self.student, statistics_momentum=None)
        semi_supervised = build_teacher_student_stage(
            self, self.build_streams(data, data.unlabeled_dataset), self.build_update(self.compute_losses), groups
        )
        return [self.build_supervised_stage("burn-in", self.settings.teacher.burn_in, data), semi_supervised]

    def compute_student_losses(self, outputs: FasterRCNNOutputs, targets: Targets) -> dict[str, Tensor]:
        return self.student.compute_losses(outputs, targets, focal_gamma=self.settings.unbiased.focus)

    def compute_losses(self, batch: Batch) -> Losses:
        unbiased = self.settings.unbiased
        boxes, metrics = self.predict_pseudo_boxes(self.teacher, batch, unbiased.score)
        terms = self.compute_joint_losses(batch["labeled"], batch["strong"], Targets.from_boxes(boxes), unbiased.weight)
        del terms["unlabeled_rpn_box"], terms["unlabeled_box"]
        return Losses(terms, metrics)

    def build_pseudo_label_thresholds(self) -> PseudoLabelThresholds:
        return self.build_score_thresholds(self.settings.unbiased.score)
