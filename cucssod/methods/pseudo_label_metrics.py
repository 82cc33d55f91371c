"""Evaluation of pseudo-labels against ground truth during a run. The metrics are logged, and never trained on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace

import numpy as np
from torch import Tensor

from cucssod.data.dataset import Annotations, Dataset
from cucssod.engine.stage import to_metric_tensors
from cucssod.inference.detection import to_source_annotations
from cucssod.loading.batch import AugmentedBatch
from cucssod.metrics.label_quality import LabelCounts, match_image_predictions
from cucssod.structures import Detections

OUTCOMES = [field.name for field in fields(LabelCounts)]
MAX_LOGGED_CLASSES = 100


@dataclass(frozen=True)
class PseudoLabelEvaluator:
    ground_truth: Dataset  # the unlabeled images with their boxes; the model's classes come first
    is_annotated: np.ndarray  # [N] whether the ground truth lists the image

    def evaluate_batch(self, views: AugmentedBatch, accepted: Detections) -> dict[str, Tensor]:
        boxes = to_source_annotations(views, accepted, range(len(views)))
        counts = self._count_outcomes(
            (image_index, boxes[boxes.image == index]) for index, image_index in enumerate(views.rows)
        )
        return to_metric_tensors(counts, views.device)

    def evaluate_stored_boxes(self, boxes: Annotations, image_indices: np.ndarray) -> dict[str, float]:
        """Return the metrics of the stored pseudo-boxes `boxes` of the images `image_indices`."""
        labeled = replace(self.ground_truth, boxes=boxes)
        return self._count_outcomes(
            (image_index, labeled.get_image_boxes(image_index)) for image_index in image_indices
        )

    def _count_outcomes(self, images: Iterable[tuple[int, Annotations]]) -> dict[str, float]:
        """Return the boxes per image of each outcome, overall and per class, from (image index, pseudo-boxes)."""
        num_classes, image_count = len(self.ground_truth.classes), 0
        counts = np.zeros((num_classes, len(OUTCOMES)))
        for image_index, pseudo_boxes in images:
            if self.is_annotated[image_index]:
                counts += match_image_predictions(
                    self.ground_truth.get_image_boxes(image_index), pseudo_boxes
                ).count_by_class(num_classes)
            image_count += 1
        groups = {"audit": counts.sum(axis=0)}
        if num_classes <= MAX_LOGGED_CLASSES:
            groups |= {f"class_audit/{label}": class_counts for label, class_counts in enumerate(counts)}
        return {
            f"{group}/{outcome}": count / image_count
            for group, class_counts in groups.items()
            for outcome, count in zip(OUTCOMES, class_counts.tolist(), strict=True)
        }


def compute_audit_precision_recall(means: Mapping[str, float]) -> dict[str, float]:
    """Return precision and recall from the mean counts of several steps. A mean of per-step ratios would be biased."""
    if "audit/correct" not in means:
        return {}
    counts = LabelCounts(*(means[f"audit/{outcome}"] for outcome in OUTCOMES))
    return {"audit/precision": counts.precision, "audit/recall": counts.recall}
