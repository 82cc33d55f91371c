"""The file model.safetensors: a model's weights, and the metadata that is needed to use them.

The readers also take a pretrained detector from transformers, as "hf:ID" or as the path of its config.json.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, Literal

import safetensors
import safetensors.torch
import torch
from pydantic import Field
from torch import nn

from cucssod.data.dataset import Category
from cucssod.data.masks import IGNORE
from cucssod.errors import InputError
from cucssod.files import check_version, write_bytes
from cucssod.inference.detection import PseudoLabelThresholds
from cucssod.inference.segmentation import PixelThresholds
from cucssod.loading.crop_settings import CropSettings
from cucssod.loading.settings import ViewSettings
from cucssod.models.base import Detector
from cucssod.models.build import build_detector
from cucssod.models.refiner import Refiner
from cucssod.models.refiner_settings import RefinerSettings
from cucssod.models.segmenter import Segmenter
from cucssod.models.segmenter_settings import SegmenterSettings
from cucssod.models.settings import DetectionSettings, DetectorSettings, TransformersSettings
from cucssod.models.transformers.definition import NetworkDefinition
from cucssod.models.transformers.model import TransformersDetector
from cucssod.models.transformers.source import (
    CONFIG_FILE,
    find_config_file,
    get_hub_name,
    load_network,
    read_definition,
)
from cucssod.settings import ConfigModel, validate_table

FORMAT_VERSION = 2
PRETRAINED_MIN_SCORE = 0.005  # for evaluation
# The default thresholds of `pseudolabel` for a pretrained detector. Sigmoid scores are lower, since they predict IoU.
PRETRAINED_SOFTMAX_SCORE, PRETRAINED_SIGMOID_SCORE = 0.9, 0.5


class ModelMetadata(ConfigModel):
    format: int = FORMAT_VERSION
    classes: list[Category] = Field(min_length=1)
    method: str  # informational; it is never imported
    role: str  # teacher or student
    step: int
    training_digests: str = ""  # base64 of a uint64 for the bytes of each ground-truth image that it was trained on

    @property
    def class_names(self) -> list[str]:
        return [category.name for category in self.classes]

    @property
    def origin(self) -> dict[str, object]:
        """Return the provenance that is recorded in the model's output files."""
        return self.model_dump(include={"method", "role", "step"})


class DetectorMetadata(ModelMetadata):
    task: Literal["detection"] = "detection"
    model: DetectorSettings
    views: ViewSettings
    rule: PseudoLabelThresholds
    refiner: RefinerSettings | None = None

    @property
    def tile_size(self) -> int:
        return self.views.tile

    def get_export_warning(self) -> str:
        return bool(self.views.tile) * (
            "This model works on tiles, and the ONNX file takes one tile at a time: a whole image would lose its small "
            "objects. examples/onnx_tiles.py shows how to tile and merge."
        )


class SegmenterMetadata(ModelMetadata):
    task: Literal["segmentation"] = "segmentation"
    classes: list[Category] = Field(min_length=1, max_length=IGNORE)
    model: SegmenterSettings
    views: CropSettings
    rule: PixelThresholds
    tile_size: ClassVar[int] = 0

    def get_export_warning(self) -> str:
        return self.views.needs_sliding_window(int(self.views.size)) * (
            "This model predicts in sliding windows, and the ONNX file takes a whole image at once. Compare the two."
        )


def save_model(path: Path, model: nn.Module, metadata: ModelMetadata, refiner: Refiner | None = None) -> None:
    state = model.state_dict() | (refiner.state_dict(prefix="refiner.") if refiner else {})
    # The copies also separate tied weights, which safetensors rejects.
    tensors = {name: value.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, value in state.items()}
    write_bytes(path, safetensors.torch.save(tensors, {"cucssod": metadata.model_dump_json()}))


def read_metadata(path: Path) -> DetectorMetadata | SegmenterMetadata:
    if config_file := _find_pretrained_config(path):
        return _build_pretrained_metadata(config_file, *read_definition(config_file))
    with _handle_read_errors(path), safetensors.safe_open(path, "pt") as file:
        table = dict(json.loads((file.metadata() or {})["cucssod"]))
    check_version(path, table.get("format"), FORMAT_VERSION)
    if table.get("task") == "segmentation":
        return validate_table(SegmenterMetadata, table, str(path))
    return validate_table(DetectorMetadata, table, str(path))


def load_detector(path: Path) -> tuple[Detector, DetectorMetadata]:
    """Return the detector in `path`, on the CPU and in evaluation mode, and its metadata."""
    if config_file := _find_pretrained_config(path):
        return _load_pretrained_detector(config_file)
    if not isinstance(metadata := read_metadata(path), DetectorMetadata):
        raise InputError(f"{path} predicts masks, but the data has boxes. Give a model and data of one kind.")
    detector = build_detector(metadata.model, len(metadata.classes))
    if metadata.refiner:
        detector.refiner = Refiner(metadata.refiner, metadata.model.backbone, len(metadata.classes))
    return _load_weights(detector, path), metadata


def _find_pretrained_config(path: Path) -> Path | None:
    if (name := get_hub_name(path)) is not None:
        return find_config_file(name)
    return path if path.name == CONFIG_FILE else None


def _build_pretrained_metadata(
    config_file: Path, definition: NetworkDefinition, classes: list[Category]
) -> DetectorMetadata:
    settings = DetectorSettings(
        detector="transformers",
        transformers=TransformersSettings(name=str(config_file.parent), definition=definition.model_dump_json()),
        detections=DetectionSettings(min_score=PRETRAINED_MIN_SCORE),
    )
    long, short = definition.size
    views = ViewSettings(size=long if long == short else (long, short), resize=definition.resize, flip=0)
    score = PRETRAINED_SOFTMAX_SCORE if definition.architecture.is_softmax else PRETRAINED_SIGMOID_SCORE
    rule = PseudoLabelThresholds(candidate_score=score - 0.2, min_scores=[score] * len(classes))
    origin = {"method": "pretrained", "role": "teacher", "step": 0}
    return DetectorMetadata.model_validate(
        origin | {"classes": classes, "model": settings, "views": views, "rule": rule}
    )


def _load_pretrained_detector(config_file: Path) -> tuple[Detector, DetectorMetadata]:
    definition, classes = read_definition(config_file)
    network, definition = load_network(config_file, definition, len(classes))
    metadata = _build_pretrained_metadata(config_file, definition, classes)
    return TransformersDetector(metadata.model, len(classes), network=network).eval().requires_grad_(False), metadata


def load_segmenter(path: Path) -> tuple[Segmenter, SegmenterMetadata]:
    if not isinstance(metadata := read_metadata(path), SegmenterMetadata):
        raise InputError(f"{path} predicts boxes, but the data has masks. Give a model and data of one kind.")
    return _load_weights(Segmenter(metadata.model, len(metadata.classes)), path), metadata


def _load_weights[ModelT: nn.Module](model: ModelT, path: Path) -> ModelT:
    with _handle_read_errors(path):
        tensors = safetensors.torch.load_file(path)
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        raise InputError(
            f"{path}: the weights do not fit the model that the file describes "
            f"({' '.join(str(error).split())[:200]}). Copy the file again from its run."
        ) from None
    return model.eval().requires_grad_(False)


@contextmanager
def _handle_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError:
        raise InputError(
            f"{path} is not a whole cucssod model. Give a run directory, or the model.safetensors in one."
        ) from None
