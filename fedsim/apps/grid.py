"""The Grid that a ServerApp gets. Unlike fedsim's own strategies, it may use it in any way."""

import logging
import threading
from collections.abc import Iterable

from flwr.app import Message
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.supercore.task_identity import TaskIdentity

from fedsim.apps.node import AppNode
from fedsim.protocol.grid import LocalGrid


class AppGrid(LocalGrid):
    """A message is answered as it is pushed, so it takes effect even if no one pulls the reply."""

    def __init__(self, nodes: list[AppNode]) -> None:
        super().__init__(nodes)
        TaskIdentity.node_id = SUPERLINK_NODE_ID  # the sender of the server's messages
        self._by_id = {node.context.node_id: node for node in nodes}
        self._replies: dict[str, Message] = {}
        # A legacy server sends from many threads, and clients share their modules' globals.
        self._turn = threading.Lock()
        self.answered = self.failed = 0

    def get_node_ids(self) -> Iterable[int]:
        return list(self._by_id)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        ids = []
        for message in messages:
            node = self._by_id.get(message.metadata.dst_node_id)
            if node is None:  # Flower drops it too
                logging.getLogger("flwr").error(
                    "A message was dropped, as there is no node %s. Use grid.get_node_ids().",
                    message.metadata.dst_node_id,
                )
                continue
            with self._turn:
                ids.append(self._identify(message))
                reply = self._replies[ids[-1]] = node.handle(message)
                self._identify(reply)
                self.answered += 1
                self.failed += reply.has_error()
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        replies = (self._replies.pop(message_id, None) for message_id in message_ids)
        return [reply for reply in replies if reply is not None]

    def _identify(self, message: Message) -> str:
        vars(message.metadata)["_message_id"] = str(next(self._serial))  # it has no setter
        return message.metadata.message_id
