"""Embedding the images of a dataset in one process."""

from collections.abc import Callable
from itertools import batched

import numpy as np
import torch
from PIL import Image

from cucssod.data.dataset import Dataset
from cucssod.data.images import ImageError, read_image
from cucssod.loading.image_reader import prefetch_map
from cucssod.models.image_encoder import INPUT_SIDE, ImageEncoder
from cucssod.ops.transfer import copy_to_device

BATCH_SIZE = 16


def embed_shard(
    encoder: ImageEncoder, dataset: Dataset, shard: slice = slice(None), advance: Callable[[float], None] | None = None
) -> tuple[dict[str, np.ndarray], dict[int, str]]:
    """Return the columns `image` [N] and `embedding` [N, D] of `shard`, and the error of each unreadable image."""
    device, indices = encoder.mean.device, range(len(dataset))[shard]
    errors: dict[int, str] = {}

    def read_square_image(index: int) -> np.ndarray:
        size = dataset.sizes[index].tolist()
        try:
            pixels = read_image(dataset.paths[index], size, min(1, INPUT_SIDE / min(size)))
        except ImageError as error:
            errors[index], pixels = str(error), np.zeros((1, 1, 3), np.uint8)
        return np.asarray(Image.fromarray(pixels).resize((INPUT_SIDE, INPUT_SIDE), reducing_gap=2))

    parts: list[torch.Tensor] = []
    for images in batched(prefetch_map(read_square_image, indices, device), BATCH_SIZE, strict=False):
        parts.append(encoder(copy_to_device(np.stack(images), device)).cpu())
        if advance:
            advance(min(1, len(parts) * BATCH_SIZE / len(indices)))
    embeddings = torch.cat(parts).numpy() if parts else np.empty((0, 0), np.float32)
    is_readable = ~np.isin(indices, list(errors))
    return {"image": np.array(indices, np.int64)[is_readable], "embedding": embeddings[is_readable]}, errors
