"""Least squares from second moments: M = ZᵀZ with Z = [X, 1, y], stored as its upper triangle."""

import math
from functools import lru_cache

import numpy as np

from fedsim.data import threads
from fedsim.data.rows import Rows, padded, take

# Directions with less than this share of the largest eigenvalue are left out: see `roots.py`.
COLLINEAR = 1e-11
CLIENTS_AT_ONCE = 2**13
SMALL = 2**10  # numbers in a matrix


def client_moments(rows: Rows) -> np.ndarray:
    """A packed M for each client."""
    x = rows.x.reshape(len(rows.x), math.prod(rows.x.shape[1:]))
    width = x.shape[1] + 2
    moments = np.zeros((len(rows.sizes), width * (width + 1) // 2))
    starts, sizes = rows.offsets[:-1], rows.sizes

    def fill(block: slice) -> None:
        for clients, index, real in padded(starts[block], sizes[block], width * width):
            z = np.ones((*index.shape, width))
            z[..., :-2], z[..., -1] = take(x, index), rows.y[index]
            z[~real] = 0
            # BLAS's routine for a matrix times itself is slow to start.
            moments[block][clients] = pack(z.mT @ (z.copy() if z[0].size < SMALL else z))

    threads.each(fill, threads.blocks(len(sizes), CLIENTS_AT_ONCE), len(sizes))
    return moments


def pack(matrices: np.ndarray) -> np.ndarray:
    first, second = _triangle(matrices.shape[-1])
    width = matrices.shape[-1]
    return matrices.reshape(*matrices.shape[:-2], width**2).take(first * width + second, axis=-1)


def unpack(packed: np.ndarray) -> np.ndarray:
    width = math.isqrt(2 * packed.shape[-1])
    matrices = np.empty((*packed.shape[:-1], width, width))
    upper, lower = _triangle(width)
    matrices[..., upper, lower] = matrices[..., lower, upper] = packed
    return matrices


def quadratic_form(v: np.ndarray) -> np.ndarray:
    """The f for which vᵀ M v = f · pack(M)."""
    first, second = _triangle(v.shape[-1])
    return v[..., first] * v[..., second] * np.where(first == second, 1.0, 2.0)


def times(packed: np.ndarray, v: np.ndarray) -> np.ndarray:
    """M_j v_k, as (vectors, entries, clients)."""
    count, width = v.shape
    if width**2 > SMALL:
        return (unpack(packed) @ v.T).T
    # One product for all clients is faster than unpacking, although most of its terms are zero.
    first, second = _triangle(width)
    forms, places = np.zeros((count, width, len(first))), np.arange(len(first))
    forms[:, first, places], forms[:, second, places] = v[:, second], v[:, first]
    return (forms.reshape(count * width, -1) @ packed.T).reshape(count, width, -1)


def least_squares(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """θ = (slopes, intercept) and its residual sum of squares, for unpacked moments."""
    return ranked_least_squares(moments)[:2]


def ranked_least_squares(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """With the rank of the columns, which the same decomposition gives."""
    values, vectors, kept = _spectrum(moments[..., :-1, :-1])
    along = (vectors.mT @ moments[..., :-1, -1:])[..., 0]
    theta = np.vecdot(vectors, (along * kept / np.where(kept, values, 1))[..., None, :])
    v = np.concatenate([theta, -np.ones((*theta.shape[:-1], 1))], axis=-1)
    rss = np.vecdot(v, (moments @ v[..., None])[..., 0])
    return theta, np.maximum(rss, 0), kept.sum(axis=-1)


def inverse(gram: np.ndarray) -> np.ndarray:
    """A generalised inverse, which leaves collinear directions out."""
    values, vectors, kept = _spectrum(gram)
    return (vectors * (kept / np.where(kept, values, 1))[..., None, :]) @ vectors.mT


def rank(gram: np.ndarray, least: float = COLLINEAR) -> np.ndarray:
    values = np.linalg.eigvalsh(_equilibrated(gram)[0])
    return np.sum(values > least * np.maximum(values[..., -1:], 1), axis=-1)


def cancels(theta: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Whether so small a residual variance loses most of its digits in vᵀ M v, for scaled rows."""
    return variance < 1e-7 * (1 + np.vecdot(theta, theta))


def _equilibrated(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    norms = np.sqrt(np.einsum("...ii->...i", gram))
    norms = np.where(norms > 1e-150, norms, 1)[..., None]
    return gram / norms / norms.mT, norms


def _spectrum(gram: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Of the matrix with a unit diagonal, so that the columns' units don't decide what is kept."""
    unit, norms = _equilibrated(gram)
    values, vectors = np.linalg.eigh(unit)
    return values, vectors / norms, values > COLLINEAR * np.maximum(values[..., -1:], 1)


@lru_cache
def _triangle(width: int) -> tuple[np.ndarray, ...]:
    return np.triu_indices(width)


# -- Symmetric matrices as vectors of the same norm, which take half the room.
#
# Noise of deviation s in such a vector is s on the matrix's diagonal, and s/√2 off it.


def packed(matrices: np.ndarray) -> np.ndarray:
    return pack(matrices) * pack(_stretch(matrices.shape[-1]))


def packed_squares(rows: np.ndarray) -> np.ndarray:
    """For each row u, the matrix uuᵀ as a vector. Its norm is ‖u‖²."""
    columns = np.ascontiguousarray(rows.T)
    size = len(columns)
    packed, first = np.empty((size * (size + 1) // 2, len(rows))), 0
    for place, column in enumerate(columns):
        packed[first] = column * column
        last = first + size - place
        np.multiply(columns[place + 1 :], math.sqrt(2) * column, out=packed[first + 1 : last])
        first = last
    return packed.T


def unpacked(vector: np.ndarray) -> np.ndarray:
    matrix = unpack(vector)
    return matrix / _stretch(len(matrix))


def _stretch(width: int) -> np.ndarray:
    return np.sqrt(2 - np.eye(width))


# -- Many small least-squares problems at once, where LAPACK's fixed cost for each would dominate.

FEWEST_PROBLEMS, MOST_WIDTH = 200, 32


def elimination_pays(moments: np.ndarray) -> bool:
    return len(moments) >= FEWEST_PROBLEMS and math.isqrt(2 * moments.shape[1]) <= MOST_WIDTH


def solve_by_elimination(moments: np.ndarray, ridge: np.ndarray, stretch: float) -> np.ndarray:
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


# -- Exact ridge regression for many clients at once, each on its own rows.

# The loss is the mean squared error plus a penalty times ‖slopes‖².
PENALTIES = np.array([0, *np.logspace(-4, 2, 13), 1e6])


def ridge(
    rows: Rows, starts: np.ndarray, sizes: np.ndarray, penalties: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each client and penalty: (slopes, intercept), and the leave-one-out squared error."""
    width = int(np.prod(rows.x.shape[1:]))
    theta = np.zeros((len(sizes), len(penalties), width + 1))
    errors = np.zeros((len(sizes), len(penalties)))
    rounding = 1e-13 if rows.x.dtype == np.float64 else 1e-7
    for clients, index, real in padded(starts, sizes, 3 * width + len(penalties)):
        n, mask = sizes[clients, None, None], real[..., None]
        x = rows.x[index].reshape(*index.shape, width).astype(np.float64) * mask
        y = rows.y[index][..., None] * mask
        x_mean, y_mean = x.sum(1, keepdims=True) / n, y.sum(1, keepdims=True) / n
        y = (y - y_mean) * mask
        u, s, vt = np.linalg.svd((x - x_mean) * mask, full_matrices=False)
        s = s[..., None]
        # Below this a direction is rounding error: a constant or collinear column.
        kept = s > rounding * np.sqrt(np.square(x).sum((1, 2), keepdims=True))
        gain = kept * s / np.where(kept, s**2 + n * penalties, 1)
        projected = gain * (u.mT @ y)
        slopes = vt.mT @ projected
        theta[clients] = np.concatenate([slopes, y_mean - x_mean @ slopes], axis=1).mT

        slack = 1 - 1 / n - np.square(u) @ (gain * s)
        residuals = (y - u @ (s * projected)) / np.maximum(slack, 1e-9)
        # An exact fit says nothing about a row that is left out, so it must never look best.
        squares = np.where(slack > 1e-9, np.square(residuals), np.inf)
        errors[clients] = np.where(mask & (n > 1), squares, 0).sum(1)
    return theta, errors


def standardised_difference(means: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """For each column, between the two groups (rows) that differ most: the later less the first."""
    first, later = np.triu_indices(len(means), 1)
    with np.errstate(divide="ignore", invalid="ignore"):
        pairs = (means[later] - means[first]) / np.sqrt((variances[first] + variances[later]) / 2)
    pairs = np.where(means[later] == means[first], 0, pairs)
    return np.take_along_axis(pairs, np.abs(pairs).argmax(axis=0)[None], 0)[0]
