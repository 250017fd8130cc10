"""Adaptive clipping (Andrew et al. 2021, arXiv 1905.03871), in one release with the updates.

With τ the round's norm and c the plan's clip, a unit gives the vector

    c · (√(1 − ρ) · clip_τ(Δ) / τ,  √ρ · vote)

whose vote is 1 if ‖Δ‖ ≤ τ, and else −1. It is never longer than c, whatever τ is, so the plan's
noise and accounting apply unchanged. All that the server does with the noisy sum, here, is
post-processing. It multiplies by τ only then: old noise scaled by an old τ would break the bound.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import RunError
from fedsim.privacy import clipping
from fedsim.privacy.plan import Plan

VOTE_SHARE = 0.05  # ρ
LEAST, MOST = 1e-9, 1e9  # of a norm; within these, no factor of clipping loses its precision
QUANTILE = 0.1  # of the units' norms; the median leaves more noise beside the same signal
RATE = 0.25  # the change in log τ for each unit of the mean vote, at most
WARM_UP = 0.25  # of the rounds, at most


def checked_norm(named: Any) -> float:
    """The norm that a request names, which a node doesn't take on trust."""
    norm = np.asarray(named)
    if norm.shape or norm.dtype.kind != "f" or not LEAST <= float(norm) <= MOST:
        raise RunError(
            f"Under adaptive clipping, a round must name one norm from {LEAST:g} to {MOST:g}. "
            "Check that the server runs the same release of fedsim."
        )
    return float(norm)


def bounded_sum(updates: clipping.Terms, norm: float, clip: float) -> np.ndarray:
    """The sum of the units' vectors. One whose update isn't finite gives zero, and no vote."""
    updates = clipping.widened(updates)
    lengths = clipping.norms(updates)
    votes = np.where(lengths[np.isfinite(lengths)] <= norm, 1, -1).sum()
    scaled = clipping.bounded_sum(updates, norm) * (math.sqrt(1 - VOTE_SHARE) / norm)
    return clip * np.append(scaled, math.sqrt(VOTE_SHARE) * (1 - clipping.MARGIN) * votes)


class AdaptiveNorm:
    """The server's norm, which follows a quantile of the units' norms.

    Noise grows with the norm, so one step from a start that is far too large would spoil the model
    for good. The first updates are therefore dropped, until the votes show that τ isn't above all.
    """

    def __init__(self, plan: Plan, clients: int) -> None:
        assert plan.update is not None
        self.value = self._clip = plan.update.clip
        self._divisor, self._warm_up = plan.schedule.divisor, WARM_UP * plan.schedule.rounds
        once, summed = _vote_noise(plan, clients)
        self._rate = min(RATE, 1 / summed)  # so that noise alone moves τ by about a factor of e
        # Page's cumulative sum: noise alone seldom takes it this far while all vote for less.
        self._evidence, self._enough = 0.0, 2 * once + 12 * summed**2 / plan.schedule.rounds

    def take(self, released: np.ndarray, round_: int) -> np.ndarray:
        """The updates' sum in a round's release. The votes set the next round's norm."""
        total = np.asarray(released, np.float64) / self._clip
        update = total[:-1] * (self.value / math.sqrt(1 - VOTE_SHARE))
        vote = total[-1] / math.sqrt(VOTE_SHARE) / self._divisor
        if math.isfinite(vote):
            # A low quantile is slow to reach from below, so the aim begins at the median.
            aim = (2 * QUANTILE - 1) * min(1, round_ / self._warm_up)
            change = np.clip(self._rate * (aim - vote), -50, 50)
            self.value = float(np.clip(self.value * np.exp(change), LEAST, MOST))
            if self._evidence < self._enough:
                self._evidence = max(0.0, self._evidence + 0.5 - vote)
        warming_up = self._evidence < self._enough and round_ <= self._warm_up
        return np.zeros_like(update) if warming_up else update

    def snapshot(self) -> Arrays:
        return {"norm.value": np.array(self.value), "norm.evidence": np.array(self._evidence)}

    def restore(self, snapshot: Arrays) -> None:
        self.value, self._evidence = float(snapshot["norm.value"]), float(snapshot["norm.evidence"])


def _vote_noise(plan: Plan, clients: int) -> tuple[float, float]:
    """The deviation of a round's mean vote, and that of their running total, over the run."""
    assert plan.update is not None
    factors, schedule = plan.factorisation(), plan.schedule
    adders = schedule.divisor if plan.own_releases else clients
    scale = plan.update.noise_multiplier * plan.guarantee.excess(math.ceil(adders))
    scale /= math.sqrt(VOTE_SHARE) * schedule.divisor
    summed = replace(factors.workload, decay=1.0, momentum=0.0).error(factors.noise)
    once = float(np.linalg.norm(factors.noise))
    return scale * once, scale * summed * math.sqrt(schedule.rounds / schedule.steps)
