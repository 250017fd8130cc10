"""The regressions give the same results from sums that are rounded as secure sums are."""

import numpy as np
import pandas as pd
import pytest

from fedsim.aggregation.door import Plain
from tests.support.helpers import save, unequal_table

pytestmark = pytest.mark.slow

NODES = 3


def in_fixed_point(value, rng):
    if np.asarray(value).dtype != np.float64:
        return value
    if not np.all(np.abs(value) <= 1e35):
        return value * np.nan
    noise = rng.uniform(-0.5, 0.5, (NODES, *np.shape(value))).sum(axis=0) * np.spacing(value)
    return np.round((value + noise * (value != np.round(value))) * 2.0**128) / 2.0**128


@pytest.fixture
def both_ways(run, monkeypatch):
    """Runs plainly and then in fixed point, and compares all that the runs report."""
    combine, rng = Plain.combine, np.random.default_rng(0)

    def rounded(self, replies):
        replies, query = list(replies), self._query
        reply = combine(self, replies)
        if query.request.phase.startswith("node.") or query.request.phase == "score":
            return reply
        if reply.sums:
            assert len(replies) == NODES, query.request.phase
        reply.sums = {name: in_fixed_point(value, rng) for name, value in reply.sums.items()}
        return reply

    def compare(*words):
        plain = run(*words, f"runtime.nodes={NODES}")
        with monkeypatch.context() as patch:
            patch.setattr(Plain, "combine", rounded)
            secure = run(*words, f"runtime.nodes={NODES}")
        for key in ("rounds", "warnings"):
            assert secure.summary[key] == plain.summary[key]
        assert leaves(secure.summary["result"]) == {
            key: pytest.approx(value, 1e-9, 1e-9, nan_ok=True) if type(value) is float else value
            for key, value in leaves(plain.summary["result"]).items()
        }
        for name in ("coefficients.csv", "clients.csv"):
            first, second = (pd.read_csv(each.folder / name) for each in (plain, secure))
            pd.testing.assert_frame_equal(first, second, rtol=1e-9, atol=1e-9, check_dtype=False)
        return secure

    return compare


def leaves(tree, path=""):
    if not isinstance(tree, dict | list):
        return {path: tree}
    pairs = tree.items() if isinstance(tree, dict) else enumerate(tree)
    return {k: v for key, part in pairs for k, v in leaves(part, f"{path}/{key}").items()}


def two_groups(family, rows, seed=0):
    """Of four clients each, so that their weights tie."""
    rng = np.random.default_rng(seed)
    site = np.repeat(np.arange(8), rows)
    x = rng.normal(size=len(site))
    eta = np.where(site % 2, 2 + x, -1.5 * x)
    y = {
        "gaussian": eta + 0.1 * rng.normal(size=len(x)),
        "binomial": (rng.logistic(size=len(x)) < eta).astype(int),
        "poisson": rng.poisson(np.exp(eta)),
    }
    return pd.DataFrame({"site": site, "x": x, "y": y[family]})


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
@pytest.mark.parametrize("components", [2, "auto strategy.max_components=3"])
def test_em_has_the_same_winner_and_order(both_ways, tmp_path, family, components):
    data = save(two_groups(family, 60), tmp_path)
    result = both_ways(
        data, f"strategy.family={family} strategy.components={components} strategy.starts=6"
    ).summary["result"]
    assert [each["clients"] for each in result["components"]] == [4, 4]


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_em_survives_an_empty_component(both_ways, tmp_path, family):
    data = save(two_groups(family, 1000), tmp_path)
    run = both_ways(data, f"strategy.family={family} strategy.components=6 strategy.starts=1")
    assert min(each["weight"] for each in run.summary["result"]["components"]) < 1e-20
    assert "collapsed" in " ".join(run.summary["warnings"])


@pytest.mark.parametrize(
    "method",
    ["strategy=glm", "strategy.components=auto strategy.max_components=2 strategy.starts=4"],
)
def test_a_step_that_overshoots_spoils_no_sum(both_ways, tmp_path, method):
    table = two_groups("poisson", 500)
    table["y"] = np.random.default_rng(0).poisson(np.exp(4 + 2 * table["x"]))
    table.loc[0, ["x", "y"]] = 60, 0
    run = both_ways(save(table, tmp_path), method, "strategy.family=poisson")
    result = run.summary["result"]
    assert result["converged"]
    if "coefficients" in result:  # at the optimum, the fitted counts add up to the true ones
        intercept, slope = result["coefficients"].values()
        assert np.exp(intercept + slope * table["x"]).sum() == pytest.approx(table["y"].sum())


@pytest.mark.parametrize(
    "method",
    [
        "strategy=glm strategy.errors=cluster",
        "strategy=glm strategy.site_intercepts=true",
        "strategy=mixed",
        "strategy=mixed data.formula='y~a+b+twice+(1+a|site)'",
        "strategy.components=2 strategy.starts=4",
    ],
)
def test_constant_and_collinear_columns_are_still_found(both_ways, tmp_path, method):
    table = unequal_table().assign(twice=lambda t: 2 * t["b"], constant=0.1)
    run = both_ways(save(table, tmp_path), method)
    assert "collinear" in " ".join(run.summary["warnings"])


def test_cox_asks_nodes_that_have_no_test_rows_too(both_ways, tmp_path):
    table = unequal_table().assign(time=lambda t: np.exp(t["y"] / 5), ward=lambda t: t["site"] / 10)
    table["y"] = (np.arange(len(table)) % 4 > 0).astype(int)
    table[table["site"] == 1].to_csv(tmp_path / "test.csv", index=False)
    run = both_ways(
        save(table, tmp_path).removesuffix("data.test_fraction=0"),
        f"strategy=cox data.formula='Surv(time,y)~a+b+ward' data.test_path={tmp_path}/test.csv",
    )
    assert run.summary["result"]["test_concordance"] > 0.5
    assert "ward" in " ".join(run.summary["warnings"])
