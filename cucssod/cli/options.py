"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

Run = Annotated[
    Path,
    Argument(metavar="RUN", help="A run directory, its model.safetensors, or hf:ID for a detector from Hugging Face."),
]
ImageData = Annotated[Path, Argument(metavar="DATA", help="Images or videos in a directory or zip file, or a dataset.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
Images = Annotated[list[Path] | None, Option(metavar="DIR", help="Also look for images here. Repeatable.")]
Classes = Annotated[
    list[str] | None,
    Option(
        "--classes",
        metavar="NAME",
        help="Use only these classes. They also name, in order, those of labels that have no names. Repeatable.",
    ),
]
Ignore = Annotated[int | None, Option(metavar="VALUE", help="In masks, the value of unlabelled pixels, besides 255.")]
Task = Literal["detection", "segmentation"]
TaskOption = Annotated[
    Task | None, Option("--task", help="segmentation reads polygons as masks. By default they are read as boxes.")
]
LABELS = "COCO, YOLO, VOC, CVAT, Label Studio, LabelMe or masks, as a file, directory or zip. DATA:SPLIT picks a split."
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:N or mps.")]
Precision = Annotated[Literal["auto", "bf16", "fp16", "fp32"], Option(help="auto takes the fastest that is safe.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing output.")]
Seed = Annotated[int, Option(metavar="N", help="Fixes the random draws.")]
Method = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="For boxes: soft-teacher-cuc (default), soft-teacher, stac, unbiased-teacher, instant-teaching or "
        "synthesis. For masks: fixmatch (default), unimatch, unimatch-v2 or three-stage. "
        "For both: supervised or module:Class.",
    ),
]
Preset = Annotated[str | None, Option(metavar="NAME", help="cpu, gpu, fast or paper. The default follows the device.")]
Config = Annotated[Path | None, Option(metavar="FILE", help="TOML settings that change the preset's.")]
Assignments = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeatable.")]


def parse_assignments(assignments: list[str] | None) -> dict[str, object]:
    from cucssod.settings import parse_assignment

    return dict(map(parse_assignment, assignments or []))


def build_options(images: list[Path] | None, classes: list[str] | None, **others: object) -> dict[str, Any]:
    """Return keyword arguments for a command's function, which takes an empty sequence where Typer passes None."""
    return {"images": images or (), "classes": classes or (), **others}
