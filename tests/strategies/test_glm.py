import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import fedsim
from tests.support.helpers import coefficients, save, unequal_table

HEART = "data.target=num data.positive=[1,2,3,4] data.test_fraction=0 strategy=glm"
COLUMNS = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"


@pytest.fixture
def heart(real_data):
    path = real_data / "heart_disease/heart_disease.csv"
    return f"data=csv data.path={path} data.client=hospital {HEART}"


@pytest.mark.parametrize(
    ("sites", "from_r"),
    [
        (
            False,
            {
                "intercept": (-4.651163, 0.481248),
                "age": (0.066721, 0.008169),
                "sex": (1.649413, 0.189189),
            },
        ),
        (True, {"age": (0.053513, 0.009414), "sex": (1.379904, 0.202862)}),
    ],
)
def test_heart_disease_matches_r(run, heart, sites, from_r):
    table = coefficients(run(heart, f"data.features=[age,sex] strategy.site_intercepts={sites}"))
    for term, (estimate, error) in from_r.items():
        assert table.loc[term, "estimate"] == pytest.approx(estimate, abs=1e-5)
        assert table.loc[term, "std_error"] == pytest.approx(error, rel=1e-3)


def test_the_hospitals_own_files_give_the_same_run(run, heart, real_data):
    common = "data.test_fraction=0.2 data.na_values.chol=[0] data.categorical=[cp] "
    common += "strategy.site_intercepts=true"
    own = f"data=csv data.path={real_data}/heart_disease/processed.*.data data.columns=[{COLUMNS}]"
    first, second = run(heart, common), run(own, HEART, common)
    assert first.summary["result"] == second.summary["result"]
    assert first.summary["metrics"] == second.summary["metrics"]


def design(table, sites):
    intercepts = pd.get_dummies(table["site"]) if sites else np.ones(len(table))
    return np.column_stack([intercepts, table[["a", "b", "c"]]]).astype(float)


@pytest.mark.parametrize("sites", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_linear_regression_is_that_of_the_pooled_rows(run, tmp_path, sites, seed):
    table = unequal_table(seed)
    found = coefficients(
        run(save(table, tmp_path), f"strategy=glm strategy.site_intercepts={sites} runtime.nodes=3")
    )
    x = design(table, sites)
    estimates, (rss,), *_ = np.linalg.lstsq(x, table["y"])
    freedom = len(x) - x.shape[1]
    errors = np.sqrt(rss / freedom * np.diag(np.linalg.inv(x.T @ x)))
    np.testing.assert_allclose(found["estimate"], estimates, rtol=1e-7)
    np.testing.assert_allclose(found["std_error"], errors, rtol=1e-7)
    np.testing.assert_allclose(
        found["p_value"], 2 * stats.t.sf(abs(estimates / errors), freedom), rtol=1e-5
    )


def test_logistic_regression_with_site_intercepts(run, tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(2, 3, (400, 3)), columns=list("abc")).assign(
        site=np.arange(400) % 5
    )
    table["y"] = (rng.random(400) < special.expit(table["a"] / 3 - table["site"] / 4)).astype(int)
    x = design(table, sites=True)
    estimates = optimize.root(lambda b: x.T @ (table["y"] - special.expit(x @ b)), np.zeros(8)).x
    chances = special.expit(x @ estimates)
    errors = np.sqrt(np.diag(np.linalg.inv(x.T * (chances * (1 - chances)) @ x)))

    result = run(save(table, tmp_path), "strategy=glm strategy.site_intercepts=true")
    np.testing.assert_allclose(coefficients(result)["estimate"], estimates, atol=1e-7)
    np.testing.assert_allclose(coefficients(result)["std_error"], errors, rtol=1e-6)
    np.testing.assert_allclose(
        result.predict(tmp_path / "table.csv")["probability_1"], chances, atol=1e-7
    )


def test_collinear_and_site_level_columns_get_no_standard_error(run, tmp_path):
    table = unequal_table()
    settings = "strategy=glm strategy.site_intercepts=true"
    plain = coefficients(run(save(table, tmp_path), settings))
    result = run(
        save(table.assign(twice=2 * table["a"], region=table["site"] * 0.37), tmp_path), settings
    )
    found = coefficients(result)
    assert found.loc[["twice", "region"]].isna().all(axis=None)
    pd.testing.assert_frame_equal(found.drop(["twice", "region"]), plain)
    assert any("no estimate: twice, region" in warning for warning in result.summary["warnings"])


def test_separation_is_reported(run, tmp_path):
    table = unequal_table()
    summary = run(save(table.assign(y=table["a"] > 0), tmp_path), "strategy=glm").summary
    assert summary["metrics"]["train_accuracy"] == 1
    assert any("separates the classes" in warning for warning in summary["warnings"])


def test_a_model_with_no_columns_is_the_mean(run, tmp_path):
    table = unequal_table()
    found = coefficients(run(save(table[["site", "y"]], tmp_path), "strategy=glm")).loc["intercept"]
    assert (found["estimate"], found["std_error"]) == pytest.approx(
        (table["y"].mean(), table["y"].sem())
    )


def test_many_classes_are_refused(run):
    with pytest.raises(fedsim.InputError, match=r"data\.positive"):
        run("strategy=glm data.target=continent")


def two_classes(rows=300):
    rng = np.random.default_rng(1)
    x = rng.normal(size=rows)
    return pd.DataFrame({"site": np.arange(rows) % 4, "x": x, "y": x + rng.logistic(size=rows) > 0})


def logistic_fit(x, y):
    """Estimates, standard errors and the deviance, with an intercept first."""
    x = np.column_stack([np.ones(len(y)), x])
    estimates = optimize.root(lambda b: x.T @ (y - special.expit(x @ b)), np.zeros(x.shape[1])).x
    chances = special.expit(x @ estimates)
    errors = np.sqrt(np.diag(np.linalg.inv(x.T * (chances * (1 - chances)) @ x)))
    return estimates, errors, -2 * np.log(np.where(y, chances, 1 - chances)).sum()


@pytest.mark.parametrize("rows", [300, 30_000])
def test_a_separating_level_is_not_called_collinear(run, tmp_path, rows):
    table = two_classes(rows).assign(kind=np.where(np.arange(rows) % 3, "b", "c"))
    table.loc[0, "kind"] = "a"
    summary = run(save(table, tmp_path), "strategy=glm").summary
    (warning,) = summary["warnings"]
    assert "separates the classes" in warning
    result, rest = summary["result"], table[1:]
    estimates, errors, _ = logistic_fit(np.c_[rest["x"], rest["kind"] == "c"], rest["y"])
    assert result["degrees_of_freedom"] == rows - 4
    assert result["coefficients"]["x"] == pytest.approx(estimates[1])
    assert result["std_errors"]["x"] == pytest.approx(errors[1])
    assert result["std_errors"]["kind=b"] > 100


@pytest.mark.parametrize("extreme", [1e3, 1e10])
def test_an_extreme_row_is_not_called_separation(run, tmp_path, extreme):
    table = two_classes()
    table.loc[0, ["x", "y"]] = extreme, True
    summary = run(save(table, tmp_path), "strategy=glm").summary
    estimates, errors, _ = logistic_fit(table["x"][1:], table["y"][1:])
    assert summary["result"]["coefficients"]["x"] == pytest.approx(estimates[1], rel=1e-4)
    assert summary["result"]["std_errors"]["x"] == pytest.approx(errors[1], rel=1e-4)
    assert all(warning.startswith("x ") for warning in summary["warnings"])  # of the far value


def test_a_column_that_is_far_apart_between_sites_keeps_its_slope(run, tmp_path):
    table = unequal_table()
    x = design(table, sites=True)
    table["a"] += 1e7 * table["site"]
    settings = "strategy=glm strategy.site_intercepts=true runtime.nodes=3"
    found = coefficients(run(save(table, tmp_path), settings))["estimate"]
    np.testing.assert_allclose(found[-3:], np.linalg.lstsq(x, table["y"])[0][-3:], rtol=1e-6)


def test_the_rows_left_out_are_stated_beside_the_coefficients(run, tmp_path, capsys):
    table = save(unequal_table(), tmp_path)
    held = run(table, "strategy=glm data.test_fraction=0.2 data.validation_fraction=0.1")
    train, validation, test = held.clients[["train_rows", "validation_rows", "test_rows"]].sum()
    result = held.summary["result"]
    assert (result["rows_used"], result["rows_left_out"]) == (train, validation + test)
    assert f"{validation} validation rows and {test} test rows were left out" in result["note"]
    assert "data.validation_fraction=0 data.test_fraction=0" in result["note"]
    assert result["note"] in " ".join(capsys.readouterr().out.split())

    result = run(table, "strategy=glm").summary["result"]
    assert (result["rows_left_out"], result["note"]) == (0, None)

    incomplete = unequal_table()
    incomplete.loc[[0, 5, 9], "y"] = np.nan
    result = run(save(incomplete, tmp_path), "strategy=glm").summary["result"]
    assert (result["rows_used"], result["rows_left_out"]) == (len(incomplete) - 3, 3)


def test_only_a_model_that_may_have_failed_is_said_to_lose_to_a_constant(run, tmp_path):
    # The logistic curve passes a half at x = 2, where two of three rows have no event.
    rows = [(0, 0)] * 40 + [(1, 0)] * 10 + [(1, 1)] * 8 + [(2, 0)] * 2 + [(2, 1)]
    table = save(pd.DataFrame(rows, columns=["x", "y"]).assign(site="a"), tmp_path)
    fitted = run(table, "strategy=glm").summary
    assert fitted["metrics"]["train_accuracy"] < fitted["metrics"]["constant_train_accuracy"]
    assert not any("constant prediction" in each for each in fitted["warnings"])
    trained = run(table, "strategy=fedavg data.test_fraction=0 rounds=30").summary
    assert any("train_accuracy is worse" in each for each in trained["warnings"])
