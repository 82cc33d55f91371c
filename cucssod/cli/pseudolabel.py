"""The options and the terminal output of `pseudolabel`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

import cucssod
from cucssod.cli.console import handle_errors, print_line, print_result
from cucssod.cli.options import (
    Classes,
    Device,
    Ignore,
    ImageData,
    Images,
    Json,
    Overwrite,
    Precision,
    Run,
    Seed,
    build_options,
)
from cucssod.cli.progress import show_progress
from cucssod.cli.tables import format_score, print_masks, print_table

if TYPE_CHECKING:
    from cucssod.tasks.detection.pseudo_labels import PseudolabelResult
    from cucssod.tasks.segmentation.pseudo_labels import MasksResult


def pseudolabel(
    run: Run,
    data: ImageData,
    out: Annotated[Path, Option(metavar="PATH", help="The JSON file to write, or the directory for YOLO or masks.")],
    format: Annotated[
        Literal["coco", "yolo", "cvat", "label-studio"],
        Option(help="The label format. For masks, the default is a directory of PNG files."),
    ] = "coco",
    val: Annotated[
        Path | None, Option(metavar="DATA", help="Labelled images on which to measure precision and recall.")
    ] = None,
    min_precision: Annotated[
        float | None, Option(metavar="P", help="Choose the score threshold that reaches this on --val.")
    ] = None,
    min_score: Annotated[
        float | None, Option(metavar="SCORE", help="Accept boxes or pixels by this score, not by the run's filters.")
    ] = None,
    keep_all: Annotated[bool, Option("--all", help="Also write the candidates that the filters reject.")] = False,
    seed: Seed = 0,
    images: Images = None,
    classes: Classes = None,
    ignore: Ignore = None,
    device: Device = "auto",
    precision: Precision = "auto",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Label images with a trained model. Boxes get a score and two uncertainties; uncertain pixels are ignored."""
    with handle_errors(), show_progress() as advance:
        options = build_options(images, classes, device=device, precision=precision, overwrite=overwrite, seed=seed)
        options |= {"keep_all": keep_all, "val": val, "min_precision": min_precision, "ignore": ignore}
        options["min_score"] = min_score
        result = cucssod.pseudolabel(run, data, out=out, format=format, advance=advance, **options)
    print_result(result, as_json, print_pseudolabel_result)


def print_pseudolabel_result(result: PseudolabelResult | MasksResult) -> None:
    from cucssod.tasks.segmentation.pseudo_labels import MasksResult

    if isinstance(result, MasksResult):
        return print_masks(result)
    rows = [(name, count, format_score(result.min_scores.get(name))) for name, count in result.classes.items()]
    print_table(("Class", "Accepted", "Score above"), rows)
    if result.expected_precision is not None:
        expected = f"precision {result.expected_precision:.3f} and recall {format_score(result.expected_recall)}"
        print_line(f"On the validation images these thresholds give {expected}, at IoU 0.5.")
    print_line(f"Wrote {result.boxes} boxes ({result.accepted} accepted) on {result.images} images to {result.out}.")
