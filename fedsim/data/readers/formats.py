"""Opening a table of any format: text, xlsx, parquet, or a statistics program's."""

import csv
import datetime
import io
import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedsim.base.errors import InputError, listed, suggest
from fedsim.data import limits
from fedsim.data.readers.delimited import read_delimited
from fedsim.data.readers.encoding import to_utf8
from fedsim.data.readers.files import PACKED, import_extra, read_bytes
from fedsim.data.readers.labelled import read_labelled
from fedsim.data.readers.parquet import read_parquet
from fedsim.data.readers.sheet import Layout, Sheet
from fedsim.data.readers.spelling import name_key, spell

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
}


def read_sheet(path: Path, layout: Layout) -> Sheet:
    data = read_bytes(path)
    if data.startswith(b"PAR1\x15"):
        return read_parquet(path, data, layout)
    if data.startswith(b"PK\x03\x04"):
        return _read_workbook(path, data, layout)
    for start, refusal in REFUSED.items():
        if re.match(start, data):
            raise InputError(f"{path} is {refusal}")
    if sheet := read_labelled(path, data, layout):
        return sheet
    text, doubts = to_utf8(path, data, layout.encoding)
    is_as_stored = text is data and path.stat().st_size == len(data) and path.suffix not in PACKED
    sheet = read_delimited(str(path), text, layout, on_disk=path if is_as_stored else None)
    return replace(sheet, warnings=doubts + sheet.warnings)


def _read_workbook(path: Path, data: bytes, layout: Layout) -> Sheet:
    openpyxl = import_extra("openpyxl", "xlsx", path)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions
            values, formulas = (
                openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=data_only)
                for data_only in (True, False)
            )
            title = _choose_sheet(path, values, layout)
            rows = _rows(values[title], formulas[title])
            durations = _to_seconds(rows)
            text = _as_csv(path, rows)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its zip and XML parsers raise
        raise InputError(f"{path} is not a valid workbook: {error}. Save it again.") from None
    layout = replace(layout, delimiter=",", decimal=".")
    sheet = read_delimited(f"{path}, sheet {title}", text.encode(), layout, unit="row")
    return replace(sheet, durations=durations)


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
    return " ".join(spell(cell.value).splitlines())
