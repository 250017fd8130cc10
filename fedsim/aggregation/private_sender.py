"""A node's part in a privacy plan.

A method only hands over its terms. They are clipped here, and all else is withheld, so that no
mistake in a method can send more than the plan accounts for.
"""

from typing import Any

import numpy as np

from fedsim.aggregation.sender import Sender
from fedsim.base.errors import RunError
from fedsim.models.model import Model
from fedsim.privacy import adaptive, clipping
from fedsim.privacy.form import NORM, TRAIN, UPDATE
from fedsim.privacy.ledger import Spend
from fedsim.privacy.mechanism import Mechanism
from fedsim.protocol.cohort import Cohort
from fedsim.protocol.messages import RELEASE, Reply, Request

DIAGNOSTICS = ("clipped",)  # sums that pass without noise, where the noise protects nobody anyway
SHARES = "noise-shares"  # under distributed trust: how many sites' noise a sum holds


class PrivateSender(Sender):
    def __init__(
        self, inner: Sender, mechanism: Mechanism, spend: Spend, model: Model, first: int
    ) -> None:
        """`first` is the number of the node's first client."""
        self._inner, self._plan, self._first = inner, mechanism.plan, first
        self._trainable, self._size = model.trainable, model.size
        self.mechanism, self.spend = mechanism, spend
        self.protects = self._plan.protects
        self._adapts = self._plan.update is not None and self._plan.update.adaptive
        self._named: Any = None  # the open request's norm

    def open(self, request: Request) -> None:
        self._named = request.arrays.get(NORM)
        self._inner.open(request)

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
        adds_noise, owners = plan.guarantee.trust != "central", cohort.ids.tolist()
        if plan.guarantee.distributed and self.clips(phase):
            self._require_units(phase, reply, cohort)
            owners, sums[SHARES] = [self._first], self.mechanism.shares
        if plan.has_update(phase):
            self.spend.charge(cohort.index, cohort.round)
            if UPDATE not in sums:
                sums[UPDATE] = np.zeros(self._trainable + self._adapts)
            if adds_noise:
                sums[UPDATE] = self._noisy_update(sums[UPDATE], cohort)
        if adds_noise:
            number = request.options.get(RELEASE)
            sums |= self.mechanism.statistics(phase, sums, number, cohort.ids, owners)
        return self._inner.seal(request, Reply(sums, reply.rows), cohort)

    def _require_units(self, phase: str, reply: Reply, cohort: Cohort) -> None:
        """Only a unit's term tells a site the shape of a statistic, and so of its noise."""
        all_sites = np.count_nonzero(cohort.sizes) >= self.mechanism.shares
        for each in self._plan.statistics:
            if each.phase == phase and not (all_sites and each.name in reply.sums):
                raise RunError(
                    f"A site has no unit in '{phase}', so it can't add its share of the noise to "
                    f"'{each.name}'. Under privacy.trust=distributed, ask every site for a "
                    "statistic, with participation=all in a round."
                )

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
            if terms.shape[1] > self._trainable:  # buffers are never sent
                terms = np.asarray(terms)[:, : self._trainable]
            if self._adapts:
                norm = adaptive.checked_norm(self._named)
                return adaptive.bounded_sum(terms, norm, self._plan.update.clip)
        flat = terms if len(terms.shape) == 2 else terms.reshape(units, -1)
        return clipping.bounded_sum(flat, self._plan.bounds(phase)[name]).reshape(terms.shape[1:])

    def _noisy_update(self, total: np.ndarray, cohort: Cohort) -> np.ndarray:
        steps = np.full(len(cohort), cohort.round)
        if self._plan.own_releases:
            steps = self.spend.counts[cohort.index]
        by_owner = dict(zip(cohort.ids.tolist(), (steps - 1).tolist(), strict=True))
        if self._plan.guarantee.distributed:  # one stream, whoever takes part
            by_owner = {self._first: cohort.round - 1}
        return self.mechanism.update(total, cohort.round, cohort.ids, by_owner)
