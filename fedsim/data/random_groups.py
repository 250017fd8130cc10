"""Totals of the scores over random groups of held-out rows.

Every run on the same rows has the same groups, so the spread of two runs' differences over the
groups gives a paired interval, though no row's score leaves its client.
"""

import numpy as np

from fedsim.base import randomness
from fedsim.base.arrays import Arrays
from fedsim.data.rows import Rows

GROUPS = 100
PREFIX = "groups/"  # marks a sum that has a total for each group
FILE = "score_groups.csv"


def assign(clients: np.ndarray, rows: Rows, whole_clients: bool) -> np.ndarray:
    """Each row's group. Where whole clients were held out by lot, each stays in one piece."""
    if whole_clients:
        return (clients % GROUPS)[rows.owners]
    keys = randomness.client_keys(0, "score groups", 0, clients)[rows.owners]
    places = np.arange(len(keys)) - rows.offsets[rows.owners]
    return (randomness.derive(keys, places) % np.uint64(GROUPS)).astype(np.int64)


def totals(groups: np.ndarray, values: Arrays) -> Arrays:
    """The sums of a reply, from a value for each row by name."""
    sums = {name: np.bincount(groups, each, GROUPS) for name, each in values.items()}
    sums["rows"] = np.bincount(groups, minlength=GROUPS)
    return {PREFIX + name: each for name, each in sums.items()}


def of(sums: Arrays) -> Arrays:
    return {name.removeprefix(PREFIX): v for name, v in sums.items() if name.startswith(PREFIX)}


def merged(sums: Arrays, least: int) -> Arrays:
    """Neighbours are joined until each has `least` rows. That follows from the counts alone."""
    if not (groups := of(sums)):
        return {}
    starts, waiting = [0], 0
    for group, count in enumerate(groups["rows"], 1):
        waiting += count
        if waiting >= least and groups["rows"][group:].sum() >= least:
            starts, waiting = [*starts, group], 0
    joined = {name: np.zeros_like(each) for name, each in groups.items()}
    for name, each in groups.items():
        joined[name][starts] = np.add.reduceat(each, starts)
    return {PREFIX + name: each for name, each in joined.items()}
