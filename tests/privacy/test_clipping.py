"""No row gets past its bound."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fedsim.privacy import clipping

QUICK = settings(max_examples=60, derandomize=True, deadline=None, database=None)


@settings(QUICK, max_examples=200)
@given(
    arrays(
        np.float32,
        st.tuples(st.just(1), st.sampled_from([1, 7, 1030])),
        elements=st.floats(width=32),
    ),
    st.floats(1e-12, 1e6),
)
def test_no_update_moves_the_sum_by_more_than_the_clip(update, bound):
    moved = clipping.bounded_sum(update, bound)
    assert np.linalg.norm(moved) <= bound
    length = np.linalg.norm(update.astype(float))
    expected = update[0] * (bound / max(length, bound)) if np.isfinite(length) else 0 * moved
    np.testing.assert_allclose(moved, expected, rtol=1e-4, atol=bound * 1e-7)
    clipping.clip(update, bound)
    np.testing.assert_allclose(update[0], expected, rtol=1e-4, atol=bound * 1e-7)


def test_a_long_update_is_clipped_in_full():
    assert np.linalg.norm(clipping.bounded_sum(np.full((1, 20_000_000), 0.3, np.float32), 1.0)) <= 1


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.int8])
def test_a_row_of_any_type_stays_under_the_bound(dtype):
    row = np.r_[100, np.full(9999, 100 * 2**-12.1 if dtype is np.float32 else 1)].astype(dtype)
    assert 0.999 < np.linalg.norm(clipping.bounded_sum(row[None], 1.0)) <= 1


def test_a_huge_row_changes_no_other_rows_clipping():
    rows = np.random.default_rng(0).normal(size=(50, 7)).astype(np.float32)
    beside = np.r_[rows, np.full((1, 7), 1e35, np.float32)]
    clipping.clip(rows, 0.3)
    clipping.clip(beside, 0.3)
    np.testing.assert_array_equal(beside[:-1], rows)
