"""The options and the terminal output of `export`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

import cucssod
from cucssod.cli.console import handle_errors, print_line, print_result
from cucssod.cli.options import (
    Json,
    Overwrite,
    Run,
)

if TYPE_CHECKING:
    from cucssod.commands.export import ExportResult

DYNAMIC_INPUT_TEXT = "`image`, uint8 RGB [height, width, 3]"


def export(
    run: Run,
    out: Annotated[Path, Option(metavar="MODEL.onnx", help="The file to write.")],
    size: Annotated[
        str | None,
        Option(metavar="HxW", help="Write a static graph for images of this height and width, as TensorRT needs."),
    ] = None,
    batch: Annotated[int | None, Option(metavar="N", help="Write a static graph for N images per call.")] = None,
    precision: Annotated[Literal["fp32", "fp16"], Option(help="Of the weights and convolutions.")] = "fp32",
    overwrite: Overwrite = False,
    as_json: Json = False,
) -> None:
    """Write the model as ONNX, from uint8 pixels to boxes or a mask."""
    with handle_errors():
        result = cucssod.export(run, out=out, size=size, batch=batch, precision=precision, overwrite=overwrite)
    print_result(result, as_json, print_export_result)


def print_export_result(result: ExportResult) -> None:
    print_line(f"Wrote the {result.role} with {len(result.classes)} classes to {result.out}.")
    input_text = f"`images`, uint8 RGB {result.input_shape}" if result.input_shape else DYNAMIC_INPUT_TEXT
    print_line(f"It takes {input_text}, and gives `{'`, `'.join(result.outputs)}`.")
    if result.input_shape:
        print_line(
            "Its metadata `cucssod` has the class names, and says how to resize and pad an image of another size."
        )
