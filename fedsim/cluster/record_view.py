"""`fedsim cluster log`: a site's record, run by run."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from fedsim.base import console
from fedsim.cluster import record
from fedsim.cluster.terms import one_line, spelled

EVENTS = {
    "held": "Held for approval",
    "refused": "Refused",
    "stopped": "Stopped",
    "failed": "Failed, and sent only that",
    "new_key": "Asked for new keys",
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
        self.last, terms = entry["time"], self.terms | entry.get("terms", {})
        spelled(terms)  # damage shows here, and spoils only this line
        self.terms = terms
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
    for entry in record.entries(folder):
        try:
            entry = entry or {}
            sessions.setdefault(entry["session"], Session(entry["time"])).add(entry)
        except (KeyError, TypeError, ValueError):
            damaged += 1
    runs: dict[str, list[Session]] = {}
    for name, session in sessions.items():
        run = session.terms.get("run")
        title = f"Run {run}" if run else f"A run that did not begin ({name})"
        runs.setdefault(title, []).append(session)
    for title, parts in runs.items():
        _show_run(title, parts)
    if not runs:
        console.say("This site has no record of sending anything.", stderr=False)
    if damaged:
        console.warn(
            f"Lines of {folder / record.FILE} that can't be read: {damaged:,}. If a crash or a "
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
