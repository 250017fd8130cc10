"""What is blanked and held out leaves no level of any pattern with a few people."""

import numpy as np
import pandas as pd
import pytest

from fedsim.site.table.blanking import Levels, blanked, folds


def drawn(seed):
    """Often with rare levels, cells that are missing alone and together, and repeated people."""
    rng = np.random.default_rng(seed)
    rows, columns = rng.choice([30, 120, 400, 900]), rng.integers(1, 9)
    chances = [rng.dirichlet(np.ones(rng.integers(1, 5)) / 2) for _ in range(columns)]
    codes = np.column_stack([rng.choice(len(each), rows, p=each) for each in chances])
    gaps = rng.random(codes.shape) < rng.choice([0, 0, 0.01, 0.1, 0.6], columns)
    gaps |= (rng.random((rows, 1)) < 0.2) & (rng.random(columns) < 0.3)
    people = rng.integers(0, rows // 2, rows) if seed % 3 == 0 else None
    return Levels(np.where(gaps, -1, codes), people, int(rng.choice([3, 5, 10])))


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.slow
def test_every_level_of_every_pattern_and_part_has_enough_people(seed):
    levels = drawn(seed)
    blank = blanked(levels)
    assert (blank >= (levels.codes < 0)).all()
    table = pd.DataFrame(levels.codes).mask(blank)
    people = pd.Series(np.arange(len(table)) if levels.people is None else levels.people)
    pattern, parts = list(map(bytes, blank)), folds(levels, blank, 0.2, 0.2, seed)
    for column in table:
        assert (people.groupby([pattern, parts, table[column]]).nunique() >= levels.least).all()


def test_a_table_that_is_safe_stays_whole_and_holds_out_its_share():
    rng = np.random.default_rng(0)
    codes = rng.integers(0, 2, (1000, 6))
    codes[:200, 0] = codes[150:400, 1] = -1
    levels = Levels(codes, None, 5)
    blank = blanked(levels)
    assert (blank == (codes < 0)).all()
    assert np.bincount(folds(levels, blank, 0.2, 0.0, 0))[2] == pytest.approx(200, abs=12)


def test_a_few_who_lack_a_cell_cost_less_than_the_column():
    codes = np.random.default_rng(0).integers(0, 2, (200, 6))
    codes[:2, 0] = -1
    assert blanked(Levels(codes, None, 5)).sum(axis=1).tolist() == [6] * 2 + [0] * 198
