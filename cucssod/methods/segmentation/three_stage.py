"""Three-stage self-training (Ke et al., 2022).

A supervised model predicts pseudo-masks. Each of two further rounds trains an auxiliary branch on the latest ones,
which isolates the main head from their errors. The main head has a consistency loss against its own EMA.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.models.resnet import Bottleneck

from cucssod.data.masks import IGNORE, Mask
from cucssod.engine.stage import LabelStage, Losses, Stage
from cucssod.inference.segmentation import predict_masks
from cucssod.loading.loader import Batch, DataSource
from cucssod.methods.base import TrainingData
from cucssod.methods.ema import build_ema_groups, build_teacher_student_stage, create_frozen_copy
from cucssod.methods.segmentation.losses import compute_cross_entropy, compute_labeled_losses
from cucssod.methods.segmentation.supervised import SupervisedSegmentation
from cucssod.methods.settings.segmentation import THREE_STAGE_DEFAULTS, ThreeStageSettings
from cucssod.models.decoders import resize_bilinear
from cucssod.models.segmenter import Segmenter

log = logging.getLogger(__name__)
MOMENTUM_LIMITS = {1 / 3: 0.99, 2 / 3: 0.995, 5 / 6: 0.9975}  # each applies up to that progress in a round


class AuxiliaryBranch(nn.Module):
    """A separate head. With `last_stage`, it also has a new last backbone stage of half the width."""

    def __init__(self, student: Segmenter, *, last_stage: bool) -> None:
        super().__init__()
        channels, self.stage = list(student.channels), None
        if last_stage:
            width, in_channels = max(1, channels[-1] // 8), channels[-2]
            channels[-1], norm = 4 * width, partial(nn.GroupNorm, 1)
            shortcut = nn.Sequential(nn.Conv2d(in_channels, 4 * width, 1, bias=False), norm(4 * width))
            block = partial(Bottleneck, planes=width, dilation=2, norm_layer=norm)
            self.stage = nn.Sequential(block(in_channels, downsample=shortcut), block(4 * width), block(4 * width))
        self.head = student.build_head(channels)
        self.to(memory_format=torch.channels_last)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        return self.head(
            [*features[:-1], resize_bilinear(self.stage(features[-2]), features[-1].shape[2:])]
            if self.stage
            else features
        )


class ThreeStage(SupervisedSegmentation):
    Settings: ClassVar[type[ThreeStageSettings]] = ThreeStageSettings
    defaults = THREE_STAGE_DEFAULTS
    needs_unlabeled = True
    settings: ThreeStageSettings

    def __init__(self, settings: ThreeStageSettings, student: Segmenter) -> None:
        super().__init__(settings, student)
        self.teacher = create_frozen_copy(student)
        self.start = create_frozen_copy(student) if settings.rounds.restart else None
        self.auxiliaries = nn.ModuleList(AuxiliaryBranch(student, last_stage=flag) for flag in (True, False))

    def build_stages(self, data: TrainingData) -> list[Stage | LabelStage]:
        stages: list[Stage | LabelStage] = [self.build_supervised_stage("stage 1", self.settings.teacher.burn_in, data)]
        groups = build_ema_groups(self.teacher, self.student, statistics_momentum=None)
        labelers = (self.student, self.teacher)
        for round_number, labeler, auxiliary in zip((1, 2), labelers, self.auxiliaries, strict=True):
            label_stage_name, predict_shard = f"masks-{round_number}", partial(self.predict_masks, labeler, data)
            stages.append(self.build_label_stage(label_stage_name, data.unlabeled_dataset, predict_shard))
            streams = partial(self.build_streams, data, label_stage_name)
            update = self.build_update(partial(self.compute_losses, auxiliary), auxiliary)
            stage = build_teacher_student_stage(self, streams, update, groups, _get_momentum_limit)
            name, fraction = f"stage {round_number + 1}", stage.budget_fraction / 2
            stages.append(replace(stage, name=name, budget_fraction=fraction, on_start=self.start_round))
        return stages

    def predict_masks(self, model: Segmenter, data: TrainingData, indices: list[int]) -> dict[str, np.ndarray]:
        predictions = predict_masks(
            model,
            data.unlabeled_dataset,
            self.settings.views,
            indices,
            lambda index, error: log.warning(f"Skipped: {error}"),
        )
        return {str(image.row): image.labels for image in predictions}

    def build_streams(self, data: TrainingData, stage_name: str) -> dict[str, DataSource]:
        masks = {
            int(key): Mask(str(path), {}, key) for path, shard in data.store.iter_shards(stage_name) for key in shard
        }
        data.check_unlabeled_indices(indices := np.array(list(masks), np.int64))
        derived = {"strong": ("weak", self.transforms.apply_rand_augment)}
        unlabeled = DataSource(
            replace(data.unlabeled_dataset.select_images(indices), masks=list(masks.values())),
            self.settings.batch.unlabeled,
            {"weak": self.transforms.make_weak_view},
            derived=derived,
        )
        return self.build_labeled_streams(data) | {"unlabeled": unlabeled}

    def start_round(self) -> None:
        if self.start:
            self.student.load_state_dict(self.start.state_dict())
        self.teacher.load_state_dict(self.student.state_dict())

    def compute_losses(self, auxiliary: nn.Module, batch: Batch) -> Losses:
        student, labeled, weak, strong = self.student, batch["labeled"], batch["weak"], batch["strong"]
        ground_truth, rounds = labeled.get_masks(), self.settings.rounds
        teacher_labels = self.teacher.predict_probabilities(labeled.images + weak.images).max(1).indices
        teacher_labels = teacher_labels.where(
            torch.cat([labeled.get_valid_pixel_mask(), weak.get_valid_pixel_mask()]), IGNORE
        )
        consistency_targets = torch.cat(
            [teacher_labels[: len(labeled)], weak.transform_masks(teacher_labels[len(labeled) :], to=strong)]
        )
        stored_masks = weak.transform_masks(weak.get_masks(), to=strong)
        auxiliary_targets = torch.cat([ground_truth, stored_masks])

        features = student.extract_features(labeled.images + strong.images)
        main_logits, auxiliary_logits = (
            student.upsample_logits(head(features), ground_truth.shape[1:]) for head in (student.head, auxiliary)
        )
        terms = compute_labeled_losses(main_logits[: len(labeled)], ground_truth, self.settings.loss) | {
            "consistency": rounds.consistency * compute_cross_entropy(main_logits, consistency_targets),
            "stored_masks": rounds.masks * compute_cross_entropy(auxiliary_logits, auxiliary_targets),
        }
        return Losses(terms, {"pixels_used": (stored_masks != IGNORE).sum() / len(weak)})


def _get_momentum_limit(progress: float) -> float:
    return next((momentum for end, momentum in MOMENTUM_LIMITS.items() if progress <= end), 1)
