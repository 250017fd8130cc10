"""Client halves that turn a gradient into a clipped update, and see nothing else."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.base.settings import Count, Positive
from fedsim.method.client import Client, numbers_per_row
from fedsim.method.declaration import Declaration
from fedsim.privacy import clipping
from fedsim.protocol.messages import Reply, Request
from fedsim.protocol.state import Cohort
from fedsim.training import optimisers


@dataclass(kw_only=True)
class GradientClient(Client):
    """A client whose update isn't finite sends zero, keeps its state, and is counted."""

    clip: Positive
    batch_size: Count | None
    diagnostics: bool

    declaration = Declaration(
        phases={"train": "rows", "full_gradient": "rows"}, updates=("update",)
    )
    remembers: ClassVar[tuple[str, ...]] = ()  # vectors like the gradient, which start at zero

    @abstractmethod
    def step(self, gradient: np.ndarray, state: Arrays) -> tuple[np.ndarray, Arrays]:
        """The update, which `clipped` gave, and the next state. All have a row for each client."""

    def clipped(self, rows: np.ndarray) -> np.ndarray:
        """Each row, shortened to a norm of at most `clip`. Any array but the state is used up."""
        is_state = any(np.may_share_memory(rows, each) for each in self._state_memory)
        result = np.array(rows, copy=is_state or None)
        self._lengths = optimisers.row_norms(result, clipping.BLOCK)
        scales = clipping.factors(self._lengths, self.clip)
        # Rows at the edges of float32's range need the careful way, which has only one core.
        usual = (scales > 1e-30) & (self._lengths > 1e-10)
        optimisers.scale_rows(result, np.where(usual, scales, 1))
        for row in np.flatnonzero(~usual):
            self._lengths[row] = clipping.clip(result[row : row + 1], self.clip)[0]
        return result

    def initial_state(self) -> Arrays:
        return dict.fromkeys(self.remembers, np.zeros(self.site.model.trainable, np.float32))

    def train(self, request: Request, cohort: Cohort) -> Reply:
        both, losses = self.trainer.gradients(request["parameters"], cohort, self.batch_size)
        return self._stepped(both[:, : self.site.model.trainable], losses, cohort)

    def _stepped(self, gradients: np.ndarray, losses: np.ndarray, cohort: Cohort) -> Reply:
        old, room = cohort.states.in_and_out(cohort.index) if self.remembers else ({}, {})
        self.round = cohort.round
        self._state_memory = [*old.values(), *room.values()]
        updates, state = self.step(
            gradients, {n: optimisers.remembered(old[n], room[n]) for n in old}
        )
        self._state_memory, finite = [], np.isfinite(self._lengths)
        for name, rows in state.items():
            rows[~finite] = old[name][~finite]
        sums = {
            "loss": losses[finite].sum(),
            "weight": finite.sum(),
            "non_finite": (~finite).sum(),
        }
        if self.diagnostics:
            sums["clipped"] = (self._lengths[finite] > self.clip).sum()
            sums["shortened"] = np.maximum(self._lengths[finite] / self.clip, 1).sum()
        if self.site.private or self.site.door.takes_updates:  # under privacy, to clip them again
            return Reply(sums, updates=updates, state=state, weights=finite)
        return Reply(sums | {"update": optimisers.sum_of_rows(updates)}, state=state)

    def full_gradient(self, request: Request, cohort: Cohort) -> Reply:
        gradients, _ = self.trainer.gradients(request["parameters"], cohort)
        return Reply(updates=gradients[:, : self.site.model.trainable])


class RowGradientClient(GradientClient):
    """Where rows are protected. The door makes each client's noisy gradient from the rows'."""

    unit = "example"
    declaration = Declaration(steps_after_noise=True)

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            raise InputError(
                "With privacy.unit=example, `participation` picks the rows. Leave "
                "strategy.batch_size out, and give the batch of all clients together as "
                "participation.per_round."
            )

    def train(self, request: Request, cohort: Cohort) -> Reply:
        if not self.site.private:  # only the noise's stage calls `after_noise`
            raise InputError(f"{type(self).__name__} is for private runs. Add privacy=gaussian.")
        return Reply(updates=self.trainer.row_terms(request["parameters"], cohort)[0])

    def numbers_per_client(self, request: Request) -> int:
        return numbers_per_row(self, request)

    def after_noise(self, gradients: np.ndarray, cohort: Cohort) -> Reply:
        return self._stepped(gradients, np.zeros(len(cohort)), cohort)
