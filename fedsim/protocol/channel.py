"""The server's line to the clients, and the Grid that carries it to nodes in this process."""

import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedsim.base.arrays import Arrays
from fedsim.protocol.messages import (
    CHANGED,
    DESCRIPTION,
    OWN_MODELS,
    ErrorCode,
    Reply,
    Request,
    from_json_array,
    from_record,
    join_rows,
    split_rows,
    to_record,
    unpack_narrow,
)

TIMEOUT = 3600.0  # seconds


class Channel:
    def __init__(self, grid: Grid, bounds: np.ndarray, counts_clients: bool = True) -> None:
        """The node with the i-th lowest id hosts the clients from bounds[i] up to bounds[i + 1].

        If it `counts_clients`, it counts bytes as if each client were on a node of its own.
        """
        self.grid, self._counts_clients = grid, counts_clients
        self.everyone = np.arange(bounds[-1])
        self._bounds = bounds
        self._nodes = sorted(grid.get_node_ids())
        self._serial = secrets.randbits(62)  # so that none comes again after a resume
        self._asked: dict[int, np.ndarray] = {}
        # By node: the request that made its clients' present state.
        self.accepted = dict.fromkeys(self._nodes, -1)
        self.malformed = 0  # replies so far
        self.unanswered = 0  # messages so far
        self.bytes_sent = self.bytes_received = 0  # by the clients, in arrays
        # By node, under OWN_MODELS: the models that it got, and its clients' uses of them.
        self._used: dict[int, tuple[np.ndarray, int]] = {}

    def messages(
        self, request: Request, clients: np.ndarray, round_: int, to_all: bool = False
    ) -> list[Message]:
        """One message for each node that hosts any of `clients`, which ascend, or to all."""
        self._serial += 1
        self._describing = request.phase == "node.describe"
        cuts = np.searchsorted(clients, self._bounds)
        hosts = np.flatnonzero((np.diff(cuts) > 0) | to_all)
        self._asked = {self._nodes[i]: clients[cuts[i] : cuts[i + 1]] for i in hosts}
        is_sparse, self._used = OWN_MODELS in request.options, {}
        common = {n: a for n, a in request.arrays.items() if not (is_sparse and n == "models")}
        shared, shared_bytes = to_record(common), _bytes(common)
        options: dict[str, Any] = request.options | {"phase": request.phase, "server-round": round_}
        messages = []
        for node, ids in self._asked.items():
            rows = {name: array[ids] for name, array in request.rows.items()}
            own = self._narrow(node, request["models"], rows) if is_sparse else {}
            self.bytes_received += self._copies(ids) * shared_bytes + (
                0 if is_sparse else _bytes(rows)
            )
            arrays = to_record(join_rows(own, rows | {"id": ids}))
            arrays.update(shared)
            serials = {"request": self._serial, "accepted": self.accepted[node]}
            content = RecordDict({"arrays": arrays, "config": ConfigRecord(options | serials)})
            messages.append(Message(content, node, MessageType.TRAIN))
        return messages

    def count_lost(self, request: Request, clients: np.ndarray) -> None:
        """A simulation sends nothing to late and absent clients, but a real server would have."""
        if OWN_MODELS not in request.options:
            own = _bytes({name: array[clients[:1]] for name, array in request.rows.items()})
            self.bytes_received += len(clients) * (_bytes(request.arrays) + own)

    @contextmanager
    def uncounted(self) -> Iterator[None]:
        """For a question whose answer is kept, and that only a resumed run has to ask again."""
        counts = self.bytes_sent, self.bytes_received
        yield
        self.bytes_sent, self.bytes_received = counts

    def _copies(self, clients: np.ndarray) -> int:
        return len(clients) if self._counts_clients else 1

    def _narrow(self, node: int, models: np.ndarray, rows: Arrays) -> Arrays:
        """The models that the node's clients have weight in. Its weights are narrowed to those."""
        counts = np.count_nonzero(rows["weights"], axis=0)
        used = counts > 0
        uses = int((counts if self._counts_clients else used).sum())
        self._used[node], rows["weights"] = (used, uses), rows["weights"][:, used]
        self.bytes_received += uses * (models[0].nbytes + rows["weights"].itemsize)
        return {"models": models if used.all() else models[used]}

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
                sent = unpack_narrow(sums, numbers) * self._copies(clients)
                if node in self._used:
                    used, uses = self._used[node]
                    update = np.zeros((len(used), sums["update"].shape[1]), sums["update"].dtype)
                    update[used], sums["update"] = sums["update"], update
                    sent = uses * update[0].nbytes
                self.bytes_sent += sent + _bytes(rows)
                if self._describing:
                    sums[DESCRIPTION] = [from_json_array(sums[DESCRIPTION])]
                yield Reply(sums | numbers, rows, clients=clients)


def _bytes(arrays: Arrays) -> int:
    return sum(np.asarray(each).nbytes for each in arrays.values())


# -- A Grid over nodes in this process. An experiment uses no other private part of Flower.

RUN_ID = 1


class LocalGrid(Grid):
    """Node i of the list has the id i + 1. A message is answered when its reply is pulled."""

    def __init__(self, nodes: list[Any]) -> None:
        # No Message can be made until these are set.
        TaskIdentity.run_id = TaskIdentity.task_id = RUN_ID
        TaskIdentity.node_id = 0
        self._nodes = nodes
        self._run = Run.create_empty(RUN_ID)
        self._waiting: dict[str, Message] = {}
        self._serial = itertools.count(1)

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return list(range(1, len(self._nodes) + 1))

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        pushed = {str(next(self._serial)): message for message in messages}
        self._waiting.update(pushed)
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return self.deliver([self._waiting.pop(message_id) for message_id in message_ids])

    def deliver(self, messages: list[Message]) -> list[Message]:
        return [self._nodes[m.metadata.dst_node_id - 1].handle(m) for m in messages]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self.pull_messages(self.push_messages(messages))
