"""A node's part in a privacy plan.

A method only hands over its terms. They are clipped here, and all else is withheld, so that no
mistake in a method can send more than the plan accounts for.
"""

from typing import Any

import numpy as np

from fedsim.aggregation.sender import Sender
from fedsim.base.errors import RunError
from fedsim.models.model import Model
from fedsim.privacy import clipping
from fedsim.privacy.form import TRAIN, UPDATE
from fedsim.privacy.ledger import Spend
from fedsim.privacy.mechanism import Mechanism
from fedsim.protocol.cohort import Cohort
from fedsim.protocol.messages import RELEASE, Reply, Request

DIAGNOSTICS = ("clipped",)  # sums that pass without noise, where the noise protects nobody anyway


class PrivateSender(Sender):
    def __init__(self, inner: Sender, mechanism: Mechanism, spend: Spend, model: Model) -> None:
        self._inner, self._plan = inner, mechanism.plan
        self._trainable, self._size = model.trainable, model.size
        self.mechanism, self.spend = mechanism, spend
        self.protects = self._plan.protects

    def clips(self, phase: str) -> bool:
        return bool(self._plan.bounds(phase))

    def reduce(self, phase: str, reply: Reply, chunk: Cohort) -> Reply:
        bounds = self._plan.bounds(phase)
        # Outside the plan's phases `updates` is a sum like any other, which the server lists.
        for name in sorted(reply.terms.keys() - (bounds or {UPDATE})):
            raise RunError(
                f"The clients' '{phase}' gives the term '{name}', which the privacy plan doesn't "
                f"cover. Declare it in the PrivateForm, as Statistic('{phase}', '{name}', ...)."
            )
        if not bounds:
            return self._inner.reduce(phase, reply, chunk)
        sums = {name: self._bounded(phase, name, reply, len(chunk)) for name in bounds}
        if not (self.protects or self._plan.secret_cohorts):
            sums |= {name: reply[name] for name in DIAGNOSTICS if name in reply.sums.keys() - sums}
        return self._inner.reduce(phase, Reply(sums), chunk)

    def seal(self, request: Request, reply: Reply, cohort: Cohort) -> Reply:
        plan, phase, sums = self._plan, request.phase, dict(reply.sums)
        adds_noise = plan.guarantee.trust == "local"
        if plan.has_update(phase):
            self.spend.charge(cohort.index, cohort.round)
            sums.setdefault(UPDATE, np.zeros(self._trainable))
            if adds_noise:
                sums[UPDATE] = self._noisy_update(sums[UPDATE], cohort)
        if adds_noise:
            number, owners = request.options.get(RELEASE), cohort.ids.tolist()
            sums |= self.mechanism.statistics(phase, sums, number, cohort.ids, owners)
        return self._inner.seal(request, Reply(sums, reply.rows), cohort)

    def _bounded(self, phase: str, name: str, reply: Reply, units: int) -> Any:
        terms = reply.terms.get(name)
        if terms is None or np.shape(terms)[:1] != (units,):
            what = "`updates`" if name == UPDATE else f"the term '{name}'"
            raise RunError(f"Under privacy, a client's `{phase}` must give {what}, a row for each.")
        if (phase, name) == (TRAIN, UPDATE) and self._plan.update is not None:
            if terms.shape[1:] not in ((self._trainable,), (self._size,)):
                raise RunError(
                    f"Under privacy, `updates` must have a column for each of the model's "
                    f"{self._size:,} numbers, but it has the shape {terms.shape}. Give anything "
                    "else in `terms`, and declare it in the PrivateForm as a Statistic."
                )
            terms = terms[:, : self._trainable]  # buffers are never sent
        total = clipping.bounded_sum(terms.reshape(units, -1), self._plan.bounds(phase)[name])
        return total.reshape(terms.shape[1:])

    def _noisy_update(self, total: np.ndarray, cohort: Cohort) -> np.ndarray:
        steps = np.full(len(cohort), cohort.round)
        if self._plan.own_releases:
            steps = self.spend.counts[cohort.index]
        by_owner = dict(zip(cohort.ids.tolist(), (steps - 1).tolist(), strict=True))
        return self.mechanism.update(total, cohort.round, cohort.ids, by_owner)
