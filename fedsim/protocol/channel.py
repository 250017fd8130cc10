"""The server's line to the clients: a Request goes out as Messages, and one Reply comes back."""

import secrets
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedsim.base.errors import RunError
from fedsim.protocol.messages import (
    CHANGED,
    ErrorCode,
    Reply,
    Request,
    from_record,
    join_rows,
    merge,
    split_rows,
    to_record,
)

TIMEOUT = 3600.0  # seconds
ATTEMPTS = 3


class Channel:
    def __init__(self, grid: Grid, bounds: np.ndarray) -> None:
        """The node with the i-th lowest id hosts the clients from bounds[i] up to bounds[i + 1]."""
        self.grid = grid
        self.everyone = np.arange(bounds[-1])
        self._bounds = bounds
        self._nodes = sorted(grid.get_node_ids())
        self._serial = secrets.randbits(62)  # so that none comes again after a resume
        self._asked: dict[int, np.ndarray] = {}
        # By node: the request that made its clients' present state.
        self.accepted = dict.fromkeys(self._nodes, -1)
        self.polled: set[str] = set()  # the phases that were asked outside the rounds
        self.malformed = 0  # replies so far
        self.unanswered = 0  # messages so far
        self.bytes_sent = 0  # in arrays, by clients, as if each were on a node of its own

    def messages(self, request: Request, clients: np.ndarray, round_: int) -> list[Message]:
        """One message for each node that hosts any of `clients`, which are in ascending order."""
        self._serial += 1
        cuts = np.searchsorted(clients, self._bounds)
        hosts = np.flatnonzero(np.diff(cuts))
        self._asked = {self._nodes[i]: clients[cuts[i] : cuts[i + 1]] for i in hosts}
        shared = to_record(request.arrays)
        options: dict[str, Any] = request.options | {"phase": request.phase, "server-round": round_}
        messages = []
        for node, ids in self._asked.items():
            rows = {name: array[ids] for name, array in request.rows.items()}
            arrays = to_record(join_rows({}, rows | {"id": ids}))
            arrays.update(shared)
            serials = {"request": self._serial, "accepted": self.accepted[node]}
            content = RecordDict({"arrays": arrays, "config": ConfigRecord(options | serials)})
            messages.append(Message(content, node, MessageType.TRAIN))
        return messages

    def send(self, messages: Iterable[Message]) -> Iterable[Message]:
        replies = list(self.grid.send_and_receive(list(messages), timeout=TIMEOUT))
        codes = [reply.error.code for reply in replies if reply.has_error()]
        self.malformed += codes.count(ErrorCode.MALFORMED)
        self.unanswered += len(codes) - codes.count(ErrorCode.MALFORMED)
        return replies

    def accept(self, replies: Iterable[Message]) -> Iterator[Reply]:
        """The replies to the latest messages, in a fixed order. Errors are left out."""
        answered = {r.metadata.src_node_id: r.content for r in replies if not r.has_error()}
        for node, clients in self._asked.items():
            if node in answered:
                numbers = dict(answered[node]["metrics"])
                if numbers.pop(CHANGED, 0):
                    self.accepted[node] = self._serial
                sums, rows = split_rows(from_record(answered[node].array_records["arrays"]))
                own = sum(array.nbytes for array in sums.values())
                self.bytes_sent += own * len(clients) + sum(a.nbytes for a in rows.values())
                yield Reply(sums | numbers, rows, clients=clients)

    def poll(self, request: Request, clients: np.ndarray, round_: int = 0) -> list[Reply]:
        """The replies of the nodes that answer at the first time of asking."""
        self.polled.add(request.phase)
        messages = self.messages(request, clients, round_)
        return list(self.accept(self.send(messages))) if messages else []

    def ask_nodes(self, request: Request, clients: np.ndarray, round_: int = 0) -> list[Reply]:
        """Each node's reply. Nodes that fail are asked again, and then the run stops."""
        replies: list[Reply] = []
        for _ in range(ATTEMPTS):
            answered = self.poll(request, clients, round_)
            replies += answered
            if len(answered) == len(self._asked):
                return sorted(replies, key=lambda reply: reply.clients[0])
            clients = np.setdiff1d(clients, merge(answered).clients)
        raise RunError(
            f"{len(clients):,} clients did not answer '{request.phase}' in {ATTEMPTS} attempts. "
            "This step needs them all. Once they are back, `fedsim resume` continues the run."
        )
