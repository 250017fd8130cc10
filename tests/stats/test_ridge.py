"""Ridge regression, against plain solves."""

import numpy as np
import pytest

from fedsim.data.rows import Rows
from fedsim.stats import moments


@pytest.mark.parametrize("seed", range(5))
def test_ridge_and_its_leave_one_out_error(seed):
    rng = np.random.default_rng(seed)
    sizes, penalties = rng.integers(2, 12, 6), np.array([0.01, 1.0])
    rows = Rows(
        rng.normal(size=(sizes.sum(), 5)), rng.normal(size=sizes.sum()), np.r_[0, sizes.cumsum()]
    )
    theta, errors = moments.ridge(rows, rows.offsets[:-1], sizes, penalties)

    def fit(x, y, penalty):
        return np.linalg.solve(x.T @ x + np.diag([penalty] * 5 + [0]), x.T @ y)

    for client, (first, n) in enumerate(zip(rows.offsets, sizes, strict=False)):
        x, y = np.c_[rows.x[first : first + n], np.ones(n)], rows.y[first : first + n]
        for column, penalty in enumerate(n * penalties):
            np.testing.assert_allclose(theta[client, column], fit(x, y, penalty), atol=1e-9)
            left_out = [x[i] @ fit(np.delete(x, i, 0), np.delete(y, i), penalty) for i in range(n)]
            assert errors[client, column] == pytest.approx(np.square(y - left_out).sum())
