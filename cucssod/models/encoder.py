"""A self-supervised vision transformer that runs beside a convolutional backbone.

The transformer recognizes objects from few labels but has one coarse stride. The backbone supplies the edges.
"""

from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from cucssod.errors import InputError
from cucssod.models.backbone import Backbone
from cucssod.models.pretrained import WeightOptionNames, check_weights, fetch_weights
from cucssod.models.settings import BackboneSettings, EncoderSettings

OPTION_NAMES = WeightOptionNames(
    "model.encoder.name", "the setting model.encoder.weights", "model.encoder.enabled=false"
)


def resolve_encoder_weights(settings: EncoderSettings) -> Path:
    """Return the path of the encoder's pretrained weights, after validating or downloading them."""
    if not settings.weights:
        return fetch_weights(settings.name, OPTION_NAMES)
    check_weights(settings.get_backbone_settings(), Path(settings.weights), OPTION_NAMES)
    return Path(settings.weights)


class Encoder(Backbone):
    def __init__(self, settings: EncoderSettings, weights: Path | None = None) -> None:
        super().__init__(settings.get_backbone_settings(), None, weights)
        if len(set(self.strides)) > 1:
            raise InputError(
                f"model.encoder.name: {settings.name} has several strides. Name a plain vision transformer."
            )
        indices = settings.get_output_blocks()
        self.map_indices = [indices.index(block) for block in settings.blocks]
        self.patch_size, self.stride = self.strides[0], settings.stride
        self.channel_count = self.channels[0] * len(settings.blocks)
        self.learning_rate_factor = settings.learning_rate_factor

    def encode_images(self, batch: Tensor) -> Tensor:
        """Return the blocks' concatenated features [B, D, H // stride, W // stride] of a normalized batch."""
        size = [side // self.stride * self.patch_size for side in batch.shape[2:]]
        maps = self(F.interpolate(batch, size, mode="bilinear"))
        # The blocks' outputs precede the transformer's final norm, and their scales differ.
        tokens = [F.layer_norm(feature_map.movedim(1, -1), feature_map.shape[1:2]) for feature_map in maps]
        return torch.cat(tokens, -1).movedim(-1, 1)


class HybridBackbone(Backbone):
    """Returns the backbone's feature maps, followed by the encoder's."""

    def __init__(
        self, settings: BackboneSettings, strides: Sequence[int], weights: Path | None, encoder: Encoder
    ) -> None:
        super().__init__(settings, strides, weights)
        self.encoder = encoder

    def forward(self, batch: Tensor) -> list[Tensor]:
        scale, shift = self.std / self.encoder.std, (self.mean - self.encoder.mean) / self.encoder.std
        encoder_input = torch.addcmul(shift.view(3, 1, 1), batch, scale.view(3, 1, 1)).to(batch.dtype)
        return [*super().forward(batch), self.encoder.encode_images(encoder_input)]
