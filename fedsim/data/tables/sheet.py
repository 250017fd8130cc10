"""One file's table, before its columns are given a meaning."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError, suggest
from fedsim.data import limits
from fedsim.data.spelling import (
    is_among,
    is_number,
    loose_key,
    marks_shown,
    name_key,
    natural_categories,
    spell,
    tidy,
)

NUMERIC = "fiub"  # NumPy's kinds
# Put before a workbook's text 6.215, so that it isn't parsed as the number. `tidy` removes it.
AS_TEXT = "\u200b"


class MissingColumn(InputError):
    column: str


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What is known of a file before it is opened. None is to be detected."""

    expected: list[str]  # names that mark the header
    client: str | None = None
    verbatim: list[str] = field(default_factory=list)  # columns to keep as text, like the client's
    # For a file with no header: lists of names, of which the one that has its width is taken.
    namings: list[list[str]] = field(default_factory=list)
    delimiter: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header_line: int | None = None
    sheet: str | None = None
    # What another file needed. These yield to what this file shows.
    usual_decimal: str | None = None
    usual_delimiter: str | None = None
    usual_sheet: str | None = None

    @property
    def replaces_header(self) -> bool:
        """Whether the file has a header, whose names yield to one of the `namings`."""
        return bool(self.namings and self.header_line)

    @property
    def text_decimal(self) -> str | None:
        """For a file that stores true numbers: the mark of those that it holds as text."""
        return self.decimal or self.usual_decimal


@dataclass(frozen=True)
class Listing:
    """A column's levels, in the order in which its file lists them."""

    levels: list[str]
    is_declared: bool  # as a factor is; any other list may only be there to save space


@dataclass(frozen=True, kw_only=True)
class Sheet:
    file: str
    names: list[str]  # empty for a column with no name
    cells: pd.DataFrame  # columns and rows go by their position in the file
    place: Callable[[int], str]  # where a row is, such as "line 12"; may be slow
    decimal: str | None = None
    is_workbook: bool = False
    text_decimal: str | None = None  # that a key gives to a workbook's cells of text
    points_in_doubt: bool = False  # whether 1.234 is as unclear here as 1,234 is anywhere
    may_group: bool = False  # whether files of this form often have points between thousands
    # The columns whose points may be between thousands, and their text if the cells lost it.
    unsettled: Collection[int] = ()
    text: Callable[[], pd.DataFrame] | None = None  # may be slow
    value_labels: dict[int, dict[str, str]] = field(default_factory=dict)  # by column and code
    listings: dict[int, Listing] = field(default_factory=dict)  # by column
    durations: Collection[int] = ()  # the columns that were turned into seconds
    unreadable: dict[int, str] = field(default_factory=dict)  # why, by column
    warnings: list[str] = field(default_factory=list)

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.names):
            positions.setdefault(name_key(name), []).append(position)
        return positions

    @cached_property
    def doubts_points(self) -> bool:
        """Also where a file of typed columns has texts with decimal commas."""
        tops = (self.cells[at].head(100) for at in self.unsettled if self.text is None)
        return self.points_in_doubt or any("," in marks_shown(map(spell, top)) for top in tops)

    def _position(self, name: str) -> int:
        return self._positions[name_key(name)][0]

    def has(self, name: str) -> bool:
        return name_key(name) in self._positions

    def require(self, name: str, key: str) -> None:
        if self.has(name):
            return
        hint = suggest(name, filter(None, self.names))
        if any(each.startswith(f"{name},") for each in self.names):
            hint += """ A name with a comma needs quotes, as in 'KEY="a, b"'."""
        if any(is_number(name) for name in self.names):
            hint += " If the file has no header, name its columns with data.columns=[...]."
        error = MissingColumn(f"{self.file} has no column {name} ({key}). {hint}")
        error.column = name
        raise error

    def column(self, name: str) -> pd.Series:
        positions = self._positions[name_key(name)]
        if len(positions) > 1:
            raise InputError(
                f"{self.file}: columns {positions[0] + 1} and {positions[1] + 1} are both named "
                f"{name}. Rename one, or leave both out with data.exclude."
            )
        if reason := self.unreadable.get(positions[0]):
            raise InputError(
                f"{self.file}: column {name} can't be read ({reason}). "
                "Leave it out with data.exclude, or export it as numbers or text."
            )
        return self.cells[positions[0]]

    def spelled_values(self, name: str) -> list[str]:
        """The column's different values, as text."""
        return list(map(spell, distinct(self.column(name))[1]))

    def labels(self, name: str) -> dict[str, str]:
        return self.value_labels.get(self._position(name), {})

    def listing(self, name: str) -> Listing | None:
        return self.listings.get(self._position(name))

    def holds_durations(self, name: str) -> bool:
        return self._position(name) in self.durations

    def unsettled_text(self, name: str) -> pd.Series | None:
        position = self._position(name)
        if position not in self.unsettled:
            return None
        cells = self.cells[position]
        if self.text is None or cells.dtype.kind == "S":
            return cells
        return self.text()[position].loc[cells.index]

    def error(self, row: int, name: str, problem: str) -> InputError:
        place = self.place(int(self.cells.index[row]))
        return InputError(f"{self.file}, {place}, column {name}: {problem}")

    def without_empty_rows(self) -> "Sheet":
        rows = np.arange(len(self.cells))
        kinds = [dtype.kind for dtype in self.cells.dtypes]
        # Numbers are the quickest to check, and usually leave no row in question.
        for position in sorted(range(len(kinds)), key=lambda p: kinds[p] not in NUMERIC):
            cells = self.cells[position]
            rows = rows[is_blank(cells if len(rows) == len(cells) else cells.iloc[rows])]
            if not len(rows):
                return self
        return replace(self, cells=self.cells.drop(self.cells.index[rows]))


# A table that has been read into memory. Which columns a layout names can change its sheet.
OpenTable = Callable[[Layout], Sheet]


def row_counts(sheets: list[Sheet]) -> list[int]:
    return [len(sheet.cells) for sheet in sheets]


def plain(cells: pd.Series) -> pd.Series:
    """Durations become seconds. Dates, decimals and lists become text, as in a CSV file."""
    if cells.dtype.kind == "m":
        return cells.dt.total_seconds().astype(np.float64)
    if cells.dtype.kind in NUMERIC or isinstance(cells.dtype, pd.StringDtype):
        return cells
    return cells.astype(object).map(spell, na_action="ignore")


def text_positions(types: Iterable[object]) -> list[int]:
    return [position for position, each in enumerate(types) if isinstance(each, pd.StringDtype)]


def is_blank(cells: pd.Series) -> np.ndarray:
    if cells.dtype.kind in NUMERIC:
        return cells.isna().to_numpy()
    codes, values = distinct(cells)
    return np.array([not spell(value) for value in values] + [True])[codes]


def distinct(cells: pd.Series) -> tuple[np.ndarray, list[object]]:
    """Each cell's index among the column's values, or -1 if it is missing, and those values."""
    if cells.dtype.kind == "S":
        return _distinct_bytes(np.ascontiguousarray(cells))
    codes, values = pd.factorize(cells)
    return codes, np.asarray(values, dtype=object).tolist()


def _distinct_bytes(texts: np.ndarray) -> tuple[np.ndarray, list[object]]:
    """Integers hash far faster than strings, so each text is first folded into one."""
    words = texts.view(np.uint64).reshape(len(texts), texts.itemsize // 8)
    folded = words[:, 0]
    for part in words.T[1:]:
        folded = folded * np.uint64(0x9E3779B97F4A7C15) + part
    codes, seen = pd.factorize(folded, size_hint=1024)  # a table for all rows misses the cache
    examples = np.empty(len(seen), dtype=np.intp)
    examples[codes] = np.arange(len(codes))
    if not np.array_equal(words[examples].take(codes, axis=0), words):  # two folded alike
        _, examples, codes = np.unique(texts, return_index=True, return_inverse=True)
    values = b"\0".join(texts[examples].tolist()).decode().split("\0") if len(texts) else []
    return codes, list(values)


# -- A DataFrame, read as the same table in a parquet file is.

FRAME = "The DataFrame"  # in a message, where a file's name would be
ROW_OF_FILE = "the file's data row"  # the name of an index by which messages place a row


def read_frame(frame: pd.DataFrame, layout: Layout) -> Sheet:
    return open_frame(frame, layout)(layout)


def open_frame(frame: pd.DataFrame, layout: Layout) -> OpenTable:
    """The cells are copied, and the index is left out."""
    if frame.columns.nlevels > 1:
        raise InputError(f"{FRAME} has columns in several levels. Give each column one name.")
    limits.check_table(FRAME, *frame.shape)
    index = frame.index.copy()
    columns = [_usual(cells.reset_index(drop=True)) for _, cells in frame.items()]
    sheet = Sheet(
        file=FRAME,
        names=[tidy(str(name)) for name in frame.columns],
        cells=pd.DataFrame(dict(enumerate(map(plain, columns))), copy=True),
        place=lambda row: f"{ROW_OF_FILE if index.name == ROW_OF_FILE else 'index'} {index[row]}",
        decimal=layout.text_decimal,
        unsettled=[] if layout.text_decimal else text_positions(cells.dtype for cells in columns),
        listings={
            position: listing
            for position, (_, cells) in enumerate(frame.items())
            if (listing := _listing(cells))
        },
        durations=[position for position, cells in enumerate(columns) if cells.dtype.kind == "m"],
    )

    def read(layout: Layout) -> Sheet:
        lacking = {name_key(name) for name in layout.expected if not sheet.has(name)}
        for name in index.names:
            if name is not None and name_key(str(name)) in lacking:
                raise InputError(f"{FRAME} has {name} in its index. Give frame.reset_index().")
        return sheet

    return read


def _listing(cells: pd.Series) -> Listing | None:
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return Listing(list(map(spell, cells.cat.categories)), is_declared=True)
    if not hasattr(getattr(cells.dtype, "pyarrow_dtype", None), "index_type"):
        return None
    levels = cells.array.__arrow_array__().to_pandas().cat.categories
    return Listing(list(map(spell, levels)), is_declared=cells.dtype.pyarrow_dtype.ordered)


def _usual(cells: pd.Series) -> pd.Series:
    """With NumPy's own types in place of those that are nullable, sparse or Arrow's."""
    if isinstance(cells.dtype, pd.CategoricalDtype | pd.SparseDtype):
        cells = cells.astype(object)
    if cells.dtype == object:
        return cells.infer_objects()
    if isinstance(cells.dtype, np.dtype) or cells.dtype.kind not in NUMERIC:
        return cells
    if cells.dtype.kind == "f" or not cells.hasnans:
        return cells.astype(cells.dtype.numpy_dtype)
    return cells.astype(object if cells.dtype.kind == "b" else np.float64)


# -- What a column's codes stand for. Each file has labels of its own.


def with_borrowed_labels(labels: list[dict[str, str]]) -> list[dict[str, str]]:
    """A file with no labels takes those that no two files disagree on."""
    meanings: dict[str, set[str]] = {}
    for own in labels:
        for code, text in own.items():
            meanings.setdefault(code, set()).add(text)
    agreed = {code: min(texts) for code, texts in meanings.items() if len(texts) == 1}
    return [own or agreed for own in labels]


def label_differences(sheets: list[Sheet], name: str) -> Iterator[tuple[str, set[str], str]]:
    """Each code that two files label differently: the code, its two labels, and a sentence."""
    codebooks = {tuple(sheet.labels(name).items()): sheet for sheet in reversed(sheets)}
    for first, second in combinations(reversed(codebooks.values()), 2):
        for code, text in first.labels(name).items():
            if (other := second.labels(name).get(code, text)) != text:
                said = f"Code {code} of {name} is {text!r} in {first.file}"
                yield code, {text, other}, f"{said}, but {other!r} in {second.file}."


# -- The column that says whose each row is. Its cells are names, even if they look like numbers.


def client_ids(sheets: list[Sheet], name: str) -> pd.Categorical:
    all_codes: list[np.ndarray] = []
    all_ids: list[str] = []
    for sheet in sheets:
        codes, values = distinct(sheet.column(name))
        ids = _spelled_ids(values)
        if labels := sheet.labels(name):
            ids = [labels.get(code, code) for code in ids]
        if not all(ids) or codes.min() < 0:
            empty = np.array([not text for text in ids] + [True])[codes]
            problem = "the client id is empty. Fill it in, or remove the row."
            raise sheet.error(int(np.argmax(empty)), name, problem)
        all_codes.append(codes + len(all_ids))
        all_ids += ids
    return natural_categories(np.concatenate(all_codes), all_ids)


def _spelled_ids(values: list[Any]) -> list[str]:
    if set(map(type, values)) == {str} and "".join(values).isascii():  # as most are
        return list(map(str.strip, values))
    return list(map(spell, values))


# -- Checks of a table as a whole.

Values = dict[str, np.ndarray | pd.Categorical]
SUM = r"(grand |sub-?)?total[se]?|totaal|sum|(zwischen)?summe|(ins)?gesamt|(gesamt|teil)?ergebnis"
TOTAL = re.compile(rf"({SUM})( ?\(.*\))? ?:?", re.I)
SUBTOTAL = re.compile(rf"(.+ )?({SUM})( \D+)?", re.I)  # as in "north Total"
FOOT_ROWS = 5  # the last rows, among which summaries and footnotes stand
FEWEST_SUMMED, SUMMED_COLUMNS = 10, 5
AVERAGE = re.compile(r"average|mean|mittelwert|durchschnitt|moyenne|promedio|gemiddelde", re.I)


def refuse_overlap(roles: list[tuple[str, str]]) -> None:
    """Each role is a key and a column that it names."""
    seen: dict[str, str] = {}
    for key, name in roles:
        if earlier := seen.get(name_key(name)):
            where = f"twice in {key}" if earlier == key else f"in both {earlier} and {key}"
            raise InputError(f"Column {name} is named {where}. Remove one.")
        seen[name_key(name)] = key


def refuse_totals(sheet: Sheet, client: str | None, known: Collection[str] = ()) -> None:
    """A spreadsheet's last rows may sum up the others, and would pass for a person or a client.

    A model judges the cells of its `known` columns, where Total may be a level.
    """
    last = len(sheet.cells) - 1
    foot = range(max(last + 1 - FOOT_ROWS, 0), last + 1)
    for position, name in enumerate(sheet.names):
        is_client = client is not None and name_key(name) == name_key(client)
        if not is_client and (position >= 3 or is_among(name, known)):
            continue
        cells = sheet.cells[position]
        for row, cell in zip(foot, cells.iloc[foot.start :], strict=True):
            label = spell(cell)
            if not any(form.fullmatch(label) for form in (TOTAL, SUBTOTAL, AVERAGE)):
                continue
            # Among levels, Average may be a grade. Among ids, it can't be one.
            is_summary = is_client or _are_ids(cells) or (row == last and TOTAL.fullmatch(label))
            if is_summary and (cells == cell).sum() == 1:
                problem = f"{label!r} looks like a summary of the rows above. Remove or rename it."
                raise sheet.error(row, name or str(position + 1), problem)
    _refuse_sums(sheet, foot)


def _are_ids(cells: pd.Series) -> bool:
    """Free text differs in each row too, but has spaces."""
    top = [spell(cell) for cell in cells.head(FEWEST_SUMMED)]
    return len(cells) > len(top) and " " not in "".join(top) and cells.dropna().is_unique


def _refuse_sums(sheet: Sheet, foot: range) -> None:
    """Whatever its label: the first row or one of the `foot`, if most of its numbers are totals."""
    if foot.stop <= FEWEST_SUMMED:
        return
    rows, filled = [0, *foot], np.zeros(len(foot) + 1)
    totals = np.zeros(len(rows))
    positions = [at for at, dtype in enumerate(sheet.cells.dtypes) if dtype.kind in "fi"]
    for position in positions[:SUMMED_COLUMNS]:
        values = sheet.cells[position].to_numpy()
        if (values < 0).any():  # then a sum may be any row's value by chance
            continue
        own, body = np.nan_to_num(values[rows]), values[1 : foot.start]
        with np.errstate(all="ignore"):
            between = np.nansum(body, dtype=np.float64)
            others = between + np.r_[own[1:].sum(), np.cumsum(own[:-1])]
            is_total = (own != 0) & (np.abs(own - others) < 1e-5 * own)
        filled += own != 0
        if is_total.any() and np.count_nonzero(values > 0) > FEWEST_SUMMED:
            totals += is_total
    if (is_summary := totals > filled / 2).any():
        place = sheet.place(int(sheet.cells.index[rows[np.argmax(is_summary)]]))
        raise InputError(f"{sheet.file}, {place}: the row has the totals of the others. Remove it.")


def check_encoded_size(path: Path, x: Values) -> None:
    widths = {
        name: len(values.categories) - 1 if isinstance(values, pd.Categorical) else 1
        for name, values in x.items()
    }
    if not widths:
        return
    widest, width = max(widths, key=widths.__getitem__), sum(widths.values())
    fix = f"Leave some out with data.exclude or data.features; {widest} takes the most."
    limits.check_size(path, width, "columns once encoded", limits.COLUMNS, fix)
    limits.check_size(path, width * len(x[widest]), "cells once encoded", limits.CELLS, fix)


def case_warnings(columns: Values) -> list[str]:
    warnings = []
    for name, values in columns.items():
        # Past the limit these are client ids, which machines write and case may tell apart.
        if not isinstance(values, pd.Categorical) or len(values.categories) > limits.LEVELS:
            continue
        seen: dict[str, str] = {}
        for level in values.categories:
            if (other := seen.setdefault(loose_key(level), level)) != level:
                warnings.append(
                    f"Column {name} has both {other!r} and {level!r}, which are kept apart. "
                    "If they mean the same, spell them alike."
                )
                break
    return warnings


def unnamed_warnings(sheet: Sheet) -> list[str]:
    return [
        f"Column {position + 1} of {sheet.file} has no name, and is left out. Name it to use it."
        for position, name in enumerate(sheet.names)
        if not name and not is_blank(sheet.cells[position]).all()
    ]
