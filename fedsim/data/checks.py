"""Signs that a table would give a misleading answer."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd

from fedsim.base.errors import listed
from fedsim.data import missing_codes
from fedsim.data.rows import stable_order
from fedsim.data.source import Source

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
    for name in source.x:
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
    columns = (
        {name: source.x[name].values for name in source.x}
        if isinstance(source.x, pd.DataFrame)
        else {}
    )
    for name, column in (columns | {source.target: source.y}).items():
        if isinstance(column, pd.Categorical):
            counts = np.bincount(column.codes[training] + 1, minlength=len(column.categories) + 1)
            unseen = column.categories[counts[1:] == 0]
            if rows := len(unseen) and column.isin(unseen).sum():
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
    for name in source.x:
        column = source.x[name].values[rows]
        values, levels = _codes(column), getattr(column, "categories", None)
        empty = np.add.reduceat(~np.isnan(values), firsts) * 2 < lengths
        if empty.any():
            yield f"{name} is mostly missing at {listed(names[empty])}."
        lowest = np.fmin.reduceat(values, firsts)
        constants = np.where((lowest == np.fmax.reduceat(values, firsts)) & ~empty, lowest, np.nan)
        if np.isnan(constants).all():
            continue
        doubtful = missing_codes.doubtful(values, levels, lengths, constants)
        if len(sizes) == 1 and sizes[0] >= LARGE_SITE:  # a real site has no others to go by
            doubtful |= missing_codes.label(constants[0], levels) in missing_codes.ALSO_REAL
        if doubtful.any():
            codes = [missing_codes.label(value, levels) for value in np.unique(constants[doubtful])]
            yield (
                f"{name} is constant at {listed(names[doubtful])}, where it is {listed(codes, 3)}. "
                "If that stands for a missing value, declare it in data.na_values."
            )
    if isinstance(source.y, pd.Categorical):
        classes, absent = source.y.categories, np.ones((len(names), len(source.y.categories)), bool)
        absent[np.repeat(np.arange(len(names)), lengths), source.y.codes[rows]] = False
        lacking = [
            f"{names[site]} (no {listed(classes[absent[site]], 3)})"
            for site in np.flatnonzero(absent.any(axis=1) & (lengths >= LARGE_SITE))
        ]
        if lacking:
            yield f"Some large sites lack a class of {source.target}: {listed(lacking)}."
