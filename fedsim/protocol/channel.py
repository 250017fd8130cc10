"""The server's line to the clients: a Request goes out as Messages, and Replies come back."""

import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedsim.protocol import narrow
from fedsim.protocol.messages import (
    CHANGED,
    DESCRIPTION,
    ErrorCode,
    Reply,
    Request,
    from_json_array,
    from_record,
    join_rows,
    split_rows,
    to_record,
)

TIMEOUT = 3600.0  # seconds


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
        self.malformed = 0  # replies so far
        self.unanswered = 0  # messages so far
        self.bytes_sent = 0  # in arrays, by clients, as if each were on a node of its own

    def messages(
        self, request: Request, clients: np.ndarray, round_: int, to_all: bool = False
    ) -> list[Message]:
        """One message for each node that hosts any of `clients`, which ascend, or to all."""
        self._serial += 1
        self._describing = request.phase == "node.describe"
        cuts = np.searchsorted(clients, self._bounds)
        hosts = np.flatnonzero((np.diff(cuts) > 0) | to_all)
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
        messages = list(messages)
        replies = list(self.grid.send_and_receive(messages, timeout=TIMEOUT)) if messages else []
        codes = [reply.error.code for reply in replies if reply.has_error()]
        self.malformed += codes.count(ErrorCode.MALFORMED)
        answered = (ErrorCode.MALFORMED, ErrorCode.NEW_KEY)
        self.unanswered += sum(code not in answered for code in codes)
        return replies

    @property
    def nodes(self) -> int:
        return len(self._nodes)

    @contextmanager
    def tentatively(self) -> Iterator[Callable[[], None]]:
        """Replies that are accepted inside change no client's state, unless it is called."""
        before = dict(self.accepted)
        try:
            yield before.clear
        finally:
            self.accepted.update(before)

    def accept(self, replies: Iterable[Message]) -> Iterator[Reply]:
        """The replies to the latest messages, in a fixed order. Errors are left out."""
        answered = {r.metadata.src_node_id: r.content for r in replies if not r.has_error()}
        for node, clients in self._asked.items():
            if node in answered:
                numbers = dict(answered[node]["metrics"])
                if numbers.pop(CHANGED, 0):
                    self.accepted[node] = self._serial
                # `array_records` makes a reference cycle, which would keep the arrays alive.
                sums, rows = split_rows(from_record(cast(ArrayRecord, answered[node]["arrays"])))
                own = narrow.unpack(sums, numbers)
                self.bytes_sent += own * len(clients) + sum(a.nbytes for a in rows.values())
                if self._describing:
                    sums[DESCRIPTION] = [from_json_array(sums[DESCRIPTION])]
                yield Reply(sums | numbers, rows, clients=clients)
