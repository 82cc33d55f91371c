"""Packing the valid entries of a padded batch on devices where that saves time."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def should_keep_padding(tensor: Tensor) -> bool:
    """Return whether to compute on padding too. On a GPU, counting the valid entries would force a synchronization."""
    return not tensor.is_cpu


class PackedIndex:
    """Packs the valid entries of a mask [B, K] into R rows, and unpacks results. The rows may include padding."""

    def __init__(self, mask: Tensor) -> None:
        self.mask = mask
        includes_padding = should_keep_padding(mask)
        self.flat_indices = (
            torch.arange(mask.numel(), device=mask.device) if includes_padding else mask.flatten().nonzero()[:, 0]
        )
        self.image = self.flat_indices // mask.shape[1]  # [R]

    def __len__(self) -> int:
        return len(self.flat_indices)

    def pack(self, values: Tensor) -> Tensor:
        """Pack `values` [B, K, ...] into rows [R, ...]."""
        rows = values.flatten(0, 1)
        return rows if len(self) == len(rows) else rows.index_select(0, self.flat_indices)

    def unpack(self, rows: Tensor) -> Tensor:
        """Unpack `rows` [R, ...] to [B, K, ...], with 0 outside the mask."""
        if len(self) < self.mask.numel():
            rows = rows.new_zeros(self.mask.numel(), *rows.shape[1:]).index_copy_(0, self.flat_indices, rows)
        elif should_keep_padding(rows):
            rows = rows.where(self.mask.reshape(-1, *[1] * (rows.ndim - 1)), 0)
        return rows.unflatten(0, self.mask.shape)


def get_max_row_count(mask: Tensor) -> int:
    """Return an upper bound on the number of true entries per row of `mask` [B, N]."""
    return mask.shape[1] if should_keep_padding(mask) else max(1, int(mask.sum(1).max()))


def apply_in_chunks(function: Callable[..., Tensor], chunk_size: int, *tensors: Tensor) -> Tensor:
    """Return `function(*tensors)`. A CPU runs it on `chunk_size` rows at a time, to keep temporaries in the cache."""
    if should_keep_padding(tensors[0]) or len(tensors[0]) <= chunk_size:
        return function(*tensors)
    chunk_count = math.ceil(len(tensors[0]) / chunk_size)
    return torch.cat(
        [function(*chunks) for chunks in zip(*(tensor.chunk(chunk_count) for tensor in tensors), strict=True)]
    )
