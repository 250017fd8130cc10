"""The Grid of a deployment. Its node i is the i-th site, whatever id Flower gave that."""

import json
import secrets
from typing import Any

from flwr.app import ConfigRecord, Error, Message, RecordDict

from fedsim import console
from fedsim.cluster import flower
from fedsim.cluster.exchange import PROBLEMS, exchange
from fedsim.cluster.screening import Screen
from fedsim.errors import RunError
from fedsim.messages import SETUP, Trouble, from_json_array, from_record, to_record
from fedsim.runtimes.local import LocalGrid


class SiteGrid(LocalGrid):
    def __init__(
        self, link: flower.Link, sites: list[str], seconds: float, quorum: int, by_row: bool
    ) -> None:
        super().__init__(sites)
        self._link, self._seconds, self._quorum = link, seconds, quorum
        self._session = secrets.token_hex(16)
        self._steps: dict[str, dict[str, Any]] = {site: {} for site in sites}
        self._screen = Screen(by_row)

    def set_up(self, phase: str, options: list[dict[str, Any]]) -> list[Any]:
        """One of the steps before the nodes exist, with each site's own options."""
        contents = {
            site: RecordDict(
                {"arrays": to_record({}), "config": ConfigRecord(own | {"phase": phase})}
            )
            for site, own in zip(self._nodes, options, strict=True)
        }
        replies = self._exchange(contents)[0]
        arrays = (from_record(replies[site].array_records["arrays"]) for site in contents)
        return [from_json_array(each["about"]) for each in arrays]

    def deliver(self, messages: list[Message]) -> list[Message]:
        asked = {self._nodes[message.metadata.dst_node_id - 1]: message for message in messages}
        if not asked:
            return []
        replies, troubles = self._exchange({site: m.content for site, m in asked.items()})
        return [
            Message(replies[site], reply_to=message)
            if site in replies
            else Message(Error(int(troubles.get(site, Trouble.ABSENT))), reply_to=message)
            for site, message in asked.items()
        ]

    def _exchange(
        self, contents: dict[str, RecordDict]
    ) -> tuple[dict[str, RecordDict], dict[str, Trouble]]:
        setting_up = next(iter(contents.values()))["config"]["phase"] in SETUP
        may_miss = 0 if setting_up else len(self._nodes) - self._quorum
        sent = {site: self._with_steps(site, content) for site, content in contents.items()}
        outcome = exchange(self._link, sent, self._seconds, may_miss)
        for site in self._screen.malformed(contents, outcome.replies):
            del outcome.replies[site]
            outcome.troubles[site] = Trouble.MALFORMED
        late = f"is offline, or did not answer in {self._seconds:g} s"
        problems = [
            f"Site {site} {PROBLEMS.get(outcome.troubles.get(site, Trouble.ABSENT), late)}."
            for site in contents
            if site not in outcome.replies
        ]
        if len(problems) > may_miss:
            needed = "Every site is needed" if not may_miss else f"{self._quorum} sites are needed"
            raise RunError(
                f"{' '.join(problems)} {needed} here. Mend that, and continue with `fedsim resume`"
                " or run again; see also runtime.deadline and runtime.min_nodes."
            )
        for problem in problems:
            console.warn(f"{problem} Going on without it.")
        return outcome.replies, outcome.troubles

    def _with_steps(self, site: str, content: RecordDict) -> RecordDict:
        options, steps = dict(content.config_records["config"]), self._steps[site]
        if options["phase"] in SETUP:
            steps.setdefault(str(options["phase"]), options)
            options = {"phase": options["phase"]}
        setup = {"session": self._session, "steps": json.dumps(list(steps.values()))}
        records = {"config": ConfigRecord(options), "setup": ConfigRecord(dict(setup))}
        return RecordDict({"arrays": content["arrays"], **records})
