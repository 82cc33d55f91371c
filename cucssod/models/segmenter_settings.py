"""Settings of the segmenter."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from cucssod.models.settings import BackboneSettings
from cucssod.settings import ConfigModel


class SegmenterSettings(ConfigModel):
    architecture: Literal["deeplabv3+", "deeplabv2", "dpt"] = "deeplabv3+"
    """The decoder. DeepLabv3+ and DeepLabv2 need a convolutional backbone, and DPT needs a vision transformer."""
    width: int = Field(256, ge=8)
    """The number of channels in the DeepLabv3+ or DPT decoder."""
    output_stride: Literal[8, 16, 32] = 16
    """The output stride of a DeepLab backbone. Below 32, its last stages use dilated convolutions."""
    rates: tuple[PositiveInt, ...] = Field((6, 12, 18), min_length=1)
    """The dilation rates of a DeepLab decoder's atrous convolutions."""
    blocks: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt, NonNegativeInt] = (2, 5, 8, 11)
    """The zero-based indices of the transformer blocks whose outputs DPT reads."""
    detail: bool = False
    """Give DPT a stem of two small convolutions on the image, so that it resolves details smaller than a patch."""
    backbone: BackboneSettings = BackboneSettings(batch_norm="live", frozen_stride=0)

    def get_backbone_settings(self) -> BackboneSettings:
        """Return the backbone settings with the timm options that the architecture requires."""
        dilation_options = {"output_stride": self.output_stride} if self.output_stride < 32 else {}
        required_options = {"out_indices": list(self.blocks)} if self.architecture == "dpt" else dilation_options
        return self.backbone.model_copy(update={"options": required_options | self.backbone.options})
