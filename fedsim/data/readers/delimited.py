"""Text tables. A regular file goes straight to pandas' parser; any other is first checked."""

import csv
import io
import itertools
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError
from fedsim.data import limits
from fedsim.data.readers.dialect import Dialect, Record, detect, records
from fedsim.data.readers.sheet import Layout, Sheet, is_blank
from fedsim.data.readers.spelling import MISSING, name_key, tidy

MANY_ROWS = 10_000


def read_delimited(
    file: str, data: bytes, layout: Layout, unit: str = "line", on_disk: Path | None = None
) -> Sheet:
    """`data` is UTF-8 with Unix line ends. `on_disk` has the same bytes, and reads faster."""
    lines = _count(data, "\n") + (not data.endswith(b"\n"))
    limits.check_size(file, lines, "lines", limits.ROWS, "Take a sample.")
    dialect = detect(file, data, layout)
    limits.check_size(file, lines * dialect.width, "cells", limits.CELLS, "Take a sample.")
    as_written = {name_key(name) for name in (layout.client, *layout.verbatim) if name}
    ids = [at for at, name in enumerate(dialect.names) if name_key(name) in as_written]

    cells = _parse_regular(data, on_disk, dialect, ids, rows=lines - dialect.skipped)
    source, form = data, dialect
    if cells is None:
        regular = io.StringIO()
        writer = csv.writer(regular, lineterminator="\n")
        writer.writerows(record.cells for record in _rows(file, data, dialect))
        source = regular.getvalue().encode()
        form = replace(dialect, delimiter=",", quote='"', skipped=0)
        cells = _parse(source, form, ids)
    unsettled = [p for p in dialect.unsettled if p in dialect.pointed or _has_fractions(cells[p])]

    def place(row: int) -> str:
        return f"{unit} {next(itertools.islice(_rows(file, data, dialect), row, None)).line}"

    return Sheet(
        file=file,
        names=dialect.names,
        cells=cells,
        place=place,
        decimal=dialect.decimal,
        points_in_doubt=dialect.in_doubt,
        may_group=dialect.delimiter != ",",
        unsettled=unsettled,
        text=cache(lambda: _parse(source, form, unsettled)),
        warnings=dialect.warnings,
    )


def _has_fractions(cells: pd.Series) -> bool:
    return cells.dtype.kind == "f" and bool((np.floor(cells) < cells).any())


def _count(data: bytes, character: str, start: int = 0) -> int:
    """Several times faster than `bytes.count`."""
    codes, step = np.frombuffer(data, dtype=np.uint8), 2**18
    blocks = (codes[at : at + step] for at in range(start, len(codes), step))
    return sum(int(np.count_nonzero(block == ord(character))) for block in blocks)


def _start(data: bytes, dialect: Dialect) -> int:
    return sum(map(len, itertools.islice(io.BytesIO(data), dialect.skipped)))


def _parse(
    source: bytes | Path, dialect: Dialect, ids: list[int], id_type: str = "object"
) -> pd.DataFrame:
    positions = range(dialect.width)
    is_file = isinstance(source, Path)
    stream = source if isinstance(source, Path) else io.BytesIO(source[_start(source, dialect) :])
    with warnings.catch_warnings():
        # A column that mixes numbers and words is dealt with later, cell by cell.
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)
        warnings.simplefilter("error", pd.errors.ParserWarning)
        return pd.read_csv(
            stream,
            sep=r"\s+" if dialect.delimiter == " " else dialect.delimiter,
            quotechar=dialect.quote,
            skiprows=dialect.skipped if is_file else 0,
            compression=None,
            header=None,
            names=positions,
            index_col=False,
            dtype=object if dialect.in_doubt else dict.fromkeys(ids, id_type),
            keep_default_na=False,
            na_values={position: MISSING for position in positions if position not in ids},
            decimal=dialect.decimal or ".",
            skipinitialspace=True,
            skip_blank_lines=False,
        )


def _parse_regular(
    data: bytes, on_disk: Path | None, dialect: Dialect, ids: list[int], rows: int
) -> pd.DataFrame | None:
    """The cells, if every line below the header is one full row."""
    first = next(records(data, dialect.delimiter, dialect.quote, dialect.skipped), None)
    if first is None or len(first.cells) != dialect.width:
        return None
    # Ids as bytes of a fixed size save making a Python string for every row.
    size = 8 * (max((len(first.cells[position].encode()) for position in ids), default=0) // 8 + 2)
    is_worthwhile = rows > MANY_ROWS and size <= 64 and not dialect.in_doubt
    try:
        cells = _parse(on_disk or data, dialect, ids, f"S{size}" if is_worthwhile else "object")
        if is_worthwhile and any(_is_cut_off(cells[position], size) for position in ids):
            cells = _parse(on_disk or data, dialect, ids)
    except (pd.errors.ParserError, pd.errors.ParserWarning):
        return None
    if len(cells) != rows:
        return None
    # pandas pads a short row without a word, so the fields are counted where that is simple.
    start = _start(data, dialect)
    if (
        dialect.delimiter != " "
        and dialect.width > 1
        and data.find(dialect.quote.encode(), start) < 0
    ):
        is_full = _count(data, dialect.delimiter, start) == rows * (dialect.width - 1)
    else:
        is_full = not is_blank(cells[dialect.width - 1]).any()
    return cells if is_full else None


def _is_cut_off(ids: pd.Series, size: int) -> bool:
    return bool(np.ascontiguousarray(ids, dtype=f"S{size}").view(np.uint8)[size - 1 :: size].any())


def _rows(file: str, data: bytes, dialect: Dialect) -> Iterator[Record]:
    lines: list[bytes] = []
    for record in records(data, dialect.delimiter, dialect.quote, dialect.skipped):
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
        list(
            csv.reader(
                text,
                delimiter=dialect.delimiter,
                quotechar=dialect.quote,
                skipinitialspace=True,
                strict=True,
            )
        )
    except csv.Error:
        raise InputError(
            f"{file}, line {record.line}: a quote ({dialect.quote}) is opened and not closed. "
            "Close it or remove it."
        ) from None
