"""How names, ids and numbers are written."""

import re
import string
import unicodedata
from collections.abc import Iterable

import numpy as np
import pandas as pd

MISSING = frozenset(["", "?", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null"])
NUMBER = re.compile(r"[+-]?(([0-9]+\.?[0-9]*|\.[0-9]+)(e[+-]?[0-9]+)?|inf|infinity)", re.I)
OTHER_MARK = {".": ",", ",": "."}
GROUPED = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{other}' \u2019]\d{{3}})+([{mark}]\d*)?")
    for mark, other in OTHER_MARK.items()
}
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
