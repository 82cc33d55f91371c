"""Building a timm network, and downloading its pretrained weights."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub
import timm
from torch import nn

from cucssod.errors import InputError
from cucssod.models.settings import BackboneSettings

log = logging.getLogger(__name__)
WEIGHTS_FILE = "model.safetensors"
# Transformers have a fixed input size by default, and the option that lifts it differs between model families.
DYNAMIC_SIZE_OPTIONS: tuple[dict[str, Any], ...] = (
    {"dynamic_img_size": True, "dynamic_img_pad": True},
    {"strict_img_size": False},
)


class WeightOptionNames(NamedTuple):
    """The names of the options that select a network and its weights, for error messages."""

    name: str
    weights: str
    disabling_setting: str  # the setting that makes the weights unnecessary


BACKBONE_OPTION_NAMES = WeightOptionNames("model.backbone.name", "--weights", "model.backbone.pretrained=false")


def check_name(name: str, option_names: WeightOptionNames = BACKBONE_OPTION_NAMES) -> Any:
    """Validate `name` and return its timm pretrained configuration.

    timm also accepts a hub address or a directory as a name, which a model file must not be able to select.
    """
    try:
        if ":" not in name and timm.is_model(name):
            return timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:  # an unknown tag after the dot
        pass
    raise InputError(
        f"{option_names.name}: timm has no model {name!r}. "
        "Use a name from timm.list_pretrained(), such as resnet50.tv_in1k."
    )


def fetch_weights(name: str, option_names: WeightOptionNames = BACKBONE_OPTION_NAMES) -> Path:
    """Return the path of the pretrained weights of `name`. They are downloaded unless Hugging Face's cache has them."""
    repository = check_name(name, option_names).hf_hub_id
    if not repository:
        raise InputError(
            f"timm has no weights for {name} on Hugging Face. Give a file with {option_names.weights}, "
            f"or add --set {option_names.disabling_setting}."
        )
    if isinstance(cached := hub.try_to_load_from_cache(repository, WEIGHTS_FILE), str):
        return Path(cached)
    url = hub.hf_hub_url(repository, WEIGHTS_FILE)
    # Behind a firewall that drops packets, the retries of huggingface_hub take minutes.
    log.info(f"Downloading {url}. On a machine without network access, give that file with {option_names.weights}.")
    try:
        return Path(hub.hf_hub_download(repository, WEIGHTS_FILE))
    except Exception as error:  # huggingface_hub raises its own errors, its HTTP library's and OSError
        raise InputError(
            f"The weights of {name} could not be downloaded ({type(error.__cause__ or error).__name__}). "
            f"Fetch {url} on another machine and give that file with {option_names.weights}."
        ) from None


def create_network(settings: BackboneSettings, weights: Path | None) -> Any:
    """Create a timm network that returns its feature maps. Without `weights`, it is randomly initialized."""
    fixed_size = check_name(settings.name).fixed_input_size
    # These options make timm read files or run other code, and `settings` may come from a model file.
    if unsafe_keys := [key for key in settings.options if key.startswith(("pretrained", "checkpoint", "cache"))]:
        raise InputError(f"model.backbone.options cannot contain {unsafe_keys[0]}. Give weights with --weights.")
    overlay = {} if weights is None else {"file": str(weights), "custom_load": False}

    def create_model(**options: Any) -> nn.Module:
        return timm.create_model(
            settings.name, bool(overlay), pretrained_cfg_overlay=overlay, features_only=True, **options
        )

    try:
        for size_options in DYNAMIC_SIZE_OPTIONS if fixed_size else ():
            try:
                return create_model(**size_options | settings.options)
            except TypeError:
                continue
        return create_model(**settings.options)
    except Exception as error:  # timm, pickle and safetensors each have their own exception types
        cause = " ".join(str(error).split())[:200]
        subject = f"{settings.name} cannot be built" + (f" from {weights}" if weights else "")
        raise InputError(
            f"{subject} ({cause}). Name a model with feature maps, and give only its own weights."
        ) from None


def check_weights(
    settings: BackboneSettings, weights: Path, option_names: WeightOptionNames = BACKBONE_OPTION_NAMES
) -> None:
    """Raise InputError unless `weights` contains all tensors of the network.

    timm leaves missing tensors randomly initialized, so they are the ones that differ between two builds.
    """
    if not weights.is_file():
        raise InputError(f"{option_names.weights} {weights}: no such file. Check the path.")
    first, second = (create_network(settings, weights).state_dict() for _ in range(2))
    if missing := [name for name in first if not first[name].equal(second[name])]:
        raise InputError(
            f"{option_names.weights} {weights} lacks {len(missing)} tensors of {settings.name}, such as {missing[0]}. "
            f"Give that model's weights, or name the file's model with --set {option_names.name}=NAME."
        )
