"""The server's side of one exchange with the sites: deadlines, rejoining, and the quorum."""

import queue
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from flwr.app import Message, RecordDict

from fedsim.cluster import flower
from fedsim.cluster.processes import pause
from fedsim.errors import InputError, RunError
from fedsim.messages import Trouble

LOOK_SECONDS = 1.0  # between looks at who is online
PROBLEMS = {
    Trouble.FAILED: "failed, for a reason that is in its operator's log",
    Trouble.MALFORMED: "sent a malformed reply",
}

Online = dict[str, tuple[int, str]]  # as `Link.online` gives it


@dataclass
class Outcome:
    replies: dict[str, RecordDict] = field(default_factory=dict)  # by site
    troubles: dict[str, Trouble] = field(default_factory=dict)


def exchange(
    link: flower.Link,
    contents: dict[str, RecordDict],
    seconds: float,
    may_miss: Callable[[Online], int],
) -> Outcome:
    """It ends when all have answered, when the few who haven't are offline, or at the deadline.

    A site that was restarted lost its message, and is sent it again.
    """
    outcome, deadline, over = Outcome(), time.monotonic() + seconds, threading.Event()
    arrivals: queue.Queue[tuple[str, Message | Exception]] = queue.Queue()
    sent: dict[str, tuple[int, str]] = {}
    waiting, next_look = set(contents), 0.0
    try:
        while waiting and (left := deadline - time.monotonic()) > 0:
            if time.monotonic() >= next_look:
                with reaching():
                    online = link.online()
                    for site in sorted(waiting & online.keys()):
                        if sent.get(site) != online[site]:
                            sent[site] = online[site]
                            pushed = link.push(online[site][0], contents[site], left)
                            watch = (link, pushed, site, arrivals, over)
                            threading.Thread(target=_watch, args=watch, daemon=True).start()
                next_look = time.monotonic() + LOOK_SECONDS
            absent = len(waiting) + len(outcome.troubles)
            if waiting.isdisjoint(online) and absent <= may_miss(online):
                break
            with suppress(queue.Empty):
                site, arrival = arrivals.get(timeout=min(left, LOOK_SECONDS))
                if site in waiting and _settles(site, arrival, outcome):
                    waiting.remove(site)
    finally:
        over.set()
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
    link: flower.Link, pushed: str, site: str, arrivals: queue.Queue, over: threading.Event
) -> None:
    """In a thread, as Flower waits for up to two hours for a reply that was half uploaded."""
    began = time.monotonic()
    while not over.is_set():
        pause(began, most=1)
        try:
            if (reply := link.pull(pushed)) is not None:
                return arrivals.put((site, reply))
        except flower.Unreachable:
            continue
        except Exception as error:  # what the site sent is no message
            return arrivals.put((site, error))


def _settles(site: str, arrival: Message | Exception, outcome: Outcome) -> bool:
    if isinstance(arrival, Exception):
        outcome.troubles[site] = Trouble.MALFORMED
    elif not arrival.has_error():
        outcome.replies[site] = arrival.content
    elif arrival.error.code in (Trouble.REFUSED, Trouble.STOPPED):
        kind = InputError if arrival.error.code == Trouble.REFUSED else RunError
        reason = "".join(filter(str.isprintable, str(arrival.error.reason)[:1000]))
        raise kind(f"Site {site} refuses the run. {reason}")
    elif arrival.error.code == Trouble.FAILED:
        outcome.troubles[site] = Trouble.FAILED
    else:  # Flower's own: the node is gone, and may yet come back
        return False
    return True
