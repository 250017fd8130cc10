"""The paired interval: against Student's, and by how often it covers the truth."""

import numpy as np
import pytest
from scipy import stats

from fedsim.data.rows import Rows
from fedsim.metrics import paired
from fedsim.metrics.scores import assign_groups, group_totals, groups_of
from fedsim.site.rules import coarse_scores


def scores(values, sizes, least=1, whole_clients=False):
    """From a value for each seed and row, as the clients would send them."""
    rows = Rows(None, None, np.r_[0, np.cumsum(sizes)])
    ids = np.arange(len(sizes))
    groups = assign_groups(rows, ids, ids, "clients" if whole_clients else "rows")
    sums = [group_totals(groups, {"x": v}) for v in values]
    sums = [coarse_scores(each, least) if least > 1 else each for each in sums]
    totals, counts = ([groups_of(each)[name] for each in sums] for name in ("x", "rows"))
    return paired.Scores(values.mean(axis=1), np.array(totals), np.array(counts))


def test_with_a_row_in_each_group_it_is_students_paired_interval():
    first, second = np.random.default_rng(0).normal(size=(2, 1, 30))
    ones = np.ones(30, int)
    found = paired.margin(*(scores(v, ones, whole_clients=True) for v in (first, second)), True)
    low, high = stats.ttest_rel(first[0], second[0]).confidence_interval()
    assert found == pytest.approx((high - low) / 2)


def test_without_rows_it_is_students_or_welchs_over_the_seeds():
    first, second = np.random.default_rng(0).normal(size=(2, 6)) * [[1], [3]]
    for same, test in (
        (True, stats.ttest_rel(first, second)),
        (False, stats.ttest_ind(first, second, equal_var=False)),
    ):
        found = paired.margin(paired.Scores(first), paired.Scores(second), same)
        assert found == pytest.approx(np.ptp(test.confidence_interval()) / 2)
    assert np.isnan(paired.margin(paired.Scores(first[:1]), paired.Scores(second[:1]), True))
    assert np.isnan(paired.margin(paired.Scores(np.ones(3)), paired.Scores(np.ones(3) / 3), True))


@pytest.mark.parametrize(
    ("seeds", "of_rows", "of_seeds", "of_both", "of_clients", "least"),
    [
        (1, 1, 0, 0, 0, 1),
        (1, 1, 0, 0, 0, 5),
        (3, 1, 0, 0, 0, 1),
        (3, 0, 0, 1, 0, 1),
        (3, 1, 0.1, 0.5, 0, 1),
        (5, 0.2, 0.5, 0.2, 0, 1),
        (1, 1, 0, 0, 1, 1),
    ],
)
@pytest.mark.slow
def test_it_covers_zero_for_equal_methods(seeds, of_rows, of_seeds, of_both, of_clients, least):
    rng, sizes, covered = np.random.default_rng(1), np.resize([3, 9, 15], 18), []
    for _ in range(1000):
        hard = 5 * rng.exponential(size=sizes.sum())  # for both methods alike
        values = (
            hard
            + of_rows * rng.exponential(size=(2, 1, sizes.sum()))
            + of_seeds * rng.normal(size=(2, seeds, 1))
            + of_both * rng.normal(size=(2, seeds, sizes.sum()))
            + of_clients * rng.normal(size=(2, 1, len(sizes))).repeat(sizes, axis=2)
        )
        first, second = (scores(each, sizes, least, bool(of_clients)) for each in values)
        gap = first.by_seed.mean() - second.by_seed.mean()
        covered.append(abs(gap) <= paired.margin(first, second, True))
    assert 0.93 <= np.mean(covered) <= 0.98


@pytest.mark.parametrize(
    ("of_rows", "of_seeds", "of_both"), [(1, 1, 0), (1, 10, 0), (0, 3, 1), (1, 10, 1)]
)
def test_three_seeds_cover_95_percent_where_they_matter_most(of_rows, of_seeds, of_both):
    """The arguments are the parts of the mean difference's variance."""
    rng, trials, groups = np.random.default_rng(0), 3000, 30
    gaps = (
        np.sqrt(of_rows * groups) * rng.normal(size=(trials, 1, groups))
        + np.sqrt(of_seeds * 3) * rng.normal(size=(trials, 3, 1))
        + np.sqrt(of_both * 3 * groups) * rng.normal(size=(trials, 3, groups))
    )
    ones = np.ones((3, groups))
    rival = paired.Scores(np.ones(3), ones, ones)
    margins = [paired.margin(paired.Scores(g.mean(1), g, ones), rival, True) for g in gaps + 1]
    error = np.sqrt(0.95 * 0.05 / trials)
    assert 0.95 - 2 * error <= np.mean(np.abs(gaps.mean(axis=(1, 2))) <= margins) <= 0.98


@pytest.mark.parametrize("lead", [0, 1, 4, 7])
def test_a_lead_of_a_few_rows_is_judged_as_by_the_sign_test(lead):
    right, ones = np.ones((1, 90)), np.ones(90, int)
    pair = (scores(v, ones, whole_clients=True) for v in (right, right * (np.arange(90) >= lead)))
    margin = paired.margin(*pair, True, counts=True)
    assert margin > 0
    assert (lead / 90 > margin) == (2 * 0.5**lead < 0.05)


@pytest.mark.parametrize("rows", [3, 5, 9, 61, 700])
def test_merged_groups_have_enough_rows_and_lose_none(rows):
    rng = np.random.default_rng(rows)
    values = rng.normal(size=rows)
    sums = group_totals(rng.integers(100, size=rows), {"x": values})
    found = groups_of(coarse_scores(sums, 5))
    assert found["rows"][found["rows"] > 0].min() >= min(5, rows)
    assert (found["rows"].sum(), found["x"].sum()) == (rows, pytest.approx(values.sum()))
    assert not found["x"][found["rows"] == 0].any()
