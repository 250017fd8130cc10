"""A 95% interval for the difference between two methods' mean scores.

Its variance has a part for the test rows, from random groups of them, and a part for the seeds.
Seeds and groups are crossed, so what belongs to both is counted once. The degrees of freedom are
Satterthwaite's.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

ROUNDING = 1e-12  # of a score

Part = tuple[float, float]  # of the variance, and its degrees of freedom


@dataclass(frozen=True)
class Scores:
    """A method's score with each seed. If it is a mean over rows, also its totals by group."""

    by_seed: np.ndarray
    totals: np.ndarray | None = None  # (seeds, groups)
    sizes: np.ndarray | None = None  # the rows in each of those

    @property
    def deviations(self) -> np.ndarray:
        """Each group's part in the score's error. Their squares add up to its variance."""
        if self.totals is None or self.sizes is None:
            return np.zeros((len(self.by_seed), 1))
        shares = self.sizes / self.sizes.sum(axis=1, keepdims=True)
        residuals = self.totals - shares * self.totals.sum(axis=1, keepdims=True)
        # A large group pulls the mean towards itself, which shrinks its residual by this much.
        return residuals / np.sqrt(1 - shares) / self.sizes.sum(axis=1, keepdims=True)

    @property
    def groups(self) -> float:
        """As many equal ones as would tell as much as the real ones do."""
        if self.sizes is None:
            return 0.0
        return float(np.min(self.sizes.sum(axis=1) ** 2 / np.square(self.sizes).sum(axis=1)))


def margin(first: Scores, second: Scores, same_seeds: bool, counts: bool = False) -> float:
    """Half of the interval's width, or NaN where nothing tells it.

    With `counts`, each row is right or wrong. One more row of disagreement is then allowed for
    (Agresti and Min 2005), or a lead of four rows to none would look certain.
    """
    parts: list[Part] = []
    if first.sizes is not None:
        if (groups := min(first.groups, second.groups)) < 1.5:
            return np.nan
        gaps = first.deviations.mean(axis=0) - second.deviations.mean(axis=0)
        extra = counts / first.sizes.sum(axis=1).min() ** 2
        parts.append((gaps @ gaps + extra, groups - 1))
    elif min(len(first.by_seed), len(second.by_seed)) < 2:
        return np.nan
    if same_seeds:
        parts += _of_seeds(first.by_seed - second.by_seed, first.deviations - second.deviations)
    else:
        parts += _of_seeds(first.by_seed, first.deviations)
        parts += _of_seeds(second.by_seed, second.deviations)
    variances, freedoms = np.array(parts).T
    if (variance := variances.sum()) <= (ROUNDING * np.abs(first.by_seed).max()) ** 2:
        return np.nan if first.sizes is None else 0.0  # seeds that change nothing tell nothing
    freedom = 1 / np.sum((variances / variance) ** 2 / freedoms)
    return float(stdtrit(freedom, 0.975) * np.sqrt(variance))


def _of_seeds(by_seed: np.ndarray, deviations: np.ndarray) -> list[Part]:
    """What the seeds add, beyond the scatter that the rows alone would give them."""
    if (seeds := len(by_seed)) < 2:
        return []
    beyond = by_seed.var(ddof=1) - deviations.var(axis=0, ddof=1).sum()
    return [(max(beyond, 0.0) / seeds, seeds - 1)]
