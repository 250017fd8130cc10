"""The Grid of a deployment. Its node i is the i-th site, whatever id Flower gave that."""

import json
import secrets
from pathlib import Path
from typing import Any

from flwr.app import ConfigRecord, Error, Message, RecordDict

from fedsim.base import console
from fedsim.base.arrays import Arrays
from fedsim.base.errors import RunError, listed
from fedsim.cluster import flower, introductions
from fedsim.cluster.exchange import PROBLEMS, Online, exchange, reaching
from fedsim.cluster.introductions import Introductions
from fedsim.cluster.site_comparison import COMPARE, MATCH
from fedsim.cluster.validation import ReplyValidator
from fedsim.method.strategy import Strategy
from fedsim.protocol.grid import LocalGrid
from fedsim.protocol.messages import (
    BEGIN,
    EXPORT,
    SCORE,
    SETUP,
    ErrorCode,
    from_json_array,
    from_record,
    pack_reply,
    to_record,
)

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
        may_miss = 0 if self._needs_all(phase) else len(self._nodes) - self._quorum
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
            vault = Path(str(options["vault"]))
            introductions.store(vault, self._introductions, str(options["run"]))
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
