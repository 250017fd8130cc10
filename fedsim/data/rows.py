"""The rows of many clients, stored end to end."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from fedsim.data.lazy import LazyRows

PARTS = ("train", "validation", "test")
# How many numbers a step of batched work may hold at once: bounded, and friendly to caches.
CHUNK = 2**22
CACHED = 2**17  # numbers that stay in the processor's cache


@dataclass(frozen=True)
class Rows:
    """Client i has the rows from offsets[i] up to offsets[i + 1]."""

    x: Any  # as in Source until encoded, and then an array of floats
    y: Any  # as in Source until encoded, and then scaled values or class numbers
    offsets: np.ndarray
    vocabulary: int | None = None  # as in Source, until encoded
    # Once encoded: what is no input, such as an `offset` or a `weight`, in the user's units.
    extra: dict[str, np.ndarray] = field(default_factory=dict)

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.diff(self.offsets)

    @cached_property
    def owners(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def of(self, clients: np.ndarray) -> "Rows":
        """Those clients' encoded rows.

        Args:
            clients: Their numbers on this node. The numbers after those stand for single rows.

        Example:
            rows = self.site.train.of(cohort.index)
        """
        if len(clients) and clients.min() >= len(self.sizes):
            return self.at(clients - len(self.sizes), np.ones_like(clients))
        return self.at(self.offsets[clients], self.sizes[clients])

    def at(self, starts: np.ndarray, sizes: np.ndarray) -> "Rows":
        """Spans of encoded rows, each as a client's."""
        offsets = np.r_[0, np.cumsum(sizes)]
        adjoin = len(starts) and np.array_equal(starts - starts[0], offsets[:-1])
        chosen = slice(starts[0], starts[0] + offsets[-1]) if adjoin else spans(starts, sizes)
        return self._taken(chosen, offsets)

    def where(self, mask: np.ndarray) -> "Rows":
        """Some encoded rows, of the same clients."""
        return self._taken(np.flatnonzero(mask), np.r_[0, np.cumsum(mask)][self.offsets])

    def _taken(self, chosen: np.ndarray | slice, offsets: np.ndarray) -> "Rows":
        extra = {name: take(values, chosen) for name, values in self.extra.items()}
        return Rows(take(self.x, chosen), take(self.y, chosen), offsets, extra=extra)


def take(values: Any, chosen: np.ndarray | slice) -> Any:
    """A copy of some rows. For short rows it is several times as fast as indexing."""
    if isinstance(values, LazyRows):
        return values[chosen]
    if isinstance(chosen, slice):
        return values[chosen].copy()
    if isinstance(values, np.ndarray) and values.flags.c_contiguous:  # or `take` copies it all
        return values.take(chosen, axis=0)
    return values[chosen]


def stable_order(owners: np.ndarray) -> np.ndarray:
    """As a stable argsort of clients' numbers, but several times faster."""
    if np.all(owners[:-1] <= owners[1:]):
        return np.arange(len(owners))
    keyed = (owners.astype(np.int64) << 32) | np.arange(len(owners))
    keyed.sort()
    return keyed & (2**32 - 1)


def spans(starts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The numbers of all the rows in the given spans, end to end."""
    return np.repeat(starts - (np.cumsum(sizes) - sizes), sizes) + np.arange(sizes.sum())


def padded(
    starts: np.ndarray, sizes: np.ndarray, width: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Rectangles of clients of like size, for rows that take `width` numbers each.

    Gives the clients' positions, their row numbers, and which of those are not padding.
    Clients with no rows are left out.
    """
    order = np.argsort(-sizes, kind="stable")
    negated = -sizes[order]
    first = 0
    while first < len(order) and (longest := -negated[first]):
        alike = np.searchsorted(negated, -(longest // 2))
        last = min(alike, first + max(1, CHUNK // (longest * width)))
        members = order[first:last]
        real = np.arange(longest) < sizes[members, None]
        yield members, starts[members, None] + np.arange(longest) * real, real
        first = last
