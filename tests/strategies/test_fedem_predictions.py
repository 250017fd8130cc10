"""A binomial or Poisson mixture predicts its mean, which no single regression gives."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, softmax

from fedsim.cli import main
from tests.support.helpers import save

FIT = "strategy=fedem strategy.components=2 strategy.starts=4 evaluate_every=0"
MEANS = {"binomial": expit, "poisson": np.exp}
DENSITIES = {"binomial": stats.bernoulli.logpmf, "poisson": stats.poisson.logpmf}


def generated(family, seed, sites):
    """Clients are small, so that their groups stay in doubt."""
    rng = np.random.default_rng(seed)
    site = np.repeat(sites, 4)
    x, shift = rng.normal(size=(2, len(site)))
    mean = MEANS[family](np.where(site % 3, 1 + x, -1.5 - x / 2) + shift / 2)
    y = rng.binomial(1, mean) if family == "binomial" else rng.poisson(mean)
    return pd.DataFrame({"site": site, "x": x, "shift": shift / 2, "y": y})


@pytest.mark.parametrize("family", MEANS)
def test_known_clients_weigh_groups_by_posterior_and_new_ones_by_prior(run, tmp_path, family):
    train, test = generated(family, 0, np.arange(90)), generated(family, 1, np.arange(60, 120))
    test.to_csv(tmp_path / "test.csv", index=False)
    data = save(train, tmp_path).replace("data.target=y", "data.formula=y~x+offset(shift)")
    fit = run(data, FIT, f"strategy.family={family} data.test_path={tmp_path / 'test.csv'}")

    theta = fit.coefficients["estimate"].to_numpy().reshape(2, 2)
    prior = np.array([each["weight"] for each in fit.summary["result"]["components"]])

    def means(rows):
        eta = theta[:, 0] + rows[["x"]].to_numpy() * theta[:, 1] + rows[["shift"]].to_numpy()
        return MEANS[family](eta)

    by_row = DENSITIES[family](train[["y"]].to_numpy(), means(train))
    evidence = np.column_stack([np.bincount(train["site"], each, 120) for each in by_row.T])
    expected = np.vecdot(softmax(evidence + np.log(prior), axis=1)[test["site"]], means(test))
    column = "probability_1" if family == "binomial" else "prediction"
    np.testing.assert_allclose(fit.predict(test)[column], expected, rtol=1e-5)
    nameless = fit.predict(test.drop(columns="site"))[column]
    np.testing.assert_allclose(nameless, means(test) @ prior, rtol=1e-5)
    score = fit.summary["metrics"]["test_brier" if family == "binomial" else "test_mse"]
    assert score == pytest.approx(np.mean(np.square(test["y"] - expected)), rel=1e-5)


def test_ratios_have_their_own_interval_and_the_class_is_named(run, tmp_path, capsys):
    table = generated("binomial", 0, np.arange(90)).replace({"y": {0: "alive", 1: "dead"}})
    fit = run(save(table, tmp_path), FIT)
    header = next(line for line in capsys.readouterr().out.splitlines() if "odds_ratio" in line)
    assert header.split()[-3:] == ["odds_ratio", "ratio_low", "ratio_high"]
    assert "low" not in header.split()
    found, result = fit.coefficients, fit.summary["result"]
    np.testing.assert_allclose(found["ratio_high"], np.exp(found["high"]))
    assert (result["modelled_class"], result["reference_class"]) == ("dead", "alive")
    assert main(["report", str(fit.folder)]) == 0
    assert "log-odds of y = dead" in (fit.folder / "report.html").read_text()
