"""Correlated noise (Kalinin, McKenna, Upadhyay, Lampert 2025).

Training with m ← βm + g, θ ← αθ − lr·m is the workload A(z) = 1 / ((1 − αz)(1 − βz)). A mechanism
releases C g + z, so that the noise on g is q * z with q = 1/C. All the matrices are lower
triangular and Toeplitz, so each is its first column, taken as a power series.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import optimize, signal

MECHANISMS = ("gaussian", "bsr", "bisr", "band_inv_mf")
MOST_STEPS = 1_000_000
MOST_OPTIMISED_BANDS = 1024


@dataclass(frozen=True)
class Workload:
    steps: int
    participations: int  # at most
    separation: int  # in steps between them, at least
    decay: float = 1.0  # α
    momentum: float = 0.0  # β

    def apply(self, series: np.ndarray) -> np.ndarray:
        """A times the series."""
        decayed = signal.lfilter([1], [1, -self.decay], series)
        return signal.lfilter([1], [1, -self.momentum], decayed)

    def power(self, exponent: float, terms: int) -> np.ndarray:
        """The first terms of A to a power."""
        j = np.arange(1, terms)
        binomial = np.r_[1, np.cumprod((j - 1 + exponent) / j)]
        first, second = (
            binomial * rate ** np.arange(terms) for rate in (self.decay, self.momentum)
        )
        series = signal.convolve(first, second)[:terms] if self.momentum else first
        series[0] = 1  # exactly, also where a long convolution went through an FFT
        return series

    def worst_pattern(self, column: np.ndarray) -> np.ndarray:
        """The sum of a column shifted down by 0, b, ..., (k − 1) b."""
        separation = min(self.separation, self.steps)
        blocks = np.pad(column, (0, -len(column) % separation)).reshape(-1, separation)
        sums = blocks.cumsum(axis=0)
        sums[self.participations :] -= sums[: -self.participations].copy()
        return sums.ravel()[: len(column)]

    def error(self, noise: np.ndarray) -> float:
        """‖A q‖_F / √n."""
        return float(np.sqrt(self.rows_reached @ self.apply(noise) ** 2))

    @cached_property
    def rows_reached(self) -> np.ndarray:
        return np.arange(self.steps, 0, -1) / self.steps


@dataclass(frozen=True)
class Factorisation:
    workload: Workload
    band: np.ndarray  # of q; or if recursive, of C
    recursive: bool = False

    @cached_property
    def strategy(self) -> np.ndarray:
        """C's first column."""
        return self._series(inverted=not self.recursive)

    @cached_property
    def noise(self) -> np.ndarray:
        """q."""
        return self._series(inverted=self.recursive)

    @cached_property
    def sensitivity(self) -> float:
        """Exact if C's column is non-negative and non-increasing, and else an upper bound."""
        return float(np.linalg.norm(self.workload.worst_pattern(_majorant(self.strategy))))

    @cached_property
    def rmse(self) -> float:
        """Of the iterates, at σ = 1."""
        return self.sensitivity * self.workload.error(self.noise)

    def _series(self, inverted: bool) -> np.ndarray:
        steps = self.workload.steps
        return (
            _inverse(self.band, steps)
            if inverted
            else np.pad(self.band, (0, steps - len(self.band)))
        )


def factorise(mechanism: str, workload: Workload, bands: int) -> Factorisation:
    bands = 1 if mechanism == "gaussian" else min(bands, workload.steps)
    if mechanism == "bsr":
        return Factorisation(workload, workload.power(0.5, bands), recursive=True)
    bisr = Factorisation(workload, workload.power(-0.5, bands))
    return _optimised(bisr) if mechanism == "band_inv_mf" and bands > 1 else bisr


def lowest_error(mechanism: str, workload: Workload, most_bands: int) -> Factorisation:
    """The best number of bands: from a coarse grid, and then ever finer ones around the best."""
    most = min(most_bands, workload.steps)
    if mechanism == "band_inv_mf":
        # More bands can only help it, but past BISR's best they hardly do.
        bands = max(16, len(lowest_error("bisr", workload, most).band))
        return factorise(mechanism, workload, min(bands, most, MOST_OPTIMISED_BANDS))
    errors: dict[int, float] = {}
    low, high = 1, most
    while grid := sorted(
        set(np.geomspace(low, high, 12).round().astype(int).tolist()) - set(errors)
    ):
        errors |= {bands: factorise(mechanism, workload, bands).rmse for bands in grid}
        best = min(sorted(errors), key=errors.__getitem__)
        low = max((bands for bands in errors if bands < best), default=best)
        high = min((bands for bands in errors if bands > best), default=best)
    return factorise(mechanism, workload, best)


def _majorant(column: np.ndarray) -> np.ndarray:
    """The smallest non-increasing sequence above |column|."""
    return np.maximum.accumulate(np.abs(column)[::-1])[::-1]


def _inverse(band: np.ndarray, terms: int) -> np.ndarray:
    """1/band, by Newton's iteration, which doubles the number of right terms each time."""
    inverse = np.array([1 / band[0]])
    while len(inverse) < terms:
        known, wanted = len(inverse), min(2 * len(inverse), terms)
        excess = np.pad(signal.convolve(band[:wanted], inverse), (0, wanted))[known:wanted]
        inverse = np.r_[inverse, -signal.convolve(inverse, excess)[: wanted - known]]
    return inverse


def _optimised(start: Factorisation) -> Factorisation:
    """BandInvMF: L-BFGS on the logarithm of the RMSE."""
    # In terms of the band's running sums, on which the error depends about evenly.
    scale = 0.01 / np.sqrt(len(start.band))

    def band(point: np.ndarray) -> np.ndarray:
        return start.band + np.diff(np.r_[0, 0, scale * point])

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        with np.errstate(all="ignore"):
            value, gradient = _log_rmse(Factorisation(start.workload, band(point)))
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            return 1e3, np.zeros_like(point)  # C blew up: the line search must step back
        return value, -scale * np.diff(np.r_[gradient[1:], 0])

    iterations = int(np.clip(4_000_000 // start.workload.steps, 30, 1000))
    options = {"maxiter": iterations, "maxfun": 2 * iterations, "ftol": 1e-10, "maxls": 40}
    result = optimize.minimize(
        objective, np.zeros(len(start.band) - 1), jac=True, method="L-BFGS-B", options=options
    )
    return min(start, Factorisation(start.workload, band(result.x)), key=lambda f: f.rmse)


def _log_rmse(factors: Factorisation) -> tuple[float, np.ndarray]:
    """With its gradient in q. A Toeplitz matrix's transpose is the same filter, run backwards."""
    workload, column, bands = factors.workload, factors.strategy, len(factors.band)
    if not np.isfinite(column).all():
        return np.inf, np.zeros(bands)
    errors = workload.apply(factors.noise)
    squared_error = workload.rows_reached @ errors**2
    from_error = workload.apply((workload.rows_reached * errors)[::-1])[::-1] / squared_error

    majorant = _majorant(column)
    pattern = workload.worst_pattern(majorant)
    to_majorant = workload.worst_pattern(pattern[::-1])[::-1] / (pattern @ pattern)
    peaks = np.flatnonzero(majorant == np.abs(column))
    nearest_peak = peaks[np.searchsorted(peaks, np.arange(len(column)))]
    to_column = np.bincount(nearest_peak, to_majorant, len(column)) * np.sign(column)
    squared = signal.convolve(column, column)[: len(column)]  # dC = −C² dq
    from_sensitivity = -signal.convolve(squared, to_column[::-1])[: len(column)][::-1]
    value = np.log(squared_error * (pattern @ pattern)) / 2
    return float(value), (from_error + from_sensitivity)[:bands]
