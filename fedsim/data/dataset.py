"""A federation's data, or one site's: dealt to clients and split."""

import hashlib
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base import randomness
from fedsim.base.errors import InputError
from fedsim.data import checks, left_out, threads
from fedsim.data.partition import Natural, Partition
from fedsim.data.rows import PARTS, Rows, stable_order, take
from fedsim.data.source import DataSettings, Source
from fedsim.data.split import TEST, TRAIN, VALIDATION, split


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
        columns = [x[name].values for name in x] if isinstance(x, pd.DataFrame) else [x]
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
) -> Dataset:
    """`first` is the number of the source's first client in a larger federation."""
    missing = checks.missing_cells(source)
    is_dropping = getattr(settings, "missing", None) == "drop"
    source, lost = _drop_incomplete(source, is_dropping)
    if is_dropping and missing is not None and lost is not None:  # else they are the target's cells
        missing[left_out.COLUMN] = lost.reindex(missing.index).to_numpy()
    rng = randomness.generator(seed if partition.seed is None else partition.seed, "partition")
    assigned = partition.assign(source, rng)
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
    for held, fraction in (
        (TEST, settings.test_fraction),
        (VALIDATION, settings.validation_fraction),
    ):
        if fraction and not (is_site_of_others or np.any(parts == held)):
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
        raise left_out.NoRowsLeft(
            f"All {len(dropped):,} rows would be left out: {reason}. "
            "Check data.target, or leave out the emptiest columns with data.exclude."
        )
    warning = f"{dropped.sum():,} of {len(dropped):,} rows are left out: {reason}."
    lost = pd.Series({"all": dropped.sum()})
    if (client := source.client) is not None:
        counts = (client[rows].value_counts().to_numpy() for rows in (dropped, ~dropped))
        lost, kept = (pd.Series(each, client.categories) for each in counts)
        if len(lost) > 1:
            warning += f" By client: {left_out.by_owner(lost, kept)}.{left_out.main_owner(kept)}"
    return source.take(np.flatnonzero(~dropped), warning), lost


def _checksum(values: np.ndarray | pd.Categorical | pd.Index) -> int:
    """It is to notice an edit, not a forgery, and is several times faster than a secure hash."""
    if isinstance(values, pd.Categorical):
        return zlib.crc32(np.ascontiguousarray(values.codes).data, _checksum(values.categories))
    if isinstance(values, pd.Index):
        return zlib.crc32("\0".join(values.tolist()).encode())
    return zlib.crc32(np.ascontiguousarray(values).data)


def _take(values: Any, rows: np.ndarray) -> Any:
    if not isinstance(values, pd.DataFrame):
        return take(values, rows)
    columns = [values[name].values for name in values]
    taken = threads.each(lambda column: column.take(rows), columns, len(rows))
    return pd.DataFrame(dict(zip(values, taken, strict=True)), pd.RangeIndex(len(rows)), copy=False)
