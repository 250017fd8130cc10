"""Harrell's concordance: in how many pairs of rows the one with the higher risk fails first."""

import numpy as np


def concordant_pairs(
    risk: np.ndarray, time: np.ndarray, event: np.ndarray, strata: np.ndarray
) -> tuple[float, int]:
    """The concordant pairs, with equal risks as half a pair, and all the comparable pairs.

    A pair is an event and a row of the same stratum that outlived it. A row that is censored at
    the time of an event has outlived it.
    """
    order = np.lexsort((event, -time, strata))
    risk, time, event, strata = risk[order], time[order], event[order], strata[order]
    # An event is now outlived by the rows from its stratum's first up to its own first tie.
    first = np.searchsorted(strata, strata)[event]
    ties = runs(strata, time, event)
    end = np.searchsorted(ties, ties)[event]

    by_risk = np.lexsort((risk, strata))
    ranks = np.empty_like(by_risk)
    ranks[by_risk] = runs(strata[by_risk], risk[by_risk])
    # All rows of earlier strata rank lower, and are taken off again.
    lower, not_higher = _count_below(ranks, end, ranks[event] + np.array([[0], [1]])) - first
    return float((lower + not_higher).sum() / 2), int((end - first).sum())


def runs(*keys: np.ndarray) -> np.ndarray:
    """For sorted rows, a number from 0 that rises wherever a key changes."""
    return np.r_[0, np.cumsum(np.any([key[1:] != key[:-1] for key in keys], axis=0))]


def _count_below(ranks: np.ndarray, ends: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """How many of ranks[:end] are below each limit. Each bit of `end` is one sorted block."""
    size, counts = len(ranks), np.zeros(limits.shape, np.int64)
    for bit in range(size.bit_length()):
        blocks = np.sort((np.arange(size) >> bit) * size + ranks)
        has_bit = (ends >> bit) % 2 == 1
        block = (ends[has_bit] >> bit) - 1
        counts[:, has_bit] += np.searchsorted(blocks, block * size + limits[:, has_bit])
        counts[:, has_bit] -= block << bit
    return counts
