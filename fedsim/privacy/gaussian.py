"""The exact (ε, δ) curve of the Gaussian mechanism with sensitivity 1 (Balle and Wang 2018)."""

from collections.abc import Callable

import numpy as np
from scipy.special import log_ndtr


def delta(epsilon: float, sigma: float) -> float:
    first = log_ndtr(1 / (2 * sigma) - epsilon * sigma)
    second = epsilon + log_ndtr(-1 / (2 * sigma) - epsilon * sigma)
    return float(-np.exp(first) * np.expm1(min(second - first, 0)))


def sigma(epsilon: float, target_delta: float) -> float:
    """The least noise that gives (ε, δ), rounded up."""
    return least(lambda noise: delta(epsilon, noise) <= target_delta, 1e-4, 1e8)


def epsilon(noise: float, target_delta: float) -> float:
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
