"""COCO's box metrics, through hotcoco. The tests check that they equal those of pycocotools."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import hotcoco
import numpy as np

from cucssod.data.dataset import Annotations, Category, Dataset, merge_class_lists
from cucssod.errors import InputError
from cucssod.metrics.detection_limit import compute_detection_limit

log = logging.getLogger(__name__)
CLASSES_PER_CHUNK = 128  # hotcoco allocates about 0.4 MB per class, however few boxes the class has
MAX_LISTED_CLASSES = 20

STAT_NAMES = (
    "AP", "AP50", "AP75", "AP small", "AP medium", "AP large",
    "AR at 1", "AR at 10", "AR at the limit", "AR small", "AR medium", "AR large",
)  # fmt: skip


@dataclass(frozen=True)
class ClassScore:
    boxes: int
    ap: float | None  # None for a class without ground truth
    ap_50: float | None


@dataclass(frozen=True)
class CocoScores:
    map: float
    map_50: float
    stats: list[float]  # in the order of STAT_NAMES; -1 where the ground truth has no box of that size
    per_class: dict[str, ClassScore]
    max_detections: int  # the number that is scored per image and class


def compute_image_ids(ground_truth: Dataset) -> np.ndarray:
    """Return the id [N] that hotcoco gets for each image. As in pycocotools, the id order breaks ties in score."""
    ids = ground_truth.image_ids
    order = sorted(range(len(ids)), key=lambda index: (isinstance(ids[index], str), ids[index]))
    return np.argsort(order) + 1


def compute_max_detections(ground_truth: Dataset) -> int:
    """Return the number of detections that are scored per image and class."""
    boxes = ground_truth.boxes
    _, box_counts = np.unique(boxes.image * len(ground_truth.classes) + boxes.label, return_counts=True)
    return compute_detection_limit(int(box_counts.max(initial=0)))


def group_by_label(labels: np.ndarray, class_count: int) -> list[np.ndarray]:
    """Return the indices into `labels` of each class, in ascending order."""
    return np.split(np.argsort(labels, kind="stable"), np.bincount(labels, minlength=class_count).cumsum()[:-1])


def match_boxes(
    ground_truth: Dataset, detections: Annotations, *, by_size: bool
) -> Iterator[tuple[np.ndarray, hotcoco.COCOeval]]:
    """Yield the labels and the matched boxes of each chunk of the classes that have ground truth.

    COCO scores classes independently, so chunks bound the memory without changing a score. `detections` indexes images
    and classes as `ground_truth` does.
    """
    image_ids, limit = compute_image_ids(ground_truth), compute_max_detections(ground_truth)
    present_labels = np.unique(ground_truth.boxes.label)
    target_groups = group_by_label(ground_truth.boxes.label, len(ground_truth.classes))
    detection_groups = group_by_label(detections.label, len(ground_truth.classes))
    for start in range(0, len(present_labels), CLASSES_PER_CHUNK):
        labels = present_labels[start : start + CLASSES_PER_CHUNK]
        boxes = ground_truth.boxes[np.concatenate([target_groups[label] for label in labels])]
        indices = np.concatenate([detection_groups[label] for label in labels])
        used_ids = image_ids[np.union1d(boxes.image, detections.image[indices])]
        reference = hotcoco.COCO.from_arrays(
            [{"id": image_id, "width": 0, "height": 0} for image_id in sorted(used_ids.tolist())],
            [{"id": label + 1, "name": str(label)} for label in labels.tolist()],
            image_ids[boxes.image],
            boxes.label + 1,
            boxes.xywh,
            area=boxes.area,
            iscrowd=boxes.crowd,
        )
        columns = [
            image_ids[detections.image[indices]],
            detections.xywh[indices],
            detections.score[indices],
            detections.label[indices] + 1,
        ]
        evaluation = hotcoco.COCOeval(reference, reference.load_res(np.column_stack(columns)), "bbox")
        params = evaluation.params
        params.max_dets = [1, 10, limit] if by_size else [limit]
        if not by_size:
            params.area_rng, params.area_rng_lbl = params.area_rng[:1], params.area_rng_lbl[:1]
        evaluation.params = params
        evaluation.evaluate()
        yield labels, evaluation


def _accumulate_tables(evaluation: hotcoco.COCOeval) -> tuple[np.ndarray, np.ndarray]:
    """Return precision [IoU, recall, class, size] at the highest limit, and recall [IoU, class, size, limit]."""
    evaluation.accumulate()
    tables = evaluation.eval
    assert tables is not None
    return tables["precision"][..., -1], tables["recall"]


def compute_precision_curves(ground_truth: Dataset, detections: Annotations) -> dict[int, np.ndarray]:
    """Return the precision [2, 101] of each label with ground truth, at IoU 0.5 and 0.75, for recalls from 0 to 1."""
    curves: dict[int, np.ndarray] = {}
    for labels, evaluation in match_boxes(ground_truth, detections, by_size=False):
        precision = _accumulate_tables(evaluation)[0][..., 0][[0, 5]]
        curves.update(zip(labels.tolist(), np.moveaxis(precision, 2, 0), strict=True))
    return curves


def score_boxes(ground_truth: Dataset, detections: Annotations) -> CocoScores:
    # COCO's own summary requires a limit of 100, so it is recomputed here.
    # As in COCO, -1 marks a class and size without ground truth.
    class_stats = np.full((len(STAT_NAMES), len(ground_truth.classes)), -1.0)
    for labels, evaluation in match_boxes(ground_truth, detections, by_size=True):
        precision, recall = _accumulate_tables(evaluation)
        ap, ar = precision.mean(axis=1), recall.mean(axis=0)  # [IoU, class, size] and [class, size, limit]
        mean_ap = ap.mean(axis=0)
        chunk_stats = [mean_ap[:, 0], ap[0, :, 0], ap[5, :, 0], *mean_ap[:, 1:].T, *ar[:, 0].T, *ar[:, 1:, -1].T]
        class_stats[:, labels] = chunk_stats
    stats = [float(row[row >= 0].mean()) if (row >= 0).any() else -1.0 for row in class_stats]
    object_labels = ground_truth.boxes.label[~ground_truth.boxes.crowd]
    counts = np.bincount(object_labels, minlength=len(ground_truth.classes)).tolist()
    per_class = {
        name: ClassScore(count, *aps) if count else ClassScore(0, None, None)
        for name, count, aps in zip(ground_truth.class_names, counts, class_stats[:2].T.tolist(), strict=True)
    }
    return CocoScores(stats[0], stats[1], stats, per_class, compute_max_detections(ground_truth))


def check_shared_classes(ground_truth: Dataset, predicted: Sequence[Category], predictor: str) -> None:
    """Raise InputError if `predicted` has no class name of `ground_truth`, and warn if it lacks some."""
    present = [ground_truth.classes[label].name for label in np.unique(ground_truth.boxes.label)]
    known = {category.name for category in predicted}
    missing = [name for name in present if name not in known]
    if present and missing == present:
        raise InputError(
            f"{ground_truth.source} ({', '.join(present[:5])}) and {predictor} ({', '.join(sorted(known)[:5])}) "
            "have no class in common. Classes match by name: give them the same names."
        )
    if missing:
        names = ", ".join(missing[:MAX_LISTED_CLASSES])
        remainder = f" and {len(missing) - MAX_LISTED_CLASSES:,} more" if len(missing) > MAX_LISTED_CLASSES else ""
        log.warning(f"{predictor} lacks these classes of {ground_truth.source}, which score 0: {names}{remainder}.")


def align_ground_truth_classes(ground_truth: Dataset, predicted: Sequence[Category], predictor: str) -> Dataset:
    """Return `ground_truth` with the `predicted` classes first, so that predicted labels need no remapping."""
    check_shared_classes(ground_truth, predicted, predictor)
    return ground_truth.with_classes(merge_class_lists(predicted, ground_truth.classes))
