"""The units that an audit attacks, and what its attacker sees of them.

Each canary is far above the bounds, along a coordinate of its own.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from flwr.app import Message

from fedsim.aggregation.door import Plain, Query, Stage, Step
from fedsim.aggregation.private import AfterNoise
from fedsim.base.errors import InputError
from fedsim.config.checking import check
from fedsim.config.config import Config
from fedsim.data.partition import Natural
from fedsim.data.source import DataSettings, Source
from fedsim.method.federation import Federation
from fedsim.models.settings import ModelSettings
from fedsim.participation import Partial
from fedsim.privacy import clipping
from fedsim.privacy.plan import Plan, StatisticNoise
from fedsim.privacy.settings import RELEASED, UPDATE
from fedsim.protocol.messages import Reply, Request, from_record
from fedsim.protocol.state import Cohort
from fedsim.runtimes.local import LocalRuntime

CANARIES = 200  # in one run, about
LOUDNESS = 1e6  # a canary's target, in clip norms


@dataclass(kw_only=True)
class Canaries(DataSettings):
    """Canary i has x = e_i and y = signs[i] · height. As many coordinates again have none."""

    signs: np.ndarray
    height: float
    owners: np.ndarray  # the client of each

    is_published = True

    def load(self) -> Source:
        count, owners = len(self.signs), self.owners
        client = pd.Categorical.from_codes(owners, [str(i) for i in range(owners[-1] + 1)])
        return Source(x=np.eye(count, 2 * count), y=self.signs * self.height, client=client)

    def read_new(self, path: Path, columns: dict[str, bool]) -> Source:
        raise InputError("An audit has nothing to predict.")


def canary_config(tree: dict[str, Any], rate: float) -> Config:
    """The user's method, mechanism, rounds and rate of taking part, on canaries."""
    config = check(tree, is_measuring=True)
    assert config.privacy is not None
    # Scales and scores pass the same door, and canaries have no columns, so scores stand for both.
    scales = config.privacy.scale_share
    evaluated = config.score_share + (0.0 if scales == "auto" else scales)
    config.privacy = replace(config.privacy, scale_share=0, score_share=evaluated)
    sites, privacy = 1, config.privacy
    if privacy.trust == "distributed":  # real nodes, so that the colluders' shares can be taken off
        sites = config.runtime.nodes if config.runtime.nodes > 1 else 2 * privacy.colluders + 2
    per_round = max(1, round(max(CANARIES, 2 * sites) * rate))
    count = round(per_round / rate)
    form, by_row = config.strategy.private_form(), config.strategy.unit == "example"
    if isinstance(config.participation, Partial):
        config.participation = replace(config.participation, per_round=per_round)
    config.data = Canaries(
        signs=np.resize([1.0, -1.0], count),
        height=LOUDNESS * ((form and form.clip) or 1.0),
        owners=np.arange(count) * sites // count if by_row else np.arange(count),
        split="rows",
        split_seed=0,
        test_fraction=0,
        validation_fraction=0,
        scale="none",
        public={},
    )
    config.partition = Natural()
    config.model = ModelSettings(
        "torch.nn.Linear", {"in_features": 2 * count, "out_features": 1, "bias": False}
    )
    # The server is the attacker under local trust, and sees each client's own reply.
    nodes = count if config.privacy.trust == "local" and not by_row else sites
    config.runtime = LocalRuntime(nodes=nodes, state_mb=getattr(config.runtime, "state_mb", 256))
    return config


class Wiretap(Plain):
    """The server, as the attacker. Coordinate i is canary i's, and as many again are nobody's."""

    def __init__(self, federation: Federation, plan: Plan, signs: np.ndarray) -> None:
        super().__init__(federation.channel)
        self.stages, self.plan, self.signs = federation.aggregator.stages, plan, signs
        self.updates = np.zeros((plan.schedule.rounds, 2 * len(signs)))  # each round's release
        self.direction = 0.0  # 1 if the method's updates are steps, and −1 if they are gradients
        # Over the statistics' releases that a canary took part in: Σ value / variance, in bounds.
        self.evidence = np.zeros(2 * len(signs))
        self.took_part = np.zeros(len(signs), bool)
        self._overhears = False

    def overhearing(self, after_noise: AfterNoise) -> AfterNoise:
        """Where clients work on their noisy sums, the attacker is given those, which tell more."""
        self._overhears, rate = True, self.plan.schedule.divisor / len(self.signs)

        def overheard(means: np.ndarray, cohort: Cohort) -> Reply:
            self.updates[cohort.round - 1] += rate * cohort.sizes @ means
            return after_noise(means, cohort)

        return overheard

    def statistics(self, phase: str) -> list[StatisticNoise]:
        return [each for each in self.plan.statistics if each.phase == phase]

    def messages(self, query: Query) -> list[Message]:
        self.true_sums: dict[str, Any] = {}
        self.asked = np.zeros(len(self.signs), bool)
        return super().messages(query)

    def combine(self, replies: Iterable[Message]) -> Reply:
        replies, phase = list(replies), self._query.request.phase
        reply = super().combine(replies)
        if self.plan.has_update(phase) and not self._overhears:
            seen = self._seen(UPDATE, reply, replies)  # under adaptive clipping, a count follows
            self.updates[self._query.round - 1] = seen[: 2 * len(self.signs)]
        for each in self.statistics(phase) if self.asked.any() else ():
            seen = self._seen(each.name, reply, replies) * np.tile(self.asked, 2)
            self.evidence += seen / each.bound / each.noise_multiplier**2
            self.took_part |= self.asked
        return Reply(reply.sums | self.true_sums, reply.rows, clients=reply.clients)

    def _seen(self, name: str, reply: Reply, replies: list[Message]) -> np.ndarray:
        if (guarantee := self.plan.guarantee).distributed:  # the first nodes collude
            honest = [own for own in replies if own.metadata.src_node_id > guarantee.colluders]
            return np.sum([_sent(own, name) for own in honest], axis=0)
        if not self.plan.own_releases:
            return reply[RELEASED if name == UPDATE and RELEASED in reply.sums else name]
        seen = np.zeros(2 * len(self.signs))
        for own in replies:  # the attacker is the server, and each client has a node of its own
            client = own.metadata.src_node_id - 1
            seen[client] = _sent(own, name)[client]
        return seen


def _sent(reply: Message, name: str) -> np.ndarray:
    return from_record(reply.content.array_records["arrays"])[name]


class LoudTerms(Stage):
    """No table makes an arbitrary statistic loud, so its terms are swapped before they are clipped.

    The wiretap puts the true sum back. Canaries' updates come from the method's own client.
    """

    step = Step.COMPRESS

    def __init__(self, tap: Wiretap, first_row: int) -> None:
        self._tap, self._first_row = tap, first_row

    def each(self, request: Request, reply: Reply, chunk: Cohort) -> Reply:
        tap, phase, terms = self._tap, request.phase, dict(reply.terms)
        by_row = tap.plan.guarantee.unit == "example"
        canaries = self._first_row + chunk.starts if by_row else chunk.ids
        own, signs = (np.arange(len(chunk)), canaries), tap.signs[canaries]
        if tap.plan.has_update(phase) and UPDATE in terms and not tap.direction:
            tap.direction = float(np.sign(np.nansum(np.asarray(terms[UPDATE])[own] * signs)))
        for each in tap.statistics(phase):
            if np.shape(true := terms.get(each.name, 0))[:1] == (len(chunk),):  # or it is refused
                total = clipping.bounded_sum(np.reshape(true, (len(chunk), -1)), each.bound)
                total = total.reshape(np.shape(true)[1:])
                tap.true_sums[each.name] = tap.true_sums.get(each.name, 0) + total
                terms[each.name] = np.zeros((len(chunk), 2 * len(tap.signs)))
                terms[each.name][own] = signs * LOUDNESS * each.bound
                tap.asked[canaries] = True
        return Reply(reply.sums, reply.rows, terms=terms)
