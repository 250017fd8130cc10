"""Cox's partial likelihood, for the hazard h_j(t) exp η at client j, within which risk sets stay.

With η = Xβ + offset and w = exp η, the k-th of d events at one time (from k = 0) has the share
f = k/d by Efron's rule, or 0 by Breslow's. Over the rows at risk R, and the d events D:

    s = Σ_R w − f Σ_D w                 m = (Σ_R w x − f Σ_D w x) / s
    log-likelihood  Σ_events (η − log s)          gradient  Σ_events (x − m)
    information     Σ_rows e x xᵀ − Σ_events m mᵀ

A row's e is its expected number of events: w Σ 1/s over the events that it is at risk for, with
(1 − f)/s for its own ties.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from fedsim.stats.likelihood import Derivatives, Likelihood, Sample

Ties = Literal["efron", "breslow"]
TIED = np.sqrt(np.finfo(float).eps)  # closer times, or by this share, differ only by rounding
BAND = 200  # of η: within so much of a risk set's highest, w and 1/s keep all their digits


@dataclass
class PartialLikelihood(Likelihood):
    ties: Ties = "efron"

    intercept = False
    ratio = "hazard_ratio"

    def derivatives(self, theta: np.ndarray, rows: Sample) -> Derivatives:
        owners = np.repeat(np.arange(len(rows.sizes)), rows.sizes)
        order = np.lexsort((-rows.time, owners))  # so that a risk set is a running sum
        moment = moments(rows.time[order], owners)
        firsts = np.flatnonzero(np.diff(moment, prepend=-1))
        x, event = rows.x[order], rows.y[order] == 1
        # A shift within a client changes nothing in the formulas, and this one saves digits.
        x -= x[np.cumsum(rows.sizes) - rows.sizes][owners]
        eta = x @ theta + np.broadcast_to(rows.offset, len(x))[order]
        # Each risk set is weighed from about its own highest η, however far another's rows lie.
        highest = pd.Series(np.maximum.reduceat(eta, firsts)).groupby(owners[firsts]).cummax()
        level = BAND * np.round(highest.to_numpy() / BAND)
        eta -= level[moment]
        w = np.exp(eta)

        weighted = w[:, None] * np.column_stack([np.ones(len(w)), x])
        at_risk = _running_sums(np.add.reduceat(weighted, firsts), owners[firsts], level)
        failing = np.add.reduceat(weighted * event[:, None], firsts)
        at = moment[event]
        f = self._shares(at)
        sums = at_risk[at] - f[:, None] * failing[at]
        s, m = sums[:, 0], sums[:, 1:] / sums[:, :1]

        hazard, spared = (np.bincount(at, part / s, len(firsts)) for part in (1, f))
        cumulative = _running_sums(hazard[::-1, None], owners[firsts][::-1], -level[::-1])
        expected = w * (cumulative[::-1, 0][moment] - event * spared[moment])

        value = np.sum(eta[event] - np.log(s))
        gradient = np.sum(x[event] - m, axis=0)
        return value, gradient, x.T @ (expected[:, None] * x) - m.T @ m

    def predict(self, theta: np.ndarray, rows: Sample) -> np.ndarray:
        """The relative hazard."""
        return np.exp(rows.linear(theta))

    def _shares(self, at: np.ndarray) -> np.ndarray:
        """f, for events at these moments, which are in order."""
        if self.ties == "breslow":
            return np.zeros(len(at))
        k = np.arange(len(at)) - np.searchsorted(at, at)
        return k / np.bincount(at)[at]


def moments(times: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """For each client's times in descending order: a number from 0 that tied rows share."""
    gaps, is_next_client = -np.diff(times), np.diff(owners) != 0
    distinct = np.r_[True, is_next_client | (gaps > 0)]
    size = np.bincount(owners, np.abs(times) * distinct) / np.bincount(owners, distinct).clip(1)
    return np.r_[0, np.cumsum(is_next_client | (gaps > TIED * np.maximum(size, 1)[owners[1:]]))]


def _running_sums(values: np.ndarray, owners: np.ndarray, level: np.ndarray) -> np.ndarray:
    """Each client's own, of values in units of exp(level), which never falls within a client.

    Differences of one long running sum would lose the small ones.
    """
    is_next_client, rises = np.diff(owners) != 0, np.diff(level) != 0
    bands = np.r_[0, np.cumsum(is_next_client | rises)]
    sums = pd.DataFrame(values).groupby(bands, sort=False).cumsum().to_numpy(copy=True)
    for last in np.flatnonzero(rises & ~is_next_client):
        end = np.searchsorted(bands, bands[last + 1], "right")
        sums[last + 1 : end] += sums[last] * np.exp(level[last] - level[last + 1])
    return sums
