"""The terminal tables that several commands share."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from rich import box
from rich.table import Table

from cucssod.cli.console import escape_text, print_line, stdout

if TYPE_CHECKING:
    from cucssod.tasks.segmentation.pseudo_labels import MasksResult


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for number, name in enumerate(header):
        table.add_column(name, justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(escape_text, row))
    stdout.print(table)


def format_score(value: float | None) -> str:
    return "-" if value is None or value < 0 else f"{value:.3f}"


def format_image_count(image_count: int, frame_count: int) -> str:
    """`image_count` includes the video frames."""
    parts = [f"{image_count - frame_count} images"] if image_count > frame_count else []
    return " and ".join(parts + [f"{frame_count} video frames"] * bool(frame_count))


def print_masks(result: MasksResult) -> None:
    print_table(("Class", "Pixels"), ((name, f"{count:,}") for name, count in result.classes.items()))
    if result.min_confidence:
        fraction = f"{result.accepted_share:.1%} of the pixels"
        print_line(
            f"{fraction} pass the filters, at a confidence of {result.min_confidence:.3f}. The others are "
            + ("labelled `ignore`; --all labels every pixel." if result.out.is_file() else "set to 255.")
        )
    if result.expected_precision is not None:
        expected = f"precision {result.expected_precision:.3f} and recall {format_score(result.expected_recall)}"
        print_line(f"On the validation images that gives {expected}.")
    print_line(
        f"Wrote {result.images} masks to {result.out}."
        + f" They are drawn in {result.drawings}." * bool(result.drawings)
    )
