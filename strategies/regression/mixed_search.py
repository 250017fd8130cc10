"""The search for a mixed model's Ψ = ΛΛᵀ, by the exact derivatives of −2 log L in Ψ alone.

    β = S_xx⁻¹ S_xy,   r² = S_yy − S_yx β,   σ² = r²/ν,   Var β = σ² S_xx⁻¹
    ML:    D + ν (1 + log 2πσ²),                  ν = n
    REML:  D + ν (1 + log 2πσ²) + log det S_xx,   ν = n − p

Along symmetric changes E and F of Ψ, and summed over the clients:

    D′ = tr AE,   S′ = −BᵀEB,   D″ = −tr AEAF,   S″ = Bᵀ(EAF + FAE)B
"""

from typing import NamedTuple

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.stats.moments import pack, unpack


class Profile(NamedTuple):
    """Derivatives are by the entries of Ψ's upper triangle."""

    factor: np.ndarray  # Λ
    deviance: np.ndarray
    gradient: np.ndarray
    hessian: np.ndarray
    information: np.ndarray  # −D″, which is about the Hessian's expectation
    precision: np.ndarray  # A, of the mean client
    beta: np.ndarray
    variance: np.ndarray  # σ²
    covariance: np.ndarray  # Var β
    covariance_gradient: np.ndarray

    @classmethod
    def stored(cls, state: Arrays) -> "Profile":
        return cls(*(state[name] for name in cls._fields))


def deviance(s: np.ndarray, log_det: float, freedom: int, reml: bool) -> float:
    """Infinite where rounding has left S with no Cholesky factor."""
    try:
        squares = np.diag(np.linalg.cholesky(s)) ** 2
    except np.linalg.LinAlgError:
        return np.inf
    value = log_det + freedom * (1 + np.log(2 * np.pi * squares[-1] / freedom))
    return float(np.nan_to_num(value + reml * np.log(squares[:-1]).sum(), nan=np.inf))


def profile(factor: np.ndarray, sums: Arrays, clients: int, freedom: int, reml: bool) -> Profile:
    s, q, width = sums["S"], len(factor), len(sums["S"])
    units = unpack(np.eye(len(sums["A"])))  # the E of each entry
    inverse = np.pad(np.linalg.inv(s[:-1, :-1]), (0, 1))
    v = np.append(-np.linalg.solve(s[:-1, :-1], s[:-1, -1]), 1)  # Uv = y − Xβ
    variance = np.linalg.cholesky(s)[-1, -1] ** 2 / freedom
    by_s = np.outer(v, v) / variance + reml * inverse  # the deviance's derivative by S

    s1 = -np.einsum("eab,aubv->euv", units, sums["BB"].reshape(q, width, q, width))
    d1 = np.einsum("eab,ab->e", units, unpack(sums["A"]))
    # Each is a trace of E·A·F·M: with M = A, and with M = B·by_s·Bᵀ.
    abb = np.einsum("kaubv,uv->abk", sums["ABB"].reshape(-1, q, width, q, width), by_s)
    aa = unpack(unpack(sums["AA"]).transpose(1, 2, 0))
    information, s2 = (
        np.einsum("eab,fcd,dabc->ef", units, units, m, optimize=True) for m in (aa, unpack(abb))
    )
    moved, turned = s1 @ v, inverse @ s1
    log_variance = moved @ v / (variance * freedom)  # the gradient of log σ²
    hessian = (
        2 * s2
        - information
        - 2 * moved @ inverse @ moved.T / variance
        - freedom * np.outer(log_variance, log_variance)
        - reml * np.einsum("euv,fvu->ef", turned, turned)
    )
    covariance_gradient = variance * (log_variance[:, None, None] * inverse - turned @ inverse)
    return Profile(
        factor=factor,
        deviance=np.array(deviance(s, float(sums["D"]), freedom, reml)),
        gradient=d1 + np.einsum("euv,uv->e", s1, by_s),
        hessian=(hessian + hessian.T) / 2,
        information=information,
        precision=unpack(sums["A"]) / clients,
        beta=-v[:-1],
        variance=np.array(variance),
        covariance=variance * inverse[:-1, :-1],
        covariance_gradient=covariance_gradient[:, :-1, :-1],
    )


# -- Where to look next for Ψ, which must stay positive semi-definite.
#
# Newton's step is taken in a triangular factor of Ψ, in which a variance of zero is an ordinary
# minimum. The scoring step is taken in Ψ itself, and then cut back to the nearest covariance. It
# does better from afar, and can leave a zero that is no minimum.

ZERO = 1e-11  # a smaller variance, beside the error of a client's own estimate, is none
FLAT = 1e-9  # a smaller curvature, beside the largest, is none


class Steps:
    """Its axes are those of Ψ, largest first, in units in which the mean client's A is I.

    So a step of length 1 is a long one, whatever the columns' units and the clients' sizes. The
    steps give Λ along these axes. Clients turn Z to match, which keeps the derivatives' digits.
    Where the terms aren't correlated, Ψ stays diagonal, so the axes are only scaled and reordered.
    """

    def __init__(self, at: Profile, is_correlated: bool) -> None:
        q = len(at.factor)
        free = np.ones((q, q)) if is_correlated else np.eye(q)  # the entries of Ψ that may change
        values, vectors = np.linalg.eigh(at.precision * free)
        roots = np.sqrt(np.maximum(values, 1e-15 * values[-1]))
        if is_correlated:
            turn, lengths, _ = np.linalg.svd((vectors * roots).T @ at.factor)
        else:
            turn, lengths = np.eye(q), np.linalg.norm((vectors * roots).T @ at.factor, axis=1)
        self.axes = vectors / roots @ turn
        self.lengths = np.where(lengths**2 > ZERO, lengths, 0)
        self.at, self.factor = at, self.axes * self.lengths

        self.entries = pack(free) > 0
        self.moves = np.tril(unpack(np.eye(len(at.gradient))[self.entries]))  # of Λ, by parameter
        moves = self.axes @ self.moves
        self.jacobian = _products(moves, self.factor)
        self.gradient = self.jacobian @ at.gradient
        bend = _products(moves[:, None], moves) @ at.gradient
        values, self.vectors = np.linalg.eigh(self.jacobian @ at.hessian @ self.jacobian.T + bend)
        # With their sizes, the step goes downhill where the deviance isn't convex too.
        self.curvatures = np.maximum(np.abs(values), FLAT * max(np.abs(values).max(), 1))

        by_psi = unpack(at.gradient) / (2 - np.eye(q))
        self.slope = self.axes.T @ by_psi @ self.axes * free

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
