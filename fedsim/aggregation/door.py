"""The one door through which a client's reply leaves its node, and reaches the strategy.

    on a node       a chunk's terms → `each` → their sum → `check` → `seal` →
    on the server   → the total of the nodes → `open` → the strategy

Each side has a flat list of stages, in the order of `Step`. With none, sums pass as they are.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from operator import attrgetter
from typing import ClassVar, Self

import numpy as np
from flwr.app import Message

from fedsim.base.errors import InputError, RunError
from fedsim.protocol.channel import Channel
from fedsim.protocol.messages import Reply, Request, merge, pack_narrow, summing_type
from fedsim.protocol.state import Cohort

ATTEMPTS = 3
ATTEMPTS_IN_A_ROUND = 30  # where clients also drop out by chance


@dataclass(frozen=True)
class Query:
    """A request, and whom it is put to."""

    request: Request
    clients: np.ndarray  # in ascending order
    round: int = 0
    is_round: bool = False  # one of the run's rounds, and not a question beside them
    needs_all: bool = False  # absent clients are asked again, and then the run stops
    to_all_nodes: bool = False  # a node that hosts none of the clients is asked too
    # Those of some clients that a simulation lets through, at an attempt counted from 0.
    reachable: Callable[[np.ndarray, int], np.ndarray] = lambda clients, attempt: clients

    @cached_property
    def first_asked(self) -> np.ndarray:
        return self.reachable(self.clients, 0)


class Step(IntEnum):
    """The order of the stages on a node. The server opens a total in the reverse order."""

    ATTACK = 0
    COMPRESS = 1  # or any other change to a unit's part, which then can't undo its bound
    CLIP = 2
    NOISE = 3
    RULES = 4
    MASK = 5


class Stage:
    """It overrides the hooks that it needs. All of them are called for every phase."""

    step: ClassVar[Step]
    protects = False  # whether it adds secret noise, so that nothing without noise should be asked
    takes_updates = False  # whether a method must hand over each client's, and not their sum

    # On a node:

    def clips(self, phase: str) -> bool:
        """Whether it bounds each unit's part of that phase's sums."""
        return False

    def each(self, request: Request, reply: Reply, chunk: Cohort) -> Reply:
        """Given the terms, with a row for each unit of the chunk: a client, or a row."""
        return reply

    def check(self, request: Request, total: Reply, cohort: Cohort) -> None:
        """It may refuse the node's exact total, before any noise is drawn or charged for."""

    def seal(self, request: Request, reply: Reply, cohort: Cohort) -> Reply:
        """Given the node's total, as the stages before it left it. `cohort` is those asked."""
        return reply

    # On the server:

    def prepare(self, query: Query) -> Query:
        return query

    def open(self, query: Query, reply: Reply) -> Reply:
        """Given the total of all the nodes."""
        return reply

    def attendance(self, counts: dict[str, int]) -> dict[str, int]:
        """Those of the counts of clients that may be logged."""
        return counts


class Door:
    """A node's side."""

    def __init__(self, *stages: Stage) -> None:
        self.stages = sorted(stages, key=attrgetter("step"))
        self.protects = any(stage.protects for stage in stages)
        self.takes_updates = any(stage.takes_updates for stage in stages)
        self.steps = {stage.step for stage in stages}
        self._term_types: dict[str, np.dtype] = {}  # since the latest seal

    def clips(self, phase: str) -> bool:
        return any(stage.clips(phase) for stage in self.stages)

    def each(self, request: Request, reply: Reply, chunk: Cohort) -> Reply:
        """A chunk's reply, with its terms summed, and all the state that is to be kept."""
        state = reply.state
        for stage in self.stages:
            reply = stage.each(request, reply, chunk)
            state = state | reply.state
        terms = {name: np.asarray(rows) for name, rows in reply.terms.items()}
        for name, rows in terms.items():
            if rows.shape[:1] != chunk.ids.shape:
                raise InputError(
                    f"The reply's {name} has shape {rows.shape}, but needs a row for each of the "
                    f"cohort's {len(chunk.ids):,} members. Give them apart, as fedsim sums them."
                )
        if reply.weights is None:
            self._term_types |= {name: rows.dtype for name, rows in terms.items()}
            totals = {name: rows.sum(0, summing_type(rows.dtype)) for name, rows in terms.items()}
        else:
            weights = np.asarray(reply.weights, np.float32)
            totals = {name: np.tensordot(weights, rows, 1) for name, rows in terms.items()}
        return Reply(reply.sums | totals, reply.rows, state=state, clients=chunk.ids)

    def seal(self, request: Request, total: Reply, cohort: Cohort) -> Reply:
        """All that leaves the node, given the total of its chunks."""
        types, self._term_types, reply = self._term_types, {}, total
        for stage in self.stages:
            stage.check(request, total, cohort)
        for stage in self.stages:
            reply = stage.seal(request, reply, cohort)
        # Noise or a mask makes another array, which is sent as it is.
        plain = {name for name, value in reply.sums.items() if value is total.sums.get(name)}
        types = {name: dtype for name, dtype in types.items() if name in plain}
        return replace(reply, sums=pack_narrow(reply.sums, types))


class Aggregator(ABC):
    """The server's side. It has one query open: `messages`, `send` and `combine` follow in turn."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self.send = channel, channel.send
        self.stages: list[Stage] = []
        self.phases: set[str] = set()  # all that were asked

    @property
    def protects(self) -> bool:
        return any(stage.protects for stage in self.stages)

    def with_stage(self, stage: Stage) -> Self:
        other = copy(self)
        other.stages = sorted([*self.stages, stage], key=attrgetter("step"))
        return other

    def ask(self, query: Query) -> Reply:
        return self.combine(self.send(self.messages(query)))

    def messages(self, query: Query) -> list[Message]:
        for stage in self.stages:
            query = stage.prepare(query)
        self._query = query
        self.phases.add(query.request.phase)
        return self._messages(query)

    def combine(self, replies: Iterable[Message]) -> Reply:
        """One reply for all the clients that answered. No stage sees one node's."""
        reply = self._total(replies)
        for stage in reversed(self.stages):
            reply = stage.open(self._query, reply)
        return reply

    def attendance(self, reply: Reply) -> dict[str, int]:
        """What may be logged of who gave the latest reply."""
        counts = {
            "clients": len(reply.clients),
            "dropped": len(self._query.clients) - len(reply.clients),
            "non_finite": int(reply.sums.get("non_finite", 0)),
        }
        for stage in self.stages:
            counts = stage.attendance(counts)
        return counts

    @abstractmethod
    def _messages(self, query: Query) -> list[Message]: ...

    @abstractmethod
    def _total(self, replies: Iterable[Message]) -> Reply: ...


class Plain(Aggregator):
    """It adds up replies that have no masks."""

    def _messages(self, query: Query) -> list[Message]:
        return self._channel.messages(
            query.request, query.first_asked, query.round, query.to_all_nodes
        )

    def _total(self, replies: Iterable[Message]) -> Reply:
        answers = self._channel.accept(replies)
        return merge(self._completed(list(answers)) if self._query.needs_all else answers)

    def _completed(self, answers: list[Reply]) -> list[Reply]:
        query, channel = self._query, self._channel
        attempts = ATTEMPTS_IN_A_ROUND if query.is_round else ATTEMPTS
        for attempt in range(1, attempts):
            if not len(absent := _absent(query, answers)):
                break
            again = channel.messages(query.request, query.reachable(absent, attempt), query.round)
            answers += channel.accept(channel.send(again))
        if count := len(_absent(query, answers)):
            raise _incomplete(query, count, attempts)
        # A resume must pool the columns' statistics to the same bits, whichever node was late.
        return answers if query.is_round else sorted(answers, key=lambda reply: reply.clients[0])


def _absent(query: Query, answers: list[Reply]) -> np.ndarray:
    answered = [reply.clients for reply in answers]
    if sum(map(len, answered)) == len(query.clients):
        return query.clients[:0]
    return np.setdiff1d(query.clients, np.concatenate([query.clients[:0], *answered]))


def _incomplete(query: Query, absentees: int, attempts: int) -> RunError:
    if query.is_round:
        return RunError(
            f"This method needs every client, but in round {query.round}, {absentees:,} did not "
            f"answer in {attempts} attempts. Lower participation.dropout, or bring their sites "
            "back and resume."
        )
    return RunError(
        f"{absentees:,} clients did not answer '{query.request.phase}' in {attempts} attempts. "
        "This step needs them all. Once they are back, `fedsim resume` continues the run."
    )
