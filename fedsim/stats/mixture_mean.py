"""What a binomial or Poisson mixture predicts: Σ_k w_k μ(η_k), which is not μ(Σ_k w_k η_k)."""

import numpy as np
import scipy  # it loads `special` on first use

from fedsim.stats.families import Family

# In a fitted model and in its file: each group's vector, the groups' weights, and each client's.
MIXTURE = "mixture/"
GROUPS, PRIOR, POSTERIOR = (MIXTURE + name for name in ("parameters", "weights", "posterior"))


def mixed_outputs(
    family: Family,
    theta: np.ndarray,
    weights: np.ndarray,
    x: np.ndarray,
    offset: np.ndarray | float,
) -> np.ndarray:
    """The outputs that a single linear model would need to give the mixture's mean.

    `theta` has a row for each group, and `weights` a column: for all rows of x, or for each.
    """
    eta = x.reshape(len(x), theta.shape[1] - 1) @ theta[:, :-1].T + theta[:, -1]
    shift = np.reshape(offset, (-1, 1))

    def log_mean(logs: np.ndarray) -> np.ndarray:
        return scipy.special.logsumexp(logs, axis=1, b=weights, keepdims=True)

    if family.name == "poisson":  # the offset is a factor of every group's mean
        return log_mean(eta)
    chance, other = (log_mean(scipy.special.log_expit(sign * (eta + shift))) for sign in (1, -1))
    return chance - other - shift
