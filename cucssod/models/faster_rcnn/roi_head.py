"""The RoI head and its losses. R counts the RoIs, C the classes and D the head's units. Class C is background."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from cucssod.models.layers import Linear, apply_dropout
from cucssod.models.settings import RoiSettings
from cucssod.ops.boxes import (
    Boxes,
    PerImage,
    compute_box_areas,
    decode_boxes,
    encode_boxes,
    gather_per_image,
    join_boxes,
)
from cucssod.ops.matching import match_candidates, sample_matches
from cucssod.ops.pyramid import MultiScaleFeatures
from cucssod.ops.selection import PackedIndex, apply_in_chunks

POSITIVE_IOU = 0.5
DELTA_STDS = (0.1, 0.2)
FLIP_GAIN = 3  # the weights for flipped images learn faster, so that they and not the shared ones fit a changed class
ROIS_PER_CHUNK = 1024
SAMPLES_PER_BIN = 2  # along each axis


@dataclass(frozen=True)
class Rois(Boxes):
    """Proposals sampled for the losses. Their labels are their targets' classes, or background."""

    positive: Tensor  # [B, R]
    target: Tensor  # [B, R] the index of a positive's target box
    deltas: Tensor  # [B, R, 4] the regression targets


@dataclass(frozen=True)
class RoiOutputs(PerImage):
    logits: Tensor  # [B, R, C + 1]
    deltas: Tensor  # [B, R, 4] for each RoI's label


class RoiHead(nn.Module):
    def __init__(self, channels: int, num_classes: int, level_count: int, settings: RoiSettings) -> None:
        super().__init__()
        self.settings, self.num_classes, self.level_count = settings, num_classes, level_count
        self.first = Linear(channels * settings.bins**2, settings.width)
        self.second = Linear(settings.width, settings.width)
        self.classifier = Linear(settings.width, num_classes + 1)
        self.regressor = Linear(settings.width, 4 * (num_classes if settings.class_boxes else 1))
        nn.init.xavier_uniform_(self.first.weight)
        nn.init.xavier_uniform_(self.second.weight)
        nn.init.normal_(self.classifier.weight, std=0.01)
        nn.init.normal_(self.regressor.weight, std=0.001)
        for layer in (self.first, self.second, self.classifier, self.regressor):
            assert layer.bias is not None
            nn.init.zeros_(layer.bias)
        self.mirror = Linear(settings.width, num_classes + 1, bias=False) if settings.mirror_weights else None
        if self.mirror:
            nn.init.zeros_(self.mirror.weight)

    def sample_rois(self, proposals: Boxes, targets: Boxes) -> Rois:
        """Sample RoIs from the proposals and the targets, so that each target has a positive from the first step."""
        xyxy, valid = (torch.cat([targets.xyxy, proposals.xyxy], 1), torch.cat([targets.mask, proposals.mask], 1))
        xyxy = xyxy.where(valid[..., None], 0)
        matches = match_candidates(xyxy, targets, POSITIVE_IOU, POSITIVE_IOU)
        index, mask = sample_matches(matches, valid, self.settings.samples, self.settings.positive_share)
        xyxy, target, positive = (
            gather_per_image(xyxy, index),
            gather_per_image(matches.target, index),
            gather_per_image(matches.positive, index) & mask,
        )
        labels = gather_per_image(targets.labels, target).where(positive, self.num_classes)
        return Rois(
            xyxy, labels, mask, positive, target, encode_boxes(gather_per_image(targets.xyxy, target), xyxy, DELTA_STDS)
        )

    def select_positives(self, rois: Rois) -> Boxes:
        """Return the positive RoIs. The sampler puts them first, so the columns past their limit are dropped."""
        max_positives = int(self.settings.samples * self.settings.positive_share)
        return Boxes(rois.xyxy[:, :max_positives], rois.labels[:, :max_positives], rois.positive[:, :max_positives])

    def assign_boxes_to_levels(self, xyxy: Tensor, finest_stride: int) -> Tensor:
        """Return the pyramid level [R] from which to pool each box of xyxy [R, 4]."""
        cells = compute_box_areas(xyxy).nan_to_num().clamp(min=0).sqrt() / finest_stride  # padding may have any value
        return (cells / self.settings.cells + 1e-6).log2().floor().clamp(0, self.level_count - 1).long()

    def embed_rois(self, features: MultiScaleFeatures, xyxy: Tensor, image_index: Tensor) -> Tensor:
        """Apply RoIAlign and the first layer, which precede all dropout: xyxy [R, 4], image_index [R] -> [R, D]."""
        level = self.assign_boxes_to_levels(xyxy, features.strides[0])

        def embed_chunk(xyxy: Tensor, image_index: Tensor, level: Tensor) -> Tensor:
            pooled = features.roi_align(xyxy, image_index, level, self.settings.bins, SAMPLES_PER_BIN)
            return self.first(pooled.flatten(1)).relu_()

        # With gradients, each chunk would add a dense gradient of the whole pyramid.
        chunk_size = len(xyxy) if torch.is_grad_enabled() else ROIS_PER_CHUNK
        return apply_in_chunks(embed_chunk, chunk_size, xyxy, image_index, level)

    def compute_hidden(self, embeddings: Tensor) -> Tensor:
        """Return the input [R, D] of the classifier and the regressor for embeddings [R, D]."""
        rate = self.settings.dropout if self.training else 0
        return apply_dropout(self.second(apply_dropout(embeddings, rate)).relu_(), rate)

    def predict_deltas(self, hidden: Tensor, labels: Tensor) -> Tensor:
        """Return the deltas [R, 4] of hidden [R, D] for labels [R]. Background gets those of the last class."""
        deltas = self.regressor(hidden).unflatten(1, (-1, 4))
        column = labels.clamp(max=deltas.shape[1] - 1)
        return deltas.gather(1, column[:, None, None].expand(-1, 1, 4))[:, 0].float()

    def regress_boxes(self, hidden: Tensor, xyxy: Tensor, labels: Tensor | None = None) -> Tensor:
        """Regress xyxy [R, 4] as objects of the classes `labels` [R], by default the most probable ones."""
        labels = self.classifier(hidden)[:, :-1].argmax(1) if labels is None else labels
        return decode_boxes(self.predict_deltas(hidden, labels), xyxy, DELTA_STDS)

    def predict_probabilities(self, embeddings: Tensor) -> Tensor:
        """Return the class probabilities [R, C + 1] for embeddings [R, D]."""
        return self.classifier(self.compute_hidden(embeddings)).float().softmax(-1)

    def forward(self, features: MultiScaleFeatures, *roi_sets: Boxes) -> list[RoiOutputs]:
        """Run several sets of RoIs in one pass. The outputs are 0 outside each set's mask."""
        rois = join_boxes(*roi_sets)
        selection = PackedIndex(rois.mask)
        hidden = self.compute_hidden(self.embed_rois(features, selection.pack(rois.xyxy), selection.image))
        widths = [roi_set.mask.shape[1] for roi_set in roi_sets]
        scores = self.classifier(hidden).float()
        if self.mirror:
            scores = scores + FLIP_GAIN * features.is_flipped[selection.image, None].float() * self.mirror(hidden)
        logits = selection.unpack(scores).split(widths, 1)
        deltas = selection.unpack(self.predict_deltas(hidden, selection.pack(rois.labels))).split(widths, 1)
        return [RoiOutputs(*pair) for pair in zip(logits, deltas, strict=True)]


def compute_class_loss(outputs: RoiOutputs, rois: Rois, weights: Tensor | float = 1, focal_gamma: float = 0) -> Tensor:
    """Return the cross-entropy, averaged with `weights` [B, R]. With `focal_gamma` above 0, it is the focal loss."""
    weights = rois.mask * weights
    entropy = -outputs.logits.log_softmax(-1).gather(2, rois.labels[..., None])[..., 0]
    if focal_gamma:
        entropy = entropy * (1 - entropy.neg().exp()).clamp(min=1e-12) ** focal_gamma
    # Soft Teacher's code uses one normalizer; its paper has one each for foreground and background.
    return (weights * entropy).sum() / weights.sum().clamp(min=1)


def compute_box_loss(outputs: RoiOutputs, rois: Rois) -> Tensor:
    """Return the L1 loss of the positives divided by the number of all RoIs, so that few positives weigh no more."""
    roi_count = outputs.deltas.shape[1]  # the outputs may cover only `RoiHead.select_positives`
    errors = (outputs.deltas - rois.deltas[:, :roi_count]).abs().sum(-1)
    return errors.where(rois.positive[:, :roi_count], 0).sum() / rois.mask.sum().clamp(min=1)
