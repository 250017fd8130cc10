"""How a client trains locally, and which rows it takes in each step. Nothing here needs torch."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from pydantic import BaseModel

from fedsim.base import randomness
from fedsim.base.errors import InputError
from fedsim.base.settings import Count, Fraction, NonNegative, Positive, Share
from fedsim.protocol.state import Cohort


class Local(BaseModel, extra="forbid", frozen=True):
    """`strategy.local`. The keys are explained in conf/strategy/_local_sgd.yaml."""

    optimizer: Literal["sgd", "adam", "adamw"] = "sgd"
    momentum: Fraction | None = None
    weight_decay: NonNegative = 0.0
    steps: Count | None = None
    schedule: Literal["constant", "cosine", "linear", "exponential"] = "constant"
    decay: Share | None = None
    clip: Positive | None = None


Term = Callable[[Any, Any, dict[str, np.ndarray]], Any]  # of the module, a batch and a state
USUAL_DECAY = 0.99


class Sgd(Protocol):
    """It may also have `local`."""

    lr: float
    epochs: int
    batch_size: int | None
    shuffle: bool
    mu: float  # adds (mu/2)‖θ − start‖² to the loss


@dataclass(frozen=True, kw_only=True)
class Hyperparameters:
    """One round's local training. The optimiser starts afresh in each."""

    optimizer: str
    lr: float
    momentum: float  # for Adam, β₁
    weight_decay: float
    clip: float | None
    mu: float
    epochs: int
    steps: int | None
    batch_size: int | None
    shuffle: bool
    least_rows: int = 1  # to which an epoch's last batch is filled up
    term: Term | None = None

    @classmethod
    def of(cls, how: Sgd, round_: int, rounds: int, least_rows: int = 1) -> "Hyperparameters":
        local = local_settings(how)
        done = min(max(round_ - 1, 0) / rounds, 1)
        rates = {"constant": 1, "cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done}
        rates["exponential"] = (local.decay or USUAL_DECAY) ** max(round_ - 1, 0)
        usual_momentum = 0.0 if local.optimizer == "sgd" else 0.9
        return cls(
            optimizer=local.optimizer,
            lr=how.lr * rates[local.schedule],
            momentum=usual_momentum if local.momentum is None else local.momentum,
            weight_decay=local.weight_decay,
            clip=local.clip,
            mu=how.mu,
            epochs=how.epochs,
            steps=local.steps,
            batch_size=how.batch_size,
            shuffle=how.shuffle,
            least_rows=least_rows,
        )

    @property
    def is_plain_sgd(self) -> bool:
        return self.optimizer == "sgd" and not (self.momentum or self.weight_decay or self.clip)


def check_batch_size(batch_size: int | None, least_rows: int) -> None:
    if batch_size is not None and batch_size < least_rows:
        raise InputError(
            f"A batch would have fewer than {least_rows} rows, which min_cell in site.yaml "
            f"forbids. Raise strategy.batch_size to {least_rows} or more."
        )


def local_settings(how: object) -> Local:
    local = getattr(how, "local", None)
    if not isinstance(local, Local):
        return _DEFAULTS
    if local.steps is not None and getattr(how, "epochs", 1) != 1:
        raise InputError("strategy.local.steps takes the place of strategy.epochs. Set only one.")
    if local.decay is not None and local.schedule != "exponential":
        raise InputError(
            "strategy.local.decay needs strategy.local.schedule=exponential. Add that."
        )
    return local


_DEFAULTS = Local()


# -- Which rows each client of a cohort takes in each step.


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


def local_draws(cohort: Cohort, hyperparameters: Hyperparameters) -> Iterator[Draw]:
    if hyperparameters.steps is not None:
        yield from _so_many(cohort, hyperparameters, hyperparameters.steps)
        return
    for epoch in range(hyperparameters.epochs):
        yield from _epoch(cohort, hyperparameters, epoch)


def _epoch(cohort: Cohort, hyperparameters: Hyperparameters, epoch: int) -> Iterator[Draw]:
    batches = draws(cohort, hyperparameters.batch_size, epoch, hyperparameters.shuffle)
    yield (first := next(batches))
    for draw in batches:
        is_short = hyperparameters.least_rows > 1 and draw.counts.min() < hyperparameters.least_rows
        yield _filled_up(draw, first, hyperparameters.least_rows) if is_short else draw


def _filled_up(draw: Draw, first: Draw, least: int) -> Draw:
    """With rows of the epoch's first batch, so that no step shows just the few left over."""
    places = np.arange(max(least, draw.rows.shape[1]))
    own = np.pad(draw.rows, ((0, 0), (0, len(places) - draw.rows.shape[1])))
    rows = np.where(places < draw.counts[:, None], own, first.rows[: len(own), : len(places)])
    counts = np.maximum(draw.counts, least)
    weights = ((places < counts[:, None]) / counts[:, None]).astype(np.float32)
    return Draw(rows, weights, counts, draw.seeds)


def _so_many(cohort: Cohort, hyperparameters: Hyperparameters, steps: int) -> Iterator[Draw]:
    """Each client takes the first batches of its own epochs, so a small one needs more epochs."""
    width = int(min(hyperparameters.batch_size or cohort.sizes[0], cohort.sizes[0]))
    in_an_epoch, shape = -(-cohort.sizes // width), (steps, len(cohort))
    rows = np.tile(cohort.starts[:, None], (steps, 1, width))
    weights = np.zeros(rows.shape, np.float32)
    counts, seeds = np.zeros(shape, np.int64), np.zeros(shape, np.uint64)
    for epoch in range(-(-steps // in_an_epoch[-1])):
        needy = np.flatnonzero(epoch * in_an_epoch < steps)
        for number, draw in enumerate(islice(_epoch(cohort[needy], hyperparameters, epoch), steps)):
            clients = needy[: len(draw.rows)]
            step = epoch * in_an_epoch[clients] + number
            kept, filled = step < steps, slice(draw.rows.shape[1])
            place = step[kept], clients[kept]
            rows[*place, filled], weights[*place, filled] = draw.rows[kept], draw.weights[kept]
            counts[place], seeds[place] = draw.counts[kept], np.array(draw.seeds, np.uint64)[kept]
    return map(Draw, rows, weights, counts, seeds.tolist())


# -- How buffers, such as BatchNorm's running statistics, move while a method takes gradients.


class BufferChanges:
    """Each unit's change so far in one phase. Units are told apart by their first row."""

    def __init__(self, trainable: int) -> None:
        self._trainable = trainable
        self._changes: dict[int, np.ndarray] = {}
        self.are_the_methods = False  # once `sgd` has given it changes that hold them

    def applied(self, at: np.ndarray, cohort: Cohort) -> np.ndarray:
        """The points with their buffers moved on, as a plain loop's next step would find them."""
        if not self._changes:
            return at
        points = np.array(np.broadcast_to(at, (len(cohort), at.shape[-1])))
        for point, unit in zip(points, cohort.starts.tolist(), strict=True):
            point[self._trainable :] += self._changes.get(unit, 0)
        return points

    def add(self, changes: np.ndarray, cohort: Cohort) -> None:
        for change, unit in zip(changes, cohort.starts.tolist(), strict=True):
            self._changes[unit] = self._changes.get(unit, 0) + change

    def total(self) -> tuple[np.ndarray, int] | None:
        """The sum of the finite changes and their number, if they are the core's to apply."""
        if self.are_the_methods or not self._changes:
            return None
        changes = np.stack(list(self._changes.values()))
        finite = np.isfinite(changes).all(axis=1)
        return changes[finite].sum(axis=0), int(finite.sum())
