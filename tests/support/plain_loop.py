"""Federated averaging as anyone would write it in PyTorch, and data to try it on."""

import copy

import numpy as np
import torch
from torch import nn

SIZES = [9, 3, 14, 6]
CLIENT = np.repeat(np.arange(len(SIZES)), SIZES)
ROWS = len(CLIENT)


def saved_rows(folder, x, y, **more):
    """The overrides that train on those rows, unshuffled, in batches of 4."""
    np.savez(folder / "rows.npz", x=x, y=y, client=CLIENT, **more)
    return (
        f"data=npz data.path={folder}/rows.npz data.test_fraction=0 data.scale=none rounds=2 "
        "strategy=fedavg strategy.lr=0.1 strategy.batch_size=4 strategy.shuffle=false"
    )


def sgd(parameters, round_):
    return torch.optim.SGD(parameters, 0.1)


def plain_fedavg(make, x, y, loss=nn.functional.cross_entropy, optimiser=sgd, steps=None, rounds=2):
    """The state dict at the end. Each client gets a new module from `make`."""
    x, y, state = torch.as_tensor(x), torch.as_tensor(y), copy.deepcopy(make().state_dict())
    for round_ in range(rounds):
        ends = []
        for client in range(len(SIZES)):
            module = make().train()
            module.load_state_dict(state)
            stepper = optimiser([p for p in module.parameters() if p.requires_grad], round_)
            batches = torch.tensor(np.flatnonzero(client == CLIENT)).split(4)
            for batch in (batches * steps)[:steps] if steps else batches:
                stepper.zero_grad()
                loss(module(x[batch]), y[batch]).backward()
                stepper.step()
            ends.append(module.state_dict())
        for name, value in state.items():
            if value.is_floating_point():
                state[name] = sum(n / ROWS * end[name] for n, end in zip(SIZES, ends, strict=True))
    return {name: value.numpy() for name, value in state.items()}


def assert_same_state(found, expected, tolerance=1e-5):
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=tolerance, rtol=0, err_msg=name)
