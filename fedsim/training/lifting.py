"""Stepping out of `vmap`, where a tensor looks like one client's, to work on all clients'."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


class _Lifted(torch.autograd.Function):
    """Only a rule for `vmap`. Autograd follows the operations that the rule runs."""

    @staticmethod
    def forward(*arguments: Any) -> Any:
        raise NotImplementedError("a layer gets the same inputs and weights for all clients")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> tuple[Any, int]:
        function, *rest = (
            _clients_first(each, axis, info.batch_size) if isinstance(each, Tensor) else each
            for each, axis in zip(arguments, in_dims, strict=True)
        )
        return function(*rest), 0  # type: ignore[operator]


def for_all_clients(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function` gets and gives tensors with a first axis of clients."""
    return _Lifted.apply(function, *arguments)


def _clients_first(tensor: Tensor, axis: int | None, clients: int) -> Tensor:
    return tensor.expand(clients, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
