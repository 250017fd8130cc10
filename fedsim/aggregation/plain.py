"""The two sides of the door, and sums that pass it as they are."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from flwr.app import Message

from fedsim.base.errors import RunError
from fedsim.protocol.channel import Channel
from fedsim.protocol.messages import Reply, Request, merge, summing_type
from fedsim.protocol.state import Cohort

# -- The server's side of the door. Aggregators wrap each other, as in Private(Plain(channel)).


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


class Aggregator(ABC):
    """It has one query open at a time: `messages`, `send` and `combine` follow each other."""

    protects = False  # whether its noise is secret, so that nothing without noise should be asked

    @abstractmethod
    def messages(self, query: Query) -> list[Message]: ...

    @abstractmethod
    def send(self, messages: Iterable[Message]) -> Iterable[Message]: ...

    @abstractmethod
    def combine(self, replies: Iterable[Message]) -> Reply:
        """One reply for all the clients that answered."""

    @abstractmethod
    def attendance(self, reply: Reply) -> dict[str, int]:
        """What may be logged of who gave the latest reply."""

    def ask(self, query: Query) -> Reply:
        return self.combine(self.send(self.messages(query)))


# -- A node's side of the door. Senders wrap each other, as their aggregators do.


class Sender(ABC):
    protects = False  # whether its sums get secret noise

    def open(self, request: Request) -> None:  # noqa: B027
        """Told of each request before its chunks. A sender around another passes it on."""

    @abstractmethod
    def reduce(self, phase: str, reply: Reply, chunk: Cohort) -> Reply:
        """A chunk's reply with its terms summed. The chunk's members are clients, or rows."""

    @abstractmethod
    def seal(self, request: Request, reply: Reply, cohort: Cohort) -> Reply:
        """What leaves the node, given the total of its chunks. `cohort` is the clients asked."""

    @abstractmethod
    def clips(self, phase: str) -> bool:
        """Whether it bounds each unit's part of that phase's sums."""


# -- Sums as they are. No other code sees one node's reply.

ATTEMPTS = 3
ATTEMPTS_IN_A_ROUND = 30  # where clients also drop out by chance


class PlainSender(Sender):
    def reduce(self, phase: str, reply: Reply, chunk: Cohort) -> Reply:
        terms = {name: np.asarray(rows) for name, rows in reply.terms.items()}
        totals = {name: rows.sum(0, summing_type(rows.dtype)) for name, rows in terms.items()}
        return Reply(reply.sums | totals, reply.rows, clients=chunk.ids)

    def seal(self, request: Request, reply: Reply, cohort: Cohort) -> Reply:
        return reply

    def clips(self, phase: str) -> bool:
        return False


class Plain(Aggregator):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.phases: set[str] = set()  # all that were asked

    def messages(self, query: Query) -> list[Message]:
        self._query = query
        self.phases.add(query.request.phase)
        return self._channel.messages(
            query.request, query.first_asked, query.round, query.to_all_nodes
        )

    def send(self, messages: Iterable[Message]) -> Iterable[Message]:
        return self._channel.send(messages)

    def combine(self, replies: Iterable[Message]) -> Reply:
        answers = self._channel.accept(replies)
        return merge(self._completed(list(answers)) if self._query.needs_all else answers)

    def attendance(self, reply: Reply) -> dict[str, int]:
        return {
            "clients": len(reply.clients),
            "dropped": len(self._query.clients) - len(reply.clients),
            "non_finite": int(reply.sums.get("non_finite", 0)),
        }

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
