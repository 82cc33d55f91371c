"""Muon (Jordan et al., 2024): orthogonalized momentum, whose singular values are all near 1.

The heads are randomly initialized and get few steps in a short run. Muon's steps are equally large in all directions.
torch.optim.Muon rejects convolution weights and always computes in bf16, which most CPUs only emulate.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
ADAMW_UPDATE_RMS = 0.2  # of an AdamW update at learning rate 1, which a Muon update matches
MAX_BLOCK_ROWS = 128  # orthogonalized together. A wide layer learns as well in blocks, at a fraction of the cost.
MIN_ROWS = 32  # a narrower layer has too few singular values to benefit


def is_muon_parameter(parameter: Tensor) -> bool:
    return parameter.ndim > 1 and len(parameter) >= MIN_ROWS


class Muon(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[Any], lr: float, weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters, learning_rate = group["params"], torch.as_tensor(group["lr"])
            for parameter in parameters:
                if not (state := self.state[parameter]):
                    state["momentum"] = torch.zeros_like(parameter)
            gradients = [parameter.grad for parameter in parameters]
            momenta = [self.state[parameter]["momentum"] for parameter in parameters]
            torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
            torch._foreach_lerp_(gradients, momenta, MOMENTUM)  # Nesterov
            torch._foreach_mul_(parameters, 1 - learning_rate * group["weight_decay"])
            # The blocks of one Gram matrix size are orthogonalized together.
            pairs_by_size = defaultdict(list)
            for parameter in parameters:
                for weights, gradient in zip(_split_blocks(parameter), _split_blocks(parameter.grad), strict=True):
                    blocks = gradient.flatten(2).to(self.dtype)
                    pairs_by_size[min(blocks.shape[1:])].append((weights, blocks))
            for pairs in pairs_by_size.values():
                updates = orthogonalize_matrices([blocks for _, blocks in pairs])
                for (weights, _), update in zip(pairs, updates, strict=True):
                    scale = ADAMW_UPDATE_RMS * max(update.shape[1:]) ** 0.5
                    weights.addcmul_(update.reshape(weights.shape), learning_rate, value=-scale)


def _split_blocks(weight: Tensor) -> Iterator[Tensor]:
    """Yield views [blocks, rows, ...] of `weight` [O, I, ...]: the blocks of equal size, then any smaller remainder."""
    row_count = math.ceil(len(weight) / math.ceil(len(weight) / MAX_BLOCK_ROWS))
    # Convolutions are channels last, so their blocks can be flattened without a copy.
    for rows in weight.movedim(1, -1).split(len(weight) // row_count * row_count):
        yield rows.unflatten(0, (-1, min(row_count, len(rows))))


def orthogonalize_matrices(batches: Sequence[Tensor]) -> list[Tensor]:
    """Apply four Newton-Schulz iterations to `batches` of matrices [N, rows, columns] with equal shorter sides.

    Each pair of iterations works on the small Gram matrices of all batches at once, and updates each matrix once.
    """
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS

    def compute_factor(gram: Tensor) -> Tensor:
        result = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        result.diagonal(dim1=1, dim2=2).add_(a)
        return result

    is_tall = [batch.shape[1] > batch.shape[2] for batch in batches]
    matrices = [batch.mT if tall else batch for batch, tall in zip(batches, is_tall, strict=True)]
    for is_first_pair in (True, False):
        gram = torch.cat([torch.bmm(matrix, matrix.mT) for matrix in matrices])
        if is_first_pair:  # divide by the Frobenius norm, whose square is the trace of the Gram matrix
            scale = (gram.diagonal(dim1=1, dim2=2).sum(1) + 1e-24).rsqrt()[:, None, None]
            gram = gram * scale * scale
        factor = compute_factor(gram)
        factor = torch.bmm(compute_factor(torch.bmm(torch.bmm(factor, gram), factor)), factor)
        factors = (factor * scale if is_first_pair else factor).split([len(matrix) for matrix in matrices])
        matrices = list(map(torch.bmm, factors, matrices, strict=True))
    return [matrix.mT if tall else matrix for matrix, tall in zip(matrices, is_tall, strict=True)]
