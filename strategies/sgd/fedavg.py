"""FedAvg and its relatives, which differ in the step that the server takes.

McMahan et al. 2017 (FedAvg); Hsu et al. 2019 (FedAvgM); Reddi et al. 2021 (FedAdam).
With Δ the mean of the clients' changes, weighted by their rows:

    θ ← (1 − weight_decay) θ + server_lr · direction(Δ)

With a clip norm every client weighs the same, and under privacy Δ has noise and a fixed divisor.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.settings import Fraction, Positive
from fedsim.method.optimiser import MayAdapt, Optimiser
from fedsim.privacy.settings import PrivateForm

PRIVATE_CLIP = 0.1  # too small a clip only slows training, and too large a one drowns it in noise


@dataclass(kw_only=True)
class FedAvg(MayAdapt, Optimiser):
    clip: Positive | Literal["auto", "adaptive"] | None
    server_lr: Positive
    weight_decay: Fraction

    def private_form(self) -> PrivateForm:
        form = PrivateForm(decay=1 - self.weight_decay, momentum=self.persistence)
        return self._with_clip(form, PRIVATE_CLIP if self.clip == "auto" else self.clip)

    @property
    def persistence(self) -> float:
        """The share of the last direction that stays in the next."""
        return 0.0

    def direction(self, memory: Arrays, change: np.ndarray) -> tuple[np.ndarray, Arrays]:
        """Where to move, and what to remember."""
        return change, {}

    def step(
        self, x: np.ndarray, total: np.ndarray, weight: float, memory: Arrays
    ) -> tuple[np.ndarray, Arrays]:
        direction, memory = self.direction(memory, total / weight)
        # A large model's time goes in passes over these vectors, so factors of 1 are skipped.
        kept = (1 - self.weight_decay) * x if self.weight_decay else x
        return kept + (direction if self.server_lr == 1 else self.server_lr * direction), memory


@dataclass(kw_only=True)
class FedAvgM(FedAvg):
    """m ← momentum · m + Δ."""

    momentum: Fraction

    @property
    def persistence(self) -> float:
        return self.momentum

    def direction(self, memory: Arrays, change: np.ndarray) -> tuple[np.ndarray, Arrays]:
        m = self.momentum * memory.get("m", 0) + change
        return m, {"m": m}


@dataclass(kw_only=True)
class FedAdam(FedAvg):
    """m / (√v + tau), with m and v running means of Δ and Δ², and no bias correction."""

    beta1: Fraction
    beta2: Fraction
    tau: Positive

    @property
    def persistence(self) -> float:
        return self.beta1  # the division by √v is not linear, so the noise can't allow for it

    def direction(self, memory: Arrays, change: np.ndarray) -> tuple[np.ndarray, Arrays]:
        m = self.beta1 * memory.get("m", 0) + (1 - self.beta1) * change
        v = self.beta2 * memory.get("v", 0) + (1 - self.beta2) * change**2
        return m / (np.sqrt(v) + self.tau), {"m": m, "v": v}
