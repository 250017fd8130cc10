"""Local training for a whole cohort, by the fastest path that gives the plain loop's result."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.data.rows import Rows
from fedsim.models.network import Network
from fedsim.protocol.state import Cohort
from fedsim.training.batched import BatchedLoop
from fedsim.training.examples import PerExample, per_example
from fedsim.training.frozen_part import past_frozen_part
from fedsim.training.plain import Feed, PlainLoop, Transform
from fedsim.training.settings import (
    BufferChanges,
    Hyperparameters,
    Sgd,
    Term,
    check_batch_size,
    draws,
)
from fedsim.training.trial import choose_path, keeps_units_apart

MOST_COPIES = 4


class FrozenCopies:
    """Copies of the module at other parameters, for a term of the loss to compare with."""

    def __init__(self, network: Network) -> None:
        network.load(network.tensor(network.initial))  # which drops what a `forward` left in it
        self._network = network
        self._template = copy.deepcopy(network.module).requires_grad_(False)
        self._kept: list[tuple[np.ndarray, nn.Module]] = []  # the latest first

    def at(self, parameters: np.ndarray) -> nn.Module:
        for place, (vector, module) in enumerate(self._kept):
            if np.array_equal(vector, parameters):
                self._kept.insert(0, self._kept.pop(place))
                return module
        module = copy.deepcopy(self._template)
        module.load_state_dict(self._network.views(torch.tensor(parameters)), strict=False)
        self._kept = [(parameters.copy(), module.eval()), *self._kept[: MOST_COPIES - 1]]
        return module


class Trainer:
    """A client's `self.trainer`. A cohort must come largest first, as `train` gets it."""

    def __init__(
        self,
        network: Network,
        rows: Rows,
        protects: bool = False,
        rounds: int = 1,
        transform: Transform | None = None,
        least_rows: int = 1,
    ) -> None:
        """`protects` says that the noise is real, and a schedule runs its course over `rounds`.

        No step rests on fewer than `least_rows`, unless they are all of a client's rows.
        """
        self._least_rows = least_rows
        self.network, self._rows, self._rounds = network, rows, rounds
        self._batches = not protects or keeps_units_apart(network)
        self._feed = Feed(network, rows, transform)
        self._plain = PlainLoop(network, self._feed, protects)
        if self._batches:
            self._feed = past_frozen_part(self._feed, rows)
        kernel = choose_path(self._feed.network).kernel if self._batches else None
        self._loop: PlainLoop | BatchedLoop = PlainLoop(self._feed.network, self._feed, protects)
        if kernel is not None:
            self._loop = BatchedLoop(kernel, self._feed, protects)
        self._frozen: FrozenCopies | None = None
        self._buffers: BufferChanges | None = None

    def sgd(
        self,
        start: np.ndarray,
        cohort: Cohort,
        how: Sgd,
        *,
        correction: np.ndarray | None = None,
        steps: np.ndarray | int | None = None,
        term: Term | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each client's change of parameters, and its mean loss on the way.

        Args:
            start: One vector of parameters, or a row for each client.
            cohort: The clients.
            how: Any object with `lr`, `epochs`, `batch_size`, `shuffle` and `mu`.
            correction: Added to the gradient in every step: one vector, or a row for each client.
            steps: How many each client takes, in place of `epochs`: one number, or one for each.
            term: Added to each batch's loss, as `term(module, batch, state)`. The batch has `x`,
                `y` and the module's `outputs`, and the state is that client's.

        Example:
            changes, losses = self.trainer.sgd(request["parameters"], cohort, how=self)
        """
        hyperparameters, loop = self._hyperparameters(how, cohort), self._loop
        if term is not None:
            hyperparameters, loop = replace(hyperparameters, term=term), self._plain
            self._frozen = self._frozen or FrozenCopies(self.network)
        extra = None if correction is None else self._each(correction, cohort)
        starts = self._each(start, cohort)
        if self._buffers is not None:
            self._buffers.are_the_methods = True
        if steps is None:
            changes, losses = loop.sgd(starts, cohort, hyperparameters, extra)
            return changes.cpu().numpy(), losses
        counts = np.broadcast_to(steps, len(cohort))
        if counts.dtype.kind not in "iu" or (counts < 1).any():
            raise ValueError("`steps` must be whole numbers, each at least 1.")
        changes, losses = self.network.empty(starts.shape), np.zeros(len(cohort))
        for count in np.unique(counts).tolist():
            alike = np.flatnonzero(counts == count)
            theirs = None if extra is None else extra[alike]
            changes[alike], losses[alike] = loop.sgd(
                starts[alike], cohort[alike], replace(hyperparameters, steps=count), theirs
            )
        return changes.cpu().numpy(), losses

    def frozen(self, parameters: np.ndarray) -> nn.Module:
        """A copy of the module with those parameters, as it is evaluated, which doesn't train.

        Args:
            parameters: One vector.

        Example:
            teacher = self.trainer.frozen(request["parameters"])
        """
        self._frozen = self._frozen or FrozenCopies(self.network)
        return self._frozen.at(parameters)

    def steps(self, cohort: Cohort, how: Sgd) -> np.ndarray:
        """How many steps each client takes in `sgd`.

        Args:
            cohort: The clients.
            how: As for `sgd`.

        Example:
            mean_gradients = -changes / (self.lr * self.trainer.steps(cohort, self)[:, None])
        """
        hyperparameters = self._hyperparameters(how, cohort)
        if hyperparameters.steps is not None:
            return np.full(len(cohort), hyperparameters.steps)
        batches = -(-cohort.sizes // (hyperparameters.batch_size or cohort.sizes))
        return hyperparameters.epochs * batches

    def summed_sgd(
        self, start: np.ndarray, cohort: Cohort, how: Sgd
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `sgd`, but the changes are only summed, each times its client's rows."""
        hyperparameters, at = self._hyperparameters(how, cohort), self._each(start, cohort)[0]
        total = self.network.empty(at.shape).zero_()
        losses = self._loop.add_sgd(at, cohort, hyperparameters, total)
        return total.cpu().numpy(), losses

    def gradients(
        self, at: np.ndarray, cohort: Cohort, batch_size: int | None = None, step: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each client's gradient and loss, as means over a random batch or over all its rows.

        A buffer's gradient is zero. The core moves the shared model's buffers by itself.

        Args:
            at: One vector of parameters, or a row for each client.
            cohort: The clients.
            batch_size: None takes all of a client's rows.
            step: Within a round, each number gives a batch of its own, and always the same one.

        Example:
            for k in range(5):
                gradients, _ = self.trainer.gradients(x, cohort, batch_size=32, step=k)
                x = x - 0.1 * gradients
        """
        check_batch_size(batch_size, self._least_rows)
        at = at if self._buffers is None else self._buffers.applied(at, cohort)
        both, losses = self._loop.gradients(self._each(at, cohort), cohort, batch_size, step)
        gradients, trainable = both.cpu().numpy(), self.network.trainable
        if self._buffers is not None:
            self._buffers.add(gradients[:, trainable:], cohort)
        gradients[:, trainable:] = 0
        return gradients, losses.cpu().numpy()

    def losses(self, at: np.ndarray, cohort: Cohort) -> np.ndarray:
        """Each client's mean loss over its rows, as they are evaluated: no dropout, no penalty.

        Args:
            at: One vector of parameters, or a row for each client.
            cohort: The clients.

        Example:
            best = np.argmin([self.trainer.losses(each, cohort) for each in models], axis=0)
        """
        rows = self._rows.at(cohort.starts, cohort.sizes)
        if at.ndim == 1 and "loss" not in self.network.batched_scores:
            by_row = self.network.row_losses(at, rows.x, rows.y)
        else:
            at = np.broadcast_to(at, (len(cohort), at.shape[-1]))
            pieces = zip(at, starmap(slice, pairwise(rows.offsets)), strict=True)
            losses = [self.network.row_losses(own, rows.x[s], rows.y[s]) for own, s in pieces]
            by_row = np.concatenate(losses)
        return np.bincount(rows.owners, by_row, len(cohort)) / np.maximum(cohort.sizes, 1)

    def row_terms(self, at: np.ndarray, rows: Cohort) -> tuple[Any, np.ndarray]:
        """As `gradients`, of single rows. Where they are `Factored`, buffers have no columns."""
        if self._examples is None:
            return self.gradients(at, rows)
        batch = self._feed.batch(next(draws(rows, None, 0, shuffle=False)))
        return self._examples.gradients(at, batch.x[:, 0], batch.y[:, 0])

    @property
    def numbers_per_term(self) -> int:
        """The memory that a row takes in `row_terms`."""
        return self.network.size if self._examples is None else self._examples.numbers_per_row

    @property
    def _examples(self) -> PerExample | None:
        return per_example(self._feed.network) if self._batches else None

    @contextmanager
    def following_buffers(self) -> Iterator[BufferChanges]:
        self._buffers = BufferChanges(self.network.trainable)
        try:
            yield self._buffers
        finally:
            self._buffers = None

    def _hyperparameters(self, how: Sgd, cohort: Cohort) -> Hyperparameters:
        check_batch_size(how.batch_size, self._least_rows)
        return Hyperparameters.of(how, cohort.round, self._rounds, self._least_rows)

    def _each(self, vectors: np.ndarray, cohort: Cohort) -> Tensor:
        if np.any(np.diff(cohort.sizes) > 0):
            raise ValueError("The trainer needs a cohort with its largest clients first.")
        return self.network.shared(vectors).expand(len(cohort), -1)
