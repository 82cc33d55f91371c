"""The options and the terminal output of `predict`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import cucssod
from cucssod.cli.console import handle_errors, print_line, print_result
from cucssod.cli.options import Classes, Device, Images, Json, Overwrite, Precision, Run, build_options
from cucssod.cli.progress import show_progress
from cucssod.cli.tables import format_image_count, print_masks, print_table

if TYPE_CHECKING:
    from cucssod.tasks.detection.pseudo_labels import PredictResult
    from cucssod.tasks.segmentation.pseudo_labels import MasksResult


def predict(
    run: Run,
    data: Annotated[Path, Argument(metavar="DATA", help="An image or video, a directory or zip file, or a dataset.")],
    out: Annotated[Path, Option(metavar="DIR", help="The directory to write to.")],
    min_score: Annotated[float, Option(metavar="SCORE", help="Keep the detections above this score.")] = 0.5,
    draw: Annotated[bool, Option(help="Also write each image or video with its boxes or mask drawn on.")] = True,
    images: Images = None,
    classes: Classes = None,
    device: Device = "auto",
    precision: Precision = "auto",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Detect objects in images and videos, or predict their masks."""
    with handle_errors(), show_progress() as advance:
        options = build_options(images, classes, device=device, precision=precision, overwrite=overwrite)
        result = cucssod.predict(run, data, out=out, min_score=min_score, draw=draw, advance=advance, **options)
    print_result(result, as_json, print_predict_result)


def print_predict_result(result: PredictResult | MasksResult) -> None:
    from cucssod.tasks.segmentation.pseudo_labels import MasksResult

    if isinstance(result, MasksResult):
        return print_masks(result)
    print_table(("Class", "Boxes"), result.classes.items())
    print_line(
        f"Wrote {result.boxes} boxes on {format_image_count(result.images, result.frames)} to {result.predictions}."
    )
    if result.drawings:
        print_line(f"They are drawn in {result.drawings}.")
