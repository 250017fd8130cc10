"""Histograms of scores, made too coarse to show any one row."""

import numpy as np

FEWEST_ROWS = 5  # in a bin
BINS = 128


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
