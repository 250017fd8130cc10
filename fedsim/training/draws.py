"""Which rows each client of a cohort takes in each step."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedsim.base import randomness
from fedsim.protocol.cohort import Cohort


class Draw(NamedTuple):
    """A batch for each of the clients that have one left."""

    rows: np.ndarray  # their numbers, with padding at the end
    weights: np.ndarray  # of those rows in a client's mean
    counts: np.ndarray  # how many are not padding
    seeds: list[int]

    def part(self, first: int, width: int) -> "Draw":
        rows, weights = (array[:, first : first + width] for array in (self.rows, self.weights))
        seeds = [(seed + first) % 2**64 for seed in self.seeds]
        return Draw(rows, weights, np.clip(self.counts - first, 0, width), seeds)


def draws(cohort: Cohort, batch_size: int | None, epoch: int, shuffle: bool) -> Iterator[Draw]:
    """An epoch. All is worked out at once, as small operations are slow between large ones."""
    sizes, longest = cohort.sizes, int(cohort.sizes[0])
    width = min(batch_size or longest, longest)
    keys = cohort.keys(f"epoch {epoch}")
    order = np.arange(longest)
    real = order < sizes[:, None]
    firsts = order[::width]
    counts = np.clip(sizes - firsts[:, None], 0, width)
    weights = (real / np.maximum(counts, 1)[order // width].T).astype(np.float32)
    seeds = randomness.derive(~keys, firsts[:, None]).tolist()
    if shuffle and batch_size is not None:
        lots = randomness.derive(keys[:, None], order)
        order = np.argsort(np.where(real, lots, np.iinfo(np.uint64).max), axis=1)
    rows = cohort.starts[:, None] + order * real
    for number, active in enumerate(np.count_nonzero(counts, axis=1).tolist()):
        batch = np.s_[:active, number * width : (number + 1) * width]
        yield Draw(rows[batch], weights[batch], counts[number, :active], seeds[number][:active])
