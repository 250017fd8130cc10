"""Random formulas and tables, against R 4.2's fits, which scripts/against_r.py has stored."""

import json
from pathlib import Path

import pytest

from tests.support.formula_draws import differences, draw

FITS = json.loads(Path(__file__).with_name("fits_of_r.json").read_text())


@pytest.mark.parametrize("seed", range(len(FITS)))
@pytest.mark.slow
def test_a_random_formula_is_fitted_as_by_r(tmp_path, seed):
    assert differences(draw(seed).fit(tmp_path / "run"), FITS[seed]) == []
