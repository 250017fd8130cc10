"""Fits whose rows can't bear out a number, which must then be blank, refused or warned of."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import fedsim
from tests.support.helpers import coefficients


def patients(count=1200, sites=40):
    rng, rows = np.random.default_rng(0), np.arange(count)
    table = pd.DataFrame({"site": rows // 3 % sites, "pid": rows // 3})
    table = table.assign(age=rng.normal(size=count), drug=rng.integers(0, 2, count))
    risk = table["age"] / 2 + rng.normal(0, 0.3, sites)[table["site"]]
    return table.assign(
        sbp=risk + rng.normal(size=count),
        died=(rng.random(count) < expit(risk)).astype(int),
        days=rng.exponential(np.exp(-risk)),
        visits=rng.poisson(2 * np.exp(risk)),
        bursts=rng.poisson(2 * np.exp(risk) * rng.gamma(1, 1, count)),
    )


@pytest.fixture
def fit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def fitted(table, formula, *words):
        return fedsim.run(["data.client=site", f"data.formula={formula}", *words], data=table)

    return fitted


def test_a_subgroup_with_only_status_1_of_1_and_2_has_no_events(fit):
    table = patients().assign(status=lambda t: np.where(t["age"] > 0, t["died"] + 1, 1))
    with pytest.raises(fedsim.InputError, match="has the one class 1"):
        fit(table, "Surv(days, status) ~ drug", "data.where=age < 0")
    assert (
        fit(table.assign(status=1), "Surv(days, status) ~ drug").summary["result"]["events"] == 1200
    )


@pytest.mark.parametrize(
    ("target", "rows", "errors"),
    [
        ("died", "site == 2 & drug == 1", "strategy.errors=cluster"),
        ("Surv(days, died)", "site == 2 & drug == 1", "strategy.errors=cluster"),
        ("sbp", "pid == 7", "data.person=pid"),
        ("sbp", "index == 7", "strategy.errors=robust"),
    ],
)
def test_a_term_that_rests_on_one_has_no_sandwich_error(fit, target, rows, errors):
    table = patients().assign(rare=lambda t: t.eval(rows).astype(int))
    found = coefficients(fit(table, f"{target} ~ age + rare", errors))["std_error"]
    assert np.isnan(found["rare"]) and found["age"] > 0


@pytest.mark.parametrize(("target", "is_warned"), [("visits", False), ("bursts", True)])
@pytest.mark.parametrize("sites", [6, 400])
def test_a_mixed_poisson_fit_warns_of_overdispersion(fit, target, is_warned, sites):
    run = fit(patients(sites=sites), f"{target} ~ age + (1 | site)", "strategy.family=poisson")
    assert ("overdispersed" in " ".join(run.summary["warnings"])) == is_warned


def test_a_mixed_logistic_fit_warns_of_separation(fit):
    table = patients(sites=6).assign(rare=lambda t: ((t.index < 30) & (t["died"] == 0)) * 1)
    warnings = fit(table, "died ~ age + rare + (1 | site)").summary["warnings"]
    assert "rare may really be infinite" in " ".join(warnings)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
@pytest.mark.parametrize(("other", "is_known"), [("arm", False), ("twice", True)])
def test_means_are_standardised_only_where_the_rows_determine_them(fit, family, other, is_known):
    table = patients(sites=4)
    table["arm"] = np.where(table["drug"], np.where(table["died"], "A", "B"), "none")
    table["twice"] = 2 * table["age"]
    words = f"strategy.family={family}", "strategy.standardise=drug"
    means = fit(table, f"bursts ~ drug + age + {other}", *words).table("standardised")
    assert means["estimate"].notna().tolist() == [is_known] * 3


def test_a_meta_analysis_is_the_same_in_any_unit_of_the_weights(fit):
    table = patients(sites=4).assign(w=lambda t: 1.5 + np.sin(t.index))
    each = (table, table.assign(w=table["w"] * 1e-9))
    fits = [fit(t, "died ~ drug + age", "strategy=meta", "data.weights=w") for t in each]
    np.testing.assert_allclose(*(coefficients(run)["estimate"] for run in fits), rtol=1e-8)


def test_a_second_fit_after_a_study_has_closed_says_so(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with fedsim.connect("data.client=site", data=patients()) as study:
        run = study.fit("died ~ drug")
    with pytest.raises(fedsim.InputError, match="DataFrame is no longer held"):
        run.standardise("drug")


def test_a_term_that_light_rows_inform_keeps_its_error(fit):
    table = patients(sites=1).assign(w=lambda t: np.where(t["died"], 1, 200.5))
    found = coefficients(fit(table, "Surv(days, died) ~ age + drug", "data.weights=w"))
    assert found["std_error"].notna().all()


def two_groups(clients):
    rng, site = np.random.default_rng(0), np.repeat(np.arange(clients), 10)
    x, sign = rng.normal(size=len(site)), site % 2 * 2 - 1
    level = np.where((sign > 0) & (rng.random(len(site)) < 0.5), "v", "u")
    y = 2 * sign * x + 5 * (level == "v") + rng.normal(size=len(site))
    return pd.DataFrame({"site": site, "x": x, "level": level, "y": y})


def test_a_group_has_no_coefficient_for_a_level_that_it_lacks(fit):
    run = fit(two_groups(60), "y ~ x + level", "strategy=fedem", "strategy.components=2")
    found = run.coefficients.pivot(index="component", columns="term", values="estimate")
    assert found.sort_values("x")["level=v"].tolist() == pytest.approx(
        [np.nan, 5], abs=0.4, nan_ok=True
    )


REHEARSAL = "privacy=gaussian", "privacy.noise_source=seed", "data.test_fraction=0"
BOUNDS = "x:{low:-4,high:4},y:{low:-15,high:15}"


@pytest.mark.slow
@pytest.mark.parametrize(("levels", "is_warned"), [("u,v", False), ("u,v,w", True)])
def test_private_em_warns_of_a_level_that_no_row_has(fit, levels, is_warned, capsys):
    words = "strategy=fedem", "strategy.components=2", f"data.public={{{BOUNDS},level:[{levels}]}}"
    run = fit(two_groups(2000), "y ~ x + level", *REHEARSAL, *words)
    assert ("The noise hides level=w," in " ".join(run.summary["warnings"])) == is_warned
    run.predict(two_groups(2))
    assert "all rows get the groups' mean" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedem", "glm", "dp_sgd", None])
def test_an_intercept_alone_is_the_mean(fit, method):
    table, public = two_groups(1000), "data.public={y:{low:-15,high:15}}"
    words = [f"strategy={method}", *REHEARSAL, public] if method else ["strategy=fedem"]
    words += ["strategy.components=1"] if method in ("fedem", None) else []
    found = fit(table, "y ~ 1", *words).coefficients["estimate"]
    assert found.tolist() == pytest.approx([table["y"].mean()], abs=0.5)


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "is_warned"), [(0.5, True), (4, False)])
def test_a_release_is_judged_against_the_targets_public_variance(fit, scale, is_warned):
    """The target's variance is near 10, and no line explains half of it."""
    public = f"data.public={{x:{{center:0,scale:1}},y:{{center:0,scale:{scale}}}}}"
    words = "strategy=dp_sgd", "privacy=gaussian", "privacy.score_share=0.5", "rounds=5", public
    run = fit(two_groups(2000), "y ~ x", *words)
    assert ("a constant would predict better" in " ".join(run.summary["warnings"])) == is_warned
