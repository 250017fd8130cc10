"""A node's training rows as tensors, from which each step takes its batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedsim.base import randomness
from fedsim.base.devices import seeded, upload
from fedsim.base.errors import InputError
from fedsim.data.rows import Rows
from fedsim.models.network import Network
from fedsim.training.draws import Draw

Transform = Callable[[Tensor], Any]


@dataclass(frozen=True)
class Batch:
    """The first two axes are clients and rows. A client's padding comes last, with weight 0."""

    x: Tensor
    y: Tensor
    weights: Tensor
    real_rows: list[int]
    seeds: list[int]


class Feed:
    def __init__(self, network: Network, rows: Rows, transform: Transform | None) -> None:
        self._network, self.transform = network, transform
        self.x, self.y = network.rows(rows.x), network.labels(rows.y)

    def batch(self, draw: Draw) -> Batch:
        index, shape = upload(draw.rows.ravel(), self.x.device), draw.rows.shape
        room = (len(index), *self.x.shape[1:])
        x = self._network.empty(room) if self.x.is_floating_point() else self.x.new_empty(room)
        x = torch.index_select(self.x, 0, index, out=x).view(*shape, *room[1:])
        y = self.y.index_select(0, index).view(*shape, *self.y.shape[1:])
        weights = upload(draw.weights, self.x.device)
        batch = Batch(x, y, weights, draw.counts.tolist(), draw.seeds)
        if self.transform is not None:
            self._augment(batch, self.transform)
        return batch

    def _augment(self, batch: Batch, transform: Transform) -> None:
        for rows, count, seed in zip(batch.x, batch.real_rows, batch.seeds, strict=True):
            seed = ~seed % 2**64  # the seed itself is for the module's dropout
            with seeded(seed, rows.device), randomness.global_seed(seed):
                for row in rows[:count]:
                    row.copy_(checked(transform, row))


def checked(transform: Transform, row: Tensor) -> Tensor:
    changed = transform(row.clone())
    if not isinstance(changed, Tensor) or changed.shape != row.shape:
        got = tuple(changed.shape) if isinstance(changed, Tensor) else type(changed).__name__
        raise InputError(
            f"data.transform must turn a row into a tensor of the same shape, {tuple(row.shape)}, "
            f"but gives {got}. Test rows are not transformed, so resize when the data are read."
        )
    return changed
