"""Comparing the clients whose rows one process holds, each with the rest."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base.errors import counted, listed
from fedsim.data import disagreement, missing_codes, threads
from fedsim.data.checks import SMALL_SITE
from fedsim.data.dataset import Dataset
from fedsim.data.disagreement import FEWEST_ROWS, MOST_LEVELS, Verdict
from fedsim.data.formula.design import EXTRA
from fedsim.data.rows import stable_order
from fedsim.data.source import Source

Judged = tuple[np.ndarray, Callable[[int], str]]  # the clients' verdicts, and what to tell of one


def warnings(dataset: Dataset) -> list[str]:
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
        if isinstance(values, pd.Categorical):
            verdicts, detail = _levels(values, owners, len(names))
        else:
            verdicts, detail = _numbers(values, owners, len(names))
        return disagreement.warnings(name, verdicts, names, detail) if verdicts.any() else []

    return [
        text for each in threads.each(about, _columns(source).items(), len(rows)) for text in each
    ]


def _columns(source: Source) -> dict[str, Any]:
    """A table's, with the target. An offset may well be the size of a site."""
    assert isinstance(source.x, pd.DataFrame)
    named = {name: source.x[name].values for name in source.x if name != EXTRA["offset"]}
    if EXTRA["time"] in named:
        named["The survival time"] = named.pop(EXTRA["time"])
    return named | {source.target: source.y}


def scattered_codes(
    values: np.ndarray, owners: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """The far codes, and each client's rows with one. A client's only value may describe it."""
    codes = missing_codes.far_codes(values)
    if not len(codes):
        return codes, np.zeros(count, np.int64)
    rows = np.bincount(owners[np.isin(values, codes)], minlength=count)
    varies = rows < np.bincount(owners[~np.isnan(values)], minlength=count)
    if all(missing_codes.is_code(missing_codes.label(code, None)) for code in codes):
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
        spelled = listed(missing_codes.label(code, None) for code in codes)
        return (
            coded > 0
        ) * Verdict.FAR_CODE, lambda i: f" ({spelled} in {counted(coded[i], 'row')})"
    if (absent := np.isnan(values)).any():
        values, owners = values[~absent], owners[~absent]
    sizes = np.bincount(owners, minlength=count)
    if sizes.max() < FEWEST_ROWS:
        return np.zeros(count, int), str
    with np.errstate(all="ignore"):
        means = np.bincount(owners, values, count) / sizes
        variances = np.bincount(owners, np.square(values - means[owners]), count) / sizes
        pooled = {"count": len(values), "mean": [values.mean()], "variance": [values.var()]}
    verdicts = disagreement.of_numbers(sizes, means, variances, pooled, count)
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
    own = disagreement.own_levels(counts, pooled[used], count)
    verdicts[suspects] = own.any(axis=1) * Verdict.OWN_LEVELS
    return (
        verdicts,
        lambda i: f" ({listed(values.categories[used[own[suspects.searchsorted(i)]]])})",
    )
