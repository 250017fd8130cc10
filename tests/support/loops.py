"""Federated training as a researcher would write it in PyTorch, with nothing of fedsim's."""

import copy

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector, vector_to_parameters

BATCH, LR = 8, 0.1
WORDS = f"data.test_fraction=0 strategy.shuffle=false strategy.batch_size={BATCH} strategy.lr={LR}"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(4, 6), nn.Tanh()), nn.Linear(6, 3)

    def forward(self, x):
        return self.head(self.body(x))


def problem(clients=7):
    """A module, and an (x, y) pair for each client, in fedsim's order."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        inputs = [torch.randn(12 + 3 * n, 4) + n / 5 for n in range(clients)]
        return Net(), {str(n): (x, x[:, :3].argmax(1)) for n, x in enumerate(inputs)}


def vector(module):
    return parameters_to_vector(p for p in module.parameters() if p.requires_grad).detach()


def with_vector(module, values):
    module = copy.deepcopy(module)
    vector_to_parameters(values.clone(), [p for p in module.parameters() if p.requires_grad])
    return module


def usual_loss(module, x, y):
    return cross_entropy(module(x), y)


def change(module, start, rows, loss=usual_loss, optimiser=None, clip=None):
    """Of one epoch on a client's rows, which are tensors with the rows along their first axis."""
    module = with_vector(module, start).train()
    trained = [p for p in module.parameters() if p.requires_grad]
    steps = optimiser(trained) if optimiser else torch.optim.SGD(trained, LR)
    for batch in zip(*(each.split(BATCH) for each in rows), strict=True):
        steps.zero_grad()
        loss(module, *batch).backward()
        if clip:
            nn.utils.clip_grad_norm_(trained, clip)
        steps.step()
    return vector(module) - start


def weighted_mean(changes, data):
    sizes = [len(data[name][-1]) for name in changes]
    return sum(n * each for n, each in zip(sizes, changes.values(), strict=True)) / sum(sizes)


def fedavg(module, data, rounds, **how):
    x = vector(module)
    for _ in range(rounds):
        x = x + weighted_mean({k: change(module, x, rows, **how) for k, rows in data.items()}, data)
    return x


def assert_ends_at(run, expected, tolerance=1e-5):
    torch.testing.assert_close(vector(run.module()), expected, atol=tolerance, rtol=0)


def with_frozen_body():
    """Its body is the same whatever the seed, as a pretrained one is."""
    net = Net()
    nn.init.eye_(net.body[0].weight), nn.init.zeros_(net.body[0].bias)
    net.body.requires_grad_(False)
    return net
