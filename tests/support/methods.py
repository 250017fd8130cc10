"""Strategies, clients and schedules that tests name in a `_target_`."""

from dataclasses import dataclass

from fedsim.strategies.sgd.fedavg import FedAvg

import fedsim
from fedsim.participation import Cyclic


@dataclass
class Centring(fedsim.Client):
    """It forgets that a cohort is many clients."""

    def train(self, request, cohort):
        gradients, _ = self.trainer.gradients(request["parameters"], cohort)
        return fedsim.Reply(updates=gradients - gradients.mean(axis=0) + gradients[:, :1])


@dataclass
class Stepping(fedsim.Strategy):
    clip: float

    def update(self, state, reply):
        return {"parameters": state["parameters"] - reply["update"] / reply["weight"]}

    def private_form(self):
        return fedsim.PrivateForm(self.clip)


@dataclass
class Personalised(Centring):
    def personal(self, request, cohort):
        return request["parameters"] - self.trainer.gradients(request["parameters"], cohort)[0]

    def total(self, request, cohort):
        return fedsim.Reply({"y": self.site.train.of(cohort.index).y.sum()})


class Peeking(FedAvg):
    def aggregate_train(self, server_round, replies):
        raise AssertionError("It would see the sums before their noise.")


class OwnSchedule(Cyclic):
    pass
