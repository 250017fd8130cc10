"""One column across all the files, as numbers or as categories."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError, listed
from fedsim.data import limits
from fedsim.data.readers.sheet import Sheet, distinct
from fedsim.data.readers.spelling import (
    MISSING,
    is_ambiguous,
    marks_shown,
    name_key,
    spell,
    tidy,
    to_number,
)
from fedsim.data.readers.thousands import largest_wholes, point_doubts

Kind = Literal["auto", "numbers", "categories", "as_written"]

# Such as 12%, $1,200, (15) or 3.5 kg. As categories they would lose their size.
DRESSED_NUMBER = re.compile(
    r"[-+(]?[$€£¥]? ?[-+]?[.,]?\d[\d.,' ]*[%$€£¥)-]?"
    r"|'-?[\d.,]+|=\"[\d.,-]+\"|-?\d+[.,]\d+ ?[a-zµ°/]+",
    re.I,
)
SPREADSHEET_ERROR = re.compile(r"#(DIV/0|VALUE|REF|NUM|NULL|UNCALCULATED)!|#NAME\?|#{4,}")
DATE = re.compile(r"\d{1,4}([-/.])(\d{1,2}|[A-Za-z]{3})\1\d{1,4}([ T].*)?")
INITIALS = re.compile("(?!YES$)[A-Z]{2,5}")
BOOLEANS = {"true": "True", "false": "False"}


class Column:
    """Each cell is a number, a word or missing."""

    def __init__(
        self, sheets: list[Sheet], name: str, na_values: Sequence[str], kind: Kind = "auto"
    ) -> None:
        self.name = name
        self.as_written = kind == "as_written"
        self.warnings: list[str] = []
        self._sheets = sheets
        self._na_values = [tidy(value) for value in na_values]
        self._absent = MISSING.union(self._na_values)
        self._na_keys = {name_key(value) for value in na_values}
        self._na_numbers = [n for n in map(to_number, na_values) if n is not None]
        self._labels = {code: text for s in sheets for code, text in s.labels(name).items()}
        self._is_labelled = self._takes_labels(kind)
        self.declared_categorical = self._is_labelled or kind in ("categories", "as_written")
        self._vocabulary: dict[str, int] = {}
        self._spellings: list[tuple[dict[int, str], np.ndarray]] = []
        read = self._read_as_written if self.as_written else self._read
        numbers, codes = zip(*map(read, sheets), strict=True)
        self._numbers = np.concatenate(numbers) if len(sheets) > 1 else numbers[0]
        self.words = list(self._vocabulary)
        # Each cell's index in `words`, or -1.
        self._codes = np.concatenate(codes) if self.words else _no_words(len(self._numbers))

    @cached_property
    def _largest_wholes(self) -> list[str]:
        return largest_wholes(self._sheets, self.name, self._absent) if self._sheets[1:] else []

    def _is_absent(self, text: str) -> bool:
        return text in MISSING or (bool(self._na_keys) and name_key(text) in self._na_keys)

    def _takes_labels(self, kind: Kind) -> bool:
        """Labels on only some values, such as 99 for "refused", leave the column a quantity."""
        if not self._labels or kind in ("as_written", "categories"):
            return bool(self._labels) and kind == "categories"
        present = {spell(v) for sheet in self._sheets for v in distinct(sheet.column(self.name))[1]}
        present = {c for c in present if not self._is_absent(c) and not self._has_absent_label(c)}
        labelled = [f"{code} ({text})" for code, text in self._labels.items() if code in present]
        if present <= {*self._labels, *self._labels.values()}:
            return kind == "auto"
        if labelled:
            self.warnings.append(
                f"Only some values of {self.name} have labels, so these are taken as they are "
                f"stored: {listed(labelled)}. If they mean missing, list them in "
                f"data.na_values.{self.name}=[...]; or list the column in data.categorical."
            )
        return False

    def _has_absent_label(self, code: str) -> bool:
        return code in self._labels and name_key(self._labels[code]) in self._na_keys

    def _without_absent(self, numbers: np.ndarray, stored: np.dtype) -> np.ndarray:
        labelled = map(to_number, filter(self._has_absent_label, self._labels))
        for value in [*self._na_numbers, *(n for n in labelled if n is not None)]:
            # pandas' parser may round the last digit otherwise than Python's.
            slack = 4 * math.ulp(value) if value % 1 or abs(value) > 2**53 else 0
            absent = numbers == _as_stored(value, stored)
            if slack and math.isfinite(value):
                absent |= np.abs(numbers - value) <= slack
            numbers = np.where(absent, np.nan, numbers)
        return numbers

    def _read_as_written(self, sheet: Sheet) -> tuple[np.ndarray, np.ndarray]:
        codes, values = distinct(sheet.column(self.name))
        words = [
            self._vocabulary.setdefault(text, len(self._vocabulary))
            if text and text not in self._na_values
            else -1
            for text in map(spell, values)
        ]
        return np.full(len(codes), np.nan), np.array([*words, -1], dtype=np.int32)[codes]

    def _read(self, sheet: Sheet) -> tuple[np.ndarray, np.ndarray]:
        cells = sheet.column(self.name)
        if not self.declared_categorical and not sheet.points_in_doubt:
            self.warnings += point_doubts(
                sheet, self.name, self._absent, lambda: self._largest_wholes
            )
        if cells.dtype.kind in "fiu" and not self._is_labelled:
            numbers = cells.to_numpy(dtype=np.float64)
            numbers.flags.writeable = True  # saves a copy; nothing else keeps the cells
            return self._without_absent(numbers, cells.dtype), _no_words(len(cells))
        codes, values = distinct(cells)
        if self._is_labelled:
            labels = sheet.labels(self.name) or self._labels
            values = ["" if self._is_absent(c) else labels.get(c, c) for c in map(spell, values)]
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
            elif self._is_absent(text):
                continue
            elif is_unsettled and is_ambiguous(text) and ("," in text or sheet.points_in_doubt):
                raise sheet.error(
                    int(np.argmax(codes == index)),
                    self.name,
                    f"{text} could have a decimal mark or a thousands separator. "
                    "Set data.decimal or data.thousands to comma or point.",
                )
            elif (number := to_number(text, mark or ".")) is not None:
                numbers[index] = number
            else:
                words[index] = self._vocabulary.setdefault(text, len(self._vocabulary))
        numbers = self._without_absent(numbers, numbers.dtype)
        self._spellings.append((texts, numbers))
        return numbers[codes], words[codes]

    def levels_for(self, value: str) -> list[str]:
        """The levels that a value in the config may stand for. A code stands for its label."""
        if self.as_written:
            return [tidy(value)]
        if self._is_labelled and level(value) in self._labels:
            return [level(self._labels[level(value)])]
        if (number := to_number(tidy(value))) is None:
            return [level(value)]
        types = {sheet.column(self.name).dtype for sheet in self._sheets}
        return sorted({spell(_as_stored(number, stored)) for stored in types})

    def codes_of(self, labels: Sequence[str]) -> list[float]:
        """The numbers that these levels are the labels of, where they are."""
        codes = {level(text): to_number(code) for code, text in self._labels.items()}
        return [code for code in map(codes.get, labels) if code is not None]

    def merge_warnings(self) -> list[str]:
        """For categories: codes that were written apart, and are one level or none."""
        spellings: dict[float, set[str]] = {}
        for texts, numbers in self._spellings:
            for index, text in texts.items():
                if not np.isnan(numbers[index]):
                    spellings.setdefault(numbers[index], set()).add(text.replace(",", "."))
        if all(map(float.is_integer, spellings)):  # then 1.0 is just how a program saves 1
            spellings = {n: {re.sub(r"\.0*$", "", t) for t in s} for n, s in spellings.items()}
        merged = [" and ".join(sorted(texts)) for texts in spellings.values() if len(texts) > 1]
        fix = f"data.as_written=[{self.name}] keeps the column as it is written."
        warnings = []
        if merged:
            warnings.append(
                f"In column {self.name}, codes that are the same number are taken as one level: "
                f"{listed(merged)}. {fix}"
            )
        are_initials = bool(self.words) and all(map(INITIALS.fullmatch, self.words))
        has_na = any("NA" in texts.values() for texts, _ in self._spellings)
        if are_initials and has_na and "na" not in self._na_keys:
            warnings.append(
                f"In column {self.name}, NA counts as missing, though it looks like the codes "
                f"{listed(self.words, 3)}. {fix}"
            )
        return warnings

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
                f"is not a plain number.{self._unlike_files()} Correct it; or if it means missing, "
                f"list it in data.na_values.{self.name}=[...]; or if the column holds categories, "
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

    def _unlike_files(self) -> str:
        ends = np.cumsum([len(sheet.cells) for sheet in self._sheets])[:-1]
        kinds = {
            (bool((codes >= 0).any()), not np.isnan(numbers).all()): sheet.file
            for sheet, codes, numbers in zip(
                self._sheets,
                np.split(self._codes, ends),
                np.split(self._numbers, ends),
                strict=True,
            )
        }
        if (words := kinds.get((True, False))) and (numbers := kinds.get((False, True))):
            return f" The column holds words in {words}, but numbers in {numbers}."
        return ""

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


def _as_stored(value: float, stored: np.dtype) -> float:
    """A column of float32 has no 0.1, but the number nearest to it."""
    if stored.kind != "f" or abs(value) > float(np.finfo(stored).max) * (1 + 1e-7):
        return value
    return float(stored.type(value))


def _word(text: str) -> str:
    """pandas reads TRUE and true alike, but only in a column that holds nothing else."""
    return BOOLEANS.get(text.lower(), text)


def level(text: str) -> str:
    """A value from the config, spelled as `Column.categories` spells it."""
    number = to_number(tidy(text))
    return _word(tidy(text)) if number is None else spell(number)
