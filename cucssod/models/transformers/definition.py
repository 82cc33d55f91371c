"""The description of a transformers network from which it can be built offline, and the supported architectures."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, PositiveFloat, PositiveInt

from cucssod.errors import InputError
from cucssod.loading.settings import Side
from cucssod.models.pretrained import BACKBONE_OPTION_NAMES, check_name


class Architecture(NamedTuple):
    classifier: str  # the path of the module that classifies the final queries, or of one such module per layer
    is_softmax: bool = False  # whether the last class is background; otherwise each class has a sigmoid
    uses_pixel_mask: bool = False  # whether its boxes are relative to the unpadded image
    needs_square: bool = False
    backbone: str = "model.backbone"


ARCHITECTURES = {  # by the `model_type` of config.json
    "conditional_detr": Architecture("class_labels_classifier", uses_pixel_mask=True),
    "d_fine": Architecture("model.decoder.class_embed", needs_square=True),
    "dab-detr": Architecture("class_embed", uses_pixel_mask=True),
    "deformable_detr": Architecture("class_embed", uses_pixel_mask=True),
    "deimv2": Architecture("model.decoder.class_embed", needs_square=True, backbone="model.conv_encoder"),
    "detr": Architecture("class_labels_classifier", is_softmax=True, uses_pixel_mask=True),
    "lw_detr": Architecture("class_embed", needs_square=True),
    "rf_detr": Architecture("class_embed", needs_square=True, backbone="model.backbone.backbone"),
    "rt_detr": Architecture("model.decoder.class_embed", needs_square=True),
    "rt_detr_v2": Architecture("model.decoder.class_embed", needs_square=True),
    "table-transformer": Architecture("class_labels_classifier", is_softmax=True, uses_pixel_mask=True),
    "yolos": Architecture("class_labels_classifier", is_softmax=True, backbone="vit"),
}
# These keys make transformers load other files or code, which a config must not be able to request.
UNSAFE_KEY_SUFFIXES = ("auto_map", "_implementation", "_internal", "quantization_config", "transformers_weights")
# These keys fix the input size or the precision.
FIXED_INPUT_KEYS = ("anchor_image_size", "eval_size", "dtype", "torch_dtype")


class NetworkDefinition(BaseModel):
    """A network's architecture and preprocessing, without its classes. `model.transformers.definition` is its JSON."""

    config: dict[str, Any]  # the library's
    tied_parameters: dict[str, str] = {}  # each shared parameter's other names, mapped to its first name
    mean: tuple[float, float, float]  # in pixel values from 0 to 255
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat]
    size: tuple[Side, Side]  # the long and the short side of the library's preprocessing
    resize: Literal["round", "floor", "square"]
    padded_side: PositiveInt | None = None  # if the library pads to a fixed size, to which its boxes are relative

    @property
    def architecture(self) -> Architecture:
        return get_architecture(self.config.get("model_type"), "model.transformers.definition")


def get_architecture(model_type: object, origin: str) -> Architecture:
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise InputError(
            f"{origin} has model_type={model_type!r}, which is not a trainable object detector. "
            f"Use a model of one of these types: {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[model_type]


def check_transformers_installed() -> None:
    if not (find_spec("transformers") and find_spec("scipy")):
        raise InputError("This model needs transformers and SciPy. In the clone, run: pip install '.[transformers]'")


def import_transformers() -> Any:
    """Return the library. An import statement would make mypy analyze its hundreds of models."""
    check_transformers_installed()
    return import_module("transformers")


@contextmanager
def handle_library_errors(origin: object) -> Iterator[None]:
    """Silence the library's logs and progress bars, and turn its errors into an InputError that names `origin`."""
    logging = import_transformers().logging
    verbosity, has_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # transformers, timm, huggingface_hub and safetensors each have their own types
        raise InputError(
            f"transformers cannot load {origin} ({' '.join(str(error).split())[:300]}). "
            "Copy or download the model again, or upgrade transformers."
        ) from None
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bar:
            logging.enable_progress_bar()


def create_config(table: dict[str, Any], **changes: Any) -> Any:
    """Return the library's config object for the untrusted `table` with `changes`."""
    return import_transformers().CONFIG_MAPPING[table["model_type"]].from_dict(_filter_config(table) | changes)


def _filter_config(table: dict[str, Any]) -> dict[str, Any]:
    if table.get("backbone") and not table.get("backbone_config"):
        check_name(table["backbone"], BACKBONE_OPTION_NAMES._replace(name="The backbone of the transformers config"))
    return {
        key: _filter_config(value) if isinstance(value, dict) else value
        for key, value in table.items()
        if not key.endswith(UNSAFE_KEY_SUFFIXES) and key not in FIXED_INPUT_KEYS
    }


def build_network(definition: NetworkDefinition, num_classes: int) -> Any:
    """Return the library's network with random weights."""
    with handle_library_errors("model.transformers.definition"):
        # The library would tie all decoder layers' heads, although most checkpoints have separate weights for them.
        changes = {"id2label": {label: str(label) for label in range(num_classes)}, "tie_word_embeddings": False}
        config = create_config(definition.config, **changes)
        network = import_transformers().AutoModelForObjectDetection.from_config(config, trust_remote_code=False)
        for name, first_name in definition.tied_parameters.items():
            module_name, _, attribute = name.rpartition(".")
            setattr(network.get_submodule(module_name), attribute, network.get_parameter(first_name))
    return network


def compute_square_side(config: Any, side: int) -> int:
    """Return the smallest input side, at least `side`, that suits the network's strides and its number of queries."""
    backbone = config.backbone_config
    if strides := getattr(config, "feat_strides", None):
        multiple = max(strides)
    else:  # a vision transformer with window attention
        strides = [backbone.patch_size]
        multiple = backbone.patch_size * getattr(backbone, "num_windows_side", backbone.num_windows)
    # The initial queries are the top-scoring cells of the feature maps.
    min_side = math.sqrt(config.num_queries / sum(stride**-2 for stride in strides))
    return multiple * math.ceil(max(side, min_side) / multiple)
