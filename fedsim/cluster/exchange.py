"""The server's side of one exchange with the sites: deadlines, rejoining, and the quorum."""

import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from flwr.app import ConfigRecord, Message, RecordDict

from fedsim.base import console
from fedsim.base.errors import InputError, RunError, listed
from fedsim.cluster import flower
from fedsim.cluster.processes import pause
from fedsim.protocol.messages import ErrorCode

LOOK_SECONDS = 1.0  # between looks at who is online
PING = "site.ping"  # a phase that a node answers at once, with nothing
PING_SECONDS = 5.0  # before the first, and for a reply to follow the answer to one
LONGEST_PING_SECONDS = 60.0
PROBLEMS = {
    ErrorCode.FAILED: "failed, for a reason that is in its operator's log",
    ErrorCode.MALFORMED: "sent a malformed reply",
}

Online = dict[str, tuple[int, str]]  # as `Link.online` gives it
Arrival = Message | Exception


@dataclass
class Outcome:
    replies: dict[str, RecordDict] = field(default_factory=dict)  # by site
    errors: dict[str, ErrorCode] = field(default_factory=dict)


class Errand:
    """One sending of a request to a site.

    Flower hands a message over once, so a network fault can lose it, or its reply, unnoticed.
    A node answers in order: if a later ping comes back and the reply doesn't, one of them is lost.
    """

    def __init__(self, link: flower.Link, connection: tuple[int, str]) -> None:
        self._link, self._connection = link, connection
        self._began = time.monotonic()
        self._next_ping, self._overtaken = self._began + PING_SECONDS, math.inf

    def lost(self, connection: tuple[int, str]) -> bool:
        """A site that has connected anew has lost it too."""
        return connection != self._connection or time.monotonic() > self._overtaken + PING_SECONDS

    def ping_if_due(self, over: threading.Event) -> None:
        now = time.monotonic()
        if now < self._next_ping or self._overtaken < now:
            return
        # Ever less often, as a site that is only slow has to answer them all afterwards.
        until = self._next_ping = now + min(now - self._began, LONGEST_PING_SECONDS)
        ping = RecordDict({"config": ConfigRecord({"phase": PING})})
        pushed = self._link.push(self._connection[0], ping, LONGEST_PING_SECONDS)
        _watch(self._link, pushed, self._hear, lambda: over.is_set() or time.monotonic() > until)

    def _hear(self, arrival: Arrival) -> None:
        # Flower itself answers, with an error, for a ping that expired behind a long request.
        if isinstance(arrival, Message) and not arrival.has_error():
            self._overtaken = time.monotonic()


def exchange(
    link: flower.Link,
    contents: dict[str, RecordDict],
    seconds: float,
    may_miss: Callable[[Online], int],
) -> Outcome:
    """It ends when all have answered, when the few who haven't are offline, or at the deadline.

    A request is sent again if it, or its reply, was lost, and while the site holds it for approval.
    """
    outcome, deadline, over = Outcome(), time.monotonic() + seconds, threading.Event()
    arrivals: queue.Queue[tuple[str, Arrival]] = queue.Queue()
    errands: dict[str, Errand] = {}

    def send(site: str, connection: tuple[int, str], left: float) -> None:
        pushed = link.push(connection[0], contents[site], left)
        errands[site] = Errand(link, connection)
        _watch(link, pushed, lambda arrival: arrivals.put((site, arrival)), over.is_set)

    waiting, next_look = set(contents), 0.0
    held: set[str] = set()
    try:
        while waiting and (left := deadline - time.monotonic()) > 0:
            if time.monotonic() >= next_look and arrivals.empty():
                with reaching():
                    online = link.online()
                    for site in sorted(waiting & online.keys()):
                        if site not in errands or errands[site].lost(online[site]):
                            send(site, online[site], left)
                        else:
                            errands[site].ping_if_due(over)
                next_look = time.monotonic() + LOOK_SECONDS
            absent = len(waiting) + len(outcome.errors)
            if waiting.isdisjoint(online) and absent <= may_miss(online):
                break
            with suppress(queue.Empty):
                site, arrival = arrivals.get(timeout=min(left, LOOK_SECONDS))
                if site in waiting and _is_held(arrival):
                    errands.pop(site, None)  # so that the next look asks again
                    if site not in held:
                        console.say(f"Waiting up to {seconds:g} s for the approval of site {site}")
                    held.add(site)
                elif site in waiting and _settles(site, arrival, outcome):
                    waiting.remove(site)
    finally:
        over.set()
    if time.monotonic() >= deadline and (unapproved := sorted(held & waiting)):
        raise RunError(
            f"These sites did not approve the run in {seconds:g} s: {listed(unapproved)}. Their "
            "operators can still do so, with `fedsim cluster approve`; then give the same command "
            "again. To wait for longer, raise runtime.deadline."
        )
    return outcome


@contextmanager
def reaching() -> Iterator[None]:
    try:
        yield
    except flower.Unreachable as error:
        raise RunError(
            f"The SuperLink was lost ({str(error).splitlines()[0]}). Start `fedsim cluster server` "
            "again, and then continue with `fedsim resume`."
        ) from None


def _watch(
    link: flower.Link, pushed: str, hear: Callable[[Arrival], None], done: Callable[[], bool]
) -> None:
    """In a thread, as Flower waits for up to two hours for a reply that was half uploaded."""

    def poll() -> None:
        began = time.monotonic()
        while not done():
            pause(began, most=1)
            try:
                if (reply := link.pull(pushed)) is not None:
                    return hear(reply)
            except flower.Unreachable:
                continue
            except Exception as error:  # what the site sent is no message
                return hear(error)

    threading.Thread(target=poll, daemon=True).start()


def _is_held(arrival: Arrival) -> bool:
    if isinstance(arrival, Exception) or not arrival.has_error():
        return False
    return arrival.error.code == ErrorCode.HELD


def _settles(site: str, arrival: Arrival, outcome: Outcome) -> bool:
    if isinstance(arrival, Exception):
        outcome.errors[site] = ErrorCode.MALFORMED
    elif not arrival.has_error():
        outcome.replies[site] = arrival.content
    elif arrival.error.code in (ErrorCode.REFUSED, ErrorCode.STOPPED):
        kind = InputError if arrival.error.code == ErrorCode.REFUSED else RunError
        reason = "".join(filter(str.isprintable, str(arrival.error.reason)[:1000]))
        raise kind(f"Site {site} refuses the run. {reason}")
    elif arrival.error.code in (ErrorCode.FAILED, ErrorCode.NEW_KEY):
        outcome.errors[site] = ErrorCode(arrival.error.code)
    else:  # Flower's own: the node is gone, and may yet come back
        return False
    return True
