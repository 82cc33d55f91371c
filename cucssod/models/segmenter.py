"""A segmentation network whose backbone and decoder a method can call separately. C counts the classes."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cucssod.errors import InputError
from cucssod.models.backbone import Backbone
from cucssod.models.base import ModuleGroups
from cucssod.models.decoders import DECODERS, Decoder, resize_bilinear
from cucssod.models.layers import Conv
from cucssod.models.segmenter_settings import SegmenterSettings
from cucssod.models.settings import DropoutSettings
from cucssod.structures import ImageBatch

STEM_WIDTH = 16


class Segmenter(nn.Module):
    def __init__(self, settings: SegmenterSettings, num_classes: int, backbone_weights: Path | None = None) -> None:
        super().__init__()
        self.settings, self.classes = settings, num_classes
        self.backbone = Backbone(settings.get_backbone_settings(), None, backbone_weights)
        if settings.architecture == "dpt" and (len(self.backbone.map_indices), len(set(self.backbone.strides))) != (
            4,
            1,
        ):
            raise InputError(
                f"DPT needs a vision transformer, and {settings.backbone.name} is not one. Use a DeepLab architecture."
            )
        self.size_divisibility = self.backbone.strides[-1]  # the padded height and width are multiples of this
        self.channels, self.stem = list(self.backbone.channels), None  # of the maps that `encode` returns
        if settings.detail and settings.architecture == "dpt":
            layers = Conv(3, STEM_WIDTH, 4, 2, 1), nn.ReLU(inplace=True), Conv(STEM_WIDTH, settings.width, 3, padding=1)
            self.channels, self.stem = [settings.width, *self.channels], nn.Sequential(*layers)
        self.head = self.build_head(self.channels)
        self.to(memory_format=torch.channels_last)

    def build_head(self, channels: Sequence[int]) -> Decoder:
        return DECODERS[self.settings.architecture](channels, self.classes, self.settings.width, self.settings.rates)

    def get_module_groups(self) -> ModuleGroups:
        """Partition the modules for EMAD, as a detector does."""
        return {"backbone": [self.backbone], "neck": [self.stem] if self.stem else [], "head": [self.head]}

    def extract_features(self, images: Sequence[Tensor] | Tensor) -> list[Tensor]:
        """Return the feature maps, finest first, of `images`, each [3, h, w] uint8 RGB."""
        batch = ImageBatch.from_images(list(images), size_divisibility=self.size_divisibility)
        return self.encode_normalized(self.backbone.preprocess_images(batch))

    def encode_normalized(self, batch: Tensor) -> list[Tensor]:
        maps = self.backbone(batch)
        if self.settings.architecture != "dpt":
            return maps
        # Apply the transformer's final norm. The head's first layer absorbs its scale and shift.
        maps = [F.layer_norm(m.permute(0, 2, 3, 1), m.shape[1:2]).permute(0, 3, 1, 2) for m in maps]
        return [self.stem(batch), *maps] if self.stem else maps

    def upsample_logits(self, coarse: Tensor, size: Sequence[int]) -> Tensor:
        """Upsample a head's output `coarse` [B, K, h, w] to [B, K, *size] in fp32, and remove the padding."""
        padded_size = [math.ceil(side / self.size_divisibility) * self.size_divisibility for side in size]
        return resize_bilinear(coarse.float().contiguous(), padded_size)[:, :, : size[0], : size[1]]

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits [B, C, H, W] of `images` [B, 3, H, W] uint8."""
        return self.upsample_logits(self.head(self.extract_features(images)), images.shape[2:])

    @torch.no_grad()
    def predict_probabilities(self, images: Sequence[Tensor], dropout: DropoutSettings | None = None) -> Tensor:
        """Return the probabilities [B, C, H, W]. With `dropout`, CUC's uncertainty is appended as a last channel."""
        size = [max(image.shape[axis] for image in images) for axis in (1, 2)]
        hidden = self.head.compute_hidden(self.extract_features(images))
        logits = self.head.classifier(hidden)
        probabilities = self.upsample_logits(logits, size).softmax(1)
        if dropout is None:
            return probabilities
        return torch.cat(
            [probabilities, self.upsample_logits(self.compute_class_variance(hidden, logits, dropout), size)], 1
        )

    def compute_class_variance(self, hidden: Tensor, logits: Tensor, settings: DropoutSettings) -> Tensor:
        """Return the variance [B, 1, h, w] of the top class's probability under channel dropout of `hidden`."""
        keep_probability, top_class = 1 - settings.dropout, logits.max(1, keepdim=True).indices
        draws = torch.rand(settings.passes, hidden.shape[1], 1, 1, device=hidden.device)
        dropout_masks = (draws < keep_probability) / keep_probability
        passes = (self.head.classifier(hidden * mask.to(hidden.dtype)).float() for mask in dropout_masks)
        return torch.stack([pass_logits.softmax(1).gather(1, top_class) for pass_logits in passes]).var(0)
