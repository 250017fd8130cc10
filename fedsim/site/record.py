"""A site's record of all that it sent: a line of JSON for each reply, only ever appended.

A node writes it before a reply leaves, and `fedsim cluster log` shows it run by run.
"""

import json
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from flwr.app import Message, RecordDict

from fedsim.base import console, files
from fedsim.protocol.messages import DESCRIBE, SETUP, ErrorCode, from_json_array, from_record
from fedsim.site import terms
from fedsim.site.comparison import COMPARE
from fedsim.site.run import SiteRun
from fedsim.site.settings import Site
from fedsim.site.terms import one_line, spelled

RECORD_FILE = "record.jsonl"  # in a site's folder
MOST_SESSIONS = 64  # kept in memory; an older one has its terms written again if it goes on
LONGEST_NAME = 100  # characters that are kept of a name that an analyst chose


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def append_entry(folder: Path, entry: dict[str, Any]) -> None:
    """It is on disk when this returns."""
    line = json.dumps({"format": files.FORMAT, "time": now()} | entry, separators=(",", ":"))
    with open(folder / RECORD_FILE, "a+b", opener=partial(os.open, mode=0o600)) as file:
        if size := file.seek(0, os.SEEK_END):
            file.seek(size - 1)
            line = line if file.read(1) == b"\n" else "\n" + line  # a crash tore the last one
        file.write(line.encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())
    if not size:
        files.sync_folder(folder)


def read_entries(folder: Path) -> Iterator[dict[str, Any] | None]:
    """None stands for a line that is torn or damaged."""
    path = folder / RECORD_FILE
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                entry = json.loads(line)
            except ValueError:
                entry = None
            if isinstance(entry, dict) and isinstance(entry.get("format"), int):
                files.check_format(entry, path)
                yield entry
            else:
                yield None


def contents(reply: Message) -> dict[str, Any]:
    if reply.has_error():
        return {"error": ErrorCode(reply.error.code).name.lower(), "reason": reply.error.reason}
    return {"sent": list(_items(reply.content))}


def _items(content: RecordDict) -> Iterator[tuple[str, str, list[int], int]]:
    """The name, type, shape and bytes of each."""
    for arrays in content.array_records.values():
        for name, array in arrays.items():
            yield name, array.dtype, list(array.shape), len(array.data)
    records: list[Any] = [*content.metric_records.values(), *content.config_records.values()]
    for values in records:
        for name, value in values.items():
            parts: list[Any] = value if isinstance(value, list) else [value]
            shape = [len(parts)] if isinstance(value, list) else []
            parts = [part.encode() if isinstance(part, str) else part for part in parts]
            size = sum(len(part) if isinstance(part, bytes) else 8 for part in parts)
            yield name, "text" if parts and isinstance(parts[0], bytes) else "number", shape, size


class AuditLog:
    """It tells the record of each reply, and the operator of each run."""

    def __init__(self, site: Site) -> None:
        self._site = site
        # By session: what the record has of its terms, and whether the operator was told.
        self._known: dict[str, dict[str, Any]] = {}

    def note(
        self, message: Message, reply: Message, visit: SiteRun | None, asked: dict[str, Any]
    ) -> None:
        """`asked` has the analyst, and any terms on which an approval was sought."""
        setup = dict(message.content.config_records.get("setup", {}))
        options = dict(message.content.config_records.get("config", {}))
        session, phase = _name(setup.get("session", "")), _name(options.get("phase", ""))
        known, entry = self._known.get(session, {}), {"analyst": asked["analyst"]} | contents(reply)
        if entry.get("error") == "held":
            if known.get("held") == entry["reason"]:  # the analyst asks every second
                return
            asked = asked | {"held": entry["reason"]}
        found = asked | self._terms(visit, phase, reply)
        if not {"method", "columns"} <= (known | found).keys():
            found = {k: v for k, v in _claimed(setup).items() if k not in known} | found
        if news := {key: v for key, v in found.items() if key not in known or known[key] != v}:
            entry["terms"] = news
        if type(round_ := options.get("server-round")) is int:
            entry["round"] = round_
        append_entry(self._site.folder, {"session": session, "phase": phase} | entry)
        self._known.pop(session, None)
        self._known = dict(list(self._known.items())[1 - MOST_SESSIONS :])
        self._known[session] = known | found
        if visit is not None and reply.has_content():
            self._warn(visit, phase, self._known[session])

    def _terms(self, visit: SiteRun | None, phase: str, reply: Message) -> dict[str, Any]:
        if visit is None or not hasattr(visit, "config"):
            return {}
        found = terms.terms_of(visit.config, visit.secure)
        if visit.plan is not None:  # what is carried out, whatever the config says
            found["guarantee"] = {k: getattr(visit.plan.guarantee, k) for k in found["guarantee"]}
        if visit.run is not None:
            found["run"] = visit.run
        if phase == SETUP[0] and reply.has_content():
            about = from_json_array(from_record(reply.content.array_records["arrays"])["about"])
            found |= {} if "empty" in about else terms.columns_of(about)
        if visit.comparison is not None and visit.comparison.told:
            found["verdicts"] = visit.comparison.told
        return found

    def _warn(self, visit: SiteRun, phase: str, known: dict[str, Any]) -> None:
        warnings = []
        if not known.get("told"):  # at any phase, as a node that was restarted skips the first
            known["told"] = True
            console.say("A run is opening:")
            for line in spelled(known):
                console.say(f"  {one_line(line)}")
            warnings = terms.exposure(visit.site, visit.config, visit.secure)
        if phase == DESCRIBE and "columns" in known:  # the first with statistics of the rows
            sizes = visit.sizes["train"]
            warnings += terms.few_rows(visit.site, visit.config, sizes, len(known["columns"]))
        if phase == COMPARE and "verdicts" in known:
            console.say(one_line(spelled({"verdicts": known["verdicts"]})[0]))
        for warning in warnings:
            console.warn(warning)


def _claimed(setup: dict[str, Any]) -> dict[str, Any]:
    """What the set-up says, for a run that was refused, or whose opening this node missed."""
    found: dict[str, Any] = {}
    with suppress(LookupError, TypeError, ValueError):  # it may be refused for its form
        steps = json.loads(setup["steps"])
        found["method"] = _name(json.loads(steps[0]["config"])["strategy"]["name"])
        for schema in (json.loads(step["schema"]) for step in steps if "schema" in step):
            found |= {"columns": list(map(str, schema["columns"])), "target": schema["target"]}
    return found


def _name(value: object) -> str:
    return str(value)[:LONGEST_NAME]


# -- `fedsim cluster log`: a site's record, run by run.

EVENTS = {
    "held": "Held for approval",
    "refused": "Refused",
    "stopped": "Stopped",
    "failed": "Failed, and sent only that",
    "new_key": "Asked for new keys",
    "turned_away": "Turned away",
}


@dataclass
class Session:
    """One `fedsim run` or `fedsim resume`, as the site saw it."""

    first: str
    last: str = ""
    terms: dict[str, Any] = field(default_factory=dict)
    events: Counter[str] = field(default_factory=Counter)
    times: Counter[tuple[str, ...]] = field(default_factory=Counter)  # by phase, name, type, shape
    sizes: Counter[tuple[str, ...]] = field(default_factory=Counter)

    def add(self, entry: dict[str, Any]) -> None:
        self.last, known = entry["time"], self.terms | entry.get("terms", {})
        spelled(known)  # damage shows here, and spoils only this line
        self.terms = known
        if "error" in entry:
            event = f"{EVENTS.get(entry['error'], entry['error'])}, at {entry['phase']}"
            self.events[f"{event}: {entry['reason']}" if entry["reason"] else event] += 1
        for name, kind, shape, size in entry.get("sent", ()):
            item = tuple(map(one_line, (entry["phase"], name, kind, tuple(shape))))
            self.sizes[item] += size
            self.times[item] += 1


def show(folder: Path) -> None:
    sessions: dict[str, Session] = {}
    damaged = 0
    for entry in read_entries(folder):
        try:
            entry = entry or {}
            sessions.setdefault(entry["session"], Session(entry["time"])).add(entry)
        except (KeyError, TypeError, ValueError):
            damaged += 1
    runs: dict[str, list[Session]] = {}
    for name, session in sessions.items():
        run = session.terms.get("run")
        title = f"Run {run}" if run else f"A run that did not begin ({name})"
        title = title if name else "Requests that were not read"
        runs.setdefault(title, []).append(session)
    for title, parts in runs.items():
        _show_run(title, parts)
    if not runs:
        console.say("This site has no record of sending anything.", stderr=False)
    if damaged:
        console.warn(
            f"Lines of {folder / RECORD_FILE} that can't be read: {damaged:,}. If a crash or a "
            "full disk cut a line short, its reply did not leave."
        )


def _show_run(title: str, sessions: list[Session]) -> None:
    console.say(one_line(title), "bold", stderr=False)
    shown: list[str] = []
    for session in sessions:
        lines = [f"{'Resumed' if shown else 'Time'}: {session.first} to {session.last}"]
        lines += [line for line in spelled(session.terms) if line not in shown]
        lines += [text + (f" ({n:,} times)" if n > 1 else "") for text, n in session.events.items()]
        shown += lines
    for line in shown:
        console.say(f"  {one_line(line)}", stderr=False)
    times = sum((session.times for session in sessions), Counter[tuple[str, ...]]())
    rows = [(*item, n, sum(s.sizes[item] for s in sessions)) for item, n in times.items()]
    table = pd.DataFrame(rows, columns=["phase", "name", "type", "shape", "times", "bytes"])
    if rows:
        console.show_table(f"  Sent: {table['bytes'].sum():,} bytes", table, most_rows=None)
    else:
        console.say("  Sent: nothing else\n", stderr=False)
