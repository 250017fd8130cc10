"""Which rows train, validate and test."""

import numpy as np
import pandas as pd

from fedsim.base import randomness
from fedsim.base.errors import InputError, suggest
from fedsim.data import threads
from fedsim.data.rows import PARTS, stable_order
from fedsim.data.source import DataSettings, Source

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
        if settings.split == "clients":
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
