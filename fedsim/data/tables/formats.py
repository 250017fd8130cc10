"""Opening a table of any format: text, xlsx, parquet, or a statistics program's."""

import csv
import datetime
import io
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError, listed, suggest
from fedsim.data import limits
from fedsim.data.files import PACKED, import_extra, read_bytes, to_utf8
from fedsim.data.spelling import GROUPED, is_number, marks_shown, name_key, spell, tidy
from fedsim.data.tables.delimited import open_delimited
from fedsim.data.tables.sheet import (
    AS_TEXT,
    Layout,
    Listing,
    OpenTable,
    Sheet,
    plain,
    text_positions,
)

# -- The files of Stata, SPSS and SAS, whose codes may have labels.

# How a file starts, whose it is, pyreadstat's function, and whether it states its own encoding.
KINDS = [
    (rb"<stata_dta><header><release>117", "Stata", "read_dta", False),
    (rb"<stata_dta>", "Stata", "read_dta", True),
    (rb"[\x66-\x73][\x00-\x02]\x01", "Stata", "read_dta", False),
    (rb"\$FL[23]", "SPSS", "read_sav", True),
    (rb".{40}ASCII SPSS PORT FILE", "SPSS", "read_por", True),
    (rb"\0{12}\xc2\xea\x81\x60", "SAS", "read_sas7bdat", True),
    (rb"HEADER RECORD\*{7}LIB", "SAS", "read_xport", False),
]


def read_labelled(path: Path, data: bytes, layout: Layout) -> Sheet | None:
    """The table, or None if the file is of another kind. Every missing code becomes NaN."""
    kind = next((kind for kind in KINDS if re.match(kind[0], data, re.S)), None)
    if kind is None:
        return None
    _, program, function, states_encoding = kind
    parse = getattr(import_extra("pyreadstat", "stats", path), function)
    options = {"encoding": layout.encoding} if layout.encoding and not states_encoding else {}

    def read(names: list[str] | None, has_dates: bool = True) -> pd.DataFrame:
        chosen = {"usecols": names, "disable_datetime_conversion": not has_dates}
        return parse(io.BytesIO(data), **chosen, **options)[0]

    fix = "" if states_encoding else ", or set data.encoding if its text isn't Unicode"
    try:
        about = parse(io.BytesIO(data), metadataonly=True, **options)[1]
        limits.check_table(path, about.number_rows or 0, about.number_columns)
        table, faults = _readable(read, about)
        # pyreadstat makes a time of day of each, so that 26 hours would be 2.
        if durations := [name for name, cells in table.items() if _holds_times(cells)]:
            per_second = 1000 if program == "Stata" else 1
            table[durations] = read(durations, has_dates=False)[durations] / per_second
    except (InputError, MemoryError):
        raise
    except Exception as error:  # its own errors share no base, and dates raise Python's
        raise InputError(
            f"{path} can't be read as a file of {program}: {error}. Export it again{fix}."
        ) from None
    columns = [
        # Narrow again, so that a value such as 0.1 in data.na_values finds them.
        cells.astype(np.float32)
        if about.readstat_variable_types[name] == "float" and cells.dtype.kind == "f"
        else plain(cells)
        for name, cells in table.items()
    ]
    return Sheet(
        file=str(path),
        names=[tidy(name) for name in table],
        cells=pd.DataFrame(dict(enumerate(columns)), copy=True),
        place=lambda row: f"row {row + 1}",
        decimal=layout.text_decimal,
        unsettled=[] if layout.text_decimal else text_positions(table.dtypes),
        value_labels={
            table.columns.get_loc(name): _unique(labels)
            for name, labels in about.variable_value_labels.items()
        },
        durations=[table.columns.get_loc(name) for name in durations],
        unreadable={
            table.columns.get_loc(name): f"{fault}; correct it{fix}"
            for name, fault in faults.items()
        },
    )


def _readable(read: Callable[..., pd.DataFrame], about: Any) -> tuple[pd.DataFrame, dict[str, str]]:
    """The table, with a blank in place of each column that can't be read, and their faults."""
    faults: dict[str, str] = {}

    def pieces(names: list[str]) -> list[pd.DataFrame]:
        try:
            return [read(names)]
        except MemoryError:
            raise
        except Exception as error:
            if len(names) == 1:
                faults[names[0]] = str(error)
                return []
        return pieces(names[: len(names) // 2]) + pieces(names[len(names) // 2 :])

    try:
        return read(None), faults
    except MemoryError:
        raise
    except Exception:
        numbers = [name for name, kind in about.readstat_variable_types.items() if kind != "string"]
        if numbers:  # these fail only if the file as a whole is damaged
            read(numbers, has_dates=False)
        if not (found := pieces(about.column_names)):
            raise
    return pd.concat(found, axis=1).reindex(columns=about.column_names), faults


def _holds_times(cells: pd.Series) -> bool:
    first = cells.first_valid_index() if cells.dtype == object else None
    return first is not None and isinstance(cells[first], datetime.time)


def _unique(labels: dict[Any, str]) -> dict[str, str]:
    """Two codes with one label must stay two levels, or two clients."""
    named = {spell(code): tidy(label) for code, label in labels.items() if tidy(label)}
    counts = Counter(named.values())
    return {code: f"{text} ({code})" if counts[text] > 1 else text for code, text in named.items()}


# -- Parquet files.


def read_parquet(path: Path, data: bytes, layout: Layout) -> Sheet:
    arrow = import_extra("pyarrow", "parquet", path)
    try:
        file = import_extra("pyarrow.parquet", "parquet", path).ParquetFile(io.BytesIO(data))
        limits.check_table(path, file.metadata.num_rows, file.metadata.num_columns)
        table = file.read()
    except (arrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not valid parquet: {error}. Export it again.") from None
    kept = [p for p, name in enumerate(table.column_names) if not name.startswith("__index_level_")]
    columns, types, unreadable, listings = {}, [], {}, {}
    factors, packed = _factors(table.schema), _with_dictionary(file.metadata)
    for position, column in enumerate(map(table.column, kept)):
        try:
            column.validate(full=True)  # or broken text would fail only once it is looked at
            cells = column.to_pandas()
            columns[position] = plain(cells)
        except MemoryError:
            raise
        except Exception as error:  # from Arrow, pandas, datetime or zoneinfo
            cells = columns[position] = pd.Series(np.full(len(column), np.nan))
            unreadable[position] = f"its type is {column.type}: {str(error).rstrip('.')}"
        types.append(cells.dtype)
        name = table.column_names[kept[position]]
        is_listed = isinstance(cells.dtype, pd.CategoricalDtype)
        is_declared = name in factors or (is_listed and cells.cat.ordered)
        if is_listed or is_declared:
            # Arrow makes up a list where the file has none, and drops one of numbers.
            levels = cells.cat.categories if is_listed and name in packed else []
            listings[position] = Listing(list(map(spell, levels)), is_declared)
    return Sheet(
        file=str(path),
        names=[tidy(table.column_names[position]) for position in kept],
        cells=pd.DataFrame(columns, copy=True),
        place=lambda row: f"row {row + 1}",
        decimal=layout.text_decimal,
        unsettled=[] if layout.text_decimal else text_positions(types),
        listings=listings,
        durations=[position for position, dtype in enumerate(types) if dtype.kind == "m"],
        unreadable=unreadable,
    )


def _factors(schema: Any) -> set[str]:
    """The columns that were categoricals in pandas, or factors in R."""
    if b"r" in (schema.metadata or {}):
        return {field.name for field in schema if hasattr(field.type, "index_type")}
    try:
        columns = (schema.pandas_metadata or {}).get("columns", [])
        return {each["name"] for each in columns if each["pandas_type"] == "categorical"}
    except (ValueError, KeyError):  # the table is whole without these notes
        return set()


def _with_dictionary(metadata: Any) -> set[str]:
    groups = map(metadata.row_group, range(min(1, metadata.num_row_groups)))
    chunks = (group.column(number) for group in groups for number in range(group.num_columns))
    return {chunk.path_in_schema for chunk in chunks if chunk.has_dictionary_page}


# -- Telling the format, and workbooks.

# R's files and the old spreadsheet formats are here to be refused, not passed over.
SUFFIXES = [".csv", ".tsv", ".tab", ".txt", ".data", ".dat", ".parquet", ".xlsx", ".xls", ".ods"]
ORIGINALS = [".dta", ".sav", ".zsav", ".por", ".sas7bdat", ".xpt", ".rds", ".rdata", ".rda"]
SUFFIXES += ORIGINALS
FROM_R = 'In R, save the table with write.csv(table, "table.csv", row.names = FALSE).'
SHOWS_DAY = re.compile(r"[dy](?![^[]*\])", re.I)  # in a cell's format, but not as in [Red]
REFUSED = {  # by how they start
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Excel file. Save it as xlsx or CSV.",
    rb"RD[ABX][23]\r?\n[ABX]\r?\n": f"an R data file, which load() opens. {FROM_R}",
    rb"[BX]\n(\0\0\0[\2\3]|[\2\3]\0\0\0)|A\r?\n[23]\r?\n(\d{6}\r?\n){2}": (
        f"an R data file, which readRDS() opens. {FROM_R}"
    ),
    rb"\*\*COMPRESSED\*\* ": "a CPORT file of SAS. Restore it with PROC CIMPORT, as sas7bdat.",
    rb"ARROW1\0\0": "an Arrow or Feather file. Save it as parquet or CSV.",
    rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:': "a JSON file. Save its table as CSV or parquet.",
}


def open_table(path: Path, layout: Layout, is_held: bool = False) -> OpenTable:
    """A table that `is_held` never looks at its file again."""
    data = read_bytes(path)
    if data.startswith(b"PK\x03\x04"):
        return _open_workbook(path, data)
    for start, refusal in REFUSED.items():
        if re.match(start, data):
            raise InputError(f"{path} is {refusal}")
    read_typed = read_parquet if data.startswith(b"PAR1\x15") else read_labelled
    if typed := read_typed(path, data, layout):
        return lambda layout: typed
    text, doubts = to_utf8(path, data, layout.encoding)
    is_as_stored = text is data and path.stat().st_size == len(data) and path.suffix not in PACKED
    table = open_delimited(str(path), text, on_disk=path if is_as_stored and not is_held else None)

    def read(layout: Layout) -> Sheet:
        sheet = table(layout)
        return replace(sheet, warnings=doubts + sheet.warnings)

    return read


def _open_workbook(path: Path, data: bytes) -> OpenTable:
    openpyxl = import_extra("openpyxl", "xlsx", path)
    with _parsing_workbook(path):
        values, formulas = (
            openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=data_only)
            for data_only in (True, False)
        )

    @cache
    def as_text(title: str, mark: str | None) -> tuple[OpenTable, set[int]]:
        rows = _rows(values[title], formulas[title])
        _keep_doubtful_texts(rows, mark)
        durations = _to_seconds(rows)
        text = _as_csv(path, rows).encode()
        return open_delimited(f"{path}, sheet {title}", text, unit="row"), durations

    def read(layout: Layout) -> Sheet:
        with _parsing_workbook(path):
            table, durations = as_text(_choose_sheet(path, values, layout), layout.text_decimal)
        sheet = table(replace(layout, delimiter=",", decimal="."))
        mark = layout.text_decimal
        return replace(sheet, durations=durations, is_workbook=True, text_decimal=mark)

    return read


@contextmanager
def _parsing_workbook(path: Path) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions
            yield
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(f"{path} is not a valid workbook: {error}. Save it again.") from None


def _choose_sheet(path: Path, book: Any, layout: Layout) -> str:
    titles = {name_key(sheet.title): sheet.title for sheet in book.worksheets}
    if layout.sheet is not None:
        if name_key(layout.sheet) not in titles:
            hint = suggest(layout.sheet, titles.values())
            raise InputError(f"{path} has no sheet {layout.sheet} (data.sheet). {hint}")
        return titles[name_key(layout.sheet)]
    expected = {name_key(name) for name in layout.expected}
    merits = {}
    for sheet in book.worksheets:
        sheet.reset_dimensions()
        top = sheet.iter_rows(max_row=100, values_only=True)
        rows = [{name_key(str(value)) for value in row if value is not None} for row in top]
        hits = max((len(expected & row) for row in rows), default=0)
        is_usual = name_key(sheet.title) == name_key(layout.usual_sheet or "")
        merits[sheet.title] = (hits, any(rows), is_usual, sheet.sheet_state == "visible")
    best = [title for title, merit in merits.items() if merit == max(merits.values())]
    if len(best) > 1 and merits[best[0]][1]:
        raise InputError(f"{path} has several sheets: {listed(best)}. Pick one with data.sheet.")
    return best[0]


def _rows(values: Any, formulas: Any) -> list[list[Any]]:
    values.reset_dimensions()  # the stored size is often wrong
    formulas.reset_dimensions()
    rows = []
    for cells, sources in zip(values.iter_rows(), formulas.iter_rows(), strict=True):
        row = [
            _cell_value(cell, source.data_type == "f")
            for cell, source in zip(cells, sources, strict=True)
        ]
        while row and row[-1] == "":
            row.pop()
        rows.append(row)
    return rows


class _Text(str):
    """A cell that the workbook holds as text, though it may spell a number."""


def _keep_doubtful_texts(rows: list[list[Any]], mark: str | None) -> None:
    """Marks those whose points may be between thousands. `mark` is the one that a key gives."""
    texts = {cell for row in rows for cell in row if isinstance(cell, _Text)}
    if mark == "." or (mark is None and set(marks_shown(texts)) == {"."}):
        return
    # Also those such as 0.567, which settle the others of their column.
    pointed = {text for text in texts if "." in text and is_number(text)}
    for row in rows if any(map(GROUPED[","].fullmatch, pointed)) else ():
        row[:] = (AS_TEXT + c if isinstance(c, _Text) and c in pointed else c for c in row)


def _to_seconds(rows: list[list[Any]]) -> set[int]:
    """Changes the columns of durations, where one under a day may look like a time of day."""
    durations = {
        at for row in rows for at, cell in enumerate(row) if isinstance(cell, datetime.timedelta)
    }
    for row in rows if durations else ():
        for at in durations.intersection(range(len(row))):
            if isinstance(cell := row[at], datetime.time):
                cell = datetime.datetime.combine(datetime.date.min, cell) - datetime.datetime.min
            if isinstance(cell, datetime.timedelta):
                row[at] = spell(round(cell.total_seconds(), 3))  # a workbook keeps no more
    return durations


def _as_csv(path: Path, rows: list[list[Any]]) -> str:
    """A line for each row, so that line numbers are the sheet's row numbers."""
    width = max(map(len, rows), default=0)
    limits.check_size(path, len(rows) * width, "cells", limits.CELLS, "Clear the unused cells.")
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(row and row + [""] * (width - len(row)) for row in rows)
    return text.getvalue()


def _cell_value(cell: Any, is_formula: bool) -> str | datetime.time | datetime.timedelta:
    if cell.value is None:
        # A formula that was never calculated must not pass for a missing value.
        return "#UNCALCULATED!" if is_formula and cell.data_type == "n" else ""
    if isinstance(cell.value, datetime.time | datetime.timedelta):
        return cell.value
    is_early = isinstance(cell.value, datetime.datetime) and cell.value.year < 1910
    if is_early and not SHOWS_DAY.search(cell.number_format):  # 26 hours, shown as 2:00
        from openpyxl.utils.datetime import to_excel

        return datetime.timedelta(days=to_excel(cell.value, cell.parent.parent.epoch))
    text = " ".join(spell(cell.value).splitlines())
    return _Text(text) if isinstance(cell.value, str) else text
