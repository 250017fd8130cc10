"""Comparing each site with the rest: other scales, other codes, and copies."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from enum import IntEnum
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base.errors import counted, listed
from fedsim.data import checks, threads
from fedsim.data.checks import SMALL_SITE
from fedsim.data.dataset import Dataset
from fedsim.data.formula.design import EXTRA, is_measured
from fedsim.data.rows import stable_order
from fedsim.data.source import Source
from fedsim.data.statistics import Description

# -- Whether a site's column disagrees with the other sites'.
#
# A site is judged by its own statistics and the pooled ones alone, so it can judge itself where the
# server may not see them. Each function takes one entry a site, for one site or for a million.

FEWEST_ROWS = 8  # at the site, and at the others
FEW_SITES = 12  # more than these may be people or countries, which differ widely by nature
MOST_LEVELS = 30  # a column with more holds names or codes, of which each site has its own


Moments = tuple[np.ndarray, np.ndarray]  # means and deviations


class Verdict(IntEnum):
    AGREES = 0
    LARGER_SCALE = 1
    SMALLER_SCALE = 2
    # These three are of a rest that is widely spread, as when it mixes two units itself.
    FAR_ABOVE = 3
    FAR_BELOW = 4
    BELOW = 5
    OTHER_CODES = 6
    OWN_LEVELS = 7
    FAR_CODE = 8


def of_numbers(
    count: np.ndarray, mean: np.ndarray, variance: np.ndarray, pooled: Description, sites: int
) -> np.ndarray:
    """The sites' verdicts, from their moments."""
    total, center, spread = pooled["count"], pooled["mean"][0], pooled["variance"][0]
    others = total - count
    with np.errstate(all="ignore"):
        rest_mean = center + (center - mean) * count / others
        between = count * total / others * np.square(mean - center)
        rest_variance = (total * spread - count * variance - between) / others
        own, rest = (mean, np.sqrt(variance)), (rest_mean, np.sqrt(rest_variance))
        rows = np.minimum(count, others)
        verdicts = _of_scales(own, rest, rows, sites)
        shift = np.abs(_lower_code(*own) - _lower_code(*rest))
    verdicts = np.where(np.isnan(shift), verdicts, (shift > 0) * Verdict.OTHER_CODES)
    # A column that is constant at a site may describe it.
    varies = (variance > 1e-14 * np.square(mean)) & (rest_variance > 1e-14 * spread)
    return verdicts * (varies & (rows >= FEWEST_ROWS))


def _of_scales(own: Moments, rest: Moments, rows: np.ndarray, sites: int) -> np.ndarray:
    """Whether the values hardly overlap, in a way that another unit would cause."""
    (mean, deviation), (rest_mean, rest_deviation) = own, rest
    # The more sites there are, the further the furthest lies by nature.
    far = 1.65 + 0.6 * np.log(max(1, sites / FEW_SITES))
    size, width = np.log(np.hypot(*own) / np.hypot(*rest)), np.log(deviation / rest_deviation)
    # A unit multiplies the mean and the deviation alike, so it shifts the logarithms.
    (place, spread), (rest_place, rest_spread) = _log_normal(*own), _log_normal(*rest)
    is_far = (np.abs(place - rest_place) > far * (spread + rest_spread)) & (mean * rest_mean > 0)
    least = 1.8 if sites > FEW_SITES else 1.5  # a mile is 1.6 km
    is_far &= (np.abs(size) > np.log(least)) & (np.abs(rest_mean) > rest_deviation / 5)
    is_multiple = is_far & (np.abs(width - size) < np.log(2)) & (width / size > 0.4)
    # A unit with another zero moves the mean, as does standardising or a logarithm.
    distance = np.abs(mean - rest_mean) / (deviation + rest_deviation)
    is_moved = (distance > 1.8 * far) & (np.abs(size) > np.log(1.25))
    # Values on both sides of zero show their unit in their deviation alone.
    is_centred = (np.abs(mean) < deviation / 2) & (np.abs(rest_mean) < rest_deviation / 2)
    is_stretched = is_centred & (np.abs(width) > 1.1 * far + 8 / rows)
    is_low = (rest_mean > np.maximum(2 * mean, mean + 4 * deviation)) & (width < -np.log(5))
    is_clear = is_multiple | is_moved | is_stretched
    cases = {
        Verdict.LARGER_SCALE: is_clear & (size > 0),
        Verdict.SMALLER_SCALE: is_clear,
        Verdict.FAR_ABOVE: is_far & (size > 0) & (width > -np.log(2)),
        Verdict.FAR_BELOW: is_far & (size < 0) & (width < size + np.log(1.5)),
        Verdict.BELOW: is_low & (mean > 2 * deviation),
    }
    return np.select(list(cases.values()), list(cases))


def _log_normal(mean: np.ndarray, deviation: np.ndarray) -> Moments:
    variance = np.log1p(np.square(deviation / mean))
    return np.log(np.abs(mean)) - variance / 2, np.sqrt(variance)


def _lower_code(mean: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """Of values that are all k or k + 1, as only their moments can be, k. Otherwise NaN."""
    low = np.floor(mean)
    is_two = np.abs(np.square(deviation) - (mean - low) * (low + 1 - mean)) < 1e-9
    return np.where(is_two & (np.abs(low) < 10), low, np.nan)


def own_levels(counts: np.ndarray, pooled: np.ndarray, sites: int, least: int = 1) -> np.ndarray:
    """By site and level: those that only that site has, in more rows than chance would put there.

    A level with fewer than `least` rows plays no part.
    """
    rows, total = counts.sum(axis=1), pooled.sum()
    own = (counts == pooled) & (counts >= least)
    held = (counts * own).sum(axis=1)
    chance = (rows / max(total, 1)) ** held * sites * len(pooled)
    varies = np.count_nonzero(counts, axis=1) > 1  # or the column may describe the site
    judged = varies & (np.minimum(rows, total - rows) >= FEWEST_ROWS) & (len(pooled) <= MOST_LEVELS)
    return own & (judged & (held >= np.maximum(5, rows / 20)) & (chance < 0.01))[:, None]


def verdict_warnings(
    column: str, verdicts: np.ndarray, names: Sequence[str], detail: Callable[[int], str]
) -> list[str]:
    """From all the sites' verdicts. `detail` gives what may be told of one of the sites."""

    def having(*kinds: Verdict) -> np.ndarray:
        return np.flatnonzero(np.isin(verdicts, kinds))

    def named(sites: np.ndarray) -> str:
        shown = [f"{names[site]}{detail(site)}" for site in sites[:5]]
        return listed([*shown, *sites[5:]])

    if len(sites := having(Verdict.FAR_CODE)):  # which also explains any other verdict
        return [
            f"{column} has a value far from all its others at {named(sites)}. If that stands for "
            "a missing value, as 999 often does, declare it in data.na_values."
        ]
    # Where most sites have their own, the levels are parts of a site, such as its wards.
    if 0 < len(sites := having(Verdict.OWN_LEVELS)) <= max(3, len(names) / 2):
        return [
            f"{column} has levels at {named(sites)} that no other site has. If they mean the same "
            "as other sites' levels, spell them alike."
        ]
    if len(sites := having(Verdict.OTHER_CODES)):
        return [
            f"{column} has two codes at {named(sites)}, and another two at the other sites, as "
            "with 1 and 2 for 0 and 1. If they mean the same, code them alike."
        ]
    sites, fix = _on_another_scale(verdicts), "If the units differ, convert them to one."
    if not len(sites):
        return []
    if len(names) in (2, len(sites)):
        return [f"{column} has different scales at {named(np.arange(len(names)))}. {fix}"]
    rest = np.setdiff1d(np.arange(min(len(names), FEW_SITES)), sites)
    others = named(rest) if len(names) <= FEW_SITES else "the other sites"
    return [f"{column} is on another scale at {named(sites)} than at {others}. {fix}"]


def _on_another_scale(verdicts: np.ndarray) -> np.ndarray:
    """One odd site is in all the others' rest, so only the clearest verdicts count."""
    sites = {kind: np.flatnonzero(verdicts == kind) for kind in Verdict}
    larger, smaller = sites[Verdict.LARGER_SCALE], sites[Verdict.SMALLER_SCALE]
    if not len(larger) and len(smaller) != 1:
        larger = sites[Verdict.FAR_ABOVE]
    if len(larger) or len(smaller):  # of two sides, the one with fewer sites is the odd one
        return min(filter(len, (larger, smaller)), key=len)
    if len(verdicts) > FEW_SITES:  # some of many keep to a narrow part of the range
        return larger
    far_below = sites[Verdict.FAR_BELOW]
    below = np.union1d(far_below, sites[Verdict.BELOW])
    return below if len(far_below) or 2 <= len(below) <= len(verdicts) - 2 else larger


# -- Comparing the clients whose rows one process holds, each with the rest.

Judged = tuple[np.ndarray, Callable[[int], str]]  # the clients' verdicts, and what to tell of one


def client_warnings(dataset: Dataset) -> list[str]:
    """Of the training rows, as on a cluster."""
    source, (rows, _) = dataset.source, dataset.rows["train"]
    if not isinstance(source.x, pd.DataFrame):
        return []
    chosen = slice(None) if len(rows) == len(source.y) else rows
    client = source.client
    owners = np.zeros(len(rows), np.int64) if client is None else client.codes[chosen]
    owners, names = owners.astype(np.int64), ["the data"] if client is None else client.categories

    def about(column: tuple[str, Any]) -> list[str]:
        name, values = column[0], column[1][chosen]
        judge = _levels if isinstance(values, pd.Categorical) else _numbers
        verdicts, detail = judge(values, owners, len(names))
        return verdict_warnings(name, verdicts, names, detail) if verdicts.any() else []

    found = threads.each(about, _columns(source).items(), len(rows))
    return [warning for warnings in found for warning in warnings]


def _columns(source: Source) -> dict[str, Any]:
    """A table's, with the target. An offset may well be the size of a site."""
    named = {name: values for name, values in source.columns.items() if is_measured(name)}
    named.pop(EXTRA["offset"], None)
    if EXTRA["time"] in named:
        named["The survival time"] = named.pop(EXTRA["time"])
    return named | {source.target: source.y}


def scattered_codes(
    values: np.ndarray, owners: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The far codes, and each client's rows with one. A client's only value may describe it."""
    codes = checks.far_codes(values)
    if not len(codes):
        return codes, np.zeros(count, np.int64)
    rows = np.bincount(owners[np.isin(values, codes)], minlength=count)
    varies = rows < np.bincount(owners[~np.isnan(values)], minlength=count)
    if all(checks.is_code(checks.code_label(code, None)) for code in codes):
        varies |= rows < SMALL_SITE  # a larger one is warned of as a constant
    return codes, rows * varies


def are_serial(values: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    """Whether each client's values count up by one, as the numbers of its pupils or wards do."""
    known = np.flatnonzero(~np.isnan(values))
    order = known[stable_order(owners[known])]
    values, owners = values[order], owners[order]
    steps = np.diff(values) * (owners[1:] == owners[:-1])
    ones, leaps, falls = (
        np.bincount(owners[1:][each], minlength=count)
        for each in (steps == 1, steps > 1, (steps < 0) | (steps % 1 > 0))
    )
    return (falls == 0) & (ones >= leaps) & (ones > 0)


def _numbers(values: np.ndarray, owners: np.ndarray, count: int) -> Judged:
    codes, coded = scattered_codes(values, owners, count)
    if coded.any():
        spelled = listed(checks.code_label(code, None) for code in codes)
        verdicts = (coded > 0) * Verdict.FAR_CODE
        return verdicts, lambda i: f" ({spelled} in {counted(coded[i], 'row')})"
    if (absent := np.isnan(values)).any():
        values, owners = values[~absent], owners[~absent]
    sizes = np.bincount(owners, minlength=count)
    if sizes.max() < FEWEST_ROWS:
        return np.zeros(count, int), str
    with np.errstate(all="ignore"):
        means = np.bincount(owners, values, count) / sizes
        variances = np.bincount(owners, np.square(values - means[owners]), count) / sizes
        pooled = {"count": len(values), "mean": [values.mean()], "variance": [values.var()]}
    verdicts = of_numbers(sizes, means, variances, pooled, count)
    if verdicts.any():
        verdicts *= ~are_serial(values, owners, count)
    return verdicts, lambda i: f" (mean {means[i]:.4g}, deviation {np.sqrt(variances[i]):.3g})"


def _levels(values: pd.Categorical, owners: np.ndarray, count: int) -> Judged:
    known, verdicts = values.codes >= 0, np.zeros(count, int)
    codes, owners = values.codes[known], owners[known]
    pooled = np.bincount(codes, minlength=len(values.categories))
    if np.count_nonzero(pooled) > MOST_LEVELS:
        return verdicts, str
    # Only a client that has some row of a level can have all of them.
    holders = np.zeros(len(pooled), np.int64)
    holders[codes] = owners
    suspects, used = np.unique(holders[pooled > 0]), np.flatnonzero(pooled)
    theirs = np.isin(owners, suspects)
    counts = np.zeros((len(suspects), len(used)), np.int64)
    np.add.at(counts, (suspects.searchsorted(owners[theirs]), used.searchsorted(codes[theirs])), 1)
    own = own_levels(counts, pooled[used], count)
    verdicts[suspects] = own.any(axis=1) * Verdict.OWN_LEVELS
    levels = values.categories[used]
    return verdicts, lambda i: f" ({listed(levels[own[suspects.searchsorted(i)]])})"


# -- Sites that hold the same rows, in any order and however their files were saved.

FEWEST_COPIED = 10
# So many different targets, or different rows, are not the same at two sites by chance.
MANY_TARGETS, MANY_ROWS = 10, 20
MOST_ROWS = 10**6  # that are searched for rows that two sites share
ODD = np.uint64(0x9E3779B97F4A7C15)  # a row's cells are the digits of a number in this base


def table_digest(source: Source) -> bytes | None:
    """Of a site's table, unless another site could have the same by chance."""
    if not isinstance(source.x, pd.DataFrame):
        return None
    inputs, targets = _hashes(source, slice(None))
    if not _is_distinctive(rows := _mixed(inputs, targets), targets):
        return None
    return hashlib.sha256(np.sort(rows).astype("<u8").tobytes()).digest()


def find_copies(source: Source, client: pd.Categorical) -> tuple[list[list[str]], list[str]]:
    """The groups of clients that are surely copies, and warnings of those that may be."""
    sizes = np.bincount(client.codes)
    if np.count_nonzero(sizes >= FEWEST_COPIED) < 2:
        return [], []
    chosen = slice(None) if sizes.min() >= FEWEST_COPIED else sizes[client.codes] >= FEWEST_COPIED
    inputs, targets = _hashes(source, chosen)
    rows, owners = _mixed(inputs, targets), client.codes[chosen]
    tables, designs = (_totals(each, owners, len(sizes)) for each in (rows, inputs))
    alike = np.flatnonzero(pd.Series(tables).duplicated(keep=False) & (sizes >= FEWEST_COPIED))
    groups = pd.Series(alike).groupby(tables[alike], sort=False)
    copies, warnings = [], []
    for _, group in islice(groups, 20):
        members = group.to_numpy()
        own, names = owners == members[0], list(client.categories[members])
        # In an experiment all sites have the same inputs, and few outcomes may well agree too.
        is_designed = np.count_nonzero(designs == designs[members[0]]) > len(members)
        if is_designed and len(np.unique(targets[own])) < MANY_TARGETS:
            continue
        if _is_distinctive(rows[own], targets[own]):
            copies.append(names)
        elif _log_chance(rows[own], rows[:MOST_ROWS]) + 2 * np.log(len(sizes)) < np.log(1e-3):
            warnings.append(f"{copy_message(names)} If one is a copy, remove it.")
    if not copies and (pooled := _pooled(tables, sizes)) is not None:
        own = owners == pooled
        if _is_distinctive(rows[own], targets[own]):
            copies.append([client.categories[pooled], "all the others together"])
    if not (copies or warnings) and len(rows) <= MOST_ROWS:
        warnings += _overlaps(rows, owners, client.categories)
    return copies, warnings


def copy_message(names: list[str]) -> str:
    return f"{listed(names[:-1])} and {names[-1]} hold the same rows, which would count again."


def _pooled(tables: np.ndarray, sizes: np.ndarray) -> int | None:
    """The client that has just the rows of all the others, as a file all.csv does."""
    largest = int(np.argmax(sizes))
    return largest if np.delete(tables, largest).sum() == tables[largest] else None


def _is_distinctive(rows: np.ndarray, targets: np.ndarray) -> bool:
    outcomes = len(pd.unique(targets))
    return outcomes >= MANY_TARGETS or (outcomes > 1 and len(pd.unique(rows)) >= MANY_ROWS)


def _log_chance(own: np.ndarray, everyone: np.ndarray) -> float:
    """That as many rows drawn from everyone's are just these."""
    counts = pd.Series(own).value_counts()
    pooled = pd.Series(everyone).value_counts().reindex(counts.index, fill_value=1)
    log_factorials = np.r_[0, np.cumsum(np.log(np.arange(1, len(own) + 1)))]
    orders = log_factorials[-1] - log_factorials[counts].sum()
    return float(orders + counts @ np.log(pooled / len(everyone)))


def _overlaps(rows: np.ndarray, owners: np.ndarray, names: pd.Index) -> Iterator[str]:
    """Two sites that share most of the smaller one's rows, as two exports of one file do."""
    if np.diff(np.sort(rows)).all():  # no row is there twice, which sorting shows soonest
        return
    held = pd.DataFrame({"row": rows, "owner": owners})
    held = held[held["row"].duplicated(keep=False)].drop_duplicates()
    sharers = held.groupby("row")["owner"].agg(["first", "last", "size"])
    pairs = sharers[sharers["size"] == 2].value_counts(["first", "last"])
    sizes = np.bincount(owners)
    for (one, other), count in pairs[pairs >= MANY_ROWS].head(3).items():
        # Of rows with few possible values, any two sites share many.
        larger = max(one, other, key=sizes.__getitem__)
        with_larger = sum(n for pair, n in pairs.items() if larger in pair)
        is_rare = with_larger > len(sharers) / 2 and len(pd.unique(rows)) > 0.45 * len(rows)
        if is_rare and count >= 0.8 * min(sizes[one], sizes[other]):
            yield (
                f"{names[one]} and {names[other]} have {count:,} rows in common. If one is "
                "another export of the other, remove it."
            )


def _hashes(source: Source, chosen: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
    """Of each row's inputs, and of its target."""
    columns, targets = source.columns, _cells(source.y[chosen])
    inputs = np.zeros(len(targets), np.uint64)
    for name in sorted(columns):
        column = columns[name]
        if not _names_clients(column, source.client):
            inputs += _cells(column[chosen])
            inputs *= ODD
    return _mixed(inputs, np.uint64(0)), targets


def _names_clients(column: np.ndarray | pd.Categorical, client: pd.Categorical | None) -> bool:
    """As it does where a formula has the client as a term."""
    if client is None or not isinstance(column, pd.Categorical):
        return False
    return column.categories.equals(client.categories)


def _cells(column: np.ndarray | pd.Categorical) -> np.ndarray:
    if isinstance(column, pd.Categorical):
        levels = pd.util.hash_array(column.categories.to_numpy(object))
        return np.append(levels, np.uint64(0))[column.codes]
    with np.errstate(over="ignore"):  # a file that is saved again may have lost its last digits
        rounded = column.astype(np.float32) + np.float32(0)
    rounded[np.isnan(rounded)] = np.nan
    return rounded.view(np.uint32)


def _mixed(hashes: np.ndarray, cells: np.ndarray | np.uint64) -> np.ndarray:
    return pd.util.hash_array(hashes + cells + np.uint64(1))


def _totals(hashes: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    totals = np.zeros(count, np.uint64)
    np.add.at(totals, owners, hashes)
    return totals
