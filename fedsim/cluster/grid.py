"""The Grid of a deployment. Its node i is the i-th site, whatever id Flower gave that."""

import json
import secrets
from collections import Counter
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ConfigRecord, Error, Message, RecordDict

from fedsim.aggregation.masks import KEY
from fedsim.base import console, files
from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, RunError, listed
from fedsim.cluster.analyst import Link, Online
from fedsim.cluster.exchange import Outcome, exchange, reaching
from fedsim.method.strategy import Strategy
from fedsim.privacy.settings import TRAIN, UPDATE
from fedsim.protocol.channel import LocalGrid
from fedsim.protocol.messages import (
    BEGIN,
    CHANGED,
    DESCRIBE,
    EXPORT,
    OWN_MODELS,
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

FINISH_SECONDS = 30.0  # for the sites to delete their keys
PROBLEMS = {
    ErrorCode.FAILED: "failed, for a reason that is in its operator's log",
    ErrorCode.MALFORMED: "sent a malformed reply",
}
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
