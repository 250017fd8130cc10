"""Independent noise amplified by secret Poisson sampling, by Opacus's PRV accountant."""

import warnings
from collections.abc import Callable

import numpy as np

from fedsim.privacy import gaussian


def noise_multiplier(
    epsilon: float,
    delta: float,
    rate: float,
    steps: int,
    tick: Callable[[float], None],
    survey_share: float = 0.0,
) -> float | None:
    """An upper bound on the noise needed, or None if the accountant certifies no gain.

    The survey is one Gaussian mechanism on every unit, with that share of μ(ε, δ)².
    """
    sigma = gaussian.sigma(epsilon, delta)
    survey = [(sigma / np.sqrt(survey_share), 1.0, 1)] if survey_share else []
    high = noise = unamplified = np.sqrt(steps / (1 - survey_share)) * sigma
    low, tries = 0.0, 14
    points: list[tuple[float, float]] = []
    for attempt in range(tries):
        tick(attempt / tries)
        slack = max(0.002 * epsilon, min(0.005, epsilon / 10))
        spent = _epsilon([(noise, rate, steps), *survey], delta, slack)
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
