"""The classic Flower client, for stock strategies: one client, which sends its whole model."""

from dataclasses import dataclass, replace

from fedsim.method import replies
from fedsim.protocol.cohort import Cohort
from fedsim.protocol.messages import Reply, Request

from .sgd import LocalSgd


@dataclass(kw_only=True)
class StockClient(LocalSgd):
    def train(self, request: Request, cohort: Cohort) -> Reply:
        how = replace(self, mu=request.options.get("proximal-mu", self.mu))
        return replies.trained_model(self, request["parameters"], cohort, how)
