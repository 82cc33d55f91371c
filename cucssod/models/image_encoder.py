"""Image embeddings from a frozen DINOv2, for selecting images before any model is trained."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cucssod.errors import InputError
from cucssod.files import PathLike
from cucssod.models.pretrained import check_weights, create_network, fetch_weights
from cucssod.models.settings import BackboneSettings

ENCODER_NAME = "vit_small_patch14_dinov2.lvd142m"
INPUT_SIDE = 126  # 9 x 9 patches


def find_encoder_weights(weights: PathLike | None) -> Path:
    """Return the checked path `weights`, or else that of the pretrained weights, which may be downloaded."""
    if weights is None:
        return fetch_weights(ENCODER_NAME)
    try:
        check_weights(_build_settings(), path := Path(weights))
    except InputError:  # its message suggests settings that only `train` has
        cause = f"not the weights of {ENCODER_NAME}" if Path(weights).is_file() else "no such file"
        raise InputError(f"--weights {weights}: {cause}. Give model.safetensors of timm/{ENCODER_NAME}.") from None
    return path


def _build_settings() -> BackboneSettings:
    # With `img_size`, the position embedding is resampled once, on loading.
    return BackboneSettings(name=ENCODER_NAME, options={"img_size": INPUT_SIDE})


class ImageEncoder(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, weights: Path) -> None:
        super().__init__()
        network = create_network(_build_settings(), weights)
        self.transformer = network.model.eval()
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(network.pretrained_cfg[name]))

    @torch.no_grad()
    def forward(self, pixels: Tensor) -> Tensor:
        """Return the class tokens [B, D] of RGB `pixels` [B, S, S, 3] uint8."""
        class_tokens = self.transformer.forward_features(((pixels - self.mean) / self.std).permute(0, 3, 1, 2))[:, 0]
        # timm removes the final norm from a feature extractor.
        return F.layer_norm(class_tokens.float(), class_tokens.shape[1:])
