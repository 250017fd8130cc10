"""Counts with the mean μ = exp η and the variance μ + μ²/θ. With p = μ/(θ + μ):

    log P(y) = log Γ(y + θ) − log Γ(θ) − log y! + θ log(1 − p) + y log p

The last parameter is log θ. As in R's glm.nb, the errors take θ as known.
"""

from typing import Any

import numpy as np
import scipy  # it loads `special` on first use

from fedsim.data.schema import Schema
from fedsim.stats.likelihood import Derivatives, Sample, Scored

LOG_THETA = "log_theta"
LARGEST = 14.0  # of log θ, at which the counts are Poisson's for all purposes


class NegativeBinomial(Scored):
    ratio = "rate_ratio"
    longest_step = 2.0

    def start(self, schema: Schema) -> dict[str, float]:
        return {LOG_THETA: 0.0}

    def derivatives(self, theta: np.ndarray, rows: Sample) -> Derivatives:
        special, y, (size, odds) = scipy.special, rows.y, _size_and_odds(theta, rows)
        ways = -special.betaln(y + 1, size) - np.log(y + size)
        value = rows.total(ways + size * special.log_expit(-odds) + y * special.log_expit(odds))

        p, scores = special.expit(odds), self.scores(theta, rows)
        by_eta = (y + size) * p * special.expit(-odds)
        bend = size**2 * (special.polygamma(1, size) - special.polygamma(1, y + size))
        by_size = bend + by_eta - scores[:, -1] - y * (1 - p) - size * p
        curvature = np.pad(rows.squares(rows.x, by_eta), (0, 1))
        if theta[-1] < LARGEST:
            cross = rows.total(rows.x * (size * p - by_eta)[:, None])
            curvature[-1, :-1] = curvature[:-1, -1] = cross
            curvature[-1, -1] = rows.total(by_size)
        else:
            curvature[-1, -1] = 1
        return value, rows.total(scores), curvature

    def scores(self, theta: np.ndarray, rows: Sample) -> np.ndarray:
        special, y, (size, odds) = scipy.special, rows.y, _size_and_odds(theta, rows)
        by_eta = y * special.expit(-odds) - size * special.expit(odds)
        rise = special.digamma(y + size) - special.digamma(size) + special.log_expit(-odds)
        by_size = (size * rise - by_eta) * (theta[-1] < LARGEST)
        return np.column_stack([rows.x * by_eta[:, None], by_size])

    def information(self, theta: np.ndarray, rows: Sample) -> np.ndarray:
        size, odds = _size_and_odds(theta, rows)
        expected = np.pad(rows.squares(rows.x, size * scipy.special.expit(odds)), (0, 1))
        expected[-1, -1] = self.derivatives(theta, rows)[2][-1, -1]
        return expected

    def measures(self, theta: np.ndarray, rows: Sample) -> dict[str, Any]:
        y, size, mean = rows.y, np.exp(min(theta[-1], LARGEST)), self.predict(theta, rows)
        halves = scipy.special.rel_entr(y, mean) - (y + size) * np.log1p((y - mean) / (mean + size))
        return {"deviance": 2 * rows.total(halves)}

    def predict(self, theta: np.ndarray, rows: Sample) -> np.ndarray:
        return np.exp(rows.linear(theta))


def _size_and_odds(theta: np.ndarray, rows: Sample) -> tuple[float, np.ndarray]:
    """θ, and the log-odds of p."""
    log_size = min(theta[-1], LARGEST)
    return np.exp(log_size), rows.linear(theta) - log_size
