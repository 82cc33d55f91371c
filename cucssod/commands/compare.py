"""The `eval` command for several runs."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cucssod.commands.evaluate import Result, create_evaluator
from cucssod.data.dataset import TaskName
from cucssod.files import PathLike, Paths, as_paths
from cucssod.job import job_scope, record_inputs
from cucssod.runs.repeats import group_repeats
from cucssod.tasks.evaluator import EvalOptions, Metric


@dataclass(frozen=True)
class Group:
    """The statistics of runs that differ only in their seed or fold."""

    name: str
    runs: int
    metric: str  # map, miou or miss_rate
    mean: float
    deviation: float | None  # the sample's standard deviation; None for one run


@dataclass(frozen=True)
class Comparison:
    runs: dict[str, Result]
    groups: list[Group]


@job_scope()
def compare(
    predictions: Sequence[PathLike],
    data: PathLike,
    *,
    metric: Metric = "coco",
    subset: str | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    images: Paths = (),
    classes: Sequence[str] = (),
    ignore: int | None = None,
    task: TaskName | None = None,
    device: str = "auto",
    precision: str = "auto",
    advance: Callable[[float], None] | None = None,
) -> Comparison:
    """Evaluate each of `predictions`, and compute the mean and standard deviation of repeated runs."""
    record_inputs(as_paths(predictions))
    options = EvalOptions(data, metric, subset, out, overwrite, images, classes, ignore, device, precision, advance)
    evaluator = create_evaluator(options, as_paths(predictions), task)
    runs = {str(path): evaluator.score_source(path) for path in as_paths(predictions)}
    groups = []
    for name, paths in group_repeats(as_paths(list(runs))).items():
        key = runs[str(paths[0])].metric
        scores = [getattr(runs[str(path)], key) for path in paths]
        deviation = statistics.stdev(scores) if len(scores) > 1 else None
        groups.append(Group(name, len(scores), key, statistics.fmean(scores), deviation))
    evaluator.write_page(groups)
    return Comparison(runs, groups)
