"""Which rows each client of a cohort takes in each step."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from fedsim.base import randomness
from fedsim.protocol.cohort import Cohort
from fedsim.training.settings import Recipe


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


def local_draws(cohort: Cohort, recipe: Recipe) -> Iterator[Draw]:
    if recipe.steps is not None:
        yield from _so_many(cohort, recipe, recipe.steps)
        return
    for epoch in range(recipe.epochs):
        yield from _epoch(cohort, recipe, epoch)


def _epoch(cohort: Cohort, recipe: Recipe, epoch: int) -> Iterator[Draw]:
    batches = draws(cohort, recipe.batch_size, epoch, recipe.shuffle)
    yield (first := next(batches))
    for draw in batches:
        is_short = recipe.least_rows > 1 and draw.counts.min() < recipe.least_rows
        yield _filled_up(draw, first, recipe.least_rows) if is_short else draw


def _filled_up(draw: Draw, first: Draw, least: int) -> Draw:
    """With rows of the epoch's first batch, so that no step shows just the few left over."""
    places = np.arange(max(least, draw.rows.shape[1]))
    own = np.pad(draw.rows, ((0, 0), (0, len(places) - draw.rows.shape[1])))
    rows = np.where(places < draw.counts[:, None], own, first.rows[: len(own), : len(places)])
    counts = np.maximum(draw.counts, least)
    weights = ((places < counts[:, None]) / counts[:, None]).astype(np.float32)
    return Draw(rows, weights, counts, draw.seeds)


def _so_many(cohort: Cohort, recipe: Recipe, steps: int) -> Iterator[Draw]:
    """Each client takes the first batches of its own epochs, so a small one needs more epochs."""
    width = int(min(recipe.batch_size or cohort.sizes[0], cohort.sizes[0]))
    in_an_epoch, shape = -(-cohort.sizes // width), (steps, len(cohort))
    rows = np.tile(cohort.starts[:, None], (steps, 1, width))
    weights = np.zeros(rows.shape, np.float32)
    counts, seeds = np.zeros(shape, np.int64), np.zeros(shape, np.uint64)
    for epoch in range(-(-steps // in_an_epoch[-1])):
        needy = np.flatnonzero(epoch * in_an_epoch < steps)
        for number, draw in enumerate(islice(_epoch(cohort[needy], recipe, epoch), steps)):
            clients = needy[: len(draw.rows)]
            step = epoch * in_an_epoch[clients] + number
            kept, filled = step < steps, slice(draw.rows.shape[1])
            place = step[kept], clients[kept]
            rows[*place, filled], weights[*place, filled] = draw.rows[kept], draw.weights[kept]
            counts[place], seeds[place] = draw.counts[kept], np.array(draw.seeds, np.uint64)[kept]
    return map(Draw, rows, weights, counts, seeds.tolist())
