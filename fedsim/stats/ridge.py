"""Exact ridge regression for many clients at once, each on its own rows."""

import numpy as np

from fedsim.data.rows import Rows, padded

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
