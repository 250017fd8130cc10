"""Sites that hold the same rows, in any order and however their files were saved."""

import hashlib
from collections.abc import Iterator

import numpy as np
import pandas as pd

from fedsim.base.errors import listed
from fedsim.data.source import Source

FEWEST_ROWS = 10
# So many different targets, or different rows, are not the same at two sites by chance.
MANY_TARGETS, MANY_ROWS = 10, 20
MOST_ROWS = 10**6  # that are searched for rows that two sites share
ODD = np.uint64(0x9E3779B97F4A7C15)  # a row's cells are the digits of a number in this base


def digest(source: Source) -> bytes | None:
    """Of a site's table, unless another site could have the same by chance."""
    if not isinstance(source.x, pd.DataFrame):
        return None
    inputs, targets = _hashes(source, slice(None))
    if not _is_distinctive(rows := _mixed(inputs, targets), targets):
        return None
    return hashlib.sha256(np.sort(rows).astype("<u8").tobytes()).digest()


def find(source: Source, client: pd.Categorical) -> tuple[list[list[str]], list[str]]:
    """The groups of clients that are surely copies, and warnings of those that may be."""
    sizes = np.bincount(client.codes)
    if np.count_nonzero(sizes >= FEWEST_ROWS) < 2:
        return [], []
    chosen = slice(None) if sizes.min() >= FEWEST_ROWS else sizes[client.codes] >= FEWEST_ROWS
    inputs, targets = _hashes(source, chosen)
    rows, owners = _mixed(inputs, targets), client.codes[chosen]
    tables, designs = (_totals(each, owners, len(sizes)) for each in (rows, inputs))
    alike = np.flatnonzero(pd.Series(tables).duplicated(keep=False) & (sizes >= FEWEST_ROWS))
    groups = pd.Series(alike).groupby(tables[alike], sort=False)
    copies, warnings = [], []
    for _, group in zip(range(20), groups, strict=False):
        members = group[1].to_numpy()
        own, names = owners == members[0], list(client.categories[members])
        # In an experiment all sites have the same inputs, and few outcomes may well agree too.
        is_designed = np.count_nonzero(designs == designs[members[0]]) > len(members)
        if is_designed and len(np.unique(targets[own])) < MANY_TARGETS:
            continue
        if _is_distinctive(rows[own], targets[own]):
            copies.append(names)
        elif _log_chance(rows[own], rows[:MOST_ROWS]) + 2 * np.log(len(sizes)) < np.log(1e-3):
            warnings.append(f"{message(names)} If one is a copy, remove it.")
    if not (copies or warnings) and len(rows) <= MOST_ROWS:
        warnings += _overlaps(rows, owners, client.categories)
    return copies, warnings


def message(names: list[str]) -> str:
    return f"{listed(names[:-1])} and {names[-1]} hold the same rows, which would count again."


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
    held = pd.DataFrame({"row": rows, "owner": owners})
    held = held[held["row"].duplicated(keep=False)].drop_duplicates()
    sharers = held.groupby("row")["owner"].agg(["first", "last", "size"])
    pairs = sharers[sharers["size"] == 2].value_counts(["first", "last"])
    sizes = np.bincount(owners)
    for (one, other), count in pairs[pairs >= MANY_ROWS].head(3).items():
        # Of rows with few possible values, any two sites share many.
        is_rare = count > len(sharers) / 2 and len(pd.unique(rows)) > 0.45 * len(rows)
        if is_rare and count >= 0.8 * min(sizes[one], sizes[other]):
            yield (
                f"{names[one]} and {names[other]} have {count:,} rows in common. If one is "
                "another export of the other, remove it."
            )


def _hashes(source: Source, chosen: np.ndarray | slice) -> tuple[np.ndarray, np.ndarray]:
    """Of each row's inputs, and of its target."""
    assert isinstance(source.x, pd.DataFrame)
    targets = _cells(source.y[chosen])
    inputs = np.zeros(len(targets), np.uint64)
    for name in sorted(source.x):
        column = source.x[name].values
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
