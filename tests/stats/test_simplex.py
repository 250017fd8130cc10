"""Quadratic programs on the simplex, against PIQP."""

import numpy as np
import pytest
from fedsim.strategies.personal.qagg import minimise_on_simplex
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.oracles import piqp_minimum


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.integers(1, 80),
    st.integers(1, 100),
    st.sampled_from([0, 1e-6, 0.01, 1]),
    st.booleans(),
    st.integers(0, 999),
)
def test_the_solver_matches_piqp(size, rank, pull, duplicates, seed):
    rng = np.random.default_rng(seed)
    points, linear = rng.normal(size=(size, rank)) / rank**0.5, pull * rng.normal(size=size)
    if duplicates:
        copied = rng.integers(size, size=size)
        points, linear = points[copied], np.where(rng.random(size) < 0.5, linear[copied], linear)
    gram = points @ points.T
    for start in (None, rng.dirichlet(np.ones(size))):
        w = minimise_on_simplex(gram, linear, start)
        assert w.min() >= 0
        assert w.sum() == pytest.approx(1, abs=1e-12)
        assert w @ gram @ w + linear @ w == pytest.approx(piqp_minimum(gram, linear), abs=1e-8)
