"""A Grid over nodes in this process. An experiment uses no other private part of Flower."""

import itertools
from collections.abc import Iterable
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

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
