"""`approval: manual`: runs that wait for the site's operator, and the operator's decisions.

A request is a file, named by a hash of the run's config and of all that the operator is shown.
The node writes it, the operator puts a decision in its place, and the node renames that to use it.
So the two processes need no lock, and a decision can serve only once.
"""

import hashlib
import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedsim.base import console, files
from fedsim.base.errors import InputError
from fedsim.config.config import Config
from fedsim.protocol.messages import BEGIN
from fedsim.site import record, terms
from fedsim.site.data import SiteData
from fedsim.site.settings import Site

FOLDER = "approvals"  # in a site's folder
DIGITS = 16  # of a request's hash, which the operator types
MOST_SESSIONS = 64  # kept in memory; an older one is looked up again if it goes on
INCIDENTAL = ("device", "workdir")  # a resume may change them, and they change nothing that leaves


class Held(Exception):
    """Its text is the request's id."""


@dataclass
class Request:
    digest: str
    shown: list[str]
    terms: dict[str, Any]
    announced: bool = False
    admitted: list[Any] | None = None  # the set-up steps that were last let through

    @classmethod
    def of(cls, site: Site, opening: dict[str, Any]) -> "Request":
        tree = json.loads(opening["config"])
        config = site.config(tree | {"init": None})
        asked = terms.terms_of(config, site.roster is not None)
        warnings = terms.exposure(site, config)
        try:
            data = SiteData(site, config)
            asked |= terms.columns_of(data.outline())
            sizes = data.rehearsed_sizes()
            warnings += terms.few_rows(site, config, sizes, len(asked["columns"]))
            outcome = terms.leaving(site, config)
        except InputError as error:  # which tells of the data too, and so waits as well
            outcome = [f"Would leave: this refusal. {error}"]
        shown = [*terms.spelled(asked), _settings(config), *outcome]
        shown += [f"Warning: {warning}" for warning in warnings]
        if "sites" in opening:
            shown.append(f"Sites: {opening['sites']}")
        tree = {key: value for key, value in tree.items() if key not in INCIDENTAL}
        # The last lines follow from the tree, and stored approvals were hashed without them.
        more = terms.verdicts(config) + terms.changes(tree)
        return cls(_hashed(tree, shown), shown + more, asked)


class Gate:
    def __init__(self, site: Site) -> None:
        self._site, self._folder = site, site.folder / FOLDER
        self._requests: dict[str, Request] = {}

    def request(self, session: str, opening: dict[str, Any]) -> Request:
        key = _hashed(session, opening)
        if key not in self._requests:
            self._requests = dict(list(self._requests.items())[1 - MOST_SESSIONS :])
            self._requests[key] = Request.of(self._site, opening)
        return self._requests[key]

    def admit(self, request: Request, session: str, steps: list[dict[str, Any]]) -> None:
        """Raises unless the operator has approved this run."""
        if steps == request.admitted:
            return
        # A decision that is used up belongs to a session, and from its beginning on to the run.
        used = self._used(request, "session", session)
        resumed = self._used(request, "run", steps[0].get("resumes"))
        if not used.exists() and resumed.exists():
            used = resumed
        elif not used.exists():
            self._take_decision(request, used)
        decision = _read(used)
        if not decision.get("approved"):
            raise InputError("Its operator has declined it.")
        for step in steps:
            if step["phase"] == BEGIN:
                _check_plan(request, json.loads(step["plan"]))
                if decision.get("run", step["run"]) != step["run"]:
                    raise InputError("Its operator's approval was for another run. Start anew.")
                for path in (used, self._used(request, "run", step["run"])):
                    _write(path, decision | {"run": step["run"]})
        request.admitted = steps

    def _used(self, request: Request, *holder: object) -> Path:
        return self._folder / f"{_hashed(request.digest, *holder)}.used"

    def _take_decision(self, request: Request, used: Path) -> None:
        held = self._folder / f"{request.digest}.held"
        if held.with_suffix(".decided").exists():
            held.with_suffix(".decided").replace(used)
            files.sync_folder(self._folder)
            held.unlink(missing_ok=True)
            return
        if not held.exists():
            self._folder.mkdir(mode=0o700, exist_ok=True)
            _write(held, {"asked": record.now(), "shown": request.shown})
        if not request.announced:
            _show(self._site.folder, held, stderr=True)
            request.announced = True
        raise Held(request.digest[:DIGITS])


def show_held(folder: Path) -> None:
    if not (paths := _held(folder)):
        console.say("No run is waiting for approval.", stderr=False)
    for path in paths:
        _show(folder, path, stderr=False)


def decide(folder: Path, name: str, approved: bool) -> None:
    found = [path for path in _held(folder) if path.stem[:DIGITS] == name]
    if len(found) != 1:
        raise InputError(
            f"No one run with the id {name} is waiting. `{_command(folder)}` shows those that are."
        )
    request = _read(found[0])
    _write(found[0].with_suffix(".decided"), request | {"approved": approved, "when": record.now()})
    found[0].unlink(missing_ok=True)
    console.say(f"{'Approved' if approved else 'Declined'}, for one run:", "bold", stderr=False)
    for line in request["shown"]:
        console.say(f"  {terms.one_line(line)}", stderr=False)


def _held(folder: Path) -> list[Path]:
    # A glob would find nothing in a folder that may not be read.
    found = (folder / FOLDER).iterdir() if (folder / FOLDER).exists() else ()
    paths = sorted(path for path in found if path.suffix == ".held")
    return [path for path in paths if not path.with_suffix(".decided").exists()]


def _show(folder: Path, held: Path, stderr: bool) -> None:
    request, name = _read(held), held.stem[:DIGITS]
    console.say(f"Run {name} is waiting for approval, since {request['asked']}:", "bold", stderr)
    for line in request["shown"]:
        console.say(f"  {terms.one_line(line)}", stderr=stderr)
    console.say(f"Approve it with: {_command(folder)} {name}", stderr=stderr)
    console.say("To decline it, add --decline.", stderr=stderr)


def _command(folder: Path) -> str:
    return f"fedsim cluster approve {shlex.quote(str(folder))}"


def _settings(config: Config) -> str:
    block = config.tree["strategy"]
    own = {key: value for key, value in block.items() if key not in ("name", "client", "_target_")}
    return f"Settings: {json.dumps(own, sort_keys=True)}"


def _check_plan(request: Request, plan: dict[str, Any] | None) -> None:
    stated = request.terms["guarantee"] or {}
    if any((plan or {}).get(key) != value for key, value in stated.items()):
        raise InputError("The run's privacy plan is not the one that its operator approved.")


def _hashed(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _write(path: Path, values: dict[str, Any]) -> None:
    files.write_text(path, json.dumps({"format": files.FORMAT} | values, indent=2))


def _read(path: Path) -> dict[str, Any]:
    shown = Path(FOLDER, path.name)  # the server may be told, and needn't know the site's paths
    try:
        stored = json.loads(path.read_bytes())
    except ValueError:
        stored = None
    if not isinstance(stored, dict) or not {"asked", "shown"} <= stored.keys():
        raise InputError(f"The site's {shown} is damaged. Remove it, and approve the run again.")
    files.check_format(stored, shown)
    return stored
