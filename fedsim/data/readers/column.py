"""One column across all the files, as numbers, categories or client ids."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedsim.data.readers import limits
from fedsim.data.readers.sheet import Sheet, distinct
from fedsim.data.readers.spelling import (
    MISSING,
    is_ambiguous,
    marks_shown,
    natural_categories,
    spell,
    tidy,
    to_number,
)
from fedsim.errors import InputError

# Such as 12%, $1,200, (15) or 3.5 kg. As categories they would lose their size.
DRESSED_NUMBER = re.compile(
    r"[-+(]?[$€£¥]? ?[-+]?[.,]?\d[\d.,' ]*[%$€£¥)-]?"
    r"|'-?[\d.,]+|=\"[\d.,-]+\"|-?\d+[.,]\d+ ?[a-zµ°/]+",
    re.I,
)
SPREADSHEET_ERROR = re.compile(r"#(DIV/0|VALUE|REF|NUM|NULL|UNCALCULATED)!|#NAME\?|#{4,}")
DATE = re.compile(r"\d{1,4}([-/.])(\d{1,2}|[A-Za-z]{3})\1\d{1,4}([ T].*)?")
BOOLEANS = {"true": "True", "false": "False"}


class Column:
    """Each cell is a number, a word or missing."""

    def __init__(
        self, sheets: list[Sheet], name: str, na_values: Sequence[str], categorical: bool
    ) -> None:
        self.name = name
        self.declared_categorical = categorical
        self._sheets = sheets
        self._missing = MISSING | {_word(tidy(value)) for value in na_values}
        self._vocabulary: dict[str, int] = {}
        numbers, codes = zip(*map(self._read, sheets), strict=True)
        self._numbers = np.concatenate(numbers) if len(sheets) > 1 else numbers[0]
        self.words = list(self._vocabulary)
        # Each cell's index in `words`, or -1.
        self._codes = np.concatenate(codes) if self.words else _no_words(len(self._numbers))
        for value in map(to_number, na_values):
            if value is not None:
                self._numbers = np.where(self._numbers == value, np.nan, self._numbers)

    def _read(self, sheet: Sheet) -> tuple[np.ndarray, np.ndarray]:
        cells = sheet.column(self.name)
        if cells.dtype.kind in "fiu":
            numbers = cells.to_numpy(dtype=np.float64)
            numbers.flags.writeable = True  # saves a copy; nothing else keeps the cells
            return numbers, _no_words(len(cells))
        codes, values = distinct(cells)
        texts = {
            i: _word(tidy(str(v))) for i, v in enumerate(values) if type(v) not in (int, float)
        }
        shown = Counter(marks_shown(texts.values()))
        mark = sheet.decimal if sheet.decimal in shown or not shown else None
        mark = mark or max(shown, key=shown.__getitem__, default=None)
        is_unsettled = mark is None and not self.declared_categorical
        numbers = np.full(len(values) + 1, np.nan)  # the last is for code -1
        words = np.full(len(values) + 1, -1, dtype=np.int32)
        for index, value in enumerate(values):
            text = texts.get(index)
            if text is None:
                numbers[index] = value
            elif text in self._missing:
                continue
            elif is_unsettled and is_ambiguous(text) and ("," in text or sheet.points_in_doubt):
                raise sheet.error(
                    int(np.argmax(codes == index)),
                    self.name,
                    f"{text} could have a decimal mark or a thousands separator. "
                    "Set data.decimal=comma or data.decimal=point.",
                )
            elif (number := to_number(text, mark or ".")) is not None:
                numbers[index] = number
            else:
                words[index] = self._vocabulary.setdefault(text, len(self._vocabulary))
        return numbers[codes], words[codes]

    def error(self, rows: np.ndarray, problem: str) -> InputError:
        """An error at the first of the rows that the mask selects."""
        row = int(np.argmax(rows))
        for sheet in self._sheets:
            if row < len(sheet.cells):
                break
            row -= len(sheet.cells)
        return sheet.error(row, self.name, problem)

    def error_at_word(self, word: str, problem: str) -> InputError:
        return self.error(self._codes == self._vocabulary[word], f"{word[:60]!r} {problem}")

    @cached_property
    def is_missing(self) -> np.ndarray:
        return np.isnan(self._numbers) & (self._codes < 0)

    @property
    def holds_dates(self) -> bool:
        return bool(self.words) and all(map(DATE.fullmatch, self.words))

    @cached_property
    def is_text(self) -> bool:
        """Whether the words are categories, and not strays among numbers."""
        if not self.words:
            return False
        numbers = self._numbers[~np.isnan(self._numbers)]
        if len(numbers) >= (self._codes >= 0).sum() or len(np.unique(numbers)) > len(self.words):
            return False
        dressed = sum(DRESSED_NUMBER.fullmatch(word) is not None for word in self.words)
        return self.holds_dates or dressed <= len(self.words) / 2

    def numbers(self) -> np.ndarray:
        self._refuse_spreadsheet_errors()
        if self.words:
            word = self.words[0]
            raise self.error_at_word(
                word,
                "is not a plain number. Correct it; or if it means missing, list it in "
                f"data.na_values.{self.name}=[...]; or if the column holds categories, "
                "list the column in data.categorical=[...].",
            )
        self._refuse_infinity()
        return self._numbers

    def categories(self, limited: bool = True) -> pd.Categorical:
        self._refuse_spreadsheet_errors()
        self._refuse_infinity()
        is_number = ~np.isnan(self._numbers)
        number_codes, numbers = pd.factorize(self._numbers[is_number], sort=True)
        names = self.words + [spell(number) for number in numbers]
        codes = self._codes.copy()
        codes[is_number] = number_codes + len(self.words)
        if limited and len(names) > limits.LEVELS:
            raise self.error(
                codes == pd.unique(codes[codes >= 0])[limits.LEVELS],
                f"the column has {len(names):,} different values, and passes the limit of "
                f"{limits.LEVELS:,} categories here. If it is an id, a date or free text, "
                "leave it out with data.exclude=[...].",
            )
        levels = pd.Categorical.from_codes(codes, pd.Index(names, dtype=str))
        return levels.reorder_categories(sorted(names)) if self.words else levels

    def _refuse_infinity(self) -> None:
        if (infinite := np.isinf(self._numbers)).any():
            raise self.error(
                infinite,
                "the value is infinite. Correct it, or count it as missing with "
                f"data.na_values.{self.name}=[inf,-inf].",
            )

    def _refuse_spreadsheet_errors(self) -> None:
        for word in filter(SPREADSHEET_ERROR.fullmatch, self.words):
            raise self.error_at_word(
                word,
                "is a formula that failed or was never calculated. Correct it in the "
                f"spreadsheet and save again, or list it in data.na_values.{self.name}=[...].",
            )


def _no_words(rows: int) -> np.ndarray:
    return np.broadcast_to(np.int32(-1), rows)


def _word(text: str) -> str:
    """pandas reads TRUE and true alike, but only in a column that holds nothing else."""
    return BOOLEANS.get(text.lower(), text)


def level(text: str) -> str:
    """A value from the config, spelled as `Column.categories` spells it."""
    number = to_number(tidy(text))
    return _word(tidy(text)) if number is None else spell(number)


def _spelled_ids(values: list[Any]) -> list[str]:
    if set(map(type, values)) == {str} and "".join(values).isascii():  # as most are
        return list(map(str.strip, values))
    return list(map(spell, values))


def client_ids(sheets: list[Sheet], name: str) -> pd.Categorical:
    all_codes: list[np.ndarray] = []
    all_ids: list[str] = []
    for sheet in sheets:
        codes, values = distinct(sheet.column(name))
        ids = _spelled_ids(values)
        if not all(ids) or codes.min() < 0:
            empty = np.array([not text for text in ids] + [True])[codes]
            problem = "the client id is empty. Fill it in, or remove the row."
            raise sheet.error(int(np.argmax(empty)), name, problem)
        all_codes.append(codes + len(all_ids))
        all_ids += ids
    return natural_categories(np.concatenate(all_codes), all_ids)
