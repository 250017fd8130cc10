"""The batched kernels, and users' own modules."""

import numpy as np
import pytest
import torch
from helpers import assert_same_model, connected, save, tensors, unequal_table
from torch import nn

import fedsim
from fedsim.data.rows import Rows
from fedsim.models import zoo
from fedsim.stats import ridge
from fedsim.training import dense, kernels, trainer


class Tutorial(nn.Module):
    """As people write them: `view`, functional calls, in-place ReLU, a layer used twice."""

    def __init__(self, outputs):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3, stride=2, padding=1, groups=2)
        self.norm = nn.GroupNorm(2, 4)
        self.first, self.again = nn.Linear(64, 6, bias=False), nn.Linear(6, 6)
        self.rest = nn.Sequential(nn.ReLU(inplace=True), nn.LayerNorm(6), nn.Linear(6, outputs))

    def forward(self, x):
        x = nn.functional.avg_pool2d(self.norm(self.conv(x)), 2).view(-1, self.first.in_features)
        return self.rest(self.again(self.again(self.first(x).relu_()).tanh()))


class MixesRows(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.layer = nn.Linear(inputs, outputs)

    def forward(self, x):
        return self.layer((x - x.mean(0) / 2).flatten(1))


class UsesWeightDirectly(MixesRows):
    def forward(self, x):
        return self.layer(x.flatten(1)) + self.layer.weight.square().sum(1)


def frozen_start(inputs, outputs):
    first = nn.Linear(inputs, 5).requires_grad_(False)
    return nn.Sequential(nn.Flatten(), first, nn.Linear(5, outputs))


def plain_stack(inputs, outputs):
    inner = nn.Sequential(
        nn.Linear(7, 6), nn.Tanh(), nn.Linear(6, 5), nn.Linear(5, 4), nn.Sigmoid()
    )
    first = [nn.Flatten(), nn.Linear(inputs, 7), nn.ReLU(inplace=True)]
    return nn.Sequential(*first, inner, nn.Linear(4, outputs))


def stack_with_a_layer_twice(inputs, outputs):
    twice = nn.Linear(4, 4)
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 4), twice, twice, nn.Linear(4, outputs))


def stack_with_a_tied_weight(inputs, outputs):
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    second.weight = first.weight
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 4), first, second, nn.Linear(4, outputs))


def stack_with_a_hook(inputs, outputs):
    """No trial would see what the hook does."""
    module = plain_stack(inputs, outputs)
    module[2].register_forward_hook(lambda layer, inputs, output: output.clamp(max=1e6))
    return module


def sequence(outputs):
    return nn.Sequential(
        nn.Flatten(1, 2), nn.Conv1d(32, 3, 4), nn.Flatten(), nn.LazyLinear(outputs)
    )


def stacked(outputs):
    """Its clients go side by side and back more than once."""
    first = [nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 3, groups=2), nn.Softmax(dim=1)]
    second = nn.Sequential(nn.Conv2d(4, 3, 3), nn.AvgPool2d(2))
    return nn.Sequential(*first, second, nn.Flatten(), nn.Linear(75, outputs))


def over_tokens(outputs):
    """Its dropout sees each row as several."""
    tokens = [nn.Flatten(), nn.Unflatten(1, (4, 128)), nn.Flatten(0, 1), nn.Linear(128, 2)]
    rows = [nn.Dropout(1e-12), nn.Unflatten(0, (-1, 4)), nn.Flatten(), nn.Linear(8, outputs)]
    return nn.Sequential(*tokens, *rows)


class MixesLargeRows(MixesRows):
    """On ordinary rows it mixes nothing, so no trial would notice."""

    def forward(self, x):
        return self.layer(x.flatten(1) / (x.abs().max() / 1e4).clamp(min=1))


def with_dropout(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 16), nn.Dropout(0.5), nn.Linear(16, outputs))


def with_batch_norm(inputs, outputs):
    return nn.Sequential(nn.BatchNorm1d(inputs), nn.Linear(inputs, outputs))


class Fragile(MixesRows):
    """Gives NaN for the rows of one far-off client."""

    def forward(self, x):
        return self.layer(x) * (5 - x[:, :1]).sqrt()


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
        ("fedsim.models.zoo.cnn", kernels.BatchedKernel),
        ("test_training.plain_stack", dense.DenseKernel),
        ("test_training.stack_with_a_layer_twice", kernels.BatchedKernel),
        ("test_training.stack_with_a_tied_weight", kernels.BatchedKernel),
        ("test_training.stack_with_a_hook", kernels.BatchedKernel),
        ("test_training.Tutorial", kernels.BatchedKernel),
        ("test_training.frozen_start", kernels.BatchedKernel),
        ("test_training.sequence", kernels.BatchedKernel),
        ("test_training.stacked", kernels.BatchedKernel),
        ("test_training.over_tokens", kernels.PlainKernel),
        ("test_training.MixesRows", kernels.PlainKernel),
        ("test_training.UsesWeightDirectly", kernels.PlainKernel),
    ],
)
def test_any_module_trains_as_in_a_plain_loop(run, images, target, kernel):
    data, x, y, client = images
    settings = data, f"model._target_={target} strategy=fedavg rounds=1 strategy.batch_size=4"
    network = connected(*settings).federation.model
    assert type(network.kernel) is kernel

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
        data, f"model._target_=test_training.{target} strategy=dp_sgd"
    ).federation.model
    if target == "UsesWeightDirectly":  # no hook sees that use
        assert network.per_example is None
        return
    gradients, _ = network.per_example.gradients(network.initial, x, y)
    trained = [parameter for parameter in network.module.parameters() if parameter.requires_grad]
    for row, gradient in enumerate(gradients):
        loss = nn.functional.cross_entropy(network.module(x[[row]]), y[[row]])
        expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss, trained)])
        np.testing.assert_allclose(gradient, expected, atol=1e-5)


@pytest.mark.parametrize("classes", [None, 2, 3])
def test_a_plain_stack_needs_no_autograd_for_any_target(tmp_path, classes):
    data = save(unequal_table(classes=classes), tmp_path)
    for model in ("linear", "mlp"):  # it is chosen only if it agrees with autograd
        network = connected(data, f"strategy=fedavg model={model}").federation.model.network
        assert type(network.kernel) is dense.DenseKernel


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
    monkeypatch.setattr(trainer, "CHUNK", 1000)
    assert_same_model(whole, run(*settings), 1e-6)


def test_slices_move_batch_norm_one_step(run, tmp_path, monkeypatch):
    table = unequal_table(clients=60).assign(site=0)
    monkeypatch.setattr(trainer, "CHUNK", 1)
    words = "strategy=fedavg rounds=1 strategy.batch_size=null data.scale=none"
    saved = tensors(
        run(save(table, tmp_path), words, "model._target_=test_training.with_batch_norm")
    )
    assert saved["0.running_mean"] == pytest.approx(
        0.1 * table[["a", "b", "c"]][:64].mean(), rel=1e-4
    )


@pytest.mark.parametrize("method", ["dp_sgd", "clip_sgd"])
def test_under_real_privacy_a_module_cannot_mix_units(run, tmp_path, monkeypatch, method):
    monkeypatch.setattr("fedsim.privacy.noise.NoiseStream.at", lambda self, step: 0.0)
    words = f"strategy={method} privacy=gaussian privacy.noise_source=entropy rounds=1"
    words += (
        " strategy.lr=1 strategy.clip=1 data.scale=none model._target_=test_training.MixesLargeRows"
    )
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
    settings = data, "strategy=fedavg rounds=2 model._target_=test_training.with_dropout"
    assert isinstance(connected(*settings).federation.model.kernel, kernels.BatchedKernel)
    before = torch.get_rng_state()
    assert_same_model(run(*settings), run(*settings, "runtime.nodes=5"), 1e-6)
    assert torch.equal(before, torch.get_rng_state())


def test_batch_norm_statistics_are_averaged_and_counters_stay(run, tmp_path):
    table = unequal_table().query("site > 0")
    saved = tensors(
        run(
            save(table, tmp_path),
            "strategy=fedadam rounds=1 data.scale=none strategy.batch_size=null",
            "model._target_=test_training.with_batch_norm",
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
    settings = f"strategy={strategy} rounds=3 data.scale=none model._target_=test_training.Fragile"
    table = table.assign(b=table["b"] / 50, c=table["c"] / 3)
    last = table["site"] == 11
    table.loc[last, "a"] = 9
    result = run(save(table, tmp_path), settings)
    assert result.summary["updates"]["non_finite"] == 3
    assert any("3 client updates were not finite" in w for w in result.summary["warnings"])
    assert_same_model(result, run(save(table[~last], tmp_path), settings), 1e-5)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=cnn", "needs images"),
        (
            "model._target_=torch.nn.Linear model.in_features=7 model.out_features=1",
            "can't take rows",
        ),
        (
            "model._target_=torch.nn.Linear model.in_features=1 model.out_features=3",
            r"not \(2, 1\)",
        ),
        ("model._target_=nowhere.Net", "working folder"),
        ("model=mlp model.hidden=[0]", "model.hidden"),
    ],
)
def test_unfit_models_are_refused(run, overrides, message):
    with pytest.raises(fedsim.InputError, match=message):
        run("strategy=fedavg", overrides)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_is_refused(run):
    with pytest.raises(fedsim.InputError, match="finds no GPU"):
        run("strategy=fedavg device=cuda")


def test_the_cnn_has_the_stated_layers():
    shapes = [tuple(p.shape) for p in zoo.cnn((1, 28, 28), 10).parameters()][::2]
    assert shapes == [(16, 1, 5, 5), (32, 16, 5, 5), (10, 512)]


@pytest.mark.parametrize("seed", range(5))
def test_ridge_and_its_leave_one_out_error(seed):
    rng = np.random.default_rng(seed)
    sizes, penalties = rng.integers(2, 12, 6), np.array([0.01, 1.0])
    rows = Rows(
        rng.normal(size=(sizes.sum(), 5)), rng.normal(size=sizes.sum()), np.r_[0, sizes.cumsum()]
    )
    theta, errors = ridge.ridge(rows, rows.offsets[:-1], sizes, penalties)

    def fit(x, y, penalty):
        return np.linalg.solve(x.T @ x + np.diag([penalty] * 5 + [0]), x.T @ y)

    for client, (first, n) in enumerate(zip(rows.offsets, sizes, strict=False)):
        x, y = np.c_[rows.x[first : first + n], np.ones(n)], rows.y[first : first + n]
        for column, penalty in enumerate(n * penalties):
            np.testing.assert_allclose(theta[client, column], fit(x, y, penalty), atol=1e-9)
            left_out = [x[i] @ fit(np.delete(x, i, 0), np.delete(y, i), penalty) for i in range(n)]
            assert errors[client, column] == pytest.approx(np.square(y - left_out).sum())
