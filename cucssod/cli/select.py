"""The options and the terminal output of `select`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import cucssod
from cucssod.cli.console import handle_errors, print_line, print_result
from cucssod.cli.options import Classes, Device, ImageData, Images, Json, Overwrite, Precision, Seed, build_options
from cucssod.cli.progress import show_progress
from cucssod.cli.uncertainty import Exclude

if TYPE_CHECKING:
    from cucssod.commands.select import SelectResult


def select(
    data: ImageData,
    count: Annotated[int, Option(metavar="N", help="The number of images to select.")],
    out: Annotated[Path, Option(metavar="DIR", help="The directory to write selected/ to.")],
    run: Annotated[
        Path | None,
        Option("--run", metavar="RUN", help="Select what this model has not learned, and write review.html."),
    ] = None,
    exclude: Exclude = None,
    weights: Annotated[
        Path | None,
        Option(metavar="FILE", help="Without --run: local weights of DINOv2 ViT-S/14, instead of a download."),
    ] = None,
    seed: Seed = 0,
    images: Images = None,
    classes: Classes = None,
    device: Device = "auto",
    precision: Precision = "auto",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Select the images to label next, with or without a trained model."""
    with handle_errors(), show_progress() as advance:
        options = build_options(images, classes, device=device, precision=precision, overwrite=overwrite, seed=seed)
        options |= {"run": run, "exclude": exclude or (), "weights": weights}
        result = cucssod.select(data, count=count, out=out, advance=advance, **options)
    print_result(result, as_json, print_select_result)


def print_select_result(result: SelectResult) -> None:
    print_line(f"Selected {len(result.selected)} of {result.images} images. Their copies are in {result.directory}.")
    if result.page:
        print_line(f"Open {result.page}.", "bold")
