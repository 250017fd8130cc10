"""Correlated noise amplified by balls-in-bins sampling (Choquette-Choo et al. 2024).

Each unit is in one of b secret bins, which take turns. With m_i the sum of C's columns i, i + b,
..., the run is no easier to tell from its neighbour than P = mean_i N(m_i, s²I) from N(0, s²I).
δ is a mean over the privacy loss, so it is estimated by Monte Carlo: we search for s on one
sample, and then certify it, once, on a fresh one. A survey of every unit adds its own Gaussian
loss to each draw.
"""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.special import rel_entr

from fedsim.base import randomness
from fedsim.privacy import gaussian
from fedsim.privacy.factorisations import Factorisation

DRAWS_PER_DELTA = 150
FAILURE_SHARE = 0.02  # of δ, set aside for the chance that the certificate is wrong
MOST_WORK = 1.2e10  # draws × bins × (1 + bins / 200): a few minutes
MOST_ENTRIES = 10**8  # bins × steps
KEPT = 20_000  # draws with the largest losses, on which the search runs
BLOCK = 2**18


def obstacle(factors: Factorisation, delta: float) -> str | None:
    """Why the amplification can't be accounted for, if it can't."""
    bins, steps = factors.workload.separation, factors.workload.steps
    if factors.strategy.min() < -1e-12:
        return "the mechanism's matrix has negative entries"
    if DRAWS_PER_DELTA / delta * bins * (1 + bins / 200) > MOST_WORK or bins * steps > MOST_ENTRIES:
        return f"certifying it for {bins:,} bins at δ={delta:g} would take too many draws"
    return None


class Bins:
    def __init__(
        self, factors: Factorisation, epsilon: float, delta: float, survey_share: float = 0.0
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
        sigma = gaussian.sigma(epsilon, delta)
        self.unamplified = factors.sensitivity * sigma / np.sqrt(1 - survey_share)
        self._survey = np.sqrt(survey_share) / sigma  # its μ

    def estimate(self) -> float:
        """A quick guess at s: found for a δ that a small sample resolves, and scaled."""
        draws = max(5000, 2_000_000 // self.count)
        coarse = max(self.delta, 30 / draws)
        scale = gaussian.sigma(self.epsilon, self.delta) / gaussian.sigma(self.epsilon, coarse)
        sample = np.concatenate(list(self._draws("pilot", draws, self._survey * scale)))
        found = self._search(sample, draws, coarse, precision=3e-3)
        return found * scale

    def certified(self, tick: Callable[[float], None]) -> float | None:
        """An s that gives (ε, δ), or None if the certificate fails."""
        draws = int(np.ceil(DRAWS_PER_DELTA / self.delta))
        passing = highest_passing_mean(self.delta, draws)
        guess, kept, cut = self.estimate(), [np.empty((0, 2 + self.count))], np.full(2, -np.inf)
        for number, block in enumerate(self._draws("search", draws // 2, self._survey)):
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
        for number, block in enumerate(self._draws("certificate", draws, self._survey)):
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

        return gaussian.least(
            enough, self.unamplified / (4 * self.count), self.unamplified, precision
        )

    def _draws(self, purpose: str, draws: int, survey: float) -> Iterator[np.ndarray]:
        """Rows of a bin i, the loss of a survey with that μ, and ⟨m_j, z⟩ for each j."""
        rng = randomness.generator(0, f"{purpose} {self.epsilon} {self.delta}", self.count)
        step = max(1, BLOCK // self.count)
        for first in range(0, draws, step):
            size = min(step, draws - first)
            projections = rng.standard_normal((size, self.count)) @ self._root
            loss = rng.normal(survey**2 / 2, survey, size) if survey else np.zeros(size)
            yield np.column_stack([rng.integers(self.count, size=size), loss, projections])


def highest_passing_mean(delta: float, draws: int) -> float:
    """If the true mean of values in [0, 1] is over δ′, a sample's is this low with chance ≤ β.

    That is Hoeffding's bound exp(−draws · KL(mean ‖ δ′)), with δ′ + 2β = δ for the two directions.
    """
    claimed, failure = (1 - FAILURE_SHARE) * delta, FAILURE_SHARE * delta / 2

    def too_high(mean: float) -> bool:
        divergence = rel_entr(mean, claimed) + (1 - mean) * (np.log1p(-mean) - np.log1p(-claimed))
        return bool(draws * divergence < -np.log(failure))

    return gaussian.least(too_high, claimed * 1e-6, claimed) * (1 - 1e-9)


def _log_mean_exp(logits: np.ndarray) -> np.ndarray:
    top = logits.max(axis=1)
    shifted = np.maximum(logits - top[:, None], -50)
    return top + np.log(np.exp(shifted, out=shifted).mean(axis=1))
