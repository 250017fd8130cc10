"""Which counts of a published table to hide, so that the small ones can't be worked out.

Every hidden count is a corner of a rectangle of hidden counts. Moving one row around that
rectangle gives another table with all the same shown counts and totals, so no subtraction can
tell the two apart.
"""

import numpy as np

CODES = np.arange(-1, 10)  # a column with only these numbers may be a category
FOLLOW_UP = "(follow-up)"  # among the described columns: the time for which each row was watched
BINS = 512  # of a histogram from which quartiles are read


def run_means(values: np.ndarray, least: int, otherwise: float) -> np.ndarray:
    """In order, and each as the mean of a run of `least` or more. Too few are all `otherwise`."""
    if len(values) < least:
        return np.full(len(values), otherwise)
    runs = np.arange(len(values)) * (len(values) // least) // len(values)
    return (np.bincount(runs, np.sort(values)) / np.bincount(runs))[runs]


def hidden_cells(counts: np.ndarray, least: int) -> np.ndarray:
    """For counts by level and site, with each level's total in column 0. Column sums are public."""
    small = (counts > 0) & (counts < least)
    hidden = np.zeros(counts.shape, bool)
    for level, site in np.argwhere(small):
        if hidden[level, site]:
            continue
        usable = _can_move(counts, level, site, 1) | _can_move(counts, level, site, -1)
        usable[level], usable[:, site] = False, False
        if not usable.any():
            return np.ones(counts.shape, bool)
        # Lose as few counts as can be, then spare the totals, then take the smallest.
        is_total = np.arange(counts.shape[1]) == 0
        loss = np.where(hidden | small, 0, 1 + is_total / 4 + counts / (16 * counts.max()))
        cost = np.where(usable, loss + loss[level] + loss[:, [site]], np.inf)
        other_level, other_site = np.unravel_index(cost.argmin(), cost.shape)
        hidden[np.ix_([level, other_level], [site, other_site])] = True
    return hidden


def _can_move(counts: np.ndarray, level: int, site: int, change: int) -> np.ndarray:
    """For each opposite corner, whether that cell can change by 1 or −1, with none falling to 0."""
    # In one level, another site makes up for the change, but a total follows it.
    across = np.where((np.arange(counts.shape[1]) == 0) | (site == 0), change, -change)
    corners: list[tuple[np.ndarray, np.ndarray | int]] = [
        (counts[level, site], change),
        (counts[:, [site]], -change),
        (counts[level], across),
        (counts, -across),
    ]
    return np.all(np.broadcast_arrays(*((step > 0) | (n > 1) for n, step in corners)), axis=0)
