"""Convex quadratic programs over the simplex, by an active-set method."""

import numpy as np

ENTERING = 8  # at a time


def minimise(gram: np.ndarray, linear: np.ndarray, start: np.ndarray | None = None) -> np.ndarray:
    """argmin of wᵀ gram w + linear·w over w ≥ 0, Σw = 1. `gram` may be singular.

    The work grows with the solution's support, which is usually small.
    """
    diagonal = gram.diagonal()
    scale = max(diagonal.max(), 1e-100)
    support = (
        np.flatnonzero(start) if start is not None else np.atleast_1d(np.argmin(diagonal + linear))
    )
    weights = np.ones(1) if start is None else start[support]
    best = np.inf
    while True:
        support, weights = _descend(gram, linear, support, weights, 1e-13 * scale)
        gradient = 2 * weights @ gram[support] + linear
        value = weights @ (gradient + linear)[support] / 2
        gains = weights @ gradient[support] - gradient
        gains[support] = 0
        entering = np.flatnonzero(gains > 1e-11 * scale)
        if not len(entering) or value >= best:  # the second only through rounding
            return np.bincount(support, weights, len(linear))
        best = value
        entering = entering[np.argsort(-gains[entering], kind="stable")[:ENTERING]]
        support = np.concatenate([support, entering])
        weights = np.concatenate([weights, np.zeros(len(entering))])


def _descend(
    gram: np.ndarray, linear: np.ndarray, support: np.ndarray, weights: np.ndarray, ridge: float
) -> tuple[np.ndarray, np.ndarray]:
    """Move to the minimum on the support's face, dropping each weight that reaches zero.

    Where the face has a flat direction, the tiny ridge sends the goal far along it, to an edge.
    """
    while True:
        size = len(support)
        system = np.ones((size + 1, size + 1))
        system[:size, :size] = 2 * gram[support[:, None], support]
        system.flat[:: size + 2] += ridge
        system[size, size] = 0
        right = np.append(linear[support].mean() - linear[support], 1)
        goal = np.linalg.solve(system, right)[:size]
        falling = goal < 0
        if not falling.any():
            return support, goal / goal.sum()
        shares = np.where(falling, weights / np.where(falling, weights - goal, 1), np.inf)
        kept = shares > shares.min()
        support = support[kept]
        weights = np.maximum(weights + shares.min() * (goal - weights), 0)[kept]
