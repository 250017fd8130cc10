"""A federation's data, or one site's: dealt to clients and split."""

import hashlib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base import randomness
from fedsim.base.errors import InputError, listed, suggest
from fedsim.data import checks, threads
from fedsim.data.lazy import LazyRows
from fedsim.data.partition import Natural, Partition
from fedsim.data.rows import PARTS, Rows, stable_order, take
from fedsim.data.source import DataSettings, Source

# -- Which rows train, validate and test.

TRAIN, VALIDATION, TEST = range(len(PARTS))
EACH_CLIENT = "each_client"
CLIENTS_AT_ONCE = 4096  # where clients are many they have few rows, which then stay in the cache


def split(
    source: Source,
    clients: pd.Categorical,
    settings: DataSettings,
    first: int = 0,
    stratify: bool = True,
) -> np.ndarray:
    """The part that each row belongs to. Given the clients, it follows `split_seed` alone."""
    _check(source, settings)
    owners, is_test = clients.codes.astype(np.int64), source.is_test
    if (name := settings.test_client) is not None:
        if settings.whole and name not in clients.categories:
            raise InputError(f"data.split: there is no {name}. {suggest(name, clients.categories)}")
        is_test = owners == clients.categories.get_indexer([name])[0]

    parts = np.full(len(owners), TRAIN, np.int8)
    if is_test is not None:
        parts[is_test] = TEST
    test_fraction = settings.test_fraction if is_test is None else 0.0
    for part, fraction in ((TEST, test_fraction), (VALIDATION, settings.validation_fraction)):
        if not fraction or not len(left := np.flatnonzero(parts == TRAIN)):
            continue
        if source.folds is not None:
            held = source.folds[left] == part
        elif settings.split == "clients":
            rng = randomness.generator(settings.split_seed, PARTS[part])
            held = _whole_clients(owners[left], fraction, rng)
        elif source.time is not None:
            held = _latest_rows(owners[left], source.time[left], fraction)
        else:
            y = source.y
            classes = y.codes[left] if stratify and isinstance(y, pd.Categorical) else None
            ids = first + np.arange(owners[left].max(initial=0) + 1)
            keys = randomness.client_keys(settings.split_seed, PARTS[part], 0, ids)
            held = _random_rows(owners[left], classes, fraction, keys)
        parts[left[held]] = part
    return parts


def site_stratifies(protected_unit: str | None) -> bool:
    """Whether a real site splits its rows by class. The unit is None without privacy."""
    # Or one protected row's class would decide which of the other rows train.
    return protected_unit != "example"


def _check(source: Source, settings: DataSettings) -> None:
    kind = settings.split
    if kind == EACH_CLIENT:
        raise InputError(
            f"data.split={kind} makes a run for each client, so give it to `fedsim compare`. "
            "One run can leave out one client, with data.split=client:NAME."
        )
    if not (kind in ("rows", "clients") or kind.startswith(("last:", "client:"))):
        hint = suggest(kind, ["rows", "clients", "last:COLUMN", "client:NAME", EACH_CLIENT])
        raise InputError(f"There is no data.split={kind}. {hint}")
    if settings.time_column is not None and source.time is None:
        raise InputError(f"data.split={kind} needs a table. Use rows or clients.")
    if settings.test_client is not None and source.is_test is not None:
        raise InputError(
            "These data come with test rows, so a client can't be left out to be the test rows. "
            "Use data.split=rows, or give the data without their test rows."
        )


def _whole_clients(owners: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    clients = np.unique(owners)
    if len(clients) < 2:
        raise InputError("data.split=clients has too few clients to hold out. Use data.split=rows.")
    count = min(max(1, round(fraction * len(clients))), len(clients) - 1)
    return np.isin(owners, rng.choice(clients, count, replace=False))


def _latest_rows(owners: np.ndarray, time: np.ndarray, fraction: float) -> np.ndarray:
    """Rows later than their client's last training row, so that ties stay on one side."""
    sizes = np.bincount(owners)
    training = np.maximum(1, np.round(sizes * (1 - fraction))).astype(np.int64)
    last_training = np.cumsum(sizes) - sizes + training - 1
    return time > time[np.lexsort((time, owners))][last_training[owners]]


def _random_rows(
    owners: np.ndarray, classes: np.ndarray | None, fraction: float, keys: np.ndarray
) -> np.ndarray:
    """Evenly spaced picks from each client's rows, once shuffled and grouped by class."""
    by_client = stable_order(owners)
    sizes = np.bincount(owners)
    ends = np.r_[0, np.cumsum(sizes)]
    held = np.empty(len(owners), bool)

    def pick(first: int) -> None:
        block = slice(first, first + CLIENTS_AT_ONCE)
        rows = by_client[ends[first] : ends[min(block.stop, len(sizes))]]
        theirs = None if classes is None else classes[rows]
        order, picked = _picks(sizes[block], theirs, fraction, keys[block])
        held[rows[order]] = picked

    threads.each(pick, range(0, len(sizes), CLIENTS_AT_ONCE), len(owners))
    return held


def _picks(
    sizes: np.ndarray, classes: np.ndarray | None, fraction: float, keys: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For clients' rows end to end: a shuffle within each client, and which places are held."""
    clients = np.repeat(np.arange(len(sizes)), sizes)
    place = np.arange(len(clients)) - (np.cumsum(sizes) - sizes)[clients]
    strata = clients if classes is None else clients * (int(classes.max(initial=0)) + 1) + classes
    shuffle = randomness.uniform(randomness.derive(keys[clients], place))
    # One sort, by stratum and then by the shuffle, in the two halves of an integer.
    order = np.argsort((strata << 28) + (shuffle * 2**28).astype(np.int64), kind="stable")

    position = place * fraction + randomness.uniform(keys)[clients]
    picked = np.floor(position + fraction) > np.floor(position)
    nothing_left = np.bincount(clients, picked, len(sizes)) == sizes
    return order, picked & ~(nothing_left[clients] & (place == 0))


# -- The data set, and whose rows it lost for a missing cell.

LEFT_OUT = "(rows left out)"  # among the counts of missing cells
MOST_NAMED = 10


class NoRowsLeft(InputError):
    """Every row has a missing cell."""


def by_owner(lost: pd.Series, kept: pd.Series) -> str:
    """Those that lost most come first. Both count rows by name."""
    most = lost[lost > 0].nlargest(MOST_NAMED)
    counts = [f"{n:,} of {n + kept.get(name, 0):,} at {name}" for name, n in most.items()]
    more = (lost > 0).sum() - len(most)
    return listed(counts, MOST_NAMED) + (f" and {more:,} more in missing.csv" if more else "")


def main_owner(kept: pd.Series) -> str:
    """A sentence, if most of the rows that are left are one site's."""
    if len(kept) < 2 or kept.max() <= (kept.sum() / 2 if len(kept) > 2 else kept.sum() * 0.8):
        return ""
    return f" {kept.max():,} of the {kept.sum():,} rows used are from {kept.idxmax()}."


@dataclass(frozen=True)
class Dataset:
    """Clients are numbered from 0. Those with training rows come first."""

    source: Source
    names: pd.Index
    # By part: the source's row numbers in order of client, and each client's offset in them.
    rows: dict[str, tuple[np.ndarray, np.ndarray]]
    warnings: list[str]
    missing: pd.DataFrame | None  # empty cells by client and column, and the rows left out
    truth: dict[str, np.ndarray]  # the source's, with any `labels` in the clients' order

    @property
    def population(self) -> int:
        return int(np.count_nonzero(np.diff(self.rows["train"][1])))

    @property
    def imputed(self) -> bool:
        x = self.source.x
        return self.missing is not None and isinstance(x, pd.DataFrame) and x.isna().any(axis=None)

    def bounds(self, count: int) -> np.ndarray:
        """Even ranges of clients for so many nodes. The last also has those who never train."""
        return np.r_[np.arange(count) * self.population // count, len(self.names)]

    def by_node(self, bounds: list[int]) -> Iterator[tuple[int, dict[str, Rows]]]:
        """For each range of clients: its first, and its rows by part, for it to change."""
        for first, end in pairwise(bounds):
            parts = {}
            for part, (order, offsets) in self.rows.items():
                chosen = order[offsets[first] : offsets[end]]
                x, y = self._features(chosen), self.source.y[chosen]
                own = offsets[first : end + 1] - offsets[first]
                parts[part] = Rows(x, y, own, vocabulary=self.source.vocabulary)
            yield first, parts

    def _features(self, chosen: np.ndarray) -> Any:
        x = self.source.x
        is_all = len(chosen) == len(x) and np.all(chosen[:-1] < chosen[1:])
        return x if self.source.disposable and is_all else _take(x, chosen)

    def fingerprint(self) -> str:
        """Changes when a value, an owner or a part does."""
        x = self.source.x
        columns = self.source.columns.values() if isinstance(x, pd.DataFrame) else [x]
        layout = [array for arrays in self.rows.values() for array in arrays]
        sums = threads.each(_checksum, [self.names, *columns, self.source.y, *layout], len(x))
        return hashlib.sha256(str(sums).encode()).hexdigest()


def partition_and_split(
    source: Source,
    settings: DataSettings,
    partition: Partition,
    seed: int,
    first: int = 0,
    stratify: bool = True,
    deals_blindly: bool = False,
) -> Dataset:
    """`first` is the number of the source's first client in a larger federation.

    A release `deals_blindly`, or one row's target would decide whose the test rows are.
    """
    missing = checks.missing_cells(source)
    is_dropping = getattr(settings, "missing", None) == "drop"
    source, lost = _drop_incomplete(source, is_dropping)
    if is_dropping and missing is not None and lost is not None:  # else they are the target's cells
        missing[LEFT_OUT] = lost.reindex(missing.index).to_numpy()
    rng = randomness.generator(seed if partition.seed is None else partition.seed, "partition")
    dealt = replace(source, y=np.zeros(len(source.y))) if deals_blindly else source
    assigned = partition.assign(dealt, rng)
    warnings = source.warnings + partition.warnings(source, assigned)
    if (assigned.codes < 0).any():
        kept = np.flatnonzero(assigned.codes >= 0)
        source, assigned = source.take(kept), assigned[kept]
    owners = assigned.codes.astype(np.int64)
    parts = split(source, assigned, settings, first, stratify)
    trains = np.zeros(len(assigned.categories), bool)
    trains[assigned.codes[parts == TRAIN]] = True
    is_site_of_others = settings.test_client is not None and not settings.whole
    if not (trains.any() or is_site_of_others):
        raise InputError("Every row is a test row, so there is nothing to train on.")
    fractions = {TEST: settings.test_fraction, VALIDATION: settings.validation_fraction}
    for held, fraction in fractions.items():
        if fraction and source.folds is None and not (is_site_of_others or np.any(parts == held)):
            warnings.append(
                f"No row could be held out as a {PARTS[held]} row, as each client must keep one "
                "to train on. Try data.split=clients."
            )
    trained_first = np.argsort(~trains, kind="stable")
    suspicions, rows = threads.both(
        lambda: checks.suspicions(source, parts == TRAIN),
        lambda: _grouped(owners, parts, trained_first),
        len(owners),
    )
    warnings += suspicions
    truth = dict(source.truth)
    if (labels := truth.pop("labels", None)) is not None and isinstance(partition, Natural):
        truth["labels"] = labels[trained_first]
    return Dataset(source, assigned.categories[trained_first], rows, warnings, missing, truth)


def _grouped(
    owners: np.ndarray, parts: np.ndarray, order: np.ndarray
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """As `Dataset.rows`, with the clients in that order."""
    if np.any(order[:-1] > order[1:]):
        owners = np.argsort(order)[owners]
    rows = {}
    for number, part in enumerate(PARTS):
        chosen = np.flatnonzero(parts == number)
        theirs = owners if len(chosen) == len(owners) else owners[chosen]
        if np.any(theirs[:-1] > theirs[1:]):
            chosen = chosen[stable_order(theirs)]
        sizes = np.bincount(theirs, minlength=len(order))
        rows[part] = chosen, np.r_[0, np.cumsum(sizes)]
    return rows


def _drop_incomplete(source: Source, needs_features: bool) -> tuple[Source, pd.Series | None]:
    """Also gives the number of rows that each client lost, if any did."""
    if source.y.ndim > 1:  # such a target is finite, and its inputs are an array
        return source, None
    dropped = np.asarray(pd.isna(source.y))
    reason = f"they have no {source.target}"
    if needs_features and isinstance(source.x, pd.DataFrame):
        dropped = dropped | source.x.isna().any(axis=1).to_numpy()
        reason = "they have a missing cell (data.missing=drop)"
    if not dropped.any():
        return source, None
    if dropped.all():
        raise NoRowsLeft(
            f"All {len(dropped):,} rows would be left out: {reason}. Check data.target and "
            "any levels in data.public, or leave out the emptiest columns with data.exclude."
        )
    warning = f"{dropped.sum():,} of {len(dropped):,} rows are left out: {reason}."
    lost = pd.Series({"all": dropped.sum()})
    if (client := source.client) is not None:
        counts = (client[rows].value_counts().to_numpy() for rows in (dropped, ~dropped))
        lost, kept = (pd.Series(each, client.categories) for each in counts)
        if len(lost) > 1:
            warning += f" By client: {by_owner(lost, kept)}.{main_owner(kept)}"
    return source.take(np.flatnonzero(~dropped), warning), lost


def _checksum(values: np.ndarray | LazyRows | pd.Categorical | pd.Index) -> int:
    """It is to notice an edit, not a forgery, and is several times faster than a secure hash."""
    if isinstance(values, pd.Categorical):
        return zlib.crc32(np.ascontiguousarray(values.codes).data, _checksum(values.categories))
    if isinstance(values, LazyRows):
        return values.origin.checksum
    if isinstance(values, pd.Index):
        return zlib.crc32("\0".join(values.tolist()).encode())
    return zlib.crc32(np.ascontiguousarray(values).data)


def _take(values: Any, rows: np.ndarray) -> Any:
    if not isinstance(values, pd.DataFrame):
        return take(values, rows)
    columns = [values[name].values for name in values]
    taken = threads.each(lambda column: column.take(rows), columns, len(rows))
    return pd.DataFrame(dict(zip(values, taken, strict=True)), pd.RangeIndex(len(rows)), copy=False)
