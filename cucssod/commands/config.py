"""The `config` command."""

from collections.abc import Mapping
from typing import Any

from cucssod.data.dataset import TaskName
from cucssod.engine.gpu_drivers import is_gpu_possible
from cucssod.files import PathLike
from cucssod.methods.settings.base import MethodSettings
from cucssod.runs.config import ConfigOverrides, MethodLike, infer_task, resolve_settings


def config(
    *,
    task: TaskName | None = None,
    method: MethodLike | None = None,
    preset: str | None = None,
    config: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
    device: str = "auto",
) -> MethodSettings:
    """Return every setting of a run with these arguments. Its `to_toml()` is what `cucssod config` prints.

    Without `task`, the method or the file determines it, and the default is detection.
    """
    chosen = infer_task(task, method, config)
    overrides = ConfigOverrides(method, preset, config, settings or {})
    return resolve_settings(overrides, _find_device_type(device, preset), chosen)


def _find_device_type(device: str, preset: str | None) -> str:
    """Return the device type that selects the default preset. torch is imported only if the result can depend on it."""
    if device == "cpu" or (device == "auto" and (preset or not is_gpu_possible())):
        return "cpu"
    from cucssod.engine.device import choose_device

    return choose_device(device).type
