"""FedAvg in Apple's pfl, with no evaluation and no logging. It runs in pfl's own environment."""

import time
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from torch import Tensor, nn

from benchmarks.peers import large, layered, networks
from benchmarks.results import Result, Start
from benchmarks.workloads import BATCH, LR


class Classifier(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.network(x), y)

    def metrics(self, x: Tensor, y: Tensor) -> dict[str, Any]:
        return {}  # pfl evaluates in its first round, whatever the frequency


class Clock(TrainingProcessCallback):
    def on_train_begin(self, **_: Any) -> Metrics:
        self.times = [time.perf_counter()]
        return Metrics()

    def after_central_iteration(self, *_: Any, **__: Any) -> tuple[bool, Metrics]:
        self.times.append(time.perf_counter())
        return False, Metrics()


def run(path: Path, model: str, start: Start) -> Result:
    return _fedavg(networks.network(model, start.tensors), path, model, start)


def run_layered(path: Path, model: str, start: Start) -> Result:
    return _fedavg(layered.network(model, start.tensors), path, model, start)


def run_large(path: Path, model: str, start: Start, lr: float) -> Result:
    return _fedavg(large.network(model, path, start.tensors), path, model, start, lr)


def _fedavg(network: nn.Module, path: Path, model: str, start: Start, lr: float = LR) -> Result:
    module, clock = Classifier(network), Clock()
    users = [Dataset(rows) for rows in networks.clients(path, model)]
    data = FederatedDataset(users.__getitem__, chain.from_iterable(start.cohorts).__next__)
    FederatedAveraging().run(
        algorithm_params=NNAlgorithmParams(
            central_num_iterations=len(start.cohorts),
            evaluation_frequency=len(start.cohorts),
            train_cohort_size=len(start.cohorts[0]),
            val_cohort_size=None,
        ),
        backend=SimulatedBackend(data, None, postprocessors=[WeightByDatapoints()]),
        model=PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), lr=1)),
        model_train_params=NNTrainHyperParams(
            local_learning_rate=lr, local_num_epochs=1, local_batch_size=BATCH
        ),
        callbacks=[clock],
        send_metrics_to_platform=False,
    )
    return Result(np.diff(clock.times).tolist(), networks.tensors_of(module.network))


def version() -> str:
    return metadata.version("pfl")
