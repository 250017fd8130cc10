"""A table's keys, and which of its columns they read, and as what."""

from abc import abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Field

from fedsim.base.errors import InputError
from fedsim.base.settings import Count, Name, Names
from fedsim.data.formula.syntax import Tree, columns_in, operation
from fedsim.data.formula.terms import CONDITION_LEVELS, Formula, criteria, parse
from fedsim.data.source import DataSettings, Public, Scale
from fedsim.data.spelling import is_among, look_up, name_key, tidy
from fedsim.data.tables import derived
from fedsim.data.tables.column import Column, Kind, level
from fedsim.data.tables.level_order import StoredOrder
from fedsim.data.tables.sheet import Sheet, Values, check_encoded_size, client_ids, refuse_overlap
from fedsim.data.tables.target import TaskName
from fedsim.data.tables.weights import Propensity

NO_TARGET = "(none)"  # as data.target, where a table is only described
FILE_FORMS = ("columns", "delimiter", "encoding", "header_line", "sheet")  # no use to a DataFrame
# These are hard to type in a shell and in an override, so they have names too.
SIGNS = {"comma": ",", "point": ".", "semicolon": ";", "pipe": "|", "space": " ", "tab": "\t"}
SIGNS |= {"whitespace": " ", r"\t": "\t"}
ByName = BeforeValidator(lambda value: SIGNS.get(str(value), value))
Delimiter = Annotated[str, Field(pattern=r"^[\t !#-~]$"), ByName]
Mark = Annotated[Literal[".", ","], ByName]


@dataclass(kw_only=True)
class TableSettings(DataSettings):
    """The keys, which conf/data/csv.yaml explains, and the checks that need no file."""

    client: Name | None
    target: Name
    formula: str | None = None
    where: str | None = None
    weights: Name | Propensity | None = None
    person: Name | None = None
    features: Names | None
    exclude: Names
    categorical: Names
    as_written: Names = field(default_factory=list)
    columns: Names | None
    task: TaskName
    positive: Names | None
    na_values: dict[Name, Names]
    missing: Literal["impute", "drop", "error"]
    test_path: Path | None
    delimiter: Delimiter | None
    decimal: Mark | None
    thousands: Mark | None
    encoding: Name | None
    header_line: Count | None
    sheet: Name | None
    date_format: str | None
    # The training rows, where `fedsim.run` was given them in place of a file.
    frame: pd.DataFrame | None = field(init=False, default=None, repr=False, compare=False)
    # The dates of a site's published table, which has them as days since 1970.
    in_days: list[str] = field(init=False, default_factory=list, repr=False, compare=False)

    @property
    @abstractmethod
    def location(self) -> Path:
        """A file, a folder or a glob."""

    @property
    def target_name(self) -> str:
        formula = self.parsed_formula
        return formula.response.name if formula else self.target

    @property
    def parsed_formula(self) -> Formula | None:
        return None if self.formula is None else parse(self.formula)

    @property
    def parts(self) -> list[str]:
        formula, given = self.parsed_formula, {"weights": self.weights, "person": self.person}
        return [*(formula.parts if formula else ()), *(key for key in given if given[key])]

    @property
    def steps(self) -> list[Tree]:
        return steps_of(self.where, self.weights)

    @property
    def read_besides(self) -> list[str]:
        """The columns that choose and weigh the rows."""
        names = [name for step in self.steps for name in columns_in(step)]
        if isinstance(self.weights, Propensity):
            names += [self.weights.parsed.target, *self.weights.parsed.columns]
        return list(dict.fromkeys(names))

    @property
    def public_columns(self) -> dict[str, Public]:
        """With the levels that the settings fix."""
        formula = self.parsed_formula
        variables = [formula.response, *formula.variables] if formula else []
        known: dict[str, Public] = {
            each.name: [name for name, _ in each.levels] or [*CONDITION_LEVELS]
            for each in variables
            if each.kind in ("condition", "levels")
        }
        if self.target == NO_TARGET:
            known[NO_TARGET] = Scale(center=0, scale=1)
        return known | self.public | ({self.target_name: ["0", "1"]} if self.positive else {})

    def keeps_as_written(self, column: str) -> bool:
        """The clients' ids are always text."""
        return is_among(column, [*self.as_written, *filter(None, [self.client])])

    def _without_client(self, names: list[str]) -> list[str]:
        return without(names, [self.client or ""])

    def __post_init__(self) -> None:
        if formula := self.parsed_formula:
            self._adopt(formula)
        if self.where is not None:
            criteria(self.where)
        roles = [("data.target", self.target)]
        roles += [("data.client", self.client)] if self.client else []
        refuse_overlap(roles + [("data.features", name) for name in self.features or []])
        refuse_overlap(roles + [("data.exclude", name) for name in dict.fromkeys(self.exclude)])
        refuse_overlap(roles[1:] + [("data.na_values", name) for name in self.na_values])
        refuse_overlap([("data.columns", name) for name in self.columns or []])
        if self.columns is not None and not any(self.columns):
            raise InputError("data.columns is empty. Name every column, or set it to null.")
        if self.task == "regression" and self.positive is not None:
            raise InputError("data.positive makes classes, but data.task=regression. Drop one.")
        if self.task == "regression" and self.keeps_as_written(self.target):
            raise InputError("data.as_written makes classes, but data.task=regression. Drop one.")
        if self.decimal and self.decimal == self.thousands:
            raise InputError("data.decimal and data.thousands are the same mark. Change one.")

    def _adopt(self, formula: Formula) -> None:
        derived.check_roles(formula, self.target, self.client, self.features, self.exclude)
        self.features = self._without_client(formula.columns)
        factors = [each.name for each in formula.variables if each.kind == "factor"]
        strata = [each.name for each in formula.strata if each.kind == "factor"]
        factors += self._without_client(strata)
        self.categorical = list(dict.fromkeys([*self.categorical, *factors]))
        if formula.time or formula.response.kind in ("factor", "condition", "levels"):
            if self.task == "regression":
                raise InputError("data.formula's target has classes. Drop data.task=regression.")
            self.task = "classification"
        if formula.counts:
            if self.task == "classification" or self.positive:
                raise InputError("cbind() gives a share. Drop data.task and data.positive.")
            self.task = "regression"


def steps_of(where: str | None, weights: object) -> list[Tree]:
    """A row with no weight isn't among those used."""
    steps = [] if where is None else criteria(where)
    if not isinstance(weights, str | int):
        return steps
    return [*steps, operation("!=", Tree("name", str(weights)), Tree("number", "0"))]


def without(names: list[str], left_out: list[str]) -> list[str]:
    keys = {name_key(name) for name in left_out}
    return [name for name in names if name_key(name) not in keys]


@dataclass(kw_only=True)
class TableColumns(TableSettings):
    """Which of a table's columns are read, and as what."""

    level_order: Literal["stored", "sorted"] = "stored"
    # Whether `.` and `--` are levels in any column, as they are where the levels are listed.
    keeps_placeholders: bool = field(init=False, default=False, repr=False, compare=False)

    def _choose_features(self, sheets: list[Sheet], training_files: int) -> list[str]:
        roles = {"target": self.target, "client": self.client, "split": self.time_column}
        weights = self.weights if isinstance(self.weights, str) else None
        roles |= {"person": self.person, "weights": weights}
        for sheet in sheets:
            for key, name in roles.items():
                if name is not None:
                    sheet.require(name, f"data.{key}")
        hints = {"exclude": self.exclude, "categorical": self.categorical}
        hints |= {"as_written": self.as_written, "na_values": list(self.na_values)}
        for key, names in hints.items():
            for name in names:
                if not any(sheet.has(name) for sheet in sheets):
                    sheets[0].require(name, f"data.{key}")

        if self.features is not None:
            features = without(self.features, self.exclude)
            reason = "data.features" if self.formula is None else "data.formula"
        else:
            left_out = ["", self.target, *self.exclude]
            left_out += filter(None, (self.client, self.person, weights))
            typed = {name_key(n): n for n in [*self.as_written, *self.na_values, *self.categorical]}
            features = [typed.get(name_key(n), n) for n in without(sheets[0].names, left_out)]
            reason = f"{sheets[0].file} has it; data.exclude would leave it out"
            for sheet in sheets[1:training_files]:
                for name in without(sheet.names, left_out):
                    sheets[0].require(name, f"{sheet.file} has it; data.exclude would leave it out")
        for sheet in sheets:
            for name in features:
                sheet.require(name, reason)
        return features

    def _column(
        self, sheets: list[Sheet], name: str, kind: Kind = "auto", is_settled: bool = False
    ) -> Column:
        na_values = look_up(self.na_values, name) or []
        if is_among(name, self.as_written):
            kind = "as_written"
        elif kind == "auto" and self._is_categorical(sheets, name):
            kind = "categories"
        return Column(sheets, name, na_values, kind, is_settled or self.keeps_placeholders)

    def _is_categorical(self, sheets: list[Sheet], name: str) -> bool:
        """By a key, or by its type in a file."""
        listings = [sheet.listing(name) for sheet in sheets if self.level_order == "stored"]
        is_factor = any(listing and listing.is_declared for listing in listings)
        is_listed = bool(self._public_levels(name))
        return is_factor or is_listed or is_among(name, self.categorical)

    def _stored_order(
        self, sheets: list[Sheet], name: str, column: Column | None = None
    ) -> StoredOrder | None:
        """The clients' column has no `Column`, as its cells are names."""
        if self.level_order == "sorted":
            return None
        return StoredOrder(
            sheets=sheets,
            name=name,
            spelled=tidy if column is None or column.as_written else level,
            is_labelled=column is None or column.is_labelled,
            is_target=name_key(name) == name_key(self.target),
            public=self._public_levels(name),
            whole=self.whole,
        )

    def _public_levels(self, name: str) -> list[str] | None:
        if not self.public:
            return None
        entry = look_up(self.public, name)
        return entry if isinstance(entry, list) else []

    def _check_missing(self, column: Column) -> None:
        if self.missing == "error" and column.is_missing.any():
            problem = "the value is missing. Fill it in, or set data.missing=impute or drop."
            raise column.error(column.is_missing, problem)

    def _read_features(self, sheets: list[Sheet], names: list[str], warnings: list[str]) -> Values:
        x: Values = {}
        public = {name_key(name) for name, entry in self.public.items() if isinstance(entry, list)}
        for name in names:
            column = self._column(sheets, name, is_settled=name_key(name) in public)
            column.stored_order = self._stored_order(sheets, name, column)
            if not column.declared_categorical and column.words:
                if self.features is None and name_key(name) == name_key(self.time_column or ""):
                    continue
                if column.is_text and column.holds_dates:
                    warnings.append(
                        f"Column {name} holds dates, and each is taken as a category of its own. "
                        "Leave it out with data.exclude, or confirm with data.categorical."
                    )
            self._check_missing(column)
            is_categorical = column.declared_categorical or column.is_text
            x[name] = column.categories() if is_categorical else column.numbers()
            warnings += column.warnings + (column.merge_warnings() if is_categorical else [])
        check_encoded_size(self.location, x)
        return x | self._client_as_feature(sheets, warnings)

    def _client_as_feature(self, sheets: list[Sheet], warnings: list[str]) -> Values:
        """A formula may compare the clients, whose own numbers don't follow a stored order."""
        x, formula = Values(), self.parsed_formula
        if not (formula and self.client):
            return x
        for name in (variable.name for variable in formula.variables):
            is_client = name_key(name) == name_key(self.client)
            if is_client and (order := self._stored_order(sheets, name)):
                x[name], more = order.arrange(client_ids(sheets, name))
                warnings += more
        return x

    def _new_feature(
        self, sheets: list[Sheet], name: str, categorical: bool, warnings: list[str]
    ) -> np.ndarray | pd.Categorical:
        kind: Kind = "categories" if categorical else "numbers"
        column = self._column(sheets, name, kind, is_settled=categorical)
        self._check_missing(column)
        warnings += column.warnings + (column.merge_warnings() if categorical else [])
        return column.categories(limited=False) if categorical else column.numbers()

    def _target(self, sheets: list[Sheet]) -> Column:
        kind: Kind = "numbers" if self.task == "regression" else "auto"
        column = self._column(sheets, self.target, kind)
        if not self.positive:
            column.stored_order = self._stored_order(sheets, self.target, column)
        return column
