"""The client half of FedBuff: local SGD from the model that was current when the client began."""

from fedsim import Cohort, Reply, Request
from fedsim.method.client import each_change

from . import LocalSgd


class FedBuffClient(LocalSgd):
    def train(self, request: Request, cohort: Cohort) -> Reply:
        return each_change(*self.trainer.sgd(request["start"], cohort, self), request["discount"])
