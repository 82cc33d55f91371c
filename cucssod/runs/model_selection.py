"""Resolving model.encoder.enabled="auto": the detector and the image size that suit a new run's budget."""

import logging
import time
from pathlib import Path

import torch

from cucssod.data.dataset import Dataset
from cucssod.engine.device import DeviceContext
from cucssod.errors import InputError
from cucssod.files import PathLike
from cucssod.inference.model_file import DetectorMetadata, read_metadata
from cucssod.loading.settings import ViewSettings
from cucssod.methods.settings.detection import CucInRoundsSettings, DetectionRunSettings
from cucssod.models.build import build_detector
from cucssod.models.encoder import resolve_encoder_weights
from cucssod.models.settings import DetectorSettings, EncoderSettings
from cucssod.ops.boxes import Boxes
from cucssod.runs.model_lookup import find_model_file
from cucssod.structures import SIZE_DIVISIBILITY, ImageBatch, Targets

log = logging.getLogger(__name__)
ENCODER_COST = 3  # of a step with the encoder, relative to one without
MIN_ENCODER_STEPS = 800  # supervised steps; in less time, the burn-in would leave none for self-training
MIN_STEPS = 300  # supervised steps; in less time, more steps on smaller images are better
MIN_SIZE_FACTOR = 0.6


def select_model(
    run: DetectionRunSettings,
    labeled: Dataset,
    weights: PathLike | None,
    init: PathLike | None,
    hardware: DeviceContext,
) -> DetectionRunSettings:
    """Return `run` with the encoder enabled or disabled. For a short timed run, an automatic size may be lowered."""
    encoder = run.model.encoder
    if encoder.enabled != "auto":
        return run
    plain_run = _update_encoder(run, enabled=False)
    if run.model.detector != "faster-rcnn":
        return plain_run
    if init is not None:
        metadata = read_metadata(find_model_file(Path(init)))
        return _update_encoder(
            run, enabled=isinstance(metadata, DetectorMetadata) and bool(metadata.model.encoder.enabled)
        )
    if isinstance(run, CucInRoundsSettings) and run.rounds.encoder == encoder.name and not encoder.weights:
        encoder = encoder.model_copy(update={"weights": run.rounds.encoder_weights})
    if not run.model.backbone.pretrained:
        return plain_run
    if weights and not encoder.weights:
        log.info(
            "--weights avoids downloads, so the detector has no DINOv2 encoder. Set model.encoder.weights for one."
        )
        return plain_run
    if run.budget.minutes:
        views = run.views.resolve_auto_size(labeled)
        with hardware.fork_random_state():  # the initial weights must not depend on the budget
            image_seconds = measure_image_seconds(plain_run.model, views, labeled, hardware)
        step_count = 60 * run.budget.minutes / (image_seconds * run.batch.labeled / hardware.processes.count)
        if step_count < ENCODER_COST * MIN_ENCODER_STEPS:
            minutes = run.budget.minutes * ENCODER_COST * MIN_ENCODER_STEPS / step_count
            log.info(f"The detector has no DINOv2 encoder, which would need about {minutes:.0f} minutes or more.")
            if run.views.size != "auto" or views.tile:
                return plain_run
            size = compute_affordable_size(views, step_count)
            return plain_run.model_copy(update={"views": run.views.model_copy(update={"size": size})})
    return _update_encoder(run, enabled=_try_fetch_weights(encoder), weights=encoder.weights)


def compute_affordable_size(views: ViewSettings, step_count: float) -> int:
    """Return the size at which a run that has time for `step_count` steps at `views.size` makes MIN_STEPS steps."""
    assert isinstance(views.size, int)
    size = views.size * max(MIN_SIZE_FACTOR, (step_count / MIN_STEPS) ** 0.5)
    return min(views.size, max(views.auto_sizes[0], SIZE_DIVISIBILITY * round(size / SIZE_DIVISIBILITY)))


def measure_image_seconds(
    settings: DetectorSettings, views: ViewSettings, labeled: Dataset, hardware: DeviceContext
) -> float:
    """Return the time of a forward and backward pass on one view of the mean scale."""
    width, height = labeled.sizes[0].tolist()
    width, height = views.get_resized_shape(width, height, sum(views.scale) / 2)
    device, detector = hardware.device, build_detector(settings, len(labeled.classes)).to(hardware.device).train()
    images = ImageBatch.from_images([torch.zeros(3, height, width, dtype=torch.uint8, device=device)])
    xyxy = torch.tensor([[[0, 0, width / 4, height / 4]]], device=device)
    targets = Targets.from_boxes(Boxes(xyxy, xyxy[..., 0].long(), xyxy[..., 0] == 0))
    durations = []
    for _ in range(3):  # the first pass also initializes the kernels
        start_time = time.perf_counter()
        with hardware.autocast():
            loss = torch.stack(list(detector.compute_losses(detector(images, targets), targets).values())).sum()
        loss.backward()
        loss.item()  # waits for the device
        durations.append(time.perf_counter() - start_time)
    return min(durations)


def _try_fetch_weights(encoder: EncoderSettings) -> bool:
    """Return whether the encoder's weights are available. A file that the user named is validated later."""
    try:
        return bool(encoder.weights or resolve_encoder_weights(encoder))
    except InputError as error:
        log.warning(f"The detector has no DINOv2 encoder, and is less accurate. {error}")
        return False


def _update_encoder(run: DetectionRunSettings, **values: object) -> DetectionRunSettings:
    encoder = run.model.encoder.model_copy(update=values)
    return run.model_copy(update={"model": run.model.model_copy(update={"encoder": encoder})})
