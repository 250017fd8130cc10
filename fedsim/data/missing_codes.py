"""Whether a value may stand for "missing": one far from all others, or a site's only one.

Being constant is not enough: a column may describe the site, and a girls' school has one sex.
The value must be out of place, or the column a measurement that varies everywhere else.
"""

import re
from itertools import product

import numpy as np
import pandas as pd

NINES = re.compile(r"-?9+(\.9+)?|-?(99+[78]|77+|88+)")
ALSO_REAL = ("0", "-1")  # codes for "missing" in one table, and ordinary levels in the next
WORDS = re.compile(r"unk(nown)?|missing|undefined|not[ _](known|recorded|available|stated)|[-.?]+")
MEASURED = 8  # a column with so many values at a usual site is no mere set of levels
VARYING = 0.2  # if fewer of the sites than this share vary, the column describes the sites
FEWEST_VALUES = 15  # of fewer, one may lie far out by chance
REPEATED = 3  # rows with one value
MOST_CODES = 3  # at one end of a column
SAMPLE = 100_000  # rows that are enough to count a site's values by


def label(value: float, levels: pd.Index | None) -> str:
    """A value of a number, or the code of a category's level, as the file has it."""
    return f"{value + 0.0:.7g}" if levels is None else str(levels[int(value)])


def is_code(text: str) -> bool:
    return bool(NINES.fullmatch(text) or WORDS.fullmatch(text.lower()))


def far_codes(values: np.ndarray) -> np.ndarray:
    """The numbers at either end of a column that look like codes, and lie far from all else."""
    known = values[~np.isnan(values)]
    if len(known) < FEWEST_VALUES or not any(
        is_code(label(end, None)) or np.count_nonzero(known == end) >= REPEATED
        for end in (known.min(), known.max())
    ):
        return known[:0]
    distinct, counts = np.unique(known, return_counts=True)
    # Codes may hide each other, as 998 does 999, so the most that can go together are tried first.
    ends = sorted(product(range(MOST_CODES + 1), repeat=2), key=sum, reverse=True)[:-1]
    for low, high in ends:
        end = len(distinct) - high
        if end - low >= 2 and counts[low:end].sum() > counts.sum() / 4:
            outer = np.r_[:low, end : len(distinct)]
            if all(_is_far(distinct[i], counts[i], len(known), distinct[low:end]) for i in outer):
                return distinct[outer]
    return distinct[:0]


def _is_far(value: float, rows: int, total: int, others: np.ndarray) -> bool:
    """So many `rows` of the `total` have it. `others` are the other values, in order."""
    text, low, high = label(value, None), others[0], others[-1]
    gap, spread = max(low - value, value - high), high - low
    is_measured, is_repeated = len(others) >= MEASURED, rows >= REPEATED
    if is_code(text):
        if value <= -9 and low >= 0:
            return bool(is_repeated or gap > spread / 4)
        if abs(value) < 10:  # a count can reach 9 by chance
            return bool(is_repeated and gap >= max(3, spread))
        return bool(gap > spread * (0.5 if is_repeated else 1 if abs(value) > 100 else 3))
    if not (is_measured and is_repeated and rows < total / 2):
        return False
    if text in ALSO_REAL and low > 0:  # where the measurements end well short of zero
        quartiles = others[len(others) // 4], others[-1 - len(others) // 4]
        return bool(gap > max(2, 0.6 * (quartiles[1] - quartiles[0])))
    return bool(gap > 1.5 * spread)


def doubtful(
    values: np.ndarray, levels: pd.Index | None, sizes: np.ndarray, constants: np.ndarray
) -> np.ndarray:
    """Which sites' constants may stand for "missing".

    Args:
        values: The column, site after site, with NaN in missing cells.
        levels: Of a category, whose `values` are their codes.
        sizes: Each site's number of rows.
        constants: Each site's one value, or NaN if it has several.
    """
    varies = np.isnan(constants)
    rows = np.repeat(varies, sizes)
    elsewhere, sites = values[rows], np.repeat(np.arange(varies.sum()), sizes[varies])
    is_usually_varied = varies.mean() >= VARYING
    if levels is None and is_usually_varied:
        distinct = pd.Series(elsewhere[:SAMPLE]).groupby(sites[:SAMPLE]).nunique()
        if distinct.median() >= MEASURED:
            # A count that is mostly 0 can be all 0 at a site by chance.
            shares = pd.Series(elsewhere[:SAMPLE]).value_counts(normalize=True)
            chance = shares.reindex(constants, fill_value=0).to_numpy() ** sizes
            return ~varies & (chance * len(sizes) < 0.01)

    found = np.zeros(len(sizes), bool)
    for value in np.unique(constants[~varies]):
        text = label(value, levels)
        if not (is_code(text) or text in ALSO_REAL):
            continue
        gap, spread = _gap(text, _other_numbers(values, value, levels))
        is_foreign = is_usually_varied and gap > 0 and value not in elsewhere
        if is_foreign or (is_code(text) and gap > max(1, spread / 4)):
            found |= constants == value
    return found


def _other_numbers(values: np.ndarray, value: float, levels: pd.Index | None) -> np.ndarray:
    others = pd.unique(values[(values != value) & ~np.isnan(values)])
    if levels is None:
        return others
    return pd.to_numeric(levels[others.astype(int)], errors="coerce").dropna().to_numpy(float)


def _gap(text: str, others: np.ndarray) -> tuple[float, float]:
    """How far a code lies outside the range of the other values, and that range."""
    if WORDS.fullmatch(text.lower()) or not len(others):
        return np.inf, 0.0
    low, high = others.min(), others.max()
    return max(low - float(text), float(text) - high), high - low
