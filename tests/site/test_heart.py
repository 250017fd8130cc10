"""The four heart hospitals, with unedited drafts."""

import numpy as np
import pandas as pd
import pytest

import fedsim
from tests.support.hospitals import Hospitals

pytestmark = pytest.mark.slow

# R's glm and lmer on the published tables: the rows, the estimates and their errors.
FITS = {
    "I(num > 0) ~ age + sex": (
        895,
        [-4.906584, 0.07040359, 1.717563],
        [0.4965349, 0.008418745, 0.1969674],
    ),
    "I(num > 0) ~ age + sex + factor(cp)": (
        875,
        [-5.285133, 0.0616283, 1.538931, -0.8846414, 0.1569225, 1.982059],
        [0.7101574, 0.009800151, 0.2230782, 0.4361378, 0.3971059, 0.3842262],
    ),
    "I(num > 0) ~ age + sex + cp + trestbps": (
        809,
        [-9.4313, 0.05707907, 1.531292, 1.292595, 0.007981131],
        [0.8913014, 0.01034631, 0.2216617, 0.1131863, 0.004750654],
    ),
    "I(num > 0) ~ age + sex + cp + trestbps + chol": (
        761,
        [-8.82915, 0.05351013, 1.46759, 1.230333, 0.01169786, -0.002904514],
        [0.9330003, 0.01063556, 0.2303768, 0.1163857, 0.005016722, 0.0009173411],
    ),
    "I(num > 0) ~ age + sex + thalach + exang + oldpeak": (
        809,
        [-0.8958183, 0.03303558, 1.426323, -0.02037822, 1.382901, 0.6432518],
        [0.9260413, 0.01065036, 0.225895, 0.00393643, 0.2050158, 0.1007868],
    ),
    "I(num > 0) ~ age + sex + fbs": (
        678,
        [-5.02324, 0.06782335, 1.692646, 0.2729992],
        [0.5748832, 0.009802101, 0.2246835, 0.2423264],
    ),
    "I(num > 0) ~ I(age > 55) + sex + factor(restecg)": (
        895,
        [-1.680965, 1.184648, 1.661556, 0.3508737, 0.005930134],
        [0.1984754, 0.1554503, 0.1962486, 0.2031341, 0.1927221],
    ),
    "I(num > 0) ~ age + I(age^2) + sex + slope": (
        555,
        [-7.169694, 0.1229782, -0.0007742119, 1.75806, 1.213508],
        [3.021808, 0.1141375, 0.00106618, 0.2402535, 0.1798628],
    ),
    "thalach ~ age + sex + log(age)": (
        829,
        [509.1693, 1.132841, -11.62018, -106.8462],
        [112.0783, 0.7651805, 1.985262, 38.50962],
    ),
    "thalach ~ age + sex + (1 | client)": (
        829,
        [193.1321, -1.008788, -6.463738],
        [7.702798, 0.09000927, 1.888516],
    ),
}


def test_a_cohort_table_and_ten_fits_run_and_equal_rs(real_data, tmp_path, monkeypatch):
    table = pd.read_csv(real_data / "heart_disease/heart_disease.csv", dtype=str)
    tables = {site: rows.drop(columns="hospital") for site, rows in table.groupby("hospital")}
    hospitals = Hospitals(tmp_path, tables, monkeypatch)
    with fedsim.connect(hospitals.words()) as study:
        cohort = study.describe().set_index(["variable", "level"])
        runs = {formula: study.fit(formula) for formula in FITS}

    published = hospitals.published()
    assert cohort.loc[("(rows)", ""), "count"] == len(published) > 0.97 * len(table)
    assert cohort.loc[("age", ""), "mean"] == pytest.approx(published["age"].mean())
    assert cohort.loc["cp", "count"].tolist() == [
        *published["cp"].value_counts(dropna=False).sort_index()
    ]
    for formula, (rows, estimates, errors) in FITS.items():
        run = runs[formula]
        assert run.summary["secure"] and "some cells are blanked" in " ".join(
            run.summary["warnings"]
        )
        assert run.summary["result"]["rows_used"] == rows
        np.testing.assert_allclose(run.coefficients["estimate"], estimates, rtol=2e-5)
        np.testing.assert_allclose(run.coefficients["std_error"], errors, rtol=2e-5)
    assert "take no part" in " ".join(runs["I(num > 0) ~ age + sex + fbs"].summary["warnings"])
