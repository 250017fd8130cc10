"""Tables: one file with a client column, or a file a client."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError
from fedsim.data import limits
from fedsim.data.files import client_names, find_files, is_many
from fedsim.data.formula.design import EXTRA
from fedsim.data.formula.syntax import in_key
from fedsim.data.source import Loader, Source
from fedsim.data.spelling import OTHER_MARK, repeat_ids
from fedsim.data.tables import cohort
from fedsim.data.tables.column import Column, Kind, level
from fedsim.data.tables.derived import Derived, read_times, refuse_missing_extra
from fedsim.data.tables.formats import ORIGINALS, SUFFIXES, open_table
from fedsim.data.tables.level_order import arranged
from fedsim.data.tables.settings import FILE_FORMS, NO_TARGET, TableColumns, without
from fedsim.data.tables.sheet import (
    FRAME,
    Layout,
    OpenTable,
    Sheet,
    Values,
    case_warnings,
    client_ids,
    open_frame,
    refuse_totals,
    row_counts,
    unnamed_warnings,
)
from fedsim.data.tables.target import read_target
from fedsim.data.tables.weights import Propensity

# The classes of a survival model, where every row has the event.
UNCENSORED = {("1",): ["0", "1"], ("True",): ["False", "True"], ("yes",): ["no", "yes"]}


@dataclass(frozen=True)
class Files:
    """Those that data.path and data.test_path stand for."""

    training: list[Path]
    test: list[Path]
    are_many: bool  # as in a folder, whose files are the clients
    warnings: list[str]
    tables: Iterable[OpenTable]  # of them all, in order

    def sheets(self, layout: Layout) -> list[Sheet]:
        return [_with_rows(table(layout).without_empty_rows()) for table in self.tables]


@dataclass(frozen=True)
class Cells:
    """A table whose columns are read one by one, each as the caller decides."""

    names: list[str]
    rows: int
    column: Callable[..., Column]  # given a name, a kind and perhaps `is_settled`
    client: pd.Categorical | None
    date_format: str | None


@dataclass(kw_only=True)
class TableReader(TableColumns):
    """From files to a Source, for training or for predicting."""

    held: Files | None = field(init=False, default=None, repr=False, compare=False)

    @property
    def reading_keys(self) -> set[str]:
        return {"path", "test_path", *FILE_FORMS, "decimal", "thousands"}

    def hold(self) -> Loader:
        """It holds every column, as each fit takes its own, and so has its own complete rows."""
        files = self._open(self._layout([]), is_held=True)
        return partial(_load_from, replace(files, tables=list(files.tables)))

    def header(self) -> list[str]:
        """The names of the first file's columns."""
        first = find_files(self.location, "data.path", SUFFIXES, ORIGINALS)[0][0]
        layout = self._layout(self.columns or [*self._named, *self.exclude])
        return list(filter(None, _sheet(first, layout).names))

    def cells(self) -> Cells:
        """It requires the columns in `features`, and has no target."""
        layout = self._layout(self.columns or self._named)
        sheets = self._open(layout).sheets(layout)
        self._check_form(self.location, sheets)
        names = self._choose_features(list(map(_with_blank_target, sheets)), len(sheets))

        def column(name: str, kind: Kind, is_settled: bool = False) -> Column:
            found = self._column(sheets, name, kind, is_settled)
            found.stored_order = self._stored_order(sheets, name, found)
            return found

        client = client_ids(sheets, self.client) if self.client else None
        return Cells(names, sum(row_counts(sheets)), column, client, self.date_format)

    def load(self) -> Source:
        layout = self._layout(self.columns or without([self.target, *self._named], [NO_TARGET]))
        found = self.held or self._open(layout)
        files, test_files, warnings = found.training, found.test, list(found.warnings)
        sheets = found.sheets(layout)
        if self.target == NO_TARGET:
            sheets = list(map(_with_blank_target, sheets))
        features = self._choose_features(sheets, len(files))
        warnings += self._check_form(self.location, sheets)
        sizes = row_counts(sheets)
        is_test = np.arange(sum(sizes)) >= sum(sizes[: len(files)]) if test_files else None
        owners = client = client_ids(sheets, self.client) if self.client else None
        if not self.client and found.are_many:
            names = client_names(files, self.location)
            names += client_names(test_files, self.test_path or self.location)
            owners = repeat_ids(names, sizes)
        flow, kept, unfiltered = self._flow(sheets, warnings), None, sheets
        if flow:
            kept = np.flatnonzero([*flow.values()][-1])
            sheets, owners = cohort.kept_sheets(sheets, kept), cohort.owners(owners, kept, warnings)
            client = owners if self.client else None
            is_test = None if is_test is None else is_test[kept]

        formula, made = self.parsed_formula, self._derived(sheets, self.whole)
        if formula and formula.response.is_computed:
            target = made.target(formula)
        else:
            target = self._target(sheets)
        if target.is_missing.all():
            raise InputError(f"{self.location}: column {self.target} is empty. Check data.target.")
        self._check_missing(target)
        y, doubts = self._read_target(target, sheets, client, unfiltered)
        if formula:
            plain = self._without_client(formula.plain)
            x = made.features(formula, self._read_features(sheets, plain, warnings), client, True)
        else:
            x = self._read_features(sheets, features, warnings)
        x |= self._carried(sheets, made, owners)
        if self.parts and self.missing != "drop":
            refuse_missing_extra(x)
        warnings += made.warnings + target.warnings + doubts + case_warnings({**x, self.target: y})
        if self.features is None:
            warnings += unnamed_warnings(sheets[0])
        if self.client:
            warnings += case_warnings({self.client: client})
        time = None
        if self.time_column is not None:
            time = read_times(self._column(sheets, self.time_column, "numbers"), self.date_format)
        # Messages speak of the classes 0 and 1, which are not the column's own values.
        condition = self.positive and f"({self.target_name} in [{','.join(self.positive)}])"
        return Source(
            x=_frame(x, len(y)),
            y=y,
            target=condition or self.target_name,
            client=owners,
            is_test=is_test,
            time=time,
            origin=kept,
            flow=flow,
            warnings=warnings,
        )

    def _flow(self, sheets: list[Sheet], warnings: list[str]) -> dict[str, np.ndarray]:
        if not self.steps:
            return {}
        cells = Derived(partial(self._column, sheets), self.date_format, self.whole, self.in_days)
        flow = cohort.flow(self.steps, sheets, cells)
        warnings += cells.warnings
        return flow

    def _carried(self, sheets: list[Sheet], made: Derived, owners: Any) -> Values:
        """Each row's weight and person."""
        x = Values()
        if isinstance(self.weights, Propensity):
            x = self._inverse_probabilities(self.weights, sheets, made, owners)
        elif self.weights is not None:
            column = self._column(sheets, self.weights, "numbers")
            x[EXTRA["weight"]] = column.numbers()
            if (negative := column.numbers() < 0).any():
                raise column.error(negative, "the weight is negative. Correct it.")
        if self.person is not None:
            column = self._column(sheets, self.person, "as_written")
            if column.is_missing.any():
                problem = "the person is missing. Fill it in, or remove the row."
                raise column.error(column.is_missing, problem)
            x[EXTRA["person"]] = column.categories(limited=False).codes.astype(np.float64)
        return x

    def _inverse_probabilities(
        self, fit: Propensity, sheets: list[Sheet], made: Derived, owners: Any
    ) -> Values:
        formula, response = fit.parsed, fit.parsed.response
        for name, sheet in product([formula.target, *formula.columns], sheets):
            sheet.require(name, "the fit of data.weights has it")
        names = self._without_client(formula.plain)
        plain = {n: self._new_feature(sheets, n, fit.columns[n] is not None, []) for n in names}
        with in_key("data.weights"):
            x = made.features(formula, plain, owners, is_training=False)
            if response.is_computed:
                treatment = made.target(formula).categories()
            else:
                treatment = self._new_feature(sheets, response.name, True, [])
        return fit.weigh(x, treatment, owners)

    def read_new(self, path: Path | pd.DataFrame, columns: dict[str, bool]) -> Source:
        formula = self.parsed_formula
        needed = list(columns)
        if formula:
            used = (*formula.variables, *formula.offsets)
            needed = [name for each in used for name in each.columns]
            strata = [name for each in formula.strata for name in each.columns]
            needed += self._without_client(strata)
        layout = self._layout_for_new(needed)
        if isinstance(path, Path):
            files, warnings = find_files(path, "FILE", SUFFIXES, ORIGINALS)
            sheets = [_sheet(file, layout) for file in files]
        else:
            sheets, warnings = [_sheet(path, layout)], []
        origin = path if isinstance(path, Path) else Path(FRAME)
        filled = [sheet.without_empty_rows() for sheet in sheets]
        warnings += self._check_form(origin, filled, needed)
        client = None
        if self.client and any(sheet.has(self.client) for sheet in sheets):
            for sheet in sheets:
                sheet.require(self.client, "data.client")
            # Only a client column tells an empty row from one whose values are all missing.
            sheets = [_with_rows(sheet.without_empty_rows()) for sheet in sheets]
            client = client_ids(sheets, self.client)
        sizes = [len(_with_rows(sheet).cells) for sheet in sheets]
        if self.client is None and self._has_many_files and isinstance(path, Path):
            names = client_names(files, self.location if path.exists() else path)
            client = repeat_ids(names, sizes)

        for name in needed:
            for sheet in sheets:
                sheet.require(name, "the model was trained on it")

        plain = self._without_client(formula.plain) if formula else needed
        x = {name: self._new_feature(sheets, name, columns[name], warnings) for name in plain}
        if formula:
            made = self._derived(sheets, whole=False)
            x = made.features(formula, x, client, is_training=False)
            if self.missing != "drop":
                refuse_missing_extra(x)
            warnings += made.warnings + made.unmet_warnings()
        warnings += case_warnings(x | ({self.client: client} if self.client else {}))
        return Source(
            x=_frame(x, sum(sizes)),
            y=self._new_target(sheets, sum(sizes)),
            target=self.target,
            client=client,
            warnings=warnings,
        )

    @property
    def _named(self) -> list[str]:
        """The clients' column and the features, by which the header is found."""
        return [*filter(None, [self.client]), *(self.features or [])]

    @property
    def _has_many_files(self) -> bool:
        return self.location != Path(FRAME) and is_many(self.location)

    def _open(self, layout: Layout, is_held: bool = False) -> Files:
        """Each is read when its table is first taken."""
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
        every = [*(files if self.frame is None else [self.frame]), *test_files]
        tables = (_opened(each, layout, is_held) for each in every)
        return Files(files, test_files, self._has_many_files, warnings, tables)

    def _read_target(
        self,
        target: Column,
        sheets: list[Sheet],
        client: pd.Categorical | None,
        unfiltered: list[Sheet],
    ) -> tuple[np.ndarray | pd.Categorical, list[str]]:
        groups = {}
        if self.positive and len(sheets) > 1:
            sizes = row_counts(sheets)
            groups["file"] = repeat_ids([sheet.file for sheet in sheets], sizes)
        if client is not None:
            groups["client"] = client
        y, doubts = read_target(target, self.task, self.positive, self.whole, groups)
        if (formula := self.parsed_formula) and formula.response.levels and not self.positive:
            assert isinstance(y, pd.Categorical)
            y = arranged(y, {level(n): at for at, (n, _) in enumerate(formula.response.levels)})
        if self.whole and "Surv" in self.parts and isinstance(y, pd.Categorical):
            classes = UNCENSORED.get(tuple(y.categories))
            if classes and not self._has_status_2(unfiltered, target.name):
                y = y.set_categories(classes)
        if self.whole and isinstance(y, pd.Categorical) and len(y.categories) < 2:
            raise InputError(
                f"{self.location}: column {target.name} has the one class {y.categories[0]}. "
                f"Check data.target{' and data.where' if self.steps else ''}."
            )
        return y, doubts

    def _has_status_2(self, sheets: list[Sheet], name: str) -> bool:
        """Where the file's status is 1 or 2, rows that all have 1 are all censored."""
        is_plain = not self.positive and sheets[0].has(name)
        return is_plain and any("2" in sheet.spelled_values(name) for sheet in sheets)

    def _derived(self, sheets: list[Sheet], whole: bool) -> Derived:
        def read(name: str, kind: Kind) -> Column:
            column = self._column(sheets, name, kind)
            self._check_missing(column)
            return column

        return Derived(read, self.date_format, whole, self.in_days)

    def _check_form(self, path: Path, sheets: list[Sheet], known: Sequence[str] = ()) -> list[str]:
        """What holds for rows to predict as for training rows. Gives the warnings."""
        rows = sum(row_counts(sheets))
        limits.check_size(path, rows, "rows", limits.ROWS, "Take a sample.")
        for sheet in sheets:
            refuse_totals(sheet, self.client, known)
        return [warning for sheet in sheets for warning in sheet.warnings]

    def _layout(self, expected: list[str]) -> Layout:
        classes = [self.target] if self.positive or self.task == "classification" else []
        return Layout(
            expected=expected,
            client=self.client,
            verbatim=[*self.as_written, *self.categorical, *classes, *filter(None, [self.person])],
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
            namings=[without(names, left) for names in trained.namings for left in omissions],
            delimiter=None,
            decimal=None,
            usual_decimal=trained.decimal,
            usual_delimiter=trained.delimiter,
            header_line=None,
            sheet=None,
            usual_sheet=trained.sheet,
        )

    def _new_target(self, sheets: list[Sheet], rows: int) -> np.ndarray | pd.Categorical:
        """Rows to predict may hold anything in the target's place."""
        unknown = np.full(rows, np.nan)
        if not all(sheet.has(self.target) for sheet in sheets):
            return unknown
        try:
            return read_target(self._target(sheets), self.task, self.positive)[0]
        except InputError:
            return unknown


@dataclass(kw_only=True)
class Csv(TableReader):
    path: Path | None  # None for a run that is given a DataFrame

    @property
    def location(self) -> Path:
        return self.path or Path(FRAME)


def _load_from(held: Files, reader: TableReader) -> Source:
    reader.held = held
    return reader.load()


def _opened(table: Path | pd.DataFrame, layout: Layout, is_held: bool = False) -> OpenTable:
    if isinstance(table, Path):
        return open_table(table, layout, is_held)
    return open_frame(table, layout)


def _sheet(table: Path | pd.DataFrame, layout: Layout) -> Sheet:
    return _opened(table, layout)(layout)


def _with_rows(sheet: Sheet) -> Sheet:
    if sheet.cells.empty:
        raise InputError(f"{sheet.file} has a header but no rows. Fill it, or leave it out.")
    return sheet


def _with_blank_target(sheet: Sheet) -> Sheet:
    cells = sheet.cells.copy(deep=False)
    cells[len(sheet.names)] = 0.0
    return replace(sheet, names=[*sheet.names, NO_TARGET], cells=cells)


def _frame(x: Values, rows: int) -> pd.DataFrame:
    return pd.DataFrame(x, index=pd.RangeIndex(rows), copy=False)


@dataclass(kw_only=True)
class Gapminder(TableReader):
    """The built-in table."""

    path: Path | None  # stays None, so that a saved config doesn't depend on the installation

    is_published = True

    def __post_init__(self) -> None:
        if self.path is not None:
            raise InputError("data.path needs a reader, such as data=csv. Add one to the command.")
        super().__post_init__()

    @property
    def location(self) -> Path:
        return Path(__file__).parents[1] / "builtin" / "gapminder.csv"
