"""The field's usual models on its usual kinds of data, at a small size."""

import json

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torch import nn

import fedsim
from fedsim.config.checking import load_config
from fedsim.engine.experiment import resume
from fedsim.models.zoo import Lstm, Transformer
from fedsim.runtimes.local import simulated_data
from tests.support.helpers import assert_same_model, tensors
from tests.support.plain_loop import CLIENT, ROWS, saved_rows

TEXT = "ab cb d" * 6  # it takes two characters to know the next


@pytest.fixture
def plays(tmp_path):
    ends = range(4, len(TEXT))
    rows = {"x": [TEXT[end - 4 : end] for end in ends], "y": [TEXT[end] for end in ends]}
    (tmp_path / "plays.json").write_text(json.dumps({"user_data": {"Lear": rows, "Fool": rows}}))
    return f"data=leaf data.path={tmp_path}/plays.json model=lstm model.width=16 evaluate_every=0"


@pytest.mark.slow
def test_an_lstm_learns_the_next_character_and_resumes_with_adam(run, plays):
    words = plays, "strategy.local.optimizer=adam strategy.lr=0.02"
    result = run(*words, "rounds=10")
    assert result.summary["metrics"]["test_accuracy"] == 1
    assert_same_model(resume(run(*words, "rounds=8").folder, ["rounds=10"]), result, 0)


def test_a_space_can_be_a_public_class(tmp_path, plays):
    private = "privacy=gaussian rounds=1", f"out={tmp_path}/run"
    result = fedsim.run([*" ".join([plays, *private]).split(), "data.public={y:[' ',a,b,c,d]}"])
    assert "probability_ " in result.predict(tmp_path / "plays.json")
    assert tensors(result)["embedding.weight"].shape == (98, 16)


def test_a_node_that_lacks_the_file_knows_the_vocabulary(tmp_path, plays):
    ((first, parts),) = simulated_data(load_config(plays.split()))[0].by_node([0, 2])
    config = load_config(plays.split())
    (tmp_path / "plays.json").unlink()
    described = config.build_node(first, parts).describe({}, {})
    assert any(b'"ids": 98' in array.tobytes() for array in described.values())


@pytest.mark.parametrize(("model", "more"), [(Lstm, {}), (Transformer, {"heads": 2})])
def test_a_token_never_sees_those_after_it(model, more):
    module = model((5,), (5,), 9, 9, vocabulary=9, width=8, layers=2, **more)
    x = torch.tensor([[1, 2, 3, 4, 5], [1, 2, 3, 8, 5]])
    for training in (True, False):
        with torch.set_grad_enabled(training):
            first, second = module.train(training)(x)
        assert ((first - second).abs().amax(1) > 1e-5).tolist() == [False] * 3 + [True] * 2


class Merging(nn.Module):
    """As in loralib, `eval` adds the adapter to the frozen weights, and `train` takes it out."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Parameter(torch.ones(6, 3), requires_grad=False)
        self.adapter = nn.Parameter(torch.zeros(6, 3))

    def train(self, mode=True):
        if mode != self.training:
            self.frozen.data += -self.adapter.data if mode else self.adapter.data
        return super().train(mode)

    def forward(self, x):
        return x @ (self.frozen + self.adapter if self.training else self.frozen)


def test_adapters_that_merge_for_evaluation_are_scored_with_each_clients_own(run, tmp_path):
    x, y = np.random.default_rng(0).normal(size=(ROWS, 6)).astype(np.float32), np.arange(ROWS) % 3
    words = saved_rows(tmp_path, x, y), f"model._target_={__name__}.Merging"
    result = run(*(text.replace("=fedavg", "=local") for text in words))
    weights = 1 + tensors(result)["personal/adapter"][CLIENT]
    outputs = torch.tensor(np.einsum("ri,rio->ro", x, weights))
    loss = nn.functional.cross_entropy(outputs, torch.tensor(y)).item()
    assert result.summary["metrics"]["train_log_loss"] == pytest.approx(loss, rel=1e-5)


def resnet18(outputs):
    torch.manual_seed(0)
    return torchvision.models.resnet18(num_classes=outputs)


mirrored = torchvision.transforms.RandomHorizontalFlip(1)


@pytest.mark.slow
def test_resnet18_trains_from_a_folder_as_in_a_plain_loop(run, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(6):
        (folder := tmp_path / "pets" / "abc"[number % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(
            folder / f"{number}.png"
        )
    result = run(
        f"data=image_folder data.path={tmp_path}/pets data.test_fraction=0 partition.clients=1",
        f"data.transform={__name__}.mirrored model._target_={__name__}.resnet18",
        "rounds=1 strategy.lr=0.01",
    )
    images = torchvision.datasets.ImageFolder(tmp_path / "pets", torchvision.transforms.ToTensor())
    x, y = torch.utils.data.default_collate(list(images))
    module = resnet18(3)
    nn.functional.cross_entropy(module(x.flip(3)), y).backward()
    torch.optim.SGD(module.parameters(), 0.01).step()
    found = tensors(result)
    for name, value in module.state_dict().items():
        if value.is_floating_point():
            np.testing.assert_allclose(found[name], value, atol=1e-4, err_msg=name)
