"""The files that a run writes at its start and end, and the checks of them when it is resumed."""

import logging
import statistics
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from cucssod.data.dataset import Dataset, TaskName
from cucssod.engine.run_directory import FORMAT_VERSION, RunDirectory
from cucssod.engine.state import TrainerState
from cucssod.errors import InputError
from cucssod.files import PathLike, write_bytes, write_json
from cucssod.methods.base import Method
from cucssod.methods.settings.base import MethodSettings
from cucssod.metrics.names import MAIN_METRIC
from cucssod.report.run_page import write_run_page
from cucssod.runs.training_data import compute_fingerprint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Baseline:
    """The result of the supervised baseline, and the run's validation score minus the baseline's."""

    map: float | None  # or `miou`
    steps: int
    seconds: float
    difference: float
    low: float  # the bootstrap interval of the difference
    high: float
    verdict: str
    miou: float | None = None


@dataclass(frozen=True)
class TrainResult:
    run: Path
    method: str
    steps: int
    resumed_from_step: int
    seconds: float
    seconds_per_step: float  # the median in the last stage, loading included
    pseudo_labels_used: int  # boxes, or pixels
    kept_role: str  # whether model.safetensors is the teacher or the student
    kept_step: int
    map: float | None  # of the saved model; None without validation data, and for masks
    map_50: float | None
    warnings: list[str]
    baseline: Baseline | None = None
    task: TaskName = "detection"
    miou: float | None = None
    cucssod_format: int = FORMAT_VERSION

    @property
    def metric(self) -> str:
        return MAIN_METRIC[self.task]

    @property
    def score(self) -> float | None:
        return getattr(self, self.metric)


def describe_run(
    directory: RunDirectory,
    run: MethodSettings,
    data: Mapping[str, Dataset | None],
    step_count: int,
    **start: PathLike | None,
) -> None:
    datasets = {
        name: {"source": part and part.source, "images": len(part or ()), "fingerprint": compute_fingerprint(part)}
        for name, part in data.items()
    }
    files = {option: path and Path(path).absolute() for option, path in start.items()}
    version = 1 if is_version_1_run(directory) else FORMAT_VERSION  # an earlier attempt may have no checkpoint
    write_json(directory.data, {"cucssod_format": version, **datasets, "start": files, "steps": step_count})
    write_bytes(directory.config, run.to_toml().encode())


def read_initial_weights(directory: RunDirectory) -> dict[str, Any]:
    """Return the run's `weights` and `init`, which a resumed command need not repeat."""
    return {"weights": None, "init": None} | directory.read_json(directory.data).get("start", {})


def read_step_count(directory: RunDirectory) -> int:
    """Return the length that the run started with, or 0 for a timed run."""
    return directory.read_json(directory.data).get("steps", 0)


def is_version_1_run(directory: RunDirectory) -> bool:
    """Return whether the run selected its images by the rules of format version 1."""
    return directory.contains_run() and directory.read_json(directory.data)["cucssod_format"] == 1


def check_same_data(directory: RunDirectory, data: Mapping[str, Dataset | None]) -> None:
    if directory.contains_run():
        record = directory.read_json(directory.data)
        for name, dataset in data.items():
            before = record[name]
            if before["fingerprint"] == compute_fingerprint(dataset):
                continue
            # A bad image may be removed or fixed, unless stored pseudo-labels refer to the image indices.
            if (
                name == "unlabeled"
                and dataset
                and str(dataset.source) == before["source"]
                and not (directory.summary.exists() or directory.labels.directory.exists())
            ):
                log.warning(f"{dataset.source} has changed: it has {len(dataset)} images, and had {before['images']}.")
                continue
            raise InputError(
                f"{directory.path} holds a run with other --{name} data ({before['images']} images from "
                f"{before['source']}). Resume it with that data unchanged, or choose another --out."
            )


def read_finished_result(directory: RunDirectory) -> TrainResult | None:
    if not directory.summary.exists():
        return None
    summary = directory.read_json(directory.summary)
    log.info(f"{directory.path} is already finished.")
    baseline = summary.get("baseline") and Baseline(**summary["baseline"])
    return replace(TrainResult(**summary), run=directory.path, resumed_from_step=summary["steps"], baseline=baseline)


def summarize_run(
    directory: RunDirectory, learner: Method, position: TrainerState, resumed_from: int, seconds: float
) -> TrainResult:
    warnings, minutes = list(learner.get_warnings(position).values()), learner.settings.budget.minutes
    if minutes and seconds > 60 * minutes:
        warnings.append(
            f"The run took {seconds:.0f} s, more than --minutes {minutes:g}: start-up and the last validation "
            "cannot be cut short. Allow more time, or validate on fewer images."
        )
    result = TrainResult(
        run=directory.path,
        method=learner.settings.method,
        steps=position.step,
        resumed_from_step=resumed_from,
        seconds=round(seconds, 2),
        seconds_per_step=statistics.median(position.step_seconds),
        pseudo_labels_used=learner.count_used_pseudo_labels(position),
        kept_role=position.kept["role"],
        kept_step=position.kept["step"],
        map=position.kept.get("map"),
        map_50=position.kept.get("map_50"),
        warnings=warnings,
        task=learner.task,
        miou=position.kept.get("miou"),
    )
    for warning in result.warnings:
        log.warning(warning)
    return result


def write_report(directory: RunDirectory, result: TrainResult, names: list[str], evaluation: object) -> None:
    sheet = directory.sample_grid.read_bytes() if directory.sample_grid.exists() else b""
    write_run_page(directory.report, asdict(result), directory.read_metrics(), names, evaluation, sheet)
    write_json(directory.summary, asdict(result))
