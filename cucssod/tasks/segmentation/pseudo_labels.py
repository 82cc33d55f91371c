"""Writing a segmenter's masks and their listing, for `predict` and `pseudolabel`."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from cucssod.data.copies import build_output_names, get_common_directory
from cucssod.data.dataset import Dataset
from cucssod.data.formats.image_directory import build_image_dataset
from cucssod.data.formats.mask_listing import encode_listing
from cucssod.data.mask_names import LISTING
from cucssod.data.masks import IGNORE, Mask, encode_mask
from cucssod.data.write import list_output_files, write_labels
from cucssod.engine.device import DeviceContext
from cucssod.errors import InputError
from cucssod.files import fit_file_name, handle_write_errors, replace_directory_atomically, write_bytes
from cucssod.inference.model_file import SegmenterMetadata
from cucssod.inference.segmentation import PixelThresholds, SegmentationPrediction
from cucssod.loading.image_reader import InMemoryDataset
from cucssod.metrics.coco import align_ground_truth_classes
from cucssod.models.settings import DropoutSettings
from cucssod.outputs import LABELS_SIGNATURE, Outputs, declare_outputs
from cucssod.report.overlays import blend_overlay, colorize_mask, write_overlay
from cucssod.tasks.base import LabelOptions
from cucssod.tasks.inference import InferenceJob, require_all_images, run_inference, run_resumable_inference
from cucssod.tasks.prediction_cache import PredictionCache
from cucssod.tasks.segmentation.predictor import SegmenterRunner
from cucssod.tasks.video_inference import predict_videos

CONFIDENCE_BINS, MAX_LOGIT = 512, 16
ACCEPT_ALL_PIXELS = PixelThresholds(min_confidence=0)


@dataclass(frozen=True)
class MasksResult:
    out: Path
    images: int
    classes: dict[str, int]  # the labelled pixel count of each class
    accepted_share: float  # of all pixels; the others are ignored
    min_confidence: float
    expected_precision: float | None  # of the same rule on the validation data
    expected_recall: float | None
    drawings: Path | None
    role: str  # whether the model is a teacher or a student
    skipped: list[str]  # unreadable images and videos


class _WrittenMasks(NamedTuple):
    dataset: Dataset  # the readable images, with their masks
    pixel_counts: np.ndarray  # [C + 1] of each class, and then of IGNORE
    skipped: list[str]


@contextmanager
def open_shared_directory(path: Path, hardware: DeviceContext) -> Iterator[Path]:
    """Yield a scratch directory that all processes write into, and that then replaces `path`."""
    with ExitStack() as stack:
        yield hardware.processes.run_on_main_process(lambda: stack.enter_context(replace_directory_atomically(path)))
        hardware.processes.run_on_main_process(stack.close)


def declare_prediction_outputs(out: Path) -> Outputs:
    return declare_outputs(directories=[out])


def write_predictions(job: InferenceJob, min_score: float, draw: bool) -> MasksResult:
    """Write the label of every pixel. `min_score` applies only to boxes."""
    model, metadata = SegmenterRunner.from_run(job.run, job.hardware, job.classes)
    cache = job.open_cache(job.out.resolve(), ACCEPT_ALL_PIXELS, model.class_names, draw)
    with open_shared_directory(job.out, job.hardware) as directory:
        written = _write_image_masks(job, model, metadata, ACCEPT_ALL_PIXELS, directory, cache, draw=draw)
        written = _append_video_masks(job, model, written, directory, draw=draw)
        _write_listing(job, written.dataset, directory, _describe_origin(job, metadata, ACCEPT_ALL_PIXELS))
    job.hardware.processes.run_on_main_process(cache.clear_chunks)
    result = _build_result(job, metadata, ACCEPT_ALL_PIXELS, written)
    return replace(result, drawings=job.out / "drawn" if draw else None)


def declare_label_outputs(run: Path, out: Path, options: LabelOptions) -> Outputs:
    if options.format == "yolo":
        raise InputError(f"--format yolo is for boxes, and {run} predicts masks. Omit it, or use cvat or label-studio.")
    if options.keep_all and (options.min_precision or options.min_score):
        option = "--min-precision" if options.min_precision else "--min-score"
        raise InputError(f"A mask cannot mark a pixel as rejected, so --all would undo {option}. Give only one.")
    if options.format == "coco":
        return declare_outputs(directories=[out])
    return declare_outputs(list_output_files(options.format, out), signature=LABELS_SIGNATURE)


def write_pseudo_labels(job: InferenceJob, options: LabelOptions, val: Dataset | None) -> MasksResult:
    model, metadata = SegmenterRunner.from_run(job.run, job.hardware, job.classes)
    rule = ACCEPT_ALL_PIXELS if options.keep_all else metadata.rule
    rule = rule if options.min_score is None else PixelThresholds(min_confidence=options.min_score)
    rule, precision, recall = _calibrate_thresholds(model, rule, val, options.min_precision, job.seed)
    cache, origin = job.open_cache(job.out.resolve(), rule, model.class_names), _describe_origin(job, metadata, rule)
    run_on_main = job.hardware.processes.run_on_main_process
    open_directory = open_shared_directory if options.format == "coco" else _open_temporary_directory
    with open_directory(job.out, job.hardware) as directory:
        written = _write_image_masks(job, model, metadata, rule, directory, cache)
        if options.format == "coco":
            _write_listing(job, written.dataset, directory, origin)
        else:
            run_on_main(partial(write_labels, options.format, written.dataset, job.out, origin))
    run_on_main(cache.clear_chunks)
    return replace(_build_result(job, metadata, rule, written), expected_precision=precision, expected_recall=recall)


@contextmanager
def _open_temporary_directory(output_path: Path, hardware: DeviceContext) -> Iterator[Path]:
    """Yield a directory that all processes share. Its name is fixed, so a killed job's is removed by the next."""
    directory = output_path.with_name(fit_file_name(f".{output_path.name}", ".masks"))
    try:
        with handle_write_errors(output_path):
            yield directory
    finally:
        if hardware.processes.is_main_process:
            shutil.rmtree(directory, ignore_errors=True)


def _write_image_masks(
    job: InferenceJob,
    model: SegmenterRunner,
    metadata: SegmenterMetadata,
    rule: PixelThresholds,
    directory: Path,
    cache: PredictionCache,
    *,
    draw: bool = False,
) -> _WrittenMasks:
    """Predict the job's images, and write each mask below `directory`."""
    dataset = replace(job.dataset, classes=model.classes, pseudo_labeled=True)
    if not len(dataset):
        return _WrittenMasks(dataset, np.zeros(len(model.classes) + 1, np.int64), [])
    names = build_output_names(dataset.paths, ".png")

    def list_files(index: int) -> list[Path]:
        drawings = [directory / "drawn" / names[index].with_suffix(".jpg")] if draw else []
        return [directory / "masks" / names[index], *drawings]

    def write_mask(prediction: SegmentationPrediction) -> np.ndarray:
        labels, files = prediction.get_accepted_labels(rule), list_files(prediction.row)
        _write_mask_file(files[0], labels)
        if draw:
            write_overlay(files[1], dataset, prediction.row, colorize_mask(labels))
        return _count_pixels(labels, len(model.classes))

    infer = model.build_shard_function(write_mask, _get_dropout(rule), job.seed)
    columns, errors = run_resumable_inference(infer, job, int(metadata.views.size), cache, list_files)
    label_map = _build_label_map(model)
    masks = [Mask(str(directory / "masks" / names[index]), label_map) for index in columns["image"]]
    skipped = [dataset.file_names[index] for index in errors]
    return _WrittenMasks(
        replace(dataset.select_images(columns["image"]), masks=masks), columns["values"].sum(axis=0), skipped
    )


def _append_video_masks(
    job: InferenceJob, model: SegmenterRunner, written: _WrittenMasks, directory: Path, *, draw: bool
) -> _WrittenMasks:
    """Predict every frame of the job's videos. The result lists each frame as an image below its video's path."""
    images, pixel_counts, label_map = written.dataset, written.pixel_counts.copy(), _build_label_map(model)
    paths, masks = list(images.paths), list(images.masks)
    infer = model.build_shard_function(lambda prediction: prediction.labels, None, job.seed)

    def get_mask_path(frame_name: str) -> Path:
        return (directory / "masks" / frame_name).with_suffix(".png")

    def predict_frames(frames: InMemoryDataset) -> np.ndarray:
        all_labels = run_inference(infer, frames, job.hardware, None)[0]["values"]
        for name, labels in zip(frames.file_names, all_labels, strict=True):
            paths.append(os.path.join(job.dataset.image_directories[0], name))
            masks.append(Mask(str(get_mask_path(name)), label_map))
            pixel_counts[:] += _count_pixels(labels, len(model.classes))
        return all_labels

    def write_frames(frames: InMemoryDataset, all_labels: np.ndarray) -> Callable[[int], np.ndarray]:
        for name, labels in zip(frames.file_names, all_labels, strict=True):
            _write_mask_file(get_mask_path(name), labels)
        return lambda index: np.asarray(
            blend_overlay(Image.fromarray(frames.pixels[index]), colorize_mask(all_labels[index]))
        )

    skipped = predict_videos(job, predict_frames, write_frames, directory / "drawn" if draw else None)
    listed = replace(build_image_dataset(images.source, Path(), paths), classes=model.classes, paths=paths, masks=masks)
    return _WrittenMasks(listed, pixel_counts, written.skipped + skipped)


def _build_label_map(model: SegmenterRunner) -> dict[int, str | None]:
    return dict(enumerate(model.class_names)) | {IGNORE: None}


def _write_mask_file(path: Path, labels: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encode_mask(labels))


def _count_pixels(labels: np.ndarray, class_count: int) -> np.ndarray:
    return np.bincount(labels.ravel(), minlength=IGNORE + 1)[[*range(class_count), IGNORE]]


def _describe_origin(job: InferenceJob, metadata: SegmenterMetadata, rule: PixelThresholds) -> dict[str, Any]:
    return {"model": metadata.origin | {"rule": rule.model_dump()}, "seed": job.seed}


def _write_listing(job: InferenceJob, dataset: Dataset, directory: Path, origin: dict[str, Any]) -> None:
    root = get_common_directory(list(map(os.path.abspath, dataset.paths)))
    if root.name in {Path(name).name for name in job.dataset.videos}:  # A frame's name begins with that of its video.
        root = root.parent
    names = [Path(os.path.relpath(path, root)).as_posix() for path in dataset.paths]
    encode = partial(encode_listing, replace(dataset, image_directories=[root], file_names=names), directory / LISTING)
    job.hardware.processes.run_on_main_process(lambda: write_bytes(directory / LISTING, encode(**origin)))


def _build_result(
    job: InferenceJob, metadata: SegmenterMetadata, rule: PixelThresholds, written: _WrittenMasks
) -> MasksResult:
    *pixels, ignored = written.pixel_counts.tolist()
    counts, fraction = (
        dict(zip(written.dataset.class_names, pixels, strict=True)),
        sum(pixels) / (sum(pixels) + ignored),
    )
    image_count, role = len(written.dataset), metadata.role
    return MasksResult(
        job.out, image_count, counts, fraction, rule.min_confidence, None, None, None, role, written.skipped
    )


def _get_dropout(rule: PixelThresholds) -> DropoutSettings | None:
    return rule.dropout if rule.max_uncertainty < 1 else None


def _calibrate_thresholds(
    model: SegmenterRunner, rule: PixelThresholds, ground_truth: Dataset | None, min_precision: float | None, seed: int
) -> tuple[PixelThresholds, float | None, float | None]:
    """Return the thresholds to use, and their precision and recall over the pixels of `ground_truth`."""
    if ground_truth is None:
        return rule, None, None
    ground_truth = align_ground_truth_classes(ground_truth, model.classes, "the model")
    rule = ACCEPT_ALL_PIXELS if min_precision else rule
    edges = 1 / (1 + np.exp(-np.linspace(-MAX_LOGIT, MAX_LOGIT, CONFIDENCE_BINS - 1)))  # dense near 1

    def count_pixels(prediction: SegmentationPrediction) -> np.ndarray:
        """Return [3, bins] the counts of correct, accepted and annotated pixels in each confidence bin."""
        target, labels = ground_truth.read_mask(prediction.row), prediction.get_accepted_labels(rule)
        bins, counted = np.searchsorted(edges, prediction.confidence, side="right"), target != IGNORE
        kinds = (counted & (labels == target), counted & (labels != IGNORE), counted)
        return np.array([np.bincount(bins[kind], minlength=CONFIDENCE_BINS) for kind in kinds])

    infer = model.build_shard_function(count_pixels, _get_dropout(rule), seed)
    counts = require_all_images(run_inference(infer, ground_truth, model.hardware, None))
    correct, labeled, total = counts["values"].sum(axis=0)[:, ::-1].cumsum(axis=1)[:, ::-1]  # sums from each bin up
    precisions, first = correct / labeled.clip(min=1), 0
    if min_precision:
        if not (is_precise := precisions >= min_precision).any():
            raise InputError(
                f"No threshold reaches a precision of {min_precision:g} on {ground_truth.source}. Lower it."
            )
        rule = PixelThresholds(min_confidence=float(np.append(0, edges)[first := int(is_precise.argmax())]))
    return rule, float(precisions[first]), float(correct[first] / total[0])
