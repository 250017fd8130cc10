"""From an attack's scores to lower bounds on ε, which hold together at 95% confidence."""

import numpy as np
from scipy import special

from fedsim.privacy import gaussian

RISK = 0.05
SHARES = (0.002, 0.01, 0.05, 0.15, 0.4)  # of one side's trials that a threshold lets through


def lower_bounds(present: np.ndarray, absent: np.ndarray, delta: float) -> tuple[float, float]:
    """The bound from Clopper and Pearson's intervals alone, and the one from Gaussian DP.

    The second is tighter, but assumes that the mechanism's curve is a Gaussian one.
    """
    trials = len(absent)
    ranks = np.array([0, *(int(share * trials) for share in SHARES)])
    risk = RISK / (4 * len(ranks))  # two rates, at each threshold, in two directions
    # A threshold is an order statistic, so the share of its own side above it is Beta-distributed.
    false_rate = np.tile(special.betaincinv(ranks + 1, trials - ranks, 1 - risk), 2)
    hits = np.concatenate(
        [
            (one[:, None] > np.sort(other)[::-1][ranks]).sum(axis=0)
            for one, other in ((present, absent), (-absent, -present))
        ]
    )
    true_rate = np.where(hits, special.betaincinv(np.maximum(hits, 1), trials - hits + 1, risk), 0)
    epsilon = np.log(max(1, ((true_rate - delta) / false_rate).max()))
    mu = (special.ndtri(true_rate) - special.ndtri(false_rate)).max()
    return float(epsilon), gaussian.epsilon(1 / mu, delta) if mu > 0 else 0.0
