"""Flower's own `flower-supernode`, with a few changes for which it has no settings.

A call that the network fails is made again, for as long as it takes. After any other fault the
process ends, and the node starts another. The server sends again what was lost either way.
"""

import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import httpx
from flwr.common.constant import Status
from flwr.supercore import heartbeat
from flwr.supercore.inflatable.inflatable_utils import pull_objects
from flwr.supercore.retry import RetryInvoker, exponential
from flwr.supercore.run import RunNotRunningException
from flwr.supernode import fleet_http_connection, start_client_internal
from flwr.supernode.cli import flower_supernode
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.start_client_internal import _init_connection, _push_messages

from fedsim.base.processes import pause
from fedsim.cluster.connection import HEARTBEAT_SECONDS, News, tell
from fedsim.cluster.flower import hasten_pulls

IDLE_SECONDS = 3  # its other sleeps wait for a reply
RETRY_SECONDS = 3  # at most, between tries
PULL_TRIES = 15  # about 10 s; the server hands a message over on loopback
REFUSALS = (httpx.codes.UNAUTHORIZED, httpx.codes.PRECONDITION_FAILED)
OUTAGES = (408, 429, 502, 503, 504)  # as a gateway or a proxy reports them


class Clock:
    """It would sleep for 3 s whenever no message is waiting, which is after every reply."""

    def __init__(self) -> None:
        self._began = self._busy = time.monotonic()

    def sleep(self, seconds: float) -> None:
        if seconds < IDLE_SECONDS:
            now = time.monotonic()
            self._began, self._busy = (now if now > self._busy + 1 else self._began), now
        pause(self._began if seconds < IDLE_SECONDS else self._busy, seconds)


class PersistentClient(FleetHttpClient):
    """Flower would give up on any fault whose text mentions TLS, as a cut or a stall can."""

    _admitted = False
    _latest: News | None = None

    def _unary_unary(self, **call: Any) -> Any:
        if call["path"].endswith("/deactivate-node"):  # the process is ending, and must not wait
            return super()._unary_unary(**call)
        began = time.monotonic()
        while True:
            try:
                response = super()._unary_unary(**call)
            except (httpx.HTTPError, OSError) as error:
                self._bear(error, call["path"])
                pause(began, RETRY_SECONDS)
                continue
            self._admitted = True
            self._tell(News.CONNECTED)
            return response

    def _bear(self, error: Exception, path: str) -> None:
        """Raises the error, unless it is the network's."""
        reason = f"{type(error).__name__}: {error}"
        if isinstance(error, httpx.HTTPStatusError):
            status = error.response.status_code
            reason = f"HTTP status {status}"
            if self._admitted and status not in OUTAGES:
                # Flower forbids the calls of a run that has ended. A heartbeat belongs to none.
                if status == httpx.codes.FORBIDDEN and "heartbeat" not in path:
                    raise RunNotRunningException from None
                raise error
            if status in REFUSALS:
                # A try whose answer was lost may have taken the place that this one asks for.
                tell(News.LOST if self._latest is News.LOST else News.REFUSED, reason)
                raise error
        elif not self._admitted and "CERTIFICATE_VERIFY_FAILED" in reason:
            tell(News.UNTRUSTED, reason)
            raise error
        self._tell(News.LOST, reason)

    def _tell(self, news: News, reason: str = "") -> None:
        if news is not self._latest:
            self._latest = news
            tell(news, reason)


@contextmanager
def connected(**options: Any) -> Iterator[Any]:
    with _init_connection(**options) as (*others, confirm):
        yield *others, partial(or_end, confirm)


def or_end(step: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """The worker may have taken a message that is still arriving, and would wait for the rest."""
    try:
        return step(*arguments, **options)
    except SystemExit:
        raise
    except BaseException:  # as Flower's RunNotRunningException is
        end()
        raise


def push_and_forget(state: Any, **options: Any) -> None:
    """Flower would keep the task of every message, and go through them all at each poll."""
    _push_messages(state=state, **options)
    with state.lock_task_store:
        for number, task in list(state.task_store.items()):
            if task.status.status == Status.FINISHED:
                del state.task_store[number]


def end(*_: object) -> None:
    """Once only: a second SIGTERM would kill it before it has given up its place."""
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    signal.raise_signal(signal.SIGTERM)


def end_with_thread(failure: threading.ExceptHookArgs) -> None:
    """Without its heartbeat, for one, it would be offline for good."""
    traceback.print_exception(failure.exc_value)
    os.kill(os.getpid(), signal.SIGUSR1)


def main() -> None:
    signal.signal(signal.SIGUSR1, end)
    threading.excepthook = end_with_thread
    hasten_pulls()
    vars(heartbeat).update(HEARTBEAT_DEFAULT_INTERVAL=HEARTBEAT_SECONDS)
    vars(fleet_http_connection).update(
        HEARTBEAT_DEFAULT_INTERVAL=HEARTBEAT_SECONDS,
        FleetHttpClient=PersistentClient,
        make_simple_http_retry_invoker=lambda: RetryInvoker(exponential, (), 1, None),
    )
    vars(start_client_internal).update(
        time=Clock(),
        _init_connection=connected,
        pull_objects=partial(or_end, pull_objects, max_tries_per_object=PULL_TRIES),
        _push_messages=push_and_forget,
    )
    try:
        flower_supernode()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)  # Flower's other threads would keep it alive, with no connection


if __name__ == "__main__":
    main()
