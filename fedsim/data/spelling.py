"""How names, ids, numbers and missing values are written."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import TypeVar

import numpy as np
import pandas as pd

from fedsim.base.errors import listed

T = TypeVar("T")

# -- Names, ids and numbers.

MISSING = frozenset(["", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"])
NUMBER = re.compile(r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity)", re.I)
OTHER_MARK = {".": ",", ",": "."}
GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other}' \u2019]\d{{3}})+([{mark}]\d*)?")
    for mark, other in OTHER_MARK.items()
}
MONTH_AND_YEAR = re.compile(r"(0?[1-9]|1[0-2])\.(19|20)\d\d")  # which shows no decimal mark
QUOTES = "\"'\u2018\u2019\u201c\u201d"
INVISIBLE = "\ufeff\u200b\u200e\u200f"


def tidy(text: str) -> str:
    """Without padding, and with one spelling of each accent and space."""
    if text.isascii():
        return text.strip()
    text = re.sub("[\u00a0\u2009\u202f]", " ", unicodedata.normalize("NFC", text))
    return text.strip().strip(INVISIBLE).strip()


def name_key(name: str) -> str:
    return " ".join(tidy(name).casefold().split())


def is_among(name: str, names: Iterable[str]) -> bool:
    """Whatever the case and spacing, as columns' names are matched."""
    return name_key(name) in map(name_key, names)


def look_up(entries: Mapping[str, T], name: str) -> T | None:
    """A column's entry, whatever the case and spacing of its name."""
    key = name_key(name)
    return next((entry for each, entry in entries.items() if name_key(each) == key), None)


def loose_key(label: str) -> str:
    """Also without accents, quotes, a closing mark and what joins words. A+ and A- stay apart."""
    letters = unicodedata.normalize("NFKD", name_key(label))
    bare = re.sub("[\u0300-\u036f]", "", letters).lstrip(QUOTES).rstrip(QUOTES + ".,;:! ")
    return "".join(re.split(r"(?<=\w)[-_.]+(?=[^\W\d])| +", bare))


def to_number(text: str, mark: str = ".") -> float | None:
    """The value of `text` if `mark` is its decimal mark. Digits may be grouped in threes."""
    text = text.replace("−", "-")
    if GROUPED[mark].fullmatch(text):
        text = re.sub(rf"[{OTHER_MARK[mark]}' \u2019]", "", text)
    if OTHER_MARK[mark] in text:
        return None
    text = text.replace(",", ".")
    return float(text) if NUMBER.fullmatch(text) else None


def is_number(text: str) -> bool:
    return any(to_number(text, mark) is not None for mark in ".,")


def is_ambiguous(text: str) -> bool:
    """Whether the value depends on the decimal mark, as that of 1,234 does."""
    return re.fullmatch(r"[+\-−]?[1-9]\d{0,2}[.,]\d{3}", text) is not None


def marks_shown(texts: Iterable[str]) -> list[str]:
    """The decimal mark of each text that is a number under one mark only."""
    marked = (text for text in texts if "." in text or "," in text)
    marked = (text for text in marked if not MONTH_AND_YEAR.fullmatch(text))
    fitting = ([mark for mark in ".," if to_number(text, mark) is not None] for text in marked)
    return [marks[0] for marks in fitting if len(marks) == 1]


def spell(value: object) -> str:
    """One spelling for each value: 1.0 and 1 are both "1"."""
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value))
    return tidy(value.decode(errors="replace") if isinstance(value, bytes) else str(value))


def natural_categories(codes: np.ndarray, names: list[str]) -> pd.Categorical:
    """`names[codes]` with 2 before 10. Every name occurs; equal ones are merged."""
    order = _natural_order(names)
    ordered = np.array(names, dtype=object)[order]
    is_new = np.append(True, ordered[1:] != ordered[:-1])
    rank = np.empty(len(names), dtype=np.int32)
    rank[order] = np.cumsum(is_new) - 1
    return pd.Categorical.from_codes(rank[codes], pd.Index(ordered[is_new], dtype=str))


def repeat_ids(names: list[str], sizes: list[int]) -> pd.Categorical:
    return natural_categories(np.repeat(np.arange(len(names)), sizes), names)


def _natural_order(names: list[str]) -> np.ndarray:
    # The usual ids, a shared prefix and a number, are sorted as integers.
    prefix = names[0].rstrip(string.digits)
    joined = "\0".join(["", *names])
    if re.fullmatch(f"(?:\0{re.escape(prefix)}[0-9]{{1,18}})*+", joined):
        numbers = np.fromstring(joined.replace(f"\0{prefix}", " "), np.int64, sep=" ")
        order = np.argsort(numbers)
        if len(numbers) == len(names) and np.diff(numbers[order]).all():
            return order
    digits = re.compile("[0-9]+")
    keys = [digits.sub(lambda run: run[0].zfill(40), name) + "\0" + name for name in names]
    return np.array(sorted(range(len(names)), key=keys.__getitem__))


# -- Words that stand in for a missing value, where they would pass for a level.

# How SAS and Stata write their missing values.
DOTS = frozenset([".", "._", *(f".{letter}" for letter in string.ascii_letters)])
# These may mean missing, or none.
DOUBTFUL = re.compile(r"[-−–—_.…?/]+|(?i:n/a|n\.a\.?|null)|na|NAN|NaT")
POSITIVE = re.compile(r".*[+±].*|(?i:pos(itive)?)")


def dot_warning(name: str, dots: list[str], cells: int) -> str:
    quoted = ",".join(map(repr, dots))
    return (
        f"In column {name}, {listed(map(repr, dots))} counts as missing, as in SAS and Stata: "
        f'{cells:,} of its cells. "data.na_values.{name}=[{quoted}]" confirms that, and '
        f"data.as_written=[{name}] makes it a level."
    )


def doubtful_placeholders(words: list[str], levels: int) -> str | None:
    """Beside a plus, a dash is a result. Beside just one other level, it is that one's opposite."""
    has_plus = any(map(POSITIVE.fullmatch, words))
    found = [w for w in words if DOUBTFUL.fullmatch(w) and not (has_plus and w[0] in "-−–")]
    return found[0] if found and levels - len(found) > 1 else None


# -- Noticing numbers that are dressed as words. As categories they would lose their size.

# Such as 12%, $1,200, (15) or 3.5 kg.
DRESSED_NUMBER = re.compile(
    r"[-+(]?[$€£¥]? ?[-+]?[.,]?\d[\d.,' ]*[%$€£¥)-]?"
    r"|'-?[\d.,]+|=\"[\d.,-]+\"|-?\d+[.,]\d+ ?[a-zµ°/]+",
    re.I,
)
# Such as 51 yrs, 5kg or <5, but neither 1st, 18 to 24 nor 12 Jan 2020.
MEASURE = re.compile(
    r"(?P<bound>[<>≤≥~≈]=? ?)?[-+−]?\d+([.,]\d+)*"
    r"(?P<unit> ?(?!(st|nd|rd|th|to)\b)([^\W\d_]|[°%‰×'\"]|/\D).*(?<!\d\d))?",
    re.I,
)
# Such as 26:30:00 or 120/80.
IN_PARTS = re.compile(r"-?(\d+ days?,? )?\d+(:\d\d){1,2}(\.\d+)?|\d{2,3} ?/ ?\d{2,3}( ?mm ?Hg)?")
FEW_LEVELS = 6  # doses or visits; more numbers than this with one unit are a quantity


def are_quantities(words: list[str], cells: int) -> bool:
    """Whether most of the different `words`, which fill that many `cells`, are numbers."""
    plainly = {word for word in words if DRESSED_NUMBER.fullmatch(word)}
    units = Counter(filter(None, (_unit(word) for word in words if word not in plainly)))
    if sum(len(unit) == 1 for unit in units) > 1:  # such as the stages 2a and 2b
        units = Counter({unit: count for unit, count in units.items() if len(unit) > 1})
    few = FEW_LEVELS if cells >= 2 * len(words) else 2  # categories recur
    measures = units.total() if max(units.values(), default=0) > few else 0
    return len(plainly) + measures > len(words) / 2


def _unit(word: str) -> str | None:
    if IN_PARTS.fullmatch(word):
        return "in parts"
    match = MEASURE.fullmatch(word)
    return match and (re.sub(r"\d+", "0", match["unit"] or "") or (match["bound"] and "bound"))
