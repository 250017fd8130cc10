"""Tables: one file with a client column, or a file a client."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Field

from fedsim.base.errors import InputError
from fedsim.base.settings import Count, Name, Names
from fedsim.data.formula.terms import Formula, parse
from fedsim.data.readers import derived, limits
from fedsim.data.readers.checks import (
    Values,
    case_warnings,
    check_encoded_size,
    refuse_overlap,
    refuse_totals,
    unnamed_warnings,
)
from fedsim.data.readers.column import Column, Kind, client_ids
from fedsim.data.readers.files import client_names, find_files, is_many
from fedsim.data.readers.formats import ORIGINALS, SUFFIXES, read_sheet
from fedsim.data.readers.frame import FRAME, read_frame
from fedsim.data.readers.sheet import Layout, Sheet
from fedsim.data.readers.spelling import OTHER_MARK, name_key, repeat_ids
from fedsim.data.readers.target import Task, read_target
from fedsim.data.readers.times import read_times
from fedsim.data.source import DataSettings, Public, Source

# These are hard to type in a shell and in an override, so they have names too.
SIGNS = {"comma": ",", "point": ".", "semicolon": ";", "pipe": "|", "space": " ", "tab": "\t"}
SIGNS |= {"whitespace": " ", r"\t": "\t"}
ByName = BeforeValidator(lambda value: SIGNS.get(str(value), value))
Delimiter = Annotated[str, Field(pattern=r"^[\t !#-~]$"), ByName]
Mark = Annotated[Literal[".", ","], ByName]


@dataclass(kw_only=True)
class TableReader(DataSettings):
    """The keys are explained in conf/data/csv.yaml."""

    client: Name | None
    target: Name
    formula: str | None = None
    features: Names | None
    exclude: Names
    categorical: Names
    as_written: Names = field(default_factory=list)
    columns: Names | None
    task: Task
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

    @property
    @abstractmethod
    def location(self) -> Path:
        """A file, a folder or a glob."""

    @property
    def _has_many_files(self) -> bool:
        return self.location != Path(FRAME) and is_many(self.location)

    @property
    def target_name(self) -> str:
        return self.target if self.formula is None else parse(self.formula).response.name

    @property
    def parsed_formula(self) -> Formula | None:
        return None if self.formula is None else parse(self.formula)

    @property
    def public_columns(self) -> dict[str, Public]:
        return self.public | ({self.target: ["0", "1"]} if self.positive else {})

    def keeps_as_written(self, column: str) -> bool:
        return name_key(column) in map(name_key, self.as_written)

    def __post_init__(self) -> None:
        if formula := self.parsed_formula:
            self._adopt(formula)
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
        self.features = _without(formula.columns, [self.client or ""])
        factors = [each.name for each in formula.variables if each.kind == "factor"]
        self.categorical = list(dict.fromkeys([*self.categorical, *factors]))
        kind = "factor" if formula.time else formula.response.kind
        task: Task = "classification" if kind == "factor" else "regression"
        if kind != "column" and self.task not in ("auto", task):
            raise InputError(f"data.formula's target needs data.task={task}. Drop data.task.")
        self.task = self.task if kind == "column" else task

    def header(self) -> list[str]:
        """The names of the first file's columns."""
        files = find_files(self.location, "data.path", SUFFIXES, ORIGINALS)[0]
        named = [*filter(None, [self.client]), *(self.features or []), *self.exclude]
        return list(filter(None, _sheet(files[0], self._layout(self.columns or named)).names))

    def load(self) -> Source:
        named = [self.target, *filter(None, [self.client]), *(self.features or [])]
        layout = self._layout(self.columns or named)
        if self.frame is None and self.location == Path(FRAME):
            raise InputError("data.path has no value. Add data.path=... to the command.")
        files, warnings = [self.location], list[str]()
        if self.frame is None:
            files, warnings = find_files(self.location, "data.path", SUFFIXES, ORIGINALS)
        test_files: list[Path] = []
        if self.test_path:
            test_files, more = find_files(self.test_path, "data.test_path", SUFFIXES, ORIGINALS)
            warnings += more
        if both := set(files) & set(test_files):
            raise InputError(f"{min(both)} is in data.path and in data.test_path. Keep them apart.")
        sheets = [
            _with_rows(_sheet(table, layout).without_empty_rows())
            for table in [*(files if self.frame is None else [self.frame]), *test_files]
        ]
        sizes = [len(sheet.cells) for sheet in sheets]
        features = self._choose_features(sheets, len(files))
        warnings += self._check_form(self.location, sheets)
        target = self._target(sheets)
        if target.is_missing.all():
            raise InputError(f"{self.location}: column {self.target} is empty. Check data.target.")
        self._check_missing(target)
        client = client_ids(sheets, self.client) if self.client else None
        groups = {}
        if self.positive and len(sheets) > 1:
            groups["file"] = repeat_ids([sheet.file for sheet in sheets], sizes)
        if client is not None:
            groups["client"] = client
        y, doubts = read_target(target, self.task, self.positive, self.whole, groups)
        if self.whole and isinstance(y, pd.Categorical) and len(y.categories) < 2:
            raise InputError(
                f"{self.location}: column {self.target} has the one class {y.categories[0]}. "
                "Check data.target."
            )
        if formula := self.parsed_formula:
            plain = self._read_features(
                sheets, _without(formula.plain, [self.client or ""]), warnings
            )
            made = self._derived(formula, sheets)
            x = made.features(plain, client, with_time=True, is_complete=self.missing != "drop")
            y = made.values(formula.response) if formula.response.kind == "number" else y
            warnings += [warning for warning in made.warnings if warning not in target.warnings]
        else:
            x = self._read_features(sheets, features, warnings)
        warnings += target.warnings + doubts + case_warnings({**x, self.target: y})
        if self.features is None:
            warnings += unnamed_warnings(sheets[0])

        if self.client:
            warnings += case_warnings({self.client: client})
        elif self._has_many_files:
            names = client_names(files, self.location)
            names += client_names(test_files, self.test_path or self.location)
            client = repeat_ids(names, sizes)
        time = None
        if self.time_column is not None:
            time = read_times(self._column(sheets, self.time_column, "numbers"), self.date_format)
        return Source(
            x=_frame(x, sum(sizes)),
            y=y,
            # Messages speak of the classes 0 and 1, which are not the column's own values.
            target=f"({self.target} in [{','.join(self.positive)}])"
            if self.positive
            else self.target_name,
            client=client,
            is_test=np.arange(sum(sizes)) >= sum(sizes[: len(files)]) if test_files else None,
            time=time,
            warnings=warnings,
        )

    def read_new(self, path: Path | pd.DataFrame, columns: dict[str, bool]) -> Source:
        formula = self.parsed_formula
        needed = list(columns)
        if formula:
            needed = [name for v in (*formula.variables, *formula.offsets) for name in v.columns]
        layout = self._layout_for_new(needed)
        if isinstance(path, Path):
            files, warnings = find_files(path, "FILE", SUFFIXES, ORIGINALS)
            sheets = [read_sheet(file, layout) for file in files]
        else:
            sheets, warnings = [read_frame(path, layout)], []
        origin = path if isinstance(path, Path) else Path(FRAME)
        warnings += self._check_form(origin, [sheet.without_empty_rows() for sheet in sheets])
        client = None
        if self.client and any(sheet.has(self.client) for sheet in sheets):
            for sheet in sheets:
                sheet.require(self.client, "data.client")
            # Only a client column tells an empty row from one whose values are all missing.
            sheets = [_with_rows(sheet.without_empty_rows()) for sheet in sheets]
            client = client_ids(sheets, self.client)
        sizes = [len(_with_rows(sheet).cells) for sheet in sheets]
        if self.client is None and self._has_many_files and isinstance(path, Path):
            client = repeat_ids(
                client_names(files, self.location if path.exists() else path), sizes
            )

        for name in needed:
            for sheet in sheets:
                sheet.require(name, "the model was trained on it")

        plain = _without(formula.plain, [self.client or ""]) if formula else needed
        x = {name: self._new_feature(sheets, name, columns[name], warnings) for name in plain}
        if formula:
            made = self._derived(formula, sheets)
            x = made.features(x, client, with_time=False, is_complete=True)
            warnings += made.warnings
        warnings += case_warnings(x | ({self.client: client} if self.client else {}))
        return Source(
            x=_frame(x, sum(sizes)),
            y=self._new_target(sheets, sum(sizes)),
            target=self.target,
            client=client,
            warnings=warnings,
        )

    def _derived(self, formula: Formula, sheets: list[Sheet]) -> derived.Derived:
        def read(name: str) -> Column:
            column = self._column(sheets, name, "numbers")
            self._check_missing(column)
            return column

        return derived.Derived(formula, read)

    def _check_form(self, path: Path, sheets: list[Sheet]) -> list[str]:
        """What holds for rows to predict as for training rows. Gives the warnings."""
        rows = sum(len(sheet.cells) for sheet in sheets)
        limits.check_size(path, rows, "rows", limits.ROWS, "Take a sample.")
        for sheet in sheets:
            refuse_totals(sheet, self.client)
        return [warning for sheet in sheets for warning in sheet.warnings]

    def _layout(self, expected: list[str]) -> Layout:
        classes = [self.target] if self.positive or self.task == "classification" else []
        return Layout(
            expected=expected,
            client=self.client,
            verbatim=[*self.as_written, *self.categorical, *classes],
            namings=[self.columns] if self.columns else [],
            delimiter=self.delimiter,
            decimal=self.decimal or OTHER_MARK.get(self.thousands or ""),
            encoding=self.encoding,
            header_line=self.header_line,
            sheet=self.sheet,
        )

    def _layout_for_new(self, features: list[str]) -> Layout:
        trained = self._layout(features or [self.client or self.target])
        omissions = [[], [self.target], [self.target, self.client or self.target]]
        return replace(
            trained,
            namings=[_without(names, left) for names in trained.namings for left in omissions],
            delimiter=None,
            decimal=None,
            usual_decimal=trained.decimal,
            usual_delimiter=trained.delimiter,
            header_line=None,
            sheet=None,
            usual_sheet=trained.sheet,
        )

    def _new_feature(
        self, sheets: list[Sheet], name: str, categorical: bool, warnings: list[str]
    ) -> np.ndarray | pd.Categorical:
        column = self._column(sheets, name, "categories" if categorical else "numbers")
        self._check_missing(column)
        warnings += column.warnings + (column.merge_warnings() if categorical else [])
        return column.categories(limited=False) if categorical else column.numbers()

    def _target(self, sheets: list[Sheet]) -> Column:
        return self._column(sheets, self.target, "numbers" if self.task == "regression" else "auto")

    def _new_target(self, sheets: list[Sheet], rows: int) -> np.ndarray | pd.Categorical:
        """Rows to predict may hold anything in the target's place."""
        unknown = np.full(rows, np.nan)
        if not all(sheet.has(self.target) for sheet in sheets):
            return unknown
        try:
            return read_target(self._target(sheets), self.task, self.positive)[0]
        except InputError:
            return unknown

    def _choose_features(self, sheets: list[Sheet], training_files: int) -> list[str]:
        roles = {"target": self.target, "client": self.client, "split": self.time_column}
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

        features, reason = _without(self.features or [], self.exclude), "data.features"
        if self.formula is not None:
            reason = "data.formula"
        if self.features is None:
            left_out = ["", self.target, self.client or "", *self.exclude]
            typed = {name_key(n): n for n in [*self.as_written, *self.na_values, *self.categorical]}
            features = [typed.get(name_key(n), n) for n in _without(sheets[0].names, left_out)]
            reason = f"{sheets[0].file} has it; data.exclude would leave it out"
            for sheet in sheets[1:training_files]:
                for name in _without(sheet.names, left_out):
                    sheets[0].require(name, f"{sheet.file} has it; data.exclude would leave it out")
        for sheet in sheets:
            for name in features:
                sheet.require(name, reason)
        return features

    def _column(self, sheets: list[Sheet], name: str, kind: Kind = "auto") -> Column:
        key = name_key(name)
        na_values = next((v for n, v in self.na_values.items() if name_key(n) == key), [])
        if self.keeps_as_written(name):
            kind = "as_written"
        elif kind == "auto" and key in map(name_key, self.categorical):
            kind = "categories"
        return Column(sheets, name, na_values, kind)

    def _check_missing(self, column: Column) -> None:
        if self.missing == "error" and column.is_missing.any():
            problem = "the value is missing. Fill it in, or set data.missing=impute or drop."
            raise column.error(column.is_missing, problem)

    def _read_features(self, sheets: list[Sheet], names: list[str], warnings: list[str]) -> Values:
        x: Values = {}
        for name in names:
            column = self._column(sheets, name)
            if not column.declared_categorical and column.is_text:
                if self.features is None and name_key(name) == name_key(self.time_column or ""):
                    continue
                if column.holds_dates:
                    warnings.append(
                        f"Column {name} holds dates, and each is taken as a category of its own. "
                        "Leave it out with data.exclude, or confirm with data.categorical."
                    )
            self._check_missing(column)
            is_categorical = column.declared_categorical or column.is_text
            x[name] = column.categories() if is_categorical else column.numbers()
            warnings += column.warnings + (column.merge_warnings() if is_categorical else [])
        check_encoded_size(self.location, x)
        return x


@dataclass(kw_only=True)
class Csv(TableReader):
    path: Path | None  # None for a run that is given a DataFrame

    @property
    def location(self) -> Path:
        return self.path or Path(FRAME)


def _sheet(table: Path | pd.DataFrame, layout: Layout) -> Sheet:
    return read_sheet(table, layout) if isinstance(table, Path) else read_frame(table, layout)


def _without(names: list[str], left_out: list[str]) -> list[str]:
    keys = {name_key(name) for name in left_out}
    return [name for name in names if name_key(name) not in keys]


def _with_rows(sheet: Sheet) -> Sheet:
    if sheet.cells.empty:
        raise InputError(f"{sheet.file} has a header but no rows. Fill it, or leave it out.")
    return sheet


def _frame(x: Values, rows: int) -> pd.DataFrame:
    return pd.DataFrame(x, index=pd.RangeIndex(rows), copy=False)
