"""A node's part in a plan that protects rows, for a method that works on each client's gradient.

Each client's clipped row gradients are summed, and get that client's own noise. Only then does the
method see them, so its state and all that it sends are post-processing of the noisy sums.
"""

from collections.abc import Callable

import numpy as np

from fedsim.aggregation.private_sender import DIAGNOSTICS, PrivateSender
from fedsim.aggregation.sender import Sender
from fedsim.base.errors import RunError
from fedsim.models.model import Model
from fedsim.privacy.form import TRAIN, UPDATE
from fedsim.privacy.ledger import Spend
from fedsim.privacy.mechanism import Mechanism
from fedsim.protocol.cohort import Cohort
from fedsim.protocol.messages import Reply, Request


class RowSender(PrivateSender):
    def __init__(
        self,
        inner: Sender,
        mechanism: Mechanism,
        spend: Spend,
        model: Model,
        first: int,
        after_noise: Callable[[np.ndarray, Cohort], Reply],
        total_rows: int,
    ) -> None:
        """`after_noise` is given the clients' noisy mean gradients, a row each."""
        super().__init__(inner, mechanism, spend, model, first)
        plan = mechanism.plan
        # A site gets the plan from the server, so it is checked here too.
        fixed_clip = plan.update is not None and not plan.update.adaptive
        local = (plan.guarantee.unit, plan.guarantee.trust) == ("example", "local")
        if not (fixed_clip and local and plan.bounds(TRAIN).keys() == {UPDATE}):
            raise RunError(
                "This method's clients work on their noisy gradients, so its privacy plan must "
                "protect rows under local trust, with a fixed clip and no statistic in `train`."
            )
        self.after_noise, self._rate = after_noise, plan.turns.divisor / total_rows

    def reduce(self, phase: str, reply: Reply, chunk: Cohort) -> Reply:
        if phase != TRAIN:
            return super().reduce(phase, reply, chunk)
        if reply.state or reply.terms.keys() != {UPDATE} or len(reply.terms[UPDATE]) != len(chunk):
            raise RunError("Before the noise, `train` must give each row's `updates`, and no more.")
        # A row's id begins with its client's, and a client's rows are neighbours.
        owners = chunk.ids >> 32
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        sums: dict[str, np.ndarray] = {}
        for owner, start, end in zip(owners[starts], starts, [*starts[1:], None], strict=True):
            rows = reply.terms[UPDATE][start:end]
            total = self._bounded(phase, UPDATE, Reply(updates=rows), len(rows))
            sums[_name(owner)] = sums.get(_name(owner), 0) + total
        return Reply(sums)

    def seal(self, request: Request, reply: Reply, cohort: Cohort) -> Reply:
        if request.phase != TRAIN:
            return super().seal(request, reply, cohort)
        self.spend.charge(cohort.index, cohort.round)
        sums = {UPDATE: np.zeros(self._trainable)}
        if len(cohort):
            stepped = self.after_noise(self._noisy_means(reply, cohort), cohort)
            if stepped.state:
                cohort.states.stage(cohort.index, stepped.state)
            sums[UPDATE] = stepped.terms[UPDATE].sum(axis=0, dtype=np.float64)
            if not (self.protects or self._plan.secret_cohorts):
                sums |= {name: stepped[name] for name in DIAGNOSTICS if name in stepped.sums}
        return self._inner.seal(request, Reply(sums), cohort)

    def _noisy_means(self, reply: Reply, cohort: Cohort) -> np.ndarray:
        """A client with no row in the batch adds its noise all the same."""
        nothing = np.zeros(self._trainable)
        totals = [reply.sums.get(_name(client), nothing) for client in cohort.ids]
        noisy = self.mechanism.own_updates(totals, cohort.round, cohort.ids)
        # The true batch size would tell of the sampling.
        expected = self._rate * np.maximum(cohort.sizes, 1)
        return noisy / expected.astype(noisy.dtype)[:, None]


def _name(client: int) -> str:
    return f"{UPDATE} of {client}"
