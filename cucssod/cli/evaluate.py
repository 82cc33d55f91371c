"""The options and the terminal output of `eval`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

import cucssod
from cucssod.cli.console import handle_errors, print_line, print_result, stdout
from cucssod.cli.options import (
    LABELS,
    Classes,
    Device,
    Ignore,
    Images,
    Json,
    Overwrite,
    Precision,
    TaskOption,
    build_options,
)
from cucssod.cli.progress import show_progress
from cucssod.cli.tables import format_score, print_table
from cucssod.metrics.names import METRIC_NAMES

if TYPE_CHECKING:
    from cucssod.commands.compare import Comparison
    from cucssod.commands.evaluate import Result
    from cucssod.tasks.detection.evaluator import EvalResult, MissRateResult
    from cucssod.tasks.segmentation.evaluator import MaskEvalResult


def evaluate(
    predictions: Annotated[
        list[Path],
        Argument(
            metavar="RUN_OR_RESULTS...",
            help="Runs, models, COCO results lists, directories of YOLO text, or pseudo-labels.",
        ),
    ],
    data: Annotated[Path, Argument(metavar="DATA", help=f"The ground truth. {LABELS}")],
    metric: Annotated[
        Literal["coco", "miss-rate"], Option(help="For boxes. miss-rate adds the log-average miss rate.")
    ] = "coco",
    subset: Annotated[
        Literal["reasonable", "small", "heavy", "all"] | None,
        Option(help="The boxes that count for the miss rate; default every box."),
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write a page of curves and errors here.")] = None,
    task: TaskOption = None,
    images: Images = None,
    classes: Classes = None,
    ignore: Ignore = None,
    device: Device = "auto",
    precision: Precision = "auto",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Score predictions against the ground truth by COCO mAP, or mIoU for masks. Several are compared in a table."""
    options = build_options(images, classes, device=device, precision=precision, overwrite=overwrite, out=out)
    with handle_errors(), show_progress() as advance:
        options |= {"metric": metric, "subset": subset, "ignore": ignore, "task": task, "advance": advance}
        result: Any = cucssod.compare(predictions, data, **options) if predictions[1:] else None
        result = result or cucssod.evaluate(predictions[0], data, **options)
    print_result(result, as_json, print_compare_result if predictions[1:] else print_eval_result)


def print_eval_result(result: Result) -> None:
    from cucssod.tasks.detection.evaluator import EvalResult, MissRateResult

    if not isinstance(result, EvalResult):
        return _print_mask_scores(result)
    _print_box_scores(result)
    if isinstance(result, MissRateResult):
        _print_miss_rates(result)


def _print_box_scores(result: EvalResult) -> None:
    from cucssod.metrics.coco import STAT_NAMES

    names = [name.replace("the cap", str(result.max_detections)) for name in STAT_NAMES]
    cells = [(name, format_score(value)) for name, value in zip(names, result.stats, strict=True)]
    print_table(("Precision", "", "Recall", ""), [(*cells[row], *cells[row + 6]) for row in range(6)])
    stdout.print()
    rows = [
        (name, score.boxes, format_score(score.ap), format_score(score.ap_50))
        for name, score in result.per_class.items()
    ]
    print_table(("Class", "Boxes", "AP", "AP50"), rows)
    if quality := result.label_quality:
        stdout.print()
        counts = [(name, *vars(row).values()) for name, row in quality.per_class.items()]
        print_table(("Accepted labels", "Correct", "Wrong class", "Poor box", "Background", "Missed"), counts)
        print_line(f"At IoU 0.5 their precision is {quality.precision:.3f} and their recall {quality.recall:.3f}.")
    print_line(f"mAP {format_score(result.map)} from {result.detections} detections on {result.images} images.", "bold")


def _print_miss_rates(result: MissRateResult) -> None:
    stdout.print()
    print_table(("Subset", "Miss rate"), ((name, format_score(value)) for name, value in result.subsets.items()))
    if len(result.class_miss_rates) > 1:
        stdout.print()
        print_table(
            ("Class", "Miss rate"), ((name, format_score(value)) for name, value in result.class_miss_rates.items())
        )
    print_line(f"Log-average miss rate {result.miss_rate:.3f}.", "bold")


def _print_mask_scores(result: MaskEvalResult) -> None:
    print_table(
        ("Class", "Pixels", "IoU"),
        ((name, f"{s.pixels:,}", format_score(s.iou)) for name, s in result.per_class.items()),
    )
    if result.precision != result.pixel_accuracy:
        print_line(f"Pixels without a label count as wrong. Of the others, {result.precision:.1%} are right.")
    print_line(
        f"mIoU {result.miou:.3f} and pixel accuracy {result.pixel_accuracy:.3f} on {result.images} images.", "bold"
    )


def print_compare_result(result: Comparison) -> None:
    metric = result.groups[0].metric
    others = {"map": {"map_50": "AP50"}, "miou": {"pixel_accuracy": "Pixel accuracy"}, "miss_rate": {"map": "mAP"}}
    columns = {metric: METRIC_NAMES[metric]} | others[metric]
    rows = [
        (name, *(format_score(getattr(run, key)) for key in columns), run.images) for name, run in result.runs.items()
    ]
    print_table(("Run", *columns.values(), "Images"), rows)
    if len(result.groups) < len(result.runs):
        stdout.print()
        groups = [(g.name, g.runs, format_score(g.mean), format_score(g.deviation)) for g in result.groups]
        print_table(("Method", "Runs", f"Mean {METRIC_NAMES[metric]}", "Deviation"), groups)
