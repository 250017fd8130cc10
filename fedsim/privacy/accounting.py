"""The (ε, δ) of Gaussian noise, by itself and amplified by each kind of secret sampling."""

import warnings
from collections.abc import Callable, Iterator

import numpy as np
from scipy import fft, stats
from scipy.special import log_ndtr, rel_entr

from fedsim.base import randomness
from fedsim.privacy.factorisations import Factorisation

# -- The exact (ε, δ) curve of the Gaussian mechanism with sensitivity 1 (Balle and Wang 2018).


def delta(epsilon: float, sigma: float) -> float:
    first = log_ndtr(1 / (2 * sigma) - epsilon * sigma)
    second = epsilon + log_ndtr(-1 / (2 * sigma) - epsilon * sigma)
    return float(-np.exp(first) * np.expm1(min(second - first, 0)))


def gaussian_sigma(epsilon: float, target_delta: float) -> float:
    """The least noise that gives (ε, δ), rounded up."""
    return least(lambda noise: delta(epsilon, noise) <= target_delta, 1e-4, 1e8)


def gaussian_epsilon(noise: float, target_delta: float) -> float:
    """The least ε at this noise, rounded up."""
    if delta(0, noise) <= target_delta:
        return 0.0
    return least(lambda value: delta(value, noise) <= target_delta, 1e-12, 1e12)


def least(
    enough: Callable[[float], bool], low: float, high: float, precision: float = 1e-12
) -> float:
    """By bisection. The answer is `high`, or a value at which `enough` was seen to hold."""
    while high > low * (1 + precision):
        middle = float(np.sqrt(low * high))
        low, high = (low, middle) if enough(middle) else (middle, high)
    return high


# -- Independent noise amplified by secret Poisson sampling, by Opacus's PRV accountant.


def poisson_multiplier(
    epsilon: float,
    delta: float,
    rate: float,
    steps: int,
    tick: Callable[[float], None],
    evaluation_share: float = 0.0,
) -> float | None:
    """An upper bound on the noise needed, or None if the accountant certifies no gain.

    The private evaluation is one Gaussian mechanism on every unit, with that share of μ(ε, δ)².
    """
    sigma = gaussian_sigma(epsilon, delta)
    evaluation = [(sigma / np.sqrt(evaluation_share), 1.0, 1)] if evaluation_share else []
    high = noise = unamplified = np.sqrt(steps / (1 - evaluation_share)) * sigma
    low, tries = 0.0, 14
    points: list[tuple[float, float]] = []
    for attempt in range(tries):
        tick(attempt / tries)
        slack = max(0.002 * epsilon, min(0.005, epsilon / 10))
        spent = _epsilon([(noise, rate, steps), *evaluation], delta, slack)
        if spent <= epsilon:
            high = noise
            if spent > 0.998 * epsilon:
                break
        else:
            low = noise
        if np.isfinite(spent):
            points.append((np.log(noise), np.log(spent / (0.999 * epsilon))))
        if high <= low * 1.0002:
            break
        noise = _next_guess(points, low, high)
    return float(high) if high < unamplified else None


def _next_guess(points: list[tuple[float, float]], low: float, high: float) -> float:
    """By the secant in log-log, in short steps, as the accountant is slow where ε is huge."""
    slope = -1.0
    if len(points) > 1 and points[-1][0] != points[-2][0]:
        slope = min(-1.0, (points[-1][1] - points[-2][1]) / (points[-1][0] - points[-2][0]))
    guess = np.exp(points[-1][0] - points[-1][1] / slope) if points else 0.0
    guess = max(guess, high / (4 if high > 4 else 1.5))
    return float(guess if low < guess < high else np.sqrt(max(low, high / 4) * high))


def _epsilon(history: list[tuple[float, float, int]], delta: float, slack: float) -> float:
    """The accountant's upper bound, which includes `slack`. Infinite where it breaks down."""
    from opacus.accountants import PRVAccountant

    accountant = PRVAccountant()
    accountant.history = history
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        try:
            spent = float(accountant.get_epsilon(delta, eps_error=slack))
        except (ValueError, RuntimeError, OverflowError):
            return np.inf
    return max(spent, slack) if np.isfinite(spent) else np.inf


# -- Banded noise amplified by cyclic Poisson sampling (Choquette-Choo et al., arXiv 2306.08153).
#
# With p bands and p groups that take turns, no two of a unit's columns of C overlap. The run is
# then ⌈n/p⌉ Poisson-sampled Gaussian steps, each of sensitivity ‖c‖, at p times the rate.

POINTS = np.linspace(-8, 8, 2001)  # of a standard normal
CELLS = 2**14


def cyclic_poisson_estimate(
    epsilon: float, delta: float, rate: float, steps: int, evaluation_share: float
) -> float:
    """A quick guess at the noise for unit sensitivity, which serves only to choose p."""
    delta = max(delta, 1e-10)  # an FFT resolves no less
    sigma = gaussian_sigma(epsilon, delta)
    unamplified = sigma * np.sqrt(steps / (1 - evaluation_share))
    evaluation = np.sqrt(evaluation_share) / sigma
    cells = CELLS * (8 if steps > 10_000 else 1)
    losses = fft.fftfreq(cells) * 8 * (epsilon + 4 / sigma)
    cell, top = losses[1], 2 * epsilon + 4 / sigma
    chances = stats.norm.pdf(POINTS) / stats.norm.pdf(POINTS).sum()
    excess = -np.expm1(np.minimum(epsilon - losses, 0))

    def transform(loss: np.ndarray, chance: np.ndarray) -> np.ndarray:
        """Each loss is shared between the two nearest cells, which keeps its mean."""
        below, part = np.divmod(np.clip(loss, -top, top) / cell, 1)
        places = np.r_[below, below + 1].astype(int) % cells
        return fft.rfft(np.bincount(places, np.r_[chance * (1 - part), chance * part], cells))

    of_evaluation = transform(evaluation * POINTS + evaluation**2 / 2, chances)

    def enough(noise: float) -> bool:
        exponent = (np.r_[POINTS, POINTS + 1 / noise] - 1 / (2 * noise)) / noise
        loss = np.logaddexp(np.log(max(1 - rate, 1e-300)), np.log(rate) + exponent)
        step = transform(loss, np.r_[(1 - rate) * chances, rate * chances])
        return bool(fft.irfft(step**steps * of_evaluation) @ excess <= delta)

    # From above, in short steps: with far too little noise, the losses would wrap around.
    high = unamplified
    while high > 0.05 and enough(high / 1.3):
        high /= 1.3
    return least(enough, high / 1.3, high, precision=5e-4)


# -- Correlated noise amplified by balls-in-bins sampling (Choquette-Choo et al. 2024).
#
# Each unit is in one of b secret bins, which take turns. With m_i the sum of C's columns i, i + b,
# ..., the run is no easier to tell from its neighbour than P = mean_i N(m_i, s²I) from N(0, s²I).
# δ is a mean over the privacy loss, so it is estimated by Monte Carlo: we search for s on one
# sample, and then certify it, once, on a fresh one. A private evaluation of every unit adds
# its own Gaussian loss to each draw.

DRAWS_PER_DELTA = 150
FAILURE_SHARE = 0.02  # of δ, set aside for the chance that the certificate is wrong
MOST_WORK = 1.2e10  # draws × bins × (1 + bins / 200): a few minutes
MOST_ENTRIES = 10**8  # bins × steps
KEPT = 20_000  # draws with the largest losses, on which the search runs
BLOCK = 2**18


def bins_obstacle(factors: Factorisation, delta: float) -> str | None:
    """Why the amplification can't be accounted for, if it can't."""
    bins, steps = factors.workload.separation, factors.workload.steps
    if factors.strategy.min() < -1e-12:
        return "the mechanism's matrix has negative entries"
    if DRAWS_PER_DELTA / delta * bins * (1 + bins / 200) > MOST_WORK or bins * steps > MOST_ENTRIES:
        return f"certifying it for {bins:,} bins at δ={delta:g} would take too many draws"
    return None


class Bins:
    def __init__(
        self, factors: Factorisation, epsilon: float, delta: float, evaluation_share: float = 0.0
    ) -> None:
        workload = factors.workload
        self.epsilon, self.delta, self.count = epsilon, delta, workload.separation
        first = workload.worst_pattern(np.abs(factors.strategy))
        means = np.zeros((self.count, workload.steps))
        for shift in range(min(self.count, workload.steps)):
            means[shift, shift:] = first[: workload.steps - shift]
        self.gram = means @ means.T
        values, vectors = np.linalg.eigh(self.gram)
        self._root = (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T
        sigma = gaussian_sigma(epsilon, delta)
        self.unamplified = factors.sensitivity * sigma / np.sqrt(1 - evaluation_share)
        self._evaluation = np.sqrt(evaluation_share) / sigma  # its μ

    def estimate(self) -> float:
        """A quick guess at s: found for a δ that a small sample resolves, and scaled."""
        draws = max(5000, 2_000_000 // self.count)
        coarse = max(self.delta, 30 / draws)
        scale = gaussian_sigma(self.epsilon, self.delta) / gaussian_sigma(self.epsilon, coarse)
        sample = np.concatenate(list(self._draws("pilot", draws, self._evaluation * scale)))
        found = self._search(sample, draws, coarse, precision=3e-3)
        return found * scale

    def certified(self, tick: Callable[[float], None]) -> float | None:
        """An s that gives (ε, δ), or None if the certificate fails."""
        draws = int(np.ceil(DRAWS_PER_DELTA / self.delta))
        passing = highest_passing_mean(self.delta, draws)
        guess, kept, cut = self.estimate(), [np.empty((0, 2 + self.count))], np.full(2, -np.inf)
        for number, block in enumerate(self._draws("search", draws // 2, self._evaluation)):
            tick(number * len(block) / draws / 1.5)
            kept.append(block[(self.losses(block, guess) > cut).any(axis=1)])
            if sum(map(len, kept)) > 4 * KEPT:
                sample = np.concatenate(kept)
                losses = self.losses(sample, guess)
                cut = np.sort(losses, axis=0)[-KEPT]
                kept = [sample[(losses >= cut).any(axis=1)]]
        # Aiming below the pass mark leaves room for the noise of both samples.
        noise = self._search(np.concatenate(kept), draws // 2, 0.65 * passing, precision=1e-4)

        total = np.zeros(2)
        for number, block in enumerate(self._draws("certificate", draws, self._evaluation)):
            tick((0.5 + number * len(block) / draws) / 1.5)
            total += self.excess(block, noise)
        return noise if total.max() / draws <= passing else None

    def losses(self, sample: np.ndarray, noise: float) -> np.ndarray:
        """For each draw, the privacy loss of P against Q and of Q against P."""
        bins, projections = sample[:, 0].astype(np.int64), sample[:, 2:]
        logits = projections / noise - np.diag(self.gram) / (2 * noise**2)
        under_p = _log_mean_exp(logits + (self.gram / noise**2)[bins])
        return np.column_stack([under_p, -_log_mean_exp(logits)]) + sample[:, 1:2]

    def excess(self, sample: np.ndarray, noise: float) -> np.ndarray:
        """Σ (1 − e^(ε − loss))₊, in both directions."""
        return -np.expm1(np.minimum(self.epsilon - self.losses(sample, noise), 0)).sum(axis=0)

    def _search(self, sample: np.ndarray, draws: int, delta: float, precision: float) -> float:
        def enough(noise: float) -> bool:
            return bool(self.excess(sample, noise).max() <= delta * draws)

        return least(enough, self.unamplified / (4 * self.count), self.unamplified, precision)

    def _draws(self, purpose: str, draws: int, evaluation: float) -> Iterator[np.ndarray]:
        """Rows of a bin i, the loss of an evaluation with that μ, and ⟨m_j, z⟩ for each j."""
        rng = randomness.generator(0, f"{purpose} {self.epsilon} {self.delta}", self.count)
        step = max(1, BLOCK // self.count)
        for first in range(0, draws, step):
            size = min(step, draws - first)
            projections = rng.standard_normal((size, self.count)) @ self._root
            loss = rng.normal(evaluation**2 / 2, evaluation, size) if evaluation else np.zeros(size)
            yield np.column_stack([rng.integers(self.count, size=size), loss, projections])


def highest_passing_mean(delta: float, draws: int) -> float:
    """If the true mean of values in [0, 1] is over δ′, a sample's is this low with chance ≤ β.

    That is Hoeffding's bound exp(−draws · KL(mean ‖ δ′)), with δ′ + 2β = δ for the two directions.
    """
    claimed, failure = (1 - FAILURE_SHARE) * delta, FAILURE_SHARE * delta / 2

    def too_high(mean: float) -> bool:
        divergence = rel_entr(mean, claimed) + (1 - mean) * (np.log1p(-mean) - np.log1p(-claimed))
        return bool(draws * divergence < -np.log(failure))

    return least(too_high, claimed * 1e-6, claimed) * (1 - 1e-9)


def _log_mean_exp(logits: np.ndarray) -> np.ndarray:
    top = logits.max(axis=1)
    shifted = np.maximum(logits - top[:, None], -50)
    return top + np.log(np.exp(shifted, out=shifted).mean(axis=1))
