"""The `demo` command."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from cucssod.commands.evaluate import evaluate
from cucssod.commands.pseudolabel import pseudolabel
from cucssod.commands.split import split
from cucssod.commands.train import train
from cucssod.commands.uncertainty import uncertainty
from cucssod.data.dataset import TaskName
from cucssod.data.formats.layout import ReadOptions
from cucssod.data.label_types import draw_labeled_dataset
from cucssod.data.locate import locate_images
from cucssod.data.read import open_data
from cucssod.engine.device import choose_device, choose_precision
from cucssod.engine.state import Status
from cucssod.errors import InputError
from cucssod.files import PathLike, check_writable_directory
from cucssod.job import job_scope
from cucssod.methods.settings.registry import DEFAULTS
from cucssod.outputs import lock_directory
from cucssod.report.gallery import write_gallery
from cucssod.tasks.builtin import TASKS

log = logging.getLogger(__name__)
TRAINING_IMAGES, VALIDATION_IMAGES, SHOWN_IMAGES = 500, 120, 8
TRAINING_FRACTION = 0.45  # of --minutes, for each of the two runs


class Recipe(NamedTuple):
    labeled_percent: float
    steps: int  # with the unlabelled images
    baseline_steps: int  # they are cheaper, so this many take about the same time


RECIPES = {"detection": Recipe(1.6, 1400, 2200), "segmentation": Recipe(5, 2250, 3200)}


@dataclass(frozen=True)
class DemoResult:
    out: Path
    labeled_images: int
    unlabeled_images: int
    supervised_map: float | None
    map: float | None  # with the unlabelled images
    supervised_miou: float | None  # the two mIoU fields are set for masks
    miou: float | None
    pseudo_labels_used: int
    picture: Path
    seconds: float


@contextmanager
def _use_one_thread() -> Iterator[None]:
    """Make the rounding independent of the core count. The demo's tiny models gain little from more threads."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)


@job_scope()
@_use_one_thread()
def demo(
    *,
    task: TaskName = "detection",
    out: PathLike = "cucssod-demo",
    minutes: float | None = None,
    seed: int = 0,
    device: str = "auto",
    precision: str = "auto",
    watch: Callable[[Status], None] | None = None,
) -> DemoResult:
    """Generate a dataset and run every command on it, offline. If `out` is not empty, a new subdirectory is used.

    Both training runs have a fixed number of steps, unless `minutes` gives the duration of the whole demo.
    """
    started = time.monotonic()
    if not ((minutes is None or 0 < minutes < np.inf) and seed >= 0):
        raise InputError("The demo needs --minutes above 0 and a --seed from 0 up.")
    if task not in DEFAULTS:
        raise InputError(f"--task {task} is unknown. Use detection or segmentation.")
    choose_precision(precision, choose_device(device))  # raises before anything is written
    directory = _choose_output_directory(Path(out))
    lock_directory(directory)
    log.info(f"Drawing a dataset in {directory / 'data'}.")
    labeled = draw_labeled_dataset(directory / "data" / "train", task, TRAINING_IMAGES, 2 * seed)
    val = draw_labeled_dataset(directory / "data" / "val", task, VALIDATION_IMAGES, 2 * seed + 1)
    recipe = RECIPES[task]
    (fold,) = split(labeled, out=directory / "splits", percents=[recipe.labeled_percent]).splits

    # The validation images select no checkpoint.
    train_run = partial(
        train,
        val="none",
        preset="cpu",
        config=str(files("cucssod.presets") / task / "demo.toml"),
        minutes=minutes and TRAINING_FRACTION * minutes,
        seed=seed,
        device=device,
        precision=precision,
        watch=watch,
    )
    baseline = train_run(fold.labeled, out=directory / "supervised", steps=None if minutes else recipe.baseline_steps)
    steps = None if minutes else recipe.steps
    result = train_run(fold.labeled, fold.unlabeled, out=directory / DEFAULTS[task], steps=steps)

    write_labels = partial(pseudolabel, result.run, device=device, precision=precision)
    suffix = TASKS[task].labels_suffix
    write_labels(fold.unlabeled, out=directory / f"pseudo-labels{suffix}")
    uncertainty(result.run, fold.unlabeled, out=directory / "uncertainty", device=device, precision=precision)
    scores: dict[str, Any] = dict.fromkeys(("supervised_map", "map", "supervised_miou", "miou"))
    for prefix, run in (("supervised_", baseline), ("", result)):
        evaluation = evaluate(run.run, val, device=device, precision=precision)
        scores[prefix + evaluation.metric] = getattr(evaluation, evaluation.metric)
    written = write_labels(val, out=directory / f"detections{suffix}", keep_all=True).out
    predictions = locate_images(open_data(written, ReadOptions()).splits[""]())
    picture = directory / "detections.png"
    write_gallery(picture, predictions.select_subset(np.arange(len(predictions)) < SHOWN_IMAGES))
    return DemoResult(
        directory,
        fold.labeled_images,
        fold.unlabeled_images,
        **scores,
        pseudo_labels_used=result.pseudo_labels_used,
        picture=picture,
        seconds=round(time.monotonic() - started, 1),
    )


def _choose_output_directory(out: Path) -> Path:
    check_writable_directory(out)
    if not out.exists() or not any(out.iterdir()):
        return out
    return next(directory for number in count(2) if not (directory := out / f"demo-{number}").exists())
