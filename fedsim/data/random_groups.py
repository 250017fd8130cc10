"""Totals of the scores over random groups of held-out rows.

Every run on the same rows has the same groups, so the spread of two runs' differences over the
groups gives a paired interval, though no row's score leaves its client.
"""

import numpy as np

from fedsim.base import randomness
from fedsim.base.arrays import Arrays
from fedsim.data.rows import Rows, spans

GROUPS = 100
PREFIX = "groups/"  # marks a sum that has a total for each group
FILE = "score_groups.csv"


def assign(rows: Rows, index: np.ndarray, ids: np.ndarray, how: str | int) -> np.ndarray:
    """The groups of some clients' rows. `rows` are all of the node's, and `index` picks from them.

    `how` is "rows", or "clients" to keep each in one piece, or a number of groups that the node
    fills evenly.
    """
    sizes = rows.sizes[index]
    if isinstance(how, int):
        shuffled = randomness.generator(0, "score groups").permutation(rows.offsets[-1])
        return shuffled[spans(rows.offsets[index], sizes)] % how
    if how == "clients":
        return np.repeat(ids % GROUPS, sizes)
    keys = np.repeat(randomness.client_keys(0, "score groups", 0, ids), sizes)
    places = spans(np.zeros_like(sizes), sizes)
    return (randomness.derive(keys, places) % np.uint64(GROUPS)).astype(np.int64)


def totals(groups: np.ndarray, values: Arrays) -> Arrays:
    """The sums of a reply, from a value for each row by name."""
    sums = {name: np.bincount(groups, each, GROUPS) for name, each in values.items()}
    sums["rows"] = np.bincount(groups, minlength=GROUPS)
    return {PREFIX + name: each for name, each in sums.items()}


def of(sums: Arrays) -> Arrays:
    return {name.removeprefix(PREFIX): v for name, v in sums.items() if name.startswith(PREFIX)}
