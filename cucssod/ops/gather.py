"""Weighted sums of table rows, which implement both RoIAlign and the sparse RPN loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def gather_weighted_sum(table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Return the sums [N, C] of the `rows` [N, S] (int32) of `table` [T, C], weighted by `weights` [N, S].

    Only `table` receives gradients.
    """
    return _WeightedGather.apply(table, rows, weights.to(table.dtype))


class _WeightedGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights)
        ctx.row_count = len(table)
        return F.embedding_bag(rows, table.detach(), per_sample_weights=weights, mode="sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        # The transpose is another gather, once the reads are sorted by table row. Unlike
        # the backward pass of embedding_bag, it accumulates bf16 gradients in fp32.
        rows, weights = ctx.saved_tensors
        sorted_rows, order = rows.flatten().sort(stable=True)
        table_rows = torch.arange(ctx.row_count, device=rows.device, dtype=rows.dtype)
        table_gradient = F.embedding_bag(
            order.int() // rows.shape[1],
            gradient.contiguous(),
            offsets=torch.searchsorted(sorted_rows, table_rows, out_int32=True),
            per_sample_weights=weights.flatten().index_select(0, order),
            mode="sum",
        )
        return table_gradient, None, None
