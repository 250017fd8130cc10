"""The page's coefficient table and forest plot."""

import html

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from fedsim.base.errors import InputError
from fedsim.report import coefficients
from fedsim.report.page import report
from fedsim.report.runs import Entry, RunSet
from tests.support.helpers import save, unequal_table
from tests.support.studies import cohort, fit

NAMES = {"a": "<script>alert(1)</script>", "b": r"$\nope{$", "c": "=1+1"}


def charts(run):
    return list(coefficients.charts(RunSet([Entry(run, "glm")], None)))


@pytest.mark.parametrize("classes", [None, 2])
def test_a_file_without_intervals_gets_those_of_its_p_values(run, tmp_path, classes):
    table = unequal_table(classes=classes).rename(columns=NAMES)
    fitted = run(save(table, tmp_path), "strategy=glm")
    path = fitted.folder / "coefficients.csv"
    stored = pd.read_csv(path).drop(columns=["low", "high"], errors="ignore")
    stored.to_csv(path, index=False)

    (chart,) = charts(fitted)
    half = (stats.norm if classes else stats.t(len(table) - 4)).ppf(0.975) * stored["std_error"]
    ends = np.column_stack([stored["estimate"] - half, stored["estimate"] + half])
    np.testing.assert_allclose(chart.tables[0][["low", "high"]], ends)
    (axes,) = chart.panels
    drawn = np.array(axes.collections[0].get_segments())[:, :, 0]
    np.testing.assert_allclose(drawn, np.exp(ends[1:]) if classes else ends[1:])
    assert [label.get_text() for label in axes.get_yticklabels()] == list(NAMES.values())


def test_the_page_says_how_rows_were_weighed():
    (chart,) = charts(fit(cohort(rows=90), "ill ~ arm", "data.weights=weight"))
    assert {"The rows have sampling weights.", "The errors are robust."} <= {*chart.notes}


def test_names_stay_text_and_damage_is_named(run, tmp_path):
    fitted = run(save(unequal_table().rename(columns=NAMES), tmp_path), "strategy=glm")
    page = report([fitted.folder], None).read_text()
    assert "<script" not in page
    assert all(f">{html.escape(name)}</td>" in page for name in NAMES.values())
    assert (fitted.folder / "report_figures" / "coefficients.svg").is_file()

    (fitted.folder / "coefficients.csv").write_text("term,estimate,std_error\na,many,1\n")
    with pytest.raises(InputError, match=r"coefficients\.csv is damaged"):
        charts(fitted)


def test_a_run_without_standard_errors_has_no_such_section(run, tmp_path):
    assert not charts(run(save(unequal_table(), tmp_path), "strategy=pooled"))


def test_a_ratio_stands_beside_its_own_interval(run, tmp_path):
    (chart,) = charts(run(save(unequal_table(classes=2), tmp_path), "strategy=glm"))
    ratios = ["odds_ratio", "ratio_low", "ratio_high"]
    assert list(chart.tables[0])[-5:] == ["low", "high", *ratios]


def test_a_mixed_model_shows_the_variances_of_a_balanced_anova(run, tmp_path):
    rng = np.random.default_rng(0)
    y = 3 * rng.normal(size=(12, 1)) + rng.normal(size=(12, 8))
    table = pd.DataFrame({"site": np.repeat(range(12), 8), "y": y.ravel()})
    data = save(table, tmp_path).replace("data.target=y", "data.formula=y~1+(1|site)")
    (chart,) = charts(run(data, "strategy=mixed"))
    within = y.var(axis=1, ddof=1).mean()
    between = y.mean(axis=1).var(ddof=1) - within / 8
    np.testing.assert_allclose(chart.tables[1]["std_dev"] ** 2, [between, within], rtol=1e-4)
