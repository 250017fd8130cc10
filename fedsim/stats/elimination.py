"""Many small least-squares problems at once, where LAPACK's fixed cost for each would dominate."""

import math

import numpy as np

FEWEST_PROBLEMS, MOST_WIDTH = 200, 32


def pays(moments: np.ndarray) -> bool:
    return len(moments) >= FEWEST_PROBLEMS and math.isqrt(2 * moments.shape[1]) <= MOST_WIDTH


def solve(moments: np.ndarray, ridge: np.ndarray, stretch: float) -> np.ndarray:
    """θ for each row of packed moments, with a slope's diagonal entry d as d · stretch + ridge.

    It is Gaussian elimination with the problems along the last axis. A positive definite matrix
    needs no pivoting.
    """
    width = math.isqrt(2 * moments.shape[1])
    size, first = width - 1, 0
    upper = np.empty((size, width, len(moments)))
    pivots = np.empty((size, len(moments)))
    for i in range(size):
        row = upper[i, i:]
        row[:] = moments[:, first : first + width - i].T
        if i < size - 1:
            row[0] = row[0] * stretch + ridge
        row -= np.einsum("kp,kjp->jp", upper[:i, i] / pivots[:i], upper[:i, i:])
        pivots[i], first = row[0], first + width - i
    theta = upper[:, -1]
    for i in reversed(range(size)):
        theta[i] -= np.einsum("jp,jp->p", upper[i, i + 1 : -1], theta[i + 1 :])
        theta[i] /= pivots[i]
    return theta.T
