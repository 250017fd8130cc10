"""Flower's strategies wait for missing nodes. None will ever join here, so a wait is an error."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn
from unittest.mock import patch

from flwr.server import SimpleClientManager
from flwr.serverapp.strategy import strategy_utils

from fedsim.base.errors import InputError


@contextmanager
def refusing_to_wait(nodes: int) -> Iterator[None]:
    def refuse(*_: object) -> NoReturn:
        raise InputError(
            f"The app's strategy waits for more nodes than --nodes {nodes}. Raise that, or lower "
            "the strategy's minimum numbers of nodes."
        )

    def wait_for(manager: SimpleClientManager, num_clients: int, timeout: float = 86400) -> bool:
        if manager.num_available() < num_clients and timeout >= 86400:  # Flower's "for ever"
            refuse()
        return manager.num_available() >= num_clients

    with (
        patch.object(strategy_utils, "sleep", refuse),
        patch.object(SimpleClientManager, "wait_for", wait_for),
    ):
        yield
