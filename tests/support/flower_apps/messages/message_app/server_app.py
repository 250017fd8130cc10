import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Context
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg

from message_app import task

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context):
    nodes = context.run_config["min-nodes"]
    strategy = FedAvg(min_train_nodes=nodes, min_evaluate_nodes=nodes, min_available_nodes=nodes)
    result = strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(task.initial_model()),
        train_config=ConfigRecord({"lr": context.run_config["lr"]}),
        num_rounds=context.run_config["num-server-rounds"],
    )
    weight, bias = result.arrays.to_numpy_ndarrays()
    losses = [metrics["loss"] for metrics in result.evaluate_metrics_clientapp.values()]
    np.savez(context.run_config["out"], weight=weight, bias=bias, losses=losses)
