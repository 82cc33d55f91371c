"""The stages of the synthesis method, and the detector's losses in it."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cucssod.data.dataset import Annotations, Dataset
from cucssod.engine.stage import LabelStage, Stage
from cucssod.errors import InputError, RunError
from cucssod.inference.detection import PseudoLabelThresholds, iterate_feature_batches
from cucssod.loading.batch import AugmentedBatch, collate_images
from cucssod.loading.image_reader import InMemoryDataset
from cucssod.loading.loader import DataSource
from cucssod.methods.base import TrainingData
from cucssod.methods.settings.detection import (
    SYNTHESIS_DEFAULTS,
    SynthesisRunSettings,
)
from cucssod.methods.stac import Stac
from cucssod.methods.synthesis.adversarial_training import AdversarialTrainer
from cucssod.models.faster_rcnn.model import FasterRCNN, FasterRCNNOutputs
from cucssod.models.faster_rcnn.roi_head import compute_box_loss, compute_class_loss
from cucssod.models.refiner import Refiner, extract_box_crops
from cucssod.ops.boxes import Boxes, gather_per_image, get_box_sizes, join_boxes, join_images
from cucssod.ops.matching import match_candidates
from cucssod.ops.pyramid import MultiScaleFeatures
from cucssod.structures import Detections, Targets

OBJECT_IOU, BACKGROUND_IOU = 0.7, 0.5  # with a ground-truth box; proposals between the two give no crop
CROPS_PER_IMAGE = {"objects": 24, "background": 16, "unlabeled": 8}
WARMUP_FRACTION = 0.3  # of the time for the PRC and the generator
GRID_ROWS, GRID_COLUMNS = 3, 8


class Synthesis(Stac):
    Settings = SynthesisRunSettings
    defaults = SYNTHESIS_DEFAULTS
    detector_class = FasterRCNN
    settings: SynthesisRunSettings
    student: FasterRCNN
    played: Tensor  # [] whether the PRC has begun to train

    def __init__(self, settings: SynthesisRunSettings, student: FasterRCNN) -> None:
        super().__init__(settings, student)
        refiner = Refiner(settings.refiner, settings.model.backbone, student.num_classes)
        self.game = AdversarialTrainer(settings.game, refiner)
        self.register_buffer("played", torch.tensor(False))

    def build_stages(self, data: TrainingData) -> list[Stage | LabelStage]:
        burn_in, labeling, self_training = super().build_stages(data)
        assert isinstance(self_training, Stage)
        if not (settings := self.settings.synthesis).refine:
            return [burn_in, labeling, self_training]
        if not len(data.reference.boxes):
            raise InputError(
                "The PRC of --method synthesis needs ground truth, but --labeled has only a model's pseudo-labels. "
                "Add labels that a person made, or --set synthesis.refine=false."
            )
        fraction, streams = self_training.budget_fraction * settings.share, partial(self.build_crop_streams, data)
        warmup_fraction = fraction * WARMUP_FRACTION * self.settings.game.generate
        warmup_updates, begin_warmup = [self.game.build_warmup_update()], partial(self.initialize_generator, data)
        crop_labeled = partial(self.extract_labeled_crops, data.reference)
        crop_unlabeled = partial(self.extract_unlabeled_crops, data.unlabeled_dataset)
        return [
            burn_in,
            self.build_label_stage("labeled-crops", data.reference, crop_labeled, settings.images),
            self.build_label_stage("unlabeled-crops", data.unlabeled_dataset, crop_unlabeled, settings.images),
            Stage("generator", warmup_fraction, streams, warmup_updates, [], begin_warmup),
            Stage("game", fraction - warmup_fraction, streams, self.game.build_updates(), [], self.initialize_refiner),
            labeling,
            replace(self_training, budget_fraction=self_training.budget_fraction - fraction),
        ]

    # 1. Crops of the base detector's proposals

    def extract_labeled_crops(self, labeled: Dataset, indices: list[int]) -> dict[str, np.ndarray]:
        """Return object and background crops of the ground truth and the proposals of the images `indices`."""
        batches: dict[str, list[tuple[AugmentedBatch, Boxes]]] = {"objects": [], "background": []}
        for views, features in iterate_feature_batches(self.student, labeled, indices, self.settings.views):
            ground_truth = views.get_targets()
            boxes = join_boxes(ground_truth, self.student.generate_proposals(features, training=False))
            matches = match_candidates(boxes.xyxy, ground_truth, BACKGROUND_IOU, OBJECT_IOU)
            labels = gather_per_image(ground_truth.labels, matches.target).where(
                matches.positive, self.student.num_classes
            )
            for crop_type, keep in (("objects", matches.positive), ("background", matches.negative)):
                batches[crop_type].append((views, replace(boxes, labels=labels).where(keep)))
        object_columns = self._extract_crops("objects", batches["objects"])
        return object_columns | self._extract_crops("background", batches["background"])

    def extract_unlabeled_crops(self, dataset: Dataset, indices: list[int]) -> dict[str, np.ndarray]:
        """Return crops of the best proposals of the images `indices`."""
        batches = iterate_feature_batches(self.student, dataset, indices, self.settings.views)
        proposals = [(views, self.student.generate_proposals(features, training=False)) for views, features in batches]
        return self._extract_crops("unlabeled", proposals)

    def _extract_crops(self, crop_type: str, batches: list[tuple[AugmentedBatch, Boxes]]) -> dict[str, np.ndarray]:
        """Return crops [N, h, w, 3] and labels [N] of the first `CROPS_PER_IMAGE[kind]` boxes of each image."""
        width, height = size = self.settings.refiner.crop
        crops, labels = [np.empty((0, height, width, 3), np.uint8)], [np.empty(0, np.int64)]
        for views, boxes in batches:
            boxes = boxes.where(boxes.mask.cumsum(1) <= CROPS_PER_IMAGE[crop_type])
            crops.append(extract_box_crops(views.images, boxes, size).permute(0, 2, 3, 1).cpu().numpy())
            labels.append(boxes.labels[boxes.mask].cpu().numpy())
        return {crop_type: np.concatenate(crops), f"{crop_type}_labels": np.concatenate(labels)}

    def load_crops(self, data: TrainingData, crop_type: str) -> tuple[np.ndarray, np.ndarray]:
        shards = data.store.iter_shards("unlabeled-crops" if crop_type == "unlabeled" else "labeled-crops")
        crops, labels = zip(*((shard[crop_type], shard[f"{crop_type}_labels"]) for _, shard in shards), strict=True)
        return np.concatenate(crops), np.concatenate(labels)

    def build_crop_streams(self, data: TrainingData) -> dict[str, DataSource]:
        streams, size = {}, self.settings.refiner.crop
        for crop_type in CROPS_PER_IMAGE:
            crops, labels = self.load_crops(data, crop_type)
            if not (count := len(crops)):
                raise RunError(f"The base detector gave no {crop_type} crop to train the PRC on. Use another --method.")
            boxes = Annotations.from_columns(range(count), labels, [(0, 0, *size)] * count)
            names, sizes = [""] * count, np.tile(size, (count, 1))
            dataset = InMemoryDataset(
                Path(crop_type), [], list(range(count)), names, sizes, boxes, [], names, pixels=list(crops)
            )
            streams[crop_type] = DataSource(
                dataset, self.settings.game.batch, {crop_type: lambda augmenter, view: view}
            )
        return streams

    # 2. Adversarial training, whose losses are in adversarial_training.py

    def initialize_generator(self, data: TrainingData) -> None:
        crop_sets = (self.load_crops(data, crop_type) for crop_type in ("objects", "background"))
        self.game.set_reference_crops(*map(np.concatenate, zip(*crop_sets, strict=True)))

    def initialize_refiner(self) -> None:
        self.game.refiner.backbone.network.load_state_dict(self.student.backbone.network.state_dict())
        self.played.fill_(True)

    def get_trained_refiner(self) -> Refiner | None:
        return self.game.refiner if self.played else None

    def render_sample_grid(self, data: TrainingData) -> np.ndarray | None:
        """Return a grid [h, w, 3] with real crops on the left, and generated ones of the same classes on the right."""
        if not (self.played and self.settings.game.generate):
            return None
        crops, labels = self.load_crops(data, "objects")
        indices = np.linspace(0, len(crops) - 1, GRID_ROWS * GRID_COLUMNS).astype(int)
        with torch.no_grad():
            outputs = self.game.generator.eval()(torch.from_numpy(labels[indices]).to(self.played.device))
        generated = ((outputs + 1) * 127.5).round().byte().permute(0, 2, 3, 1).cpu().numpy()
        framed = np.pad([crops[indices], generated], [(0, 0), (0, 0), (1, 1), (1, 1), (0, 0)], constant_values=255)
        halves = [np.vstack([np.hstack(list(row)) for row in np.split(half, GRID_ROWS)]) for half in framed]
        return np.hstack([halves[0], np.full((len(halves[0]), 12, 3), 255, np.uint8), halves[1]])

    # 3. The detector and the PRC predict pseudo-labels, and the detector trains on (equations 9 to 11).

    def filter_detections(self, views: AugmentedBatch, detections: Detections) -> Detections:
        if not (refiner := self.get_trained_refiner()):
            return detections
        return detections.where(refiner.score_boxes(views.images, detections) > self.settings.synthesis.score)

    def compute_joint_losses(
        self, labeled: AugmentedBatch, unlabeled: AugmentedBatch, pseudo_targets: Targets, unlabeled_weight: float
    ) -> dict[str, Tensor]:
        """Return the losses without background on unlabeled images, where objects may be undetected."""
        targets, labeled_count = join_images(Targets.from_boxes(labeled.get_targets()), pseudo_targets), len(labeled)
        features = self.student.extract_features(collate_images(labeled, unlabeled))
        outputs = self.student.forward_heads(features, targets)
        rois, roi_outputs = outputs.rois[labeled_count:], outputs.roi_outputs[labeled_count:]
        unlabeled_losses = {
            "class": compute_class_loss(roi_outputs, rois, rois.positive.float()),
            "box": compute_box_loss(roi_outputs, rois),
        }
        terms = self.student.compute_losses(outputs[:labeled_count], targets[:labeled_count])
        neighbor_loss = self.settings.synthesis.consistency * self.compute_neighbor_loss(features, outputs)
        return terms | self.scale_unlabeled_losses(unlabeled_weight, unlabeled_losses) | {"neighbors": neighbor_loss}

    def compute_neighbor_loss(self, features: MultiScaleFeatures, outputs: FasterRCNNOutputs) -> Tensor:
        """Return the mean squared distance between the class probabilities of positive RoIs and of shifted copies."""
        positives = self.student.roi_head.select_positives(outputs.rois)
        shifts = self.settings.synthesis.neighborhood * (2 * torch.rand_like(positives.xyxy) - 1)
        neighbors = replace(positives, xyxy=positives.xyxy + shifts * get_box_sizes(positives.xyxy).repeat(1, 1, 2))
        (neighbor_outputs,) = self.student.roi_head(features, neighbors)
        logits = outputs.roi_outputs.logits[:, : positives.mask.shape[1]]
        differences = logits.softmax(-1) - neighbor_outputs.logits.softmax(-1)
        return (differences.square().sum(-1) * positives.mask).sum() / positives.mask.sum().clamp(min=1)

    def build_pseudo_label_thresholds(self) -> PseudoLabelThresholds:
        return (
            super()
            .build_pseudo_label_thresholds()
            .model_copy(update={"min_refined_score": self.settings.synthesis.score})
        )
