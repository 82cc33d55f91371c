"""Finding the model file of a run."""

from pathlib import Path

from cucssod.engine.run_directory import RunDirectory
from cucssod.errors import InputError
from cucssod.job import record_inputs
from cucssod.models.transformers.source import CONFIG_FILE, find_config_file, get_hub_name


def find_model_file(run: Path) -> Path:
    """Return the model file of `run`, and record it and the other files of its run as inputs.

    For "hf:ID" or a directory of a transformers model, that is its config.json.
    """
    if (name := get_hub_name(run)) is not None:
        return find_config_file(name)
    if (run / CONFIG_FILE).is_file() and not RunDirectory(run).contains_run():
        return find_config_file(str(run))
    path = RunDirectory(run).model if run.is_dir() else run
    if not path.exists():
        raise InputError(
            f"{path}: no such model. Give a directory that `cucssod train` wrote, or its model.safetensors. "
            "For a pretrained detector from Hugging Face, write hf:ID."
        )
    directory = RunDirectory(path.parent)
    record_inputs([path, *(directory.files if path == directory.model and directory.contains_run() else ())])
    return path
