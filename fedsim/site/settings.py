"""site.yaml: what a site's operator decides, and the checks of it."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import filterfalse
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from pydantic import StrictBool

from fedsim.base import files, settings, written
from fedsim.base.errors import InputError, listed, suggest
from fedsim.config import implied, overrides, written_words
from fedsim.config.options import option_files
from fedsim.data.files import WILDCARD
from fedsim.data.formula.syntax import columns_in
from fedsim.data.formula.terms import criteria
from fedsim.data.spelling import name_key
from fedsim.data.tables.formats import SUFFIXES
from fedsim.data.tables.reader import Cells
from fedsim.data.tables.settings import NO_TARGET, without
from fedsim.site.budget import Budget
from fedsim.site.charter import FEWEST_SITES, Charter
from fedsim.site.table.columns import WHOLE_FILE, Column, Vocabulary, read_columns

# With the analyst's noise, glm sends exact sums that are clipped at bounds of her choice.
PRIVATE_GLM = "private_glm"
USUAL_FRACTION = 0.2
CODE = ("factory", "transform")
MODEL = {"target", "formula", "features", "task", "positive", "missing", "scale", "public"}
# These choose and weigh rows, which only the gate of a published table can judge.
CHOOSING = {"where", "weights", "person"}
HOST = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
USUAL_CELL, LEAST_CELL = 5, 3
FILE, FORMAT = "site.yaml", 2
USUAL_METHODS = ("describe", "glm", "cox", "mixed", "km", "meta")
ANY_PERSON = "person"
ANY_TARGET = "(the run's)"  # stands in for it, where there is no run yet


@dataclass(frozen=True, kw_only=True)
class Site:
    """The keys are explained in templates/site.yaml."""

    folder: Path
    name: settings.Name
    server: str
    data: dict[str, Any]
    allow_rows: StrictBool
    allow_scores: StrictBool
    budget: Any
    modules: settings.Names
    columns: Any = None
    person: settings.Name | None = None
    min_cell: settings.Count | None = USUAL_CELL
    methods: settings.Names | None = field(default_factory=lambda: list(USUAL_METHODS))
    private_methods: settings.Names | None = None
    secure: StrictBool = True
    approval: Literal["auto", "manual"] = "auto"
    barred: settings.Names = field(default_factory=list)
    charter: Any = None  # the one that it has pinned
    # In a throw-away cluster: which share of the run's own data it takes, and of how many.
    rehearsal: tuple[int, int] | None = None

    @classmethod
    def open(cls, folder: Path, drafting: bool = False) -> "Site":
        path = folder / FILE
        if not path.is_file():
            raise InputError(
                f"{folder} has no {FILE}. `fedsim cluster join` makes a site's folder."
            )
        stored = files.marked_yaml(path)
        if files.check_format(stored, path, FORMAT) < FORMAT:
            raise InputError(
                f"{folder} is a bundle of an earlier release. Run `fedsim cluster join` on it, "
                "with the study's invitation. That keeps its rules, ledger, record and runs."
            )
        kinds = {"data": _kinds(stored.get("data")), "columns": dict[settings.Name, Column]}
        stored = written.settled(stored, written.fields(cls) | kinds)
        own: dict[str, Any] = {"folder": folder, "charter": None}
        if not drafting:
            own["charter"] = Charter.pinned(folder, str(stored.get("name")))
        try:
            if isinstance(budget := stored.get("budget"), dict):
                stored["budget"] = Budget(**settings.arguments("budget", budget, Budget)[0])
            elif budget is not None:
                raise InputError("budget must be null, or give epsilon, delta and unit.")
            stored |= {key: stored.get(key) or [] for key in ("modules", "barred")}
            if stored.get("columns") not in (None, WHOLE_FILE):
                stored["columns"] = read_columns(stored["columns"])
            parse_address(str(stored.get("server")), "server")
            site = cls(**settings.arguments("", stored | own, cls)[0])
            for key in ("methods", "private_methods"):
                check_method_names(key, getattr(site, key) or [], site.modules)
            if site.rehearsal is None:
                site._check_data()
            if site.rehearsal is None and not drafting:
                site._check_table()
                site._check_barred()
        except InputError as error:
            raise InputError(f"{path}: {str(error).replace(' to the command', '')}") from None
        return site

    @property
    def given_data(self) -> dict[str, Any]:
        """The keys of `data` that its operator has set. null leaves a key to the run."""
        return {key: value for key, value in self.data.items() if value is not None}

    @property
    def publishes(self) -> bool:
        return isinstance(self.columns, dict)

    @property
    def has_table(self) -> bool:
        if self.data.get("factory") is not None:
            return False
        path = self.path_of("path")
        found = path.iterdir() if path.is_dir() else [path]
        return any(each.suffix.lower() in SUFFIXES for each in found)

    @property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.columns, self.client_column)

    @property
    def client_column(self) -> str | None:
        return None if (name := self.data.get("client")) is None else str(name)

    @property
    def is_noise_only(self) -> bool:
        return self.methods == []

    def for_run(self, tree: dict[str, Any]) -> "Site":
        """As the run meets it. It has its budget only if the run is to be charged to that."""
        adds_noise = is_private(tree) and tree["privacy"].get("trust") != "central"
        return self if adds_noise else replace(self, budget=None)

    @property
    def least_rows(self) -> int:
        """The fewest that a run may single out. Within a budget, noise takes the place of that."""
        return 1 if self.budget is not None else self.min_cell or 1

    def held_out_share(self, part: str) -> float:
        """Of a published table, whose held-out rows are fixed."""
        share = self.data.get(f"{part}_fraction")
        return USUAL_FRACTION if share is None else share

    def open_file(self, features: list[str] | None = None, verbatim: Sequence[str] = ()) -> Cells:
        """With its operator's keys for reading it. `verbatim` are the columns of categories."""
        own = {key: value for key, value in self.given_data.items() if key not in MODEL | CHOOSING}
        own |= {"path": str(self.path_of("path")), "target": NO_TARGET}
        own["categorical"] = [*as_names(own.get("categorical")), *verbatim]
        if features is not None:
            own["features"] = without(
                [*features, *as_names(self.person)], as_names(self.client_column)
            )
            own["as_written"] = [*as_names(own.get("as_written")), *as_names(self.person)]
            own["exclude"] = []  # none of them is listed, and the person may be among them
        reader = settings.build("data", defaults_of("data=csv") | own)
        reader.whole = False
        return reader.cells()

    def advice(self) -> list[str]:
        """What a lax site.yaml should change."""
        if self.rehearsal is not None:
            return []
        said = []
        if self.secure and self.charter is not None and len(self.charter.sites) < FEWEST_SITES:
            said.append(
                f"The charter has under {FEWEST_SITES} sites, so sums can't be masked, and every "
                "run will be refused. To allow unmasked runs, set `secure: false` in site.yaml."
            )
        if self.is_noise_only:
            return said
        if self.min_cell is None:
            said.append(
                "With `min_cell: null`, a run can single out one row, and gets each column's "
                f"minimum and maximum. Set `min_cell: {USUAL_CELL}` in site.yaml."
            )
        elif self.min_cell < LEAST_CELL:
            said.append(
                f"With `min_cell: {self.min_cell}`, a run can single out a row or two. "
                f"Raise it to {USUAL_CELL} in site.yaml."
            )
        if self.columns == WHOLE_FILE:
            said.append(
                f"With `columns: {WHOLE_FILE}`, two runs can differ by one row, and a formula can "
                "pick one out. For a draft of a published table, set `columns: null` in "
                "site.yaml, and run `fedsim cluster join` again."
            )
        if self.methods is None:
            risk = ", also those that send results for each client" if self.allow_rows else ""
            said.append(
                f"Any method may run here{risk}. List those that you allow in site.yaml, as in "
                "`methods: [describe, glm]`."
            )
        return said

    def _check_barred(self) -> None:
        for name in self.barred if self.charter is not None else ():
            if name not in self.charter.analysts:
                hint = suggest(name, self.charter.analysts)
                raise InputError(f"barred: the charter has no analyst {name}. {hint}")

    def _check_table(self) -> None:
        if self.columns is None and self.has_table:
            raise InputError(
                "`columns` is null, so the site publishes nothing. Run `fedsim cluster join` "
                "again, which writes a draft there."
            )
        if not self.publishes:
            if self.person is not None:
                raise InputError("`person` needs a published table. List its `columns`.")
            return
        unfit: list[str] = [key for key in ("factory", "test_path") if key in self.given_data]
        if self.data.get("split") not in (None, "rows"):
            unfit.append("split")
        if unfit:
            raise InputError(
                f"A published table can't have data.{unfit[0]}. Remove that, or set "
                f"`columns: {WHOLE_FILE}`."
            )
        if (person := self.data.get("person")) not in (None, ANY_PERSON, self.person):
            raise InputError(f"Move `person: {person}` out of `data`, to the file's top level.")
        for step in criteria(str(where)) if (where := self.data.get("where")) else ():
            for name in filterfalse(self.vocabulary.__contains__, columns_in(step)):
                raise InputError(f"data.where uses {name}, so list that under `columns` too.")
        unpublished = [*as_names(self.data.get("exclude")), *as_names(self.person)]
        names = [*self.columns, *self.vocabulary.names]
        for name in [*unpublished, *as_names(self.client_column)]:
            if name_key(name) in map(name_key, names):
                raise InputError(
                    f"columns lists {name}, which is excluded, or is the person or the client. "
                    "Take it out of one of them."
                )

    def _check_data(self) -> None:
        blocks = [block for block in readers().values() if reads_own_rows(block)]
        known = list(dict.fromkeys(key for block in blocks for key in block if key[0] != "_"))
        for key in self.data:
            if key not in known:
                raise InputError(settings.unknown_key("data", str(key), known))
        own = self.given_data
        if "factory" not in own:
            self._check_path()
        fitting = [block for block in blocks if own.keys() <= block.keys()]
        if not fitting:
            raise InputError(f"No kind of file takes all of these data keys: {listed(own)}.")
        block = next((block for block in fitting if "target" in block), fitting[0]) | own
        is_table = "path" in own and self.path_of("path").suffix.lower() in SUFFIXES
        if block.get("target") == settings.REQUIRED and not (self.is_noise_only and is_table):
            block["target"] = ANY_TARGET
        settings.build("data", block)
        for key in own.keys() & CODE:  # now, and not when the first run comes
            settings.allow_imports(str(self.folder.absolute()))
            settings.locate(own[key], f"data.{key}")

    def _check_path(self) -> None:
        if type(self.data.get("path")) not in (str, int, float):
            raise InputError(
                "data.path has no value. Set it to this site's file, or set data.factory."
            )
        if not self.path_of("path").exists() and not WILDCARD.search(str(self.data["path"])):
            raise InputError(f"data.path: there is no {self.path_of('path')}.")

    def path_of(self, key: str) -> Path:
        return self.folder / Path(str(self.data[key])).expanduser()


def check_method_names(key: str, allowed: Sequence[str], modules: Collection[str]) -> None:
    names = option_files(own=False)["strategy"]
    known = ["describe", PRIVATE_GLM, *(name for name in names if name != implied.AUTO)]
    for name in allowed:
        module = name.rpartition(".")[0]
        if module and module not in modules:
            raise InputError(f"{key} has {name}, but `modules` lacks {module}. Add it there.")
        if not module and name not in known:
            raise InputError(f"{key}: there is no {name}. {suggest(name, known)}")


def is_private(tree: dict[str, Any]) -> bool:
    return isinstance(tree.get("privacy"), dict) and "mechanism" in tree["privacy"]


def as_names(value: Any) -> list[str]:
    if value is None:
        return []
    return [str(name) for name in (value if isinstance(value, list | dict) else [value])]


@cache
def defaults_of(choice: str) -> dict[str, Any]:
    return overrides.compose([choice])[choice.partition("=")[0]]


def reader_defaults(target: str) -> dict[str, Any]:
    return readers().get(target, {})


def parse_address(address: str, key: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname or "", parts.port
    except ValueError:
        host, port = "", None
    if port and HOST.fullmatch(host) and f"{host}:{port}" == address.lower():
        return host, port
    raise InputError(
        f"{key} {address} is not HOST:PORT. Give the name or IPv4 address by which the sites "
        "reach the server, such as fed.example.org:8443."
    )


def reads_own_rows(block: dict[str, Any]) -> bool:
    return "path" in block or "factory" in block


def readers() -> dict[str, dict[str, Any]]:
    blocks = (defaults_of(f"data={name}") for name in option_files()["data"])
    return {block["_target_"]: block for block in blocks}


def _kinds(data: Any) -> dict[str, Any]:
    """The types of those keys that need one, from the first reader that has each."""
    marked = [key for key in data if written.has_marks(data[key])] if isinstance(data, dict) else []
    kinds = {}
    for key in marked:
        blocks = (defaults_of("data=csv"), *readers().values())
        if block := next((block for block in blocks if key in block), None):
            kind = written_words.kind_of({"data": block}, f"data.{key}")
            kinds[key] = kind | None  # null leaves it to the run
    return kinds
