"""Quicker forms of what a step under `vmap` spends most on. A CPU is slow at torch's own."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsim.training.lifting import for_all_clients


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    out = functional.linear(input, weight)
    if bias is None:
        return out
    # A Parameter is frozen, so `out` may be shared by all clients, and too small for the sum.
    return out + bias if isinstance(weight, nn.Parameter) else out.add_(bias)


def softmax(scores: Tensor) -> Tensor:
    """Along the last axis, which may be short."""
    return for_all_clients(_Softmax.apply, scores)


class _Softmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scores: Tensor) -> Tensor:
        ctx.save_for_backward(weights := scores.softmax(-1))
        return weights

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        (weights,) = ctx.saved_tensors
        products = gradients[0] * weights
        return products.addcmul_(weights, products.sum(-1, keepdim=True), value=-1)
