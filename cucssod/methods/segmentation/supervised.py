"""Training a segmenter on the labeled images alone: the baseline, the burn-in, and the base of the other methods."""

from collections.abc import Callable
from typing import ClassVar

from torch import nn

from cucssod.engine.stage import LabelStage, Losses, Stage, Update
from cucssod.inference.segmentation import PixelThresholds
from cucssod.loading.loader import Batch, DataSource
from cucssod.loading.segmentation_transforms import SegmentationTransforms
from cucssod.methods.base import Method, TrainingData
from cucssod.methods.segmentation.losses import compute_labeled_losses
from cucssod.methods.settings.segmentation import SEGMENTATION_DEFAULTS, SegmentationSettings
from cucssod.models.decoders import Decoder
from cucssod.models.segmenter import Segmenter


class SupervisedSegmentation(Method):
    task = "segmentation"
    Settings: ClassVar[type[SegmentationSettings]] = SegmentationSettings
    defaults = SEGMENTATION_DEFAULTS
    settings: SegmentationSettings
    student: Segmenter

    @property
    def transforms(self) -> SegmentationTransforms:
        return SegmentationTransforms(self.settings.views)

    def build_stages(self, data: TrainingData) -> list[Stage | LabelStage]:
        return [self.build_supervised_stage("supervised", 1, data)]

    def build_supervised_stage(self, name: str, budget_fraction: float, data: TrainingData) -> Stage:
        updates = [self.build_update(self.compute_supervised_losses)]
        return Stage(name, budget_fraction, self.build_labeled_streams(data), updates, ["student"])

    def build_labeled_streams(self, data: TrainingData) -> dict[str, DataSource]:
        return {
            "labeled": DataSource(
                data.labeled, self.settings.batch.labeled, {"labeled": self.transforms.make_labeled_view}
            )
        }

    def build_update(self, compute_losses: Callable[[Batch], Losses], *extra_modules: nn.Module) -> Update:
        """Return the update that trains the student and `extra_modules`."""
        modules = nn.ModuleList([self.student, *extra_modules])
        parameters = [
            p for head in modules.modules() if isinstance(head, Decoder) for p in head.classifier.parameters()
        ]
        return Update(modules, compute_losses, self.student.backbone, parameters)

    def compute_supervised_losses(self, batch: Batch) -> Losses:
        labeled = batch["labeled"]
        return Losses(
            compute_labeled_losses(self.student(labeled.stack_images()), labeled.get_masks(), self.settings.loss)
        )

    def build_pseudo_label_thresholds(self) -> PixelThresholds:
        """Return the thresholds that `pseudolabel` applies to this run's pixels."""
        return PixelThresholds()
