"""Signs that a table would give a misleading answer."""

import re
from collections.abc import Iterator
from itertools import product

import numpy as np
import pandas as pd

from fedsim.base.errors import listed
from fedsim.data.formula.design import is_measured
from fedsim.data.rows import stable_order
from fedsim.data.source import Source

# -- Whether a value may stand for "missing": one far from all others, or a site's only one.
#
# Being constant is not enough: a column may describe the site, and a girls' school has one sex.
# The value must be out of place, or the column a measurement that varies everywhere else.

NINES = re.compile(r"-?9+(\.9+)?|-?(99+[78]|77+|88+)")
ALSO_REAL = ("0", "-1")  # codes for "missing" in one table, and ordinary levels in the next
WORDS = re.compile(r"unk(nown)?|missing|undefined|not[ _](known|recorded|available|stated)|[-.?]+")
MEASURED = 8  # a column with so many values at a usual site is no mere set of levels
VARYING = 0.2  # if fewer of the sites than this share vary, the column describes the sites
FEWEST_VALUES = 15  # of fewer, one may lie far out by chance
REPEATED = 3  # rows with one value
MOST_CODES = 3  # at one end of a column
CODE_SAMPLE = 100_000  # rows that are enough to count a site's values by


def code_label(value: float, levels: pd.Index | None) -> str:
    """A value of a number, or the code of a category's level, as the file has it."""
    return f"{value + 0.0:.7g}" if levels is None else str(levels[int(value)])


def is_code(text: str) -> bool:
    return bool(NINES.fullmatch(text) or WORDS.fullmatch(text.lower()))


def far_codes(values: np.ndarray) -> np.ndarray:
    """The numbers at either end of a column that look like codes, and lie far from all else."""
    known = values[~np.isnan(values)]
    if len(known) < FEWEST_VALUES or not any(
        is_code(code_label(end, None)) or np.count_nonzero(known == end) >= REPEATED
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
    text, low, high = code_label(value, None), others[0], others[-1]
    gap, spread = max(low - value, value - high), high - low
    is_repeated = rows >= REPEATED
    if is_code(text):
        if value <= -9 and low >= 0:
            return bool(is_repeated or gap > spread / 4)
        if abs(value) < 10:  # a count can reach 9 by chance
            return bool(is_repeated and gap >= max(3, spread))
        return bool(gap > spread * (0.5 if is_repeated else 1 if abs(value) > 100 else 3))
    if not (len(others) >= MEASURED and is_repeated and rows < total / 2):
        return False
    if text in ALSO_REAL and low > 0:  # where the measurements end well short of zero
        quartiles = others[len(others) // 4], others[-1 - len(others) // 4]
        return bool(gap > max(2, 0.6 * (quartiles[1] - quartiles[0])))
    return bool(gap > 1.5 * spread)


def doubtful_constants(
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
        distinct = pd.Series(elsewhere[:CODE_SAMPLE]).groupby(sites[:CODE_SAMPLE]).nunique()
        if distinct.median() >= MEASURED:
            # A count that is mostly 0 can be all 0 at a site by chance.
            shares = pd.Series(elsewhere[:CODE_SAMPLE]).value_counts(normalize=True)
            chance = shares.reindex(constants, fill_value=0).to_numpy() ** sizes
            return ~varies & (chance * len(sizes) < 0.01)

    found = np.zeros(len(sizes), bool)
    for value in np.unique(constants[~varies]):
        text = code_label(value, levels)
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


# -- The warnings.

# In fewer rows than these, a constant column, or an absent class or flag, is no surprise.
SMALL_SITE, LARGE_SITE = 15, 50
NEAR_COPY = 0.85  # share of the target's variance that one column explains
SAMPLE = 100_000  # rows that are enough to judge a column by
# Most names that end in "index" are of a quantity, as age_at_index and charlson_index are.
ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uuid|mrn)$|#$|^unnamed|^((row|record|patient|subject|sample)[\W_]?)?index$)"
    r"|[a-z](Id|ID)$"
)


def missing_cells(source: Source) -> pd.DataFrame | None:
    """The number of missing cells by client and column, for those that have any."""
    if not isinstance(source.x, pd.DataFrame):
        return None
    absent = {name: source.x[name].isna().to_numpy() for name in source.x}
    absent[source.target] = np.asarray(pd.isna(source.y))
    absent = {name: cells for name, cells in absent.items() if cells.any()}
    if not absent:
        return None
    sites = ["all"] * len(source.y) if source.client is None else source.client
    counts = pd.DataFrame(absent).groupby(pd.Series(sites, name="client"), observed=True).sum()
    return counts[counts.any(axis=1)]


def suspicions(source: Source, training: np.ndarray) -> list[str]:
    """Warnings. Only training rows say how a column relates to the target."""
    found = list(_held_out_levels(source, training))
    if not isinstance(source.x, pd.DataFrame):
        return found
    rows = np.flatnonzero(training)
    sites = np.zeros(len(training), np.int64) if source.client is None else source.client.codes
    # The first rows of the sorted table, so that sites stay whole.
    sample = rows[stable_order(sites[rows])[:SAMPLE]]
    sites, target = sites[sample], source.y[sample]
    for name in filter(is_measured, source.x):
        column = source.x[name].values[sample]
        if _looks_like_an_id(name, column, sites):
            found.append(f"{name} looks like an id. If it is, add it to data.exclude.")
        elif (share := _explained(column, target)) > NEAR_COPY:
            found.append(
                f"{name} alone explains {share:.0%} of the variance of {source.target}. "
                "If it is another form of the target, add it to data.exclude."
            )
    if source.client is not None:
        found += _site_warnings(source, source.client)
    return found


def _held_out_levels(source: Source, training: np.ndarray) -> Iterator[str]:
    columns = source.columns
    for name, column in (columns | {source.target: source.y}).items():
        if isinstance(column, pd.Categorical):
            counts = np.bincount(column.codes[training] + 1, minlength=len(column.categories) + 1)
            unseen = column.categories[counts[1:] == 0]
            if len(unseen) and (rows := column.isin(unseen).sum()):
                effect = "They count as missing" if name in columns else "No model can learn them"
                yield (
                    f"{rows:,} held-out rows have values of {name} that no training row has: "
                    f"{listed(unseen)}. {effect}."
                )


def _codes(column: np.ndarray | pd.Categorical) -> np.ndarray:
    """The column as numbers, with NaN for missing cells."""
    if isinstance(column, pd.Categorical):
        return np.where(column.codes < 0, np.nan, column.codes)
    return column


def _looks_like_an_id(name: str, column: np.ndarray | pd.Categorical, sites: np.ndarray) -> bool:
    values = _codes(column)
    if np.any(np.floor(values) < values):
        return False
    known = ~np.isnan(values)
    values, sites = values[known], sites[known]
    if len(values) < 20:
        return False
    distinct = len(pd.unique(values))
    if ID_NAME.search(name):
        return distinct > 2
    # Serial numbers: hardly a repeat within a site, few gaps, and no grid that all sites share,
    # as the years or days of a panel would be.
    pairs = len(pd.unique(sites.astype(np.int64) * distinct + pd.factorize(values)[0]))
    site_count = len(pd.unique(sites))
    no_repeats = pairs >= 0.95 * len(values) and len(values) >= 5 * site_count
    few_gaps = np.ptp(values) < 5 * distinct
    shared_grid = site_count > 1 and pairs > 0.5 * distinct * site_count
    if not no_repeats or not few_gaps or shared_grid:
        return False
    # Ages hardly repeat within a small site either, but they neither run on nor are unique.
    by_site = pd.Series(values).groupby(sites)
    runs_on = ((by_site.max() - by_site.min()) / by_site.size()).median() < 4
    return bool(runs_on or distinct >= 0.95 * len(values))


def _explained(column: np.ndarray | pd.Categorical, y: np.ndarray | pd.Categorical) -> float:
    """R² of the target (of its class indicators, for classes) on this column alone."""
    values, target = _codes(column), _codes(y)
    known = ~np.isnan(values)
    values, target = values[known], target[known]
    if len(values) < 20 or np.ptp(values) == 0 or np.ptp(target) == 0:
        return 0.0
    if not isinstance(column, pd.Categorical) and not isinstance(y, pd.Categorical):
        return _correlation(values, target) ** 2
    groups, levels = pd.factorize(values)
    few_levels = len(levels) * 10 <= len(values)
    if isinstance(y, pd.Categorical) and few_levels:
        table = pd.crosstab(groups, target).to_numpy()
        by_chance = (table.sum(0) ** 2).sum() / len(values)
        by_level = (table**2 / table.sum(1, keepdims=True)).sum()
        return float((by_level - by_chance) / (len(values) - by_chance))
    if not isinstance(column, pd.Categorical):
        return _correlation(values, target) ** 2
    means = np.bincount(groups, target) / np.bincount(groups)
    return float(means[groups].var() / target.var()) if few_levels else 0.0


def _correlation(first: np.ndarray, second: np.ndarray) -> float:
    first, second = first - first.mean(), second - second.mean()
    return float((first * second).mean() / (first.std() * second.std()))


def _site_warnings(source: Source, client: pd.Categorical) -> Iterator[str]:
    sizes = np.bincount(client.codes)
    rows = np.flatnonzero(sizes[client.codes] >= SMALL_SITE)
    if not len(rows):
        return
    rows, judged = rows[stable_order(client.codes[rows])], np.flatnonzero(sizes >= SMALL_SITE)
    names, lengths = client.categories[judged], sizes[judged]
    firsts = np.cumsum(lengths) - lengths
    for name in filter(is_measured, source.x):
        column = source.x[name].values[rows]
        values, levels = _codes(column), getattr(column, "categories", None)
        empty = np.add.reduceat(~np.isnan(values), firsts) * 2 < lengths
        if empty.any():
            yield f"{name} is mostly missing at {listed(names[empty])}."
        lowest = np.fmin.reduceat(values, firsts)
        constants = np.where((lowest == np.fmax.reduceat(values, firsts)) & ~empty, lowest, np.nan)
        if np.isnan(constants).all():
            continue
        doubtful = doubtful_constants(values, levels, lengths, constants)
        if len(sizes) == 1 and sizes[0] >= LARGE_SITE:  # a real site has no others to go by
            doubtful |= code_label(constants[0], levels) in ALSO_REAL
        if doubtful.any():
            codes = [code_label(value, levels) for value in np.unique(constants[doubtful])]
            yield (
                f"{name} is constant at {listed(names[doubtful])}, where it is {listed(codes, 3)}. "
                "If that stands for a missing value, declare it in data.na_values."
            )
    if isinstance(source.y, pd.Categorical):
        classes = source.y.categories
        absent = np.ones((len(names), len(classes)), bool)
        absent[np.repeat(np.arange(len(names)), lengths), source.y.codes[rows]] = False
        lacking = [
            f"{names[site]} (no {listed(classes[absent[site]], 3)})"
            for site in np.flatnonzero(absent.any(axis=1) & (lengths >= LARGE_SITE))
        ]
        if lacking:
            yield f"Some large sites lack a class of {source.target}: {listed(lacking)}."
