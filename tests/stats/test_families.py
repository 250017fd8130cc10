"""The families, against SciPy's densities."""

import numpy as np
import pytest
from scipy import stats

from fedsim.stats.families import FAMILIES

ETA = np.linspace(-3, 3, 7)
CASES = {
    "gaussian": (ETA[::-1], stats.norm.logpdf),
    "binomial": (np.arange(7) % 2, stats.bernoulli.logpmf),
    "poisson": (np.arange(7.0), stats.poisson.logpmf),
}


@pytest.mark.parametrize("name", CASES)
def test_a_family_has_its_density_and_that_density_s_derivatives(name):
    family, (y, oracle) = FAMILIES[name], CASES[name]
    below, at, above = (oracle(y, family.mean(ETA + h)) for h in (-1e-4, 0, 1e-4))
    residuals, weights = family.residuals_and_weights(y, ETA)
    assert family.log_density(y, ETA) == pytest.approx(at)
    assert family.deviance(y, ETA) == pytest.approx(2 * (oracle(y, y) - at))
    assert residuals == pytest.approx((above - below) / 2e-4, abs=1e-6)
    assert weights == pytest.approx((2 * at - above - below) / 1e-8, abs=1e-5)
    assert weights == pytest.approx(family.variance(family.mean(ETA)))
