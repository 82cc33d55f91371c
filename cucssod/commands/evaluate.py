"""The `eval` command."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import get_args

from cucssod.data.dataset import TaskName
from cucssod.data.ground_truth import require_ground_truth
from cucssod.data.read import read_labeled
from cucssod.errors import InputError
from cucssod.files import PathLike, Paths, as_paths
from cucssod.job import job_scope, record_inputs
from cucssod.metrics.miss_rate import SUBSETS
from cucssod.tasks.detection.evaluator import DetectionEvaluator, EvalResult
from cucssod.tasks.evaluator import EvalOptions, Evaluator, Metric, infer_task
from cucssod.tasks.segmentation.evaluator import MaskEvalResult, SegmentationEvaluator

Result = EvalResult | MaskEvalResult
EVALUATORS: dict[str, type[Evaluator]] = {"detection": DetectionEvaluator, "segmentation": SegmentationEvaluator}


@job_scope()
def evaluate(
    predictions: PathLike,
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
) -> Result:
    """Score a run, a model file, a COCO results list, a directory of YOLO predictions or pseudo-labels on `data`.

    Polygons are read as masks for a segmenter and its output, or with `task="segmentation"`.
    Masks are scored by mIoU. `metric="miss-rate"` adds the miss rate for boxes, over all or over those of `subset`.
    With `out`, evaluation.html in that directory shows the curves and the errors.
    """
    record_inputs([predictions])
    options = EvalOptions(data, metric, subset, out, overwrite, images, classes, ignore, device, precision, advance)
    evaluator = create_evaluator(options, [Path(predictions)], task)
    result = evaluator.score_source(Path(predictions))
    evaluator.write_page()
    return result


def create_evaluator(options: EvalOptions, sources: Sequence[Path], task: TaskName | None) -> Evaluator:
    """Read the ground truth, and return the evaluator of its task, which `sources` imply if `task` is None."""
    if options.metric not in get_args(Metric):
        raise InputError(f"--metric {options.metric} is unknown. Use coco or miss-rate.")
    if options.subset and (options.subset not in SUBSETS or options.metric != "miss-rate"):
        raise InputError(f"--subset needs --metric miss-rate, and is one of: {', '.join(SUBSETS)}.")
    # A results list refers to the ids of all classes, so --classes is applied after it is read.
    directories, task = as_paths(options.images), task or next(filter(None, map(infer_task, sources)), None)
    dataset = read_labeled(
        Path(options.data), "val", directories, options.classes, options.ignore, limit=False, task=task
    )
    return EVALUATORS[dataset.task](options, require_ground_truth(dataset, "DATA"))
