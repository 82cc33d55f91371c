"""The options and the terminal output of `split`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

import cucssod
from cucssod.cli.console import handle_errors, print_line, print_result
from cucssod.cli.options import (
    LABELS,
    Classes,
    Ignore,
    Images,
    Json,
    Overwrite,
    TaskOption,
    build_options,
)
from cucssod.cli.tables import print_table

if TYPE_CHECKING:
    from cucssod.commands.split import SplitResult


def split(
    data: Annotated[Path, Argument(metavar="DATA", help=LABELS)],
    out: Annotated[Path, Option(metavar="DIR", help="The directory to write to.")],
    percent: Annotated[
        list[float] | None, Option(metavar="P", help="Labelled percentage. Repeatable; default 1, 5 and 10.")
    ] = None,
    fold: Annotated[list[int] | None, Option(metavar="N", help="Which random draw. Repeatable; default 1.")] = None,
    protocol: Annotated[
        Literal["cover", "stac", "soft-teacher"],
        Option(help="cover includes every class that fits; the others repeat those papers' draws."),
    ] = "cover",
    task: TaskOption = None,
    images: Images = None,
    classes: Classes = None,
    ignore: Ignore = None,
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Split a labelled dataset into labelled and unlabelled parts."""
    with handle_errors():
        options = build_options(images, classes, ignore=ignore, overwrite=overwrite, protocol=protocol, task=task)
        result = cucssod.split(data, out=out, percents=percent or (1, 5, 10), folds=fold or (1,), **options)
    print_result(result, as_json, print_split_result)


def print_split_result(result: SplitResult) -> None:
    rows = [
        (s.labeled.name, s.labeled_images, s.unlabeled_images, s.boxes or "-", len(s.missing_classes))
        for s in result.splits
    ]
    print_table(("File", "Labelled", "Unlabelled", "Boxes", "Classes missing"), rows)
    print_line(f"They are in {result.splits[0].labeled.parent}, each beside its -unlabeled.json.")
