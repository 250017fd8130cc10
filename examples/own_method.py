"""MOON (Li, He and Song 2021) as a method of your own, compared with FedAvg.

It pulls a client's features towards those of the server's model, and away from its own last ones.
"""

import torch
from fedsim.clients.sgd import FedAvgClient
from torch import nn

import fedsim


class Moon(FedAvgClient):
    def initial_state(self):
        return {"last": self.site.model.initial}

    def train(self, request, cohort):
        start, sizes = request["parameters"], cohort.sizes

        def contrast(module, batch, state):
            z = module.body(batch.x)
            others = [self.trainer.frozen(each).body(batch.x) for each in (start, state["last"])]
            alike = torch.stack([torch.cosine_similarity(z, other) for other in others])
            return -(alike / 0.5).log_softmax(0)[0].mean()

        changes, losses = self.trainer.sgd(start, cohort, self, term=contrast)
        sums = {"loss": sizes @ losses, "weight": sizes.sum()}
        return fedsim.Reply(sums, updates=changes, weights=sizes, state={"last": start + changes})


class Net(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(inputs, 16), nn.Tanh())
        self.head = nn.Linear(16, outputs)

    def forward(self, x):
        return self.head(self.body(x))


if __name__ == "__main__":
    fedsim.compare(
        """data.client=continent model._target_=own_method.Net rounds=3 strategy.batch_size=50
        method=fedavg,moon moon:strategy=fedavg moon:strategy.client._target_=own_method.Moon"""
    )
