"""Text tables. A regular file goes straight to pandas' parser; any other is first checked."""

import csv
import io
import itertools
import warnings
from collections.abc import Iterator

import pandas as pd

from fedsim.data.readers import limits
from fedsim.data.readers.dialect import Dialect, Record, detect, records
from fedsim.data.readers.sheet import Layout, Sheet, is_blank
from fedsim.data.readers.spelling import MISSING, name_key, tidy
from fedsim.errors import InputError


def read_delimited(file: str, data: bytes, layout: Layout, unit: str = "line") -> Sheet:
    """`data` is UTF-8 with Unix line ends."""
    lines = data.count(b"\n") + (not data.endswith(b"\n"))
    limits.check_size(file, lines, "lines", limits.ROWS, "Take a sample.")
    dialect = detect(file, data, layout)
    limits.check_size(file, lines * dialect.width, "cells", limits.CELLS, "Take a sample.")
    client = name_key(layout.client) if layout.client else None
    ids = [position for position, name in enumerate(dialect.names) if name_key(name) == client]

    cells = _parse_regular(data, dialect, ids, rows=lines - dialect.skipped)
    if cells is None:
        regular = io.StringIO()
        writer = csv.writer(regular, lineterminator="\n")
        writer.writerows(record.cells for record in _rows(file, data, dialect))
        cells = _parse(io.BytesIO(regular.getvalue().encode()), ",", dialect, ids)

    def place(row: int) -> str:
        return f"{unit} {next(itertools.islice(_rows(file, data, dialect), row, None)).line}"

    return Sheet(file=file, names=dialect.names, cells=cells, place=place, decimal=dialect.decimal)


def _parse(stream: io.BytesIO, delimiter: str, dialect: Dialect, ids: list[int]) -> pd.DataFrame:
    positions = range(dialect.width)
    with warnings.catch_warnings():
        # A column that mixes numbers and words is dealt with later, cell by cell.
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        warnings.simplefilter("error", pd.errors.ParserWarning)
        return pd.read_csv(
            stream,
            sep=r"\s+" if delimiter == " " else delimiter,
            header=None,
            names=positions,
            index_col=False,
            dtype=dict.fromkeys(positions if dialect.in_doubt else ids, object),
            keep_default_na=False,
            na_values={position: MISSING for position in positions if position not in ids},
            decimal=dialect.decimal or ".",
            skipinitialspace=True,
            skip_blank_lines=False,
        )


def _parse_regular(data: bytes, dialect: Dialect, ids: list[int], rows: int) -> pd.DataFrame | None:
    """The cells, if every line below the header is one full row."""
    stream = io.BytesIO(data)
    above = sum(map(len, itertools.islice(stream, dialect.skipped)))
    first = next(records(data, dialect.delimiter, dialect.skipped), None)
    if first is None or len(first.cells) != dialect.width:
        return None
    try:
        cells = _parse(stream, dialect.delimiter, dialect, ids)
    except (pd.errors.ParserError, pd.errors.ParserWarning):
        return None
    if len(cells) != rows:
        return None
    if not is_blank(cells[dialect.width - 1]).any():
        return cells
    # pandas pads a short row without a word, so an empty last cell calls for a count.
    countable = dialect.delimiter != " " and dialect.width > 1 and data.find(b'"', above) < 0
    full = countable and data.count(dialect.delimiter.encode(), above) == rows * (dialect.width - 1)
    return cells if full else None


def _rows(file: str, data: bytes, dialect: Dialect) -> Iterator[Record]:
    lines: list[bytes] = []
    for record in records(data, dialect.delimiter, dialect.skipped):
        count = len(record.cells)
        if record.last_line > record.line:
            lines = lines or data.splitlines(keepends=True)
            _check_quotes(file, record, lines[record.line - 1 : record.last_line], dialect)
        if count == dialect.width:
            yield record
        elif any(map(tidy, record.cells)):
            column = dialect.names[min(count, dialect.width - 1)] or min(count + 1, dialect.width)
            problem, fix = (
                (f"ends before column {column}", "Complete the line or remove it.")
                if count < dialect.width
                else (f"goes on after column {column}", "Quote cells that hold the delimiter.")
            )
            raise InputError(
                f"{file}, line {record.line}: the row has {count} fields instead of "
                f"{dialect.width}, and {problem}. {fix}"
            )


def _check_quotes(file: str, record: Record, lines: list[bytes], dialect: Dialect) -> None:
    """A stray quote would swallow the lines up to the next one."""
    text = (line.decode() for line in lines)
    try:
        list(csv.reader(text, delimiter=dialect.delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        raise InputError(
            f'{file}, line {record.line}: a quote (") is opened and not closed. '
            "Close it or remove it."
        ) from None
