"""A meta-analysis: a client's fit to its own rows, and the pooling of one term's estimates.

Estimates y_j with the variances v_j are pooled with the weights 1/(v_j + τ²), as by metafor's rma.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy  # it loads `special` and `optimize` on first use

from fedsim.stats.categories import Ordinal
from fedsim.stats.families import Gaussian, QuasiPoisson
from fedsim.stats.fit import UPPER
from fedsim.stats.likelihood import Derivatives, Layout, Likelihood, Sample, Scored, summed_by
from fedsim.stats.moments import COLLINEAR

Pooling = Literal["reml", "dersimonian_laird", "fixed"]
MOST_STEPS = 60
FADED = 1e-7  # of one row's information at the start, which is less than any event gives


@dataclass
class Summed(Scored):
    """A likelihood `by_row`, with its intercept as a column of ones."""

    rowwise: Likelihood

    longest_step = 2.0

    def derivatives(self, theta: np.ndarray, rows: Sample) -> Derivatives:
        value, slope, curvature = self.rowwise.derivatives(theta, rows)
        return rows.total(value), rows.x.T @ (rows.weights * slope), rows.squares(rows.x, curvature)

    def scores(self, theta: np.ndarray, rows: Sample) -> np.ndarray:
        return rows.x * self.rowwise.derivatives(theta, rows)[1][:, None]

    def predict(self, theta: np.ndarray, rows: Sample) -> np.ndarray:
        return self.rowwise.predict(theta, rows)

    def dispersion(self, theta: np.ndarray, rows: Sample, freedom: float) -> float:
        if not isinstance(self.rowwise, Gaussian | QuasiPoisson):
            return 1.0
        _, slope, curvature = self.rowwise.derivatives(theta, rows)
        pearson = float(rows.total(slope**2 / np.maximum(curvature, 1e-300)))
        return pearson / freedom if freedom > 0 and pearson > 1e-20 else np.nan


def summed(likelihood: Likelihood) -> Likelihood:
    """As a client fits it alone."""
    if type(likelihood) is Ordinal:
        return Ordinal(is_alone=True)
    return Summed(likelihood) if likelihood.by_row else likelihood


@dataclass
class OwnFit:
    likelihood: Likelihood
    layout: Layout
    start: np.ndarray

    def of(
        self, rows: Sample, count: float, is_robust: bool, people: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The terms' estimates and variances. NaN is where the rows don't determine one.

        `count` is the number of rows that they stand for.
        """
        likelihood, change, unit = self.likelihood, self.layout.change, np.mean(rows.weights)
        at_start = likelihood.derivatives(self.start, rows)[2]
        values, vectors = np.linalg.eigh(at_start)
        real = np.abs(values) > COLLINEAR * max(np.abs(values).max(), 1e-3 * len(rows.y) * unit)
        basis, null = vectors[:, real], vectors[:, ~real]
        theta, step, curvature = self._maximum(rows, basis)
        if isinstance(likelihood, Scored):
            curvature = likelihood.information(theta, rows)
        lever = change @ _inverse(curvature, basis)
        meat = curvature
        if is_robust and isinstance(likelihood, Scored):
            scores = likelihood.scores(theta, rows) * np.reshape(rows.weights, (-1, 1))
            scores = summed_by(people, scores)
            meat = scores.T @ scores if len(scores) > real.sum() else np.nan * meat
        elif isinstance(likelihood, Summed):
            meat = meat * likelihood.dispersion(theta, rows, count - real.sum())
        variances = np.vecdot(lever @ meat, lever)
        # Without its reference level, a client's other levels mean something else than elsewhere.
        sizes = np.linalg.norm(change, axis=1)
        is_unknown = np.linalg.norm(change @ null, axis=1) > 1e-6 * sizes
        is_unknown |= (np.abs(change @ step) > 1e-3 * sizes) | ~(variances > 0)  # or it is infinite
        # Where another term is infinite, all the rows that inform this one may be certain.
        usual = np.vecdot(change @ _inverse(at_start, basis), change) * max(values.max(), unit)
        is_unknown |= np.vecdot(lever, change) * unit * FADED > usual
        return np.where(is_unknown, np.nan, change @ theta), np.where(is_unknown, np.nan, variances)

    def _maximum(self, rows: Sample, basis: np.ndarray) -> tuple[np.ndarray, ...]:
        """θ, the step that Newton's method would take next, and the curvature."""
        theta, longest = self.start, self.likelihood.longest_step or np.inf
        if isinstance(self.likelihood, Summed) and isinstance(self.likelihood.rowwise, Gaussian):
            longest = np.inf
        value, gradient, curvature = self.likelihood.derivatives(theta, rows)
        unit = np.mean(rows.weights)
        for _ in range(MOST_STEPS):
            step = _inverse(curvature, basis) @ gradient
            if not gradient @ step > 1e-10 * unit:
                break
            width = rows.x.shape[1]
            length = max(np.sqrt(np.mean(np.square(rows.x @ step[:width]))), *abs(step[width:]), 0)
            for share in min(1, longest / length) * 0.5 ** np.arange(30):
                found = self.likelihood.derivatives(theta + share * step, rows)
                if found[0] > value - 1e-9 * unit:
                    theta, (value, gradient, curvature) = theta + share * step, found
                    break
        theta = theta + step
        return theta, step, self.likelihood.derivatives(theta, rows)[2]


def _inverse(curvature: np.ndarray, basis: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(np.nan_to_num(basis.T @ curvature @ basis))
    vectors, values = basis @ vectors, np.abs(values)
    return vectors / np.maximum(values, 1e-15 * values.max(initial=1)) @ vectors.T


def pooled(y: np.ndarray, v: np.ndarray, how: Pooling, knapp_hartung: bool) -> dict[str, float]:
    """Of two estimates or more. I² is the share of their variance that is no chance."""
    w, degrees, special = 1 / v, len(y) - 1, scipy.special
    q = w @ np.square(y - np.average(y, weights=w))
    typical = degrees / (w.sum() - w @ w / w.sum())  # of the variances
    by_moments = max(0, q / degrees - 1) * typical
    between = _reml(y, v) if how == "reml" else by_moments
    i2 = between / (between + typical)
    if how == "fixed":
        between = 0.0

    w = 1 / (v + between)
    estimate, variance = np.average(y, weights=w), 1 / w.sum()
    quantile = special.ndtri(UPPER)
    if knapp_hartung:
        variance *= w @ np.square(y - estimate) / degrees
        quantile = special.stdtrit(degrees, UPPER)
    reach = np.nan if how == "fixed" else quantile * np.sqrt(variance + between)
    return {
        "estimate": estimate,
        "variance": variance,
        "tau2": between,
        "i2": i2,
        "q": q,
        "q_p_value": special.chdtrc(degrees, q),
        "prediction_low": estimate - reach,
        "prediction_high": estimate + reach,
    }


def _reml(y: np.ndarray, v: np.ndarray) -> float:
    """τ². The restricted likelihood can have two peaks, so a grid finds the higher."""

    def loss(between: float) -> float:
        w = 1 / (v + between)
        return w @ np.square(y - np.average(y, weights=w)) - np.log(w).sum() + np.log(w.sum())

    grid = np.r_[0, np.geomspace(v.min() * 1e-4, v.min() + 4 * np.ptp(y) ** 2, 80)]
    best = int(np.argmin([*map(loss, grid)]))
    low, high = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    found = scipy.optimize.minimize_scalar(loss, bounds=(low, high), options={"xatol": high * 1e-9})
    return float(found.x) if found.fun < loss(0) else 0.0
