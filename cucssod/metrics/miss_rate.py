"""The log-average miss rate of Dollár et al. (2012), with CityPersons' subsets."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from cucssod.data.dataset import Annotations, Dataset
from cucssod.errors import InputError
from cucssod.metrics.coco import group_by_label

MATCH_IOU, HEIGHT_MARGIN = 0.5, 1.25
REFERENCE_FPPI = 10 ** np.linspace(-2, 0, 9)  # false positives per image
CURVE_EXPONENTS = (-3, 1)  # log10 of the FPPI at the two ends of the reported curve
TOLERANCE = 1e-6
MAX_REGION_COPIES = 2_000_000  # shared ignore regions times classes


class Subset(NamedTuple):
    heights: tuple[float, float] = (0, np.inf)
    visible: tuple[float, float] = (0, 1)


SUBSETS = {
    "reasonable": Subset((50, np.inf), (0.65, 1)),
    "small": Subset((50, 75), (0.65, 1)),
    "heavy": Subset((50, np.inf), (0.2, 0.65)),
    "all": Subset((20, np.inf), (0.2, 1)),
}
ALL_BOXES = Subset()


@dataclass(frozen=True)
class Curve:
    """A miss-rate curve with one point per non-ignored detection, in descending score order."""

    fppi: np.ndarray
    miss_rates: np.ndarray

    def sample_at(self, fppi: np.ndarray) -> np.ndarray:
        """Return the miss rate of the last point at or below each value of `fppi`, or 1 if there is none."""
        return np.append(1, self.miss_rates)[np.searchsorted(self.fppi, fppi * (1 + 1e-12), side="right")]

    @property
    def log_average(self) -> float:
        return float(np.exp(np.log(self.sample_at(REFERENCE_FPPI).clip(min=1e-10)).mean()))


def broadcast_ignore_regions(ground_truth: Dataset) -> Dataset:
    """Copy the boxes of each all-ignored class, such as Caltech's "people", to the other classes as ignore regions."""
    boxes = ground_truth.boxes
    object_labels = np.unique(boxes.label[~boxes.ignored])
    regions = boxes[~np.isin(boxes.label, object_labels)]
    if len(regions) * len(object_labels) > MAX_REGION_COPIES:
        raise InputError(
            f"{ground_truth.source} has {len(regions):,} ignore regions that apply to each of "
            f"{len(object_labels):,} classes. For --metric miss-rate, their product is limited to "
            f"{MAX_REGION_COPIES:,}. Remove classes or regions."
        )
    copies = [replace(regions, label=np.full(len(regions), label), crowd=regions.ignored) for label in object_labels]
    return replace(ground_truth, boxes=Annotations.concatenate([boxes[np.isin(boxes.label, object_labels)], *copies]))


def compute_miss_rate_curves(
    ground_truth: Dataset, detections: Annotations, subset: Subset = ALL_BOXES
) -> dict[str, Curve]:
    """Return the curve of each class that has a box in `subset`. Boxes outside `subset` become ignore regions."""
    (min_height, max_height), (min_visible, max_visible), boxes = subset.heights, subset.visible, ground_truth.boxes
    is_counted = (min_height <= boxes.xywh[:, 3]) & (boxes.xywh[:, 3] <= max_height) & ~boxes.crowd & ~boxes.ignored
    is_counted &= (min_visible - TOLERANCE <= boxes.visible) & (boxes.visible <= max_visible + TOLERANCE)
    heights = detections.xywh[:, 3]
    detections = detections[(min_height / HEIGHT_MARGIN <= heights) & (heights < max_height * HEIGHT_MARGIN)]
    detections = detections[np.argsort(-detections.score, kind="stable")]
    predicted_dataset = replace(ground_truth, boxes=detections)
    is_matched, is_in_region = np.zeros((2, len(detections)), bool)
    for image_index in np.intersect1d(boxes.image, detections.image):
        indices, target_indices = (
            predicted_dataset.get_box_indices(image_index),
            ground_truth.get_box_indices(image_index),
        )
        is_region = ~is_counted[target_indices]  # the intersection with a region is divided by the detection's area
        ious = np.array(coco_mask.iou(detections.xywh[indices], boxes.xywh[target_indices], is_region.tolist()))
        ious *= (ious >= MATCH_IOU) & (detections.label[indices, None] == boxes.label[target_indices])
        is_in_region[indices], ious = ious[:, is_region].any(axis=1), ious[:, ~is_region]
        for row in np.flatnonzero(ious.any(axis=1)):
            if ious[row, column := ious[row].argmax()]:
                is_matched[indices[row]], ious[:, column] = True, 0
    curves, indices_by_label = {}, group_by_label(detections.label, len(ground_truth.classes))
    for label, object_count in zip(*np.unique(boxes.label[is_counted], return_counts=True), strict=True):
        indices = indices_by_label[label]
        is_correct = is_matched[indices][is_matched[indices] | ~is_in_region[indices]]
        fppi = (~is_correct).cumsum() / len(ground_truth)
        curves[ground_truth.classes[label].name] = Curve(fppi, 1 - is_correct.cumsum() / object_count)
    return curves


@dataclass(frozen=True)
class MissRates:
    miss_rate: float  # log-average, as the mean over the classes
    subsets: dict[str, float | None]  # None for a subset without boxes
    class_miss_rates: dict[str, float]
    curve: list[tuple[float, float]]  # false positives per image, and the miss rate there


def score_miss_rates(ground_truth: Dataset, detections: Annotations, subset: str | None) -> MissRates:
    """Return the miss rates on `subset`, or on all boxes if it is None, and the log-average of each of SUBSETS."""
    by_subset = {name: compute_miss_rate_curves(ground_truth, detections, ranges) for name, ranges in SUBSETS.items()}
    if not (curves := by_subset[subset] if subset else compute_miss_rate_curves(ground_truth, detections)):
        raise InputError(
            f"{ground_truth.source} has no box that counts for the miss rate. Check --subset and the labels."
        )
    fppi = np.logspace(*CURVE_EXPONENTS, 65)
    mean_curve = np.mean([curve.sample_at(fppi) for curve in curves.values()], axis=0)
    return MissRates(
        _average_over_classes(curves),
        {
            name: _average_over_classes(subset_curves) if subset_curves else None
            for name, subset_curves in by_subset.items()
        },
        {name: curve.log_average for name, curve in curves.items()},
        list(zip(fppi.tolist(), mean_curve.tolist(), strict=True)),
    )


def _average_over_classes(curves: dict[str, Curve]) -> float:
    return fmean(curve.log_average for curve in curves.values())
