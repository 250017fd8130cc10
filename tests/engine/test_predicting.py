"""Rows to predict that have a missing cell, or a level that training lacked."""

import numpy as np
import pandas as pd
import pytest

from tests.support.helpers import save, unequal_table

NEW = pd.DataFrame({"site": 1, "a": [0.5, np.nan, 0.5, 0.5], "arm": ["p", "p", None, "z"]})


def table(classes=None):
    rows = unequal_table(classes=classes)
    return rows[["site", "a", "y"]].assign(arm=np.resize(["p", "q"], len(rows)))


@pytest.mark.parametrize("classes", [None, 2])
@pytest.mark.parametrize("words", ["data.missing=drop", "data.formula=y~a*arm"])
def test_a_model_of_complete_rows_predicts_only_those(run, tmp_path, classes, words):
    data = save(table(classes), tmp_path)
    fit = run(data.replace("data.target=y", "") if "~" in words else data, "strategy=glm", words)
    found = fit.predict(NEW)
    assert found.drop(columns="client").notna().all(axis=1).tolist() == [True, False, False, False]
    assert found.drop(columns="client")[1:].isna().all(axis=None)
    pd.testing.assert_frame_equal(found[:1], fit.predict(NEW[:1]), check_categorical=False)


def test_a_model_of_filled_cells_fills_them(run, tmp_path):
    rows = table()
    fit = run(save(rows, tmp_path), "strategy=pooled data.missing=impute")
    intercept, slope, _ = fit.coefficients["estimate"]
    assert fit.predict(NEW)["prediction"][1] == pytest.approx(intercept + slope * rows["a"].mean())
