import numpy as np
from flwr.common import Context, parameters_to_ndarrays
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg


class SavingFedAvg(FedAvg):
    def __init__(self, out, **options):
        super().__init__(**options)
        self.out, self.losses = out, []

    def aggregate_fit(self, server_round, results, failures):
        parameters, metrics = super().aggregate_fit(server_round, results, failures)
        (self.weights,) = parameters_to_ndarrays(parameters)
        return parameters, metrics

    def aggregate_evaluate(self, server_round, results, failures):
        loss, metrics = super().aggregate_evaluate(server_round, results, failures)
        self.losses.append(loss)
        np.savez(self.out, weights=self.weights, losses=self.losses)
        return loss, metrics


def server_fn(context: Context):
    nodes = context.run_config["min-nodes"]
    strategy = SavingFedAvg(
        context.run_config["out"],
        min_fit_clients=nodes,
        min_evaluate_clients=nodes,
        min_available_clients=nodes,
        on_fit_config_fn=lambda server_round: {"lr": 0.2 / server_round},
    )
    config = ServerConfig(num_rounds=context.run_config["num-server-rounds"])
    return ServerAppComponents(strategy=strategy, config=config)


app = ServerApp(server_fn=server_fn)
