"""Flower's own `flower-supernode`, with a few changes for which it has no settings."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from flwr.supercore import heartbeat
from flwr.supercore.inflatable.inflatable_utils import pull_objects
from flwr.supernode import fleet_http_connection, start_client_internal
from flwr.supernode.cli import flower_supernode
from flwr.supernode.start_client_internal import _init_connection

from fedsim.cluster.flower import CONNECTED, hasten_pulls
from fedsim.cluster.processes import pause

IDLE_SECONDS = 3  # its other sleeps wait for a reply
HEARTBEAT_SECONDS = 10  # the least allowed; a dead node keeps its place for twice this
PULL_TRIES = 15  # about 10 s; the server hands a message over on loopback


class Clock:
    """It would sleep for 3 s whenever no message is waiting, which is after every reply."""

    def __init__(self) -> None:
        self._began = self._busy = time.monotonic()

    def sleep(self, seconds: float) -> None:
        if seconds < IDLE_SECONDS:
            now = time.monotonic()
            self._began, self._busy = (now if now > self._busy + 1 else self._began), now
        pause(self._began if seconds < IDLE_SECONDS else self._busy, seconds)


@contextmanager
def announced(**options: Any) -> Iterator[Any]:
    with _init_connection(**options) as connection:
        Path(os.environ[CONNECTED]).touch()
        yield connection


def pull_or_end(*arguments: Any, **options: Any) -> Any:
    """If the server died halfway through a message, the worker would wait for the rest."""
    try:
        return pull_objects(*arguments, **options, max_tries_per_object=PULL_TRIES)
    except SystemExit:
        raise
    except BaseException:  # as Flower's RunNotRunningException is
        end()
        raise


def end(*_: object) -> None:
    """Once only: a second SIGTERM would kill it before it has given up its place."""
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    signal.signal(signal.SIGUSR1, end)
    hasten_pulls()
    for module in (heartbeat, fleet_http_connection):
        vars(module).update(HEARTBEAT_DEFAULT_INTERVAL=HEARTBEAT_SECONDS)
    vars(start_client_internal).update(
        time=Clock(), _init_connection=announced, pull_objects=pull_or_end
    )
    flower_supernode()
