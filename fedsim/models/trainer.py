"""Local training for a whole cohort at once."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from fedsim import randomness
from fedsim.data.rows import CHUNK, Rows
from fedsim.models.kernels import Batch
from fedsim.models.network import Network

if TYPE_CHECKING:
    from fedsim.client import Cohort


class Trainer:
    """A cohort's clients must come largest first: those with batches left are then a prefix."""

    def __init__(self, network: Network, rows: Rows) -> None:
        self.network = network
        self.x = torch.as_tensor(rows.x, dtype=torch.float32, device=network.device)
        label_type = torch.float32 if network.schema.classes is None else torch.int64
        self.y = torch.as_tensor(rows.y, dtype=label_type, device=network.device)

    def sgd(
        self,
        start: np.ndarray,
        cohort: "Cohort",
        *,
        lr: float,
        epochs: int = 1,
        batch_size: int | None = None,
        shuffle: bool = True,
        mu: float = 0.0,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each client's change of parameters, and its mean loss on the way.

        `start` is one vector, or a row for each client. `mu` adds (mu/2)‖θ − start‖² to the loss.
        """
        origin = self.network.tensor(start).expand(len(cohort), -1)
        parameters = origin.clone(memory_format=torch.contiguous_format)
        losses = origin.new_zeros(len(cohort))
        trainable = self.network.trainable
        for part, group in self._groups(cohort, batch_size):
            own, anchor, loss = parameters[part], origin[part], losses[part]
            for epoch in range(epochs):
                for rows, counts, seeds in _batches(group, batch_size, epoch, shuffle):
                    active = len(rows)
                    pull = (anchor[:active] - own[:active])[:, :trainable] if mu else None
                    mean = self._add(own[:active], rows, counts, seeds, own[:active], -lr)
                    loss[:active] += mean * torch.as_tensor(counts, device=mean.device)
                    if pull is not None:
                        own[:active, :trainable].add_(pull, alpha=lr * mu)
        changes = parameters.sub_(origin)
        return changes.cpu().numpy(), losses.cpu().numpy() / (epochs * cohort.sizes)

    def gradients(
        self, at: np.ndarray, cohort: "Cohort", batch_size: int | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each client's gradient and loss, as means over a random batch or over all its rows."""
        points = self.network.tensor(at).expand(len(cohort), -1)
        gradients = torch.zeros(points.shape, device=points.device)
        losses = points.new_zeros(len(cohort))
        for part, group in self._groups(cohort, batch_size):
            rows, counts, seeds = next(_batches(group, batch_size, 0, shuffle=True))
            losses[part] = self._add(points[part], rows, counts, seeds, gradients[part], 1.0)
        return gradients.cpu().numpy(), losses.cpu().numpy()

    def row_gradients(self, at: np.ndarray, rows: "Cohort") -> tuple[np.ndarray, np.ndarray]:
        """As `gradients`, for a cohort whose members are single rows."""
        examples = self.network.per_example
        if examples is None or hasattr(self.network.module, "penalty"):
            return self.gradients(at, rows)
        index = torch.as_tensor(rows.starts, device=self.network.device)
        return examples.gradients(at, self.x[index], self.y[index])

    def _groups(self, cohort: "Cohort", batch_size: int | None) -> Iterator[tuple[slice, "Cohort"]]:
        """Runs of clients whose batches fit in a chunk together, with at most half as padding."""
        if np.any(np.diff(cohort.sizes) > 0):
            raise ValueError("The trainer needs a cohort with its largest clients first.")
        widths = np.minimum(cohort.sizes, batch_size or cohort.sizes)
        first = 0
        while first < len(cohort):
            numbers = widths[first] * self.network.numbers_per_row + cohort.sizes[first]
            alike = (
                np.searchsorted(-widths, -(widths[first] // 2))
                if widths[first] > 32
                else len(widths)
            )
            part = slice(first, min(int(alike), first + max(1, CHUNK // int(numbers))))
            yield part, cohort[part]
            first = part.stop

    def _add(
        self,
        at: Tensor,
        rows: np.ndarray,
        counts: np.ndarray,
        seeds: np.ndarray,
        into: Tensor,
        factor: float,
    ) -> Tensor:
        """The kernel's `add_gradients` for mean losses. A huge batch is taken in slices."""
        weights = (np.arange(rows.shape[1]) < counts[:, None]) / counts[:, None]
        width = max(64, 4 * CHUNK // self.network.numbers_per_row)
        if rows.shape[1] > width:
            at = at.clone()
        loss, pull = self.network.penalties(at)
        for first in range(0, rows.shape[1], width):
            index = torch.as_tensor(rows[:, first : first + width], device=at.device)
            batch = Batch(
                self.x.index_select(0, index.flatten()).unflatten(0, index.shape),
                self.y[index],
                self.network.tensor(weights[:, first : first + width]),
                np.clip(counts - first, 0, width).tolist(),
                (seeds + np.uint64(first)).tolist(),
            )
            loss += self.network.kernel.add_gradients(at, batch, into, factor)
        if pull is not None:
            into[:, : self.network.trainable].add_(pull, alpha=factor)
        return loss


def _batches(
    cohort: "Cohort", batch_size: int | None, epoch: int, shuffle: bool
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each step: the active clients' row numbers, how many are real, and a seed for each."""
    sizes, longest = cohort.sizes, int(cohort.sizes[0])
    width = min(batch_size or longest, longest)
    keys = cohort.keys(f"epoch {epoch}")
    real = np.arange(longest) < sizes[:, None]
    order = np.arange(longest)
    if shuffle and batch_size is not None:
        draws = randomness.derive(keys[:, None], order)
        order = np.argsort(np.where(real, draws, np.iinfo(np.uint64).max), axis=1)
    rows = cohort.starts[:, None] + order * real
    for first in range(0, longest, width):
        active = np.count_nonzero(sizes > first)
        counts = np.minimum(sizes[:active] - first, width)
        seeds = randomness.derive(~keys[:active], first)
        yield rows[:active, first : first + width], counts, seeds
