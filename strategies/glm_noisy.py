"""Estimates and their covariance from sums that have noise of a known size."""

import math
from dataclasses import dataclass

import numpy as np

from fedsim.base.arrays import Arrays


@dataclass(frozen=True)
class NoisyMatrix:
    """A sum of squares. Its noise has the deviation `noise` on the diagonal, and 1/√2 of it off."""

    values: np.ndarray
    vectors: np.ndarray
    noise: float

    @classmethod
    def of(cls, matrix: np.ndarray, noise: float) -> "NoisyMatrix":
        return cls(*np.linalg.eigh(matrix), noise)

    @property
    def blur(self) -> float:
        """About the most that the noise moves an eigenvalue by."""
        return self.noise * math.sqrt(2 * len(self.values))

    @property
    def is_clear(self) -> bool:
        """Whether every direction stands out from the noise."""
        return bool(self.values[0] > max(self.blur, 3 * self.noise))

    def power(self, exponent: float) -> np.ndarray:
        """Of the repaired matrix, whose eigenvalues are at least half the blur."""
        return (self.vectors * np.maximum(self.values, self.blur / 2) ** exponent) @ self.vectors.T

    def nearest_values(self, guess: float) -> np.ndarray:
        """The eigenvalues that are closest to a guess, of those that the noise leaves possible."""
        return np.clip(guess, self.values - self.blur, np.maximum(self.values, 0) + self.blur)

    def noise_in_product(self, vector: np.ndarray) -> np.ndarray:
        """The covariance of the matrix's noise times a vector."""
        spread = (vector @ vector) * np.eye(len(vector)) + np.outer(vector, vector)
        return self.noise**2 / 2 * spread


def first_linear_fit(products: np.ndarray, noise: float, rows: int, has_intercept: bool) -> Arrays:
    """From the products of the terms and, lastly, the target. Its basis whitens the terms."""
    basis = NoisyMatrix.of(products[:-1, :-1] / rows, noise / rows).power(-0.5)
    point = basis @ products[:-1, -1] / rows
    to_residual = np.r_[basis @ point, -1]
    # One deviation of its noise is added, as too small a sum would narrow the intervals.
    squares = max(0, to_residual @ products @ to_residual) + noise * (to_residual @ to_residual)
    # The intercept's square counts the complete rows.
    complete = min(rows, products[-2, -2]) if has_intercept else rows
    dispersion = min(1, squares / max(1, complete - len(point)))  # the target is in [−1, 1]
    return {"basis": basis, "point": point, "dispersion": np.array(dispersion)}


def last_newton_step(
    state: Arrays, gradient: np.ndarray, noise: float, curvature: NoisyMatrix, is_linear: bool
) -> Arrays:
    """The step Δ undoes the earlier rounds' noise, so only its own is left.

    Var = σ²H⁻¹ + H⁻¹[s_g²I + (s_H²/2)(‖Δ‖²I + ΔΔᵀ)]H⁻¹
    """
    inverse = curvature.power(-1)
    step = inverse @ gradient
    from_noise = noise**2 * np.eye(len(step)) + curvature.noise_in_product(step)
    covariance = state["dispersion"] * inverse + inverse @ from_noise @ inverse
    # ‖Δ‖² is the mean squared change in log-odds, and up to half of it is left as an error.
    converged = is_linear or step @ step / 2 < math.sqrt(np.trace(covariance))
    return {
        "point": state["point"] + step,
        "covariance": covariance,
        "clear": np.array(curvature.is_clear),
        "converged": np.array(converged),
    }
