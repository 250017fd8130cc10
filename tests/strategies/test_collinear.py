"""Powers of a year, against NumPy on the same polynomial of a centred year."""

import numpy as np
import pandas as pd
import pytest

from tests.support.helpers import coefficients, save


def powers(degree):
    """The table, and the same columns in a basis that is easy to solve."""
    rng = np.random.default_rng(0)
    year = rng.integers(1960, 2001, 300).astype(float)
    centred = (year - 1980) / 15
    table = pd.DataFrame({f"year{power}": year**power for power in range(1, degree + 1)})
    y = centred**degree + rng.normal(size=300)
    return table.assign(site=np.arange(300) % 6, y=y), np.vander(centred, degree + 1)


@pytest.mark.parametrize("degree", [3, 4])
def test_glm_fits_powers_of_a_year(run, tmp_path, degree):
    table, x = powers(degree)
    result = run(save(table, tmp_path), "strategy=glm runtime.nodes=2")
    estimates, (rss,), *_ = np.linalg.lstsq(x, table["y"])
    error = np.sqrt(rss / (299 - degree) * np.linalg.inv(x.T @ x)[0, 0])
    highest = coefficients(result).loc[f"year{degree}", ["estimate", "std_error"]]
    np.testing.assert_allclose(highest * 15**degree, [estimates[0], error], rtol=1e-3)
    assert not result.summary["warnings"]


@pytest.mark.parametrize("degree", [3, 4])
def test_em_fits_powers_of_a_year(run, tmp_path, degree):
    table, x = powers(degree)
    odd = table["site"] % 2 == 1
    table.loc[odd, "y"] *= -1
    summary = run(save(table, tmp_path), "strategy.components=2 strategy.starts=8").summary
    rss = sum(np.linalg.lstsq(x[rows], table["y"][rows])[1][0] for rows in (odd, ~odd))
    assert summary["metrics"]["train_mse"] == pytest.approx(rss / 300, rel=1e-3)
    assert not summary["warnings"]


def test_blend_fits_the_cube_of_a_year(run, tmp_path):
    table, x = powers(3)
    summary = run(save(table, tmp_path), "strategy=blend").summary
    assert summary["metrics"]["train_mse"] < 1.01 * np.linalg.lstsq(x, table["y"])[1][0] / 300
    assert not summary["warnings"]


@pytest.mark.parametrize("strategy", ["glm", "fedem strategy.components=1", "blend"])
def test_powers_beyond_double_precision_are_reported(run, tmp_path, strategy):
    warnings = run(save(powers(8)[0], tmp_path), f"strategy={strategy}").summary["warnings"]
    assert any("predictions are affected: subtract" in warning for warning in warnings)


@pytest.mark.parametrize("strategy", ["fedem strategy.components=1", "blend"])
def test_levels_that_imply_each_other_get_no_advice_on_digits(run, tmp_path, strategy):
    table, _ = powers(1)
    table["school"] = np.resize(["boys", "girls", "mixed"], len(table))
    table["kind"] = np.where(table["school"] == "mixed", "mixed", "single")
    warnings = run(save(table, tmp_path), f"strategy={strategy}").summary["warnings"]
    assert not any("digits" in warning for warning in warnings)


def test_blend_reports_a_column_that_one_client_dwarfs(run, tmp_path):
    table, _ = powers(1)
    table.loc[table["site"] == 0, "year1"] *= 1e7
    warnings = run(save(table, tmp_path), "strategy=blend").summary["warnings"]
    assert any("overall spread: year1." in warning for warning in warnings)
