"""`fedsim cluster node`: Flower's SuperNode, and the warm worker that answers its messages."""

import json
import os
import secrets
import signal
import ssl
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import httpx
from flwr.app import Error, Message, RecordDict

from fedsim.base import console, files
from fedsim.base.errors import InputError, RunError
from fedsim.base.processes import free_port, last_words, pause, running, stop_on_sigterm
from fedsim.cluster import flower
from fedsim.cluster.connection import NEWS_FILE, Connection
from fedsim.cluster.grid import PING
from fedsim.config import overrides
from fedsim.config.config import Config
from fedsim.data.spelling import name_key
from fedsim.data.tables.reader import TableReader
from fedsim.protocol.messages import ErrorCode
from fedsim.site import keys, terms
from fedsim.site.approval import Gate, Held
from fedsim.site.budget import Ledger
from fedsim.site.data import SiteData
from fedsim.site.keys import KeyLost
from fedsim.site.record import AuditLog
from fedsim.site.rules import ROWS_REFUSED
from fedsim.site.run import SiteRun
from fedsim.site.secure_run import SecureRun
from fedsim.site.settings import Site
from fedsim.site.terms import one_line

MOST_RUNS = 3  # kept in memory; an older one is set up again if it goes on
NO_RECORD = "It can't write its record, and so sends nothing. The reason is in its node's output."


class Worker:
    def __init__(self, site: Site) -> None:
        self._site = site
        self.ledger = Ledger(site.folder / "ledger.json", site.budget)
        self._runs: dict[str, SiteRun] = {}  # by session, the latest last
        self._gate = Gate(site) if site.approval == "manual" else None
        self._audit_log = AuditLog(site)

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
            self._audit_log.note(message, reply, self._visit, self._asked)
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


# -- `fedsim cluster check`: is a site ready, and what would a run get from it?

CONNECT_SECONDS = 10
ANY_TARGET = "(the run's)"


def check(folder: Path, words: list[str]) -> None:
    """`words` are those of a run to try. Every part is tried, so that all faults show at once."""
    _show_identity(folder)
    site, faults = Site.open(folder), list[InputError | RunError]()
    parts: list[Callable[[], None]] = [
        lambda: _show_rules(site),
        lambda: _show_run(site, words),
        lambda: _connect(site),
    ]
    for part in parts:
        try:
            part()
        except (InputError, RunError) as error:
            faults.append(error)
    if faults:
        raise type(faults[0])("\n".join(map(str, faults)))
    _say("The site is ready.")


def _show_identity(folder: Path) -> None:
    """Before site.yaml is checked, as the operators need their lines to complete it."""
    stored = {}
    with suppress(InputError):
        stored = files.read_yaml(folder / "site.yaml")
    # If the file is unreadable it may have a roster, and a new key would hide the old one's loss.
    pinned = stored.get("roster") is not None if stored else _mentions_a_key(folder)
    key = keys.identity(folder, create=not pinned).public_key()
    _say(
        "This site's line for a roster:", f"  {stored.get('name', 'NAME')}: {keys.spelled_key(key)}"
    )
    if not pinned:
        _say(
            "No roster is pinned, so sums leave without masks. To pin one, get every site's line "
            "from its operator. In site.yaml, change `roster: null` to `roster:`, and put them "
            "all under it, indented."
        )


def _mentions_a_key(folder: Path) -> bool:
    return b"ssh-ed25519" in (folder / "site.yaml").read_bytes()


def _show_rules(site: Site) -> None:
    _say(*standing(site, Ledger(site.folder / "ledger.json", site.budget)))
    for advice in site.advice():
        console.warn(advice)


def _show_run(site: Site, words: list[str]) -> None:
    if not words:  # no method is named, and any will do to read the file
        site = replace(site, methods=None)
    config, chosen = _config(site, words)
    source = config.data.load()  # here its errors may quote the file
    _say(f"The data can be read, and have {len(source.y):,} rows.")
    if words and config.make_client().sends_rows and not site.allow_rows:
        raise InputError(ROWS_REFUSED)
    if (
        site.budget is not None
        and words
        and getattr(config.privacy, "trust", "") in ("", "central")
    ):
        raise InputError("This site has a budget, and would refuse a run without its own noise.")
    data = SiteData(site, config)
    asked = terms.columns_of(data.outline())
    sizes = data.rehearsed_sizes(refusing=bool(words))
    if words:
        lines = terms.spelled(terms.terms_of(config, site.roster is not None) | asked)
    elif chosen:
        lines = [f"Columns: {', '.join([*asked['columns'], asked['target']])}"]
    else:
        lines = terms.spelled(asked)
    if site.budget is not None and not words:
        _say("A run must add its noise here. Give its words to see what it would get.")
        _say(*(f"  {line}" for line in lines))
        return
    _say("This run would get:" if words else "A run without noise would get:")
    _say(*(f"  {line}" for line in lines + terms.leaving(site, config) + terms.verdicts(config)))
    small = terms.few_rows(site, config, sizes, len(asked["columns"]))
    for warning in terms.exposure(site, config) + small:
        console.warn(warning)


def _config(site: Site, words: list[str]) -> tuple[Config, bool]:
    """Also whether the target is a column that was chosen here, for want of a run's."""
    kind = "npz" if str(site.data.get("path")).lower().endswith(".npz") else "csv"
    kind = "torch" if site.data.get("factory") else kind
    usual = [] if any(word.startswith("data=") for word in words) else [f"data={kind}"]
    tree = overrides.compose([*usual, *words])
    asked = tree["data"]
    named = site.data.get("target") or site.data.get("formula") or asked.get("formula")
    if named or asked.get("target") != "???":
        return site.config(tree), False

    def with_target(name: str) -> Config:
        return site.config(tree | {"data": asked | {"target": name}})

    reader = with_target(ANY_TARGET).data
    if not isinstance(reader, TableReader):
        raise InputError("Add data.target=NAME to the command.")
    taken = [reader.client or "", *reader.exclude, *(reader.features or [])]
    names = [name for name in reader.header() if name_key(name) not in map(name_key, taken)]
    faults = []
    for name in reversed(names):
        try:
            with_target(name).data.load()
            return with_target(name), True
        except InputError as error:  # another column may do
            faults.append(error)
            if len(faults) == 3:
                break
    raise faults[0] if faults else InputError("The file has no column left to be a run's target.")


def _connect(site: Site) -> None:
    """It doesn't log in, as that would take the place of a node that is running."""
    check_bundle(site)
    try:
        trusted = ssl.create_default_context(cafile=site.folder / "ca.crt")
    except ssl.SSLError:
        raise InputError(f"{site.folder / 'ca.crt'} is damaged. Copy it again.") from None
    flower.bypass_proxies()
    try:
        url = f"https://{site.server}/v1/fleet/"
        status = httpx.get(url, verify=trusted, timeout=CONNECT_SECONDS).status_code
    except httpx.HTTPError as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise RunError(
                f"What answers at {site.server} does not have this cluster's certificate "
                f"({error}). Check `server` in site.yaml, and that no proxy replaces certificates."
            ) from None
        raise RunError(
            f"{site.server} can't be reached ({error}). Is the server running, and its port open?"
        ) from None
    if httpx.codes.is_server_error(status):
        raise RunError(
            f"The gateway at {site.server} answers, but the server behind it does not (HTTP "
            f"status {status}). Have `fedsim cluster server` started again."
        )
    _say(f"{site.server} answers, and has this cluster's certificate.")


def _say(*lines: str) -> None:
    for line in lines:
        console.say(terms.one_line(line), stderr=False)
