"""The built-in models, and the refusal of unfit ones."""

import pytest
import torch

import fedsim
from fedsim.models import zoo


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


def test_the_cnn_has_the_stated_layers():
    shapes = [tuple(p.shape) for p in zoo.cnn((1, 28, 28), 10).parameters()][::2]
    assert shapes == [(16, 1, 5, 5), (32, 16, 5, 5), (10, 512)]


@pytest.mark.parametrize(("model", "count"), [(zoo.resnet20, 269_722), (zoo.vgg16, 14_724_042)])
def test_the_deep_models_have_their_known_sizes(model, count):
    module = model((3, 32, 32), 10, "batch")
    assert sum(p.numel() for p in module.parameters()) == count
    assert module(torch.zeros(2, 3, 32, 32)).shape == (2, 10)
