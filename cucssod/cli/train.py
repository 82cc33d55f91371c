"""The options and the terminal output of `train`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

import cucssod
from cucssod.cli.console import handle_errors, print_line, print_result
from cucssod.cli.options import (
    LABELS,
    Assignments,
    Classes,
    Config,
    Device,
    Ignore,
    Images,
    Json,
    Method,
    Precision,
    Preset,
    TaskOption,
    parse_assignments,
)
from cucssod.cli.progress import show_training_progress
from cucssod.metrics.names import METRIC_NAMES

if TYPE_CHECKING:
    from cucssod.runs.run_record import TrainResult


def train(
    labeled: Annotated[list[Path], Option(metavar="DATA", help=f"{LABELS} Repeatable.")],
    out: Annotated[Path, Option(metavar="RUN", help="The run directory to write.")],
    unlabeled: Annotated[
        list[Path] | None,
        Option(metavar="DATA", help="Images or videos: a file, directory or zip file, or any dataset. Repeatable."),
    ] = None,
    val: Annotated[
        str | None,
        Option(metavar="DATA|none", help="Validation data. By default a tenth of 200 or more labelled images."),
    ] = None,
    task: TaskOption = None,
    model: Annotated[
        str | None,
        Option(metavar="NAME", help="Fine-tune this pretrained detector: a Hugging Face id, or its directory."),
    ] = None,
    teacher: Annotated[
        str | None, Option(metavar="RUN", help="Label the unlabelled images with this run, model file or hf:ID.")
    ] = None,
    method: Method = None,
    preset: Preset = None,
    config: Config = None,
    assignments: Assignments = None,
    steps: Annotated[int | None, Option(metavar="N", help="The run's length; by default set from the data.")] = None,
    minutes: Annotated[float | None, Option(metavar="M", help="Limit the command's wall time instead.")] = None,
    size: Annotated[int | None, Option(metavar="N", help="Fit images into N x N.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Fixes every random choice; default 0.")] = None,
    weights: Annotated[Path | None, Option(metavar="FILE", help="The backbone's weights; no download.")] = None,
    init: Annotated[Path | None, Option(metavar="RUN", help="Start from this earlier model.")] = None,
    unlabeled_truth: Annotated[
        Path | None, Option(metavar="DATA", help="Log the pseudo-labels' precision and recall against this.")
    ] = None,
    baseline: Annotated[
        bool, Option("--baseline", help="Also train without the unlabelled images in equal time, and compare.")
    ] = False,
    resume: Annotated[
        bool, Option("--resume", help="Start the run, continue it, or report that it is finished.")
    ] = False,
    empty: Annotated[
        Literal["background", "unlabeled"] | None, Option(help="What labelled images without a box are.")
    ] = None,
    images: Images = None,
    classes: Classes = None,
    ignore: Ignore = None,
    device: Device = "auto",
    precision: Precision = "auto",
    as_json: Json = False,
) -> None:
    """Train a detector on boxes, or a segmenter on masks. Without --unlabeled, training is supervised."""
    started = time.monotonic()  # before torch is imported, which --minutes includes
    with handle_errors(), show_training_progress() as watch:
        result = cucssod.train(
            labeled,
            unlabeled or (),
            out=out,
            val=val,
            task=task,
            model=model,
            teacher=teacher,
            method=method,
            preset=preset,
            config=config,
            settings=parse_assignments(assignments),
            steps=steps,
            minutes=minutes,
            size=size,
            seed=seed,
            weights=weights,
            init=init,
            unlabeled_truth=unlabeled_truth,
            baseline=baseline,
            resume=resume,
            empty=empty,
            classes=classes or (),
            ignore=ignore,
            images=images or (),
            device=device,
            precision=precision,
            watch=watch,
            started=started,
        )
    print_result(result, as_json, print_train_result)


def print_train_result(result: TrainResult) -> None:
    print_line(
        f"{result.method}: {result.steps} steps in {result.seconds:.0f} s ({result.seconds_per_step:.3f} s per step)."
    )
    if result.method != "supervised":
        unit = "pseudo-boxes" if result.task == "detection" else "pseudo-labelled pixels"
        print_line(f"{result.pseudo_labels_used or 'No'} {unit} were used.")
    score = "" if result.score is None else f": validation {METRIC_NAMES[result.metric]} {result.score:.3f}"
    score += "" if result.map_50 is None else f", AP50 {result.map_50:.3f}"
    print_line(f"Saved the {result.kept_role} of step {result.kept_step}{score}.", "bold")
    if result.baseline:
        print_line(result.baseline.verdict, "bold")
    print_line(f"The model and report.html are in {result.run}.")
