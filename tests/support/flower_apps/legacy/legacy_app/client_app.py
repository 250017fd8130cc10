import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.common import Context


class LeastSquares(NumPyClient):
    def __init__(self, x, y, epochs):
        self.x, self.y, self.epochs = x, y, epochs

    def get_parameters(self, config):
        return [np.zeros(self.x.shape[1])]

    def fit(self, parameters, config):
        (weights,) = parameters
        for _ in range(self.epochs):
            weights -= config["lr"] * self.x.T @ (self.x @ weights - self.y) / len(self.y)
        return [weights], len(self.y), {}

    def evaluate(self, parameters, config):
        return float(np.mean((self.x @ parameters[0] - self.y) ** 2)), len(self.y), {}


def client_fn(context: Context):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1003, 5))
    y = x @ np.arange(5) + rng.normal(size=len(x))
    own = slice(context.node_config["partition-id"], None, context.node_config["num-partitions"])
    return LeastSquares(x[own], y[own], context.run_config["local.epochs"]).to_client()


app = ClientApp(client_fn)
