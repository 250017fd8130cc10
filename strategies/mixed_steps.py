"""Where to look next for Ψ, which must stay positive semi-definite.

Newton's step is taken in a triangular factor of Ψ, in which a variance of zero is an ordinary
minimum. The scoring step is taken in Ψ itself, and then cut back to the nearest covariance. It
does better from afar, and can leave a zero that is no minimum.
"""

import numpy as np

from fedsim.stats.moments import pack, unpack

from .mixed_profile import Profile

ZERO = 1e-11  # a smaller variance, beside the error of a client's own estimate, is none
FLAT = 1e-9  # a smaller curvature, beside the largest, is none


class Steps:
    """Its axes are those of Ψ, largest first, in units in which the mean client's A is I.

    So a step of length 1 is a long one, whatever the columns' units and the clients' sizes. The
    steps give Λ along these axes. Clients turn Z to match, which keeps the derivatives' digits.
    """

    def __init__(self, at: Profile) -> None:
        values, vectors = np.linalg.eigh(at.precision)
        roots = np.sqrt(np.maximum(values, 1e-15 * values[-1]))
        turn, lengths, _ = np.linalg.svd((vectors * roots).T @ at.factor)
        self.axes = vectors / roots @ turn
        self.lengths = np.where(lengths**2 > ZERO, lengths, 0)
        self.at, self.factor = at, self.axes * self.lengths

        q = len(lengths)
        self.moves = np.tril(unpack(np.eye(len(at.gradient))))  # of Λ, by parameter
        moves = self.axes @ self.moves
        self.jacobian = _products(moves, self.factor)
        self.gradient = self.jacobian @ at.gradient
        bend = _products(moves[:, None], moves) @ at.gradient
        values, self.vectors = np.linalg.eigh(self.jacobian @ at.hessian @ self.jacobian.T + bend)
        # With their sizes, the step goes downhill where the deviance isn't convex too.
        self.curvatures = np.maximum(np.abs(values), FLAT * max(np.abs(values).max(), 1))

        by_psi = unpack(at.gradient) / (2 - np.eye(q))
        self.slope = self.axes.T @ by_psi @ self.axes

    def solve(self, gradients: np.ndarray, damping: float = 0) -> np.ndarray:
        return gradients @ self.vectors / (self.curvatures + damping) @ self.vectors.T

    def newton(self, radius: float) -> np.ndarray:
        """Λ after a step that is damped until it is no longer than the radius."""
        damping = 0.0
        while np.linalg.norm(step := self.solve(self.gradient, damping)) > radius:
            damping = 1.5 * damping + self.curvatures.min() / 2
        return np.diag(self.lengths) - np.tensordot(step, self.moves, 1)

    def scoring(self, share: float) -> np.ndarray:
        """Λ after that share of the step which is best if the Hessian is as expected."""
        direction = pack(self.axes @ self.slope @ self.axes.T)
        length = np.sum(self.slope**2) / max(direction @ self.at.information @ direction, 1e-100)
        values, vectors = np.linalg.eigh(np.diag(self.lengths**2) - share * length * self.slope)
        return vectors * np.sqrt(np.maximum(values, 0))

    @property
    def gain(self) -> float:
        """About how far the deviance can still fall."""
        cut = self.scoring(1)
        by_scoring = np.sum(self.slope * (np.diag(self.lengths**2) - cut @ cut.T))
        # Scoring is only to tell a minimum from a saddle, so its rounding isn't to count.
        return float(max(self.gradient @ self.solve(self.gradient), 1e-5 * by_scoring))


def _products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    product = first @ second.mT
    return pack(product + product.mT)
