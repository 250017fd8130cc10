"""Reading a data set's rows as they are needed, perhaps in torch's worker processes."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from fedsim.base import console
from fedsim.base.errors import InputError
from fedsim.data.lazy import LazyRows

Item = tuple[np.ndarray, Any]  # a row and its target

MOST_AT_ONCE = 16  # rows that a worker reads before it hands them over


class Items:
    """A function of a row's number, as a data set. A worker hands its errors back as they are."""

    def __init__(self, item: Callable[[int], Item]) -> None:
        self._item = item

    def __getitem__(self, index: int) -> Item | InputError:
        try:
            return self._item(index)
        except InputError as error:
            return error


class Fetcher:
    """It reads every row once at the start, and from then on refuses one that has changed."""

    def __init__(self, item: Callable[[int], Item], place: Callable[[int], str], workers: int):
        self._item, self._place, self._workers = item, place, workers
        self._batches: list[list[int]] = []
        self._loader: DataLoader | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loader": None}

    def scan(self, count: int) -> tuple[LazyRows, list[Any]]:
        """The rows, and their targets."""
        self.checksum, self._checksums, targets = 0, np.empty(count, np.uint32), list[Any]()
        with console.working(f"Checking {count:,} rows") as tick:
            for index, (row, target) in enumerate(self._each(np.arange(count))):
                if not index:
                    self._empty = row[None][:0].copy()
                if (row.shape, row.dtype) != (self._empty.shape[1:], self._empty.dtype):
                    raise InputError(
                        f"{self._place(index)} has shape {row.shape} and type {row.dtype}, but "
                        f"the first row has {self._empty.shape[1:]} and {self._empty.dtype}. "
                        "Make them alike: resize images, as data.size does, and pad sequences."
                    )
                values = row.tobytes()
                self._checksums[index] = zlib.crc32(values)
                self.checksum = zlib.crc32(values, self.checksum)
                targets.append(target)
                tick(index / count)
        return LazyRows(self, np.arange(count), self._empty), targets

    def read(self, index: np.ndarray) -> np.ndarray:
        rows = np.empty((len(index), *self._empty.shape[1:]), self._empty.dtype)
        for place, (row, _) in enumerate(self._each(index)):
            if zlib.crc32(row.tobytes()) != self._checksums[index[place]]:
                raise InputError(
                    f"{self._place(int(index[place]))} differs from when it was first read. Leave "
                    "the data as they are during a run, and put augmentation in data.transform."
                )
            rows[place] = row
        return rows

    def _each(self, index: np.ndarray) -> Iterator[Item]:
        return self._from_workers(index) if self._workers else map(self._item, index.tolist())

    def _from_workers(self, index: np.ndarray) -> Iterator[Item]:
        size = min(MOST_AT_ONCE, -(-len(index) // self._workers))
        self._batches[:] = [index[at : at + size].tolist() for at in range(0, len(index), size)]
        if self._loader is None:
            items: Any = Items(self._item)
            self._loader = DataLoader(
                items,
                batch_sampler=self._batches,
                num_workers=self._workers,
                collate_fn=list,
                persistent_workers=True,
                generator=torch.Generator(),  # or it would draw from the global one
            )
        for batch in self._loader:
            for item in batch:
                if isinstance(item, InputError):
                    raise item
                yield item
