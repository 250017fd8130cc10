"""One column across all the files, as numbers or as categories."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError, listed
from fedsim.data import limits
from fedsim.data.spelling import (
    DOTS,
    MISSING,
    are_quantities,
    dot_warning,
    doubtful_placeholders,
    is_ambiguous,
    marks_shown,
    name_key,
    spell,
    tidy,
    to_number,
)
from fedsim.data.tables.level_order import StoredOrder
from fedsim.data.tables.sheet import (
    AS_TEXT,
    Sheet,
    distinct,
    label_differences,
    row_counts,
    with_borrowed_labels,
)

# -- Noticing a point that may group thousands, where it would pass for a decimal mark.

WHOLE = re.compile(r"[+-]?[1-9][0-9]*")
FIX = (
    "Set data.thousands=point or data.decimal=point; or save the numbers without thousands "
    "separators, or with another number of decimals."
)


def point_doubts(
    sheet: Sheet, name: str, missing: frozenset[str], whole_files: Callable[[], list[str]]
) -> list[str]:
    """Warnings, or an error if the column speaks for thousands and nothing speaks against.

    `whole_files` gives `largest_wholes`: a file with only values below 1,000 shows no separator.
    """
    written = sheet.unsettled_text(name)
    if written is None:
        return []
    codes, values = distinct(written)
    texts = [text if text not in missing else "" for text in map(spell, values)]
    pointed = [text for text in texts if "." in text and is_ambiguous(text)]
    if not pointed or marks_shown(texts):
        return []
    wholes = list(filter(WHOLE.fullmatch, texts))
    elsewhere = whole_files()
    if _are_far_larger(elsewhere, pointed):
        wholes += elsewhere
    if not _look_grouped(pointed, wholes):
        if sheet.decimal or not sheet.may_group:
            return []
        doubt = f"{pointed[0]} could have a thousands separator"
    else:
        whole = max(wholes, key=lambda text: abs(float(text)))
        doubt = f"{pointed[0]} beside {whole} looks as if it has a thousands separator"
        if sheet.decimal is None:
            row = int(np.argmax(codes == texts.index(pointed[0])))
            raise sheet.error(row, name, f"{doubt}. {FIX}")
    return [f"{sheet.file}, column {name}: {doubt}, but is read with a decimal point. {FIX}"]


def largest_wholes(sheets: list[Sheet], name: str, missing: frozenset[str]) -> list[str]:
    """One for each file whose column holds only whole numbers."""
    largest = []
    for sheet in sheets:
        texts = set(sheet.spelled_values(name)) - missing - {"", "0"}
        if texts and all(map(WHOLE.fullmatch, texts)):
            largest.append(max(texts, key=lambda text: abs(float(text))))
    return largest


def _look_grouped(pointed: list[str], wholes: list[str]) -> bool:
    # A program that writes 850 for 850.000 would also write 1.5 for 1.500.
    return bool(wholes) and (
        any(t.endswith("0") for t in pointed) or _are_far_larger(wholes, pointed)
    )


def _are_far_larger(wholes: list[str], pointed: list[str]) -> bool:
    smallest = min(float(text.lstrip("+-−")) for text in pointed)
    return any(abs(float(text)) > 10 * smallest for text in wholes)


# -- The column.

Kind = Literal["auto", "numbers", "categories", "as_written"]

# In any language, such as #VALUE!, #¡DIV/0! and #NOM?; and translations of #N/A.
SPREADSHEET_ERROR = re.compile(r"#[¡¿]?[A-ZÀ-Þ\u0410-\u042f/0.]{3,}[!?]|#(NV|N/[BD])|#{4,}")
DATE = re.compile(
    r"\d{1,4}([-/.])(\d{1,2}|[A-Za-z]{3})\1\d{1,4}([ T].*)?"
    r"|(?i:\d\d? ?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec) ?(\d\d){1,2}([ :].*)?)"
)
INITIALS = re.compile("(?!YES$)[A-Z]{2,5}")
OPEN_ENDED, MOST_BANDS = re.compile(r"\d+\+"), 6  # as in the levels 0, 1, 2 and 3+
BOOLEANS = {"true": "True", "false": "False"}


class Column:
    """Each cell is a number, a word or missing."""

    def __init__(
        self,
        sheets: list[Sheet],
        name: str,
        na_values: Sequence[str],
        kind: Kind = "auto",
        is_settled: bool = False,
    ) -> None:
        """`is_settled` says that a model or data.public lists its levels, be they placeholders."""
        self.name = name
        self.as_written = kind == "as_written"
        self.warnings: list[str] = []
        self._sheets = sheets
        self._na_values = [tidy(value) for value in na_values]
        self._is_settled = is_settled
        self._dots = frozenset[str]() if is_settled else DOTS
        self._dot_cells: Counter[str] = Counter()
        self._absent = MISSING.union(self._na_values, self._dots)
        self._na_keys = {name_key(value) for value in na_values}
        has_commas = any("," in (sheet.decimal, sheet.text_decimal) for sheet in sheets)
        spelled = (to_number(v, "," if has_commas and "," in v else ".") for v in na_values)
        self._na_numbers = [number for number in spelled if number is not None]
        self._labels = [sheet.labels(name) for sheet in sheets]
        self.is_labelled = self._takes_labels(kind)
        if self.is_labelled:
            self._labels = with_borrowed_labels(self._labels)
        self.declared_categorical = self.is_labelled or kind in ("categories", "as_written")
        self.stored_order: StoredOrder | None = None  # without one, levels go by name
        self._vocabulary: dict[str, int] = {}
        self._spellings: list[tuple[dict[int, str], np.ndarray]] = []
        numbers, codes = zip(*map(self._read, sheets, self._labels), strict=True)
        self._numbers = np.concatenate(numbers) if len(sheets) > 1 else numbers[0]
        self.words = list(self._vocabulary)
        # Each cell's index in `words`, or -1.
        self._codes = np.concatenate(codes) if self.words else _no_words(len(self._numbers))
        if dots := self._dot_cells:
            self.warnings.append(dot_warning(name, sorted(dots), dots.total()))
        if any(sheet.holds_durations(name) for sheet in sheets):
            self.warnings.append(f"Column {name} holds durations, which are taken in seconds.")

    @cached_property
    def _largest_wholes(self) -> list[str]:
        if len(self._sheets) == 1:
            return []
        return largest_wholes(self._sheets, self.name, self._absent)

    def _is_absent(self, text: str) -> bool:
        return text in MISSING or self._is_declared_absent(text) or text in self._dots

    def _is_declared_absent(self, text: str) -> bool:
        return bool(self._na_keys) and name_key(text) in self._na_keys

    def _takes_labels(self, kind: Kind) -> bool:
        """Labels on only some values, such as 99 for "refused", leave the column a quantity."""
        if not any(self._labels) or kind == "as_written":
            return False
        if kind == "categories":
            return True
        known = {each for own in self._labels for pair in own.items() for each in pair}
        is_covered, labelled = True, list[str]()
        for sheet, own in zip(self._sheets, self._labels, strict=True):
            codes = sheet.spelled_values(self.name)
            present = {c for c in codes if not self._is_absent(c)} - self._absent_codes(own)
            is_covered &= present <= known
            labelled += [f"{code} ({text})" for code, text in own.items() if code in present]
        if is_covered:
            return kind == "auto"
        if labelled:
            self.warnings.append(
                f"Only some values of {self.name} have labels, so these are taken as they are "
                f"stored: {listed(dict.fromkeys(labelled))}. If they mean missing, list them in "
                f"{self._as_missing('...')}; or list the column in data.categorical."
            )
        return False

    def _absent_codes(self, own: dict[str, str]) -> set[str]:
        return {code for code, text in own.items() if self._is_declared_absent(text)}

    def _without_absent(
        self, numbers: np.ndarray, stored: np.dtype, own: dict[str, str]
    ) -> np.ndarray:
        """`own` has the labels of the numbers' file."""
        labelled = map(to_number, () if self.is_labelled else self._absent_codes(own))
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

    def _read(self, sheet: Sheet, own: dict[str, str]) -> tuple[np.ndarray, np.ndarray]:
        """Each cell's number, and its index among the words."""
        if self.as_written:
            return self._read_as_written(sheet)
        cells = sheet.column(self.name)
        if not self.declared_categorical and not sheet.doubts_points:
            self.warnings += point_doubts(
                sheet, self.name, self._absent, lambda: self._largest_wholes
            )
        if cells.dtype.kind in "fiu" and not self.is_labelled:
            numbers = cells.to_numpy(dtype=np.float64)
            numbers.flags.writeable = True  # saves a copy; nothing else keeps the cells
            return self._without_absent(numbers, cells.dtype, own), _no_words(len(cells))
        codes, values = distinct(cells)
        if self.is_labelled:
            values = ["" if self._is_absent(c) else own.get(c, c) for c in map(spell, values)]
        texts = {
            i: _word(tidy(str(v))) for i, v in enumerate(values) if type(v) not in (int, float)
        }
        shown = Counter(marks_shown(texts.values()))
        mark = sheet.decimal if sheet.decimal in shown or not shown else None
        mark = mark or max(shown, key=shown.__getitem__, default=None)
        # A workbook's true numbers have points in any locale, and so say nothing of its texts.
        typed = {i for i, t in texts.items() if "," in t or str(values[i]).startswith(AS_TEXT)}
        typed_mark = mark
        if sheet.is_workbook and mark not in marks_shown(texts[i] for i in typed):
            typed_mark = sheet.text_decimal
        numbers = np.full(len(values) + 1, np.nan)  # the last is for code -1
        words = np.full(len(values) + 1, -1, dtype=np.int32)
        for index, value in enumerate(values):
            text = texts.get(index)
            own_mark = typed_mark if index in typed else mark
            is_unsettled = own_mark is None and not self.declared_categorical
            if text is None:
                numbers[index] = value
            elif self._is_absent(text):
                if text in self._dots and not self._is_declared_absent(text):
                    self._dot_cells[text] += int(np.count_nonzero(codes == index))
            elif is_unsettled and is_ambiguous(text) and (index in typed or sheet.doubts_points):
                raise sheet.error(
                    int(np.argmax(codes == index)),
                    self.name,
                    f"{text} could have a decimal mark or a thousands separator. "
                    "Set data.decimal or data.thousands to comma or point, or save the numbers "
                    "without separators and with another number of decimals.",
                )
            elif (number := to_number(text, own_mark or ".")) is not None:
                numbers[index] = number
            else:
                words[index] = self._vocabulary.setdefault(text, len(self._vocabulary))
        numbers = self._without_absent(numbers, numbers.dtype, own)
        self._spellings.append((texts, numbers))
        return numbers[codes], words[codes]

    def levels_for(self, value: str) -> list[str]:
        """The levels that a value in the config may stand for. A code stands for its labels."""
        if self.as_written:
            return [tidy(value)]
        if self._is_code(code := level(value)):
            return sorted({level(own.get(code, code)) for own in self._labels})
        if (number := to_number(tidy(value))) is None:
            return [level(value)]
        types = {sheet.column(self.name).dtype for sheet in self._sheets}
        return sorted({spell(_as_stored(number, stored)) for stored in types})

    def coded_otherwise(self, values: Sequence[str], levels: pd.Categorical) -> np.ndarray:
        """The rows that have one of the values' levels only by another file's labels."""
        codes = [code for code in map(level, values) if self._is_code(code)]
        others = [level(value) for value in values if level(value) not in codes]
        anywhere = {each for code in codes for each in self.levels_for(code)}
        rows = []
        for own, part in zip(self._labels, self.by_file(levels.codes), strict=True):
            foreign = anywhere - {level(own.get(code, code)) for code in codes} - set(others)
            rows.append(np.append(levels.categories.isin(foreign), False)[part])
        if (found := np.concatenate(rows)).any():
            for code, _, said in label_differences(self._sheets, self.name):
                if code in codes:
                    fix = "Each file's own code is taken. Name the label to take that instead."
                    self._warn([f"{said} {fix}"])
                    break
        return found

    def unshared_warnings(self, levels: pd.Categorical, rows: np.ndarray, value: str) -> list[str]:
        """Of a file that shares no level with those that have the `rows` with that value."""
        if len(self._sheets) == 1 or not rows.any():
            return []
        owns = [set(np.unique(codes[codes >= 0])) for codes in self.by_file(levels.codes)]
        found = zip(owns, self.by_file(rows), strict=True)
        usual = set().union(*(own for own, part in found if part.any()))
        for sheet, own in zip(self._sheets, owns, strict=True):
            # One level may describe the site, and ids or free text are never shared.
            if 1 < len(own) <= MOST_BANDS and own.isdisjoint(usual):
                return [
                    f"A condition looks for {value!r} in {self.name}, but {sheet.file} has only "
                    f"{listed(map(repr, levels.categories[sorted(own)]))}. If they mean the same "
                    "as other files' levels, spell them alike."
                ]
        return []

    def _is_code(self, text: str) -> bool:
        return self.is_labelled and any(text in own for own in self._labels)

    def by_file(self, rows: np.ndarray) -> list[np.ndarray]:
        return np.split(rows, np.cumsum(row_counts(self._sheets))[:-1])

    def _warn(self, warnings: list[str]) -> None:
        self.warnings += [warning for warning in warnings if warning not in self.warnings]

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
        if all(map(OPEN_ENDED.fullmatch, self.words)) and len(np.unique(numbers)) <= MOST_BANDS:
            return True
        word_cells = int((self._codes >= 0).sum())
        if len(numbers) >= word_cells or len(np.unique(numbers)) > len(self.words):
            return False
        return self.holds_dates or not are_quantities(self.words, word_cells)

    def numbers(self) -> np.ndarray:
        self._refuse_spreadsheet_errors()
        if self.words:
            word = self.words[0]
            if name_key(word) == name_key(self.name):
                raise self.error_at_word(word, "repeats the header. Remove that row.")
            raise self.error_at_word(
                word,
                f"is not a plain number.{self._unlike_files()} Correct it; or if it means missing, "
                f"list it in {self._as_missing('...')}; or if the column holds categories, "
                "list the column in data.categorical=[...].",
            )
        self._refuse_infinity()
        return self._numbers

    def truth_values(self) -> np.ndarray:
        """True and False as 1 and 0, which is how other files may have them."""
        self._refuse_infinity()
        words = np.array([*(word == "True" for word in self.words), np.nan])
        return np.where(self._codes < 0, self._numbers, words[self._codes])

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
        self._refuse_placeholder(len(names))
        levels = pd.Categorical.from_codes(codes, pd.Index(names, dtype=str))
        levels = levels.reorder_categories(sorted(names)) if self.words else levels
        if self.stored_order is not None:
            levels, warnings = self.stored_order.arrange(levels)
            self._warn(warnings)
        return levels

    def _as_missing(self, values: str) -> str:
        """The word to type, in quotes if a shell needs them for the name."""
        word = f"data.na_values.{self.name}=[{values}]"
        return word if re.fullmatch(r"[\w.-]+", self.name) else shlex.quote(word)

    def _unlike_files(self) -> str:
        kinds = {
            (bool((codes >= 0).any()), not np.isnan(numbers).all()): sheet.file
            for sheet, codes, numbers in zip(
                self._sheets, *map(self.by_file, (self._codes, self._numbers)), strict=True
            )
        }
        if (words := kinds.get((True, False))) and (numbers := kinds.get((False, True))):
            return f" The column holds words in {words}, but numbers in {numbers}."
        return ""

    def _refuse_placeholder(self, levels: int) -> None:
        if self.as_written or self.is_labelled or self._is_settled:
            return
        if word := doubtful_placeholders(self.words, levels):
            raise self.error_at_word(
                word,
                f'may mean missing. If so, set "data.na_values.{self.name}=[{word!r}]"; if it is '
                f"a level, set data.as_written=[{self.name}].",
            )

    def _refuse_infinity(self) -> None:
        if (infinite := np.isinf(self._numbers)).any():
            raise self.error(
                infinite,
                "the value is infinite. Correct it, or count it as missing with "
                f"{self._as_missing('inf,-inf')}.",
            )

    def _refuse_spreadsheet_errors(self) -> None:
        for word in filter(SPREADSHEET_ERROR.fullmatch, self.words):
            raise self.error_at_word(
                word,
                "is a formula that failed or was never calculated. Correct it in the "
                f"spreadsheet and save again, or list it in {self._as_missing('...')}.",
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
