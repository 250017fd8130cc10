"""What waits for the site's operator: runs under `approval: manual`, and suspended analysts.

A request is a file, named by a hash of the run's config and of all that the operator is shown.
The node writes it, the operator puts a decision in its place, and the node renames that to use it.
So the two processes need no lock, and a decision can serve only once.
"""

import hashlib
import json
import shlex
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Any

from fedsim.base import console, files
from fedsim.base.errors import InputError, listed, suggest
from fedsim.base.renames import in_current_names
from fedsim.config.config import Config
from fedsim.data.spelling import name_key
from fedsim.data.tables.settings import NO_TARGET
from fedsim.protocol.messages import BEGIN
from fedsim.site import record, terms
from fedsim.site.allowed import config_at, is_among
from fedsim.site.data import SiteData
from fedsim.site.published import Published
from fedsim.site.settings import Site, check_method_names

FOLDER = "approvals"  # in a site's folder
DIGITS = 16  # of a request's hash, which the operator types
MOST_SESSIONS = 64  # kept in memory; an older one is looked up again if it goes on
INCIDENTAL = ("device", "workdir")  # a resume may change them, and they change nothing that leaves
MOST_REFUSALS, REFUSAL_DAYS = 5, 30  # so many within so long suspend an analyst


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
    def of(
        cls, site: Site, published: Published | None, analyst: str, opening: dict[str, Any]
    ) -> "Request":
        tree, masked = json.loads(opening["config"]), bool(opening.get("secure"))
        site = site.for_run(tree)
        config = config_at(site, tree | {"init": None})
        asked = {"analyst": analyst} | terms.terms_of(config, masked)
        warnings = terms.exposure(site, config, masked)
        try:
            data = SiteData(site, config, published)
            asked |= terms.columns_of(data.outline())
            sizes = data.rehearsed_sizes(masked)
            warnings += terms.few_rows(site, config, sizes, len(asked["columns"]))
            outcome = terms.leaving(site, config, masked)
        except InputError as error:  # which tells of the data too, and so waits as well
            outcome = [f"Would leave: this refusal. {error}"]
        shown = [*terms.spelled(asked), _settings(config), *outcome]
        shown += [f"Warning: {warning}" for warning in warnings]
        if "sites" in opening:
            shown.append(f"Sites: {opening['sites']}")
        tree = {key: value for key, value in tree.items() if key not in INCIDENTAL}
        shown += terms.changes(tree)
        return cls(_hashed(tree, shown), shown, asked)


class Approvals:
    def __init__(self, site: Site, published: Published | None) -> None:
        self._site, self._published, self._folder = site, published, site.folder / FOLDER
        self._requests: dict[str, Request] = {}

    def covers(self, analyst: str, opening: dict[str, Any]) -> bool:
        """Whether the operator has approved her study, and this run is a part of it."""
        path = self._folder / f"{analyst}.study"
        if not path.exists() or _has_ended(study := _read(path, "until")):
            return False
        tree = json.loads(opening["config"])
        if not is_among(in_current_names(tree), study["methods"]):
            return False
        if study["columns"] is None:
            return True
        data: Any = config_at(self._site.for_run(tree), tree | {"init": None}).data
        used = [
            data.target,
            *(self._site.vocabulary.names if data.features is None else data.features),
            *data.read_besides,
        ]
        unused = [NO_TARGET, *data.exclude, *study["columns"]]
        return set(map(name_key, used)) <= set(map(name_key, unused))

    def request(self, analyst: str, session: str, opening: dict[str, Any]) -> Request:
        key = _hashed(analyst, session, opening)
        if key not in self._requests:
            self._requests = dict(list(self._requests.items())[1 - MOST_SESSIONS :])
            self._requests[key] = Request.of(self._site, self._published, analyst, opening)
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
        if (decided := held.with_suffix(".decided")).exists():
            decided.replace(used)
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


# -- Refusals that depend on the rows. Each is an answer, so an analyst gets only a few.


def count_refusal(folder: Path, analyst: str, opening: dict[str, Any], reason: str) -> str:
    """A question that is asked again counts once. It gives a sentence for her."""
    path, question = folder / FOLDER / f"{analyst}.refusals", json.loads(opening["config"])["data"]
    refusals = _refusals(path)
    refusals.setdefault(_hashed(question, reason), {"when": record.now(), "reason": reason})
    path.parent.mkdir(mode=0o700, exist_ok=True)
    _write(path, {"refusals": refusals})
    if len(refusals) >= MOST_REFUSALS:
        _show_suspended(folder, path, stderr=True)
    return (
        f"This is refusal {len(refusals)} of the {MOST_REFUSALS} after which the site waits for "
        "its operator."
    )


def refuse_suspended(folder: Path, analyst: str) -> None:
    if len(_refusals(folder / FOLDER / f"{analyst}.refusals")) >= MOST_REFUSALS:
        raise InputError(
            f"It has refused {MOST_REFUSALS} of your runs because of its rows, and each refusal "
            "tells something of them. Ask its operator to look, and to let you go on with "
            f"`fedsim cluster approve FOLDER {analyst}`."
        )


def _refusals(path: Path) -> dict[str, Any]:
    """The recent ones, or all if they have suspended her."""
    refusals = _read(path, "refusals")["refusals"] if path.exists() else {}
    since = (_today() - timedelta(REFUSAL_DAYS)).isoformat()
    recent = {key: each for key, each in refusals.items() if each["when"] >= since}
    return refusals if len(refusals) >= MOST_REFUSALS else recent


def _show_suspended(folder: Path, path: Path, stderr: bool) -> None:
    console.say(f"{path.stem} is suspended, after these refusals:", "bold", stderr)
    for each in _refusals(path).values():
        console.say(f"  {each['when']}  {terms.one_line(each['reason'])}", stderr=stderr)
    console.say(f"To let her go on: {_command(folder)} {path.stem}", stderr=stderr)


# -- `fedsim cluster approve`.


def show_held(folder: Path) -> None:
    if not (paths := _held(folder)):
        console.say("No run is waiting for approval.", stderr=False)
    for path in paths:
        _show(folder, path, stderr=False)
    for path in _stored(folder, ".refusals"):
        if len(_refusals(path)) >= MOST_REFUSALS:
            _show_suspended(folder, path, stderr=False)
    for path in _stored(folder, ".study"):
        if not _has_ended(_read(path, "until")):
            _show_study(path)


def approve_study(
    folder: Path, analyst: str, until: date, methods: list[str] | None, columns: list[str] | None
) -> None:
    """Of what site.yaml allows, her runs with those methods and columns then don't wait."""
    site = Site.open(folder)
    analysts = site.charter.analysts if site.charter else {}
    if analyst not in analysts:
        raise InputError(f"The charter has no analyst {analyst}. {suggest(analyst, analysts)}")
    if site.approval != "manual":
        raise InputError("No run waits at this site. Set `approval: manual` in site.yaml first.")
    if until < _today():
        raise InputError(f"--until {until} is in the past. Give the study's last day.")
    check_method_names("--methods", methods or [], site.modules)
    if columns is not None and not site.publishes:
        raise InputError("--columns needs a published table. List its `columns` in site.yaml.")
    for name in columns or ():
        site.vocabulary.require(name)
    (folder / FOLDER).mkdir(mode=0o700, exist_ok=True)
    study = {"until": until.isoformat(), "methods": methods or site.methods, "columns": columns}
    path = folder / FOLDER / f"{analyst}.study"
    _write(path, study | {"when": record.now()})
    _show_study(path)


def _has_ended(study: dict[str, Any]) -> bool:
    return study["until"] < _today().isoformat()


def _show_study(path: Path) -> None:
    study = _read(path, "until")
    methods = (
        "any method" if study["methods"] is None else listed(study["methods"], 30) or "nothing"
    )
    columns = listed(study["columns"] or ["any columns"], 100)
    said = f"{path.stem} may run {methods} on {columns}, without waiting, until {study['until']}."
    console.say(terms.one_line(said), stderr=False)


def decide(folder: Path, name: str, approved: bool) -> None:
    """`name` is a held run's. An analyst's ends her suspension, or if declined, her study."""
    for path in _stored(folder, ".refusals" if approved else ".study"):
        if path.stem == name:
            path.unlink()
            outcome = f"{name} can go on." if approved else f"Each run of {name} will wait."
            console.say(outcome, stderr=False)
            return
    found = [path for path in _held(folder) if path.stem[:DIGITS] == name]
    if len(found) != 1:
        raise InputError(
            f"No one run with the id {name} is waiting. `{_command(folder)}` shows those that are. "
            "To approve an analyst's whole study, give her name and --until DATE."
        )
    request = _read(found[0])
    _write(found[0].with_suffix(".decided"), request | {"approved": approved, "when": record.now()})
    found[0].unlink(missing_ok=True)
    console.say(f"{'Approved' if approved else 'Declined'}, for one run:", "bold", stderr=False)
    for line in request["shown"]:
        console.say(f"  {terms.one_line(line)}", stderr=False)


def _held(folder: Path) -> list[Path]:
    return [path for path in _stored(folder, ".held") if not path.with_suffix(".decided").exists()]


def _stored(folder: Path, suffix: str) -> list[Path]:
    # A glob would find nothing in a folder that may not be read.
    found = (folder / FOLDER).iterdir() if (folder / FOLDER).exists() else ()
    return sorted(path for path in found if path.suffix == suffix)


def _today() -> date:
    return datetime.now(UTC).date()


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


def _read(path: Path, key: str = "shown") -> dict[str, Any]:
    shown = Path(FOLDER, path.name)  # the analyst may be told, and needn't know the site's paths
    try:
        stored = json.loads(path.read_bytes())
    except ValueError:
        stored = None
    if not isinstance(stored, dict) or key not in stored:
        raise InputError(f"The site's {shown} is damaged. Remove it, and approve the run again.")
    files.check_format(stored, shown)
    return stored
