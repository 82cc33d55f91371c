"""The options and the terminal output of `uncertainty`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import cucssod
from cucssod.cli.console import handle_errors, print_line, print_result
from cucssod.cli.options import Classes, Device, ImageData, Images, Json, Overwrite, Precision, Run, Seed, build_options
from cucssod.cli.progress import show_progress
from cucssod.cli.tables import format_score, print_table

if TYPE_CHECKING:
    from cucssod.tasks.detection.review import UncertaintyResult
    from cucssod.tasks.segmentation.review import MaskUncertaintyResult

Exclude = Annotated[
    list[Path] | None, Option(metavar="DATA", help="Leave out these images, such as labelled ones. Repeatable.")
]


def uncertainty(
    run: Run,
    data: ImageData,
    out: Annotated[Path, Option(metavar="DIR", help="The directory to write to.")],
    select: Annotated[int, Option(metavar="N", help="Also copy the N images to label next into selected/.")] = 0,
    exclude: Exclude = None,
    min_score: Annotated[float, Option(metavar="SCORE", help="Measure the detections above this score.")] = 0.25,
    seed: Seed = 0,
    images: Images = None,
    classes: Classes = None,
    device: Device = "auto",
    precision: Precision = "auto",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Rank images by uncertainty, choose what to label next, and find errors in labels."""
    with handle_errors(), show_progress() as advance:
        options = build_options(images, classes, device=device, precision=precision, overwrite=overwrite, seed=seed)
        options |= {"select": select, "exclude": exclude or (), "min_score": min_score}
        result = cucssod.uncertainty(run, data, out=out, advance=advance, **options)
    print_result(result, as_json, print_uncertainty_result)


def print_uncertainty_result(result: UncertaintyResult | MaskUncertaintyResult) -> None:
    from cucssod.tasks.segmentation.review import MaskUncertaintyResult

    if isinstance(result, MaskUncertaintyResult):
        return _print_mask_uncertainty(result)
    rows = [
        (
            image.file_name,
            image.boxes,
            f"{image.doubt:.2f}",
            f"{image.max_uncertainty:.4f}",
            f"{image.max_box_uncertainty:.4f}",
        )
        for image in result.most_uncertain
    ]
    print_table(("Most uncertain images", "Boxes", "Uncertainty", "Largest CUC", "Largest jitter"), rows)
    print_line(f"Measured {result.boxes} boxes on {result.images} images.")
    if result.auroc:
        aurocs = ", ".join(f"{name.replace('_', ' ')} {format_score(value)}" for name, value in result.auroc.items())
        print_line(f"AUROC for finding wrong boxes: {aurocs}.")
        print_line(f"{result.label_errors} possible label errors are ranked in label-errors.csv.")
    _print_review_paths(result)


def _print_mask_uncertainty(result: MaskUncertaintyResult) -> None:
    rows = [(i.file_name, f"{i.mean_uncertainty:.5f}", f"{i.accepted_share:.1%}") for i in result.most_uncertain]
    print_table(("Most uncertain images", "Mean CUC", "Accepted pixels"), rows)
    print_line(f"The heat maps of {result.images} images are in {result.heat_maps}.")
    _print_review_paths(result)


def _print_review_paths(result: UncertaintyResult | MaskUncertaintyResult) -> None:
    if result.selected:
        print_line(f"The {len(result.selected)} images to label next are in {result.page.with_name('selected')}.")
    print_line(f"Open {result.page}.", "bold")
