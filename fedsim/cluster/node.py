"""`fedsim cluster node`: Flower's SuperNode, and the warm worker that answers its messages."""

import json
import os
import secrets
import signal
import sys
import time
import traceback
from contextlib import closing
from pathlib import Path
from typing import Any

from flwr.app import Error, Message, RecordDict

from fedsim.base import console, files
from fedsim.base.errors import InputError, RunError
from fedsim.cluster import flower
from fedsim.cluster.approval import Gate, Held
from fedsim.cluster.budget import Ledger
from fedsim.cluster.connection import NEWS_FILE, Connection
from fedsim.cluster.exchange import PING
from fedsim.cluster.key_agreement import KeyLost
from fedsim.cluster.processes import free_port, last_words, pause, running, stop_on_sigterm
from fedsim.cluster.secure_run import SecureRun
from fedsim.cluster.site import Site
from fedsim.cluster.site_run import SiteRun
from fedsim.cluster.terms import one_line
from fedsim.cluster.witness import Witness
from fedsim.protocol.messages import ErrorCode

MOST_RUNS = 3  # kept in memory; an older one is set up again if it goes on
NO_RECORD = "It can't write its record, and so sends nothing. The reason is in its node's output."


class Worker:
    def __init__(self, site: Site) -> None:
        self._site = site
        self.ledger = Ledger(site.folder / "ledger.json", site.budget)
        self._runs: dict[str, SiteRun] = {}  # by session, the latest last
        self._gate = Gate(site) if site.approval == "manual" else None
        self._witness = Witness(site)

    def answer(self, message: Message) -> Message:
        """All that leaves the site passes here."""
        options = message.content.config_records.get("config")
        if options is not None and options.get("phase") == PING:
            return Message(RecordDict(), reply_to=message)
        # What `_reply` learns of the message's run, however far it gets.
        self._visit: SiteRun | None = None
        self._asked: dict[str, Any] = {}
        reply = self._reply(message)
        try:
            self._witness.note(message, reply, self._visit, self._asked)
        except Exception as error:
            console.warn(f"A reply is kept back, as the record can't be written: {error!r}")
            return Message(Error(int(ErrorCode.STOPPED), NO_RECORD), reply_to=message)
        return reply

    def _reply(self, message: Message) -> Message:
        try:
            setup = message.content.config_records["setup"]
            session, steps = str(setup["session"]), json.loads(str(setup["steps"]))
            if self._gate is not None:
                request = self._gate.request(session, steps[0])
                self._asked = request.terms
                self._gate.admit(request, session, steps)
            kind = SiteRun if self._site.roster is None else SecureRun
            visit = self._visit = self._runs.pop(session, None) or kind(self._site, self.ledger)
            try:
                content = visit.answer(message, steps)
            finally:
                # An earlier session of the same run has a stale idea of what was spent.
                others = [(s, v) for s, v in self._runs.items() if not v.run or v.run != visit.run]
                self._runs = dict(others[1 - MOST_RUNS :])
            self._runs[session] = visit
            return Message(content, reply_to=message)
        except Held as held:
            return Message(Error(int(ErrorCode.HELD), str(held)), reply_to=message)
        except KeyLost:
            return Message(Error(int(ErrorCode.NEW_KEY), ""), reply_to=message)
        except (InputError, RunError) as error:
            console.warn(f"A request is refused. {one_line(error)}")
            code = ErrorCode.REFUSED if isinstance(error, InputError) else ErrorCode.STOPPED
            return Message(Error(int(code), str(error)), reply_to=message)
        except Exception:  # its text may hold data, so it stays here
            console.warn(traceback.format_exc())
            return Message(Error(int(ErrorCode.FAILED), ""), reply_to=message)


def serve(folder: Path, patience: float) -> None:
    site = Site.open(folder)
    os.umask(0o077)
    stop_on_sigterm()
    with files.locked(site.folder / "lock", f"The node of {site.folder} is already running."):
        worker = Worker(site)
        _introduce(site, worker.ledger)
        log = site.folder / "supernode.log"
        connection = Connection(site.server, site.folder / "connection.log")
        while True:
            connection.begin()
            _attend(site, worker, log, connection)
            connection.end()
            if connection.refused_for(patience):
                raise RunError(
                    f"{site.server} does not let this node in. Check that its key is registered "
                    "there, that no other node uses it, and that this machine's clock is right. "
                    f"Flower says:\n{last_words(log)}"
                )
            time.sleep(1)


def check_bundle(site: Site) -> None:
    for name in ("ca.crt", "node.key"):
        if not (site.folder / name).is_file():
            raise InputError(f"{site.folder / name} is missing. Copy the whole bundle.")


def standing(site: Site, ledger: Ledger) -> list[str]:
    """What the operator should know before any run."""
    lines = []
    if (budget := site.budget) is not None:
        spent = f"ε={ledger.spent():.4g} of {budget.epsilon:g} is spent"
        lines.append(f"Budget: {spent}, at δ={budget.delta:g} for each {budget.unit}")
    if site.roster is not None:
        lines.append(f"The roster's fingerprint: {site.roster.fingerprint}")
        lines.append("Compare it with the other operators directly, and not through the server.")
    if site.approval == "manual":
        lines.append("Each run waits for `fedsim cluster approve`.")
    return lines


def _introduce(site: Site, ledger: Ledger) -> None:
    check_bundle(site)
    (site.folder / "node.key").chmod(0o600)  # a copy may have lost its mode
    console.say(f"Site {site.name} is connecting to {site.server}")
    for line in standing(site, ledger):
        console.say(line)
    for advice in site.advice():
        console.warn(advice)


def _attend(site: Site, worker: Worker, log: Path, connection: Connection) -> None:
    """Until the SuperNode ends, as it does when the server restarts."""
    port, secret = free_port(), site.folder / "executor.key"
    secret.write_bytes(secrets.token_bytes(32))
    command = [
        *(sys.executable, "-m", "fedsim.cluster.supernode", "--superlink", site.server),
        *("--root-certificates", site.folder / "ca.crt", "--isolation", "process", "--port", port),
        *("--auth-supernode-private-key", site.folder / "node.key"),
        *("--superexec-auth-secret-file", secret),
    ]
    quiet = {"FLWR_HOME": str(site.folder / "flower"), "FLWR_LOG_LEVEL": "WARNING"}
    quiet[NEWS_FILE] = str(connection.path)
    latest = time.monotonic()
    with (
        running(command, log, signal.SIGUSR1, **quiet) as process,
        closing(flower.Inbox(port, secret)) as inbox,
    ):
        while process.poll() is None:
            connection.follow()
            try:
                if inbox.serve(worker.answer):
                    latest = time.monotonic()
            except Exception as error:  # the SuperNode would wait for the lost reply for ever
                console.warn(f"A message was lost on its way through the SuperNode: {error!r}")
                break
            pause(latest, most=1)
