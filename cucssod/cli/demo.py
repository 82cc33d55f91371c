"""The options and the terminal output of `demo`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import cucssod
from cucssod.cli.console import handle_errors, print_line, print_result
from cucssod.cli.options import Device, Json, Precision, Seed, Task
from cucssod.cli.progress import show_training_progress
from cucssod.cli.tables import format_score, print_table
from cucssod.metrics.names import METRIC_NAMES

if TYPE_CHECKING:
    from cucssod.commands.demo import DemoResult


def demo(
    task: Annotated[Task, Option(help="Boxes or masks.")] = "detection",
    out: Annotated[Path, Option(metavar="DIR", help="The directory to write to.")] = Path("cucssod-demo"),
    minutes: Annotated[float | None, Option(metavar="M", help="Take about this long, not a fixed step count.")] = None,
    seed: Seed = 0,
    device: Device = "auto",
    precision: Precision = "auto",
    as_json: Json = False,
) -> None:
    """Generate a small dataset and run every command on it, offline."""
    with handle_errors(), show_training_progress() as watch:
        result = cucssod.demo(
            task=task, out=out, minutes=minutes, seed=seed, device=device, precision=precision, watch=watch
        )
    print_result(result, as_json, print_demo_result)


def print_demo_result(result: DemoResult) -> None:
    metric = "miou" if result.map is None else "map"
    without, with_unlabeled = getattr(result, f"supervised_{metric}"), getattr(result, metric)
    rows = [
        (f"{result.labeled_images} labelled images", format_score(without)),
        (f"The same and {result.unlabeled_images} unlabelled images", format_score(with_unlabeled)),
        ("Difference", f"{with_unlabeled - without:+.3f}"),
    ]
    print_table(("Trained for about equal time on", METRIC_NAMES[metric]), rows)
    print_line(f"The predictions are drawn in {result.picture}; the rest is in {result.out}.")
