"""The server halves of Clip21-SGD2M and Clip-SGD (Islamov et al. 2025, arXiv 2502.11682).

    Clip21-SGD2M   g ← g + (β̂/n) Σ_i u_i        x ← x − γ g
    Clip-SGD                                     x ← x − γ mean_i u_i

n counts all clients, also when only some take part, so that g stays the mean of their g_i.
Clip21-SGD is the case β = β̂ = 1. Under privacy the sum of the u_i comes with its noise.
"""

from dataclasses import dataclass

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.settings import Positive, Share
from fedsim.method.declaration import Declaration
from fedsim.method.optimiser import GradientStrategy
from fedsim.privacy.settings import PrivateForm


@dataclass(kw_only=True)
class Clip21(GradientStrategy):
    lr: Positive
    beta_hat: Share

    declaration = Declaration(
        private_halves={
            "example": (
                "fedsim.strategies.sgd.clip21.RowClip21",
                "fedsim.clients.sgd.clip21.RowClip21Client",
            )
        }
    )

    def step(
        self, x: np.ndarray, total: np.ndarray, weight: float, memory: Arrays
    ) -> tuple[np.ndarray, Arrays]:
        g = memory.get("g", 0) + self.beta_hat / self.federation.population * total
        return x - self.lr * g, {"g": g}


@dataclass(kw_only=True)
class ClipSgd(GradientStrategy):
    lr: Positive

    declaration = Declaration(
        private_halves={
            "example": (
                "fedsim.strategies.sgd.clip21.RowClipSgd",
                "fedsim.clients.sgd.clip21.RowClipSgdClient",
            )
        }
    )

    def step(
        self, x: np.ndarray, total: np.ndarray, weight: float, memory: Arrays
    ) -> tuple[np.ndarray, Arrays]:
        return x - self.lr * (total / weight), {}


# -- Where rows are protected.
#
# Every client answers in every round, and `participation` picks the rows. `row_clip` bounds a row's
# gradient. The noise comes before clip_τ, so τ has no part in the guarantee.


@dataclass(kw_only=True)
class RowClip21(Clip21):
    beta: Share
    row_clip: Positive = 1.0

    unit = "example"

    def private_form(self) -> PrivateForm:
        # Where τ doesn't bind and β̂ = 1, g is the mean of the clients' momenta.
        return PrivateForm(self.row_clip, momentum=1 - self.beta)


@dataclass(kw_only=True)
class RowClipSgd(ClipSgd):
    row_clip: Positive = 1.0

    unit = "example"

    def step(
        self, x: np.ndarray, total: np.ndarray, weight: float, memory: Arrays
    ) -> tuple[np.ndarray, Arrays]:
        return super().step(x, total, self.federation.population, memory)  # `weight` counts rows

    def private_form(self) -> PrivateForm:
        return PrivateForm(self.row_clip)
