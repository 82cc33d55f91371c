"""The `export` command."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

from cucssod.errors import InputError, RunError
from cucssod.files import PathLike, write_bytes
from cucssod.job import job_scope
from cucssod.outputs import declare_outputs
from cucssod.runs.model_lookup import find_model_file
from cucssod.tasks.builtin import read_model_task

log = logging.getLogger(__name__)
MIN_SIDE, MAX_BATCH_SIZE = 32, 256
MAX_INPUT_VALUES = 2**31 - 1  # TensorRT's limit on the size of a tensor
SIZE_PATTERN = re.compile(r"([0-9]{1,9})(?:\s*[x\N{MULTIPLICATION SIGN},]\s*([0-9]{1,9}))?", re.IGNORECASE)


@dataclass(frozen=True)
class ExportResult:
    out: Path
    role: str  # whether the model is a teacher or a student
    classes: list[str]
    outputs: list[str]
    tile: int  # above 0, the file takes tiles of images, and the caller cuts and merges them
    input_shape: list[int] | None  # batch size, height, width and 3 in a static graph
    precision: str


@job_scope()
def export(
    run: PathLike,
    *,
    out: PathLike,
    size: str | int | Sequence[int] | None = None,
    batch: int | None = None,
    precision: str = "fp32",
    overwrite: bool = False,
) -> ExportResult:
    """Write a run's model as ONNX, with its preprocessing, any NMS and its class names.

    `size` is "HxW", (height, width) or the side of a square. With it or `batch`, the graph is static: it takes `batch`
    images (default 1) of that size (default: a square of the model's size). `precision` is "fp32" or "fp16".
    """
    source, out = find_model_file(Path(run)), Path(out)
    sides = None if size is None else _parse_size(size)
    if batch is not None and not 1 <= batch <= MAX_BATCH_SIZE:
        raise InputError(f"--batch {batch}: use a batch size from 1 to {MAX_BATCH_SIZE}.")
    if precision not in ("fp32", "fp16"):
        raise InputError(f"--precision {precision}: ONNX export supports fp32 and fp16.")
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise InputError("`export` needs the ONNX packages. In the clone, run: pip install '.[onnx]'")
    from cucssod.inference.onnx_file import StaticShape, encode_onnx, get_output_names

    declare_outputs([out]).claim_paths(overwrite=overwrite)
    model, metadata = read_model_task(source).load_model(source)
    shape, input_shape = None, None
    if sides or batch:
        height, width = sides or [int(np.asarray(metadata.tile_size or metadata.views.size).max())] * 2
        shape, input_shape = StaticShape(batch or 1, height, width), [batch or 1, height, width, 3]
        if math.prod(input_shape) > MAX_INPUT_VALUES:
            raise InputError(
                f"An input of shape {input_shape} exceeds the limit of {MAX_INPUT_VALUES:,} values. "
                "Use a smaller --size or --batch."
            )
    try:
        content = encode_onnx(model, metadata, shape, fp16=precision == "fp16")
    except torch.onnx.OnnxExporterError as error:
        cause = " ".join(str(error.__cause__ or error).split())[:200]
        fix = (
            "Train a model with a convolutional backbone."
            if shape
            else "Add --size HxW to export it for one image size."
        )
        raise RunError(f"torch cannot export the network of {run} ({cause}). {fix}") from None
    write_bytes(out, content)
    if warning := metadata.get_export_warning():
        log.warning(warning)
    outputs = get_output_names(metadata.task, is_static=shape is not None)
    return ExportResult(out, metadata.role, metadata.class_names, outputs, metadata.tile_size, input_shape, precision)


def _parse_size(size: str | int | Sequence[int]) -> tuple[int, int]:
    """Return the height and the width that `size` specifies."""
    text = "x".join(map(str, size)) if isinstance(size, list | tuple) else str(size)
    match = SIZE_PATTERN.fullmatch(text.strip())
    height, width = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
    if min(height, width) < MIN_SIDE:
        raise InputError(
            f"--size {text}: expected HEIGHTxWIDTH such as 480x640, or one number for a square. "
            f"Each side must be at least {MIN_SIDE} pixels."
        )
    return height, width
