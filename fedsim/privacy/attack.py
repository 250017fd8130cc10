"""The best tests for a canary in a run's noisy updates, for an attacker who knows the plan.

Each takes the releases in clips, with a row for each step and a column for each canary.
"""

import numpy as np
from scipy import signal, special

from fedsim.privacy.plan import Plan


def matched(plan: Plan, seen: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """The projection on what a canary with those turns would add."""
    expected = _whitened(plan, turns.astype(float))
    return (expected * _whitened(plan, seen)).sum(axis=0) / np.maximum(
        np.linalg.norm(expected, axis=0), 1e-6
    )


def likelihood(plan: Plan, seen: np.ndarray, rate: float) -> np.ndarray:
    """Of a canary whose turns are secret, against none."""
    assert plan.update is not None
    variance, y = plan.update.noise_multiplier**2, _whitened(plan, seen)
    if plan.guarantee.amplification == "poisson":
        return np.logaddexp(np.log1p(-rate), np.log(rate) + (y - 0.5) / variance).sum(axis=0)
    if plan.guarantee.amplification == "cyclic_poisson":
        return _in_some_group(plan, y, rate)
    bins = plan.turns.separation
    turns = np.arange(plan.turns.rounds)[:, None] % bins == np.arange(bins)
    means = _whitened(plan, turns.astype(float))
    logits = (means.T @ y - np.square(means).sum(axis=0)[:, None] / 2) / variance
    return special.logsumexp(logits, axis=0)


def _in_some_group(plan: Plan, y: np.ndarray, rate: float) -> np.ndarray:
    """Within a group, each round's coin shows in rows of its own."""
    assert plan.update is not None
    groups, band, steps = plan.turns.separation, np.array(plan.update.band), len(y)
    shown = signal.fftconvolve(band[:, None], y[::-1], axes=0)[:steps][::-1]
    squares = np.cumsum(plan.factorisation().strategy ** 2)[::-1, None]
    logits = (shown - squares / 2) / plan.update.noise_multiplier**2
    chance = min(groups * rate, 1 - 1e-12)
    coins = np.logaddexp(np.log1p(-chance), np.log(chance) + logits)
    return special.logsumexp([coins[group::groups].sum(axis=0) for group in range(groups)], axis=0)


def _whitened(plan: Plan, series: np.ndarray) -> np.ndarray:
    """C times each column, which makes its noise independent again."""
    column = plan.factorisation().strategy[:, None]
    return signal.fftconvolve(column, series, axes=0)[: len(series)]
