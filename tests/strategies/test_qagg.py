import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import fedsim
from fedsim.engine.experiment import resume
from fedsim.protocol.messages import Request
from fedsim.training.trainer import Trainer
from tests.support.helpers import (
    assert_same_model,
    connected,
    save,
    tensors,
    unequal_table,
)
from tests.support.oracles import piqp_minimum

FIXED = "strategy=qagg strategy.blend=false strategy.bandwidth=1 strategy.c_q=0.1 strategy.c_p=0.2"
WAVES = "data=covariate_shift data.clients=8 model=mlp model.hidden=[8]"
# Features, and the test error of R's lme4 on the pooled rows.
TABLES = {
    "exam": ("data.client=school data.target=normexam data.features=[standLRT,sex]", 0.5824),
    "gapminder": ("data.client=country data.target=lifeExp data.features=[year]", 4.355),
    "ilea_school": ("data.client=school data.target=score", 102.32),
}


def weight_matrix(result):
    weights = pd.read_csv(result.folder / "weights.csv").pivot_table("weight", "target", "source")
    return weights.reindex(columns=range(result.summary["clients"])).fillna(0)


def feature_rows(strategy):
    """φ for every row, with the classes' blocks written out, and each row's client."""
    client = strategy.federation.channel.grid._nodes[0].client
    center, scale = strategy._pooled_scales
    request = Request("embedding", {"center": center, "scale": scale})
    phi, blocks, count = client.features(request, client.site.train)
    return (np.eye(count)[blocks][:, :, None] * phi[:, None]).reshape(
        len(phi), -1
    ), client.site.train.owners


@pytest.mark.parametrize("classes", [None, 3])
@pytest.mark.parametrize("kernel", ["gaussian", "quadratic", "gaussian strategy.embed=x"])
@pytest.mark.slow
def test_the_weights_solve_the_papers_program_with_sigma_in_full(run, tmp_path, classes, kernel):
    keys = "strategy.D=30 " * (kernel != "quadratic") + "strategy.ridge=0" * (classes is None)
    words = save(unequal_table(classes=classes), tmp_path), FIXED, keys
    words += (f"strategy.kernel={kernel} rounds=1",)
    strategy = connected(*words)
    phi, owners = feature_rows(strategy)
    terms, found = strategy.terms(-1, 1.0, np.arange(12)), weight_matrix(run(*words)).to_numpy()
    embeddings = pd.DataFrame(phi).groupby(owners).mean().to_numpy()
    bound = np.linalg.norm(phi, axis=1).max() if kernel == "quadratic" else 2**0.5
    for t in np.flatnonzero(np.bincount(owners) >= 3):
        sigma, delta, n = np.cov(phi[owners == t].T), embeddings - embeddings[t], sum(owners == t)
        variances = np.einsum("kd,de,ke->k", delta, sigma, delta)
        np.testing.assert_allclose(terms["variances"][t], variances, atol=1e-12)
        assert terms["trace"][t] == pytest.approx(np.trace(sigma))

        linear = 0.1 * np.sqrt(variances / n) + 0.2 * bound / n * np.linalg.norm(delta, axis=1)
        linear[t] += 2 * np.trace(sigma) / n
        value = np.square(found[t] @ delta).sum() + linear @ found[t]
        assert value == pytest.approx(piqp_minimum(delta @ delta.T, linear), abs=1e-8)


def test_kept_features_give_each_fold_what_fresh_ones_do(tmp_path, monkeypatch):
    strategy = connected(save(unequal_table(), tmp_path), "strategy=qagg strategy.D=8")
    asked = [(0, 1.0), (0, 3.0), (1, 1.0), (-1, 2.0), (1, 3.0)]
    kept = [strategy.terms(*each, np.array([3, 7])) for each in asked]
    monkeypatch.setattr("fedsim.clients.personal.qagg.MOST_KEPT", 0)
    for each, found in zip(asked, kept, strict=True):
        for name, expected in strategy.terms(*each, np.array([3, 7])).items():
            np.testing.assert_allclose(found[name], expected, atol=1e-14)


def test_the_features_give_their_kernels(tmp_path):
    table = unequal_table()
    z = ((table - table.mean()) / table.std(ddof=0))[["a", "b", "c", "y"]].to_numpy() / np.sqrt(
        [3, 3, 3, 1]
    )
    exact, _ = feature_rows(
        connected(save(table, tmp_path), "strategy=qagg strategy.kernel=quadratic")
    )
    np.testing.assert_allclose(exact @ exact.T, (z @ z.T + 1) ** 2, atol=1e-9)
    random, _ = feature_rows(connected(save(table, tmp_path), "strategy=qagg strategy.D=20000"))
    np.testing.assert_allclose(
        random @ random.T, np.exp(-np.square(z[:, None] - z).sum(2) / 2), atol=0.04
    )


@pytest.mark.parametrize(
    ("training", "ridge"),
    [
        ("strategy.ridge=0.05", 0.05),
        (
            "model=mlp model.hidden=[] strategy.batch_size=null strategy.lr=0.3 "
            "rounds=150 strategy.warm_share=0.1",
            0,
        ),
    ],
)
@pytest.mark.slow
def test_each_model_minimises_its_weighted_loss(run, tmp_path, training, ridge):
    table = unequal_table().groupby("site").filter(lambda rows: len(rows) > 14)
    table["site"] = pd.factorize(table["site"])[0]
    result = run(save(table, tmp_path), FIXED, training, "evaluate_every=0")
    x = table[["a", "b", "c"]]
    x, sizes = np.c_[(x - x.mean()) / x.std(ddof=0), np.ones(len(x))], np.bincount(table["site"])
    predictions = result.predict(tmp_path / "table.csv")["prediction"].to_numpy()
    for t, weights in weight_matrix(result).iterrows():
        by_row, own = (weights.to_numpy() / sizes)[table["site"]], (table["site"] == t).to_numpy()
        theta = np.linalg.solve(
            x.T * by_row @ x + np.diag([ridge] * 3 + [0]), x.T * by_row @ table["y"]
        )
        np.testing.assert_allclose(predictions[own], x[own] @ theta, atol=1e-3)
        assert result.clients["effective_rows"][t] == pytest.approx(1 / np.square(by_row).sum())


def test_only_pairs_with_weight_are_trained(run, tmp_path, monkeypatch):
    pairs, sgd = [], Trainer.sgd
    monkeypatch.setattr(Trainer, "sgd", lambda *a, **k: pairs.append(len(a[2])) or sgd(*a, **k))
    result = run(save(unequal_table(classes=2), tmp_path), FIXED, "rounds=1 strategy.targets=[1,4]")
    weights = pd.read_csv(result.folder / "weights.csv")
    assert set(weights["target"]) == {1, 4}
    assert sum(pairs) == 12 + 2 + len(weights)  # the global model, two local ones, and the pairs
    saved = tensors(result)
    assert list(np.flatnonzero((saved["personal/weight"] != saved["weight"]).any(axis=(1, 2)))) == [
        1,
        4,
    ]


@pytest.mark.slow
def test_it_finds_the_groups_and_reports_the_gains(run):
    data = "data=concept_shift"
    result, local, oracle = (run(data, f"strategy={s}") for s in ("qagg", "local", "oracle"))
    labels = connected(data).federation.truth["labels"]
    weights = weight_matrix(result).to_numpy()
    np.testing.assert_allclose(weights.sum(axis=1), 1)
    assert weights[labels[:, None] == labels].sum() > 0.9 * 100
    errors = [r.summary["metrics"]["test_mse"] for r in (oracle, result, local)]
    assert errors[0] < errors[1] < 0.4 * errors[2]

    against = result.summary["result"]["against"]
    for name in ("local", "global"):
        gain = against[name]["test_mse"] - errors[1]
        assert result.clients[f"gain_over_{name}"].mean() == pytest.approx(gain)
    assert against["local"]["test_mse"] == pytest.approx(errors[2], rel=0.1)
    assert result.summary["result"]["communication"]["numbers_in_an_embedding"] == 500
    assert any("100 clients have fewer values" in w for w in result.summary["warnings"])


@pytest.mark.slow
def test_it_does_no_harm_when_clients_are_unrelated(run):
    ours, local = (run("data=concept_shift data.s=1", f"strategy={s}") for s in ("qagg", "local"))
    assert ours.summary["metrics"]["test_mse"] < 1.05 * local.summary["metrics"]["test_mse"]


@pytest.mark.slow
@pytest.mark.parametrize("name", TABLES)
def test_real_tables(run, real_data, name):
    data = f"data=csv data.path={real_data / name}/train.csv"
    data += f" data.test_path={real_data / name}/test.csv"
    ours, local, pooled = (
        run(data, TABLES[name][0], f"strategy={s}").summary["metrics"]["test_mse"]
        for s in ("qagg", "local", "pooled")
    )
    assert ours <= 1.02 * min(local, pooled)
    assert ours <= 1.04 * TABLES[name][1]


def test_clients_with_few_rows_and_own_trends_do_nearly_as_well_as_if_the_truth_were_known(
    run, tmp_path
):
    rng, site = np.random.default_rng(0), np.repeat(np.arange(40), 25)
    spread = np.array([20, 1, 0.01])
    theta = rng.normal([0, 1, 1], spread, (40, 3))
    x = np.column_stack([np.ones(1000), rng.normal(size=(1000, 2))])
    x[:, 2] -= theta[site, 0] / 10  # so the pooled slope is not the one within a client
    y = np.vecdot(x, theta[site]) + rng.normal(size=1000)
    table = pd.DataFrame({"site": site, "a": x[:, 1], "b": x[:, 2], "y": y})
    trains = table.index % 25 < 5
    table[~trains].to_csv(tmp_path / "test.csv", index=False)
    words = save(table[trains], tmp_path).replace(
        "test_fraction=0", f"test_path={tmp_path}/test.csv"
    )
    result = run(words, "strategy=qagg strategy.D=50")

    own, residuals = x[trains].reshape(40, 5, 3), (y - x @ [0, 1, 1])[trains].reshape(40, 5, 1)
    best = np.linalg.solve(own.mT @ own + np.diag(spread**-2), own.mT @ residuals)[..., 0]
    least = np.mean((y - np.vecdot(x, best[site] + [0, 1, 1]))[~trains] ** 2)
    assert result.summary["result"]["shrinkage"]
    assert result.summary["metrics"]["test_mse"] < 1.15 * least
    np.testing.assert_allclose(weight_matrix(result).sum(axis=1), 1)


def test_clients_with_one_or_two_rows_borrow_from_the_others(run):
    for rows in (1, 2):
        data = (
            f"data=mixture data.components=1 data.clients=60 data.rows={rows} data.test_fraction=0"
        )
        result = run(data, "strategy=qagg")
        assert result.clients["effective_rows"].min() > 10
        # The noise has variance 1, which fitting its own rows would take to 0.
        assert 0.5 < result.summary["metrics"]["train_mse"] < 1.5


def test_test_rows_take_no_part_in_the_choice(run, tmp_path):
    table = unequal_table()
    results = []
    for shift in (0, 50):
        table.assign(y=table["y"] + shift).to_csv(tmp_path / "test.csv", index=False)
        results.append(
            run(save(table, tmp_path), f"data.test_path={tmp_path}/test.csv strategy=qagg")
        )
    assert_same_model(*results, 0)


@pytest.mark.parametrize("strategy", ["qagg", "blend", "finetune"])
@pytest.mark.slow
def test_clients_that_drop_out_are_asked_again(run, strategy):
    words = f"{WAVES} strategy={strategy} rounds=4"
    assert_same_model(run(words), run(words, "participation.dropout=0.2"), 1e-5)


def test_fine_tuning_without_warm_rounds_is_training_alone(run):
    words = f"{WAVES} rounds=4"
    tuned, alone = (
        run(words, "strategy=finetune strategy.warm_share=0"),
        run(words, "strategy=local"),
    )
    np.testing.assert_allclose(tuned.clients["test_mse"], alone.clients["test_mse"], rtol=1e-4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("strategy=qagg strategy.targets=[Norwey]", "Did you mean Norway"),
        ("strategy=qagg participation=uniform", "needs every client"),
        ("strategy=qagg data=mixture data.clients=6000", "limited to 5,000"),
        ("strategy=qagg strategy.D=10000000", "smaller strategy.D"),
        ("strategy=oracle", "true groups"),
        ("strategy=qagg strategy.mix=models strategy.folds=3", "strategy.folds would have no"),
    ],
)
def test_refusals(run, overrides, message):
    with pytest.raises(fedsim.InputError, match=message):
        run(overrides)


def test_it_cannot_be_extended(run):
    with pytest.raises(fedsim.InputError, match="can't be extended"):
        resume(run("strategy=blend").folder, ["rounds=99"])


@pytest.mark.parametrize(("seed", "slope", "spread"), [(0, 30, 1), (7, 3, 10)])
def test_the_mixed_model_is_not_taken_at_the_cost_of_the_largest_clients(
    run, tmp_path, seed, slope, spread
):
    rng, site = np.random.default_rng(seed), np.repeat(np.arange(30), 20)
    level = np.where(site < 2, 60, 1)
    x = rng.normal(size=(600, 2)) * np.where(site < 2, 1, spread)[:, None]
    slopes = np.r_[[[0, 0], [slope, -slope]], np.ones((28, 2))][site]
    y = 10 * level + np.vecdot(x, slopes) + rng.normal(size=600) * level / 5
    table = pd.DataFrame({"site": site, "a": x[:, 0], "b": x[:, 1], "y": y})
    result = run(save(table, tmp_path), "strategy=blend data.test_fraction=0.5").summary["result"]
    errors = {name: scores["test_mse"] for name, scores in result["against"].items()}
    assert errors["personal"] <= 1.1 * errors["local"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_clients_whose_levels_and_noise_differ_sixtyfold_lose_little(run, tmp_path, seed):
    rng, site = np.random.default_rng(seed), np.repeat(np.arange(12), 200)
    level, x = np.geomspace(1, 60, 12)[site], rng.normal(size=(len(site), 2))
    slopes = rng.normal(0.15, 0.1, (12, 2))[site]
    y = level * (1 + np.vecdot(x, slopes) + rng.normal(size=len(site)) / 10)
    table = pd.DataFrame({"site": site, "a": x[:, 0], "b": x[:, 1], "y": y})
    trains, design = table.index % 10 == 0, np.column_stack([x, np.ones(len(x))])
    table[~trains].to_csv(tmp_path / "test.csv", index=False)

    def squares(rows):
        theta = np.linalg.lstsq(design[rows & trains], y[rows & trains])[0]
        return np.sum((design @ theta - y)[rows & ~trains] ** 2)

    best = min(sum(squares(site == each) for each in range(12)), squares(site >= 0))
    found = run(save(table[trains], tmp_path), f"strategy=qagg data.test_path={tmp_path}/test.csv")
    assert found.summary["metrics"]["test_mse"] <= 1.1 * best / np.sum(~trains)


def test_a_few_noisy_clients_do_not_pick_a_recipe_by_luck(run, tmp_path):
    rng, site = np.random.default_rng(150), np.repeat(np.arange(30), 210)
    level, x = np.where(site < 2, 60, 1), rng.normal(size=(len(site), 2))
    y = 10 + np.vecdot(x, rng.normal(1, 0.3, (30, 2))[site]) + rng.normal(size=len(site)) / 2
    table = pd.DataFrame({"site": site, "a": x[:, 0], "b": x[:, 1], "y": level * y})
    trains = table.index % 210 < 10
    table[~trains].to_csv(tmp_path / "test.csv", index=False)
    found = run(save(table[trains], tmp_path), f"strategy=qagg data.test_path={tmp_path}/test.csv")
    # By least squares for each client, in R. The best recipe on validation rows has 1.66 times it.
    assert found.summary["metrics"]["test_mse"] <= 1.1 * 72.605


BY_SGD = "data=concept_shift data.clients=6 model=mlp model.hidden=[] strategy.batch_size=null"


@pytest.mark.parametrize("nodes", [1, 3])
def test_a_client_gets_and_sends_only_the_models_that_it_has_weight_in(run, monkeypatch, nodes):
    words = f"{BY_SGD} strategy=finetune strategy.blend=false rounds=4 runtime.nodes={nodes}"
    sparse = run(words)
    size = 4 * sum(each.size for name, each in tensors(sparse).items() if "personal" not in name)
    uses = 6 * (2 * 4 + 1)  # the global and the local model, and after the warm rounds a third
    assert sparse.summary["bytes_sent"] == uses * size
    assert sparse.summary["bytes_received"] == uses * (size + 8)
    monkeypatch.setattr("fedsim.strategies.personal.learners.OWN_MODELS", "unused")
    dense = run(words)
    assert_same_model(sparse, dense, 0)
    assert dense.summary["bytes_sent"] > sparse.summary["bytes_sent"]


def test_mixed_models_follow_their_recursion(run):
    words = f"{BY_SGD} strategy=qagg strategy.mix=models strategy.lr=0.02 strategy.warm_share=0.5"
    result = run(words, "rounds=6 runtime.nodes=2")
    federation = connected(words).federation
    rows = []
    for node in federation.channel.grid._nodes:
        train = node.client.site.train
        rows += [train.of(np.array([k])) for k in range(len(train.sizes))]
    weights, sizes = weight_matrix(result).to_numpy(), np.array([len(each.y) for each in rows])
    assert (weights > 0).sum() > 6
    models = np.tile(federation.model.initial.astype(float), (6, 1))
    for round_ in range(6):
        for model, own in zip(models, rows, strict=True):
            x = np.column_stack([own.x, np.ones(len(own.y))])
            model -= 0.02 * x.T @ (x @ model - own.y) / len(x)
        models = (np.tile(sizes / sizes.sum(), (6, 1)) if round_ < 3 else weights) @ models
    saved = load_file(result.folder / "checkpoint/state.safetensors")["server/models"]
    np.testing.assert_allclose(saved[1:], models, atol=1e-5)
