"""STAC (Sohn et al., 2020): a supervised model labels the unlabeled images once, then trains on their strong views."""

from dataclasses import replace
from functools import cache, partial
from typing import ClassVar

import numpy as np

from cucssod.data.dataset import Annotations, Dataset
from cucssod.engine.stage import LabelStage, Stage
from cucssod.inference.calibration import find_count_threshold
from cucssod.inference.detection import PseudoLabelThresholds, iterate_feature_batches, to_source_annotations
from cucssod.loading.batch import AugmentedBatch
from cucssod.methods.base import TrainingData
from cucssod.methods.pseudo_labels import PseudoLabelSet
from cucssod.methods.settings.detection import StacSettings
from cucssod.methods.supervised import Supervised
from cucssod.structures import Detections

STORED_COLUMNS = ("image", "label", "xywh", "score")
AUTO_MIN_SCORE = 0.05  # with score="auto", the detections above this score are stored
AUTO_OBJECT_FRACTION = 0.8  # with score="auto", the pseudo-boxes per image as a fraction of the labeled boxes per image


class Stac(Supervised):
    Settings: ClassVar[type[StacSettings]] = StacSettings
    needs_unlabeled = True
    settings: StacSettings

    def build_stages(self, data: TrainingData) -> list[Stage | LabelStage]:
        burn_in = self.build_supervised_stage("burn-in", self.settings.self_training.burn_in, data)
        labeling = self.build_label_stage(
            "pseudo-boxes", data.unlabeled_dataset, partial(self.label_images, data.unlabeled_dataset)
        )
        get_labels = cache(partial(self.load_pseudo_labels, data))
        stage = Stage(
            "self-training",
            1 - burn_in.budget_fraction,
            lambda: self.build_streams(data, get_labels().dataset, weak=False),
            [self.build_update(lambda batch: self.compute_offline_losses(batch, get_labels()))],
            ["student"],
        )
        return [burn_in, labeling, stage]

    def filter_detections(self, views: AugmentedBatch, detections: Detections) -> Detections:
        """Return the `detections` that become pseudo-labels. STAC accepts all that pass its score threshold."""
        return detections

    def label_images(self, dataset: Dataset, indices: list[int]) -> dict[str, np.ndarray]:
        """Return the pseudo-boxes of the images `indices` as columns for the label store."""
        batches, score = [], self.settings.self_training.score
        for views, features in iterate_feature_batches(self.student, dataset, indices, self.settings.views):
            detections = self.student.predict_boxes(features, AUTO_MIN_SCORE if score == "auto" else score)
            batches.append(to_source_annotations(views, self.filter_detections(views, detections), views.rows))
        boxes = Annotations.concatenate(batches)
        return {column: getattr(boxes, column) for column in STORED_COLUMNS} | {"seen": np.array(indices)}

    def load_pseudo_labels(self, data: TrainingData) -> PseudoLabelSet:
        """Read the stored pseudo-boxes. Images without one are excluded, because they may have undetected objects."""
        shards = [dict(shard) for _, shard in data.store.iter_shards("pseudo-boxes")]
        boxes = Annotations.concatenate(
            [Annotations.from_columns(**{name: shard[name] for name in STORED_COLUMNS}) for shard in shards]
        )
        data.check_unlabeled_indices(image_indices := np.concatenate([shard["seen"] for shard in shards]))
        if self.settings.self_training.score == "auto":
            reference = data.unbiased_sample or data.reference or data.labeled
            expected_count = AUTO_OBJECT_FRACTION * len(reference.boxes) / len(reference) * len(image_indices)
            boxes = boxes[boxes.score > find_count_threshold(boxes.score, expected_count)]
        metrics = {"stored_boxes": float(len(boxes))}
        metrics |= data.audit.evaluate_stored_boxes(boxes, image_indices) if data.audit else {}
        indices = np.unique(boxes.image)
        dataset = replace(
            data.unlabeled_dataset.select_images(indices),
            boxes=replace(boxes, image=np.searchsorted(indices, boxes.image)),
        )
        return PseudoLabelSet(dataset, self.settings.self_training.weight, metrics)

    def build_pseudo_label_thresholds(self) -> PseudoLabelThresholds:
        score = self.settings.self_training.score
        return super().build_pseudo_label_thresholds() if score == "auto" else self.build_score_thresholds(score)
