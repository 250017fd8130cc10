"""Cox's partial likelihood, for the hazard h_j(t) exp η at client j, within which risk sets stay.

With η = Xβ + offset and w = exp η, the k-th of d events at one time (from k = 0) has the share
f = k/d by Efron's rule, or 0 by Breslow's. Over the rows at risk R, and the d events D:

    s = Σ_R w − f Σ_D w                 m = (Σ_R w x − f Σ_D w x) / s
    log-likelihood  Σ_events (η − log s)          gradient  Σ_events (x − m)
    information     Σ_rows e x xᵀ − Σ_events m mᵀ

A row's e is its expected number of events: w Σ 1/s over the events that it is at risk for, with
(1 − f)/s for its own ties. A row that enters late is taken out of the earlier risk sets by a copy
with the weight −w at its entry. Case weights multiply w, and tied events share their mean one.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from fedsim.stats.likelihood import Derivatives, Sample, Scored, summed_by

Ties = Literal["efron", "breslow"]
TIED = np.sqrt(np.finfo(float).eps)  # closer times, or by this share, differ only by rounding
BAND = 200  # of η: within so much of a risk set's highest, w and 1/s keep all their digits


@dataclass
class PartialLikelihood(Scored):
    ties: Ties = "efron"

    intercept = False
    ratio = "hazard_ratio"

    def derivatives(self, theta: np.ndarray, rows: Sample) -> Derivatives:
        sets = RiskSets(theta, rows, self.ties)
        return sets.value, sets.gradient(), sets.information()

    def scores(self, theta: np.ndarray, rows: Sample) -> np.ndarray:
        return RiskSets(theta, rows, self.ties).scores()

    def predict(self, theta: np.ndarray, rows: Sample) -> np.ndarray:
        """The relative hazard."""
        return np.exp(rows.linear(theta))


class Timeline:
    """Each stratum's exits and entries, the latest first, so that a risk set is a running sum."""

    def __init__(self, rows: Sample) -> None:
        count, strata = len(rows.y), np.repeat(np.arange(len(rows.sizes)), rows.sizes)
        time = rows.time if rows.entry is None else np.r_[rows.time, rows.entry]
        order = np.lexsort((-time, np.resize(strata, len(time))))
        self.row, self.sign = order % count, np.where(order < count, 1, -1)
        self.time, self.stratum = time[order], strata[self.row]
        self.event = (rows.y[self.row] == 1) & (self.sign > 0)
        self.moment = moments(self.time, self.stratum)
        self.firsts = np.flatnonzero(np.diff(self.moment, prepend=-1))  # of each moment

    def by_moment(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.firsts)

    def at_risk(self, values: np.ndarray, level: np.ndarray | None = None) -> np.ndarray:
        """For each moment, the sums of those columns over its risk set."""
        level = np.zeros(len(self.firsts)) if level is None else level
        signed = self.by_moment(self.sign[:, None] * values)
        return _running_sums(signed, self.stratum[self.firsts], level)


class RiskSets(Timeline):
    """`g` has a factor for each event, such as its time in the test of proportional hazards."""

    def __init__(self, theta: np.ndarray, rows: Sample, ties: Ties) -> None:
        super().__init__(rows)
        event, moment, x = self.event, self.moment, rows.x[self.row]
        # A shift within a stratum changes nothing in the formulas, and this one saves digits.
        self.origin = x[np.searchsorted(self.stratum, self.stratum)]
        self.x = x - self.origin
        eta = self.x @ theta + np.broadcast_to(rows.offset, len(rows.y))[self.row]
        # Each risk set is weighed from about its own highest η, however far another's rows lie.
        highest = pd.Series(np.maximum.reduceat(eta, self.firsts))
        highest = highest.groupby(self.stratum[self.firsts]).cummax()
        self.level = BAND * np.round(highest.to_numpy() / BAND)
        eta -= self.level[moment]
        self.risk, self.case = np.exp(eta), np.broadcast_to(rows.weights, len(rows.y))[self.row]

        weighted = (self.case * self.risk)[:, None] * np.column_stack([np.ones(len(x)), self.x])
        self.at = at = moment[event]
        self.tied = np.bincount(at)[at]
        self.f = (np.arange(len(at)) - np.searchsorted(at, at)) / self.tied * (ties == "efron")
        failing = self.by_moment(weighted * event[:, None])
        sums = self.at_risk(weighted, self.level)[at] - self.f[:, None] * failing[at]
        self.s, self.m = sums[:, 0], sums[:, 1:] / sums[:, :1]
        self.share = np.bincount(at, self.case[event])[at] / self.tied
        self.value = self.case[event] @ eta[event] - self.share @ np.log(self.s)

    def gradient(self, g: np.ndarray | float = 1.0) -> np.ndarray:
        return (g * self.case[self.event]) @ self.x[self.event] - (g * self.share) @ self.m

    def information(self, g: np.ndarray | float = 1.0) -> np.ndarray:
        expected = self.case[:, None] * self._exposed((g * self.share / self.s)[:, None])
        return self.x.T @ (expected * self.x) - self.m.T @ ((g * self.share)[:, None] * self.m)

    def scores(self, g: np.ndarray | float = 1.0) -> np.ndarray:
        """The score residuals, in the order of the rows."""
        hazard = (g * self.share / self.s)[:, None]
        scores = self._exposed(hazard * self.m) - self.x * self._exposed(hazard)
        means = self._of_moments(self.m / self.tied[:, None])
        scores[self.event] += np.reshape(g, (-1, 1)) * (self.x[self.event] - means[self.at])
        return summed_by(self.row, scores)

    def _of_moments(self, terms: np.ndarray) -> np.ndarray:
        sums = np.zeros((len(self.firsts), terms.shape[1]))
        np.add.at(sums, self.at, terms)
        return sums

    def _exposed(self, terms: np.ndarray) -> np.ndarray:
        """Each row's exp η, times the sum of the terms of the events that it is at risk for."""
        whole, spared = (self._of_moments(each) for each in (terms, terms * self.f[:, None]))
        running = _running_sums(whole[::-1], self.stratum[self.firsts][::-1], -self.level[::-1])
        total = running[::-1][self.moment] - self.event[:, None] * spared[self.moment]
        return (self.sign * self.risk)[:, None] * total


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
