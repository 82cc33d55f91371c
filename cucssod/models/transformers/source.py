"""Reading a pretrained detector from the Hugging Face Hub or from a directory that `save_pretrained` wrote."""

import json
import logging
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import numpy as np
import torch

from cucssod.data.dataset import Category
from cucssod.data.names import normalize_class_name
from cucssod.errors import InputError
from cucssod.files import PathLike, read_text
from cucssod.job import record_inputs
from cucssod.models.pretrained import WEIGHTS_FILE
from cucssod.models.transformers.definition import (
    NetworkDefinition,
    check_transformers_installed,
    create_config,
    get_architecture,
    handle_library_errors,
    import_transformers,
)

log = logging.getLogger(__name__)
HUB_PREFIX = "hf:"
CONFIG_FILE, PROCESSOR_FILE = "config.json", "preprocessor_config.json"
# These keys describe one checkpoint, and not its architecture.
CHECKPOINT_KEYS = ("id2label", "label2id", "_name_or_path", "transformers_version")


def get_hub_name(run: PathLike) -> str | None:
    """Return the ID of "hf:ID", or None for any other path."""
    text = Path(run).as_posix()
    return text.removeprefix(HUB_PREFIX) if text.startswith(HUB_PREFIX) else None


def find_config_file(name: str) -> Path:
    """Return the config.json of a directory or a Hub id. The model's files are downloaded unless they are cached."""
    check_transformers_installed()
    directory = Path(name)
    if not (name and directory.is_dir()):
        path = _fetch_file(name, CONFIG_FILE, "main")
        _read_config_table(path, name)  # before the weights are downloaded
        for file_name in (PROCESSOR_FILE, WEIGHTS_FILE):
            _fetch_file(name, file_name, revision=path.parent.name)
        directory = path.parent
    elif not (directory / CONFIG_FILE).is_file():
        raise InputError(f"{name} has no {CONFIG_FILE}. Give a directory that transformers' save_pretrained wrote.")
    record_inputs([directory / CONFIG_FILE, directory / PROCESSOR_FILE, *directory.glob("*.safetensors")])
    return directory / CONFIG_FILE


def _fetch_file(name: str, file_name: str, revision: str) -> Path:
    try:
        if isinstance(cached := hub.try_to_load_from_cache(name, file_name, revision=revision), str):
            return Path(cached)
        if file_name == WEIGHTS_FILE:
            log.info(f"Downloading {hub.hf_hub_url(name, file_name)}.")
        return Path(hub.hf_hub_download(name, file_name, revision=revision))
    except Exception as error:  # huggingface_hub raises its own errors, its HTTP library's and OSError
        raise InputError(
            f"{name!r} is not a directory, and its {file_name} could not be downloaded from Hugging Face "
            f"({type(error.__cause__ or error).__name__}). Check the id, such as facebook/detr-resnet-50, or give a "
            f"directory with {CONFIG_FILE}, {PROCESSOR_FILE} and {WEIGHTS_FILE}."
        ) from None


def _read_config_table(path: Path, origin: str) -> dict[str, Any]:
    try:
        table = dict(json.loads(read_text(path)))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is not a JSON object ({error}). Copy or download the model again.") from None
    get_architecture(table.get("model_type"), origin)
    return table


def read_definition(config_file: Path) -> tuple[NetworkDefinition, list[Category]]:
    """Return the definition and the classes of the model beside `config_file`. Its weights are not read."""
    directory = config_file.parent
    table = _read_config_table(config_file, str(directory))
    if not (directory / PROCESSOR_FILE).is_file():
        raise InputError(f"{directory} has no {PROCESSOR_FILE}. Save the model's image processor there too.")
    with handle_library_errors(directory):
        config = create_config(table)
        processor = import_transformers().AutoImageProcessor.from_pretrained(
            directory, config=config, trust_remote_code=False
        )
        network_table = {key: value for key, value in config.to_dict().items() if key not in CHECKPOINT_KEYS}
        preprocessing = _read_preprocessing(processor, get_architecture(table["model_type"], "").needs_square)
        names = [normalize_class_name(config.id2label[label]) for label in range(config.num_labels)]
        definition = NetworkDefinition(config=json.loads(json.dumps(network_table)), **preprocessing)
    # Unused rows often share a name such as "N/A", but class names must be unique.
    first_labels = {name: label for label, name in reversed(list(enumerate(names)))}
    return definition, [
        Category(label, name if first_labels[name] == label else f"{name} ({label})")
        for label, name in enumerate(names)
    ]


def _read_preprocessing(processor: Any, needs_square: bool) -> dict[str, Any]:
    """Return the fields of `NetworkDefinition` that reproduce the image processor."""
    unit = 1 / processor.rescale_factor if processor.do_rescale else 1
    statistics = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    mean, std = ((unit * np.broadcast_to(values, 3)).tolist() for values in statistics)
    size, padding = processor.size, getattr(processor, "pad_size", None) if processor.do_pad else None
    if size.height:
        sides, resize = [max(size.height, size.width)] * 2, "square"
    elif size.max_height:
        sides, resize = [max(size.max_height, size.max_width)] * 2, "round"
    elif needs_square:
        sides, resize = [size.shortest_edge] * 2, "square"
    else:
        sides, resize = [size.longest_edge or size.shortest_edge, size.shortest_edge or size.longest_edge], "floor"
    padded_side = max(padding.height, padding.width) if padding else None
    return {"mean": mean, "std": std, "size": sides, "resize": resize, "padded_side": padded_side}


def load_network(config_file: Path, definition: NetworkDefinition, num_classes: int) -> tuple[Any, NetworkDefinition]:
    """Return the library's network with the weights beside `config_file`, and `definition` with its tied parameters."""
    directory = config_file.parent
    if not any(directory.glob("*.safetensors")):
        raise InputError(
            f"{directory} has no {WEIGHTS_FILE}. Other weight formats can run code, so they are not loaded. "
            "Convert the model with transformers' save_pretrained."
        )
    with handle_library_errors(directory), torch.random.fork_rng([]):
        config = create_config(definition.config, id2label={label: str(label) for label in range(num_classes)})
        options = {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
        network, report = import_transformers().AutoModelForObjectDetection.from_pretrained(
            directory, config=config, dtype=torch.float32, **options
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"{directory} lacks {len(missing)} tensors of a {config.model_type} detector, such as {missing[0]}. "
            "Give a model that was trained for object detection."
        )
    first_names = {parameter: name for name, parameter in network.named_parameters()}
    parameters = network.named_parameters(remove_duplicate=False)
    tied = {name: first_names[parameter] for name, parameter in parameters if first_names[parameter] != name}
    return network, definition.model_copy(update={"tied_parameters": tied})
