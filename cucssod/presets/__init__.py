"""Named sets of settings. A method ignores the tables of other methods."""

import tomllib
from importlib.resources import files

from cucssod.errors import InputError
from cucssod.settings import Table, merge_tables

PRESET_NAMES = ("cpu", "gpu", "fast", "paper")


def read_preset(name: str, task: str) -> Table:
    if name not in PRESET_NAMES:
        raise InputError(f"There is no preset {name!r}. Use one of: {', '.join(PRESET_NAMES)}.")
    if name == "paper":  # the settings classes and each method's `defaults` hold its paper's values
        return {}
    if name == "fast":
        if task != "detection":
            raise InputError(f"The preset fast is for detection, but the task is {task}. Use cpu, gpu or paper.")
        return merge_tables(_read_table(task, "cpu"), _read_table(task, name))
    return _read_table(task, name)


def read_fine_tuning_layer() -> Table:
    """Return the changes to any detection preset that suit a pretrained detector."""
    return _read_table("detection", "fine-tuning")


def _read_table(task: str, name: str) -> Table:
    return tomllib.loads((files(__name__) / task / f"{name}.toml").read_text(encoding="utf-8"))
