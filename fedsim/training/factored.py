"""A gradient for each row, kept as the factors that it is a product of (Goodfellow 2015).

Norms and weighted sums come from the factors, in float64, where no product of float32 numbers
overflows. A row's norm depends on no other row.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

PRODUCTS = 2048  # that one matrix product adds up, at most; the door's rounding counts on it
CACHED = 2**17  # numbers that are widened to float64 at a time
LARGE = 2**14  # numbers, from which it matters who allocates them


class Block(ABC):
    """One parameter's gradients. The first axis of each tensor is the rows."""

    values: Tensor

    @property
    @abstractmethod
    def width(self) -> int:
        """How many numbers the parameter has."""

    @abstractmethod
    def formed(self) -> Tensor:
        """The gradients themselves, flat."""

    @abstractmethod
    def measures(self) -> tuple[Tensor, Tensor]:
        """Each row's squared norm, and the sum of the norms of the products that it adds up."""

    @abstractmethod
    def sum_into(self, total: Tensor, weights: Tensor) -> None:
        """Overwrites `total`."""

    def widened(self) -> "Block":
        """With its factors in float64, for whoever will both measure and sum it."""
        return self

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def __getitem__(self: Any, rows: Any) -> "Block":
        return replace(self, **{name: tensor[rows] for name, tensor in self.tensors().items()})


@dataclass(frozen=True)
class Formed(Block):
    values: Tensor  # rows × numbers

    @property
    def width(self) -> int:
        return self.values.shape[1]

    def formed(self) -> Tensor:
        return self.values

    def measures(self) -> tuple[Tensor, Tensor]:
        norms = torch.cat([vector_norm(_wide(self.values[part]), dim=1) for part in self._parts()])
        return norms.square(), norms

    def sum_into(self, total: Tensor, weights: Tensor) -> None:
        for part in self._parts():
            total.addmv_(_wide(self.values[part]).T, weights[part], beta=part.start > 0)

    def _parts(self) -> Iterator[slice]:
        return _slices(len(self.values), CACHED // max(self.width, 1))


@dataclass(frozen=True)
class Outer(Block):
    """Σ_t values_t ⊗ inputs_t, over a row's positions t: a linear layer's or a convolution's."""

    values: Tensor  # rows × positions × outputs
    inputs: Tensor  # rows × positions × inputs

    @property
    def width(self) -> int:
        return self.values.shape[2] * self.inputs.shape[2]

    def formed(self) -> Tensor:
        rows = _empty((len(self.values), self.values.shape[2], self.inputs.shape[2]), self.values)
        return torch.bmm(self.values.mT, self.inputs, out=rows).flatten(1)

    def widened(self) -> "Outer":
        return Outer(_wide(self.values), _wide(self.inputs))

    def measures(self) -> tuple[Tensor, Tensor]:
        if self.values.shape[1] > 1:
            return _from_grams(_gram(self.values) * _gram(self.inputs))
        left, right = (vector_norm(_wide(each), dim=(1, 2)) for each in (self.values, self.inputs))
        norms = left * right
        return norms.square(), norms

    def sum_into(self, total: Tensor, weights: Tensor) -> None:
        weighted = _wide(self.values) * weights[:, None, None]
        left, right = weighted.flatten(0, 1).T, _wide(self.inputs).flatten(0, 1)
        torch.mm(left, right, out=total.view(len(left), right.shape[1]))


@dataclass(frozen=True)
class Lookup(Block):
    """An embedding's: each position's values are added to the entry that it looked up."""

    values: Tensor  # rows × positions × outputs
    ids: Tensor  # rows × positions
    entries: int

    @property
    def width(self) -> int:
        return self.entries * self.values.shape[2]

    def formed(self) -> Tensor:
        tables = self.values.new_zeros(len(self.ids), self.entries, self.values.shape[2])
        ids = self.ids[:, :, None].expand_as(self.values)
        return tables.scatter_add_(1, ids, self.values).flatten(1)

    def measures(self) -> tuple[Tensor, Tensor]:
        return _from_grams(_gram(self.values) * (self.ids[:, :, None] == self.ids[:, None]))

    def sum_into(self, total: Tensor, weights: Tensor) -> None:
        weighted = (self.values * weights[:, None, None]).flatten(0, 1)
        total.zero_().view(self.entries, -1).index_add_(0, self.ids.flatten(), weighted)


@dataclass(frozen=True)
class Factored:
    """It stands for an array with a row for each unit. Its blocks lie side by side."""

    blocks: list[Block]

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), sum(block.width for block in self.blocks)

    @property
    def numbers_per_row(self) -> int:
        return sum(each[0].numel() for block in self.blocks for each in block.tensors().values())

    def __len__(self) -> int:
        return len(self.blocks[0].values)

    def __getitem__(self, rows: slice | np.ndarray) -> "Factored":
        return Factored([block[rows] for block in self.blocks])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        rows = torch.cat([block.formed() for block in self.blocks], dim=1)
        return np.asarray(rows.cpu().numpy(), dtype)

    def widened(self) -> "Factored":
        return Factored([block.widened() for block in self.blocks])

    def measures(self) -> np.ndarray:
        """The rows' norms, and what they would be if none of a block's products cancelled."""
        squares, spans = map(torch.stack, zip(*(b.measures() for b in self.blocks), strict=True))
        return torch.stack([squares.sum(0).sqrt(), vector_norm(spans, dim=0)]).cpu().numpy()

    def weighted_sum(self, weights: np.ndarray) -> np.ndarray:
        """In float64. A row of weight 0 is left out, so it need not be finite."""
        if not weights.any():
            return np.zeros(self.shape[1])
        if not weights.all():
            return self[np.flatnonzero(weights)].weighted_sum(weights[weights != 0])
        positions = max(b.values.shape[1] if b.values.dim() == 3 else 1 for b in self.blocks)
        if positions > PRODUCTS:
            raise ValueError(f"A factored gradient can have {PRODUCTS:,} positions at most.")
        first, *others = _slices(len(self), PRODUCTS // positions)
        total = (self[first] if others else self)._sum(weights[first])
        for part in others:
            total += self[part]._sum(weights[part])
        return total

    def _sum(self, weights: np.ndarray) -> np.ndarray:
        total = _empty(self.shape[1:], self.blocks[0].values, torch.float64)
        scales = torch.as_tensor(weights, dtype=torch.float64, device=total.device)
        for block, own in zip(
            self.blocks, total.split([b.width for b in self.blocks]), strict=True
        ):
            block.sum_into(own, scales)
        return total.cpu().numpy()


def _empty(shape: Sequence[int], like: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """By NumPy where it can be: glibc seldom reuses torch's large, aligned blocks."""
    dtype = dtype or like.dtype
    if like.device.type != "cpu" or not math.prod(shape):
        return like.new_empty(shape, dtype=dtype)
    memory = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(memory).view(dtype).view(shape)


def _wide(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.float64 or tensor.numel() < LARGE:
        return tensor.double()
    return _empty(tensor.shape, tensor, torch.float64).copy_(tensor)


def _gram(vectors: Tensor) -> Tensor:
    wide = _wide(vectors)
    return wide @ wide.mT


def _from_grams(products: Tensor) -> tuple[Tensor, Tensor]:
    """`products` are the inner products of a row's positions' parts of its gradient."""
    return products.sum((1, 2)).clamp(min=0), products.diagonal(dim1=1, dim2=2).sqrt().sum(1)


def _slices(count: int, step: int) -> Iterator[slice]:
    step = max(step, 1)
    return (slice(first, first + step) for first in range(0, count, step))
