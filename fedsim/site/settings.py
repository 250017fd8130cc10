"""What a site's operator decides, and how it bounds the config that a server sends."""

import re
from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

import pandas as pd
from pydantic import StrictBool

from fedsim.base import files, settings, written
from fedsim.base.errors import InputError, listed, suggest
from fedsim.base.renames import in_current_names
from fedsim.config import implied, overrides, written_words
from fedsim.config.checking import check, targets
from fedsim.config.config import Config
from fedsim.config.options import option_files
from fedsim.data import public
from fedsim.data.files import WILDCARD
from fedsim.data.source import DataSettings, Source
from fedsim.data.spelling import name_key
from fedsim.data.tables.formats import SUFFIXES
from fedsim.data.tables.reader import Cells, Csv
from fedsim.data.tables.settings import NO_TARGET, TableSettings, without
from fedsim.site.budget import Budget
from fedsim.site.cells import RowsRefusal, are_few
from fedsim.site.charter import FEWEST_SITES, Charter
from fedsim.site.columns import WHOLE_FILE, Column, Vocabulary, read_columns

# -- Which method a config names. Its classes decide, as the server may give it any name.

Halves = tuple[str, str]  # the classes of the server and of the client

# `fedsim describe` is no option of a run, so no file names its halves.
DESCRIBE = (
    "fedsim.strategies.regression.describe.Describe",
    "fedsim.clients.regression.describe.DescribeClient",
)
# With the analyst's noise, glm sends exact sums that are clipped at bounds of her choice.
PRIVATE_GLM = "private_glm"
TRY_GLM = "For a regression, give strategy=glm."


def describes(tree: dict[str, Any]) -> bool:
    """Whether the config is that of a cohort's table."""
    return tree["strategy"]["_target_"] == DESCRIBE[0]


def check_method_names(key: str, allowed: Sequence[str], modules: Collection[str]) -> None:
    names = option_files(own=False)["strategy"]
    known = ["describe", PRIVATE_GLM, *(name for name in names if name != implied.AUTO)]
    for name in allowed:
        module = name.rpartition(".")[0]
        if module and module not in modules:
            raise InputError(f"{key} has {name}, but `modules` lacks {module}. Add it there.")
        if not module and name not in known:
            raise InputError(f"{key}: there is no {name}. {suggest(name, known)}")


def is_among(tree: dict[str, Any], allowed: Sequence[str] | None) -> bool:
    """A class of the site's own may take the place of either half of an allowed method."""
    if allowed is None:
        return True
    asked = _halves(tree["strategy"])
    for pair in [("", ""), *(_built_in(name) for name in allowed if "." not in name)]:
        both = zip(asked, pair, strict=True)
        if all(half == usual or ("." in half and half in allowed) for half, usual in both):
            return True
    return False


def _is_private(tree: dict[str, Any]) -> bool:
    return isinstance(tree.get("privacy"), dict) and "mechanism" in tree["privacy"]


def may_weigh_rows(tree: dict[str, Any]) -> bool:
    """Whether a model of a numeric target may be other than a linear one."""
    return tree["strategy"].get("family") not in ("auto", "gaussian")


def _halves(block: Any) -> Halves:
    client = block.get("client") if isinstance(block, dict) else None
    if not isinstance(client, dict):
        raise InputError("The run names no method. Choose one, as in strategy=glm.")
    return str(block.get("_target_") or None), str(client.get("_target_") or None)


@cache
def _built_in(name: str) -> Halves:
    if name == "describe":
        return DESCRIBE
    option = "glm" if name == PRIVATE_GLM else name
    return _halves(overrides.compose([f"strategy={option}"])["strategy"])


# -- The `data` keys that a run may set, with the values by which it could pick out rows refused.

FRACTIONS = ("test_fraction", "validation_fraction")
USUAL_FRACTION = 0.2
FRACTION_STEP = 0.05  # two shares that are closer could hold out the same rows but one


def _refuse_split(asked: dict[str, Any], own: dict[str, Any], is_ruled: bool) -> None:
    """`own` is what the operator has set, and `is_ruled` says that `min_cell` applies."""
    if "split" not in own and str(asked.get("split")).startswith("last:"):
        raise InputError(
            f"The run has data.split={asked['split']}, which would choose the rows to hold out. "
            "Leave that out, or have its operator set it under `data` in site.yaml."
        )
    for key in FRACTIONS if is_ruled else ():
        if key in own or not isinstance(share := asked.get(key), float):
            continue
        if str(own.get("split")).startswith("last:") and share not in (0, USUAL_FRACTION):
            raise InputError(
                f"data.{key}={share} would choose where the last rows begin. Use 0 or "
                f"{USUAL_FRACTION}, or have its operator set it under `data` in site.yaml."
            )
        if round(share / FRACTION_STEP, 9) % 1:
            raise InputError(
                f"With min_cell in site.yaml, data.{key} must be a multiple of {FRACTION_STEP}, "
                "as two close shares could differ by one row. Round it, or have its operator set "
                "it under `data` in site.yaml."
            )


def _refuse_excluded(asked: dict[str, Any], own: dict[str, Any]) -> None:
    """The reader itself refuses an excluded column as the target, or in a formula."""
    excluded = {name_key(name) for name in _names(own.get("exclude"))}
    for key in ("features", "categorical", "public"):
        for name in _names(None if key in own else asked.get(key)):
            if name_key(name) in excluded:
                raise InputError(
                    f"data.{key} names {name}, which its operator excludes. Leave that column out."
                )


def refuse_filter(source: Source, data: DataSettings) -> None:
    """Under `missing=drop`, a list of levels that lacks one would choose the rows that are kept."""
    x = source.x
    for name in x.select_dtypes("category") if isinstance(x, pd.DataFrame) else ():
        if not x[name].dropna().isin(public.levels(data, name)).all():
            raise RowsRefusal(
                f"data.public lacks a level of {name}, whose rows would be dropped, and with "
                "min_cell in site.yaml a run can't choose its rows. List every level, leave the "
                "column out, or have its operator set data.public in site.yaml."
            )


def names_rare_value(source: Source, data: DataSettings, least: int) -> bool:
    """Whether `positive` does. Runs with and without that value would differ by its rows."""
    if not isinstance(data, Csv) or not data.positive:
        return False
    plain = copy(data)
    plain.positive, plain.formula, plain.features, plain.public = None, None, [], {}
    plain.task = "auto"
    return are_few(pd.Series(plain.load().y[source.y == "1"]).value_counts(), least)


def _names(value: Any) -> list[str]:
    if value is None:
        return []
    return [str(name) for name in (value if isinstance(value, list | dict) else [value])]


# -- site.yaml.

PATHS = ("path", "test_path", "client_file")
# How a file is written is the site's own affair. With these a run could give a column another's
# name, or pass a row off as the header.
FORMS = {"columns", "delimiter", "decimal", "thousands", "encoding", "header_line", "sheet"}
FORMS |= {"date_format", "download", "device", "lazy", "workers"}
CODE = ("factory", "transform")
# Only the operator may set these: they name code to run, a folder to load, or the values that
# become clients' names and so leave the site.
RESERVED = (*CODE, "encoder", "client", "keys")
# Nor these, which say how cells are read or which rows count: two runs that differed in one could
# differ by a chosen row, and many seeds' sums could be solved for each row.
READING = ("na_values", "as_written", "level_order", "max_rows", "split_seed")
# With the other keys a run could count rows that match a value of its choice, free of charge.
FREE_UNDER_BUDGET = {"split_seed", "test_fraction", "validation_fraction", "scale", "public"}
MODEL = {"target", "formula", "features", "task", "positive", "missing", "scale", "public"}
# These choose and weigh rows, which only the gate of a published table can judge.
CHOOSING = {"where", "weights", "person"}
HOST = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
USUAL_CELL, LEAST_CELL = 5, 3


FILE, FORMAT = "site.yaml", 2
USUAL_METHODS = ("describe", "glm", "cox", "mixed", "km", "meta")
ANY_PERSON = "person"
ANY_TARGET = "(the run's)"  # stands in for it, where there is no run yet
NEEDS_NOISE = "Use a privacy mechanism with privacy.trust=local or distributed"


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
        path = self._path("path")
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
        adds_noise = _is_private(tree) and tree["privacy"].get("trust") != "central"
        return self if adds_noise else replace(self, budget=None)

    def config(self, tree: dict[str, Any]) -> Config:
        """A run's config, with this site's data. The site is as `for_run` gave it."""
        tree = in_current_names(tree) | {"out": None, "runtime": _defaults("runtime=local")}
        self._refuse_other_methods(tree)
        if self.rehearsal is None:
            self._refuse_foreign_code(tree)
            data = self._own_data(self._with_own_rule_for_gaps(tree))
            tree |= {"data": data, "workdir": str(self.folder)}
            tree |= {"partition": _defaults("partition=natural")}
        config = check(tree)
        config.data.whole = self.rehearsal is not None
        if isinstance(config.data, TableSettings) and not self.publishes:
            self._refuse_excluded_choice(config.data)
        if self.publishes:
            assert isinstance(config.data, Csv)
            self.vocabulary.check_names(config.data)
            self._check_person(config.data.person)
            if self.min_cell:
                self.vocabulary.check_uses(config.data, tree["strategy"].get("family"))
        return config

    def _refuse_excluded_choice(self, data: TableSettings) -> None:
        if all(getattr(data, key) is None or self.data.get(key) for key in CHOOSING):
            return
        for name in [*data.read_besides, *_names(data.person)]:
            if not without([name], _names(self.data.get("exclude"))):
                raise InputError(f"The run uses {name}, which its operator excludes. Leave it out.")

    def _check_person(self, name: str | None) -> None:
        known = map(name_key, [ANY_PERSON, *_names(self.person)])
        if name is not None and (name_key(name) not in known or name in self.vocabulary):
            raise InputError(
                f"It doesn't know people by {name}. Give data.person={ANY_PERSON}, which stands "
                "for whatever `person` is in each site.yaml."
            )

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
        own |= {"path": str(self._path("path")), "target": NO_TARGET}
        own["categorical"] = [*_names(own.get("categorical")), *verbatim]
        if features is not None:
            own["features"] = without([*features, *_names(self.person)], _names(self.client_column))
            own["as_written"] = [*_names(own.get("as_written")), *_names(self.person)]
            own["exclude"] = []  # none of them is listed, and the person may be among them
        reader = settings.build("data", _defaults("data=csv") | own)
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

    def _refuse_other_methods(self, tree: dict[str, Any]) -> None:
        key = "methods" if self.budget is None else "private_methods"
        allowed = named = getattr(self, key)
        is_clipped = self.budget is None and _is_private(tree) and self.publishes
        if allowed is not None and self.budget is None:
            allowed = [name for name in allowed if name != ("glm" if is_clipped else PRIVATE_GLM)]
        if is_among(tree, allowed):
            return
        if self.budget is None and self.is_noise_only:
            raise InputError(f"It must add noise to all that it sends. {NEEDS_NOISE}.")
        halves, can = _halves(tree["strategy"]), "Its operator can"
        what = PRIVATE_GLM if is_clipped and halves == _built_in("glm") else "that"
        if self.budget is None:
            can = f"{NEEDS_NOISE}, if it has a budget. Or its operator can"
        instead = f" {TRY_GLM}" if "glm" in (allowed or ()) else ""
        raise InputError(
            f"It doesn't allow the run's method, which is {halves[0]} with {halves[1]}.{instead} "
            f"{can} add {what} to `{key}` in site.yaml, which has {listed(named, 30) or 'none'}."
        )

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
        unpublished = [*_names(self.data.get("exclude")), *_names(self.person)]
        names = [*self.columns, *self.vocabulary.names]
        for name in [*unpublished, *_names(self.client_column)]:
            if name_key(name) in map(name_key, names):
                raise InputError(
                    f"columns lists {name}, which is excluded, or is the person or the client. "
                    "Take it out of one of them."
                )

    def _check_data(self) -> None:
        readers = [block for block in _readers().values() if _reads_own_rows(block)]
        known = list(dict.fromkeys(key for block in readers for key in block if key[0] != "_"))
        for key in self.data:
            if key not in known:
                raise InputError(settings.unknown_key("data", str(key), known))
        own = self.given_data
        if "factory" not in own:
            self._check_path()
        fitting = [block for block in readers if own.keys() <= block.keys()]
        if not fitting:
            raise InputError(f"No kind of file takes all of these data keys: {listed(own)}.")
        block = next((block for block in fitting if "target" in block), fitting[0]) | own
        is_table = "path" in own and self._path("path").suffix.lower() in SUFFIXES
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
        if not self._path("path").exists() and not WILDCARD.search(str(self.data["path"])):
            raise InputError(f"data.path: there is no {self._path('path')}.")

    def _path(self, key: str) -> Path:
        return self.folder / Path(str(self.data[key])).expanduser()

    def _with_own_rule_for_gaps(self, tree: dict[str, Any]) -> dict[str, Any]:
        """A regression asks for complete rows by default, which is no reason to refuse it."""
        if tree["data"].get("missing") == "drop" and self.data.get("missing") == "error":
            return tree["data"] | {"missing": "error"}
        return tree["data"]

    def _own_data(self, asked: dict[str, Any]) -> dict[str, Any]:
        usual = _readers().get(asked["_target_"])
        if usual is None:  # a reader from `modules`, which may have a table's keys too
            table = _defaults("data=csv")
            usual = {key: table.get(key) if key in READING else None for key in asked}
        if not _reads_own_rows(usual):
            raise InputError(
                "It trains only on its own file. Name the file's kind, as in data=csv."
            )
        own = self.given_data
        if self.publishes:
            self._refuse_reshaping(asked)
            own = {k: v for k, v in own.items() if k not in ("exclude", "categorical")}
        if dropped := [f"data.{key}" for key in own if key not in usual]:
            raise InputError(
                f"Its operator sets {listed(dropped)}, which the run's reader doesn't take. "
                "Name the file's kind, as in data=csv, or have site.yaml changed."
            )
        if "path" not in usual and "factory" not in own:
            raise InputError("Its operator sets no data.factory. Have site.yaml changed.")
        own |= {key: str(self._path(key)) for key in PATHS if key in own}
        _refuse_split(asked, own, self.least_rows > 1)
        _refuse_excluded(asked, own)
        block = self._merged(asked, own, usual)
        return self._for_published(block) if self.publishes else block

    def _merged(
        self, asked: dict[str, Any], own: dict[str, Any], usual: dict[str, Any]
    ) -> dict[str, Any]:
        """Each of the reader's keys, from the run, from the operator or from the defaults."""
        block = {"_target_": asked["_target_"]}
        for key in usual.keys() - block.keys():
            default = usual[key]
            wish, fixed = asked.get(key, default), own.get(key, default)
            if key in PATHS or key in FORMS:
                block[key] = fixed
            elif key in own or self._is_operators(key):
                if _spelled(wish) not in (_spelled(default), _spelled(fixed)):
                    raise InputError(
                        f"The run has data.{key}={wish}, but its operator sets that key, and "
                        f"site.yaml has {own.get(key, 'none')}. Make them agree: leave it out of "
                        "the run, and have the operator set it under `data` if it is needed."
                    )
                block[key] = fixed
            else:
                block[key] = wish
        return block

    def _refuse_reshaping(self, asked: dict[str, Any]) -> None:
        if asked["_target_"] != _defaults("data=csv")["_target_"]:
            raise InputError("It publishes a table. Use data=csv, whatever kind its file is.")
        for part in ("test", "validation") if self.least_rows > 1 else ():
            share = self.held_out_share(part)
            if asked.get(key := f"{part}_fraction") not in (0, share, _defaults("data=csv")[key]):
                raise InputError(
                    f"Its {part} rows are fixed, as two choices could differ by a few people. Use "
                    f"data.{key}={share:g} or 0, or have its operator set it in site.yaml."
                )

    def _for_published(self, block: dict[str, Any]) -> dict[str, Any]:
        """The table has been read already, so its cells are to be taken as they are."""
        usual, known = _defaults("data=csv"), self.vocabulary
        block |= {key: usual[key] for key in (*FORMS, "na_values", "level_order") if key in usual}
        for key in ("exclude", "categorical"):
            block[key] = [name for name in _names(block[key]) if name in known]
        as_written = [name for name in known.names if known[name].kind == "category"]
        return block | {"path": None, "as_written": as_written}

    def _is_operators(self, key: str) -> bool:
        if key in CHOOSING:  # under a budget, the number of chosen rows would have no noise
            return self.budget is not None or bool(self.min_cell and not self.publishes)
        # A published table's vocabulary leaves a run no way to choose rows by their values.
        if self.budget is not None and (
            self.is_noise_only or not (self.publishes and self.min_cell)
        ):
            return key not in FREE_UNDER_BUDGET
        return key in (*RESERVED, *READING)

    def _refuse_foreign_code(self, tree: dict[str, Any]) -> None:
        built_in = {
            target
            for group in option_files(own=False).values()
            for file in group.values()
            for target in re.findall(r"_target_: (\S+)", file.read_text("utf-8"))
        } | {"fedsim.privacy.settings.Privacy", *DESCRIBE}
        for target in targets(tree):
            module = target.rpartition(".")[0]
            if target not in built_in and module not in self.modules:
                raise InputError(
                    f"The run names {target}. Its operator must install that, and add {module} to "
                    "`modules` in site.yaml."
                )


@cache
def _defaults(choice: str) -> dict[str, Any]:
    return overrides.compose([choice])[choice.partition("=")[0]]


def reader_defaults(target: str) -> dict[str, Any]:
    return _readers().get(target, {})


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


def _reads_own_rows(block: dict[str, Any]) -> bool:
    return "path" in block or "factory" in block


def _readers() -> dict[str, dict[str, Any]]:
    blocks = (_defaults(f"data={name}") for name in option_files()["data"])
    return {block["_target_"]: block for block in blocks}


def _kinds(data: Any) -> dict[str, Any]:
    """The types of those keys that need one, from the first reader that has each."""
    marked = [key for key in data if written.has_marks(data[key])] if isinstance(data, dict) else []
    kinds = {}
    for key in marked:
        blocks = (_defaults("data=csv"), *_readers().values())
        if block := next((block for block in blocks if key in block), None):
            kind = written_words.kind_of({"data": block}, f"data.{key}")
            kinds[key] = kind | None  # null leaves it to the run
    return kinds


def _spelled(value: Any) -> Any:
    """As settings read it: a lone name is a list of one, and a number may be a name."""
    if isinstance(value, dict):
        return {str(key): _spelled(item) for key, item in value.items() if item is not None}
    return [str(item) for item in (value if isinstance(value, list) else [value])]
