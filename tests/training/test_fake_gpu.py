"""Without a card: fake CUDA tensors have no values or autograd, but refuse to meet the CPU's."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from fedsim.training import optimisers, trial
from fedsim.training.examples import per_example
from fedsim.training.factored import Formed, Lookup, Outer
from fedsim.training.layers import Step
from fedsim.training.plain import Batch
from fedsim.training.settings import Hyperparameters, Local
from tests.support.helpers import connected

pytestmark = pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="torch has no CUDA")
CUDA = torch.device("cuda", 0)


def network(folder, words):
    x, y = np.random.default_rng(0).random((8, 1, 16, 16), np.float32), np.arange(8) % 3
    np.savez(folder / "rows.npz", x=x, y=y, client=y)
    data = f"data=npz data.path={folder}/rows.npz strategy=fedavg device=cpu"
    return connected(data, words).federation.model


def stack():
    return torch.nn.Sequential(torch.nn.Conv2d(1, 3, 16), torch.nn.Flatten())


def on_card(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=CUDA)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_a_step_of_an_mlp_stays_on_the_card(tmp_path, optimizer):
    net = network(tmp_path, "model=mlp")
    kernel, local = trial.choose_path(net).kernel, Local(optimizer=optimizer, momentum=0.9, clip=1)
    how = SimpleNamespace(lr=0.1, mu=0, epochs=1, batch_size=4, shuffle=False, local=local)
    with FakeTensorMode():
        at, into = net.stack(on_card(2, net.size)), net.stack(on_card(2, net.size))
        rows = on_card(2, 4, 1, 16, 16), on_card(2, 4, dtype=torch.int64), on_card(2, 4)
        losses = kernel.add_gradients(at, Batch(*rows, [4, 4], [0, 1]), into, 1.0)
        optimisers.for_many(Hyperparameters.of(how, 1, 1), at).step(at, into)
    assert (losses.device, losses.shape) == (CUDA, (2,))


@pytest.mark.parametrize("model", ["cnn", "resnet20 model.norm=group"])
def test_batched_layers_stay_on_the_card(tmp_path, model):
    net = network(tmp_path, f"model={model}")
    kernel = trial.choose_path(net).kernel
    with FakeTensorMode(), torch.no_grad():
        kernel.context.step = Step(net.stack(on_card(2, net.size)), 4, [4, 4], [0, 1])
        outputs = kernel.module(on_card(8, 1, 16, 16))
    assert (outputs.device, outputs.shape) == (CUDA, (8, 3))


def test_rows_are_measured_and_summed_on_the_card():
    with FakeTensorMode():
        values, ids = on_card(4, 3, 2), on_card(4, 3, dtype=torch.int64)
        for block in (Formed(on_card(4, 6)), Outer(values, values), Lookup(values, ids, 5)):
            total = on_card(block.width, dtype=torch.float64)
            block.sum_into(total, on_card(4, dtype=torch.float64))
            assert {each.device for each in (*block.measures(), block.formed())} == {CUDA}


def test_trials_run_on_the_cpu_where_a_bad_index_is_only_an_error(tmp_path, monkeypatch):
    net, moves = network(tmp_path, "model._target_=tests.training.test_fake_gpu.stack"), []
    monkeypatch.setattr(torch.nn.Module, "to", lambda self, *to, **_: moves.extend(to) or self)
    monkeypatch.setattr(net, "tensor", lambda array: torch.tensor(array, dtype=torch.float32))
    net.device = CUDA  # so a trial row that is made there would fail
    assert trial.keeps_units_apart(net) and trial.choose_path(net).kernel and per_example(net)
    assert net.device == moves[-1] == CUDA
