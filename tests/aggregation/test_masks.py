"""The encoding and the masks, against exact sums of fractions."""

from fractions import Fraction

import numpy as np
import pytest

from fedsim.aggregation import masks
from fedsim.aggregation.secure import column_sums, pooled_columns, unmasked_outline
from fedsim.base.errors import RunError


def secret(*numbers):
    return masks.digest(numbers)


def uploads(sums, labels=None, bits=48):
    sites = range(len(sums))
    return [
        masks.masked(
            masks.encoded(sums[i], bits, len(sums), secret(i)),
            bits,
            labels[i] if labels else b"label",
            [secret(i, j) for j in sites if j > i],
            [secret(j, i) for j in sites if j < i],
        )
        for i in sites
    ]


def total(values, bits=48):
    totals, misfits = masks.unmasked(uploads([{"x": each} for each in values], bits=bits))
    return totals["x"], misfits


@pytest.mark.parametrize(
    ("kind", "powers", "bits", "floor"),
    [
        ("float64", (-20, 30), 48, 1e-37),
        ("float32", (-6, 3), 48, 1e-9),
        ("float32", (-6, 6), 64, 1e-9),
        ("float32", (-15, 20), 192, 1e-27),
    ],
)
def test_totals_are_exact_but_for_the_last_digit(kind, powers, bits, floor):
    rng = np.random.default_rng(0)
    values = (rng.uniform(-1, 1, (7, 3, 20)) * 10 ** rng.uniform(*powers, (3, 20))).astype(kind)
    exact = np.vectorize(Fraction)(values.astype(float)).sum(0).astype(float)
    found, misfits = total(values, bits)
    assert found.dtype == kind and not misfits
    assert np.all(np.abs(found - exact) <= np.finfo(kind).eps * np.abs(values).sum(0) + floor)


@pytest.mark.parametrize("kind", ["int64", "float64", "float32"])
def test_counts_add_up_exactly(kind):
    counts = np.random.default_rng(1).choice([0, 1, 2, 3, 4, 8, 1000, 1024], (4, 500))
    np.testing.assert_array_equal(total(counts.astype(kind))[0], counts.sum(0))


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e38])
@pytest.mark.parametrize("kind", ["float32", "float64"])
def test_a_sum_that_does_not_fit_is_flagged_and_shows_nothing_of_the_other_sites(kind, bad):
    found, misfits = total(np.array([[1, 1, 1], [2, 2, 2], [0, 0, bad]], kind))
    assert misfits == ["x"] and np.all(np.abs(found - 3) > 0.1)


def test_a_small_site_is_hidden_below_a_large_sites_last_digit():
    large, small = np.full(200, 1e9 + 0.5), np.full(200, 1.234567e-12)
    codes = [masks.encoded({"x": x}, 48, 2, secret(i))["x"] for i, x in enumerate((large, small))]
    low_bits = [
        Fraction(sum(int.from_bytes(row, "little") for row in rows) % 2**105, 2**128)
        for rows in zip(*codes, strict=True)
    ]
    # They are spread evenly over the large value's last digit, which is 2⁻²³.
    assert np.std(np.array(low_bits, float)) == pytest.approx(2**-23 / 12**0.5, rel=0.15)


def test_sites_that_were_asked_different_things_give_no_sum():
    sums = [{"x": np.ones(3)}] * 3
    with pytest.raises(RunError, match="did not cancel"):
        masks.unmasked(uploads(sums, [b"one", b"one", b"other"]))
    with pytest.raises(RunError, match="did not cancel"):
        masks.unmasked(uploads(sums)[:2])


@pytest.mark.parametrize(
    ("mean", "spread"), [(1e-20, 1e-21), (2e9, 1e-2), (1e30, 1e29), (0.5, 0), (0.1, 0)]
)
def test_column_sums_give_the_pooled_mean_and_variance(mean, spread):
    rng = np.random.default_rng(2)
    parts = [mean + spread * rng.standard_normal(size) for size in (3, 50, 1000)]
    described = [
        {
            "count": len(x),
            "mean": [x.mean() if spread else mean],
            "variance": [x.var() if spread else 0.0],
        }
        for x in parts
    ]
    described = [{"target": each, "columns": {}} for each in [*described, {"count": 0}]]
    sums = [column_sums(each, {}, secret(i)) for i, each in enumerate(described)]
    outlines = list(map(unmasked_outline, described))
    found = pooled_columns(outlines, {}, masks.unmasked(uploads(sums))[0])["target"]
    rows = np.concatenate(parts)
    assert found["count"] == len(rows)
    assert found["mean"] == [pytest.approx(rows.mean(), rel=1e-15, abs=0) if spread else mean]
    assert found["variance"] == [pytest.approx(rows.var(), rel=1e-4, abs=0) if spread else 0]


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_values_that_fit_do_not_wrap_around_in_their_total(sign):
    for size in (8190.9, 8191, 8192, 9000):
        found, misfits = total(np.full((4, 2), sign * size, np.float32))
        assert misfits if size >= 8191 else found == pytest.approx(4 * sign * size, rel=1e-6)
