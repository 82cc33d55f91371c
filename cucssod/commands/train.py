"""The `train` command."""

import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cucssod.data.dataset import TaskName
from cucssod.data.duplicates import Signatures
from cucssod.engine.device import open_device_context
from cucssod.engine.run_directory import RunDirectory
from cucssod.engine.state import Status
from cucssod.errors import InputError
from cucssod.files import PathLike, Paths, as_paths
from cucssod.inference.model_file import DetectorMetadata, read_metadata
from cucssod.job import job_scope
from cucssod.methods.base import Method
from cucssod.methods.settings.base import MethodSettings
from cucssod.models.transformers.source import HUB_PREFIX, get_hub_name
from cucssod.report.tensorboard import check_tensorboard
from cucssod.runs.config import PRETRAINED_NAME_KEY, ConfigOverrides, MethodLike, resolve_config
from cucssod.runs.holdout import separate_datasets, separate_version_1_datasets
from cucssod.runs.model_lookup import find_model_file
from cucssod.runs.run_record import TrainResult, check_same_data, is_version_1_run, read_finished_result, write_report
from cucssod.runs.training_data import DataSources, Empty, read_audit, read_labeled_parts, read_training_data
from cucssod.runs.training_record import read_inherited_record, read_training_record
from cucssod.settings import flatten_table
from cucssod.tasks.baseline import check_baseline, compare_with_baseline
from cucssod.tasks.builtin import TASKS

log = logging.getLogger(__name__)


@job_scope()
def train(
    labeled: Paths,
    unlabeled: Paths = (),
    *,
    out: PathLike,
    val: PathLike | None = None,
    task: TaskName | None = None,
    model: PathLike | None = None,
    teacher: PathLike | None = None,
    method: MethodLike | None = None,
    preset: str | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    size: int | None = None,
    seed: int | None = None,
    weights: PathLike | None = None,
    init: PathLike | None = None,
    unlabeled_truth: PathLike | None = None,
    baseline: bool = False,
    resume: bool = False,
    images: Paths = (),
    classes: Sequence[str] = (),
    ignore: int | None = None,
    empty: Empty | None = None,
    device: str = "auto",
    precision: str = "auto",
    watch: Callable[[Status], None] | None = None,
    started: float | None = None,
) -> TrainResult:
    """Train into the run directory `out`: a detector if the labels are boxes, and a segmenter if they are masks.

    `task="segmentation"` trains a segmenter on polygons and run-length masks, which are otherwise read as boxes.
    `val="none"` holds nothing out. `empty` says what labelled images without a box are. `baseline` also trains the
    supervised baseline, and the two share `minutes`. `settings` has dotted keys, such as {"optimizer.rate": 1e-3}.
    `model` is the Hugging Face id or the directory of a pretrained detector to fine-tune. `teacher` is a run, a model
    file or "hf:ID" that labels the unlabelled images.
    `watch` is called after each step. `minutes` count from `started`, a time.monotonic() that is by default now.
    """
    started = time.monotonic() if started is None else started
    directory, unlabeled_paths = RunDirectory(Path(out)), as_paths(unlabeled)
    has_unlabeled = bool(unlabeled_paths) or empty == "unlabeled"
    minutes = minutes / 2 if minutes and baseline else minutes
    options: dict[str, Any] = {"budget.steps": steps, "budget.minutes": minutes, "views.size": size, "seed": seed}
    model_name, init = _resolve_pretrained_start(directory, model, init)
    options |= {PRETRAINED_NAME_KEY: model_name, "rounds.teacher": teacher and os.fspath(teacher)}
    overrides = ConfigOverrides(method, preset, config, settings or {}, options)
    with open_device_context(device, precision) as hardware, ExitStack() as exit_stack:
        run_on_main = hardware.processes.run_on_main_process
        directory.check_available(resume=resume)
        run_on_main(directory.claim_path)
        no_val = isinstance(val, str) and val.lower() == "none"
        val_path = None if no_val or val is None else Path(val)
        sources = DataSources(
            as_paths(labeled), unlabeled_paths, val_path, as_paths(images), classes, ignore, empty, task
        )
        parts = read_labeled_parts(sources)

        def resolve_settings() -> tuple[type[Method], MethodSettings]:
            directory.check_available(resume=resume)
            stored = directory.config if directory.contains_run() else None
            return resolve_config(
                overrides, hardware.device.type, parts.task, has_unlabeled=has_unlabeled, stored=stored
            )

        method_class, run = resolve_settings()
        if teacher and not hasattr(run, "rounds"):
            raise InputError(
                f"--teacher {teacher} labels the unlabelled images of soft-teacher-cuc, but the method is "
                f"{run.method}. Add --unlabeled and use that method, or omit --teacher."
            )
        if unlabeled_truth and not has_unlabeled:
            raise InputError("--unlabeled-truth is the ground truth of the unlabelled images. Add --unlabeled.")
        if unlabeled_paths and not method_class.needs_unlabeled:
            log.info(f"The method {run.method} does not use the unlabelled images.")
            sources = replace(sources, unlabeled=[])
        validation = run.validation.model_copy(update={"hold_out": 0}) if no_val else run.validation
        inherited = run_on_main(lambda: _read_init_record(directory, init))
        separate = partial(separate_datasets, settings=validation, seed=run.seed, inherited=inherited)
        if run_on_main(lambda: is_version_1_run(directory)):
            separate = partial(separate_version_1_datasets, holdout_fraction=validation.hold_out, seed=run.seed)
        datasets = read_training_data(parts, sources, separate)
        labeled_set, unlabeled_set = datasets.labeled, datasets.unlabeled
        if init and datasets.val and not val_path and not len(inherited):
            log.warning(
                "The model of --init has no record of its training images. If it trained on held-out ones, the "
                "validation score is overestimated. Give --val."
            )
        if not method_class.needs_unlabeled:
            unlabeled_set, datasets = None, replace(datasets, unlabeled=None)
        elif unlabeled_set is None:
            raise InputError(
                "--empty unlabeled: every image of --labeled has labels. Add --unlabeled, or leave it out."
            )
        audit = None
        if unlabeled_truth and unlabeled_set:
            audit = read_audit(Path(unlabeled_truth), sources, labeled_set, unlabeled_set)
        _check_batch(run, unlabeled_set is not None, hardware.processes.count)
        if run.log.tensorboard:
            check_tensorboard()
        job_class = TASKS[labeled_set.task].training_job_class
        job = job_class(method_class, run, directory, datasets, inherited, audit, hardware, weights, init, watch)
        if baseline:
            check_baseline(job)
        run_on_main(lambda: check_same_data(directory, job.data))
        result = run_on_main(lambda: read_finished_result(directory))
        if result is None:
            result = job.run_training(started, exit_stack, resolve_settings)
        elif result.baseline or not baseline:
            return result
        predictions = job.get_best_predictions(result)
        evaluation = run_on_main(partial(job.describe_best_predictions, predictions))
        # The report is written before the baseline starts, so that interrupting the baseline loses nothing.
        run_on_main(partial(write_report, job.directory, result, labeled_set.class_names, evaluation))
        if baseline:
            result = replace(result, baseline=compare_with_baseline(job, result, predictions, exit_stack))
            run_on_main(partial(write_report, job.directory, result, labeled_set.class_names, evaluation))
        return result


def _resolve_pretrained_start(
    directory: RunDirectory, model: PathLike | None, init: PathLike | None
) -> tuple[str | None, PathLike | None]:
    """Return the name of the pretrained detector and `init`. "hf:ID" as `init` is `model`, and its run implies it."""
    if init and (name := get_hub_name(init)) is not None:
        if model:
            raise InputError(f"--init {init} means the same as --model {name}. Give only one of them.")
        model, init = name, None
    if model is not None:
        if not (name := os.fspath(model).removeprefix(HUB_PREFIX)):
            raise InputError(
                "--model is empty. Give a directory or a Hugging Face id, such as facebook/detr-resnet-50."
            )
        return name, init
    if init and not directory.contains_run():
        metadata = read_metadata(find_model_file(Path(init)))
        return metadata.model.transformers.name or None if isinstance(metadata, DetectorMetadata) else None, init
    return None, init


def _read_init_record(directory: RunDirectory, init: PathLike | None) -> Signatures:
    """Return the signatures of the training images of the model that the run starts or started from."""
    if directory.contains_run() and (directory.state.exists() or directory.summary.exists() or not init):
        return read_inherited_record(directory.path)
    return read_training_record(Path(init)) if init else Signatures.from_digests()


def _check_batch(run: MethodSettings, has_unlabeled: bool, process_count: int) -> None:
    counts = dict(flatten_table(run.model_dump()))
    for key in ("batch.labeled", "batch.unlabeled", "game.batch")[: None if has_unlabeled else 1]:
        if (count := counts.get(key, 0)) % process_count:
            raise InputError(
                f"{key} is {count}, which {process_count} processes cannot share evenly. "
                f"Add --set {key}={-(-count // process_count) * process_count}."
            )
    if "pseudo.source" in counts and counts.get("views.cutmix") and run.batch.unlabeled == process_count:
        log.warning(
            "Each process has one unlabelled image per step, so CutMix has no other image to mix in. "
            f"Add --set batch.unlabeled={2 * process_count}."
        )
