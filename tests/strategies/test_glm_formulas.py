"""Fits through a formula: offsets and no intercept against statsmodels, and R's own fits."""

import json

import numpy as np
import pytest

import fedsim
from tests.strategies.test_glm_inference import ORACLES, covariance, generated, oracle

REST = "thalach + exang + oldpeak"
INTERACTION = "disease ~ age*sex + relevel(factor(cp), '4')"
SPLINE = "ns(thalach, knots=c(120,150), Boundary.knots=c(80,190))"
FROM_R = {
    "poisson_insurance_offset": ("District", "Claims ~ Group + Age + offset(log(Holders))"),
    "poisson_lung_offset": ("inst", "event ~ age + sex + ph.ecog + offset(log(time))"),
    "logistic_heart_main": ("hospital", f"disease ~ age + sex + factor(cp) + {REST}"),
    "logistic_heart_interaction": ("hospital", f"{INTERACTION} + {REST}"),
    "logistic_heart_spline": ("hospital", f"{INTERACTION} + {SPLINE} + exang + oldpeak"),
    "logistic_heart_site_intercepts": (
        "hospital",
        f"disease ~ 0 + hospital + age + sex + factor(cp) + {REST}",
    ),
}


def fitted(path, client, formula, out, words=""):
    data = ["data=csv", f"data.path={path}", f"data.client={client}", f"data.formula={formula}"]
    return fedsim.run([*data, "strategy=glm", f"out='{out}'", *words.split()])


@pytest.mark.slow
@pytest.mark.parametrize("name", FROM_R)
def test_the_fits_of_r_are_matched(real_data, tmp_path, name):
    r = json.loads((real_data / "reference/values.json").read_text())["fits"][name]
    path = real_data / "reference" / r["file"]
    family = "poisson" if name.startswith("poisson") else "auto"
    wanted = {
        "model": {
            "estimate": "estimate",
            "std_error": "se",
            "low": "wald_low",
            "high": "wald_high",
        },
        "robust": {"std_error": "se_HC0"},
    }
    if "se_cluster" in r:
        wanted["cluster"] = {"std_error": "se_cluster"}
    for errors, columns in wanted.items():
        words = f"strategy.family={family} strategy.errors={errors}"
        run = fitted(path, *FROM_R[name], tmp_path / errors, words)
        for ours, theirs in columns.items():
            np.testing.assert_allclose(run.coefficients[ours], list(r[theirs].values()), rtol=1e-6)
        found = [run.summary["result"][key] for key in ("deviance", "log_likelihood")]
        assert found == pytest.approx([r["deviance"], r["logLik"]], rel=1e-6)
        assert run.summary["result"]["degrees_of_freedom"] == r["df_residual"]


@pytest.mark.parametrize(("intercept", "errors"), [(1, "model"), (0, "cluster")])
@pytest.mark.parametrize("family", ORACLES)
def test_an_offset_is_fitted_scored_and_predicted(tmp_path, family, intercept, errors):
    table = generated(family).assign(time=np.linspace(0.5, 3, 400))
    table.to_csv(path := tmp_path / "table.csv", index=False)
    formula = f"y ~ {intercept} + a + b + offset(log(time))"
    words = f"strategy.family={family} strategy.errors={errors} runtime.nodes=2"
    run = fitted(path, "site", formula, tmp_path / "run", words)
    x = np.c_[np.ones((400, intercept)), table[["a", "b"]]]
    fit, expected = oracle(table, x, family, errors, np.log(table["time"]))
    assert list(run.coefficients["term"]) == ["intercept"] * intercept + ["a", "b"]
    np.testing.assert_allclose(run.coefficients["estimate"], fit.params, rtol=1e-7)
    np.testing.assert_allclose(covariance(run), expected, rtol=1e-6)
    assert run.summary["result"]["log_likelihood"] == pytest.approx(fit.llf)

    predicted, metrics = run.predict(table.drop(columns="y")), run.summary["metrics"]
    np.testing.assert_allclose(predicted.iloc[:, -1], fit.mu, rtol=1e-6)
    if family == "binomial":
        assert metrics["train_log_loss"] == pytest.approx(-fit.llf / 400)
    else:
        assert metrics["train_mse"] == pytest.approx(np.mean((table["y"] - fit.mu) ** 2))


def test_an_offset_alone_gives_the_overall_rate(tmp_path):
    table = generated("poisson").assign(time=np.geomspace(1e3, 1e9, 400))
    table.to_csv(path := tmp_path / "table.csv", index=False)
    run = fitted(path, "site", "y ~ offset(log(time))", tmp_path / "run", "strategy.family=poisson")
    (rate,) = run.coefficients["rate_ratio"]
    assert rate == pytest.approx(table["y"].sum() / table["time"].sum(), rel=1e-8)


def test_site_intercepts_are_refused_where_the_formula_has_none(tmp_path):
    generated("gaussian").to_csv(path := tmp_path / "table.csv", index=False)
    with pytest.raises(fedsim.InputError, match="no intercept"):
        fitted(path, "site", "y ~ 0 + a", tmp_path / "run", "strategy.site_intercepts=true")
