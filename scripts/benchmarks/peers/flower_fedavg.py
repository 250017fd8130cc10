"""Flower's own FedAvg on its own simulation engine, with a one-thread actor for each core."""

import time
from pathlib import Path

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from flwr.simulation import run_simulation
from torch.nn.functional import cross_entropy

from benchmarks.peers import networks
from benchmarks.results import Result, Start
from benchmarks.workloads import BATCH, LR


class GivenCohorts(FedAvg):
    def __init__(self, cohorts: list[list[int]], nodes: list[int]) -> None:
        super().__init__(fraction_evaluate=0.0)
        self.cohorts, self.nodes = cohorts, nodes

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        # The server can't tell which partition a node has, so the message names the client.
        return [
            Message(
                RecordDict(
                    {"arrays": arrays, "config": ConfigRecord({**config, "client": client})}
                ),
                self.nodes[client],
                "train",
            )
            for client in self.cohorts[server_round - 1]
        ]


def train(message: Message, context: Context) -> Message:
    config = message.content["config"]
    x, y = networks.clients(Path(config["path"]), config["model"])[config["client"]]
    module = networks.network(config["model"])
    module.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimiser = torch.optim.SGD(module.parameters(), lr=LR)
    for inputs, labels in zip(x.split(BATCH), y.split(BATCH), strict=True):
        optimiser.zero_grad()
        cross_entropy(module(inputs), labels).backward()
        optimiser.step()
    reply = {
        "arrays": ArrayRecord(module.state_dict()),
        "metrics": MetricRecord({"num-examples": len(y)}),
    }
    return Message(RecordDict(reply), reply_to=message)


def run(path: Path, model: str, start: Start, clients: int, actors: int) -> Result:
    client, server, results = ClientApp(), ServerApp(), []
    client.train()(train)

    @server.main()
    def main(grid: Grid, context: Context) -> None:
        while len(nodes := list(grid.get_node_ids())) < clients:
            time.sleep(0.1)
        times: list[float] = []
        done = GivenCohorts(start.cohorts, nodes).start(
            grid,
            ArrayRecord(networks.network(model, start.tensors).state_dict()),
            num_rounds=len(start.cohorts),
            train_config=ConfigRecord({"path": str(path), "model": model}),
            evaluate_fn=lambda *_: times.append(time.perf_counter()),
        )
        tensors = {name: array.numpy() for name, array in done.arrays.items()}
        results.append(Result(np.diff(times).tolist(), tensors))

    backend = {
        "init_args": {"address": "local", "num_cpus": actors},
        "client_resources": {"num_cpus": 1, "num_gpus": 0},
    }
    run_simulation(server, client, clients, backend_config=backend)
    return results[0]
