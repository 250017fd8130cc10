"""A node that answers with a ClientApp, and keeps its context as Flower's simulator does."""

import logging
from copy import deepcopy

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from fedsim.apps.generators import ClientGenerators


class AppNode:
    def __init__(self, app: ClientApp, context: Context, generators: ClientGenerators) -> None:
        self._app, self.context, self._generators = app, context, generators

    def handle(self, message: Message) -> Message:
        """The app gets copies and gives copies, which share only the arrays' immutable bytes."""
        context = deepcopy(self.context)
        try:
            with self._generators.in_use():
                reply = self._app(deepcopy(message), context)
        except (Exception, SystemExit) as error:
            return self._failure(message, ErrorCode.CLIENT_APP_RAISED_EXCEPTION, error)
        if context.run_config != self.context.run_config:
            fault = "The ClientApp changed context.run_config. Keep such values in context.state."
        elif not _answers(reply, message):
            fault = "The ClientApp gave no reply. Return Message(content, reply_to=message)."
        else:
            # Only now, so a failed message leaves the state as it was.
            self.context, reply = deepcopy(context), deepcopy(reply)
            return reply
        return self._failure(message, ErrorCode.UNKNOWN, ValueError(fault))

    def _failure(self, message: Message, code: int, error: BaseException) -> Message:
        partition = self.context.node_config["partition-id"]
        logging.getLogger("flwr").error(
            "The ClientApp failed on partition %s.", partition, exc_info=error
        )
        return Message(Error(code, f"{type(error).__name__}: {error}"), reply_to=message)


def _answers(reply: object, message: Message) -> bool:
    return (
        isinstance(reply, Message)
        and reply.metadata.reply_to_message_id == message.metadata.message_id
    )
