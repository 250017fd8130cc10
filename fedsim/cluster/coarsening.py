"""The sums of scores that have many parts, made too coarse to show any one row."""

from typing import Any

import numpy as np

from fedsim.cluster.site import Site
from fedsim.data import random_groups
from fedsim.data.ranking import CALIBRATION_BINS

FEWEST_ROWS = 5  # in a bin
BINS = 128


def least_scored(site: Site) -> int:
    """The fewest rows behind any part of a score that the site sends."""
    return max(site.min_cell or 1, 1 if site.allow_rows else FEWEST_ROWS)


def coarse_scores(sums: dict[str, Any], least: int) -> dict[str, Any]:
    sums = dict(sums)
    if groups := random_groups.of(sums):
        # Which are joined follows from their sizes alone, and so is the same for every method.
        starts = _starts(groups["rows"][None], least)
        for name, totals in groups.items():
            sums[random_groups.PREFIX + name] = joined = np.zeros_like(totals)
            joined[starts] = np.add.reduceat(totals, starts)
    if "histograms" in sums:
        sums |= {"histograms": coarsened(sums["histograms"], least), "coarse": 1}
        sums["calibration"] = _coarse_calibration(sums["calibration"], least)
    return sums


def _coarse_calibration(bins: np.ndarray, least: int) -> np.ndarray:
    """Bins are joined until they have enough of both outcomes, and go where their mean lies."""
    cases, _, observed = bins
    joined = np.add.reduceat(bins, _starts(np.array([observed, cases - observed]), least), axis=1)
    places = np.nan_to_num(joined[1] / np.maximum(joined[0], 1)) * CALIBRATION_BINS
    places = places.clip(0, CALIBRATION_BINS - 1).astype(np.int64)
    return np.array([np.bincount(places, each, CALIBRATION_BINS) for each in joined])


def _starts(counts: np.ndarray, least: int) -> list[int]:
    """Of spans of neighbours that each have `least` in every row of `counts`, or else of one."""
    starts = [0]
    for cut in range(1, counts.shape[1]):
        sides = counts[:, starts[-1] : cut], counts[:, cut:]
        if all((side.sum(axis=1) >= least).all() for side in sides):
            starts.append(cut)
    return starts


def coarsened(histograms: np.ndarray, least: int = FEWEST_ROWS) -> np.ndarray:
    """Of the same shape, so that they still add up with other sites' fine ones."""
    return np.apply_along_axis(_coarsened, -1, histograms, least)


def _coarsened(counts: np.ndarray, least: int) -> np.ndarray:
    """Neighbouring rows go in groups, each counted in the middle of the wide bin of its mean."""
    cells = np.repeat(np.arange(len(counts)), counts)
    if len(cells) < least:
        return np.zeros_like(counts)
    groups = np.arange(len(cells)) * (len(cells) // least) // len(cells)
    width = len(counts) / BINS
    means = np.bincount(groups, cells) / np.bincount(groups)
    middles = ((means // width + 0.5) * width).astype(np.int64)
    return np.bincount(middles[groups], minlength=len(counts))
