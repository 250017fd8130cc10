"""What runs in place of torch's functions under `vmap`, where its own rules won't do."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedsim.base.devices import global_generator
from fedsim.training import arithmetic, attention, recurrent
from fedsim.training.lifting import for_all_clients


class Rules(TorchFunctionMode):
    """For one forward pass. Each client draws the masks that it would draw in the plain loop."""

    def __init__(self, seeds: list[int], rows: Tensor) -> None:
        """`rows` is any tensor that `vmap` maps."""
        super().__init__()
        self._seeds, self._rows = seeds, rows
        self._states: dict[int, Tensor] = {}  # of each client's generator
        drop = partial(self._dropout, functional.dropout)
        dropouts = (functional.dropout, functional.dropout1d, functional.dropout2d)
        self._rules: dict[Any, Callable[..., Any]] = {
            **{each: partial(self._dropout, each) for each in dropouts},
            functional.linear: arithmetic.linear,
            functional.embedding: _embedding,
            functional.scaled_dot_product_attention: partial(attention.scaled_dot_product, drop),
            functional.multi_head_attention_forward: partial(attention.multi_head, drop),
            torch.lstm: partial(recurrent.recurrent, recurrent.lstm, drop),
            torch.gru: partial(recurrent.recurrent, recurrent.gru, drop),
        }

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self._rules.get(func, func)(*args, **(kwargs or {}))

    def _dropout(
        self,
        kind: Callable[..., Tensor],
        x: Tensor,
        p: float,
        training: bool = True,
        inplace: bool = False,
    ) -> Tensor:
        if not training or not p:
            return x
        masks = for_all_clients(partial(self._masks, kind, p), x.detach(), self._rows)
        return x.mul_(masks) if inplace else x * masks

    def _masks(self, kind: Callable[..., Tensor], p: float, x: Tensor, _: Tensor) -> Tensor:
        generator = global_generator(self._rows.device)
        ones, masks, before = torch.ones_like(x[0]), [], generator.get_state()
        for client, seed in enumerate(self._seeds):
            if client in self._states:
                generator.set_state(self._states[client])
            else:
                generator.manual_seed(seed)
            masks.append(kind(ones, p))
            self._states[client] = generator.get_state()
        generator.set_state(before)
        return torch.stack(masks)


def _embedding(
    ids: Tensor, table: Tensor, padding_idx: int | None = None, **options: Any
) -> Tensor:
    if options.get("max_norm") is not None or options.get("scale_grad_by_freq"):
        raise NotImplementedError("an embedding that rescales")
    if isinstance(table, torch.nn.Parameter):  # frozen, so all share it
        return functional.embedding(ids, table)
    out = for_all_clients(_looked_up, ids, table)
    if padding_idx is None:
        return out
    return torch.where((ids == padding_idx % len(table))[..., None], out.detach(), out)


def _looked_up(ids: Tensor, tables: Tensor) -> Tensor:
    clients, length = tables.shape[:2]
    firsts = torch.arange(clients, device=ids.device).view(-1, *[1] * (ids.dim() - 1)) * length
    # An id outside its table must fail, and not reach another client's.
    places = torch.where((ids >= 0) & (ids < length), ids + firsts, -1)
    return tables.flatten(0, 1).index_select(0, places.flatten()).view(*ids.shape, -1)
