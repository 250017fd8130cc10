"""The plain PyTorch loop: one client after another, on the real module, with torch.optim.

It runs every module that fedsim accepts, and the faster paths are checked against it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedsim.base import console, randomness
from fedsim.base.devices import seeded, upload
from fedsim.base.errors import InputError
from fedsim.data.lazy import LazyRows
from fedsim.data.rows import CHUNK, Rows
from fedsim.models.network import Network
from fedsim.protocol.state import Cohort
from fedsim.training import optimisers
from fedsim.training.settings import Draw, Hyperparameters, Term, draws, local_draws

# -- A node's training rows as tensors, from which each step takes its batch.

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
    def __init__(
        self, network: Network, rows: Rows, transform: Transform | None, x: Tensor | None = None
    ) -> None:
        """`x` takes the place of the rows' own inputs."""
        self.network, self.transform, self.y = network, transform, network.labels(rows.y)
        self.x: Any = x
        if x is None:
            self.x = rows.x if isinstance(rows.x, LazyRows) else network.rows(rows.x)

    def inputs(self, rows: np.ndarray) -> Tensor:
        if isinstance(self.x, LazyRows):
            return self.network.rows(self.x[rows])
        room = (len(rows), *self.x.shape[1:])
        x = self.network.empty(room) if self.x.is_floating_point() else self.x.new_empty(room)
        return torch.index_select(self.x, 0, upload(rows, x.device), out=x)

    def batch(self, draw: Draw) -> Batch:
        index, shape = upload(draw.rows.ravel(), self.y.device), draw.rows.shape
        x = self.inputs(draw.rows.ravel()).unflatten(0, shape)
        y = self.y.index_select(0, index).view(*shape, *self.y.shape[1:])
        weights = upload(draw.weights, self.y.device)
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


# -- The loop and its steps.

MOST_CHUNKS = 64  # of activations in one pass, which is about a gigabyte
LONE_VALUE = "Expected more than 1 value per channel"  # as BatchNorm says of a batch of one row


class Seen(NamedTuple):
    """A batch, as a term of the loss gets it."""

    x: Tensor
    y: Tensor
    outputs: Any


BoundTerm = Callable[[Seen], Tensor]


class PlainLoop:
    def __init__(self, network: Network, feed: Feed, quiet: bool = False) -> None:
        """A release is `quiet`, as a warning about a batch would tell of a client's size."""
        self._network, self._feed, self._quiet = network, feed, quiet

    def sgd(
        self,
        starts: Tensor,
        cohort: Cohort,
        hyperparameters: Hyperparameters,
        correction: Tensor | None,
    ) -> tuple[Tensor, np.ndarray]:
        """Each client's change, and its mean loss on the way."""
        network = self._network
        changes, losses = network.empty(starts.shape), np.zeros(len(cohort))
        for client, start in enumerate(starts):
            extra = None if correction is None else correction[client]
            losses[client] = self._descend(
                start, cohort[client : client + 1], hyperparameters, extra
            )
            for end, anchor, change in self._beside(start, changes[client]):
                torch.sub(end, anchor, out=change)
        return changes, losses

    def add_sgd(
        self, start: Tensor, cohort: Cohort, hyperparameters: Hyperparameters, total: Tensor
    ) -> np.ndarray:
        """As `sgd`, but each change is only added to the total, times its client's rows."""
        losses = np.zeros(len(cohort))
        for client, rows in enumerate(cohort.sizes.tolist()):
            losses[client] = self._descend(
                start, cohort[client : client + 1], hyperparameters, None
            )
            for end, anchor, tensor in self._beside(start, total):
                tensor.add_(end - anchor, alpha=rows)
        return losses

    def _beside(self, *vectors: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """Each of the module's tensors, with its part of each vector."""
        parts = (self._network.views(vector).values() for vector in vectors)
        return zip(map(Tensor.detach, self._network.live()), *parts, strict=True)

    def _descend(
        self, start: Tensor, client: Cohort, how: Hyperparameters, correction: Tensor | None
    ) -> float:
        """Leaves the trained parameters in the module, and gives the mean loss."""
        network = self._network
        parameters = network.load(start)[: network.trainable_tensors]
        optimiser, total, seen = optimisers.for_one(how, parameters), 0.0, 0
        anchors = network.views(start).values() if how.mu else ()
        extra = () if correction is None else network.views(correction).values()
        term = how.term and self._bound(how.term, client)
        for draw in local_draws(client, how):
            seen += draw.counts[0]
            if (loss := self._backward(draw, term)) is None:
                continue
            total += loss * draw.counts[0]
            for weights, anchor in zip(parameters, anchors, strict=False):
                _add_to_gradient(weights, how.mu * (weights.detach() - anchor))
            for weights, more in zip(parameters, extra, strict=False):
                _add_to_gradient(weights, more)
            if how.clip is not None:
                torch.nn.utils.clip_grad_norm_(parameters, how.clip)
            optimiser.step()
        return total / seen

    def gradients(
        self, points: Tensor, cohort: Cohort, batch_size: int | None, step: int
    ) -> tuple[Tensor, Tensor]:
        gradients, losses = self._network.empty(points.shape), points.new_zeros(len(cohort))
        for client, at in enumerate(points):
            self._network.load(at)
            draw = next(draws(cohort[client : client + 1], batch_size, step, shuffle=True))
            losses[client] = self._backward(draw) or 0.0
            _take_gradient(self._network, at, gradients[client])
        return gradients, losses

    def _bound(self, term: Term, client: Cohort) -> BoundTerm:
        state = {name: rows[0] for name, rows in client.state.items()}
        return lambda batch: term(self._network.module, batch, state)

    def _backward(self, draw: Draw, term: BoundTerm | None = None) -> float | None:
        """Leaves the gradients in the module. None if the batch is skipped."""
        network = self._network
        network.module.zero_grad()
        width = max(64, MOST_CHUNKS * CHUNK // network.numbers_per_row)
        if (rows := int(draw.counts[0])) <= width:
            return backward(network, self._feed.batch(draw.part(0, rows)), term=term)
        if not self._quiet:
            self._quiet = True
            console.warn(
                f"A batch of {rows:,} rows is too large, and is taken {width:,} rows at a time. "
                "A layer that mixes rows, such as BatchNorm, sees only so many. Set a batch_size."
            )
        loss = backward(network, self._feed.batch(draw.part(0, width)), term=term) or 0.0
        # Only the first slice moves the buffers, or each would take a whole step.
        buffers = [each.clone() for each in network.live()[network.trainable_tensors :]]
        for first in range(width, rows, width):
            batch = self._feed.batch(draw.part(first, min(width, rows - first)))
            loss += backward(network, batch, penalised=False, term=term) or 0.0
        _put_back(network, buffers)
        return loss


def backward(
    network: Network, batch: Batch, penalised: bool = True, term: BoundTerm | None = None
) -> float | None:
    """For the first client of a batch. None if BatchNorm can't train on its single row."""
    rows, seed = batch.real_rows[0], batch.seeds[0]
    x, y, weights = batch.x[0, :rows], batch.y[0, :rows], batch.weights[0, :rows]
    tensors, count = network.live(), network.trainable_tensors
    buffers = [each.clone() for each in tensors[count:]] if rows == 1 else []
    if not network.module.training:
        network.module.train()
    with seeded(seed, network.device), randomness.global_seed(seed, network.effects.draws):
        try:
            loss, outputs = network.batch_loss(x, y, weights)
        except ValueError as error:
            if rows > 1 or LONE_VALUE not in str(error):
                raise
            _put_back(network, buffers)
            return None
        if term is not None:
            more = torch.as_tensor(term(Seen(x, y, outputs)), dtype=loss.dtype)  # it may be 0
            loss = loss + more.mean() * (weights[0] * rows)
        if penalised and network.has_penalty:
            vector = torch.cat([each.reshape(1, -1) for each in tensors[:count]], 1)
            loss = loss + network.penalty(vector)[0]
        loss.backward()
    for weights in tensors[:count]:
        if weights.grad is not None and weights.grad.is_sparse:
            weights.grad = weights.grad.to_dense()
    return loss.item()


def batch_gradients(network: Network, points: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """For each client, its gradient with its buffers' changes, and its loss. No penalty."""
    gradients, losses = torch.empty_like(points, memory_format=torch.contiguous_format), []
    for client, at in enumerate(points):
        one = slice(client, client + 1)
        network.load(at)
        network.module.zero_grad()
        x, y, weights = batch.x[one].clone(), batch.y[one], batch.weights[one]
        own = Batch(x, y, weights, batch.real_rows[one], batch.seeds[one])
        losses.append(backward(network, own, penalised=False) or 0.0)
        _take_gradient(network, at, gradients[client])
    return gradients, points.new_tensor(losses)


def _take_gradient(network: Network, at: Tensor, into: Tensor) -> None:
    """After a backward pass from the vector `at`. The buffers' places get their changes."""
    for place, (tensor, part) in enumerate(
        zip(network.live(), network.views(into).values(), strict=True)
    ):
        if place >= network.trainable_tensors:
            part.copy_(tensor.detach())
        elif tensor.grad is None:
            part.zero_()
        else:
            part.copy_(tensor.grad)
            tensor.grad = None
    into[network.trainable :] -= at[network.trainable :]


def _put_back(network: Network, buffers: list[Tensor]) -> None:
    for buffer, value in zip(network.live()[network.trainable_tensors :], buffers, strict=True):
        buffer.detach().copy_(value)


def _add_to_gradient(weights: Tensor, more: Tensor) -> None:
    weights.grad = more.clone() if weights.grad is None else weights.grad.add_(more)
