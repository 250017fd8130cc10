"""The batched kernels, and users' own modules."""

from types import NoneType

import numpy as np
import pytest
import torch
from torch import nn

from fedsim.training import batched, mapped
from fedsim.training.batched import BatchedKernel, DenseKernel
from fedsim.training.examples import per_example
from fedsim.training.trial import choose_path
from tests.support.helpers import PUBLIC, assert_same_model, connected, save, tensors, unequal_table


@pytest.fixture
def images(tmp_path):
    rng = np.random.default_rng(0)
    client = np.repeat(np.arange(4), [3, 11, 1, 6])
    x, y = rng.normal(size=(21, 2, 16, 16)).astype(np.float32), np.arange(21) % 3
    np.savez(tmp_path / "images.npz", x=x, y=y, client=client)
    settings = f"data=npz data.path={tmp_path}/images.npz data.test_fraction=0 data.scale=none"
    return settings, torch.tensor(x), torch.tensor(y), client


@pytest.mark.parametrize(
    ("target", "kernel"),
    [
        ("fedsim.models.zoo.cnn", BatchedKernel),
        ("tests.support.modules.plain_stack", DenseKernel),
        ("tests.support.modules.stack_with_a_layer_twice", BatchedKernel),
        ("tests.support.modules.stack_with_a_tied_weight", BatchedKernel),
        ("tests.support.modules.stack_with_a_hook", NoneType),
        ("tests.support.modules.Tutorial", BatchedKernel),
        ("tests.support.modules.frozen_start", BatchedKernel),
        ("tests.support.modules.sequence", BatchedKernel),
        ("tests.support.modules.stacked", BatchedKernel),
        ("tests.support.modules.over_tokens", mapped.MappedKernel),
        ("tests.support.modules.MixesRows", mapped.MappedKernel),
        ("tests.support.modules.UsesWeightDirectly", mapped.MappedKernel),
    ],
)
@pytest.mark.slow
def test_any_module_trains_as_in_a_plain_loop(run, images, target, kernel):
    data, x, y, client = images
    settings = data, f"model._target_={target} strategy=fedavg rounds=1 strategy.batch_size=4"
    network = connected(*settings).federation.model
    assert type(choose_path(network).kernel) is kernel

    module = network.module.train()
    start = {name: value.clone() for name, value in module.state_dict().items()}
    expected = dict.fromkeys(start, 0)
    for number in range(4):
        rows = torch.tensor(np.flatnonzero(client == number))
        module.load_state_dict(start)
        optimiser = torch.optim.SGD(module.parameters(), 0.05)
        for batch in rows.split(4):
            optimiser.zero_grad()
            nn.functional.cross_entropy(module(x[batch]), y[batch]).backward()
            optimiser.step()
        for name, value in module.state_dict().items():
            expected[name] += value.numpy() * len(rows) / len(x)

    saved = tensors(run(*settings, "strategy.shuffle=false"))
    assert saved.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(saved[name], value, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("target", ["Tutorial", "stacked", "frozen_start", "UsesWeightDirectly"])
def test_each_rows_gradient_is_that_of_plain_autograd(images, target):
    data, x, y, _ = images
    network = connected(
        data, f"model._target_=tests.support.modules.{target} strategy=dp_sgd"
    ).federation.model
    if target == "UsesWeightDirectly":  # no hook sees that use
        assert per_example(network) is None
        return
    gradients, _ = per_example(network).gradients(network.initial, x, y)
    trained = [parameter for parameter in network.module.parameters() if parameter.requires_grad]
    for row, gradient in enumerate(np.asarray(gradients)):
        loss = nn.functional.cross_entropy(network.module(x[[row]]), y[[row]])
        expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss, trained)])
        np.testing.assert_allclose(gradient, expected, atol=1e-5)


@pytest.mark.parametrize("classes", [None, 2, 3])
def test_a_plain_stack_needs_no_autograd_for_any_target(tmp_path, classes):
    data = save(unequal_table(classes=classes), tmp_path)
    for model in ("linear", "mlp"):  # it is chosen only if it agrees with autograd
        network = connected(data, f"strategy=fedavg model={model}").federation.model.network
        assert type(choose_path(network).kernel) is DenseKernel


@pytest.mark.parametrize("batch", ["null", "3"])
def test_chunks_and_slices_change_nothing(run, tmp_path, monkeypatch, batch):
    table = unequal_table(clients=40)
    table.loc[table["site"] > 25, "site"] = 0
    settings = (
        save(table, tmp_path),
        f"strategy=fedavg model=mlp rounds=2 strategy.batch_size={batch}",
    )
    whole = run(*settings)
    monkeypatch.setattr("fedsim.method.client.COHORT_NUMBERS", 5000)
    monkeypatch.setattr(batched, "CHUNK", 1000)
    assert_same_model(whole, run(*settings), 1e-6)


def test_slices_move_batch_norm_one_step(run, tmp_path, monkeypatch):
    table = unequal_table(clients=60).assign(site=0)
    monkeypatch.setattr("fedsim.training.plain.CHUNK", 1)
    words = "strategy=fedavg rounds=1 strategy.batch_size=null data.scale=none"
    saved = tensors(
        run(save(table, tmp_path), words, "model._target_=tests.support.modules.with_batch_norm")
    )
    assert saved["0.running_mean"] == pytest.approx(
        0.1 * table[["a", "b", "c"]][:64].mean(), rel=1e-4
    )


@pytest.mark.parametrize(("source", "is_told"), [("seed", True), ("entropy", False)])
def test_a_release_does_not_tell_that_a_client_is_large(
    run, tmp_path, monkeypatch, capsys, source, is_told
):
    monkeypatch.setattr("fedsim.training.plain.CHUNK", 1)
    table = unequal_table(clients=60).assign(site=lambda t: t["site"] % 2)
    words = f"strategy=fedavg rounds=1 strategy.batch_size=null participation=all {PUBLIC}"
    words += f" privacy=gaussian privacy.noise_source={source}"
    run(save(table, tmp_path), words, "model._target_=tests.support.modules.stack_with_a_hook")
    assert ("rows at a time" in capsys.readouterr().err) == is_told


@pytest.mark.parametrize("method", ["dp_sgd", "clip_sgd"])
@pytest.mark.slow
def test_under_real_privacy_a_module_cannot_mix_units(run, tmp_path, monkeypatch, method):
    monkeypatch.setattr("fedsim.privacy.mechanism.NoiseStream.at", lambda self, step: 0.0)
    words = f"strategy={method} privacy=gaussian privacy.noise_source=entropy rounds=1"
    words += f" strategy.lr=1 strategy.clip=1 data.scale=none {PUBLIC}"
    words += " model._target_=tests.support.modules.MixesLargeRows"
    table, ends = unequal_table(), []
    for value in (0, 1e9):
        table.loc[0, "a"] = value  # client 0's only row
        ends.append(
            np.concatenate([t.ravel() for t in tensors(run(save(table, tmp_path), words)).values()])
        )
    units = len(table) if method == "dp_sgd" else 12
    assert np.linalg.norm(ends[0] - ends[1]) <= 2.001 / units


def test_dropout_is_batched_and_keyed_by_client(run, tmp_path):
    data = save(unequal_table(), tmp_path)
    settings = data, "strategy=fedavg rounds=2 model._target_=tests.support.modules.with_dropout"
    assert isinstance(choose_path(connected(*settings).federation.model).kernel, BatchedKernel)
    before = torch.get_rng_state()
    assert_same_model(run(*settings), run(*settings, "runtime.nodes=5"), 1e-6)
    assert torch.equal(before, torch.get_rng_state())


def test_batch_norm_statistics_are_averaged_and_counters_stay(run, tmp_path):
    table = unequal_table().query("site > 0")
    saved = tensors(
        run(
            save(table, tmp_path),
            "strategy=fedadam rounds=1 data.scale=none strategy.batch_size=null",
            "model._target_=tests.support.modules.with_batch_norm",
        )
    )
    # One step of torch's running mean, whose momentum is 0.1, untouched by the server's Adam.
    np.testing.assert_allclose(
        saved["0.running_mean"], table[["a", "b", "c"]].mean() / 10, atol=1e-5
    )
    assert saved["0.num_batches_tracked"] == 0


@pytest.mark.parametrize("strategy", ["fedavg", "flower"])
def test_a_non_finite_update_is_left_out_and_counted(run, tmp_path, strategy):
    table = unequal_table()
    settings = f"strategy={strategy} rounds=3 data.scale=none"
    settings += " model._target_=tests.support.modules.Fragile"
    table = table.assign(b=table["b"] / 50, c=table["c"] / 3)
    last = table["site"] == 11
    table.loc[last, "a"] = 9
    result = run(save(table, tmp_path), settings)
    assert result.summary["updates"]["non_finite"] == 3
    assert any("3 client updates were not finite" in w for w in result.summary["warnings"])
    assert_same_model(result, run(save(table[~last], tmp_path), settings), 1e-5)
