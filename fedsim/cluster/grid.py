"""The Grid of a deployment. Its node i is the i-th site, whatever id Flower gave that."""

import json
import math
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import pairwise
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
from fedsim.cluster.analyst import Arrival, Link, Online
from fedsim.method.strategy import Strategy
from fedsim.privacy.settings import TRAIN, UPDATE
from fedsim.protocol.channel import LocalGrid
from fedsim.protocol.messages import (
    BEGIN,
    CHANGED,
    DESCRIBE,
    EXPORT,
    OWN_MODELS,
    PING,
    RELEASE,
    ROWS,
    SCORE,
    SETUP,
    SPLIT,
    ErrorCode,
    from_json_array,
    from_record,
    pack_reply,
    split_rows,
    to_record,
)
from fedsim.site.comparison import COMPARE, MATCH
from fedsim.site.run import FINISH

# -- The analyst's side of one exchange with the sites: deadlines, rejoining, and the quorum.

PING_SECONDS = 5.0  # before the first, and for a reply to follow the answer to one
LONGEST_PING_SECONDS = 60.0
AGAIN_SECONDS = 1.0  # before a request is sent again
FINISH_SECONDS = 30.0  # for the sites to delete their keys
PROBLEMS = {
    ErrorCode.FAILED: "failed, for a reason that is in its operator's log",
    ErrorCode.MALFORMED: "sent a malformed reply",
}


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
    # Each site has been sent other models.
    is_own = OWN_MODELS in asked["config"] and UPDATE in shapes
    if is_own and shapes.pop(UPDATE) != tuple(asked.array_records["arrays"]["models"].shape):
        return None
    shapes |= {ROWS + name: array.shape[1:] for name, array in rows.items()}
    return tuple(sorted(shapes.items()))


# -- The Grid.

RESULTS = (SCORE, EXPORT)  # phases that change no model, so that no method needs every site
OPENING = (*SETUP, COMPARE, MATCH)


class SiteGrid(LocalGrid):
    def __init__(
        self,
        link: Link,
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
        self._has_keys, self.known_to_differ = False, link.known_to_differ
        self._introductions: Introductions = {site: {} for site in sites}
        self._strategy = strategy
        self._validator = ReplyValidator(by_row=strategy.unit == "example")
        # The sites that missed their latest request, each with the connection that it then had.
        self._silent: dict[str, tuple[int, str] | None] = {}

    def set_up(self, phase: str, options: list[dict[str, Any]]) -> list[Any]:
        """One of the steps before the nodes exist, with each site's own options."""
        replies = self._put(phase, options)
        return [from_json_array(replies[site]["about"]) for site in self._nodes]

    def split(self, bounds: np.ndarray, shared: dict[str, Any]) -> list[Any]:
        """As `set_up`. One exchange also brings the descriptions, which are asked for next."""
        for site, first in zip(self._nodes, bounds[:-1].tolist(), strict=True):
            self._steps[site][SPLIT] = {"first": first} | shared | {"phase": SPLIT}
        ids = [{ROWS + "id": np.arange(*ends)} for ends in pairwise(bounds)]
        replies = self._put(DESCRIBE, [{}] * len(ids), ids)
        # What an earlier release stored has the two replies apart.
        earlier = {s: r[SPLIT] for s, r in self._recalled.items() if SPLIT in r}
        remarks = {s: from_record(r.array_records["arrays"])["about"] for s, r in earlier.items()}
        remarks |= {site: each.pop("about") for site, each in replies.items() if "about" in each}
        self._described = {site: pack_reply(each, {}) for site, each in replies.items()}
        return [from_json_array(remarks[site]) for site in self._nodes]

    def ask(self, phase: str, question: str) -> dict[str, Arrays]:
        """The sites' answers to a question during the set-up. A resume does without the absent."""
        return self._put(phase, [{"question": question}] * len(self._nodes))

    @property
    def sites(self) -> list[str]:
        return list(self._nodes)

    def _put(
        self, phase: str, options: list[dict[str, Any]], arrays: list[Arrays] | None = None
    ) -> dict[str, Arrays]:
        each = zip(self._nodes, options, arrays or [{}] * len(options), strict=True)
        contents = {
            site: RecordDict(
                {"arrays": to_record(named), "config": ConfigRecord(own | {"phase": phase})}
            )
            for site, own, named in each
        }
        replies = self._exchange(contents)[0]
        answered = (site for site in contents if site in replies)
        return {site: from_record(replies[site].array_records["arrays"]) for site in answered}

    def finish(self) -> None:
        """Once a release has its results, which stand whatever the sites answer."""
        runs = [steps[BEGIN]["run"] for steps in self._steps.values() if BEGIN in steps]
        if not runs:
            return
        config = ConfigRecord({"phase": FINISH, "run": runs[0]})
        content = RecordDict({"arrays": to_record({}), "config": config})
        sent = {site: self._with_steps(site, content) for site in self._nodes}
        done = Outcome()
        with suppress(InputError, RunError):
            seconds = min(self._seconds, FINISH_SECONDS)
            done = exchange(self._link, sent, seconds, lambda _: len(sent))
        if unsure := [site for site in sent if site not in done.replies]:
            console.warn(
                f"These sites may still hold the run's secret key: {listed(unsure)}. Ask their "
                f"operators to delete runs/{runs[0]}/key."
            )

    def begin_anew(self, without: list[str]) -> None:
        """Once those sites have said that they have no rows for the run."""
        self._nodes = [site for site in self._nodes if site not in without]
        self._quorum = min(self._quorum, len(self._nodes))
        self._session = secrets.token_hex(16)
        self._steps = {site: {} for site in self._nodes}
        self._introductions = {site: {} for site in self._nodes}

    def reorder(self, sites: list[str]) -> None:
        """Before the clients have their numbers."""
        self._nodes = sites

    def deliver(self, messages: list[Message]) -> list[Message]:
        asked = {self._nodes[message.metadata.dst_node_id - 1]: message for message in messages}
        if not asked:
            return []
        if messages[0].content["config"]["phase"] == DESCRIBE:
            return [Message(self._described[site], reply_to=m) for site, m in asked.items()]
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
        together = frozenset(contents)
        # An earlier run of the link has agreed on keys. A site that has lost its own will say so.
        if phase == KEY and not self._has_keys and together in self._link.keys:
            self._has_keys = True
            return self._link.keys[together], {}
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
        heard = {*outcome.replies, *restarted}
        for site in heard:
            self._silent.pop(site, None)
        missed = [site for site in contents if site not in heard]
        if missed:
            errors = {site: outcome.errors.get(site, ErrorCode.ABSENT) for site in missed}
            self._do_without(errors, unasked, may_miss, phase)
        if phase in SETUP:
            outcome.replies |= {
                site: self._recalled[site].get(phase, pack_reply({}, {})) for site in missed
            }
            for site, reply in outcome.replies.items():
                self._introductions[site][phase] = reply
        if phase == KEY:
            self._has_keys, self._link.keys[together] = True, outcome.replies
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
        setup = {"session": self._session, "connection": self._link.id}
        setup["steps"] = json.dumps(list(steps.values()))
        records = {"config": ConfigRecord(options), "setup": ConfigRecord(dict(setup))}
        return RecordDict({"arrays": content["arrays"], **records})
