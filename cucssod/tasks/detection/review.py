"""The `uncertainty` command for a detector: image ranking, selection and label errors."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cucssod.data.active_learning import find_unlabeled_images
from cucssod.data.copies import copy_images
from cucssod.data.dataset import Annotations, Dataset, merge_class_lists
from cucssod.data.formats.coco_writer import encode_coco
from cucssod.data.read import read_with_any_labels
from cucssod.data.validation import check_pixel_units
from cucssod.files import remove_output, write_bytes
from cucssod.metrics.coco import check_shared_classes
from cucssod.metrics.label_quality import match_predictions
from cucssod.metrics.uncertainty import ScoreBin, UncertaintyAssessment, assess_uncertainty
from cucssod.report.plots import write_uncertainty_plot
from cucssod.report.review_page import write_review_page
from cucssod.report.tables import RankedImage, rank_images, write_box_table, write_label_errors, write_ranking
from cucssod.runs.training_record import find_training_images
from cucssod.tasks.base import REVIEW_FILES
from cucssod.tasks.detection.predictor import label_images, open_detector
from cucssod.tasks.detection.selection import select_with_detector
from cucssod.tasks.inference import InferenceJob, locate_inputs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UncertaintyResult:
    images: int
    boxes: int
    mean_uncertainty: float | None  # None when there is no box
    mean_box_uncertainty: float | None
    most_uncertain: list[RankedImage]  # the first ten rows of the ranking
    page: Path
    ranking: Path
    box_table: Path
    plot: Path
    selected: list[str]  # the images to label next, in order
    auroc: dict[str, float | None] | None  # this and the next two need labelled data
    reliability: list[ScoreBin] | None
    label_errors: int | None  # the rows of label-errors.csv
    skipped: list[str]  # unreadable images
    label_agreement: float | None  # the model's best F1 score on the labels; below 0.5 it cannot judge them


def read_review_dataset(data: Path, directories: Sequence[Path], classes: Sequence[str]) -> Dataset:
    """Return the images of `data` with their ground truth, if they have any."""
    check_pixel_units(dataset := locate_inputs(read_with_any_labels(data, directories, classes), directories))
    return replace(dataset, boxes=Annotations.from_columns()) if dataset.pseudo_labeled else dataset


def write_review(job: InferenceJob, select: int, min_score: float) -> UncertaintyResult:
    page, ranking_file, box_file, plot_file, error_file, selected_file = (job.out / name for name in REVIEW_FILES)
    run, dataset, hardware, copies = job.run, job.dataset, job.hardware, job.out / "selected"
    detector, metadata = open_detector(run, hardware)
    check_shared_classes(dataset, metadata.classes, str(run))
    rule = metadata.rule.with_candidate_threshold(min_score)
    cache = job.open_cache(box_file, rule, select > 0)
    labeled, skipped = label_images(job, detector, metadata, rule, cache, with_embeddings=select > 0)
    ranking, boxes = rank_images(labeled), labeled.boxes
    dataset = dataset.select_subset(np.isin(dataset.paths, labeled.paths)) if skipped else dataset
    is_unlabeled = find_unlabeled_images(dataset)
    ground_truth, assessment = _compare_with_labels(dataset, labeled, is_unlabeled)
    if ground_truth and (trained_count := find_training_images(run, ground_truth).sum()):
        log.warning(
            f"{run} was trained on {trained_count} of these {len(ground_truth)} labelled images. It has memorised "
            "their labels, so the AUROC and the reliability are overstated, and label errors there may go unnoticed."
        )
    if assessment and assessment.is_model_weak:
        log.warning(
            f"{run} is too weak to judge these labels: its best F1 score on them is {assessment.agreement:.2f}, so "
            "most rows of label-errors.csv are errors of the model. Train it for longer or on more labels."
        )
    candidates = np.flatnonzero(is_unlabeled | (not is_unlabeled.any()))
    selected = select_with_detector(job, detector, metadata, labeled, candidates, select)

    def write_files() -> None:
        remove_output(error_file, selected_file, copies)
        write_ranking(ranking_file, ranking)
        write_box_table(box_file, labeled)
        write_uncertainty_plot(plot_file, boxes, min(rule.min_scores), rule.max_uncertainty)
        if ground_truth and assessment:
            write_label_errors(error_file, ground_truth, assessment)
        if select:
            _write_selection(labeled, selected, selected_file, copies)
        write_review_page(page, labeled, selected, ground_truth, assessment)
        cache.clear_chunks()

    hardware.processes.run_on_main_process(write_files)
    return UncertaintyResult(
        len(labeled),
        len(boxes),
        float(boxes.uncertainty.mean()) if len(boxes) else None,
        float(boxes.box_uncertainty.mean()) if len(boxes) else None,
        ranking[:10],
        page,
        ranking_file,
        box_file,
        plot_file,
        [labeled.file_names[index] for index in selected],
        assessment.auroc if assessment else None,
        assessment.reliability if assessment else None,
        len(assessment.label_errors) if assessment else None,
        skipped,
        assessment.agreement if assessment else None,
    )


def _compare_with_labels(
    dataset: Dataset, labeled: Dataset, is_unlabeled: np.ndarray
) -> tuple[Dataset | None, UncertaintyAssessment | None]:
    """Return the ground truth in `dataset`, and the assessment of the predictions in `labeled` against it."""
    if not len(dataset.boxes):
        return None, None
    all_classes = merge_class_lists(dataset.classes, labeled.classes)
    ground_truth, predictions = dataset.with_classes(all_classes), labeled.with_classes(all_classes)
    if is_unlabeled.any():
        log.info(f"{is_unlabeled.sum()} images seem to be unlabelled, so only the others are compared with labels.")
        ground_truth, predictions = ground_truth.select_subset(~is_unlabeled), predictions.select_subset(~is_unlabeled)
    return ground_truth, assess_uncertainty(match_predictions(ground_truth, predictions.boxes))


def _write_selection(labeled: Dataset, indices: np.ndarray, listing: Path, copies: Path) -> None:
    selected = labeled.select_images(indices)
    copy_images(labeled.paths, indices, copies)
    write_bytes(listing, encode_coco(replace(selected, boxes=selected.boxes[selected.boxes.accepted]), listing))
