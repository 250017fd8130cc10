"""Who takes part in each round."""

from functools import partial

import numpy as np
import pytest

from fedsim import participation
from fedsim.base import randomness


def cohorts(schedule, population, rounds):
    cohort = schedule.schedule(population, population, partial(randomness.generator, 0))
    return [cohort(round_) for round_ in range(1, rounds + 1)]


def test_uniform_and_poisson_cohorts():
    uniform = cohorts(participation.Uniform(per_round=10, dropout=0), 50, 2000)
    poisson = cohorts(participation.Poisson(per_round=10, dropout=0), 50, 2000)
    assert {len(set(cohort)) for cohort in uniform} == {10}
    assert np.var([len(cohort) for cohort in poisson]) == pytest.approx(50 * 0.2 * 0.8, rel=0.1)
    for drawn in (uniform, poisson):
        np.testing.assert_allclose(np.bincount(np.concatenate(drawn)) / 2000, 0.2, atol=0.04)


def test_cyclic_cohorts_take_turns():
    drawn = cohorts(participation.Cyclic(per_round=4, dropout=0), 10, 6)
    assert sorted(np.concatenate(drawn[:3])) == list(range(10))
    assert max(map(len, drawn)) == 4
    assert all(np.array_equal(a, b) for a, b in zip(drawn[:3], drawn[3:], strict=True))


def test_dropout_is_keyed_by_client_and_round():
    schedule, everyone = participation.All(dropout=0.3), np.arange(20_000)
    first, second = (schedule.present(everyone, 0, round_) for round_ in (1, 2))
    assert len(first) / 20_000 == pytest.approx(0.7, abs=0.02)
    assert len(np.intersect1d(first, second)) / 20_000 == pytest.approx(0.49, abs=0.02)
    np.testing.assert_array_equal(schedule.present(everyone[::2], 0, 1), first[first % 2 == 0])
