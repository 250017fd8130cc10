"""A logistic or Poisson model with each client's own effects: η = Xβ + ZΛb, with b ~ N(0, I).

With U = ZΛ, the mode b̂ of f(b) = log p(y | b) − ‖b‖²/2, and H = I + UᵀWU there, a client's term is

    Laplace      f(b̂) − ½ log det H
    quadrature   log Σ_k ω_k exp(f(b̂ + z_k/√H) + z_k²/2) − ½ log H     for one effect

at the points z_k and weights ω_k of the normal density. One point gives Laplace's term. The
gradient is exact, as it follows b̂ and H too. The curvature is from differences of gradients.
"""

from dataclasses import dataclass
from itertools import starmap

import numpy as np
import scipy  # it loads `special` on first use

from fedsim.data.schema import Schema
from fedsim.stats.families import Family, Poisson
from fedsim.stats.likelihood import Derivatives, Likelihood, Sample

MOST_STEPS = 200  # towards the modes


@dataclass
class MixedLikelihood(Likelihood):
    """θ is β, and then the lower triangle of Λ. The value is relative to a perfect fit."""

    family: Family
    to_z: np.ndarray  # from the encoded columns and a column of ones
    points: int = 1
    is_correlated: bool = True  # otherwise Λ is diagonal

    longest_step = 1.5

    def start(self, schema: Schema) -> dict[str, float]:
        return {f"factor[{i},{j}]": 0.7 * (i == j) for i, j in zip(*self._triangle, strict=True)}

    def derivatives(self, theta: np.ndarray, rows: Sample) -> Derivatives:
        modes = self.modes(theta, rows)
        value, gradient = self._term(theta, rows, modes)
        ends = theta + 1e-7 * np.eye(len(theta))
        slopes = [gradient - self._term(end, rows, self.modes(end, rows, modes))[1] for end in ends]
        return value, gradient, (slopes + np.transpose(slopes)) / 2e-7

    def predict(self, theta: np.ndarray, rows: Sample) -> np.ndarray:
        """For a client whose effects are 0."""
        return self.family.mean(rows.linear(theta))

    def factor(self, theta: np.ndarray) -> np.ndarray:
        factor = np.zeros((self.to_z.shape[1],) * 2)
        factor[self._triangle] = theta[-len(self._triangle[0]) :]
        return factor

    def modes(self, theta: np.ndarray, rows: Sample, start: np.ndarray | None = None) -> np.ndarray:
        """Each client's b̂, by Newton's method. No step moves a row's η by over 1 or so."""
        u, fixed = self._z(rows) @ self.factor(theta), rows.linear(theta)
        modes = np.zeros((len(rows.sizes), u.shape[1])) if start is None else start.copy()
        for _ in range(MOST_STEPS):
            residuals, weights = self._slopes(rows, fixed + _each_row(u, modes, rows))
            gradient = _by_client(u * residuals[:, None], rows) - modes
            step = _solved(_precision(u, weights, rows), gradient)
            longest = np.maximum.reduceat(np.abs(_each_row(u, step, rows)), _firsts(rows))
            modes += step / np.maximum(longest, 1)[:, None]
            if not longest.max() > 1e-8:
                break
        return modes

    def pearson(self, theta: np.ndarray, rows: Sample) -> np.ndarray:
        """Pearson's χ² at the clients' own effects, and the degrees of freedom that those take."""
        u = self._z(rows) @ self.factor(theta)
        eta = rows.linear(theta) + _each_row(u, self.modes(theta, rows), rows)
        residuals, weights = self._slopes(rows, eta)
        shrunk = np.trace(np.linalg.inv(_precision(u, weights, rows)), axis1=1, axis2=2)
        squares = np.square(residuals) / np.maximum(weights, 1e-300)
        return np.array([squares.sum(), np.sum(u.shape[1] - shrunk)])

    def _term(self, theta: np.ndarray, rows: Sample, modes: np.ndarray) -> tuple[float, np.ndarray]:
        z, fixed = self._z(rows), rows.linear(theta)
        u = z @ self.factor(theta)
        eta = fixed + _each_row(u, modes, rows)
        residuals, weights = self._slopes(rows, eta)
        precision = _precision(u, weights, rows)

        # The integrand at each point, and its derivatives, which are then averaged by its shares.
        def at(point: float, weight: float) -> tuple[np.ndarray, ...]:
            b = modes + point / np.sqrt(precision[:, 0, :1])
            moved = fixed + _each_row(u, b, rows)
            own, deviance = self._slopes(rows, moved)[0], self.family.deviance(rows.y, moved)
            value = _by_client(rows.weights * deviance, rows) + np.vecdot(b, b) - point**2
            return np.log(weight) - value / 2, b, own, _by_client(z * own[:, None], rows)

        points, masses = np.polynomial.hermite_e.hermegauss(self.points)
        each = starmap(at, zip(points, masses / masses.sum(), strict=True))
        logs, b, own, by_z = map(np.array, zip(*each, strict=True))
        shares, by_b = scipy.special.softmax(logs, axis=0), by_z @ self.factor(theta) - b
        stretch = 1 + np.vecdot(shares.T, np.vecdot(by_b, b - modes).T)  # of the points, with H

        # H changes with η, and b̂ with both β and Λ.
        spread = np.vecdot(np.repeat(np.linalg.inv(precision), rows.sizes, axis=0), u[:, None])
        spread *= np.repeat(stretch, rows.sizes)[:, None]
        skew = 1 if isinstance(self.family, Poisson) else 1 - 2 * self.family.mean(eta)
        through_h = -weights * skew * np.vecdot(spread, u) / 2
        pull = _by_client(u * through_h[:, None], rows) + np.einsum("kc,kcq->cq", shares, by_b)
        shift = _solved(precision, pull)
        indirect = through_h - weights * _each_row(u, shift, rows)

        direct = np.vecdot(np.repeat(shares, rows.sizes, axis=1).T, own.T)
        by_factor = np.einsum("kc,kci,kcj->ij", shares, by_z, b)
        by_factor += _by_client(z * indirect[:, None], rows).T @ modes
        by_factor += _by_client(z * residuals[:, None], rows).T @ shift
        by_factor -= (z * weights[:, None]).T @ spread
        value = scipy.special.logsumexp(logs, axis=0) - np.linalg.slogdet(precision)[1] / 2
        return value.sum(), np.r_[rows.x.T @ (direct + indirect), by_factor[self._triangle]]

    def _slopes(self, rows: Sample, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        residuals, weights = self.family.residuals_and_weights(rows.y, eta)
        return rows.weights * residuals, rows.weights * weights

    def _z(self, rows: Sample) -> np.ndarray:
        return rows.x[:, : len(self.to_z) - 1] @ self.to_z[:-1] + self.to_z[-1]

    @property
    def _triangle(self) -> tuple[np.ndarray, ...]:
        count = self.to_z.shape[1]
        return np.tril_indices(count) if self.is_correlated else np.diag_indices(count)


def _firsts(rows: Sample) -> np.ndarray:
    return np.cumsum(rows.sizes) - rows.sizes


def _by_client(terms: np.ndarray, rows: Sample) -> np.ndarray:
    return np.add.reduceat(terms, _firsts(rows))


def _each_row(u: np.ndarray, effects: np.ndarray, rows: Sample) -> np.ndarray:
    return np.einsum("nq,nq->n", u, np.repeat(effects, rows.sizes, axis=0))


def _precision(u: np.ndarray, weights: np.ndarray, rows: Sample) -> np.ndarray:
    return np.eye(u.shape[1]) + _by_client(u[:, :, None] * (u * weights[:, None])[:, None], rows)


def _solved(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.linalg.solve(matrices, vectors[..., None])[..., 0]
