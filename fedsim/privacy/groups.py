"""Banded noise amplified by cyclic Poisson sampling (Choquette-Choo et al., arXiv 2306.08153).

With p bands and p groups that take turns, no two of a unit's columns of C overlap. The run is then
⌈n/p⌉ Poisson-sampled Gaussian steps, each of sensitivity ‖c‖, at p times the rate.
"""

import numpy as np
from scipy import fft, stats

from fedsim.privacy import gaussian

POINTS = np.linspace(-8, 8, 2001)  # of a standard normal
CELLS = 2**14


def estimate(epsilon: float, delta: float, rate: float, steps: int, survey_share: float) -> float:
    """A quick guess at the noise for unit sensitivity, which serves only to choose p."""
    delta = max(delta, 1e-10)  # an FFT resolves no less
    sigma = gaussian.sigma(epsilon, delta)
    unamplified, survey = sigma * np.sqrt(steps / (1 - survey_share)), np.sqrt(survey_share) / sigma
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

    of_survey = transform(survey * POINTS + survey**2 / 2, chances)

    def enough(noise: float) -> bool:
        exponent = (np.r_[POINTS, POINTS + 1 / noise] - 1 / (2 * noise)) / noise
        loss = np.logaddexp(np.log(max(1 - rate, 1e-300)), np.log(rate) + exponent)
        step = transform(loss, np.r_[(1 - rate) * chances, rate * chances])
        return bool(fft.irfft(step**steps * of_survey) @ excess <= delta)

    # From above, in short steps: with far too little noise, the losses would wrap around.
    high = unamplified
    while high > 0.05 and enough(high / 1.3):
        high /= 1.3
    return gaussian.least(enough, high / 1.3, high, precision=5e-4)
