"""The comparison of a run with a supervised baseline, which shows whether the unlabelled images helped."""

import time
from contextlib import ExitStack
from dataclasses import replace

from cucssod.engine.run_directory import RunDirectory
from cucssod.errors import InputError
from cucssod.metrics.bootstrap import INTERVAL_COVERAGE
from cucssod.metrics.names import METRIC_NAMES
from cucssod.runs import run_record
from cucssod.runs.run_record import Baseline, TrainResult
from cucssod.tasks.training import TrainingJob


def check_baseline(job: TrainingJob) -> None:
    if job.unlabeled is None:
        raise InputError("--baseline needs --unlabeled, and a method that uses those images.")
    if job.val is None:
        raise InputError("--baseline compares the two models on validation images. Give some with --val.")


def compare_with_baseline[Predictions](
    job: TrainingJob[Predictions], result: TrainResult, predictions: Predictions, exit_stack: ExitStack
) -> Baseline:
    """Train on the labelled images alone for as long as `result` took, and compare with its `predictions`."""
    val, run_on_main = job.val, job.hardware.processes.run_on_main_process
    directory, settings_class = RunDirectory(job.directory.path / "baseline"), job.baseline_method.Settings
    budget = {"steps": 0, "minutes": job.settings.budget.minutes or result.seconds / 60}
    table = job.settings.model_dump(include=set(settings_class.model_fields))
    settings = settings_class(**table | {"method": "supervised", "budget": budget})
    baseline_job = replace(job, method=job.baseline_method, settings=settings, directory=directory, audit=None)
    baseline_job = replace(baseline_job, datasets=replace(job.datasets, unlabeled=None))
    baseline_job = replace(baseline_job, **run_record.read_initial_weights(job.directory))
    run_on_main(lambda: directory.check_available(resume=True))
    run_on_main(lambda: run_record.check_same_data(directory, baseline_job.data))
    baseline = run_on_main(lambda: run_record.read_finished_result(directory))
    baseline = baseline or baseline_job.run_training(time.monotonic(), exit_stack, lambda: None)
    baseline_predictions = baseline_job.get_best_predictions(baseline)
    evaluation = run_on_main(lambda: baseline_job.describe_best_predictions(baseline_predictions))
    run_on_main(lambda: run_record.write_report(directory, baseline, job.labeled.class_names, evaluation))

    assert val is not None and baseline_predictions is not None
    change = job.compute_difference(val, predictions, baseline_predictions)
    effect = "helped" if change.low > 0 else "did harm" if change.high < 0 else "made no clear difference"
    effect = effect if result.pseudo_labels_used else "were not used"
    verdict = (
        f"The unlabelled images {effect}: {METRIC_NAMES[result.metric]} {result.score:.3f}, against "
        f"{baseline.score:.3f} without them in equal time. The difference is {change.difference:+.3f}, with a "
        f"{INTERVAL_COVERAGE:.0%} interval from {change.low:+.3f} to {change.high:+.3f} over the "
        f"{len(val)} validation images."
    )
    return Baseline(baseline.map, baseline.steps, baseline.seconds, **vars(change), verdict=verdict, miou=baseline.miou)
