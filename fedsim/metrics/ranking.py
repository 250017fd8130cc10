"""How well scores rank rows: AUC, calibration and Harrell's concordance."""

import numpy as np
import pandas as pd

from fedsim.data.rows import Rows

# -- AUC and calibration. The pooled AUC comes from histograms of the log-odds, by class.
#
# A histogram has the shape (labels, 2, cells): the rows outside a class, and those in it. Of two
# classes, only the second has one. A site may make them coarse before they leave.

CELLS = 2**16
ODDS_SCALE = 4  # half of the cells are for log-odds within this of 0
CALIBRATION_BINS = 10
CALIBRATION_FILE = "score_calibration.csv"


def ranking(log_p: np.ndarray, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Each client's exact AUC, and the histograms: each class against the rest."""
    y, owners, clients = rows.y, rows.owners, len(rows.sizes)
    labels = [1] if log_p.shape[1] == 2 else range(log_p.shape[1])
    bins = max(256, CELLS // len(labels))
    aucs, histograms = [], []
    for label in labels:
        log_odds, positive = _log_odds(log_p[:, label]), y == label
        aucs.append(_auc_by_client(log_odds, positive, owners, clients))
        cells = _cells(log_odds, bins)
        histograms.append(np.bincount(cells + bins * positive, minlength=2 * bins).reshape(2, -1))
    defined = np.isfinite(aucs).sum(0)
    return np.nansum(aucs, axis=0) / np.where(defined, defined, np.nan), np.array(histograms)


def pooled_auc(histograms: np.ndarray) -> float | None:
    negative, positive = histograms[:, 0].astype(float), histograms[:, 1].astype(float)
    wins = (positive * (np.cumsum(negative, axis=1) - negative / 2)).sum(1)
    pairs = negative.sum(1) * positive.sum(1)
    return float(np.mean(wins[pairs > 0] / pairs[pairs > 0])) if pairs.any() else None


def auc_influence(histogram: np.ndarray) -> np.ndarray:
    """For two classes, both present: a value for a row of each class in each cell.

    The rows' mean of it is the AUC, and varies as the AUC does (DeLong et al. 1988).
    """
    counts = histogram.sum(axis=1, keepdims=True)
    shares = histogram / counts
    below = np.cumsum(shares, axis=1) - shares / 2
    placements = np.array([1 - below[1], below[0]])
    auc = shares[1] @ placements[1]
    return auc + (placements - auc) * counts.sum() / counts


def influence_by_row(influence: np.ndarray, log_p: np.ndarray, y: np.ndarray) -> np.ndarray:
    return influence[y, _cells(_log_odds(log_p[:, 1]), CELLS)]


def calibration_sums(chances: np.ndarray, y: np.ndarray) -> np.ndarray:
    """By tenths of the predicted chance: the cases, their chances, and those that came true."""
    labels = [1] if chances.shape[1] == 2 else np.arange(chances.shape[1])
    chances, came = chances[:, labels].ravel(), (y[:, None] == labels).ravel()
    tenths = np.minimum(np.nan_to_num(chances) * CALIBRATION_BINS, CALIBRATION_BINS - 1)
    tenths = tenths.astype(np.int64)
    return np.array([np.bincount(tenths, w, CALIBRATION_BINS) for w in (None, chances, came)])


def calibration(sums: np.ndarray) -> pd.DataFrame:
    kept = np.flatnonzero(sums[0].round())
    cases, predicted, observed = sums[:, kept]
    columns = {"from": kept / CALIBRATION_BINS, "cases": cases.round().astype(np.int64)}
    return pd.DataFrame(columns | {"predicted": predicted / cases, "observed": observed / cases})


def _log_odds(log_chance: np.ndarray) -> np.ndarray:
    return np.nan_to_num(log_chance - np.log(np.maximum(-np.expm1(log_chance), 1e-300)))


def _cells(log_odds: np.ndarray, bins: int) -> np.ndarray:
    return ((np.arctan(log_odds / ODDS_SCALE) / np.pi + 0.5) * (bins - 1)).astype(np.int64)


def _auc_by_client(
    score: np.ndarray, positive: np.ndarray, owners: np.ndarray, clients: int
) -> np.ndarray:
    """By Mann and Whitney's rank sum. NaN for a client with one class."""
    order = np.lexsort((score, owners))
    score, positive = score[order], positive[order]
    new_value = np.ones(len(score), bool)
    new_value[1:] = (score[1:] != score[:-1]) | (owners[1:] != owners[:-1])
    ties = np.cumsum(new_value) - 1
    sizes = np.bincount(owners, minlength=clients)
    midranks = np.flatnonzero(new_value) + (np.bincount(ties) + 1) / 2
    ranks = midranks[ties] - (np.cumsum(sizes) - sizes)[owners]
    positives = np.bincount(owners, positive, clients)
    pairs = positives * (sizes - positives)
    wins = np.bincount(owners, ranks * positive, clients) - positives * (positives + 1) / 2
    return wins / np.where(pairs, pairs, np.nan)


# -- Harrell's concordance: in how many pairs of rows the one with the higher risk fails first.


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
