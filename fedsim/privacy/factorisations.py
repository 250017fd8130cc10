"""Correlated noise (Kalinin, McKenna, Upadhyay, Lampert 2025).

Training with m ← βm + g, θ ← αθ − lr·m is the workload A(z) = 1 / ((1 − αz)(1 − βz)). A mechanism
releases C g + z, so that the noise on g is q * z with q = 1/C. All the matrices are lower
triangular and Toeplitz, so each is its first column, taken as a power series.
"""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import optimize, signal, special

MECHANISMS = ("gaussian", "bsr", "bisr", "band_inv_mf", "band_mf", "blt")
BANDED = ("gaussian", "bsr", "band_mf")  # those whose C has only `bands` diagonals
MOST_STEPS = 1_000_000
MOST_OPTIMISED_BANDS = 1024
MOST_BUFFERS = 4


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
    # A BLT's pairs (θ, φ), with C = Π (1 − φz) / (1 − θz). Its band is then only the start of C.
    buffers: Sequence[Sequence[float]] = ()

    @property
    def disjoint(self) -> bool:
        """Whether no two columns of one unit overlap."""
        short = self.recursive and not self.buffers and len(self.band) <= self.workload.separation
        return short or self.workload.participations == 1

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
        """Exact if C's columns are disjoint, or non-negative and non-increasing. Else a bound."""
        return float(np.linalg.norm(self.workload.worst_pattern(self.envelope)))

    @cached_property
    def envelope(self) -> np.ndarray:
        return np.abs(self.strategy) if self.disjoint else _majorant(self.strategy)

    @cached_property
    def rmse(self) -> float:
        """Of the iterates, at σ = 1."""
        return self.sensitivity * self.workload.error(self.noise)

    def _series(self, inverted: bool) -> np.ndarray:
        steps = self.workload.steps
        if self.buffers:
            return _blt_series(np.array(self.buffers)[:, :: -1 if inverted else 1], steps)
        return (
            _inverse(self.band, steps)
            if inverted
            else np.pad(self.band, (0, steps - len(self.band)))
        )


def factorise(mechanism: str, workload: Workload, bands: int) -> Factorisation:
    bands = 1 if mechanism == "gaussian" else min(bands, workload.steps)
    if mechanism == "bsr":
        return Factorisation(workload, workload.power(0.5, bands), recursive=True)
    if mechanism == "band_mf":
        return _band_mf(workload, bands)
    if mechanism == "blt" and bands > 1:
        return _blt(workload, min(bands - 1, MOST_BUFFERS))
    bisr = Factorisation(workload, workload.power(-0.5, bands))
    return _optimised(bisr) if mechanism == "band_inv_mf" and bands > 1 else bisr


def lowest_error(mechanism: str, workload: Workload, most_bands: int) -> Factorisation:
    """With the best number of bands."""
    most = min(most_bands, workload.steps)
    if mechanism == "blt":
        return factorise(mechanism, workload, most)
    if mechanism == "band_mf":  # more bands only help it, until a unit's columns overlap
        apart = workload.separation if workload.participations > 1 else most
        return factorise(mechanism, workload, min(most, apart))
    if mechanism == "band_inv_mf":
        # More bands can only help it, but past BISR's best they hardly do.
        bands = max(16, len(lowest_error("bisr", workload, most).band))
        return factorise(mechanism, workload, min(bands, most, MOST_OPTIMISED_BANDS))
    best = best_bands(lambda bands: factorise(mechanism, workload, bands).rmse, most)
    return factorise(mechanism, workload, best)


def best_bands(error: Callable[[int], float], most: int) -> int:
    """From a coarse grid, and then ever finer ones around the best."""
    errors: dict[int, float] = {}
    low, high = 1, most
    while grid := sorted(
        set(np.geomspace(low, high, 12).round().astype(int).tolist()) - set(errors)
    ):
        errors |= {bands: error(bands) for bands in grid}
        best = min(sorted(errors), key=errors.__getitem__)
        low = max((bands for bands in errors if bands < best), default=best)
        high = min((bands for bands in errors if bands > best), default=best)
    return best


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
        value, gradient = _log_rmse(Factorisation(start.workload, band(point)))
        return value, -scale * np.diff(np.r_[gradient[1:], 0])

    best = _minimum(objective, np.zeros(len(start.band) - 1), start.workload.steps)
    return _best(start, Factorisation(start.workload, band(best)))


def _band_mf(workload: Workload, bands: int) -> Factorisation:
    """Toeplitz Band-MF (McKenna, arXiv 2405.15913): C's band, optimised from BSR's."""
    start = factorise("bsr", workload, bands)
    if bands == 1:
        return start
    if not start.disjoint:  # the best band that doesn't overlap may be the better start
        narrow = np.pad(_band_mf(workload, workload.separation).band, (0, bands))[:bands]
        start = _best(start, Factorisation(workload, narrow, recursive=True))

    def factors(point: np.ndarray) -> Factorisation:
        return Factorisation(workload, start.band + np.r_[0, 0.05 * point], recursive=True)

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = _log_rmse_in_strategy(factors(point))
        return value, 0.05 * gradient[1:bands]

    return _best(start, factors(_minimum(objective, np.zeros(bands - 1), workload.steps)))


def _blt(workload: Workload, buffers: int) -> Factorisation:
    """Buffered linear Toeplitz (McMahan, Xu and Zhang, arXiv 2408.08868), optimised in logits."""

    def factors(point: np.ndarray) -> Factorisation:
        pairs = special.expit(np.clip(point, -30, 30)).reshape(-1, 2)
        return Factorisation(workload, _blt_series(pairs, buffers + 1), True, pairs.tolist())

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        tried = factors(point)
        value, gradient = _log_rmse_in_strategy(tried)
        rates = np.ravel(tried.buffers)
        # dC/dθ = zC / (1 − θz), and likewise for φ, with the other sign.
        slopes = [gradient @ signal.lfilter([0, 1], [1, -rate], tried.strategy) for rate in rates]
        return value, np.array(slopes) * np.resize([1, -1], len(rates)) * rates * (1 - rates)

    span = workload.separation if workload.participations > 1 else workload.steps
    logits = special.logit(1 - np.geomspace(1 / max(3, min(span, workload.steps)), 0.5, buffers))
    start = np.column_stack([logits, logits - 1]).ravel()
    found = factors(_minimum(objective, start, workload.steps))
    return _best(factorise("gaussian", workload, 1), found)


def _blt_series(pairs: np.ndarray, terms: int) -> np.ndarray:
    # Not from an exact zero: a decay towards it would end in subnormal numbers, which are slow.
    series = np.r_[1, np.full(terms - 1, 1e-100)]
    for pole, zero in pairs:
        series = series + signal.lfilter([0, pole - zero], [1, -pole], series)
    return series


def _best(*candidates: Factorisation) -> Factorisation:
    return min(candidates, key=lambda factors: factors.rmse)


def _minimum(
    objective: Callable[[np.ndarray], tuple[float, np.ndarray]], start: np.ndarray, steps: int
) -> np.ndarray:
    def guarded(point: np.ndarray) -> tuple[float, np.ndarray]:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            value, gradient = objective(point)
        if not (np.isfinite(value) and np.isfinite(gradient).all()):
            return 1e3, np.zeros_like(point)  # C blew up: the line search must step back
        return value, gradient

    iterations = int(np.clip(4_000_000 // steps, 30, 1000))
    options = {"maxiter": iterations, "maxfun": 2 * iterations, "ftol": 1e-10, "maxls": 40}
    return optimize.minimize(guarded, start, jac=True, method="L-BFGS-B", options=options).x


def _log_rmse(factors: Factorisation) -> tuple[float, np.ndarray]:
    """With its gradient in q."""
    if not np.isfinite(factors.strategy).all():
        return np.inf, np.zeros(len(factors.band))
    value, in_noise, in_strategy = _log_rmse_parts(factors)
    return value, (in_noise + _through_inverse(in_strategy, factors.strategy))[: len(factors.band)]


def _log_rmse_in_strategy(factors: Factorisation) -> tuple[float, np.ndarray]:
    """With its gradient in C's column."""
    value, in_noise, in_strategy = _log_rmse_parts(factors)
    return value, in_strategy + _through_inverse(in_noise, factors.noise)


def _log_rmse_parts(factors: Factorisation) -> tuple[float, np.ndarray, np.ndarray]:
    """With the error's gradient in q, and the sensitivity's in C.

    A Toeplitz matrix's transpose is the same filter, run backwards.
    """
    workload, column, envelope = factors.workload, factors.strategy, factors.envelope
    errors = workload.apply(factors.noise)
    squared_error = workload.rows_reached @ errors**2
    from_error = workload.apply((workload.rows_reached * errors)[::-1])[::-1] / squared_error

    pattern = workload.worst_pattern(envelope)
    to_envelope = workload.worst_pattern(pattern[::-1])[::-1] / (pattern @ pattern)
    peaks = np.flatnonzero(envelope == np.abs(column))
    nearest_peak = peaks[np.searchsorted(peaks, np.arange(len(column)))]
    to_column = np.bincount(nearest_peak, to_envelope, len(column)) * np.sign(column)
    return float(np.log(squared_error * (pattern @ pattern)) / 2), from_error, to_column


def _through_inverse(gradient: np.ndarray, series: np.ndarray) -> np.ndarray:
    """From a gradient in a series to that in its inverse, as dC = −C² dq."""
    squared = signal.convolve(series, series)[: len(series)]
    return -signal.convolve(squared, gradient[::-1])[: len(series)][::-1]
