"""Text tables. A regular file goes straight to pandas' parser; any other is first checked."""

import csv
import io
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError, counted, listed
from fedsim.data import limits
from fedsim.data.spelling import MISSING, is_ambiguous, is_number, marks_shown, name_key, tidy
from fedsim.data.tables.sheet import Layout, OpenTable, Sheet, is_blank

# -- Telling a text table's delimiter, header and decimal mark from its first lines.

# In order of preference: commas occur inside cells most often. A space is any run of blanks.
DELIMITERS = ["\t", ";", "|", ",", " "]
SAMPLE_RECORDS = 100
SAMPLE_CELLS = 200_000
QUOTED_COMMA = re.compile(rb'"[-+]?[\d.]+,\d+"')


class Record(NamedTuple):
    line: int
    last_line: int
    cells: list[str]


@dataclass(frozen=True, kw_only=True)
class Dialect:
    delimiter: str
    quote: str
    names: list[str]
    width: int  # fields in a row: more than the names if rows end with a delimiter
    skipped: int  # lines above the first row
    decimal: str | None
    # Numbers such as 1.234 between semicolons: whole columns must settle what they mean.
    in_doubt: bool
    # The columns whose first rows leave open what a point means, and those that have a point.
    unsettled: list[int]
    pointed: list[int]
    warnings: list[str]


def records(data: bytes, delimiter: str, quote: str, skipped: int = 0) -> Iterator[Record]:
    """The records that aren't blank lines."""
    csv.field_size_limit(2**31 - 1)
    lines = (line.decode() for line in itertools.islice(io.BytesIO(data), skipped, None))
    if delimiter == " ":
        lines = (tidy(line.replace("\t", " ")) + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=True)
    line = skipped + 1
    for cells in reader:
        if cells:
            yield Record(line, skipped + reader.line_num, cells)
        line = skipped + reader.line_num + 1


def detect(file: str, data: bytes, layout: Layout) -> Dialect:
    declared = re.match(rb'"?sep=([ -~\t])"?[,;\t ]*\n', data, re.I)
    delimiter = layout.delimiter or (declared[1].decode() if declared else None)
    skipped = layout.header_line - 1 if layout.header_line else int(bool(declared))
    candidates = [delimiter] if delimiter else [*DELIMITERS, *(layout.usual_delimiter or "")]
    # Apostrophes are common, so they count as quotes only if the file reads better that way.
    quotes = ['"', "'"] if b"'" in data[:SAMPLE_CELLS] else ['"']
    readings = [_Reading(data, c, quote, skipped, layout) for quote in quotes for c in candidates]
    reading = max(readings, key=_Reading.merit)
    if not reading.sample:
        below = f" from line {layout.header_line} (data.header_line)" if layout.header_line else ""
        raise InputError(f"{file} is empty{below}. Check the path, or remove the file.")
    fix = "Check data.delimiter, or save the data as npz."
    widest = max(len(record.cells) for record in reading.sample)
    limits.check_size(file, widest, "columns", limits.COLUMNS, fix)
    names = reading.names(file)
    named = max(position for position, name in enumerate(names, 1) if name)
    fits = reading.width >= named and (reading.width <= len(names) or reading.ends_empty(named))
    warnings = []
    if not fits and reading.has_row_names():
        names = ["", *names]
        if not reading.numbers_its_rows():
            warnings.append(
                f"{file}: the header is one name short, so each row's first field is taken as its "
                "name, as R writes it. If another column lacks its name, add it."
            )
    width = reading.width if fits else len(names)

    client = name_key(layout.client) if layout.client else None
    valued = [position for position, name in enumerate(names) if name_key(name) != client]
    columns = {p: {tidy(r.cells[p]) for r in reading.body if p < len(r.cells)} for p in valued}
    shown = {position: marks_shown(texts) for position, texts in columns.items()}
    marks = set(itertools.chain(*shown.values()))
    # Between commas, only a number in quotes can have a decimal comma.
    is_usual = layout.usual_decimal != "," or reading.delimiter != "," or QUOTED_COMMA.search(data)
    usual = layout.usual_decimal if is_usual else None
    decimal = layout.decimal or (marks.pop() if len(marks) == 1 else usual)
    pointed = [position for position, texts in columns.items() if any(map(is_ambiguous, texts))]
    if reading.delimiter == ";" and not layout.decimal and decimal == ".":
        # Another column's points may be those of a code, and don't say what 4,200 is.
        texts = (text for p in pointed if not shown[p] for text in columns[p])
        decimal = None if any("," in text for text in texts) else decimal
    unsettled = []
    if not layout.decimal and not usual and decimal != ",":
        unsettled = [p for p in valued if not shown[p]]
        if decimal:  # then only a mix such as 850 and 1.500 is worth a look
            unsettled = [p for p in unsettled if p in pointed and any(map(str.isdigit, columns[p]))]
    return Dialect(
        delimiter=reading.delimiter,
        quote=reading.quote,
        names=(names + [""] * width)[:width],
        width=width,
        skipped=reading.header.last_line if reading.header else reading.body[0].line - 1,
        decimal=decimal,
        in_doubt=decimal is None and reading.delimiter == ";" and bool(pointed),
        unsettled=unsettled,
        pointed=pointed,
        warnings=warnings,
    )


class _Reading:
    """The top of the file as it looks with one delimiter and one kind of quotes."""

    def __init__(
        self, data: bytes, delimiter: str, quote: str, skipped: int, layout: Layout
    ) -> None:
        self.data = data
        self.delimiter = delimiter
        self.quote = quote
        self.layout = layout
        self.expected = {name_key(name) for name in layout.expected}
        self.sample: list[Record] = []
        room = SAMPLE_CELLS
        for record in records(data, delimiter, quote, skipped):
            if any(map(tidy, record.cells)):
                self.sample.append(record)
                room -= len(record.cells)
            if len(self.sample) == SAMPLE_RECORDS or room < 0:
                break
        self.header = self._find_header() if self.sample else None
        if self.header:
            self.body = [record for record in self.sample if record.line > self.header.line]
        else:
            self.body = list(itertools.dropwhile(_is_title, self.sample)) or self.sample
        self.width = _usual_width(self.body or self.sample)

    def _hits(self, record: Record) -> int:
        return len(self.expected.intersection(map(name_key, record.cells)))

    def _find_header(self) -> Record | None:
        if self.layout.header_line:
            return self.sample[0]
        hits = [self._hits(record) for record in self.sample]
        most = max(hits)
        if self.layout.namings and (not most or most < len(self.expected)):
            return None
        candidates = [record for record, n in zip(self.sample, hits, strict=True) if n == most]
        if most and any(map(_words, candidates)):
            return max(candidates, key=_words)
        # No name is as expected: the first full line makes for the most helpful error.
        width = _usual_width(self.sample)
        full = (r for r in self.sample if sum(map(bool, r.cells)) > width / 2)
        return next(full, self.sample[0])

    def merit(self) -> tuple[int, ...]:
        if self.header and not self.layout.replaces_header:
            hits, widths = self._hits(self.header), [len(self.header.cells)]
        else:
            hits, widths = 0, [len(names) for names in self.layout.namings]
        fits = self.width in widths
        return hits, fits and self.width > 1, self.width > 1 or fits, fits, self.delimiter != " "

    def ends_empty(self, named: int) -> bool:
        usual = (record for record in self.body if len(record.cells) == self.width)
        return not any(tidy(cell) for record in usual for cell in record.cells[named:])

    def has_row_names(self) -> bool:
        """R's write.table starts each row with a name of its own, which the header passes over."""
        if self.header is None or not self.body or self.layout.replaces_header:
            return False
        if self.width != len(self.header.cells) + 1:
            return False
        firsts = {record.cells[0] for record in self.body}
        if len(firsts) < len(self.body):
            return False
        # Between commas, a field too many is more often a decimal comma.
        return self.numbers_its_rows() or (self.delimiter != "," and not marks_shown(firsts))

    def numbers_its_rows(self) -> bool:
        """Whether the rows start with numbers in quotes, which are R's usual row names."""
        first = next(itertools.islice(io.BytesIO(self.data), self.body[0].line - 1, None))
        is_quoted = first.startswith(self.quote.encode())
        return is_quoted and all(record.cells[0].isdigit() for record in self.body)

    def names(self, file: str) -> list[str]:
        namings, header = self.layout.namings, self.header
        if header is None or self.layout.replaces_header:
            for names in namings:
                if len(names) == self.width:
                    return names
            if self.width > len(namings[0]) and self.ends_empty(len(namings[0])):
                return namings[0]
            first = next(r for r in self.body or self.sample if len(r.cells) == self.width)
            raise InputError(
                f"{file}, line {first.line}: there are {self.width} fields, but data.columns has "
                f"{len(namings[0])} names. Give a name for every field, or set data.delimiter."
            )
        if not _words(header) and not self.layout.header_line:
            raise InputError(
                f"{file}, line {header.line}: the header is all numbers ({listed(header.cells)}). "
                "If the file has no header, name its columns with data.columns=[...]. "
                f"If these are the names, set data.header_line={header.line}."
            )
        return [tidy(cell) for cell in header.cells]


def _usual_width(sample: list[Record]) -> int:
    return Counter(len(record.cells) for record in sample).most_common(1)[0][0] if sample else 0


def _words(record: Record) -> int:
    return sum(cell not in MISSING and not is_number(cell) for cell in map(tidy, record.cells))


def _is_title(record: Record) -> bool:
    alone = len(record.cells) == 1 and " " in record.cells[0].strip() and _words(record) == 1
    return alone or record.cells[0].startswith("# ")


# -- Reading the rows.

MANY_ROWS = 10_000
KEPT_SHEETS = 3  # of an open table, as each has all its cells


def open_delimited(
    file: str, data: bytes, unit: str = "line", on_disk: Path | None = None
) -> OpenTable:
    """`data` is UTF-8 with Unix line ends. `on_disk` has the same bytes, and reads faster."""
    lines = _count(data, "\n") + (not data.endswith(b"\n"))
    limits.check_size(file, lines, "lines", limits.ROWS, "Take a sample.")
    sheets: dict[str, Sheet] = {}

    def read(layout: Layout) -> Sheet:
        dialect = detect(file, data, layout)
        limits.check_size(file, lines * dialect.width, "cells", limits.CELLS, "Take a sample.")
        as_written = {name_key(name) for name in (layout.client, *layout.verbatim) if name}
        ids = [at for at, name in enumerate(dialect.names) if name_key(name) in as_written]
        if (key := repr((dialect, ids))) not in sheets:
            if len(sheets) == KEPT_SHEETS:
                sheets.popitem()
            cells = _parse_regular(data, on_disk, dialect, ids, rows=lines - dialect.skipped)
            sheets[key] = _sheet(file, data, unit, dialect, ids, cells)
        return sheets[key]

    return read


def _sheet(
    file: str, data: bytes, unit: str, dialect: Dialect, ids: list[int], cells: pd.DataFrame | None
) -> Sheet:
    """`cells` is None for a file that isn't regular."""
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
    is_delimited = dialect.delimiter != " " and dialect.width > 1
    if is_delimited and data.find(dialect.quote.encode(), start) < 0:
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
            if count < dialect.width:
                problem = f"ends before column {column}. Complete the line or remove it."
            else:
                problem = f"goes on after column {column}. Quote cells that hold the delimiter."
            raise InputError(
                f"{file}, line {record.line}: the row has {counted(count, 'field')} instead of "
                f"{dialect.width}, and {problem}"
            )


def _check_quotes(file: str, record: Record, lines: list[bytes], dialect: Dialect) -> None:
    """A stray quote would swallow the lines up to the next one."""
    text, delimiter = (line.decode() for line in lines), dialect.delimiter
    reader = csv.reader(
        text, delimiter=delimiter, quotechar=dialect.quote, skipinitialspace=True, strict=True
    )
    try:
        list(reader)
    except csv.Error:
        raise InputError(
            f"{file}, line {record.line}: a quote ({dialect.quote}) is opened and not closed. "
            "Close it or remove it."
        ) from None
