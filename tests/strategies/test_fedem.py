import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.special import logsumexp
from scipy.stats import norm

import fedsim
from fedsim.config.checking import load_config
from tests.support.helpers import save, unequal_table

# R's flexmix 2.3.18 on the pooled rows: y ~ x | client.
FLEXMIX = [
    ("gapminder", "country", "lifeExp", "year", 1, -6597.866),
    ("gapminder", "country", "lifeExp", "year", 2, -5575.879),
    ("gapminder", "country", "lifeExp", "year", 3, -5100.723),
    ("gapminder", "country", "lifeExp", "year", 4, -4815.568),
    ("exam", "school", "normexam", "standLRT", 1, -4880.255),
    ("exam", "school", "normexam", "standLRT", 2, -4727.822),
    ("exam", "school", "normexam", "standLRT", 3, -4676.251),
    ("sleepstudy", "Subject", "Reaction", "Days", 2, -897.838),
]
# Clients, rows, dimensions, components, SNR.
SYNTHETIC = [
    (1000, 5, 5, 3, 5),
    (1000, 3, 10, 3, 5),
    (50, 100, 5, 3, 5),
    (2000, 10, 10, 8, 5),
    (2000, 5, 5, 10, 10),
]


def component_means(table, components):
    return np.column_stack(
        [
            sum(v * (1 if k == "intercept" else table[k]) for k, v in c["coefficients"].items())
            for c in components
        ]
    )


def joint_densities(table, client, target, components):
    """log π_k + log p(rows | k), for each client, row by row in the table's own units."""
    sigmas = [c["sigma"] for c in components]
    by_row = norm.logpdf(table[[target]], component_means(table, components), sigmas)
    by_client = pd.DataFrame(by_row).groupby(table[client].astype(str).to_numpy()).sum()
    return by_client + np.log([c["weight"] for c in components])


def errors_against_known_labels(run, setting, seed):
    keys = ("clients", "rows", "dimensions", "components", "snr")
    words = ["data=mixture", f"seed={seed}", *map("data.{}={}".format, keys, setting)]
    result = run(*words, f"strategy.components={setting[3]}").summary["result"]
    source = load_config(words).data.load()
    truth, labels = source.truth["theta"], source.truth["labels"][source.client.codes]
    found = np.array([list(c["coefficients"].values())[1:] for c in result["components"]])
    known = [
        np.linalg.lstsq(source.x[labels == k], source.y[labels == k])[0] for k in range(len(truth))
    ]
    gaps = np.linalg.norm(found[:, None] - truth, axis=2)
    return gaps[linear_sum_assignment(gaps)].max(), np.linalg.norm(known - truth, axis=1).max()


@pytest.mark.parametrize("seeds", [[0], pytest.param(range(1, 10), marks=pytest.mark.slow)])
@pytest.mark.parametrize(("name", "client", "target", "feature", "size", "flexmix"), FLEXMIX)
@pytest.mark.slow
def test_reaches_flexmix(run, real_data, seeds, name, client, target, feature, size, flexmix):
    path = real_data / name / f"{name}.csv"
    for seed in seeds:
        result = run(
            f"data=csv data.path={path} data.client={client} data.target={target}",
            f"data.features=[{feature}] data.test_fraction=0",
            f"strategy.components={size} seed={seed}",
        ).summary["result"]
        table = pd.read_csv(path)
        recomputed = logsumexp(
            joint_densities(table, client, target, result["components"]), 1
        ).sum()
        assert recomputed > flexmix - 0.05
        assert result["log_likelihood"] == pytest.approx(recomputed, abs=1e-6)
        assert result["bic"] == pytest.approx((4 * size - 1) * np.log(len(table)) - 2 * recomputed)


@pytest.mark.slow
@pytest.mark.parametrize("setting", SYNTHETIC)
def test_error_is_near_that_of_known_labels(run, setting):
    errors = np.array([errors_against_known_labels(run, setting, seed) for seed in range(10)])
    assert np.all(errors[:, 0] < 2 * errors[:, 1])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_survives_one_row_clients_and_collinear_columns(run, real_data, seed):
    summary = run(
        f"data=csv data.path={real_data}/chem97/chem97.csv data.client=school data.target=score",
        f"data.features=[gcsescore,gcsecnt,gender,age] strategy.components=4 seed={seed}",
    ).summary
    assert np.isfinite([summary["result"]["log_likelihood"], summary["metrics"]["test_mse"]]).all()
    assert any("collinear: gcsescore, gcsecnt" in warning for warning in summary["warnings"])


def test_bic_finds_the_number_of_components(run):
    result = run("data=mixture data.clients=300 data.components=4 strategy.max_components=6")
    assert len(result.summary["result"]["components"]) == 4
    assert result.summary["result"]["converged"]
    assert result.summary["rounds"] < result.config["rounds"]


def test_the_papers_variant_keeps_weights_and_noise_fixed(run):
    result = run(
        "data=mixture strategy.sigma=1 strategy.learn_weights=false strategy.start_radius=0.2"
    )
    for component in result.summary["result"]["components"]:
        assert (component["weight"], component["sigma"]) == pytest.approx((1 / 3, 1))
    # The start is 0.2 · 5 away, and least squares on 1,667 rows errs by about √(5 / 1667).
    assert result.history["error"].iloc[3] < 0.15


def test_posteriors_and_predictions_follow_the_components(run, tmp_path):
    table = unequal_table(clients=30)
    result = run(save(table, tmp_path), "strategy.components=2")
    components = result.summary["result"]["components"]
    joint = joint_densities(table, "site", "y", components)
    posterior = np.exp(joint.sub(logsumexp(joint, 1), axis=0))
    reported = result.clients.set_index("client")[["posterior_1", "posterior_2"]]
    np.testing.assert_allclose(reported.loc[posterior.index], posterior, atol=1e-8)

    new = table.sample(40, random_state=0).drop(columns="y").astype({"site": str})
    new.iloc[:5, 0] = "stranger"
    new.to_csv(tmp_path / "new.csv", index=False)
    posterior.loc["stranger"] = [c["weight"] for c in components]
    expected = (component_means(new, components) * posterior.loc[new["site"]].to_numpy()).sum(1)
    np.testing.assert_allclose(result.predict(tmp_path / "new.csv")["prediction"], expected)


def test_a_collapse_is_reported_and_survived(run, tmp_path):
    table = unequal_table()
    exact = table["site"] == 1
    table.loc[exact, "y"] = 100 + table.loc[exact, "a"]
    summary = run(save(table, tmp_path), "strategy.components=2").summary
    assert np.isfinite(summary["result"]["log_likelihood"])
    assert any("collapsed" in warning for warning in summary["warnings"])


def test_a_one_client_component_is_reported(run, tmp_path):
    table = unequal_table()
    table.loc[table["site"] == 1, "y"] += 1000
    warnings = run(save(table, tmp_path), "strategy.components=2").summary["warnings"]
    assert "Component 2 has only one client, 1." in warnings


def test_data_without_noise_give_the_true_lines(run, tmp_path):
    table = unequal_table(clients=20)[["site", "a"]]
    table["y"] = np.where(table["site"] % 2, 2 * table["a"], 3 - table["a"])
    components = run(save(table, tmp_path), "strategy.components=2").summary["result"]["components"]
    lines = sorted(tuple(c["coefficients"].values()) for c in components)
    np.testing.assert_allclose(lines, [(0, 2), (3, -1)], atol=1e-6)


def test_absent_clients_are_asked_again_and_then_the_run_stops(run):
    settings = "data.test_fraction=0 strategy.components=2"
    patchy = run(settings, "participation.dropout=0.3").summary["result"]
    assert patchy["log_likelihood"] == pytest.approx(-5575.879, abs=0.01)
    with pytest.raises(fedsim.RunError, match="needs every client"):
        run(settings, "participation.dropout=0.99")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.target=continent", "a number or two classes"),
        ("model=mlp", "model=linear"),
        ("participation=uniform", "participation=all"),
        ("strategy.components=200", "more than the 142 clients"),
        ("strategy.start_radius=0.1", "needs the truth"),
        ("data=mixture data.dimensions=500", "fewer columns"),
    ],
)
def test_refusals(run, overrides, message):
    with pytest.raises(fedsim.InputError, match=message):
        run(overrides)


def lines(slopes, clients=12):
    """Clients of 20 rows, dealt to the slopes in turn, with noise of size 1."""
    rng = np.random.default_rng(2)
    site = np.repeat(np.arange(clients), 20)
    x, group = rng.normal(5, 1, len(site)), site % len(slopes)
    y = np.array(slopes)[group] * x + rng.normal(size=len(site))
    return pd.DataFrame({"site": site, "x": x, "y": y}), group


def assert_fits_known_groups(result, table, group):
    slopes, sigmas, level = [], [], 0
    for _, rows in table.groupby(group):
        x, y = (rows[name] - rows[name].mean() for name in "xy")
        slopes.append(x @ y / (x @ x))
        sigmas.append(np.std(y - slopes[-1] * x))
        level += norm.logpdf(y, slopes[-1] * x, sigmas[-1]).sum()
        level += rows["site"].nunique() * np.log(len(rows) / len(table))
    found = sorted((c["sigma"], c["coefficients"]["x"]) for c in result["components"])
    np.testing.assert_allclose(found, sorted(zip(sigmas, slopes, strict=True)), rtol=1e-3)
    assert result["log_likelihood"] == pytest.approx(level, abs=0.01)


@pytest.mark.parametrize("distance", [1e6, 1e11])
def test_far_groups_keep_their_own_noise(run, tmp_path, distance):
    table, group = lines([2, -1, 1])
    table["y"] += distance * (group == 2)
    summary = run(save(table, tmp_path), "strategy.components=3 runtime.nodes=2").summary
    assert_fits_known_groups(summary["result"], table, group)


@pytest.mark.parametrize(("columns", "times"), [("xy", 1e6), ("x", 1e10)])
def test_a_huge_client_does_not_merge_the_others(run, tmp_path, columns, times):
    table, group = lines([1, 3])
    huge = table["site"] == 0
    table.loc[huge, list(columns)] *= times
    summary = run(save(table, tmp_path), "strategy.components=3").summary
    assert_fits_known_groups(summary["result"], table, np.where(huge, 2, group))


def test_noise_that_is_lost_in_rounding_is_reported(run, tmp_path):
    table, group = lines([1, 1])
    table["y"] += 1e15 * group
    warnings = run(save(table, tmp_path), "strategy.components=2").summary["warnings"]
    assert any("within rounding error" in warning for warning in warnings)


def test_sizes_that_were_set_aside_are_reported(run, tmp_path):
    table, _ = lines([1])
    plain = run(save(table, tmp_path), "strategy.max_components=2").summary
    assert not plain["warnings"]
    table.loc[table["site"] < 3, "y"] = 0
    summary = run(save(table, tmp_path), "strategy.max_components=2").summary
    (warning,) = (warning for warning in summary["warnings"] if "set aside" in warning)
    assert "exactly: 0, 1, 2." in warning


def test_powers_that_only_one_group_needs_digits_for(run, tmp_path):
    table, group = lines([0, 0])
    centred = table["x"] - 5
    table["y"] += np.where(group, centred**3, 50)
    table["x"] = np.where(group, 2000 + 8 * centred, 1000 * centred)
    table = table.assign(square=table["x"] ** 2, cube=table["x"] ** 3)
    summary = run(save(table, tmp_path), "strategy.components=2 strategy.starts=8").summary
    rss = sum(
        np.linalg.lstsq(np.vander(centred[group == k], 4), table["y"][group == k])[1][0]
        for k in (0, 1)
    )
    assert summary["metrics"]["train_mse"] == pytest.approx(rss / len(table), rel=1e-4)
