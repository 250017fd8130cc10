"""What federated EM needs of the rows themselves, where second moments don't suffice.

With Z = [X, 1], η = Zθ_k + offset, the residuals r = y − μ(η) and the weights W = V(μ), client j
has in group k the score g_jk = Zᵀr and the curvature H_jk = ZᵀWZ, each over σ_k² if gaussian.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.data.rows import Rows
from fedsim.stats.families import Family
from fedsim.stats.mixture import louis_sums
from fedsim.stats.response import Response

BLOCK = 2**18  # components × rows that are computed at once


@dataclass(frozen=True)
class Design:
    """A cohort's rows. `theta` has a row for each component, and `posterior` too."""

    family: Family
    rows: Rows
    z: np.ndarray
    offset: np.ndarray | float

    @classmethod
    def of(cls, response: Response, rows: Rows) -> "Design":
        x = rows.x.reshape(len(rows.y), -1)
        z = np.column_stack([x, np.ones(len(x))])
        decoded = replace(rows, y=response.target(rows.y))
        return cls(response.family, decoded, z, response.offset(rows))

    def log_densities(self, theta: np.ndarray) -> np.ndarray:
        """log p(client j's rows | θ_k), as (components, clients)."""
        y = self.rows.y
        return np.concatenate(
            [self._by_client(self.family.log_density(y, eta)) for _, eta in self._blocks(theta)]
        )

    def newton_sums(self, theta: np.ndarray, posterior: np.ndarray) -> Arrays:
        """Σ_j w_jk g_jk, and Σ_j w_jk H_jk as its upper triangle."""
        z, gradients, curvatures = self.z, [], []
        for block, eta in self._blocks(theta):
            residuals, weights = self.family.residuals_and_weights(self.rows.y, eta)
            shares = np.repeat(posterior[block], self.rows.sizes, axis=1)
            weights *= shares
            gradients.append((shares * residuals) @ z)
            curvatures.append(
                np.hstack([weights @ (z[:, [i]] * z[:, i:]) for i in range(len(z.T))])
            )
        return {"gradient": np.concatenate(gradients), "curvature": np.concatenate(curvatures)}

    def spread(self, theta: np.ndarray) -> tuple[np.ndarray, float]:
        """At one θ: each client's score, and Σ r²."""
        residuals, _ = self.family.residuals_and_weights(self.rows.y, self._eta(theta))
        return self._by_client(self.z.T * residuals).T, float(residuals @ residuals)

    def information(
        self, theta: np.ndarray, variance: np.ndarray, posterior: np.ndarray, basis: np.ndarray
    ) -> Arrays:
        """The sums of Louis's formula, which stands in strategies/fedem_information.py.

        Each component's parameters are θ_k in its basis, log σ_k², and the log of its weight.
        """
        size, width = len(theta), basis.shape[2] + 2
        scores = np.ones((size, width, posterior.shape[1]))
        complete = np.zeros((size, width, width))
        for k, shares in enumerate(np.repeat(posterior, self.rows.sizes, axis=1)):
            r, weights = self.family.residuals_and_weights(self.rows.y, self._eta(theta[k]))
            sigma = np.sqrt(variance[k])
            z, r = (basis[k].T / sigma) @ self.z.T, r / sigma
            scores[k, :-2] = self._by_client(z * r)
            scores[k, -2] = self._by_client((r * r - 1) / 2)
            complete[k, :-2, :-2] = (z * (shares * weights)) @ z.T
            complete[k, -2, :-2] = complete[k, :-2, -2] = z @ (shares * r)
            complete[k, -2, -2] = shares @ (r * r) / 2
        return louis_sums(scores, complete, posterior)

    def curvatures(self, theta: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """dᵀH_j d at one θ, for each direction d, as (directions, clients)."""
        _, weights = self.family.residuals_and_weights(self.rows.y, self._eta(theta))
        return self._by_client(np.square(directions @ self.z.T) * weights)

    def _eta(self, theta: np.ndarray) -> np.ndarray:
        return theta @ self.z.T + self.offset

    def _blocks(self, theta: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        step = max(1, BLOCK // len(self.z))
        for first in range(0, len(theta), step):
            block = slice(first, first + step)
            yield block, self._eta(theta[block])

    def _by_client(self, values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, self.rows.offsets[:-1], axis=-1)
