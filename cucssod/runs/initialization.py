"""The initial weights of a new run."""

import json
import logging
import re
from collections.abc import Mapping
from pathlib import Path

from cucssod.errors import InputError
from cucssod.files import PathLike
from cucssod.inference.model_file import load_detector, load_segmenter
from cucssod.job import record_input
from cucssod.models.base import Detector
from cucssod.models.build import build_detector
from cucssod.models.encoder import Encoder, HybridBackbone, resolve_encoder_weights
from cucssod.models.pretrained import check_weights, fetch_weights
from cucssod.models.segmenter import Segmenter
from cucssod.models.segmenter_settings import SegmenterSettings
from cucssod.models.settings import BackboneSettings, DetectorSettings
from cucssod.models.transformers.source import find_config_file
from cucssod.runs.model_lookup import find_model_file
from cucssod.settings import flatten_table

log = logging.getLogger(__name__)
Model = Detector | Segmenter
MAX_LISTED_CLASSES = 10


def format_class_names(names: list[str]) -> str:
    return ", ".join(names[:MAX_LISTED_CLASSES]) + ", ..." * (len(names) > MAX_LISTED_CLASSES)


def initialize_detector(
    settings: DetectorSettings, classes: list[str], weights: PathLike | None, init: PathLike | None
) -> Detector:
    detector = build_detector(settings, len(classes), _resolve_backbone_weights(settings.backbone, weights, init))
    if init is None and isinstance(backbone := getattr(detector, "backbone", None), HybridBackbone):
        pretrained = Encoder(settings.encoder, resolve_encoder_weights(settings.encoder))
        backbone.encoder.load_state_dict(pretrained.state_dict())
    if init is not None:
        source_model, metadata = load_detector(path := find_model_file(Path(init)))
        source_model.refiner = None
        _transfer_weights(detector, classes, source_model, metadata.class_names, detector.get_class_parameters(), path)
    return detector


def initialize_pretrained_detector(
    settings: DetectorSettings, classes: list[str], weights: PathLike | None, init: PathLike | None
) -> Detector:
    """Return a transformers detector with the architecture and weights of `init`, or else of the pretrained model."""
    if weights is not None:
        raise InputError("--model replaces the backbone's --weights. Give only one of them.")
    name = settings.transformers.name
    source_model, metadata = load_detector(find_model_file(Path(init)) if init else find_config_file(name))
    if not (definition := metadata.model.transformers.definition):
        raise InputError(f"--init {init} is a {metadata.model.detector} model, unlike {name}. Omit --model or --init.")
    transformers = settings.transformers.model_copy(update={"definition": definition, "odds_factor": 1})
    detector = build_detector(settings.model_copy(update={"transformers": transformers}), len(classes))
    # Pretrained models spell their classes in many ways, such as "Traffic_Light".
    spellings = {_normalize_spelling(name): name for name in reversed(metadata.class_names)}
    classes = [
        name if name in metadata.class_names else spellings.get(_normalize_spelling(name), name) for name in classes
    ]
    class_rows = detector.get_class_parameters()
    _transfer_weights(detector, classes, source_model, metadata.class_names, class_rows, Path(init or name))
    return detector


def _normalize_spelling(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def initialize_segmenter(
    settings: SegmenterSettings, classes: list[str], weights: PathLike | None, init: PathLike | None
) -> Segmenter:
    segmenter = Segmenter(
        settings, len(classes), _resolve_backbone_weights(settings.get_backbone_settings(), weights, init)
    )
    if init is not None:
        source_model, metadata = load_segmenter(path := find_model_file(Path(init)))
        class_rows = dict.fromkeys(segmenter.head.classifier.state_dict(prefix="head.classifier."), 1)
        _transfer_weights(segmenter, classes, source_model, metadata.class_names, class_rows, path)
    return segmenter


def _resolve_backbone_weights(
    backbone: BackboneSettings, weights: PathLike | None, init: PathLike | None
) -> Path | None:
    if weights is not None and init is not None:
        raise InputError("--init replaces the backbone's --weights. Give only one of them.")
    if weights is not None:
        check_weights(backbone, Path(weights))
        record_input(weights)
        return Path(weights)
    return fetch_weights(backbone.name) if backbone.pretrained and init is None else None


def _transfer_weights(
    model: Model,
    classes: list[str],
    source_model: Model,
    source_classes: list[str],
    class_rows: Mapping[str, int],
    path: Path,
) -> None:
    """Copy the weights of `source_model` into `model`, matching classes by name.

    `class_rows` maps each tensor that has rows per class to their number.
    """
    if new := [name for name in classes if name not in source_classes]:
        log.info(f"{path} lacks the classes {format_class_names(new)}, which are reinitialised.")
    state, initial_state = source_model.state_dict(), model.state_dict()
    pairs = [(label, source_classes.index(name)) for label, name in enumerate(classes) if name in source_classes]
    try:
        for key, count in class_rows.items():
            target_rows, source_rows = (tensors[key].unflatten(0, (-1, count)) for tensors in (initial_state, state))
            for label, source_label in pairs + [(-1, -1)] * (
                len(target_rows) > len(classes)
            ):  # a detector's background
                target_rows[label] = source_rows[source_label]
            state[key] = target_rows.flatten(0, 1)
        model.load_state_dict(state)
    except RuntimeError, KeyError, IndexError:
        target_settings, source_settings = (
            dict(flatten_table(each.settings.model_dump(), "model.")) for each in (model, source_model)
        )
        differences = ", ".join(
            f"{key}={json.dumps(value)}" for key, value in source_settings.items() if target_settings.get(key) != value
        )
        raise InputError(
            f"--init {path}: that model has another shape than this run's. "
            f"Use its preset and [model] settings: {differences}."
        ) from None
