"""Opening a table of any format: text, xlsx or parquet."""

import csv
import importlib
import io
import warnings
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import pandas as pd

from fedsim.data.readers import limits
from fedsim.data.readers.delimited import read_delimited
from fedsim.data.readers.files import PACKED, read_bytes, to_utf8
from fedsim.data.readers.sheet import Layout, Sheet
from fedsim.data.readers.spelling import name_key, spell, tidy
from fedsim.errors import InputError, listed, suggest

# The old spreadsheet formats are here to be refused, not passed over.
SUFFIXES = [".csv", ".tsv", ".tab", ".txt", ".data", ".dat", ".parquet", ".xlsx", ".xls", ".ods"]


def read_sheet(path: Path, layout: Layout) -> Sheet:
    data = read_bytes(path)
    if data.startswith(b"PAR1\x15"):
        return _read_parquet(path, data, layout)
    if data.startswith(b"PK\x03\x04"):
        return _read_workbook(path, data, layout)
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{path} is an old or encrypted Excel file. Save it as xlsx or CSV.")
    text = to_utf8(path, data, layout.encoding)
    is_as_stored = text is data and path.stat().st_size == len(data) and path.suffix not in PACKED
    return read_delimited(str(path), text, layout, on_disk=path if is_as_stored else None)


def _import(module: str, extra: str, path: Path) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(
            f"{path} needs the {extra} extra: pip install 'flwr-fedsim[{extra}]'. "
            "Or save the table as CSV."
        ) from None


def _read_parquet(path: Path, data: bytes, layout: Layout) -> Sheet:
    arrow = _import("pyarrow", "parquet", path)
    try:
        file = _import("pyarrow.parquet", "parquet", path).ParquetFile(io.BytesIO(data))
        rows, width = file.metadata.num_rows, file.metadata.num_columns
        limits.check_size(path, rows, "rows", limits.ROWS, "Take a sample.")
        limits.check_size(path, width, "columns", limits.COLUMNS, "Save the data as npz.")
        limits.check_size(path, rows * width, "cells", limits.CELLS, "Take a sample.")
        table = file.read()
    except (arrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not valid parquet: {error}. Export it again.") from None
    kept = [p for p, name in enumerate(table.column_names) if not name.startswith("__index_level_")]
    columns = [_plain(table.column(position).to_pandas()) for position in kept]
    return Sheet(
        file=str(path),
        names=[tidy(table.column_names[position]) for position in kept],
        cells=pd.DataFrame(dict(enumerate(columns)), copy=True),
        place=lambda row: f"row {row + 1}",
        decimal=layout.decimal,
    )


def _plain(cells: pd.Series) -> pd.Series:
    """Dates, decimals and lists become text, as they would be in a CSV file."""
    if cells.dtype.kind in "fiub" or isinstance(cells.dtype, pd.StringDtype):
        return cells
    return cells.astype(object).map(spell, na_action="ignore")


def _read_workbook(path: Path, data: bytes, layout: Layout) -> Sheet:
    openpyxl = _import("openpyxl", "xlsx", path)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions
            values, formulas = (
                openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=data_only)
                for data_only in (True, False)
            )
            title = _choose_sheet(path, values, layout)
            text = _as_csv(path, values[title], formulas[title])
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(f"{path} is not a valid workbook: {error}. Save it again.") from None
    layout = replace(layout, delimiter=",", decimal=".")
    return read_delimited(f"{path}, sheet {title}", text.encode(), layout, unit="row")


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


def _as_csv(path: Path, values: Any, formulas: Any) -> str:
    """A line for each row, so that line numbers are the sheet's row numbers."""
    values.reset_dimensions()  # the stored size is often wrong
    formulas.reset_dimensions()
    rows = []
    for cells, sources in zip(values.iter_rows(), formulas.iter_rows(), strict=True):
        row = [
            _cell_text(cell, source.data_type == "f")
            for cell, source in zip(cells, sources, strict=True)
        ]
        while row and not row[-1]:
            row.pop()
        rows.append(row)
    width = max(map(len, rows), default=0)
    limits.check_size(path, len(rows) * width, "cells", limits.CELLS, "Clear the unused cells.")
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows(row and row + [""] * (width - len(row)) for row in rows)
    return text.getvalue()


def _cell_text(cell: Any, is_formula: bool) -> str:
    if cell.value is None:
        # A formula that was never calculated must not pass for a missing value.
        return "#UNCALCULATED!" if is_formula and cell.data_type == "n" else ""
    return " ".join(spell(cell.value).splitlines())
