"""The stages of a privacy plan. All that passes is released under it, refused, or listed.

A method only hands over its terms. They are clipped here, and all else is withheld, so that no
mistake in a method can send more than the plan accounts for.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedsim.aggregation.door import Query, Stage, Step
from fedsim.base import files
from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, RunError
from fedsim.models.model import Model
from fedsim.participation import Schedule
from fedsim.privacy import adaptive, clipping
from fedsim.privacy.adaptive import AdaptiveNorm
from fedsim.privacy.mechanism import SERVER, Mechanism, Spend
from fedsim.privacy.plan import Plan
from fedsim.privacy.settings import NORM, RELEASED, SCALES, SCORES, TRAIN, UPDATE
from fedsim.protocol.messages import EXPORT, RELEASE, SCORE, Reply, Request, is_for_node
from fedsim.protocol.state import Cohort

# Sums that pass without noise, where the noise protects nobody anyway.
DIAGNOSTICS = ("clipped", "shortened")
SHARES = "noise-shares"  # under distributed trust: how many sites' noise a sum holds
RELEASES = "releases."  # in a checkpoint, before the name of a phase

AfterNoise = Callable[[np.ndarray, Cohort], Reply]  # given the clients' noisy mean gradients


class Protection(NamedTuple):
    """What a node keeps for a plan."""

    mechanism: Mechanism
    spend: Spend


class Clip(Stage):
    """It sums the plan's terms, each unit's within its bound, and withholds all else."""

    step = Step.CLIP

    def __init__(self, plan: Plan, model: Model) -> None:
        self._plan, self._trainable, self._size = plan, model.trainable, model.size

    def clips(self, phase: str) -> bool:
        return bool(self._plan.bounds(phase))

    def each(self, request: Request, reply: Reply, chunk: Cohort) -> Reply:
        phase, bounds = request.phase, self._plan.bounds(request.phase)
        # Outside the plan's phases `updates` is a sum like any other, which the server lists.
        if uncovered := reply.terms.keys() - (bounds or {UPDATE}):
            name = min(uncovered)
            raise RunError(
                f"The clients' '{phase}' gives the term '{name}', which the privacy plan doesn't "
                f"cover. Declare it in the PrivateForm, as Statistic('{phase}', '{name}', ...)."
            )
        if not bounds:
            return reply
        sums = {n: self._bounded(request, n, reply.terms.get(n), len(chunk)) for n in bounds}
        return Reply(_diagnostics(self._plan, reply) | sums)

    def _bounded(self, request: Request, name: str, terms: Any, units: int) -> Any:
        phase = request.phase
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
            if self._plan.update.adaptive:
                norm = adaptive.checked_norm(request.arrays.get(NORM))
                return adaptive.bounded_sum(terms, norm, self._plan.update.clip)
        flat = terms if len(terms.shape) == 2 else terms.reshape(units, -1)
        return clipping.bounded_sum(flat, self._plan.bounds(phase)[name]).reshape(terms.shape[1:])


class Noise(Stage):
    """It charges the node's clients, and adds their noise unless the server is trusted to."""

    step = Step.NOISE

    def __init__(self, protection: Protection, model: Model, first: int) -> None:
        """`first` is the number of the node's first client."""
        self.mechanism, self.spend = protection
        self._plan, self._trainable, self._first = self.mechanism.plan, model.trainable, first
        self.protects = self._plan.protects

    def seal(self, request: Request, reply: Reply, cohort: Cohort) -> Reply:
        plan, phase, sums = self._plan, request.phase, dict(reply.sums)
        adds_noise, owners = plan.guarantee.trust != "central", cohort.ids.tolist()
        if plan.guarantee.distributed and plan.bounds(phase):
            self._require_units(phase, reply, cohort)
            owners, sums[SHARES] = [self._first], self.mechanism.shares
        if plan.has_update(phase):
            self.spend.charge(cohort.index, cohort.round)
            if UPDATE not in sums:
                sums[UPDATE] = _no_update(plan, self._trainable)
            if adds_noise:
                sums[UPDATE] = self._noisy_update(sums[UPDATE], cohort)
        if adds_noise:
            number = request.options.get(RELEASE)
            sums |= self.mechanism.statistics(phase, sums, number, cohort.ids, owners)
        return Reply(sums, reply.rows)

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

    def _noisy_update(self, total: np.ndarray, cohort: Cohort) -> np.ndarray:
        steps = np.full(len(cohort), cohort.round)
        if self._plan.own_releases:
            steps = self.spend.counts[cohort.index]
        by_owner = dict(zip(cohort.ids.tolist(), (steps - 1).tolist(), strict=True))
        if self._plan.guarantee.distributed:  # one stream, whoever takes part
            by_owner = {self._first: cohort.round - 1}
        return self.mechanism.update(total, cohort.round, cohort.ids, by_owner)


class ClipByClient(Clip):
    """Where rows are protected, and a method works on each client's gradient: a sum for each."""

    def each(self, request: Request, reply: Reply, chunk: Cohort) -> Reply:
        if request.phase != TRAIN:
            return super().each(request, reply, chunk)
        if reply.state or reply.terms.keys() != {UPDATE} or len(reply.terms[UPDATE]) != len(chunk):
            raise RunError("Before the noise, `train` must give each row's `updates`, and no more.")
        # A row's id begins with its client's, and a client's rows are neighbours.
        owners = chunk.ids >> 32
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        sums: dict[str, np.ndarray] = {}
        for owner, start, end in zip(owners[starts], starts, [*starts[1:], None], strict=True):
            rows = reply.terms[UPDATE][start:end]
            total = self._bounded(request, UPDATE, rows, len(rows))
            sums[_name(owner)] = sums.get(_name(owner), 0) + total
        return Reply(sums)


class NoiseByClient(Noise):
    """Each of those sums gets its client's own noise, and only then does the method see it.

    So the method's state, and all that it sends, are post-processing of the noisy sums.
    """

    def __init__(
        self,
        protection: Protection,
        model: Model,
        first: int,
        after_noise: AfterNoise,
        total_rows: int,
    ) -> None:
        super().__init__(protection, model, first)
        plan = self._plan
        # A site gets the plan from the server, so it is checked here too.
        fixed_clip = plan.update is not None and not plan.update.adaptive
        local = (plan.guarantee.unit, plan.guarantee.trust) == ("example", "local")
        if not (fixed_clip and local and plan.bounds(TRAIN).keys() == {UPDATE}):
            raise RunError(
                "This method's clients work on their noisy gradients, so its privacy plan must "
                "protect rows under local trust, with a fixed clip and no statistic in `train`."
            )
        self.after_noise, self._rate = after_noise, plan.schedule.divisor / total_rows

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
            sums |= _diagnostics(self._plan, stepped)
        return Reply(sums)

    def _noisy_means(self, reply: Reply, cohort: Cohort) -> np.ndarray:
        """A client with no row in the batch adds its noise all the same."""
        nothing = np.zeros(self._trainable)
        totals = [reply.sums.get(_name(client), nothing) for client in cohort.ids]
        noisy = self.mechanism.own_updates(totals, cohort.round, cohort.ids)
        # The true batch size would tell of the sampling.
        expected = self._rate * np.maximum(cohort.sizes, 1)
        return noisy / expected.astype(noisy.dtype)[:, None]


class Uncovered:
    """What passes without noise. A rehearsal lists it, and a release refuses it.

    Each item is on disk before it is used, so that no kill or resume shortens the list.
    """

    def __init__(self, path: Path, refuses: bool = False) -> None:
        self._path, self.refuses = path, refuses
        self.items: list[str] = []
        if path.exists():
            try:
                stored = json.loads(path.read_bytes())
                files.check_format(stored, path)
                self.items = list(stored["items"])
            except (json.JSONDecodeError, UnicodeError, KeyError):
                raise InputError(f"{path} is damaged. {files.RESTORE}") from None

    def begin(self, unrecorded: bool) -> None:
        """`unrecorded` says that, without the file, the strategy may have asked anything so far."""
        if self._path.exists():
            return
        if unrecorded and not self.refuses:
            self.items.append("whatever the strategy asked outside the rounds before this resume")
        self._store()

    def add_phase(self, phase: str) -> None:
        self._add(f"the clients' answers to '{phase}', which the strategy asks for without noise")

    def add_sum(self, phase: str, name: str) -> None:
        self._add(f"the sum '{name}' in the clients' answers to '{phase}', which has no noise")

    def add_own_models(self) -> None:
        self._add(
            "the clients' own models, which have no noise: under personal/ in model.safetensors, "
            "and in any coefficients.csv"
        )

    def _add(self, item: str) -> None:
        if self.refuses:
            raise RunError(
                f"A private release can't use {item}. Declare a Statistic for that in the "
                "PrivateForm, or rehearse with privacy.noise_source=seed."
            )
        if item not in self.items:
            self.items.append(item)
            self._store()

    def _store(self) -> None:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        files.write_text(self._path, json.dumps({"format": files.FORMAT, "items": self.items}))


class Private(Stage):
    """On the server. It counts the releases, and adds the noise under central trust."""

    step = Step.NOISE

    def __init__(
        self,
        mechanism: Mechanism,
        uncovered: Uncovered,
        model: Model,
        sizes: np.ndarray,
        cohort: Schedule,
    ) -> None:
        """`sizes` are the training rows of each client that has any; `cohort` follows the plan."""
        self._model, self._sizes, self._cohort = model, sizes, cohort
        self.plan, self.mechanism, self.uncovered = mechanism.plan, mechanism, uncovered
        self.protects = self.plan.protects
        self.spend = Spend.of_clients(self.plan, len(sizes))
        self._released = {statistic.phase: 0 for statistic in self.plan.statistics}
        self._norm = AdaptiveNorm(self.plan, len(sizes)) if _adapts(self.plan) else None

    def prepare(self, query: Query) -> Query:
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
        return query

    def open(self, query: Query, reply: Reply) -> Reply:
        if self.plan.bounds(query.request.phase):
            return self._release(reply)
        if query.request.phase == EXPORT:
            self._list_exported(query.request, reply)
        return reply

    def attendance(self, counts: dict[str, int]) -> dict[str, int]:
        return {} if self.plan.secret_cohorts else {n: counts[n] for n in ("clients", "dropped")}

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

    def _list_exported(self, request: Request, reply: Reply) -> None:
        for name in sorted({*reply.sums, *reply.rows} - {"personal", "num-examples"}):
            self.uncovered.add_sum(EXPORT, name)
        if "personal" in reply.rows:
            given = request.rows.get("personal")  # the server made these from what was released
            if given is None or not np.array_equal(given[reply.clients], reply["personal"]):
                self.uncovered.add_own_models()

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
            total = sums[UPDATE] if UPDATE in sums else _no_update(plan, self._model.trainable)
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
        is_secret = plan.secret_cohorts and phase != SCORES  # which everyone is asked for
        return Reply(sums, clients=reply.clients[:0] if is_secret else reply.clients)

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
            return self.plan.schedule.divisor
        trained = query.clients[query.clients < len(self._sizes)]  # others are only scored
        return float(self._sizes[trained].sum() if by_row else len(query.clients))


def _adapts(plan: Plan) -> bool:
    return plan.update is not None and plan.update.adaptive


def _no_update(plan: Plan, trainable: int) -> np.ndarray:
    """The sum over nobody. An adaptive clip's statistic is one more number."""
    return np.zeros(trainable + _adapts(plan))


def _diagnostics(plan: Plan, reply: Reply) -> dict[str, Any]:
    if plan.protects or plan.secret_cohorts:
        return {}
    return {name: reply[name] for name in DIAGNOSTICS if name in reply.sums}


def _name(client: int) -> str:
    return f"{UPDATE} of {client}"
