"""A site's answer to a request that an analyst has signed. All that leaves passes here."""

import json
import traceback
from typing import Any

from flwr.app import Error, Message, RecordDict

from fedsim.base import console
from fedsim.base.errors import InputError, RunError
from fedsim.protocol.messages import PING, ErrorCode, pack_reply
from fedsim.site import approval
from fedsim.site.approval import Approvals, Held
from fedsim.site.charter import Identity
from fedsim.site.lasting import discard_key
from fedsim.site.record import AuditLog, append_entry
from fedsim.site.run import FINISH, Holdings, SiteRun
from fedsim.site.secure_run import KeyAgreement, KeyLost, SecureRun
from fedsim.site.settings import Site
from fedsim.site.table.cells import RowsRefusal
from fedsim.site.terms import one_line

MOST_RUNS = 3  # kept in memory; an older one is set up again if it goes on
MOST_CONNECTIONS = 16  # whose keys are kept; an older one's are agreed again
NO_RECORD = "It can't write its record, and so sends nothing. The reason is in its node's output."
BARRED = "Its operator has barred you. Ask the operator, who can change `barred` in site.yaml."


class Worker:
    def __init__(self, site: Site) -> None:
        self._site, self.holdings = site, Holdings.of(site)
        self._runs: dict[tuple[str, str], SiteRun] = {}  # by analyst and session, the latest last
        self._keys: dict[tuple[str, ...], KeyAgreement] = {}  # by analyst, connection and sites
        self._approvals = Approvals(site, self.holdings.published)
        self._audit_log = AuditLog(site)

    def answer(self, message: Message, analyst: str) -> Message:
        options = message.content.config_records.get("config")
        if options is not None and options.get("phase") == PING:
            return Message(RecordDict(), reply_to=message)
        # What `_reply` learns of the message's run, however far it gets.
        self._visit: SiteRun | None = None
        self._asked: dict[str, Any] = {"analyst": analyst}
        reply = self._reply(message, analyst)
        try:
            self._audit_log.note(message, reply, self._visit, self._asked)
        except Exception as error:
            console.warn(f"A reply is kept back, as the record can't be written: {error!r}")
            return Message(Error(int(ErrorCode.STOPPED), NO_RECORD), reply_to=message)
        return reply

    def note_turned_away(self, reason: str) -> None:
        console.warn(f"A request is turned away. {reason}")
        entry = {"session": "", "phase": "its envelope", "error": "turned_away", "reason": reason}
        append_entry(self._site.folder, entry)

    def _reply(self, message: Message, analyst: str) -> Message:
        try:
            return Message(self._content(message, analyst), reply_to=message)
        except Held as held:
            return Message(Error(int(ErrorCode.HELD), str(held)), reply_to=message)
        except KeyLost:
            return Message(Error(int(ErrorCode.NEW_KEY), ""), reply_to=message)
        except (InputError, RunError) as error:
            console.warn(f"A request of {analyst} is refused. {one_line(error)}")
            code = ErrorCode.REFUSED if isinstance(error, InputError) else ErrorCode.STOPPED
            return Message(Error(int(code), str(error)), reply_to=message)
        except Exception:  # its text may hold data, so it stays here
            console.warn(traceback.format_exc())
            return Message(Error(int(ErrorCode.FAILED), ""), reply_to=message)

    def _content(self, message: Message, analyst: str) -> RecordDict:
        setup, site = message.content.config_records["setup"], self._site
        session, steps = str(setup["session"]), json.loads(str(setup["steps"]))
        if (options := message.content.config_records["config"])["phase"] == FINISH:
            run = str(options["run"])
            self._runs = {key: each for key, each in self._runs.items() if each.run != run}
            discard_key(site, run)
            return pack_reply({}, {})
        if analyst in site.barred:
            raise InputError(BARRED)
        approval.refuse_suspended(site.folder, analyst)
        if site.approval == "manual" and not self._approvals.covers(analyst, steps[0]):
            request = self._approvals.request(analyst, session, steps[0])
            self._asked = request.terms
            self._approvals.admit(request, session, steps)
        visit = self._runs.pop((analyst, session), None)
        connection = str(setup["connection"])
        agreement = analyst, connection, str(steps[0].get("sites"))
        visit = self._visit = visit or self._new_run(agreement, steps[0])
        try:
            content = visit.answer(message, steps)
        except Exception as error:
            self._keys.pop(agreement, None)  # the run is set up anew, with new masks
            if isinstance(error, RowsRefusal) and self.holdings.gate is not None:
                counted = approval.count_refusal(site.folder, analyst, steps[0], str(error))
                raise InputError(f"{error} {counted}") from None
            raise
        finally:
            # An earlier session of the same run has a stale idea of what was spent.
            others = [(s, v) for s, v in self._runs.items() if not v.run or v.run != visit.run]
            self._runs = dict(others[1 - MOST_RUNS :])
        self._runs[analyst, session] = visit
        return content

    def _new_run(self, agreement: tuple[str, ...], opening: dict[str, Any]) -> SiteRun:
        site, (analyst, connection, sites) = self._site, agreement
        if not opening.get("secure"):
            return SiteRun(site, self.holdings, analyst)
        keys = self._keys.pop(agreement, None) or KeyAgreement(
            site.name, Identity(site.folder), site.charter, connection, json.loads(sites)
        )
        self._keys = dict(list(self._keys.items())[1 - MOST_CONNECTIONS :]) | {agreement: keys}
        return SecureRun(site, self.holdings, analyst, keys)
