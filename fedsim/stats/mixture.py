"""The E-step for a mixture of regressions, from each client's moments alone.

All that it needs of client j's rows is M_j = ZᵀZ, with Z = [X, 1, y]. With v_k = (θ_k, −1):

    rss_jk = v_kᵀ M_j v_k
    w_jk   ∝ π_k σ_k^(−n_j) exp(−rss_jk / 2σ_k²)

Where M_j has too few digits, a root R_j stands in: rss_jk = ‖R_j v_k‖².
`fits` has `theta`, `variance` and `weights` for several mixtures. A component of weight 0 is not
in use, and has no entry in the sums.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.data.rows import CHUNK
from fedsim.stats.moments import cancels, quadratic_form, times, unpack

MOST_CANCELLED = 1e5  # how many times a sum's terms may exceed it, in the information


def in_use(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The rows of the components in use, fit after fit."""
    return values.reshape(weights.size, -1) if weights.all() else values[weights > 0]


def posteriors(densities: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """w, as (fits, components, clients), and log-likelihoods, as (fits, clients).

    `densities` has a row of logs for each component in use, and is overwritten.
    """
    densities += np.log(in_use(weights[..., None], weights))
    if weights.all():
        scores = densities.reshape(*weights.shape, -1)
    else:
        scores = np.full((*weights.shape, densities.shape[1]), -np.inf)
        scores[weights > 0] = densities
    top = scores.max(axis=1, keepdims=True)
    scores -= top
    # Below this, exp is slow and its products are denormal, for no gain in accuracy.
    np.exp(np.maximum(scores, -200, out=scores), out=scores)
    total = scores.sum(axis=1, keepdims=True)
    scores /= total
    return scores, (top + np.log(total))[:, 0]


def louis_sums(scores: np.ndarray, complete: np.ndarray, posterior: np.ndarray) -> Arrays:
    """From the clients' scores in each group, as (components, parameters, clients)."""
    size, width, _ = scores.shape
    weighted = scores * posterior[:, None]
    flat = weighted.reshape(size * width, -1)
    outer = (flat @ flat.T).reshape(size, width, size, width)
    missing = -outer
    for k in range(size):
        missing[k, :, k] = (weighted[k] * (1 - posterior[k])) @ scores[k].T
    return {"score": weighted.sum(axis=2), "complete": complete, "missing": missing, "outer": outer}


@dataclass(frozen=True)
class GaussianClients:
    sizes: np.ndarray
    moments: np.ndarray  # packed
    roots: Callable[[], np.ndarray]  # seldom needed

    def posterior(self, fits: Arrays) -> tuple[np.ndarray, np.ndarray]:
        used = fits["weights"] > 0
        densities = self._densities(fits["theta"][used], fits["variance"][used])
        return posteriors(densities, fits["weights"])

    def sums(self, fits: Arrays, posterior: np.ndarray, log_likelihood: np.ndarray) -> Arrays:
        """Σ_j w_jk M_j and Σ_j w_jk for each component, and each fit's log-likelihood."""
        shares = in_use(posterior, fits["weights"])
        return {
            "moments": shares @ self.moments,
            "members": shares.sum(axis=1),
            "log_likelihood": log_likelihood.sum(axis=1),
        }

    def magnified(self, asked: Arrays, posterior: np.ndarray) -> np.ndarray:
        """Σ_j w_jk M_j again for some components, each in a basis of its own."""
        shares = posterior[asked["fit"], asked["component"]]
        roots = self.roots()
        width = roots.shape[-1]
        z = roots.reshape(-1, width) @ asked["basis"]
        z *= np.repeat(np.sqrt(shares), width, axis=1)[..., None]
        return z.mT @ z

    def gradients(self, theta: np.ndarray) -> np.ndarray:
        """[X, 1]ᵀ(y − [X, 1]θ), as (columns, clients)."""
        return times(self.moments, np.append(-theta, 1)[None])[0, :-1]

    def information(
        self, theta: np.ndarray, variance: np.ndarray, posterior: np.ndarray, basis: np.ndarray
    ) -> Arrays | None:
        """The sums of Louis's formula, or None if the moments have too few digits for them."""
        size, width = len(theta), theta.shape[1] + 1
        # Z·Tᵀ holds the columns in the component's basis, and then the residuals, all over σ.
        t = np.zeros((size, width, width))
        t[:, :-1, :-1], t[:, -1, :-1], t[:, -1, -1] = basis.mT, -theta, 1
        t /= np.sqrt(variance)[:, None, None]
        totals = unpack(posterior @ self.moments)
        products = t @ totals @ t.mT
        terms = np.vecdot(np.abs(t), np.sqrt(np.einsum("kii->ki", totals))[:, None]) ** 2
        if np.any(terms > MOST_CANCELLED * np.einsum("kii->ki", products)):
            return None
        complete = np.zeros((size, width + 1, width + 1))
        complete[:, :-1, :-1] = products
        complete[:, -2, -2] /= 2
        scores = np.ones((size, width + 1, len(self.sizes)))
        np.matmul(t, times(self.moments, t[:, -1]), out=scores[:, :-1])
        scores[:, -2] = (scores[:, -2] - self.sizes) / 2
        return louis_sums(scores, complete, posterior)

    def curvatures(self, theta: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """dᵀH_j d for each direction d of θ, as (directions, clients). It is the same at any θ."""
        v, step = np.pad(directions, ((0, 0), (0, 1))), max(1, CHUNK // self.moments.shape[1])
        blocks = np.split(v, range(step, len(v), step))
        return np.concatenate([quadratic_form(block) @ self.moments.T for block in blocks])

    def _densities(self, theta: np.ndarray, variance: np.ndarray) -> np.ndarray:
        delicate, variance = cancels(theta, variance), variance[:, None]
        v = np.hstack([theta, -np.ones_like(variance)])
        # The log-density is linear in M_j, as n_j is the entry where 1 meets 1.
        form = quadratic_form(v) / (-2 * variance)
        form[:, -3:-2] -= np.log(2 * np.pi * variance) / 2
        densities = form @ self.moments.T
        if delicate.any():
            constant = self.sizes * np.log(2 * np.pi * variance[delicate])
            densities[delicate] = -(self._rss(v[delicate]) / variance[delicate] + constant) / 2
        return densities

    def _rss(self, v: np.ndarray) -> np.ndarray:
        """‖R_j v_k‖², as (components, clients)."""
        rss = np.zeros((len(v), len(self.sizes)))
        for row in self.roots().swapaxes(0, 1):
            rss += np.square(v @ row.T)
        return rss


# -- How large one client's means of whitened rows usually are, which is where they are clipped.
#
# The server and the clients of private EM must agree on these. They depend only on public sizes.

OCTAVES = 40  # on either side of 1, in a histogram of magnitudes
MOST_SQUARE = 2.0  # a client's mean squared residual counts up to so many variances
SQUARE_BOUND = 1.26  # on that, less its expectation, which is least for one row


def gram_bound(sizes: np.ndarray | float, width: int) -> np.ndarray:
    """On the Frobenius norm of XᵀX / n."""
    return 1.25 * np.sqrt(width * (1 + width / np.asarray(sizes)))


def gradient_bound(sizes: np.ndarray, width: int, distance: np.ndarray) -> np.ndarray:
    """On Xᵀr / (nσ), as (clients, components), for fits that are `distance` · σ from the best."""
    return np.sqrt(width / sizes[:, None] + distance**2)
