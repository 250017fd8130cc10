"""A node's side of the door. Senders wrap each other, as their aggregators do."""

from abc import ABC, abstractmethod

from fedsim.protocol.cohort import Cohort
from fedsim.protocol.messages import Reply, Request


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
