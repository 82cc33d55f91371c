"""A transformers network as a `Detector`. Q counts the queries per image."""

import re
from collections import defaultdict
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from pydantic import ValidationError
from torch import Tensor, nn
from torchvision.ops import box_convert

from cucssod.errors import InputError
from cucssod.models.base import Detector, ModuleGroups
from cucssod.models.export import BatchedExportModule, copy_with_plain_layers
from cucssod.models.layers import Linear
from cucssod.models.settings import DetectorSettings, DropoutSettings, JitterSettings
from cucssod.models.transformers.definition import NetworkDefinition, build_network, compute_square_side
from cucssod.models.transformers.loss import build_library_labels, normalize_targets, wrap_loss_function
from cucssod.ops.boxes import (
    Boxes,
    PerImage,
    clip_boxes,
    compute_pairwise_iou,
    gather_per_image,
    get_box_sizes,
    has_area,
)
from cucssod.ops.selection import get_max_row_count
from cucssod.structures import Detections, ImageBatch, Targets

# These match the names of the library's modules. Of an MLP classifier, only the last layer has rows per class.
CLASS_LAYER = re.compile(r"(class_labels_classifier|class_embed|enc_score_head)(\.\d+|\.layers\.2)?$")
HEAD_MODULE = re.compile(r"class_labels_classifier|class_embed|score_head|bbox_(embed|head|predictor)|lqe_layers")
SAME_OBJECT_IOU = 0.5


@dataclass(frozen=True)
class Queries(PerImage):
    """The output of the last decoder layer."""

    xyxy: Tensor  # [B, Q, 4] in pixels, clipped to the image
    scores: Tensor  # [B, Q, C]
    embeddings: Tensor  # [B, Q, D]


class Float32Linear(nn.Linear):
    """A layer that autocast does not round. In bf16, a normalized coordinate would have only 256 values."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float())


class TransformersDetector(Detector[Queries, ImageBatch]):
    mean: Tensor
    std: Tensor
    size_divisibility = 1

    def __init__(
        self, settings: DetectorSettings, num_classes: int, backbone_weights: Path | None = None, network: Any = None
    ) -> None:
        """Wrap the library's `network`, or else build it with random weights."""
        super().__init__(settings, num_classes)
        try:
            self.definition = NetworkDefinition.model_validate_json(settings.transformers.definition)
        except ValidationError as error:
            raise InputError(
                f"model.transformers.definition is damaged ({error.errors()[0]['msg']}). Restore it from a copy."
            ) from None
        self.architecture = self.definition.architecture
        self.network: Any = build_network(self.definition, num_classes) if network is None else network
        self.register_buffer("mean", torch.tensor(self.definition.mean), persistent=False)
        self.register_buffer("std", torch.tensor(self.definition.std), persistent=False)
        for name, module in self.network.named_modules():
            if type(module) is nn.Linear:
                module.__class__ = Float32Linear if HEAD_MODULE.search(name) else Linear
        for layer in self._get_class_layers().values():
            layer.learning_rate_factor = settings.transformers.class_rate  # type: ignore[assignment]
        if settings.transformers.frozen_backbone:
            self.network.get_submodule(self.architecture.backbone).requires_grad_(False)
        self.to(memory_format=torch.channels_last)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.network.modules():
            # The engine averages the statistics of every norm in training mode over the ranks and into the teacher.
            if hasattr(module, "running_mean") and not any(weight.requires_grad for weight in module.parameters()):
                module.eval()
        return self

    def get_pixel_statistics(self) -> tuple[Tensor, Tensor]:
        return self.mean, self.std

    def _normalize_images(self, images: ImageBatch) -> Tensor:
        """Return the normalized pixels [B, 3, H, W] with a padding of 0, cropped to the largest image."""
        width, height = images.sizes.amax(0).long().tolist()
        pixels = (images.pixels[..., :height, :width] - self.mean[:, None, None]) / self.std[:, None, None]
        return pixels * _build_pixel_mask(pixels, images.sizes)[:, None]

    def _build_inputs(self, pixels: Tensor, sizes: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Return the network's arguments for normalized `pixels`, and the sizes [B, 2] that its boxes refer to."""
        architecture, (height, width) = self.architecture, pixels.shape[2:]
        if self.pads_to_square:
            side = max(height, width)
            side = compute_square_side(self.network.config, side) if architecture.needs_square else side
            pixels = F.pad(pixels, (0, side - width, 0, side - height))
        inputs = {"pixel_values": pixels}
        if architecture.uses_pixel_mask:
            inputs["pixel_mask"] = _build_pixel_mask(pixels, sizes).long()
            if not self.definition.padded_side:
                return inputs, sizes
        ones = torch.ones_like(sizes[:, 0])
        return inputs, torch.stack([pixels.shape[3] * ones, pixels.shape[2] * ones], 1)

    def forward(self, images: ImageBatch, targets: Targets) -> ImageBatch:
        """Defer to `compute_losses`, because the library computes a loss only in the forward pass of a whole batch."""
        return images

    def compute_losses(self, outputs: ImageBatch, targets: Targets) -> dict[str, Tensor]:
        inputs, reference_sizes = self._build_inputs(self._normalize_images(outputs), outputs.sizes)
        targets, loss_function = normalize_targets(targets, reference_sizes), self.network.loss_function
        self.network.loss_function = wrap_loss_function(loss_function, targets)
        try:
            return {"set_prediction": self.network(**inputs, labels=build_library_labels(targets)).loss}
        finally:
            self.network.loss_function = loss_function

    def decode_queries(self, pixels: Tensor, sizes: Tensor) -> Queries:
        """Run the network on the normalized `pixels` [B, 3, H, W] of images with the unpadded `sizes` [B, 2]."""
        inputs, reference_sizes = self._build_inputs(pixels, sizes)
        outputs = self.network(**inputs)
        xyxy = box_convert(outputs.pred_boxes.float(), "cxcywh", "xyxy") * reference_sizes.repeat(1, 2)[:, None]
        embeddings = outputs.last_hidden_state[:, -self.max_object_capacity :]
        return Queries(clip_boxes(xyxy, sizes), self._compute_scores(outputs.logits), embeddings)

    def _compute_scores(self, logits: Tensor) -> Tensor:
        scores = logits.float().softmax(-1)[..., :-1] if self.architecture.is_softmax else logits.float().sigmoid()
        return scale_odds(scores, self.settings.transformers.odds_factor)

    def extract_features(self, images: ImageBatch) -> Queries:
        # Padding changes a network's predictions, so only images of equal size share a call.
        indices_by_size = defaultdict(list)
        for index, size in enumerate(images.sizes.tolist()):
            indices_by_size[tuple(size)].append(index)
        rows: dict[int, Queries] = {}
        for indices in indices_by_size.values():
            group = ImageBatch(images.pixels[indices], images.sizes[indices], images.is_flipped[indices])
            queries = self.decode_queries(self._normalize_images(group), group.sizes)
            rows |= {index: queries[row : row + 1] for row, index in enumerate(indices)}
        ordered = [rows[index] for index in range(len(rows))]
        return Queries(*(torch.cat([getattr(row, field.name) for row in ordered]) for field in fields(Queries)))

    def select_top_queries(self, queries: Queries) -> tuple[Tensor, Tensor, Tensor]:
        """Return the scores, labels and query indices [B, K] of the library's post-processing, by descending score."""
        if self.architecture.is_softmax:
            best_scores, best_labels = queries.scores.max(2)
            scores, query_index = best_scores.topk(self.object_capacity)
            return scores, best_labels.gather(1, query_index), query_index
        scores, pair_index = queries.scores.flatten(1).topk(self.object_capacity)
        return scores, pair_index % self.num_classes, pair_index // self.num_classes

    @torch.no_grad()
    def predict_boxes(self, features: Queries, score_threshold: float, *, training: bool = False) -> Detections:
        columns = self.select_top_queries(features)
        scores, labels, index = (column[:, : get_max_row_count(columns[0] > score_threshold)] for column in columns)
        xyxy, embeddings = gather_per_image(features.xyxy, index), gather_per_image(features.embeddings, index)
        return Detections(xyxy, labels, (scores > score_threshold) & has_area(xyxy), scores, embeddings)

    def rescore_boxes(self, features: Queries, boxes: Boxes) -> tuple[Tensor, Tensor]:
        ious = compute_pairwise_iou(boxes.xyxy, features.xyxy)  # [B, K, Q]
        # Low-scoring queries surround each object, so the IoU alone would often select one of them.
        affinity, index = ((ious > SAME_OBJECT_IOU) * ious**4 * features.scores.amax(2)[:, None]).max(2)
        is_matched = (affinity > 0)[..., None]
        scores = gather_per_image(features.scores, index) * is_matched
        scores = scores / scores.sum(2, keepdim=True).clamp(min=1)  # sigmoids can sum to more than 1
        xyxy = gather_per_image(features.xyxy, index).where(is_matched, boxes.xyxy)
        return xyxy, torch.cat([scores, (1 - scores.sum(2, keepdim=True)).clamp(min=0)], 2)

    def estimate_class_uncertainty(self, boxes: Boxes, embeddings: Tensor, settings: DropoutSettings) -> Tensor:
        classifier = self.network.get_submodule(self.architecture.classifier)
        if isinstance(classifier, nn.ModuleList):
            classifier = classifier[getattr(self.network.config, "eval_idx", -1)]
        # All boxes share the masks, so that a box's result does not depend on the others.
        masks = F.dropout(torch.ones(settings.passes, embeddings.shape[2], device=embeddings.device), settings.dropout)
        labels = boxes.labels[..., None]
        passes = [self._compute_scores(classifier(embeddings * mask)).gather(2, labels) for mask in masks]
        return torch.cat(passes, 2).var(2) * boxes.mask

    def estimate_box_uncertainty(self, features: Queries, boxes: Boxes, settings: JitterSettings) -> Tensor:
        """Use the queries that overlap a box as its jittered copies, weighted by their scores for its class."""
        scores = gather_per_image(features.scores.mT, boxes.labels)  # [B, K, Q]
        weights = F.normalize((compute_pairwise_iou(boxes.xyxy, features.xyxy) > SAME_OBJECT_IOU) * scores, p=1, dim=2)
        variance = (weights[..., None] * (features.xyxy[:, None] - boxes.xyxy[:, :, None]).square()).sum(2)
        return (variance.sqrt() / get_box_sizes(boxes.xyxy).clamp(min=1).repeat(1, 1, 2)).mean(2)

    def get_module_groups(self) -> ModuleGroups:
        groups: ModuleGroups = {"backbone": [], "neck": [], "head": []}
        for name, module in self.network.named_modules():
            is_backbone = f"{name}.".startswith(f"{self.architecture.backbone}.")
            group = groups["backbone" if is_backbone else "head" if HEAD_MODULE.search(name) else "neck"]
            group.append(nn.ParameterList(module.parameters(recurse=False)) if any(module.children()) else module)
        return groups

    def _get_class_layers(self) -> dict[str, nn.Module]:
        modules = self.named_modules(remove_duplicate=False)
        return {name: module for name, module in modules if CLASS_LAYER.search(name) and hasattr(module, "weight")}

    def get_class_parameters(self) -> dict[str, int]:
        layers = self._get_class_layers().items()
        return {name: 1 for prefix, layer in layers for name, _ in layer.named_parameters(prefix)}

    def build_export_module(self) -> nn.Module:
        return ExportableDetector(self)

    @property
    def pads_to_square(self) -> bool:
        return self.architecture.needs_square or bool(self.definition.padded_side)

    @property
    def max_object_capacity(self) -> int:
        config = self.network.config
        return getattr(config, "num_queries", None) or config.num_detection_tokens


class ExportableDetector(BatchedExportModule):
    def __init__(self, detector: TransformersDetector) -> None:
        super().__init__()
        self.detector = copy_with_plain_layers(detector)
        for layer in self.detector.modules():
            if isinstance(layer, Float32Linear):
                layer.__class__ = nn.Linear  # type: ignore[assignment]

    def forward(self, batch: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries = self.detector.decode_queries(batch, sizes)
        scores, labels, index = self.detector.select_top_queries(queries)
        xyxy = queries.xyxy.gather(1, index[..., None].expand(-1, -1, 4))
        is_valid = (scores > self.detector.settings.detections.min_score) & has_area(xyxy)
        scores, order = (scores * is_valid).topk(scores.shape[1])  # which moves the invalid rows to the end
        return xyxy.gather(1, order[..., None].expand(-1, -1, 4)), scores, labels.gather(1, order)


def scale_odds[Scores: (float, Tensor)](scores: Scores, factor: float) -> Scores:
    """Multiply the odds of `scores` by `factor`, which preserves their order."""
    return factor * scores / (1 + (factor - 1) * scores)


def _build_pixel_mask(pixels: Tensor, sizes: Tensor) -> Tensor:
    """Return [B, H, W] whether each pixel is inside its image of `sizes` [B, 2]."""
    ys, xs = (torch.arange(side, device=pixels.device) for side in pixels.shape[2:])
    return (ys < sizes[:, 1:])[:, :, None] & (xs < sizes[:, :1])[:, None]
