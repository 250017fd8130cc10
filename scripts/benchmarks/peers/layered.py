"""Models with attention, BatchNorm or an LSTM, and FedAvg on them as a plain PyTorch loop."""

import time
from pathlib import Path

import torch
from torch import Tensor, nn

from benchmarks.peers import large, networks
from benchmarks.results import Result, Start, Tensors
from benchmarks.workloads import BATCH, CLASSES, FEATURES, LR, TOKENS, VOCABULARY


class Transformer(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, CLASSES)
        self.positions = nn.Parameter(0.1 * torch.randn(TOKENS, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 2 * width, 0, batch_first=True) for _ in range(2)
        )

    def forward(self, x: Tensor) -> Tensor:
        states = self.embedding(x) + self.positions
        for block in self.blocks:
            states = block(states)
        return self.head(states.mean(1))


class Lstm(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(VOCABULARY, width), nn.Linear(width, CLASSES)
        self.lstm = nn.LSTM(width, width, batch_first=True)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(x))[0][:, -1])


def normed(width: int = 64) -> nn.Module:
    return nn.Sequential(
        nn.Linear(FEATURES, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, CLASSES)
    )


def network(model: str, tensors: Tensors) -> nn.Module:
    module = globals()[model]()
    module.load_state_dict({name: torch.tensor(a) for name, a in tensors.items()}, strict=False)
    return module


def run(path: Path, model: str, start: Start) -> Result:
    return _fedavg(network(model, start.tensors), networks.clients(path, model), start, LR)


def run_large(path: Path, model: str, start: Start, lr: float) -> Result:
    module = large.network(model, path, start.tensors)
    return _fedavg(module, networks.clients(path, model), start, lr)


def _fedavg(
    module: nn.Module, clients: list[tuple[Tensor, Tensor]], start: Start, lr: float
) -> Result:
    own, seconds = {name: module.state_dict()[name] for name in start.tensors}, []
    shared = {name: tensor.clone() for name, tensor in own.items()}
    optimiser = torch.optim.SGD([p for p in module.parameters() if p.requires_grad], lr)
    for cohort in start.cohorts:
        began, rows = time.perf_counter(), sum(len(clients[client][1]) for client in cohort)
        mean = {name: torch.zeros_like(tensor) for name, tensor in own.items()}
        for x, y in map(clients.__getitem__, cohort):
            for name, tensor in own.items():
                tensor.copy_(shared[name])
            for inputs, labels in zip(x.split(BATCH), y.split(BATCH), strict=True):
                optimiser.zero_grad()
                nn.functional.cross_entropy(module(inputs), labels).backward()
                optimiser.step()
            for name, tensor in own.items():
                mean[name].add_(tensor, alpha=len(y) / rows)
        shared = mean
        seconds.append(time.perf_counter() - began)
    return Result(seconds, {name: tensor.numpy() for name, tensor in shared.items()})
