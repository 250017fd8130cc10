"""A linear program tries to work out each hidden count from all that is shown."""

import numpy as np
import pytest
from scipy.optimize import linprog

from fedsim.stats.suppression import hidden_cells


@pytest.mark.parametrize("seed", range(12))
def test_no_hidden_count_follows_from_the_rest(seed):
    rng = np.random.default_rng(seed)
    levels, sites = rng.integers(2, 5), rng.integers(1, 5)
    inner = rng.choice([0, 1, 1, 2, 4, 5, 30], (levels, sites))
    inner[rng.integers(levels, size=sites), np.arange(sites)] += 5
    counts = np.column_stack([inner.sum(axis=1), inner])
    hidden = hidden_cells(counts, 5)
    assert hidden[(counts > 0) & (counts < 5)].all()

    totals = np.kron(np.eye(levels), np.r_[-1, np.ones(sites)])
    sums = np.vstack([totals, np.tile(np.eye(sites + 1), levels)])
    # The reader even knows which of the hidden counts are above zero.
    bounds = [
        (min(n, 1), None) if h else (n, n) for n, h in zip(counts.flat, hidden.flat, strict=True)
    ]
    for cell in np.eye(counts.size)[hidden.ravel()]:
        low, high = (
            sign * linprog(sign * cell, A_eq=sums, b_eq=sums @ counts.ravel(), bounds=bounds).fun
            for sign in (1, -1)
        )
        assert high - low > 0.99


def test_one_small_count_costs_three_others():
    counts = np.array([[62, 2, 20, 40], [90, 30, 10, 50], [150, 50, 50, 50]])
    assert np.argwhere(hidden_cells(counts, 5)).tolist() == [[0, 1], [0, 2], [1, 1], [1, 2]]
    assert not hidden_cells(counts, 2).any()
