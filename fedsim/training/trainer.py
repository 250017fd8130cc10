"""Local training for a whole cohort, by the fastest path that gives the plain loop's result."""

import numpy as np
from torch import Tensor

from fedsim.data.rows import Rows
from fedsim.models.network import Network
from fedsim.protocol.cohort import Cohort
from fedsim.training.batched import BatchedLoop
from fedsim.training.draws import draws
from fedsim.training.examples import per_example
from fedsim.training.feed import Feed, Transform
from fedsim.training.plain import PlainLoop
from fedsim.training.settings import Recipe, Sgd
from fedsim.training.trial import choose_path


class Trainer:
    """A client's `self.trainer`. A cohort must come largest first, as `train` gets it."""

    def __init__(
        self,
        network: Network,
        rows: Rows,
        protects: bool = False,
        rounds: int = 1,
        transform: Transform | None = None,
    ) -> None:
        """`protects` says that the noise is real, and a schedule runs its course over `rounds`."""
        self.network, self._rows, self._rounds = network, rows, rounds
        self._feed, self._kernel = (
            Feed(network, rows, transform),
            choose_path(network, protects).kernel,
        )
        self._loop: PlainLoop | BatchedLoop = PlainLoop(network, self._feed)
        if self._kernel is not None:
            self._loop = BatchedLoop(self._kernel, self._feed)

    def sgd(
        self, start: np.ndarray, cohort: Cohort, how: Sgd, *, correction: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each client's change of parameters, and its mean loss on the way.

        Args:
            start: One vector of parameters, or a row for each client.
            cohort: The clients.
            how: Any object with `lr`, `epochs`, `batch_size`, `shuffle` and `mu`.
            correction: Added to the gradient in every step: one vector, or a row for each client.

        Example:
            changes, losses = self.trainer.sgd(request["parameters"], cohort, how=self)
        """
        recipe = Recipe.of(how, cohort.round, self._rounds)
        extra = None if correction is None else self._each(correction, cohort)
        changes, losses = self._loop.sgd(self._each(start, cohort), cohort, recipe, extra)
        return changes.cpu().numpy(), losses

    def summed_sgd(
        self, start: np.ndarray, cohort: Cohort, how: Sgd
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `sgd`, but the changes are only summed, each times its client's rows."""
        if isinstance(self._loop, PlainLoop):
            changes, losses = self.sgd(start, cohort, how)
            return np.einsum("c,cp->p", cohort.sizes.astype(changes.dtype), changes), losses
        recipe = Recipe.of(how, cohort.round, self._rounds)
        total, losses = self._loop.summed_sgd(self._each(start, cohort)[0], cohort, recipe)
        return total.cpu().numpy(), losses

    def gradients(
        self, at: np.ndarray, cohort: Cohort, batch_size: int | None = None, step: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each client's gradient and loss, as means over a random batch or over all its rows.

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
        gradients, losses = self._loop.gradients(self._each(at, cohort), cohort, batch_size, step)
        return gradients.cpu().numpy(), losses.cpu().numpy()

    def losses(self, at: np.ndarray, cohort: Cohort) -> np.ndarray:
        """Each client's mean loss over its rows, as they are evaluated: no dropout, no penalty.

        Args:
            at: One vector of parameters, or a row for each client.
            cohort: The clients.

        Example:
            best = np.argmin([self.trainer.losses(each, cohort) for each in models], axis=0)
        """
        rows = self._rows.at(cohort.starts, cohort.sizes)
        if at.ndim == 1:
            by_row = self.network.row_losses(at, rows.x, rows.y)
        else:
            pieces = zip(
                at, *(np.split(a, rows.offsets[1:-1]) for a in (rows.x, rows.y)), strict=True
            )
            by_row = np.concatenate([self.network.row_losses(*piece) for piece in pieces])
        return np.bincount(rows.owners, by_row, len(cohort)) / np.maximum(cohort.sizes, 1)

    def row_gradients(self, at: np.ndarray, rows: Cohort) -> tuple[np.ndarray, np.ndarray]:
        """As `gradients`, for a cohort whose members are single rows."""
        examples = None if self._kernel is None else per_example(self.network)
        if examples is None:
            return self.gradients(at, rows)
        batch = self._feed.batch(next(draws(rows, None, 0, shuffle=False)))
        return examples.gradients(at, batch.x[:, 0], batch.y[:, 0])

    def _each(self, vectors: np.ndarray, cohort: Cohort) -> Tensor:
        if np.any(np.diff(cohort.sizes) > 0):
            raise ValueError("The trainer needs a cohort with its largest clients first.")
        return self.network.tensor(vectors).expand(len(cohort), -1)
