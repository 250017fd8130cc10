"""The server's part in a privacy plan. All that passes is released under it, refused, or listed."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from flwr.app import Message

from fedsim.aggregation.aggregator import Aggregator, Query
from fedsim.aggregation.private_sender import DIAGNOSTICS, SHARES
from fedsim.aggregation.uncovered import Uncovered
from fedsim.base.arrays import Arrays
from fedsim.base.errors import RunError
from fedsim.models.model import Model
from fedsim.participation import Schedule
from fedsim.privacy.adaptive import AdaptiveNorm
from fedsim.privacy.form import NORM, RELEASED, SCALES, SCORES, UPDATE
from fedsim.privacy.ledger import Spend
from fedsim.privacy.mechanism import SERVER, Mechanism
from fedsim.protocol.messages import EXPORT, RELEASE, SCORE, Reply, is_for_node

RELEASES = "releases."  # in a checkpoint, before the name of a phase


class Private(Aggregator):
    def __init__(
        self,
        inner: Aggregator,
        mechanism: Mechanism,
        uncovered: Uncovered,
        model: Model,
        sizes: np.ndarray,
        cohort: Schedule,
    ) -> None:
        """`sizes` are the training rows of each client that has any; `cohort` follows the plan."""
        self._inner, self._model, self._sizes = inner, model, sizes
        self._cohort = cohort
        self.plan, self.mechanism, self.uncovered = mechanism.plan, mechanism, uncovered
        self.protects = self.plan.protects
        self.spend = Spend.of_clients(self.plan, len(sizes))
        self._released = {statistic.phase: 0 for statistic in self.plan.statistics}
        adapts = self.plan.update is not None and self.plan.update.adaptive
        self._norm = AdaptiveNorm(self.plan, len(sizes)) if adapts else None

    def messages(self, query: Query) -> list[Message]:
        request, phase = query.request, query.request.phase
        if not self.plan.bounds(phase):
            self.pass_without_noise(phase, query.is_round)
        if self.plan.has_update(phase):
            if not query.is_round:
                raise RunError(f"Under privacy, `{phase}` can be asked only in a round.")
            if self.plan.secret_cohorts and not np.array_equal(
                query.clients, self._cohort(query.round)
            ):
                raise RunError(
                    "The privacy plan counts on secret sampling, but the strategy picks its own "
                    "cohort. Leave that to fedsim, or use participation=cyclic."
                )
            self.spend.charge(query.first_asked, query.round)
            if self._norm:  # as an array: options tell a cluster's kinds of request apart
                arrays = request.arrays | {NORM: np.array(self._norm.value)}
                request = replace(request, arrays=arrays)
                query = replace(query, request=request)
        if phase in self._released:
            self.mechanism.check_release(phase, self._released[phase] + 1)
            self._released[phase] += 1
            options = request.options | {RELEASE: self._released[phase]}
            query = replace(query, request=replace(request, options=options))
        if self.plan.guarantee.distributed and self.plan.bounds(phase):
            query = replace(query, to_all_nodes=True)
        self._query = query
        return self._inner.messages(query)

    def send(self, messages: Iterable[Message]) -> Iterable[Message]:
        return self._inner.send(messages)

    def combine(self, replies: Iterable[Message]) -> Reply:
        reply, request = self._inner.combine(replies), self._query.request
        if self.plan.bounds(request.phase):
            return self._release(reply)
        if request.phase == EXPORT:
            for name in sorted({*reply.sums, *reply.rows} - {"personal", "num-examples"}):
                self.uncovered.add_sum(EXPORT, name)
        if request.phase == EXPORT and "personal" in reply.rows:
            given = request.rows.get("personal")  # the server made these from what was released
            if given is None or not np.array_equal(given[reply.clients], reply["personal"]):
                self.uncovered.add_own_models()
        return reply

    def attendance(self, reply: Reply) -> dict[str, int]:
        if self.plan.secret_cohorts:
            return {}
        counts = self._inner.attendance(reply)
        return {name: counts[name] for name in ("clients", "dropped")}

    def pass_without_noise(self, phase: str, is_round: bool = False) -> None:
        """Lists the phase as not covered, or refuses it."""
        if is_round:
            raise RunError(
                "Under privacy, a round's request must have the phase `train`, or one with a "
                f"declared Statistic, and not '{phase}'."
            )
        if is_for_node(phase) or (phase in (SCORE, EXPORT) and not self.uncovered.refuses):
            return
        if any(each.phase not in (SCALES, SCORES) for each in self.plan.statistics):
            raise RunError(
                f"The strategy asks for '{phase}' outside its privacy plan. Declare a Statistic "
                "for that phase in the PrivateForm, and ask for it no earlier than `initial_state`."
            )
        self.uncovered.add_phase(phase)

    def snapshot(self) -> Arrays:
        numbers = {RELEASES + phase: np.array(count) for phase, count in self._released.items()}
        return self.spend.snapshot() | numbers | (self._norm.snapshot() if self._norm else {})

    def restore(self, snapshot: Arrays) -> None:
        self.spend.restore(snapshot)
        if self._norm:
            self._norm.restore(snapshot)
        self._released = {phase: int(snapshot[RELEASES + phase]) for phase in self._released}

    def _release(self, reply: Reply) -> Reply:
        """What the strategy gets in place of the reply, also when nobody answered."""
        plan, query, phase = self.plan, self._query, self._query.request.phase
        central, bounds = plan.guarantee.trust == "central", plan.bounds(phase)
        if plan.guarantee.distributed:
            self._require_all_shares(reply)
        if any(each.phase == phase and each.name not in reply.sums for each in plan.statistics):
            return Reply()  # no unit took part, which is public where there are statistics
        sums = {name: reply[name] for name in (*bounds, *DIAGNOSTICS) if name in reply.sums}
        for name in sums.keys() - bounds:
            self.uncovered.add_sum(phase, name)
        if central:
            number = self._released.get(phase)
            sums |= self.mechanism.statistics(phase, sums, number, reply.clients, [SERVER])
        if plan.has_update(phase):
            total = (
                sums[UPDATE]
                if UPDATE in sums
                else np.zeros(self._model.trainable + bool(self._norm))
            )
            if central:
                steps = {SERVER: query.round - 1}
                total = self.mechanism.update(total, query.round, reply.clients, steps)
            if self._norm:
                sums |= {NORM: self._norm.value, RELEASED: total}
                total = self._norm.take(total, query.round)
            buffers = self._model.size - self._model.trainable  # never sent, so they don't change
            total = np.require(total, np.float32, "W")
            sums[UPDATE] = np.pad(total, (0, buffers)) if buffers else total
        sums.setdefault("weight", self._weight())
        return Reply(sums, clients=reply.clients[:0] if plan.secret_cohorts else reply.clients)

    def _require_all_shares(self, reply: Reply) -> None:
        shares, sites = round(reply.sums.get(SHARES, 0)), self.plan.guarantee.sites
        if shares != sites:
            raise RunError(
                f"The sum for '{self._query.request.phase}' holds the noise of {shares:,} sites, "
                f"and not of all {sites:,}, so it can't be used. Once every site is back, "
                "`fedsim resume` continues the run."
            )

    def _weight(self) -> float:
        """The number of units that were asked, or expected. It never depends on their data."""
        query, by_row = self._query, self.plan.guarantee.unit == "example"
        if self.plan.takes_turns(query.request.phase, query.is_round):
            return self.plan.turns.divisor
        trained = query.clients[query.clients < len(self._sizes)]  # others are only scored
        return float(self._sizes[trained].sum() if by_row else len(query.clients))
