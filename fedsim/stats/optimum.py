"""How far a linear model is from its maximum likelihood, by one step of Newton's method.

With Z = [X, 1] and the residuals R = Y − μ, the gradient is RᵀZ. The curvature is ZᵀZ for a number,
and Σ_i (diag μ_i − μ_i μ_iᵀ) ⊗ z_i z_iᵀ for classes. θ has (slopes, intercept) for each output.
"""

from dataclasses import dataclass

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.data.rows import CHUNK, Rows
from fedsim.data.schema import log_probabilities
from fedsim.stats.moments import inverse

# Sites answer no phase that begins with _, and these sums tell more than SGD's own.
NEWTON_SUMS = "_newton_sums"
NEAR = 0.05  # as a share of a coefficient; and in σ or log-odds, for its column's deviation


def newton_sums(theta: np.ndarray, rows: Rows, classes: bool) -> Arrays:
    sums = {
        "gradient": np.zeros(theta.size),
        "curvature": np.zeros((theta.size, theta.size)),
        "squares": np.zeros(()),
    }
    step = max(1, CHUNK // theta.size)
    for first in range(0, len(rows.y), step):
        x, y = rows.x[first : first + step], rows.y[first : first + step]
        z = np.column_stack([x.reshape(len(y), theta.shape[1] - 1), np.ones(len(y))])
        eta = z @ theta.T
        if classes:
            log_p = log_probabilities(eta)
            chances = np.exp(log_p[:, -len(theta) :])
            residuals = (y[:, None] == np.arange(log_p.shape[1])[-len(theta) :]) - chances
            weighted = (chances[:, :, None] * z[:, None]).reshape(len(y), -1)
            blocks = (weighted.T @ z).reshape(*theta.shape, -1)
            diagonal = np.einsum("kl,kij->kilj", np.eye(len(theta)), blocks)
            sums["curvature"] += diagonal.reshape(theta.size, -1) - weighted.T @ weighted
        else:
            residuals = y[:, None] - eta
            sums["curvature"] += z.T @ z
        sums["gradient"] += (residuals.T @ z).ravel()
        sums["squares"] += np.square(residuals).sum()
    return sums


@dataclass(frozen=True)
class NewtonStep:
    """Each array has θ's shape."""

    step: np.ndarray
    errors: np.ndarray  # the coefficients' standard errors
    slack: np.ndarray  # a step that moves the outputs by NEAR, and so is lost in SGD's own noise

    @classmethod
    def of(cls, sums: Arrays, shape: tuple[int, int], rows: int, classes: bool) -> "NewtonStep":
        curvature, covariance = sums["curvature"], inverse(sums["curvature"])
        step = covariance @ sums["gradient"]
        dispersion = 1.0
        if not classes:  # the floor keeps an exact fit from being judged by its rounding
            dispersion = max((sums["squares"] - step @ sums["gradient"]) / rows, 1e-4)
        squares = np.diag(curvature).reshape(shape)
        spread = np.sqrt(np.maximum(squares, 1e-300) / np.maximum(squares[:, -1:], 1e-300))
        errors = np.sqrt(dispersion * np.diag(covariance).clip(0)).reshape(shape)
        return cls(step.reshape(shape), errors, NEAR * np.sqrt(dispersion) / spread)

    def matters(self, fit: np.ndarray) -> np.ndarray:
        """Whether it moves a coefficient both for its size, which `fit` has, and for its error."""
        least = np.maximum(NEAR * np.abs(fit), self.slack.clip(self.errors / 4, 2 * self.errors))
        return np.abs(self.step) > least
