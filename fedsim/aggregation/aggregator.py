"""The server's side of the door. Aggregators wrap each other, as in Private(Plain(channel))."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from flwr.app import Message

from fedsim.protocol.messages import Reply, Request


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
