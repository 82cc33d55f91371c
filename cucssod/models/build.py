"""The factory that builds a detector from its settings."""

from pathlib import Path
from typing import Any

from cucssod.errors import InputError
from cucssod.models.base import Detector
from cucssod.models.faster_rcnn.model import FasterRCNN
from cucssod.models.settings import DetectorSettings
from cucssod.models.transformers.model import TransformersDetector

# A fixed table and not an import path, because the name also comes from model files, which must never run code.
DETECTORS: dict[str, type[Any]] = {"faster-rcnn": FasterRCNN, "transformers": TransformersDetector}


def get_detector_class(name: str) -> type[Any]:
    if name not in DETECTORS:
        raise InputError(f"model.detector={name!r} is unknown. Use one of: {', '.join(DETECTORS)}.")
    return DETECTORS[name]


def build_detector(settings: DetectorSettings, num_classes: int, backbone_weights: Path | None = None) -> Detector:
    """Build the architecture that `settings.detector` names. Without `backbone_weights`, all weights are random."""
    return get_detector_class(settings.detector)(settings, num_classes, backbone_weights)
