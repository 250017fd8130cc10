"""The classic Flower client, for stock strategies: one client, which sends its whole model."""

from dataclasses import dataclass, replace

import numpy as np

from fedsim.method.client import Cohort
from fedsim.protocol.messages import Reply, Request

from .sgd import LocalSgd


@dataclass(kw_only=True)
class StockClient(LocalSgd):
    def train(self, request: Request, cohort: Cohort) -> Reply:
        start = request["parameters"]
        how = replace(self, mu=request.options.get("proximal-mu", self.mu))
        (change,), (loss,) = self.trainer.sgd(start, cohort, how)
        return Reply(
            sums={
                "parameters": start + change,
                "num-examples": cohort.sizes[0],
                "train_loss": loss,
                "non_finite": not (np.isfinite(change).all() and np.isfinite(loss)),
            }
        )
