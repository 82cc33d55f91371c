"""Running a trained detector on a dataset."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from cucssod.data.dataset import Annotations, Dataset
from cucssod.data.read import check_class_names
from cucssod.engine.device import DeviceContext
from cucssod.inference.detection import PseudoLabelThresholds, detect_shard
from cucssod.inference.model_file import DetectorMetadata, load_detector
from cucssod.loading.settings import ViewSettings
from cucssod.metrics.detection_limit import COCO_MAX_DETECTIONS
from cucssod.models.base import Detector
from cucssod.runs.model_lookup import find_model_file
from cucssod.tasks import inference
from cucssod.tasks.inference import InferenceJob, InferenceResult, ProgressCallback, ShardFunction
from cucssod.tasks.prediction_cache import PredictionCache

log = logging.getLogger(__name__)


def open_detector(run: Path, hardware: DeviceContext) -> tuple[Detector, DetectorMetadata]:
    detector, metadata = load_detector(find_model_file(run))
    inference.log_model_metadata(run, metadata)
    return detector.to(hardware.device), metadata


def _build_shard_function(
    detector: Detector,
    views: ViewSettings,
    hardware: DeviceContext,
    rule: PseudoLabelThresholds | None,
    seed: int,
    with_embeddings: bool = True,
) -> ShardFunction:
    """Every batch draws the same dropout masks and jitter, so that uncertainties do not depend on the sharding."""

    def infer_shard(chunk: Dataset, start: int, shard: slice, advance: ProgressCallback | None) -> InferenceResult:
        reseed = partial(hardware.seed_generators, seed)
        boxes, errors = detect_shard(detector, chunk, views, shard, rule=rule, reseed=reseed, advance=advance)
        return vars(boxes) | ({} if with_embeddings else {"embedding": boxes.embedding[:, :0].copy()}), errors

    return infer_shard


def detect_objects(
    detector: Detector,
    dataset: Dataset,
    views: ViewSettings,
    hardware: DeviceContext,
    rule: PseudoLabelThresholds | None = None,
    seed: int = 0,
    advance: ProgressCallback | None = None,
) -> tuple[Annotations, dict[int, str]]:
    """Return the detections in the original images' pixels, and the error message of each unreadable image."""
    infer = _build_shard_function(detector, views, hardware, rule, seed)
    columns, errors = inference.run_inference(infer, dataset, hardware, advance)
    return Annotations(**columns), errors


def label_images(
    job: InferenceJob,
    detector: Detector,
    metadata: DetectorMetadata,
    rule: PseudoLabelThresholds,
    cache: PredictionCache,
    *,
    with_embeddings: bool = False,
) -> tuple[Dataset, list[str]]:
    """Return the job's dataset with the candidates of its classes as boxes, and the names of the unreadable images."""
    dataset, names = job.dataset, check_class_names(job.classes, metadata.class_names, "the model")
    if ":" in metadata.method:
        log.warning(f"The code of {metadata.method} is not loaded: only the thresholds that it stored are applied.")
    assert metadata.views.size != "auto"
    infer = _build_shard_function(detector, metadata.views, job.hardware, rule, job.seed, with_embeddings)
    columns, errors = inference.run_resumable_inference(infer, job, int(np.max(metadata.views.size)), cache)
    labeled = replace(dataset, classes=metadata.classes, boxes=Annotations(**columns))
    log_detection_limit(labeled)
    labeled = labeled.restrict_classes(names) if names else labeled
    # If the dataset lists the same classes, its category ids are used, so that the result matches its ground truth.
    if set(labeled.class_names) <= set(dataset.class_names):
        labeled = labeled.with_classes(dataset.classes)
    is_readable = ~np.isin(np.arange(len(dataset)), list(errors))
    return labeled.select_subset(is_readable), [dataset.file_names[index] for index in errors]


def log_detection_limit(predictions: Dataset) -> None:
    if (max_count := predictions.image_counts.max()) > COCO_MAX_DETECTIONS:
        log.info(
            f"The scenes are dense: the limit of {COCO_MAX_DETECTIONS} detections per image was raised. "
            f"One has {max_count}."
        )
