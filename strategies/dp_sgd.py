"""DP-SGD (Abadi et al. 2016), in the form that the BISR paper analyses.

With g the mean of the batch's clipped gradients, and under privacy its noise:

    m ← momentum · m + g        θ ← (1 − weight_decay) θ − lr · m

Every site answers in every round. The `participation` config picks the rows.
"""

from dataclasses import dataclass

from fedsim.base.settings import Fraction, Positive
from fedsim.method.strategy import PrivateForm, Strategy
from fedsim.protocol.messages import Arrays, Reply


@dataclass(kw_only=True)
class DpSgd(Strategy):
    lr: Positive
    clip: Positive | None
    momentum: Fraction
    weight_decay: Fraction

    unit = "example"

    def private_form(self) -> PrivateForm:
        return PrivateForm(self.clip, decay=1 - self.weight_decay, momentum=self.momentum)

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        if not reply.sums.get("weight"):
            return state
        m = self.momentum * state.get("m", 0) + reply["update"] / reply["weight"]
        parameters = state["parameters"] - self.lr * m
        trainable = slice(self.federation.model.trainable)
        parameters[trainable] -= self.weight_decay * state["parameters"][trainable]
        return {"parameters": parameters, "m": m}

    def check(self) -> None:
        self.federation.require_no_batch_statistics()
