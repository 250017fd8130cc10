"""EM for a mixture of regressions over clients, in bare NumPy, from each client's ZᵀZ."""

import time
from pathlib import Path

import numpy as np

from benchmarks.results import Result, Tensors

BLOCK = 4096  # clients whose moments stay in the cache between the two products


def run(path: Path, start: Tensors, rounds: int) -> Result:
    with np.load(path) as file:
        moments = _moments(file["x"], file["y"])
    mixture, seconds = start, []
    for _ in range(rounds):
        began = time.perf_counter()
        mixture = _step(moments, mixture["theta"], mixture["sigma"], mixture["weight"])
        seconds.append(time.perf_counter() - began)
    return Result(seconds, mixture)


def _moments(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The upper triangle of ZᵀZ, with Z = [1, X, y]. x is (clients, rows, dimensions)."""
    upper, lower = np.triu_indices(x.shape[2] + 2)
    moments = np.empty((len(x), len(upper)))
    for first in range(0, len(x), BLOCK):
        part = slice(first, first + BLOCK)
        z = np.dstack([np.ones_like(y[part]), x[part], y[part]])
        moments[part] = (z.mT @ z)[:, upper, lower]
    return moments


def _step(moments: np.ndarray, theta: np.ndarray, sigma: np.ndarray, weight: np.ndarray) -> Tensors:
    v = np.column_stack([theta, -np.ones(len(theta))])
    upper, lower = np.triu_indices(v.shape[1])
    # A client's log-density is linear in its moments, the first of which counts its rows.
    form = v[:, upper] * v[:, lower] * np.where(upper == lower, -0.5, -1) / sigma[:, None] ** 2
    form[:, 0] -= np.log(np.sqrt(2 * np.pi) * sigma)

    sums, members, log_likelihood = np.zeros_like(form), np.zeros(len(v)), 0.0
    for first in range(0, len(moments), BLOCK):
        block = moments[first : first + BLOCK]
        w = form @ block.T
        w += np.log(weight)[:, None]
        top = w.max(axis=0)
        w -= top
        np.exp(np.maximum(w, -200, out=w), out=w)  # denormal numbers are slow
        total = w.sum(axis=0)
        w /= total
        sums += w @ block
        members += w.sum(axis=1)
        log_likelihood += top.sum() + np.log(total).sum()

    full = np.empty((*v.shape, v.shape[1]))
    full[:, upper, lower] = full[:, lower, upper] = sums
    theta = np.linalg.solve(full[:, :-1, :-1], full[:, :-1, -1:])[..., 0]
    rss = full[:, -1, -1] - np.vecdot(theta, full[:, :-1, -1])
    return {
        "theta": theta,
        "sigma": np.sqrt(rss / full[:, 0, 0]),
        "weight": members / len(moments),
        "log_likelihood": np.array(log_likelihood),
    }
