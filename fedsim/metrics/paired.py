"""A 95% interval for the difference between two methods' mean scores.

Its variance has a part for the seeds, and a part for the test rows, from random groups of them.
Seeds and groups are crossed, and what belongs to both is counted with the seeds. The quantile is
the mean of the parts' own, weighted by their variances, as in Cochran and Cox's test. Pooled
degrees of freedom would cover as little as 89% with three seeds: when those happen to agree, the
many groups would lend them their certainty.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

ROUNDING = 1e-12  # of a score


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
    if same_seeds:
        samples = [(first.by_seed - second.by_seed, first.deviations - second.deviations)]
    else:
        samples = [(each.by_seed, each.deviations) for each in (first, second)]
    samples = [each for each in samples if len(each[0]) > 1]
    of_seeds, quantile = _of_seeds([by_seed for by_seed, _ in samples], np.abs(first.by_seed).max())
    if first.sizes is None:
        is_known = of_seeds > 0 and min(len(first.by_seed), len(second.by_seed)) > 1
        return float(quantile * np.sqrt(of_seeds)) if is_known else np.nan
    if (groups := min(first.groups, second.groups)) < 1.5:
        return np.nan
    gaps = first.deviations.mean(axis=0) - second.deviations.mean(axis=0)
    of_both = sum(each.var(axis=0, ddof=1).sum() / len(each) for _, each in samples)
    of_rows = max(gaps @ gaps - of_both, 0.0) + counts / first.sizes.sum(axis=1).min() ** 2
    weighted = quantile * of_seeds + stdtrit(groups - 1, 0.975) * of_rows
    return float(weighted / np.sqrt(of_seeds + of_rows)) if weighted else 0.0


def _of_seeds(samples: list[np.ndarray], size: float) -> tuple[float, float]:
    """The variance, with Student's quantile for one sample or Welch's for two."""
    variances = np.array([each.var(ddof=1) / len(each) for each in samples])
    if (variance := variances.sum()) <= (ROUNDING * size) ** 2:  # the seeds change nothing
        return 0.0, 0.0
    freedom = 1 / np.sum((variances / variance) ** 2 / [len(each) - 1 for each in samples])
    return float(variance), float(stdtrit(freedom, 0.975))
