"""Local training for a whole cohort at once."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fedsim.data.rows import CHUNK, Rows
from fedsim.models.network import Network, Stack
from fedsim.protocol.cohort import Cohort
from fedsim.training.draws import Draw, draws
from fedsim.training.examples import per_example
from fedsim.training.kernels import Batch, PlainKernel
from fedsim.training.trial import fastest_kernel

FREE_PADDING = 32  # in a wider batch, at most half of a client's rows may be padding


class Sgd(Protocol):
    lr: float
    epochs: int
    batch_size: int | None
    shuffle: bool
    mu: float  # adds (mu/2)‖θ − start‖² to the loss


class Trainer:
    """A cohort's clients must come largest first: those with batches left are then a prefix."""

    def __init__(self, network: Network, rows: Rows, protects: bool = False) -> None:
        self.network = network
        # No trial proves that a module keeps rows apart, so where it matters it gets them apart.
        self._apart = protects and not network.vetted
        self.x = torch.as_tensor(rows.x, dtype=torch.float32, device=network.device)
        label_type = torch.float32 if network.schema.classes is None else torch.int64
        self.y = torch.as_tensor(rows.y, dtype=label_type, device=network.device)

    def sgd(self, start: np.ndarray, cohort: Cohort, how: Sgd) -> tuple[np.ndarray, np.ndarray]:
        """Each client's change of parameters, and its mean loss on the way.

        Args:
            start: One vector of parameters, or a row for each client.
            cohort: The clients, with the largest first, as `train` is given them.
            how: Any object with `lr`, `epochs`, `batch_size`, `shuffle` and `mu`.

        Example:
            changes, losses = self.trainer.sgd(request["parameters"], cohort, how=self)
        """
        origin = self.network.tensor(start).expand(len(cohort), -1)
        changes, losses = self.network.empty(origin.shape), np.zeros(len(cohort))
        for part, group in self._groups(cohort, how.batch_size):
            anchors = self.network.stack(origin[part])
            ends, losses[part] = self._descend(anchors, group, how)
            into = self.network.stack(changes[part])
            for end, anchor, change in zip(ends, anchors, into, strict=True):
                torch.sub(end, anchor, out=change)
        return changes.cpu().numpy(), losses

    def summed_sgd(
        self, start: np.ndarray, cohort: Cohort, how: Sgd
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `sgd`, but the changes are only summed, each times its client's rows."""
        origin = self.network.tensor(start)
        total, losses = torch.zeros_like(origin), np.zeros(len(cohort))
        for part, group in self._groups(cohort, how.batch_size):
            anchors = self.network.stack(origin.expand(len(group), -1))
            ends, losses[part] = self._descend(anchors, group, how)
            sizes = self.network.tensor(group.sizes)
            into = self.network.views(total).values()
            for end, anchor, tensor in zip(ends, anchors, into, strict=True):
                tensor.view(-1).addmv_(end.sub_(anchor).view(len(group), -1).T, sizes)
        return total.cpu().numpy(), losses

    def _descend(self, anchors: Stack, group: Cohort, how: Sgd) -> tuple[Stack, np.ndarray]:
        # Each tensor in a block of its own, as baddbmm is three times slower on views.
        own = [self.network.empty(anchor.shape).copy_(anchor) for anchor in anchors]
        losses = np.zeros(len(group))
        for epoch in range(how.epochs):
            active = own
            for number, draw in enumerate(draws(group, how.batch_size, epoch, how.shuffle)):
                if (count := len(draw.rows)) < len(active[0]):
                    active = [tensor[:count] for tensor in own]
                proximal = active[: self.network.trainable_tensors] if how.mu else []
                gaps = [a[:count] - now for now, a in zip(proximal, anchors, strict=False)]
                at = active if epoch or number else anchors  # shared weights multiply faster
                losses[:count] += self._add(at, draw, active, -how.lr).cpu().numpy() * draw.counts
                for tensor, gap in zip(proximal, gaps, strict=True):
                    tensor.add_(gap, alpha=how.lr * how.mu)
        return own, losses / (how.epochs * group.sizes)

    def gradients(
        self, at: np.ndarray, cohort: Cohort, batch_size: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each client's gradient and loss, as means over a random batch or over all its rows.

        Args:
            at: One vector of parameters, or a row for each client.
            cohort: The clients, with the largest first, as `train` is given them.
            batch_size: None takes all of a client's rows.

        Example:
            gradients, losses = self.trainer.gradients(request["parameters"], cohort, 32)
        """
        points = self.network.tensor(at).expand(len(cohort), -1)
        gradients = self.network.empty(points.shape).zero_()
        losses = points.new_zeros(len(cohort))
        for part, group in self._groups(cohort, batch_size):
            draw = next(draws(group, batch_size, 0, shuffle=True))
            stack, into = self.network.stack(points[part]), self.network.stack(gradients[part])
            losses[part] = self._add(stack, draw, into, 1.0)
        return gradients.cpu().numpy(), losses.cpu().numpy()

    def row_gradients(self, at: np.ndarray, rows: Cohort) -> tuple[np.ndarray, np.ndarray]:
        """As `gradients`, for a cohort whose members are single rows."""
        examples = None if self._apart else per_example(self.network)
        if examples is None or hasattr(self.network.module, "penalty"):
            return self.gradients(at, rows)
        index = torch.as_tensor(rows.starts, device=self.network.device)
        return examples.gradients(at, self.x[index], self.y[index])

    def _groups(self, cohort: Cohort, batch_size: int | None) -> Iterator[tuple[slice, Cohort]]:
        """Runs of clients whose batches fit in a chunk together."""
        if np.any(np.diff(cohort.sizes) > 0):
            raise ValueError("The trainer needs a cohort with its largest clients first.")
        widths = np.minimum(cohort.sizes, batch_size or cohort.sizes)
        first = 0
        while first < len(cohort):
            numbers = widths[first] * self.network.numbers_per_row + cohort.sizes[first]
            half_as_wide = np.searchsorted(-widths, -(widths[first] // 2))
            alike = half_as_wide if widths[first] > FREE_PADDING else len(widths)
            part = slice(first, min(int(alike), first + max(1, CHUNK // int(numbers))))
            yield part, cohort[part]
            first = part.stop

    def _add(self, at: Stack, draw: Draw, into: Stack, factor: float) -> Tensor:
        """The kernel's `add_gradients` for mean losses. A huge batch is taken in slices."""
        network = self.network
        kernel = PlainKernel(network) if self._apart else fastest_kernel(network)
        penalty, slopes = network.penalties(at)
        width = max(64, 4 * CHUNK // network.numbers_per_row)
        if draw.rows.shape[1] <= width:
            loss = kernel.add_gradients(at, self._batch(draw), into, factor)
        else:
            at, loss = [tensor.clone() for tensor in at], self.x.new_zeros(len(draw.rows))
            # Only the first slice moves the buffers, or each would take a whole step.
            count = network.trainable_tensors
            later = [*into[:count], *map(torch.zeros_like, into[count:])]
            for first in range(0, draw.rows.shape[1], width):
                batch = self._batch(draw.part(first, width))
                loss += kernel.add_gradients(at, batch, later if first else into, factor)
        for tensor, slope in zip(into, slopes, strict=False):
            tensor.add_(slope, alpha=factor)
        return loss + penalty if slopes else loss

    def _batch(self, draw: Draw) -> Batch:
        index, shape = torch.as_tensor(draw.rows.ravel(), device=self.x.device), draw.rows.shape
        x = self.network.empty((len(index), *self.x.shape[1:]))
        x, y = torch.index_select(self.x, 0, index, out=x), self.y.index_select(0, index)
        weights = torch.as_tensor(draw.weights, device=self.x.device)
        return Batch(
            x.view(*shape, *x.shape[1:]), y.view(shape), weights, draw.counts.tolist(), draw.seeds
        )
