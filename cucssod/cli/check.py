"""The options and the terminal output of `check`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import cucssod
from cucssod.cli.console import handle_errors, print_line, print_result, stdout
from cucssod.cli.options import LABELS, Classes, Ignore, Images, Json, Overwrite, TaskOption, build_options
from cucssod.cli.progress import show_progress
from cucssod.cli.tables import print_table
from cucssod.data.problems import group_by_kind, select_examples

if TYPE_CHECKING:
    from cucssod.commands.check import CheckResult

EXAMPLES_PER_KIND = 5


def check(
    data: Annotated[Path, Argument(metavar="DATA", help=LABELS)],
    out: Annotated[Path | None, Option(metavar="DIR", help="Draw a sample of the labels on their images.")] = None,
    task: TaskOption = None,
    images: Images = None,
    classes: Classes = None,
    ignore: Ignore = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Count the images and labels of a dataset, and list its problems."""
    with handle_errors(), show_progress("reading images") as advance:
        options = build_options(images, classes, ignore=ignore, task=task, out=out, overwrite=overwrite)
        result = cucssod.check(data, advance=advance, **options)
    print_result(result, as_json, print_check_result)


def print_check_result(result: CheckResult) -> None:
    if result.pixels:
        print_table(
            ("Class", "Images", "Pixels"),
            ((name, count, f"{result.pixels[name]:,}") for name, count in result.classes.items()),
        )
        stdout.print()
    elif result.classes:
        print_table(("Class", "Boxes"), result.classes.items())
        stdout.print()
    if result.splits:
        columns = 2 if result.pixels else 3
        print_table(
            ("Split", "Images", "Boxes")[:columns],
            ((name, s.images, s.boxes)[:columns] for name, s in result.splits.items()),
        )
        stdout.print()
    sides = {"Box (square root of area)": result.box_sides, "Image (long side)": result.image_sides}
    rows = [(name, *(f"{side:.0f}" for side in spread.values())) for name, spread in sides.items() if spread]
    print_table(("Pixels", "Smallest", "25%", "Median", "75%", "Largest"), rows)
    stdout.print()
    for kind, problems in group_by_kind(result.problems).items():
        for problem in select_examples(problems, EXAMPLES_PER_KIND):
            print_line(f"{kind.capitalize()}: {problem.message}", "yellow")
        if (hidden_count := len(problems) - EXAMPLES_PER_KIND) > 0:
            print_line(
                f"{kind.capitalize()}: {hidden_count} more, {len(problems)} in total. --json lists all.", "yellow"
            )
    if result.boxes:
        print_line(
            f"{result.images_without_boxes} images have no box; the densest has {result.most_boxes_in_an_image}."
        )
    if result.images_without_label_file:
        print_line(f"{result.images_without_label_file} more images have no label file.")
    if result.videos:
        print_line(f"The images include the sampled frames of {result.videos} videos.")
    if result.overview:
        print_line(f"A sample is drawn in {result.overview}, and at full size in {result.overview.parent / 'drawn'}.")
    boxes = "" if result.pixels else f"{result.boxes} boxes, "
    print_line(f"Format {result.format}: {result.images} images, {boxes}{len(result.problems)} problems.", "bold")
