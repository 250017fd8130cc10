"""What a node tells its operator and its record of each reply, before the reply leaves."""

import json
from contextlib import suppress
from typing import Any

from flwr.app import Message

from fedsim.base import console
from fedsim.cluster import record, terms
from fedsim.cluster.site import Site
from fedsim.cluster.site_comparison import COMPARE
from fedsim.cluster.site_run import SiteRun
from fedsim.protocol.messages import ROWS, SETUP, from_json_array, from_record

MOST_SESSIONS = 64  # kept in memory; an older one has its terms written again if it goes on
LONGEST_NAME = 100  # characters that are kept of a name that the server chose


class Witness:
    def __init__(self, site: Site) -> None:
        self._site = site
        # By session: what the record has of its terms, and whether the operator was told.
        self._known: dict[str, dict[str, Any]] = {}

    def note(
        self, message: Message, reply: Message, visit: SiteRun | None, asked: dict[str, Any]
    ) -> None:
        """`asked` has the terms on which an approval was sought, if one was."""
        setup = dict(message.content.config_records.get("setup", {}))
        options = dict(message.content.config_records.get("config", {}))
        session, phase = _name(setup.get("session", "")), _name(options.get("phase", ""))
        known, entry = self._known.get(session, {}), record.contents(reply)
        if entry.get("error") == "held":
            if known.get("held") == entry["reason"]:  # the server asks every second
                return
            asked = asked | {"held": entry["reason"]}
        found = asked | self._terms(visit, phase, reply)
        if not {"method", "columns"} <= (known | found).keys():
            found = {k: v for k, v in _claimed(setup).items() if k not in known} | found
        if news := {key: v for key, v in found.items() if key not in known or known[key] != v}:
            entry["terms"] = news
        if type(round_ := options.get("server-round")) is int:
            entry["round"] = round_
        record.append(self._site.folder, {"session": session, "phase": phase} | entry)
        self._known.pop(session, None)
        self._known = dict(list(self._known.items())[1 - MOST_SESSIONS :])
        self._known[session] = known | found
        if visit is not None and reply.has_content():
            self._warn(visit, phase, reply, self._known[session])

    def _terms(self, visit: SiteRun | None, phase: str, reply: Message) -> dict[str, Any]:
        if visit is None or not hasattr(visit, "config"):
            return {}
        found = terms.terms_of(visit.config, visit.secure)
        if visit.plan is not None:  # what is carried out, whatever the config says
            found["guarantee"] = {k: getattr(visit.plan.guarantee, k) for k in found["guarantee"]}
        if visit.run is not None:
            found["run"] = visit.run
        if phase == SETUP[0] and reply.has_content():
            about = from_record(reply.content.array_records["arrays"])["about"]
            found |= terms.columns_of(from_json_array(about))
        if visit.comparison is not None and visit.comparison.told:
            found["verdicts"] = visit.comparison.told
        return found

    def _warn(self, visit: SiteRun, phase: str, reply: Message, known: dict[str, Any]) -> None:
        warnings = []
        if not known.get("told"):  # at any phase, as a node that was restarted skips the first
            known["told"] = True
            console.say("A run is opening:")
            for line in terms.spelled(known):
                console.say(f"  {terms.one_line(line)}")
            warnings = terms.exposure(self._site, visit.config)
        if phase == "node.describe":  # the first reply with statistics of the rows
            sizes = from_record(reply.content.array_records["arrays"]).get(ROWS + "train")
            if sizes is not None and "columns" in known:
                warnings += terms.few_rows(self._site, visit.config, sizes, len(known["columns"]))
        if phase == COMPARE and "verdicts" in known:
            console.say(terms.one_line(terms.spelled({"verdicts": known["verdicts"]})[0]))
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
