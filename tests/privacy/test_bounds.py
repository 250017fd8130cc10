"""An audit's lower bounds on ε."""

import numpy as np

from fedsim.audit.attack import lower_bounds


def test_the_bounds_rarely_exceed_the_truth_and_are_not_idle():
    rng, mu = np.random.default_rng(0), 1 / 1.081162  # ε = 4 at δ = 1e-5
    bounds = np.array(
        [lower_bounds(*rng.normal([[mu], [0]], 1, (2, 2000)), 1e-5) for _ in range(200)]
    )
    assert np.mean(bounds.max(axis=1) > 4) <= 0.05
    assert np.median(bounds[:, 1]) > 3
