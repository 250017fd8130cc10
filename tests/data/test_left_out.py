"""Rows with a missing cell, or with a level that data.public doesn't list."""

import numpy as np
import pandas as pd
import pytest

import fedsim

PUBLIC = "data.public={x:{center:0,scale:1},y:{center:0,scale:1},ward:[p,q]}"


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    ward, x = rng.choice(list("pqr"), 120), rng.normal(size=120)
    y = x + 3 * (ward == "r") + rng.normal(size=120)
    return pd.DataFrame({"site": np.repeat(list("abc"), 40), "x": x, "ward": ward, "y": y})


def words(table, folder):
    table.to_csv(folder / "t.csv", index=False)
    return f"data=csv data.path={folder}/t.csv data.client=site data.formula=y~x+ward strategy=glm"


def test_the_output_says_whose_rows_are_lost_and_whose_are_left(run, table, tmp_path, capsys):
    table.loc[[0, *range(45, 120)], "x"] = np.nan
    table.loc[[0, 1], "y"] = np.nan
    result = run(words(table, tmp_path))
    said = " ".join(result.summary["warnings"])
    assert "40 of 40 at c, 35 of 40 at b, 2 of 40 at a. 38 of the 43 rows used are from a" in said
    assert "No row is left of these clients: c." in said
    assert "38 of the 43 rows" in " ".join(capsys.readouterr().err.split())
    cells = pd.read_csv(result.folder / "missing.csv").set_index(["column", "client"])["missing"]
    assert cells["(rows left out)"].to_dict() == {"a": 2, "b": 35, "c": 40}


def test_an_unlisted_level_is_dropped_or_refused_as_asked(run, table, tmp_path):
    result, listed = run(words(table, tmp_path), PUBLIC), table[table["ward"] != "r"]
    design = np.c_[np.ones(len(listed)), listed["x"], listed["ward"] == "q"]
    fitted = pd.read_csv(result.folder / "coefficients.csv")["estimate"]
    np.testing.assert_allclose(fitted, np.linalg.lstsq(design, listed["y"])[0], atol=1e-6)
    with pytest.raises(fedsim.InputError, match=r"of ward that data\.public doesn't list: r"):
        run(words(table, tmp_path), PUBLIC, "data.missing=error")
