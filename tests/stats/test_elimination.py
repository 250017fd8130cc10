import numpy as np
import pytest

from fedsim.stats.moments import pack, solve_by_elimination


@pytest.mark.parametrize(("slopes", "rows"), [(0, 3), (1, 5), (6, 20), (6, 3)])
def test_it_gives_each_problems_ridge_regression(slopes, rows):
    rng = np.random.default_rng(0)
    z = rng.standard_normal((7, rows, slopes + 2))
    z[..., -2] = 1
    ridges = rng.uniform(1e-6, 1, 7)
    theta = solve_by_elimination(pack(z.mT @ z), ridges, stretch=1.5)
    for own, ridge, found in zip(z, ridges, theta, strict=True):
        penalties = np.r_[ridge + 0.5 * np.square(own[:, :-2]).sum(axis=0), 0]
        x = np.vstack([own[:, :-1], np.diag(np.sqrt(penalties))])
        expected = np.linalg.lstsq(x, np.r_[own[:, -1], np.zeros(slopes + 1)])[0]
        np.testing.assert_allclose(found, expected, atol=1e-10)
