"""Rows that stay where they are, and are read whenever their values are needed."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from fedsim.data import limits

Laziness = bool | Literal["auto"]

MOST_HELD = 2**30  # bytes; while they are dealt out, held rows take three times their size
LEAST_ROW = 2**14  # bytes; smaller rows take longer to fetch one by one than to train on


def is_wanted(lazy: Laziness, rows: int, row_bytes: int) -> bool:
    if lazy != "auto":
        return lazy
    return rows * row_bytes > (MOST_HELD if row_bytes >= LEAST_ROW else limits.BYTES)


class Origin(Protocol):
    checksum: int  # of all its rows, as if they were one array

    def read(self, index: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class LazyRows(NDArrayOperatorsMixin):
    """As an array. Picking rows reads nothing, and anything else reads those that it stands for."""

    origin: Origin
    index: np.ndarray
    empty: np.ndarray  # with no rows, but their shape and type
    encode: Callable[[np.ndarray], np.ndarray] = np.asarray

    def __len__(self) -> int:
        return len(self.index)

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), *self.empty.shape[1:]

    @property
    def ndim(self) -> int:
        return self.empty.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.empty.dtype

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice) or (isinstance(rows, np.ndarray) and rows.ndim == 1):
            return replace(self, index=self.index[rows])
        return np.asarray(self)[rows]

    def take(self, rows: np.ndarray, axis: Literal[0] = 0) -> "LazyRows":
        return self[rows]

    def encoded(self, encode: Callable[[np.ndarray], np.ndarray]) -> "LazyRows":
        return LazyRows(self.origin, self.index, encode(self.empty.copy()), encode)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if not len(self):
            return np.array(self.empty, dtype)
        fix = "Train a torch model in batches, as with strategy=fedavg model=cnn."
        row_bytes = self.empty.itemsize * int(np.prod(self.shape[1:]))
        limits.check_memory("What this method reads at once", len(self), row_bytes, fix)
        return np.asarray(self.encode(self.origin.read(self.index)), dtype)

    def __array_ufunc__(self, function: Any, method: str, *inputs: Any, **options: Any) -> Any:
        arrays = (np.asarray(each) if isinstance(each, LazyRows) else each for each in inputs)
        return getattr(function, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)
