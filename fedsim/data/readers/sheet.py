"""One file's table, before its columns are given a meaning."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError, suggest
from fedsim.data.readers.spelling import is_number, name_key, spell

NUMERIC = "fiub"  # NumPy's kinds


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

    def labels(self, name: str) -> dict[str, str]:
        return self.value_labels.get(self._positions[name_key(name)][0], {})

    def listing(self, name: str) -> Listing | None:
        return self.listings.get(self._positions[name_key(name)][0])

    def holds_durations(self, name: str) -> bool:
        return self._positions[name_key(name)][0] in self.durations

    def unsettled_text(self, name: str) -> pd.Series | None:
        position = self._positions[name_key(name)][0]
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
