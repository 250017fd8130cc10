"""The Grid of a deployment. Its node i is the i-th site, whatever id Flower gave that."""

import json
import math
import queue
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Error, Message, RecordDict

from fedsim.aggregation.masks import KEY
from fedsim.base import console, files
from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, RunError, listed
from fedsim.base.processes import pause
from fedsim.cluster import flower
from fedsim.method.strategy import Strategy
from fedsim.privacy.settings import TRAIN
from fedsim.protocol.channel import LocalGrid
from fedsim.protocol.messages import (
    BEGIN,
    CHANGED,
    EXPORT,
    RELEASE,
    ROWS,
    SCORE,
    SETUP,
    ErrorCode,
    from_json_array,
    from_record,
    pack_reply,
    split_rows,
    to_record,
)
from fedsim.site.comparison import COMPARE, MATCH

# -- The server's side of one exchange with the sites: deadlines, rejoining, and the quorum.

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


class PendingRequest:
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
    pendings: dict[str, PendingRequest] = {}

    def send(site: str, connection: tuple[int, str], left: float) -> None:
        pushed = link.push(connection[0], contents[site], left)
        pendings[site] = PendingRequest(link, connection)
        _watch(link, pushed, lambda arrival: arrivals.put((site, arrival)), over.is_set)

    waiting, next_look = set(contents), 0.0
    held: set[str] = set()
    try:
        while waiting and (left := deadline - time.monotonic()) > 0:
            if time.monotonic() >= next_look and arrivals.empty():
                with reaching():
                    online = link.online()
                    for site in sorted(waiting & online.keys()):
                        if site not in pendings or pendings[site].lost(online[site]):
                            send(site, online[site], left)
                        else:
                            pendings[site].ping_if_due(over)
                next_look = time.monotonic() + LOOK_SECONDS
            absent = len(waiting) + len(outcome.errors)
            if waiting.isdisjoint(online) and absent <= may_miss(online):
                break
            with suppress(queue.Empty):
                site, arrival = arrivals.get(timeout=min(left, LOOK_SECONDS))
                if site in waiting and _is_held(arrival):
                    pendings.pop(site, None)  # so that the next look asks again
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


# -- The sites' replies to a run's set-up, kept so that it can be resumed while some are absent.

FILE = "sites.safetensors"  # in the run's checkpoint folder

Introductions = dict[str, dict[str, RecordDict]]  # by site, and then by phase


def store_introductions(secrets_folder: Path, introductions: Introductions, run: str) -> None:
    arrays: Arrays = {}
    for site, replies in introductions.items():
        for phase, reply in replies.items():
            named = from_record(reply.array_records["arrays"])
            arrays |= {f"{site}/{phase}/{name}": array for name, array in named.items()}
    phases = {site: list(replies) for site, replies in introductions.items()}
    files.write_arrays(secrets_folder / FILE, arrays, {"phases": phases, "run": run})


def run_of(secrets_folder: Path) -> str | None:
    """Its id at the sites, which may have approved it. Earlier releases stored none."""
    try:
        return files.read_notes(secrets_folder / FILE).get("run")
    except InputError:
        return None


def recall_introductions(secrets_folder: Path) -> Introductions:
    """Empty if there are none to be had. The sites themselves can then give them again."""
    if not (secrets_folder / FILE).exists():
        return {}
    try:
        arrays, notes = files.read_arrays(secrets_folder / FILE)
    except InputError as error:
        console.warn(f"{error} Without it, all of the run's sites must be there.")
        return {}
    return {
        site: {phase: pack_reply(_under(f"{site}/{phase}/", arrays), {}) for phase in phases}
        for site, phases in notes["phases"].items()
    }


def _under(prefix: str, arrays: Arrays) -> Arrays:
    return {key.removeprefix(prefix): a for key, a in arrays.items() if key.startswith(prefix)}


# -- Telling well-formed replies from others, without knowing the method.

IDLE = (("num-examples", ()),)  # the form of a reply with no sums
TEXTS = (*SETUP, KEY)  # phases whose replies hold JSON, of a length that differs between the sites


class ReplyValidator:
    """Replies to one request must have the same names and shapes, and finite sums in training.

    The form that most replies have is the right one. The form that such a request last got has
    a vote and a half, which settles ties and checks a lone reply.
    """

    def __init__(self, by_row: bool) -> None:
        self._by_row = by_row
        self._last: dict[Any, Any] = {}

    def malformed(self, asked: dict[str, RecordDict], replies: dict[str, RecordDict]) -> list[str]:
        forms = {site: _form(asked[site], reply) for site, reply in replies.items()}
        # Where rows take turns, a site may have none in a round, and then has no sums.
        if self._by_row:
            forms = {site: form for site, form in forms.items() if form != IDLE}
        if not forms:
            return []
        request = _kind_of_request(next(iter(asked.values())))
        votes: dict[Any, float] = dict(Counter(form for form in forms.values() if form is not None))
        if (last := self._last.get(request)) is not None:
            votes[last] = votes.get(last, 0) + 1.5
        winners = [form for form, count in votes.items() if count == max(votes.values())]
        if len(winners) != 1:
            return list(forms)
        self._last[request] = winners[0]
        return [site for site, form in forms.items() if form != winners[0]]


def _kind_of_request(content: RecordDict) -> Any:
    varying = ("request", "accepted", "server-round", RELEASE)
    options = [(k, str(v)) for k, v in content["config"].items() if k not in varying]
    arrays = content.array_records["arrays"].items()
    shapes = [
        (name, tuple(array.shape[1:] if name.startswith(ROWS) else array.shape))
        for name, array in arrays
    ]
    return tuple(sorted(options)), tuple(sorted(shapes))


def _form(asked: RecordDict, reply: RecordDict) -> Any:
    try:
        sums, rows = split_rows(from_record(reply.array_records["arrays"]))
        sums |= {n: np.array(v) for n, v in reply.metric_records["metrics"].items() if n != CHANGED}
    except Exception:  # whatever NumPy makes of bytes that are no array
        return None
    ids = asked.array_records["arrays"].get(ROWS + "id")
    phase, clients = asked["config"]["phase"], 1 if ids is None else ids.shape[0]
    if any(array.dtype.kind not in "fiub" for array in (*sums.values(), *rows.values())):
        return None
    if any(array.shape[:1] != (clients,) for array in rows.values()):
        return None
    is_summed = phase == TRAIN or RELEASE in asked["config"]
    if is_summed and not all(np.isfinite(array).all() for array in sums.values()):
        return None
    shapes = {name: () if phase in TEXTS else array.shape for name, array in sums.items()}
    shapes |= {ROWS + name: array.shape[1:] for name, array in rows.items()}
    return tuple(sorted(shapes.items()))


# -- The Grid.

RESULTS = (SCORE, EXPORT)  # phases that change no model, so that no method needs every site
OPENING = (*SETUP, COMPARE, MATCH)


class SiteGrid(LocalGrid):
    def __init__(
        self,
        link: flower.Link,
        sites: list[str],
        seconds: float,
        quorum: int,
        strategy: Strategy,
        recalled: Introductions,
    ) -> None:
        """On a resume, `recalled` answers the set-up for the sites that are absent."""
        super().__init__(sites)
        self._link, self._seconds, self._quorum = link, seconds, quorum
        self._session = secrets.token_hex(16)
        self._steps: dict[str, dict[str, Any]] = {site: {} for site in sites}
        self._recalled = recalled
        self._introductions: Introductions = {site: {} for site in sites}
        self._strategy, self._validator = (
            strategy,
            ReplyValidator(by_row=strategy.unit == "example"),
        )
        # The sites that missed their latest request, each with the connection that it then had.
        self._silent: dict[str, tuple[int, str] | None] = {}

    def set_up(self, phase: str, options: list[dict[str, Any]]) -> list[Any]:
        """One of the steps before the nodes exist, with each site's own options."""
        replies = self._put(phase, options)
        return [from_json_array(replies[site]["about"]) for site in self._nodes]

    def ask(self, phase: str, question: str) -> dict[str, Arrays]:
        """The sites' answers to a question during the set-up. A resume does without the absent."""
        return self._put(phase, [{"question": question}] * len(self._nodes))

    @property
    def sites(self) -> list[str]:
        return list(self._nodes)

    def _put(self, phase: str, options: list[dict[str, Any]]) -> dict[str, Arrays]:
        contents = {
            site: RecordDict(
                {"arrays": to_record({}), "config": ConfigRecord(own | {"phase": phase})}
            )
            for site, own in zip(self._nodes, options, strict=True)
        }
        replies = self._exchange(contents)[0]
        answered = (site for site in contents if site in replies)
        return {site: from_record(replies[site].array_records["arrays"]) for site in answered}

    def reorder(self, sites: list[str]) -> None:
        """Before the clients have their numbers."""
        self._nodes = sites

    def deliver(self, messages: list[Message]) -> list[Message]:
        asked = {self._nodes[message.metadata.dst_node_id - 1]: message for message in messages}
        if not asked:
            return []
        replies, errors = self._exchange({site: m.content for site, m in asked.items()})
        return [
            Message(replies[site], reply_to=message)
            if site in replies
            else Message(Error(int(errors.get(site, ErrorCode.ABSENT))), reply_to=message)
            for site, message in asked.items()
        ]

    def _exchange(
        self, contents: dict[str, RecordDict]
    ) -> tuple[dict[str, RecordDict], dict[str, ErrorCode]]:
        options = next(iter(contents.values()))["config"]
        phase = str(options["phase"])
        spare = len(self._nodes) - self._quorum
        may_miss = spare if spare and not self._needs_all(phase) else 0
        sent = {site: self._with_steps(site, content) for site, content in contents.items()}
        unasked = [site for site in self._nodes if site not in contents]
        outcome = exchange(
            self._link,
            sent,
            self._seconds,
            lambda online: may_miss - len(self._absent(unasked, online)),
        )
        for site in self._validator.malformed(contents, outcome.replies):
            del outcome.replies[site]
            outcome.errors[site] = ErrorCode.MALFORMED
        restarted = [site for site, why in outcome.errors.items() if why == ErrorCode.NEW_KEY]
        for site in (*outcome.replies, *restarted):
            self._silent.pop(site, None)
        missed = [site for site in contents if site not in (*outcome.replies, *restarted)]
        if missed:
            errors = {site: outcome.errors.get(site, ErrorCode.ABSENT) for site in missed}
            self._do_without(errors, unasked, may_miss, phase)
        if phase in SETUP:
            outcome.replies |= {
                site: self._recalled[site].get(phase, pack_reply({}, {})) for site in missed
            }
            for site, reply in outcome.replies.items():
                self._introductions[site][phase] = reply
        if phase == BEGIN:
            secrets_folder = Path(str(options["secrets_folder"]))
            store_introductions(secrets_folder, self._introductions, str(options["run"]))
        return outcome.replies, outcome.errors

    def _needs_all(self, phase: str) -> bool:
        if phase in OPENING:
            return not self._recalled
        return self._strategy.needs_every_client and phase not in RESULTS

    def _do_without(
        self, missed: dict[str, ErrorCode], unasked: list[str], may_miss: int, phase: str
    ) -> None:
        """Or stop the run, if too few sites are left."""
        with reaching():
            online = self._link.online()
        told = phase in OPENING and missed.keys() <= self._silent.keys()
        self._silent |= {site: online.get(site) for site in missed}
        late = f"is offline, or did not answer in {self._seconds:g} s"
        problems = [f"Site {site} {PROBLEMS.get(why, late)}." for site, why in missed.items()]
        others = self._absent(unasked, online)
        if len(missed) + len(others) > may_miss:
            if others:
                problems.append(f"Also absent: {listed(others)}.")
            needed = "Every site is needed" if not may_miss else f"{self._quorum} sites are needed"
            raise RunError(
                f"{' '.join(problems)} {needed} here. Mend that, and continue with `fedsim resume`"
                " or run again; see also runtime.deadline and runtime.min_nodes."
            )
        if not told:
            for problem in problems:
                console.warn(f"{problem} Going on without it.")

    def _absent(self, sites: list[str], online: Online) -> list[str]:
        """Those that are offline, or missed their latest request and have not reconnected."""
        return [s for s in sites if s not in online or self._silent.get(s) == online[s]]

    def _with_steps(self, site: str, content: RecordDict) -> RecordDict:
        options, steps = dict(content.config_records["config"]), self._steps[site]
        if options["phase"] in SETUP:
            steps.setdefault(str(options["phase"]), options)
            options = {"phase": options["phase"]}
        setup = {"session": self._session, "steps": json.dumps(list(steps.values()))}
        records = {"config": ConfigRecord(options), "setup": ConfigRecord(dict(setup))}
        return RecordDict({"arrays": content["arrays"], **records})
