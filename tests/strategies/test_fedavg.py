import flwr.serverapp.strategy
import numpy as np
import pandas as pd
import pytest
import torch

import fedsim
from tests.support.helpers import assert_same_model, coefficients, save, tensors, unequal_table

ROUNDS, EPOCHS, BATCH, LR = 4, 2, 4, 0.1
PLAIN = f"rounds={ROUNDS} strategy.epochs={EPOCHS} strategy.batch_size={BATCH} strategy.lr={LR}"


def plain_fedavg(table, outputs, server_step, mu=0.0):
    """One client after another, with torch's own layer, loss and optimiser."""
    x = table[["a", "b", "c"]]
    x = torch.tensor(((x - x.mean()) / x.std(ddof=0)).to_numpy())
    if table["y"].dtype == float:
        y = torch.tensor(((table["y"] - table["y"].mean()) / table["y"].std(ddof=0)).to_numpy())
        y, loss = y[:, None], lambda out, y: torch.nn.functional.mse_loss(out, y) / 2
    elif outputs == 1:
        y = torch.tensor((table["y"] == "q").to_numpy(float))[:, None]
        loss = torch.nn.BCEWithLogitsLoss()
    else:
        y, loss = torch.tensor(pd.factorize(table["y"], sort=True)[0]), torch.nn.CrossEntropyLoss()
    server = torch.zeros(4 * outputs, dtype=torch.float64)
    for _ in range(ROUNDS):
        change = torch.zeros_like(server)
        for rows in table.groupby("site").indices.values():
            model = torch.nn.Linear(3, outputs).double()
            torch.nn.utils.vector_to_parameters(server.clone(), model.parameters())
            optimiser = torch.optim.SGD(model.parameters(), LR)
            for batch in torch.tensor(rows).split(BATCH) * EPOCHS:
                optimiser.zero_grad()
                drift = torch.nn.utils.parameters_to_vector(model.parameters()) - server
                (loss(model(x[batch]), y[batch]) + mu / 2 * drift.square().sum()).backward()
                optimiser.step()
            trained = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
            change += (trained - server) * len(rows) / len(table)
        server = server_step(server, change)
    return server.numpy()


def flat(run):
    saved = tensors(run)
    return np.r_[saved["weight"].ravel(), saved["bias"]]


@pytest.mark.parametrize(("classes", "outputs"), [(None, 1), (2, 1), (4, 4)])
@pytest.mark.parametrize(("strategy", "mu"), [("fedavg", 0), ("fedprox strategy.mu=0.5", 0.5)])
@pytest.mark.slow
def test_batched_path_equals_a_plain_loop(run, tmp_path, classes, outputs, strategy, mu):
    table = unequal_table(classes=classes)
    ours = run(save(table, tmp_path), PLAIN, f"strategy={strategy} strategy.shuffle=false")
    np.testing.assert_allclose(flat(ours), plain_fedavg(table, outputs, torch.add, mu), atol=1e-5)


def test_server_momentum_and_decay(run, tmp_path):
    changes = []

    def heavy_ball(server, change):
        changes.append(change)
        return 0.9 * server + 0.5 * sum(0.8**age * c for age, c in enumerate(reversed(changes)))

    table = unequal_table()
    ours = run(
        save(table, tmp_path),
        f"{PLAIN} strategy=fedavgm strategy.shuffle=false",
        "strategy.momentum=0.8 strategy.server_lr=0.5 strategy.weight_decay=0.1",
    )
    np.testing.assert_allclose(flat(ours), plain_fedavg(table, 1, heavy_ball), atol=1e-5)


def test_server_adam(run, tmp_path):
    changes = []

    def adam(server, change):
        changes.append(change)
        m = sum(0.1 * 0.9**age * c for age, c in enumerate(reversed(changes)))
        v = sum(0.01 * 0.99**age * c**2 for age, c in enumerate(reversed(changes)))
        return server + 0.01 * m / (v.sqrt() + 0.001)

    table = unequal_table()
    ours = run(save(table, tmp_path), PLAIN, "strategy=fedadam strategy.shuffle=false")
    np.testing.assert_allclose(flat(ours), plain_fedavg(table, 1, adam), atol=1e-5)


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        ("fedavg", "FedAvg"),
        ("fedprox strategy.mu=0.3", "FedProx strategy.options.proximal_mu=0.3"),
    ],
)
@pytest.mark.slow
def test_flowers_stock_strategy_gives_our_model(run, tmp_path, ours, stock):
    common = save(unequal_table(classes=3), tmp_path), PLAIN, "model=mlp model.hidden=[8]"
    theirs = run(*common, f"strategy=flower strategy.stock={stock}")
    assert_same_model(run(*common, f"strategy={ours}"), theirs, 1e-5)


@pytest.mark.parametrize(
    "stock",
    [
        *["Bulyan", "FedAdagrad", "FedAdam", "FedAvgM", "FedMedian", "FedTrimmedAvg", "FedYogi"],
        *["Krum", "MultiKrum", "QFedAvg strategy.options.client_learning_rate=0.1"],
    ],
)
@pytest.mark.slow
def test_stock_strategies_learn_and_repeat(run, stock):
    assert hasattr(flwr.serverapp.strategy, stock.split()[0])
    settings = (
        "data=mixture data.clients=10 data.rows=50 data.components=1 rounds=6 evaluate_every=0",
        f"strategy=flower strategy.stock={stock} strategy.options.fraction_train=0.8",
    )
    first = run(*settings)
    assert first.summary["metrics"]["train_mse"] < first.summary["metrics"]["constant_train_mse"]
    assert set(first.history["clients"]) == {8}
    assert_same_model(first, run(*settings), 0)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("participation=uniform", "its own sampling"),
        ("strategy.options.min_available_nodes=500", "more than the 142 clients"),
        ("strategy.stock=FedAvgg", "Did you mean FedAvg"),
        ("strategy.options.fraction=0.5", "strategy.options.fraction_train"),
        ("strategy.stock=DifferentialPrivacyServerSideFixedClipping", "can't account for"),
    ],
)
def test_stock_refusals(run, overrides, message):
    with pytest.raises(fedsim.InputError, match=message):
        run("strategy=flower", overrides)


def test_pooled_is_least_squares(run, tmp_path):
    table = unequal_table()
    design = np.column_stack([np.ones(len(table)), table[["a", "b", "c"]]])
    estimates = coefficients(run(save(table, tmp_path), "strategy=pooled"))["estimate"]
    np.testing.assert_allclose(estimates, np.linalg.lstsq(design, table["y"])[0])


def test_pooled_sgd_is_one_client_with_all_rows(run, tmp_path):
    table = unequal_table(classes=3)
    ours = run(save(table, tmp_path), PLAIN, "strategy=pooled strategy.shuffle=false")
    np.testing.assert_allclose(
        flat(ours), plain_fedavg(table.assign(site=0), 3, torch.add), atol=1e-5
    )


def test_local_is_each_clients_own_least_squares(run, tmp_path):
    table = unequal_table().groupby("site").filter(lambda rows: len(rows) > 4)
    result = run(save(table, tmp_path), "strategy=local strategy.ridge=0")
    predictions = result.predict(tmp_path / "table.csv")["prediction"].to_numpy()
    for rows in table.groupby("site").indices.values():
        design = np.column_stack([np.ones(len(rows)), table[["a", "b", "c"]].iloc[rows]])
        fit = design @ np.linalg.lstsq(design, table["y"].iloc[rows])[0]
        np.testing.assert_allclose(predictions[rows], fit)


def test_local_sgd_shares_nothing(run, tmp_path):
    table = unequal_table(classes=2)
    other = table.assign(y=table["y"].where(table["site"] == 1, table["y"].to_numpy()[::-1]))
    first, second = (
        tensors(run(save(rows, tmp_path), PLAIN, "strategy=local"))["personal/weight"]
        for rows in (table, other)
    )
    np.testing.assert_array_equal(first[1], second[1])
    assert not np.allclose(first[2:], second[2:])
