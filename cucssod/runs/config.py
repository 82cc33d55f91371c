"""Resolution of a run's settings from its method, preset, config file and options.

Access to a class in `methods` imports torch, so built-in methods are resolved through their `MethodSpec`.
"""

import importlib
import logging
import os
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from cucssod import methods
from cucssod.data.dataset import TaskName
from cucssod.errors import InputError
from cucssod.files import PathLike
from cucssod.methods.settings.base import MethodSettings
from cucssod.methods.settings.detection import DetectionRunSettings
from cucssod.methods.settings.registry import DEFAULTS, METHOD_SPECS, MethodSpec
from cucssod.presets import read_fine_tuning_layer, read_preset
from cucssod.runs.stored_config import upgrade_config
from cucssod.settings import Table, flatten_table, merge_tables, read_toml, unflatten_table, validate_table

log = logging.getLogger(__name__)
type MethodLike = str | type[methods.Method]
type MethodOrSpec = MethodSpec | type[methods.Method]
PRETRAINED_NAME_KEY = "model.transformers.name"
# The values that leave a choice to `select_model`, whose result a run stores.
UNRESOLVED_VALUES = {"model.encoder.enabled": "auto", "model.encoder.weights": "", "views.size": "auto"}


@dataclass(frozen=True)
class ConfigOverrides:
    """The settings that the user specified."""

    method: MethodLike | None = None
    preset: str | None = None
    config: PathLike | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # dotted keys, as --set takes them
    options: Mapping[str, Any] = field(default_factory=dict)  # the same, from --steps and its like


def infer_task(task: TaskName | None, method: MethodLike | None, config: PathLike | None) -> str:
    """Return `task`, or else that of `method` or of the `config` file, or else detection."""
    file = read_toml(Path(config)) if config else {}
    chosen = task or _get_method_task(method) or file.get("task") or _get_method_task(file.get("method")) or "detection"
    if chosen not in list(METHOD_SPECS):
        raise InputError(f"The task {chosen!r} is unknown. Use detection or segmentation.")
    return chosen


def _get_method_task(method: object) -> str | None:
    """Return the task of `method`, or None for a name that both tasks have, or neither."""
    tasks = [task for task, specs in METHOD_SPECS.items() if method in list(specs)]
    return tasks[0] if len(tasks) == 1 else getattr(method, "task", None)


def resolve_config(
    overrides: ConfigOverrides, device_type: str, task: str, *, has_unlabeled: bool = True, stored: Path | None = None
) -> tuple[type[methods.Method], MethodSettings]:
    """Return the method and its settings. `stored` is the config of a run to resume, which must not change."""
    method, settings = _merge_layers(overrides, device_type, task, has_unlabeled, stored)
    return _load_method_class(method, settings), settings


def resolve_settings(overrides: ConfigOverrides, device_type: str, task: str) -> MethodSettings:
    """Return the settings alone. For a built-in method with Faster R-CNN, this does not import torch."""
    method, settings = _merge_layers(overrides, device_type, task, has_unlabeled=True, stored=None)
    if isinstance(settings, DetectionRunSettings):
        # Every built-in detection method passes `check_detector` with Faster R-CNN.
        is_faster_rcnn = settings.model.detector == "faster-rcnn" and not settings.model.transformers.name
        if not (is_faster_rcnn and isinstance(method, MethodSpec)):
            _load_method_class(method, settings)
    return settings


def _load_method_class(method: MethodOrSpec, settings: MethodSettings) -> type[methods.Method]:
    """Return the class of `method`. Raise InputError if it cannot train the detector in `settings`."""
    method_class = methods.BUILT_IN[method.task][settings.method] if isinstance(method, MethodSpec) else method
    if issubclass(method_class, methods.Supervised):
        method_class.check_detector(cast(DetectionRunSettings, settings))
    return method_class


def _merge_layers(
    overrides: ConfigOverrides, device_type: str, task: str, has_unlabeled: bool, stored: Path | None
) -> tuple[MethodOrSpec, MethodSettings]:
    stored_table = read_toml(stored) if stored else {}
    file = read_toml(Path(overrides.config)) if overrides.config else {}
    for key in {"method", "preset"} & set(overrides.settings):
        raise InputError(f"--set {key}: use --{key} for this.")
    for path, table in ((stored, stored_table), (overrides.config, file)):
        if table.get("task", task) != task:
            raise InputError(
                f"{path} is for {table['task']}, but the task is {task}. Give data and settings of one kind."
            )
    name, method = _resolve_method(
        overrides.method, file.get("method", stored_table.get("method", DEFAULTS[task])), task, has_unlabeled
    )
    by_device = "cpu" if device_type == "cpu" else "gpu"
    preset = overrides.preset or file.get("preset", stored_table.get("preset", by_device))
    identity = {"method": name, "preset": preset}

    options = unflatten_table({key: value for key, value in overrides.options.items() if value is not None})
    user_table = merge_tables(merge_tables(file, unflatten_table(overrides.settings)), options)
    pretrained_name = dict(flatten_table(user_table)).get(PRETRAINED_NAME_KEY)
    if pretrained_name and task != "detection":
        raise InputError(f"--model {pretrained_name} is a detector, but the task is {task}. Give labels with boxes.")

    # A resumed run and a complete file do not depend on the defaults, which may differ between releases.
    if stored:
        stored_table = _upgrade_file(stored_table, method) or stored_table
        base = [(str(stored), stored_table)]
    else:
        base = [("the method", method.defaults), (f"preset {preset}", read_preset(str(preset), task))]
        base += [("--model", read_fine_tuning_layer())] if pretrained_name else []
    if complete_file := _upgrade_file(file, method):
        file = complete_file
        if not stored:  # only the tables that the file's own method lacks are left
            base = [(origin, {key: layer[key] for key in layer if key not in file}) for origin, layer in base]
    layers = [
        *base,
        (str(overrides.config), file),
        ("--set", unflatten_table(overrides.settings)),
        ("The options", options),
    ]
    table = {}
    for origin, layer in layers:
        if stored and layer is not stored_table:
            layer = _drop_resolved_settings(layer)
        # Steps replace an earlier layer's minutes, and the reverse.
        if isinstance(budget := layer.get("budget"), dict) and budget.keys() & {"steps", "minutes"}:
            layer = layer | {"budget": {"steps": 0, "minutes": 0} | budget}
        table = merge_tables(table, _drop_foreign_tables(layer, method, origin) | identity)
        settings = validate_table(method.Settings, table, origin)
    if stored:
        _check_unchanged(stored_table, settings, stored)
    return method, settings


def _drop_resolved_settings(layer: Table) -> Table:
    """Return `layer` without the values for which a started run has stored its choice."""
    return unflatten_table(dict(item for item in flatten_table(layer) if item not in UNRESOLVED_VALUES.items()))


def _upgrade_file(table: Table, method: MethodOrSpec) -> Table | None:
    """Apply `upgrade_config` for the built-in method that `table` names, or else for `method`."""
    return upgrade_config(METHOD_SPECS[method.task].get(str(table.get("method")), method).Settings, table)


def _drop_foreign_tables(layer: Table, method: MethodOrSpec, origin: str) -> Table:
    """Return `layer` without the tables of other built-in methods, so that one file serves several methods."""
    for other in METHOD_SPECS[method.task].values():
        foreign = [key for key in layer if key in other.Settings.model_fields.keys() - method.Settings.model_fields]
        if not foreign:
            continue
        validate_table(other.Settings, {key: layer[key] for key in foreign}, origin)
        if origin == "--set":
            log.warning(f"This method has no {' or '.join(foreign)} settings, so --set does not change them.")
        layer = {key: value for key, value in layer.items() if key not in foreign}
    return layer


def _check_unchanged(stored_table: Table, settings: MethodSettings, stored: Path) -> None:
    current = dict(flatten_table(settings.model_dump(mode="json")))
    before = dict(flatten_table(stored_table))
    if current["method"] == before.get("method"):  # this normalizes the types of the values
        before = dict(flatten_table(validate_table(type(settings), stored_table, str(stored)).model_dump(mode="json")))
    for key in ("method", *current):
        if current[key] != before.get(key):
            raise InputError(
                f"{stored.parent} holds a run with {key} = {before.get(key)!r}, not {current[key]!r}. "
                "Resume it with the command that started it, or choose another --out."
            )


def _resolve_method(
    requested: MethodLike | None, in_file: object, task: str, has_unlabeled: bool
) -> tuple[str, MethodOrSpec]:
    known = METHOD_SPECS[task]
    if requested is None:
        if not isinstance(in_file, str) or in_file not in known:
            raise InputError(
                f"The settings name the method {in_file!r}. Use one of {', '.join(known)}, or give your own "
                "with --method: a file alone never makes cucssod import code."
            )
        requested = in_file if has_unlabeled else "supervised"
    method: MethodOrSpec
    if isinstance(requested, str):
        any_task = {name: spec for specs in METHOD_SPECS.values() for name, spec in specs.items()} | known
        name, method = requested, any_task.get(requested) or _import_method(requested, known)
    else:
        built_in_names = {method_class: name for name, method_class in methods.BUILT_IN[task].items()}
        name, method = built_in_names.get(requested, f"{requested.__module__}:{requested.__name__}"), requested
    if method.task != task:
        labels = "masks" if task == "segmentation" else "boxes"
        hint = " For polygons, add --task segmentation." * (task == "detection")
        raise InputError(
            f"--method {name} is for {method.task}, but the labels are {labels}. Use {', '.join(known)}.{hint}"
        )
    if method.needs_unlabeled and not has_unlabeled:
        raise InputError(f"--method {name} needs unlabelled images. Add --unlabeled, or use --method supervised.")
    return name, method


def _import_method(name: str, known: Iterable[str]) -> type[methods.Method]:
    module_name, _, class_name = name.partition(":")
    if not (class_name and all(part.isidentifier() for part in module_name.split("."))):
        raise InputError(f"--method {name} is unknown. Use {', '.join(known)}, or module:Class for your own.")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        method = getattr(importlib.import_module(module_name), class_name, None)
    except (ImportError, SyntaxError) as error:
        raise InputError(
            f"--method {name}: {module_name} cannot be imported ({error}). "
            "Name a module in the current directory or on PYTHONPATH, without .py."
        ) from None
    if not (isinstance(method, type) and issubclass(method, methods.Method) and hasattr(method, "task")):
        raise InputError(
            f"--method {name}: {module_name} has no method class {class_name}. "
            "Subclass one from cucssod.methods, such as SoftTeacherCUC."
        )
    return method
