"""Sharing out the columns or blocks of a large table, as NumPy lets other threads run."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

MANY_ROWS = 100_000  # with fewer, starting threads costs more than it saves
MOST_THREADS = 8  # memory sets the pace from here on

T = TypeVar("T")
R = TypeVar("R")


def each(function: Callable[[T], R], items: Iterable[T], rows: int) -> list[R]:
    """The results in order. `rows` is the length of the table."""
    return list(ahead(function, items, rows))


def ahead(function: Callable[[T], R], items: Iterable[T], rows: int) -> Iterator[R]:
    """As `each`, but a result can be used while the later ones are being made."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    threads = min(int(limit) if limit.isdecimal() else os.cpu_count() or 1, MOST_THREADS)
    if rows < MANY_ROWS or threads < 2:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(function, items)


def blocks(length: int, step: int) -> list[slice]:
    return [slice(first, first + max(1, step)) for first in range(0, length, max(1, step))]


def both(first: Callable[[], T], second: Callable[[], R], rows: int) -> tuple[T, R]:
    """Two jobs that don't depend on each other. If both fail, the error is the first's."""
    jobs: list[Callable[[], Any]] = [first, second]
    one, other = each(lambda job: job(), jobs, rows)
    return one, other
