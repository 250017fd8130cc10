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

from flwr.app import Error, Message, RecordDict

from fedsim.base import console, files
from fedsim.base.errors import InputError, RunError
from fedsim.cluster import flower
from fedsim.cluster.budget import Ledger
from fedsim.cluster.connection import NEWS_FILE, Connection
from fedsim.cluster.exchange import PING
from fedsim.cluster.processes import free_port, last_words, pause, running, stop_on_sigterm
from fedsim.cluster.secure_run import KeyLost, SecureRun
from fedsim.cluster.site import Site
from fedsim.cluster.site_run import SiteRun
from fedsim.protocol.messages import ErrorCode

MOST_RUNS = 3  # kept in memory; an older one is set up again if it goes on


class Worker:
    def __init__(self, site: Site) -> None:
        self._site = site
        self.ledger = Ledger(site.folder / "ledger.json", site.budget)
        self._runs: dict[str, SiteRun] = {}  # by session, the latest last

    def answer(self, message: Message) -> Message:
        try:
            if message.content["config"]["phase"] == PING:
                return Message(RecordDict(), reply_to=message)
            setup = message.content.config_records["setup"]
            session = str(setup["session"])
            kind = SiteRun if self._site.roster is None else SecureRun
            visit = self._runs.pop(session, None) or kind(self._site, self.ledger)
            try:
                content = visit.answer(message, json.loads(str(setup["steps"])))
            finally:
                # An earlier session of the same run has a stale idea of what was spent.
                others = [(s, v) for s, v in self._runs.items() if not v.run or v.run != visit.run]
                self._runs = dict(others[1 - MOST_RUNS :])
            self._runs[session] = visit
            return Message(content, reply_to=message)
        except KeyLost:
            return Message(Error(int(ErrorCode.NEW_KEY), ""), reply_to=message)
        except (InputError, RunError) as error:
            console.warn(f"A request is refused. {error}")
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


def _introduce(site: Site, ledger: Ledger) -> None:
    for name in ("ca.crt", "node.key"):
        if not (site.folder / name).is_file():
            raise InputError(f"{site.folder / name} is missing. Copy the whole bundle.")
    (site.folder / "node.key").chmod(0o600)  # a copy may have lost its mode
    console.say(f"Site {site.name} is connecting to {site.server}")
    if (budget := site.budget) is not None:
        spent = f"ε={ledger.spent():.4g} of {budget.epsilon:g} is spent"
        console.say(f"Budget: {spent}, at δ={budget.delta:g} for each {budget.unit}")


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
