"""Writing a detector's boxes, for `predict` and `pseudolabel`."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from cucssod.data.copies import build_output_names
from cucssod.data.dataset import Annotations, Dataset
from cucssod.data.formats.coco_writer import CocoAppender, open_coco_appender
from cucssod.data.names import normalize_class_name
from cucssod.data.read import check_class_names
from cucssod.data.validation import check_pixel_units
from cucssod.data.write import list_output_files, write_labels
from cucssod.errors import InputError
from cucssod.files import remove_output, replace_directory_atomically
from cucssod.inference.detection import PseudoLabelThresholds
from cucssod.inference.model_file import DetectorMetadata
from cucssod.loading.image_reader import InMemoryDataset
from cucssod.metrics.coco import align_ground_truth_classes
from cucssod.metrics.label_quality import LabelCounts, match_predictions
from cucssod.metrics.uncertainty import calibrate_score_threshold
from cucssod.models.base import Detector
from cucssod.outputs import LABELS_SIGNATURE, Outputs, declare_outputs
from cucssod.report.gallery import draw_boxes, write_drawing
from cucssod.tasks.base import LabelOptions
from cucssod.tasks.detection.predictor import detect_objects, label_images, open_detector
from cucssod.tasks.inference import InferenceJob, require_all_images
from cucssod.tasks.video_inference import predict_videos

MIN_CALIBRATED_SCORE = 0.2  # the lowest threshold that --min-precision may choose


@dataclass(frozen=True)
class PredictResult:
    predictions: Path
    drawings: Path | None
    images: int
    boxes: int
    classes: dict[str, int]  # the box count of each class
    role: str  # whether the model is a teacher or a student
    skipped: list[str]  # unreadable images and videos
    frames: int = 0  # of `images`: the frames of videos


@dataclass(frozen=True)
class PseudolabelResult:
    out: Path
    images: int
    boxes: int  # in the file
    accepted: int
    classes: dict[str, int]  # the accepted box count of each class
    min_scores: dict[str, float]  # the score threshold of each class
    expected_precision: float | None  # of the same thresholds on the validation data
    expected_recall: float | None
    skipped: list[str]  # unreadable images


def declare_prediction_outputs(out: Path) -> Outputs:
    return declare_outputs([out / "predictions.json"], [out / "drawn"], LABELS_SIGNATURE)


def write_predictions(job: InferenceJob, min_score: float, draw: bool) -> PredictResult:
    listing, drawings = job.out / "predictions.json", job.out / "drawn"
    detector, metadata = open_detector(job.run, job.hardware)
    rule = metadata.rule.with_candidate_threshold(min_score)
    cache, run_on_main = job.open_cache(listing, rule), job.hardware.processes.run_on_main_process
    if len(job.dataset):
        labeled, skipped = label_images(job, detector, metadata, rule, cache)
    else:
        labeled, skipped = _select_output_classes(job, replace(job.dataset, classes=metadata.classes)), []
    labeled = replace(labeled, boxes=_accept_all_boxes(labeled.boxes))
    frame_count, class_counts = 0, labeled.class_counts
    appender: CocoAppender | None = None  # of the main process

    def write_images() -> Path | None:
        """Begin both outputs, and return the scratch directory of the drawings."""
        nonlocal appender
        appender = stack.enter_context(open_coco_appender(labeled, listing, model=metadata.origin))
        return _draw_images(labeled, stack.enter_context(replace_directory_atomically(drawings))) if draw else None

    def predict_frames(frames: InMemoryDataset) -> Dataset:
        nonlocal frame_count, class_counts
        boxes, _ = detect_objects(detector, frames, metadata.views, job.hardware, rule, job.seed)
        first_id = len(job.dataset) + frame_count + 1
        image_ids = list[int | str](range(first_id, first_id + len(frames)))
        result = replace(frames, classes=metadata.classes, boxes=_accept_all_boxes(boxes), image_ids=image_ids)
        result = result.with_classes(labeled.classes)
        frame_count, class_counts = frame_count + len(frames), class_counts + result.class_counts
        return result

    def write_frames(frames: InMemoryDataset, result: Dataset) -> Callable[[int], np.ndarray]:
        assert appender
        appender.append_dataset(result)
        return lambda index: np.asarray(draw_boxes(Image.fromarray(frames.pixels[index]), result, index))

    with ExitStack() as stack:
        directory = run_on_main(write_images)
        skipped += predict_videos(job, predict_frames, write_frames, directory)
        run_on_main(stack.close)
    if not draw:
        run_on_main(partial(remove_output, drawings))
    run_on_main(cache.clear_chunks)
    counts = dict(zip(labeled.class_names, class_counts.tolist(), strict=True))
    image_count, box_count = len(labeled) + frame_count, sum(counts.values())
    return PredictResult(
        listing, drawings if draw else None, image_count, box_count, counts, metadata.role, skipped, frame_count
    )


def _select_output_classes(job: InferenceJob, dataset: Dataset) -> Dataset:
    names = check_class_names(job.classes, dataset.class_names, "the model")
    return dataset.restrict_classes(names) if names else dataset


def _accept_all_boxes(boxes: Annotations) -> Annotations:
    return replace(boxes, accepted=np.ones(len(boxes), bool))


def _draw_images(labeled: Dataset, directory: Path) -> Path:
    paths = [directory / name for name in build_output_names(labeled.paths, ".jpg")] if len(labeled) else []
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as executor:
        list(executor.map(lambda path, index: write_drawing(path, labeled, index), paths, range(len(labeled))))
    return directory


def declare_label_outputs(run: Path, out: Path, options: LabelOptions) -> Outputs:
    if options.keep_all and options.format != "coco":
        raise InputError(
            f"--format {options.format} cannot mark a box as rejected, so --all would pass those off as good. Use coco."
        )
    if options.format == "yolo":
        return declare_outputs(directories=[out])
    return declare_outputs(list_output_files(options.format, out), signature=LABELS_SIGNATURE)


def write_pseudo_labels(job: InferenceJob, options: LabelOptions, val: Dataset | None) -> PseudolabelResult:
    detector, metadata = open_detector(job.run, job.hardware)
    rule, expected = metadata.rule, None
    if options.min_score is not None:
        rule = _build_score_rule(rule, options.min_score, min(options.min_score, rule.candidate_score))
    if val:
        rule, expected = _calibrate_thresholds(job, detector, metadata, rule, val, options.min_precision)
    # Candidates below every score threshold need no uncertainty estimate, unless they are written.
    rule = rule.with_candidate_threshold(max(rule.candidate_score, 0.0 if options.keep_all else min(rule.min_scores)))
    labeled, skipped = label_images(job, detector, metadata, rule, cache := job.open_cache(job.out, rule))
    accepted = replace(labeled, boxes=labeled.boxes[labeled.boxes.accepted])
    written = labeled if options.keep_all else accepted
    origin = {"model": metadata.origin | {"rule": rule.model_dump()}, "seed": job.seed}
    job.hardware.processes.run_on_main_process(lambda: write_labels(options.format, written, job.out, origin))
    job.hardware.processes.run_on_main_process(cache.clear_chunks)
    return PseudolabelResult(
        job.out,
        len(labeled),
        len(written.boxes),
        len(accepted.boxes),
        dict(zip(labeled.class_names, accepted.class_counts.tolist(), strict=True)),
        {category.name: score for category, score in zip(metadata.classes, rule.min_scores, strict=True)},
        expected.precision if expected else None,
        expected.recall if expected else None,
        skipped,
    )


def _calibrate_thresholds(
    job: InferenceJob,
    detector: Detector,
    metadata: DetectorMetadata,
    rule: PseudoLabelThresholds,
    ground_truth: Dataset,
    min_precision: float | None,
) -> tuple[PseudoLabelThresholds, LabelCounts]:
    """Return the thresholds to use, and their match counts on `ground_truth`."""
    check_pixel_units(ground_truth)
    ground_truth = align_ground_truth_classes(ground_truth, metadata.classes, "the model")
    candidate_rule = rule.with_candidate_threshold(
        min(MIN_CALIBRATED_SCORE, 1 if min_precision else rule.candidate_score)
    )
    result = detect_objects(detector, ground_truth, metadata.views, job.hardware, candidate_rule, job.seed)
    predictions = require_all_images(result)
    if job.classes:
        names = np.array(metadata.class_names)[predictions.label]
        predictions = predictions[np.isin(names, list(map(normalize_class_name, job.classes)))]
    if not min_precision:
        return rule, match_predictions(ground_truth, predictions[predictions.accepted]).count_outcomes()
    matches = match_predictions(ground_truth, predictions)
    if (score := calibrate_score_threshold(matches, min_precision)) is None:
        raise InputError(
            f"No threshold reliably reaches a precision of {min_precision:g} on the {len(ground_truth)} images of "
            f"{ground_truth.source}. Lower --min-precision, or give more validation images."
        )
    counts = matches.where(matches.predictions.score > score).count_outcomes()
    return _build_score_rule(rule, score, MIN_CALIBRATED_SCORE), counts


def _build_score_rule(rule: PseudoLabelThresholds, score: float, candidate_score: float) -> PseudoLabelThresholds:
    """Return thresholds that accept every box above `score`, whatever its class and uncertainty."""
    changes = {"min_scores": [score] * len(rule.min_scores), "max_uncertainty": 1}
    return rule.model_copy(update=changes | {"candidate_score": candidate_score, "min_refined_score": 0})
