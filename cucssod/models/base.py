"""The interface between a detector architecture and the code that trains, runs and exports it.

B counts the images, K the boxes per image, and C the classes.
"""

import copy
import sys
from abc import ABC, abstractmethod
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn

from cucssod.models.backbone import Backbone
from cucssod.models.refiner import Refiner
from cucssod.models.settings import DetectorSettings, DropoutSettings, JitterSettings
from cucssod.ops.boxes import Boxes
from cucssod.structures import SIZE_DIVISIBILITY, Detections, ImageBatch, Targets

ModuleGroups = dict[Literal["backbone", "neck", "head"], list[nn.Module]]


class Detector[Features = Any, Outputs = Any](nn.Module, ABC):
    """A detector owns its losses, inference, uncertainty, parameter groups and export module.

    `Features` and `Outputs` are opaque to callers, except that `Outputs` can be sliced by image.
    """

    backbone: Backbone  # normalizes the pixels, unless `get_pixel_statistics` is overridden
    size_divisibility = SIZE_DIVISIBILITY  # the export module takes sides that are multiples of this

    def __init__(self, settings: DetectorSettings, num_classes: int) -> None:
        super().__init__()
        self.settings, self.num_classes = settings, num_classes
        self.refiner: Refiner | None = None  # a crop classifier that a model file may contain

    @abstractmethod
    def forward(self, images: ImageBatch, targets: Targets) -> Outputs:
        """Run the training forward pass."""

    @abstractmethod
    def compute_losses(self, outputs: Outputs, targets: Targets) -> dict[str, Tensor]:
        """Return the scalar loss terms, normalized over the given images, which may be a slice of a batch."""

    @abstractmethod
    def extract_features(self, images: ImageBatch) -> Features:
        """Run the part of inference that `predict_boxes`, `rescore_boxes` and `estimate_box_uncertainty` share."""

    @abstractmethod
    def predict_boxes(self, features: Features, score_threshold: float, *, training: bool = False) -> Detections:
        """Return the detections above `score_threshold`, at most `settings.detections.limit` per image.

        `training` is true for pseudo-labels inside a training step, for which a detector may have other limits.
        """

    @abstractmethod
    def rescore_boxes(self, features: Features, boxes: Boxes) -> tuple[Tensor, Tensor]:
        """Return xyxy [B, K, 4] and probabilities [B, K, C + 1] of the objects at `boxes`. Class C is background.

        Test-time augmentation calls this with the boxes that were detected in another view of the same images.
        """

    @abstractmethod
    def estimate_class_uncertainty(self, boxes: Boxes, embeddings: Tensor, settings: DropoutSettings) -> Tensor:
        """Return CUC's u [B, K], the variance of each label's probability under dropout, from embeddings [B, K, D]."""

    @abstractmethod
    def estimate_box_uncertainty(self, features: Features, boxes: Boxes, settings: JitterSettings) -> Tensor:
        """Return the standard deviation [B, K] of each box's coordinates, as a fraction of its size."""

    @abstractmethod
    def get_module_groups(self) -> ModuleGroups:
        """Partition the modules. The backbone has its own learning rate, and the head its own EMA momentum."""

    @abstractmethod
    def get_class_parameters(self) -> dict[str, int]:
        """Map the name of each parameter that has rows per class to their number. Any background rows come last."""

    @abstractmethod
    def build_export_module(self) -> nn.Module:
        """Return a traceable module that predicts xyxy [N, 4], scores [N] and labels [N] for one image.

        Its inputs are the normalized, padded pixels [1, 3, H, W] and the unpadded width and height [1, 2].
        """

    def get_pixel_statistics(self) -> tuple[Tensor, Tensor]:
        """Return the mean [3] and the standard deviation [3] that normalize pixel values from 0 to 255."""
        return self.backbone.mean, self.backbone.std

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def object_capacity(self) -> int:
        """The number of objects per image that the current limits can detect."""
        return min(self.settings.detections.limit, self.max_object_capacity)

    @property
    def max_object_capacity(self) -> int:
        """The number of objects per image beyond which no limit can be raised, such as the number of queries."""
        return sys.maxsize

    def raise_detection_limits(self, object_count: int) -> Self:
        """Return a detector that shares these weights, with limits that suit `object_count` objects per image."""
        detector = copy.copy(self)
        detector.settings = self.settings.with_object_capacity(object_count)
        return detector
