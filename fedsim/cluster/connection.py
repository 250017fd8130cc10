"""A node's connection: it outlasts faults, keeps the operator informed, and times refusals."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx

from fedsim.base import console
from fedsim.base.errors import RunError
from fedsim.base.processes import pause
from fedsim.cluster import network
from fedsim.cluster.flower import HEARTBEAT_SECONDS, Lost, Mailbox

PLACE_SECONDS = 2 * HEARTBEAT_SECONDS + 5  # a node that vanished keeps its place for less than this
QUIET_SECONDS = 30  # before the operator is told that the server is out of reach
RETRY_SECONDS = 3  # at most, between tries
ALERT_SECONDS = 600  # after a request, in which the node looks for the next one more often
OUTAGES = (408, 429, 502, 503, 504)  # as a gateway or a proxy reports them
NETWORK_FAULTS = (httpx.HTTPError, OSError)


def status_of(error: Exception) -> int | None:
    return error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None


def is_outage(error: Exception) -> bool:
    return status_of(error) in (None, *OUTAGES)


@contextmanager
def beating(beat: Callable[[], None]) -> Iterator[None]:
    """Flower forgets a node or a run that has missed two heartbeats."""
    done = threading.Event()

    def keep_up() -> None:
        while not done.wait(HEARTBEAT_SECONDS / 2):
            with suppress(*NETWORK_FAULTS, RuntimeError):  # the last if the client was closed
                beat()

    threading.Thread(target=keep_up, daemon=True).start()
    try:
        yield
    finally:
        done.set()


class Connection:
    def __init__(self, server: str, patience: float) -> None:
        self._server, self._patience = server, patience
        self._up = self._ever_up = self._warned = False
        self._began = self._excused_until = time.monotonic()
        self._refused_since: float | None = None

    def attend(self, mailbox: Mailbox, answer: Callable[[bytes], bytes]) -> None:
        """For ever, unless the server keeps refusing the node."""
        while True:
            try:
                mailbox.enter()
            except NETWORK_FAULTS as error:
                self._bear_refusal(error)
                time.sleep(1)
                continue
            try:
                with beating(mailbox.beat):
                    self._serve(mailbox, answer)
            finally:
                mailbox.leave()

    def retry(self, call: Callable[[Any], Any], request: Any) -> Any:
        """For as long as the fault is the network's. The analyst sends again what was lost."""
        began = time.monotonic()
        while True:
            try:
                response = call(request)
            except NETWORK_FAULTS as error:
                # A certificate that was good before is not the fault: something else answers.
                if not is_outage(error) or (network.is_untrusted(error) and not self._ever_up):
                    raise
                self._note_loss(_reason(error))
                pause(began, RETRY_SECONDS)
                continue
            if not self._up:
                console.say("Connected again." if self._ever_up else "Connected. Waiting for runs.")
            self._up, self._ever_up, self._refused_since = True, True, None
            return response

    def _serve(self, mailbox: Mailbox, answer: Callable[[bytes], bytes]) -> None:
        """Until the server no longer knows the node, as after its restart."""
        latest = time.monotonic()
        while True:
            try:
                if mailbox.serve(answer):
                    latest = time.monotonic()
            except Lost:
                pass
            except httpx.HTTPStatusError as error:
                if status_of(error) != httpx.codes.FORBIDDEN:  # which is for a run that has ended
                    return self._note_loss(_reason(error))
            pause(latest, most=0.2 if time.monotonic() < latest + ALERT_SECONDS else 1)

    def _note_loss(self, reason: str) -> None:
        now = time.monotonic()
        if self._up:
            console.warn(f"The connection to {self._server} was lost ({reason}). Connecting again.")
        elif not (self._ever_up or self._warned) and now > self._began + QUIET_SECONDS:
            self._warned = True
            console.warn(
                f"{self._server} can't be reached yet ({reason}). Is the server running, and its "
                "port open? Trying on."
            )
        # The server may still hold this node's place, and refuse it for that alone.
        self._up, self._refused_since, self._excused_until = False, None, now + PLACE_SECONDS

    def _bear_refusal(self, error: Exception) -> None:
        if (now := time.monotonic()) < self._excused_until:
            return
        self._refused_since = now if self._refused_since is None else self._refused_since
        if now - self._refused_since < self._patience:
            return
        if network.is_untrusted(error):
            raise network.unreachable(self._server, error)
        raise RunError(
            f"{self._server} does not let this node in ({_reason(error)}). Check that the "
            "coordinator has added its card, that no other node uses its key, and that this "
            "machine's clock is right."
        )


def _reason(error: Exception) -> str:
    status = status_of(error)
    return f"HTTP status {status}" if status else f"{type(error).__name__}: {error}"
