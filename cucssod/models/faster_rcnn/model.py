"""Faster R-CNN as a `Detector`. P counts the proposals per image."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from cucssod.models.backbone import Backbone
from cucssod.models.base import Detector, ModuleGroups
from cucssod.models.encoder import Encoder, HybridBackbone
from cucssod.models.faster_rcnn.export import ExportableFasterRCNN
from cucssod.models.faster_rcnn.fpn import FPN
from cucssod.models.faster_rcnn.roi_head import (
    DELTA_STDS,
    RoiHead,
    RoiOutputs,
    Rois,
    compute_box_loss,
    compute_class_loss,
)
from cucssod.models.faster_rcnn.rpn import RPN, RpnLosses
from cucssod.models.faster_rcnn.uncertainty import compute_box_jitter, compute_class_variance, sample_dropout_masks
from cucssod.models.settings import DetectorSettings, DropoutSettings, JitterSettings
from cucssod.ops.boxes import Boxes, PerImage, clip_boxes, decode_boxes, gather_per_image, has_area
from cucssod.ops.nms import apply_batched_nms, apply_box_voting
from cucssod.ops.pyramid import MultiScaleFeatures
from cucssod.ops.selection import PackedIndex, get_max_row_count
from cucssod.structures import Detections, ImageBatch, Targets


@dataclass(frozen=True)
class FasterRCNNOutputs(PerImage):
    rpn_losses: RpnLosses
    rois: Rois
    roi_outputs: RoiOutputs


class FasterRCNN(Detector[MultiScaleFeatures, FasterRCNNOutputs]):
    def __init__(self, settings: DetectorSettings, num_classes: int, backbone_weights: Path | None = None) -> None:
        super().__init__(settings, num_classes)
        strides, width = settings.pyramid.strides, settings.pyramid.width
        if encoder := Encoder(settings.encoder) if settings.encoder.enabled is True else None:
            self.backbone = HybridBackbone(settings.backbone, strides, backbone_weights, encoder)
        else:
            self.backbone = Backbone(settings.backbone, strides, backbone_weights)
        self.fpn = FPN(self.backbone.channels, settings.pyramid, encoder)
        self.rpn = RPN(width, settings.rpn)
        self.roi_head = RoiHead(width, num_classes, len(strides), settings.roi)
        self.to(memory_format=torch.channels_last)

    def extract_features(self, images: ImageBatch) -> MultiScaleFeatures:
        batch = self.backbone.preprocess_images(images)
        levels = self.fpn(self.backbone(batch), *batch.shape[2:])
        return MultiScaleFeatures(levels, self.fpn.strides, images.sizes, images.is_flipped)

    def generate_proposals(self, features: MultiScaleFeatures, *, training: bool) -> Boxes:
        rpn = self.settings.rpn
        candidate_count = rpn.train_candidates if training else rpn.test_candidates
        return self.rpn(features, candidate_count, rpn.proposals, training=training)

    def forward(self, images: ImageBatch, targets: Targets) -> FasterRCNNOutputs:
        return self.forward_heads(self.extract_features(images), targets.to_boxes())

    def forward_heads(self, features: MultiScaleFeatures, targets: Boxes) -> FasterRCNNOutputs:
        """Sample RoIs and anchors against `targets`, and run the RoI head and the RPN on them."""
        rois = self.roi_head.sample_rois(self.generate_proposals(features, training=True), targets)
        (roi_outputs,) = self.roi_head(features, rois)
        return FasterRCNNOutputs(self.rpn.compute_losses(features, targets), rois, roi_outputs)

    def compute_losses(self, outputs: FasterRCNNOutputs, targets: Targets, focal_gamma: float = 0) -> dict[str, Tensor]:
        """Return the RPN and RoI losses. A foreground RoI has the class weight of its target, and background has 1."""
        rois = outputs.rois
        weights = gather_per_image(targets.class_weights, rois.target).where(rois.positive, 1)
        return outputs.rpn_losses.compute_means() | {
            "class": compute_class_loss(outputs.roi_outputs, rois, weights, focal_gamma),
            "box": compute_box_loss(outputs.roi_outputs, rois),
        }

    @torch.no_grad()
    def predict_boxes(
        self, features: MultiScaleFeatures, score_threshold: float, *, training: bool = False
    ) -> Detections:
        head, settings = self.roi_head, self.settings.detections
        proposals = self.generate_proposals(features, training=training)
        selection = PackedIndex(proposals.mask)
        embeddings = head.embed_rois(features, selection.pack(proposals.xyxy), selection.image)
        if settings.refine:
            refined_xyxy = head.regress_boxes(head.compute_hidden(embeddings), selection.pack(proposals.xyxy))
            proposals = replace(proposals, xyxy=clip_boxes(selection.unpack(refined_xyxy), features.sizes))
            embeddings = head.embed_rois(features, selection.pack(proposals.xyxy), selection.image)
        hidden = head.compute_hidden(embeddings)
        probabilities = selection.unpack(head.classifier(hidden).float().softmax(-1)[:, :-1])  # [B, P, C]
        scores = probabilities.flatten(1)
        deltas = selection.unpack(head.regressor(hidden)).view(len(scores), -1, 4)  # [B, P * (C or 1), 4]

        # A box never suppresses one with a higher score, so only those above the threshold are decoded.
        scores, pair_index = scores.topk(get_max_row_count(scores > score_threshold))
        proposal_index, labels = pair_index // self.num_classes, pair_index % self.num_classes
        deltas = gather_per_image(deltas, pair_index if head.settings.class_boxes else proposal_index)
        xyxy = clip_boxes(
            decode_boxes(deltas, gather_per_image(proposals.xyxy, proposal_index), DELTA_STDS), features.sizes
        )
        candidates = Boxes(xyxy, labels, (scores > score_threshold) & has_area(xyxy))
        index, mask = apply_batched_nms(candidates, settings.nms_iou, settings.limit)
        embeddings = gather_per_image(selection.unpack(embeddings), gather_per_image(proposal_index, index))
        detections = Detections(
            gather_per_image(xyxy, index),
            gather_per_image(labels, index),
            mask,
            gather_per_image(scores, index),
            embeddings,
        )
        if settings.vote_iou == 1:
            return detections
        voters = clip_boxes(
            selection.unpack(head.regress_boxes(hidden, selection.pack(proposals.xyxy))), features.sizes
        )
        return replace(detections, xyxy=apply_box_voting(detections, voters, probabilities, settings.vote_iou))

    def rescore_boxes(self, features: MultiScaleFeatures, boxes: Boxes) -> tuple[Tensor, Tensor]:
        (outputs,) = self.roi_head(features, boxes)
        return decode_boxes(outputs.deltas, boxes.xyxy, DELTA_STDS), outputs.logits.softmax(2)

    def estimate_class_uncertainty(self, boxes: Boxes, embeddings: Tensor, settings: DropoutSettings) -> Tensor:
        selection, masks = PackedIndex(boxes.mask), sample_dropout_masks(self.roi_head, settings)
        variance = compute_class_variance(
            self.roi_head, selection.pack(embeddings), selection.pack(boxes.labels), masks
        )
        return selection.unpack(variance)

    def estimate_box_uncertainty(self, features: MultiScaleFeatures, boxes: Boxes, settings: JitterSettings) -> Tensor:
        return compute_box_jitter(self.roi_head, features, boxes, settings)

    def get_module_groups(self) -> ModuleGroups:
        return {"backbone": [self.backbone], "neck": [self.fpn, self.rpn], "head": [self.roi_head]}

    def get_class_parameters(self) -> dict[str, int]:
        row_counts = {"classifier": 1, "mirror": 1} | ({"regressor": 4} if self.settings.roi.class_boxes else {})
        names = (name for name, _ in self.roi_head.named_parameters("roi_head"))
        return {name: row_counts[layer] for name in names if (layer := name.split(".")[1]) in row_counts}

    def build_export_module(self) -> nn.Module:
        return ExportableFasterRCNN(self)

    @property
    def object_capacity(self) -> int:
        return min(self.settings.rpn.proposals // 2, super().object_capacity)
