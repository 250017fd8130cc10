"""The analyst's side of one exchange with the sites: deadlines, rejoining, and lost messages."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from flwr.app import ConfigRecord, Error, RecordDict

from fedsim.base import console
from fedsim.base.errors import InputError, RunError, listed
from fedsim.base.processes import pause
from fedsim.cluster import flower
from fedsim.cluster.analyst import Arrival, Link, Online
from fedsim.protocol.messages import (
    PING,
    ErrorCode,
)

PING_SECONDS = 5.0  # before the first, and for a reply to follow the answer to one
LONGEST_PING_SECONDS = 60.0
AGAIN_SECONDS = 1.0  # before a request is sent again


@dataclass
class Outcome:
    replies: dict[str, RecordDict] = field(default_factory=dict)  # by site
    errors: dict[str, ErrorCode] = field(default_factory=dict)


class PendingRequest:
    """One sending of a request to a site.

    Flower hands a message over once, so a network fault can lose it, or its reply, unnoticed.
    A node answers in order: if a later ping comes back and the reply doesn't, one of them is lost.
    """

    def __init__(self, id_: str, connection: tuple[int, str]) -> None:
        self.id, self.ping, self.connection = id_, "", connection
        self.is_over = self.is_arriving = False
        self._began = time.monotonic()
        self._next_ping, self._again = self._began + PING_SECONDS, math.inf

    def is_lost(self, connection: tuple[int, str]) -> bool:
        """A site that has connected anew has lost it too."""
        return connection != self.connection or time.monotonic() > self._again

    def send_again(self, seconds: float) -> None:
        self._again = min(self._again, time.monotonic() + seconds)

    def wants_ping(self) -> bool:
        """Ever less often, as a site that is only slow has to answer them all afterwards."""
        now = time.monotonic()
        if now < self._next_ping or self._again < math.inf or self.is_arriving:
            return False
        self._next_ping = now + min(now - self._began, LONGEST_PING_SECONDS)
        return True

    def hear(self, arrivals: dict[str, Arrival]) -> Arrival:
        """Gives the reply, once it is whole."""
        if self.ping in arrivals:
            if isinstance(arrivals[self.ping], RecordDict) and not self.is_arriving:
                self.send_again(PING_SECONDS)
            self.ping = ""
        if self.id in arrivals:
            self.is_arriving, self._again = True, math.inf
            self.is_over = arrivals[self.id] is not None
        return arrivals.get(self.id)

    @property
    def awaited(self) -> list[str]:
        return [] if self.is_over else [self.id, *filter(None, [self.ping])]


def exchange(
    link: Link,
    contents: dict[str, RecordDict],
    seconds: float,
    may_miss: Callable[[Online], int],
) -> Outcome:
    """It ends when all have answered, when the few who haven't are offline, or at the deadline.

    A request is sent again if it, or its reply, was lost, and while the site holds it for approval.
    """
    outcome, began = Outcome(), time.monotonic()
    waiting, held, pendings = set(contents), set[str](), dict[str, PendingRequest]()
    while waiting and (left := began + seconds - time.monotonic()) > 0:
        with reaching():
            online = link.online()
            _send(link, {site: contents[site] for site in sorted(waiting)}, pendings, left)
            pause(began, most=1)
            arrivals = link.pull([name for each in pendings.values() for name in each.awaited])
        for site, pending in list(pendings.items()):
            if (arrival := pending.hear(arrivals)) is None:
                continue
            code = arrival.code if isinstance(arrival, Error) else None
            if code == ErrorCode.HELD and site not in held:
                console.say(f"Waiting up to {seconds:g} s for the approval of site {site}")
                held.add(site)
            if code in (ErrorCode.HELD, ErrorCode.ABSENT):
                pending.send_again(AGAIN_SECONDS)
            else:
                _settle(site, arrival, outcome)
                waiting.remove(site)
                del pendings[site]
        if waiting.isdisjoint(online) and len(waiting) + len(outcome.errors) <= may_miss(online):
            return outcome
    if unapproved := sorted(held & waiting):
        raise RunError(
            f"These sites did not approve the run in {seconds:g} s: {listed(unapproved)}. Their "
            "operators can still do so, with `fedsim cluster approve`; then give the same command "
            "again. To wait for longer, raise runtime.deadline."
        )
    return outcome


def _send(
    link: Link, contents: dict[str, RecordDict], pendings: dict[str, PendingRequest], left: float
) -> None:
    """Those of the requests that are new or lost, and any pings that are due."""
    online = link.online()
    there = [site for site in contents if site in online]
    if due := [s for s in there if s not in pendings or pendings[s].is_lost(online[s])]:
        ids = link.push({site: contents[site] for site in due}, left)
        pendings |= {site: PendingRequest(ids[site], online[site]) for site in due}
    if slow := [site for site in there if pendings[site].wants_ping()]:
        ping = RecordDict({"config": ConfigRecord({"phase": PING})})
        for site, pushed in link.push(dict.fromkeys(slow, ping), LONGEST_PING_SECONDS).items():
            pendings[site].ping = pushed


@contextmanager
def reaching() -> Iterator[None]:
    try:
        yield
    except flower.Unreachable as error:
        raise RunError(
            f"The server was lost ({(str(error).splitlines() or ['no answer'])[0]}). Once `fedsim "
            "cluster server` can be reached again, continue with `fedsim resume`."
        ) from None


def _settle(site: str, arrival: RecordDict | Error, outcome: Outcome) -> None:
    if not isinstance(arrival, Error):
        outcome.replies[site] = arrival
    elif arrival.code in (ErrorCode.REFUSED, ErrorCode.STOPPED):
        kind = InputError if arrival.code == ErrorCode.REFUSED else RunError
        reason = "".join(filter(str.isprintable, str(arrival.reason)[:1000]))
        raise kind(f"Site {site} refuses the run. {reason}")
    else:
        is_known = arrival.code in (ErrorCode.FAILED, ErrorCode.NEW_KEY)
        outcome.errors[site] = ErrorCode(arrival.code) if is_known else ErrorCode.MALFORMED
