"""A linear model that was trained by rounds says whether it is the fit."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import softmax
from statsmodels.tools.numdiff import approx_fprime, approx_hess

from fedsim.cli import main
from fedsim.data.rows import Rows
from fedsim.engine.experiment import resume
from fedsim.stats.optimum import newton_sums
from tests.support.helpers import save

PUBLIC = "data.public={" + ",".join(f"{name}:{{center:0,scale:1}}" for name in "aby") + "}"
PRIVATE = f"privacy=gaussian privacy.epsilon=50 participation=all strategy.clip=0.06 {PUBLIC}"


def generated(correlation, classes=False):
    """The closer a and b are, the more slowly SGD tells their slopes apart."""
    rng = np.random.default_rng(0)
    a, other = rng.normal(size=(2, 400))
    b = correlation * a + np.sqrt(1 - correlation**2) * other
    y = a - b + (rng.logistic if classes else rng.normal)(size=400)
    y = np.where(y > 0, "yes", "no") if classes else y
    return pd.DataFrame({"site": np.arange(400) // 20, "a": a, "b": b, "y": y})


def warned(fit):
    return any("has not converged" in warning for warning in fit.summary["warnings"])


@pytest.mark.slow
def test_a_run_that_stops_short_says_so_everywhere(run, tmp_path, capsys):
    table = generated(0.98)
    fit = run(save(table, tmp_path), "strategy=fedavg evaluate_every=0")
    out, err = capsys.readouterr()
    exact = sm.OLS(table["y"], sm.add_constant(table[["a", "b"]])).fit()
    assert fit.coefficients["estimate"][1] < exact.params["a"] / 2
    assert "has not converged" in err and "after_the_step" in out
    assert fit.summary["result"]["converged"] is False
    assert set(fit.coefficients["converged"]) == {"no"}
    gaps = (
        pd.DataFrame(fit.summary["result"]["furthest_from_fit"]).set_index("term").loc[["a", "b"]]
    )
    np.testing.assert_allclose(gaps["after_the_step"], exact.params[1:], rtol=1e-6)
    apart = (exact.params[1:] - gaps["estimate"]).abs() / exact.bse[1:]
    np.testing.assert_allclose(gaps["standard_errors_apart"], apart, rtol=0.01)
    assert main(["report", str(fit.folder)]) == 0
    assert "has not converged" in (fit.folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("method", "classes"),
    [("fedavg", False), ("fedavg", True), ("scaffold", False), ("pooled", True)],
)
@pytest.mark.slow
def test_only_a_run_that_is_far_from_the_fit_is_marked(run, tmp_path, method, classes):
    words = f"{save(generated(0, classes), tmp_path)} strategy={method} evaluate_every=0"
    short = run(words, "rounds=1 strategy.lr=0.01")
    whole = run(
        words, f"rounds=40 strategy.lr={(0.02 if method == 'pooled' else 0.1) * 4**classes}"
    )
    assert (short.summary["result"]["converged"], warned(short)) == (False, True)
    assert (whole.summary["result"]["converged"], warned(whole)) == (True, False)
    assert "converged" not in whole.coefficients
    assert whole.summary["result"].get("modelled_class") == ("yes" if classes else None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [f"fedavg {PRIVATE}", "fedavg strategy.weight_decay=0.01", "ditto", "clip_sgd strategy.clip=9"],
)
def test_the_rounds_tell_where_the_optimum_cannot(run, tmp_path, words):
    words = f"{save(generated(0), tmp_path)} strategy={words} evaluate_every=0 rounds=80"
    slow, settled = (run(words, f"strategy.lr={lr}") for lr in (0.003, 0.3))
    assert (slow.summary["result"]["converged"], warned(slow)) == (False, True)
    assert (settled.summary["result"]["converged"], warned(settled)) == (None, False)
    assert set(settled.coefficients["converged"]) == {"unknown"}


def test_each_of_ifcas_models_is_judged_on_its_own_clients(run, tmp_path):
    table = generated(0).assign(y=lambda rows: rows["y"] + 6 * (rows["site"] % 2))
    words = f"{save(table, tmp_path)} strategy=ifca strategy.components=2 strategy.restarts=1"
    short, whole = (run(words, f"evaluate_every=0 rounds={rounds}") for rounds in (4, 60))
    assert warned(short)
    assert whole.summary["result"]["converged"] is True


def test_a_resumed_run_remembers_its_drift(run, tmp_path):
    stopped = run(save(generated(0), tmp_path), "strategy=clip_sgd strategy.lr=0.003 rounds=29")
    assert warned(resume(stopped.folder, ["rounds=30"]))


@pytest.mark.parametrize("method", ["pooled", "local", "blend"])
def test_exact_solutions_are_not_questioned(run, tmp_path, method):
    fit = run(save(generated(0.98), tmp_path), f"strategy={method}")
    assert "converged" not in fit.coefficients and not warned(fit)


def test_sums_for_three_classes_are_the_likelihoods_derivatives():
    rng = np.random.default_rng(0)
    x, y, theta = rng.normal(size=(50, 2)), rng.integers(0, 3, 50), rng.normal(size=(3, 3))

    def level(flat):
        own = flat.reshape(3, 3)
        return np.log(softmax(x @ own[:, :2].T + own[:, 2], axis=1)[np.arange(50), y]).sum()

    sums = newton_sums(theta, Rows(x, y, np.array([0, 50])), classes=True)
    np.testing.assert_allclose(sums["gradient"], approx_fprime(theta.ravel(), level), atol=1e-4)
    np.testing.assert_allclose(sums["curvature"], -approx_hess(theta.ravel(), level), atol=1e-4)
