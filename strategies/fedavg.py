"""FedAvg and its relatives, which differ in the step that the server takes.

McMahan et al. 2017 (FedAvg); Hsu et al. 2019 (FedAvgM); Reddi et al. 2021 (FedAdam).
With Δ the mean of the clients' changes, weighted by their rows:

    θ ← (1 − weight_decay) θ + server_lr · direction(Δ)

Floating-point buffers, such as BatchNorm's running statistics, are plainly averaged.
With a clip norm every client weighs the same, and under privacy Δ has noise and a fixed divisor.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedsim.base.settings import Fraction, Positive
from fedsim.method.strategy import PrivateForm, Strategy
from fedsim.protocol.messages import Arrays, Reply

PRIVATE_CLIP = 0.1  # too small a clip only slows training, and too large a one drowns it in noise


@dataclass(kw_only=True)
class FedAvg(Strategy):
    clip: Positive | Literal["auto"] | None
    server_lr: Positive
    weight_decay: Fraction

    def private_form(self) -> PrivateForm:
        clip = PRIVATE_CLIP if self.clip == "auto" else self.clip
        return PrivateForm(clip, decay=1 - self.weight_decay, momentum=self.memory)

    @property
    def memory(self) -> float:
        """The share of the last direction that stays in the next."""
        return 0.0

    def direction(self, state: Arrays, change: np.ndarray) -> tuple[np.ndarray, Arrays]:
        """Where to move, and the optimiser's new state."""
        return change, {}

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        if not reply.sums.get("weight"):
            return state
        cut = [self.federation.model.trainable]
        change, buffer_change = np.split(reply["update"] / reply["weight"], cut)
        weights, buffers = np.split(state["parameters"], cut)
        direction, optimiser = self.direction(state, change)
        weights = (1 - self.weight_decay) * weights + self.server_lr * direction
        return {"parameters": np.concatenate([weights, buffers + buffer_change]), **optimiser}


@dataclass(kw_only=True)
class FedAvgM(FedAvg):
    """m ← momentum · m + Δ."""

    momentum: Fraction

    @property
    def memory(self) -> float:
        return self.momentum

    def direction(self, state: Arrays, change: np.ndarray) -> tuple[np.ndarray, Arrays]:
        m = self.momentum * state.get("m", 0) + change
        return m, {"m": m}


@dataclass(kw_only=True)
class FedAdam(FedAvg):
    """m / (√v + tau), with m and v running means of Δ and Δ², and no bias correction."""

    beta1: Fraction
    beta2: Fraction
    tau: Positive

    @property
    def memory(self) -> float:
        return self.beta1  # the division by √v is not linear, so the noise can't allow for it

    def direction(self, state: Arrays, change: np.ndarray) -> tuple[np.ndarray, Arrays]:
        m = self.beta1 * state.get("m", 0) + (1 - self.beta1) * change
        v = self.beta2 * state.get("v", 0) + (1 - self.beta2) * change**2
        return m / (np.sqrt(v) + self.tau), {"m": m, "v": v}
