"""The server halves of Clip21-SGD2M and Clip-SGD (Islamov et al. 2025, arXiv 2502.11682).

    Clip21-SGD2M   g ← g + (β̂/n) Σ_i u_i        x ← x − γ g
    Clip-SGD                                     x ← x − γ mean_i u_i

n counts all clients, also when only some take part, so that g stays the mean of their g_i.
Clip21-SGD is the case β = β̂ = 1. Under privacy the sum of the u_i comes with its noise.

The leak is ours: before each round, g ← (1 − λ) g. It is unbiased while each ‖∇f_i(x*)‖ ≤ β̂τ/λ.
"""

from dataclasses import dataclass

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.settings import Positive, Probability, Share
from fedsim.method.declaration import Declaration
from fedsim.method.optimiser import GradientStrategy
from fedsim.method.strategy import Report
from fedsim.privacy.settings import PrivateForm
from fedsim.protocol.messages import Reply

MOST_AGE = 20  # rounds, of the gradients that g is made of
LEAST_BINDING = 1.01  # the factor by which the clip shortens the mean update


@dataclass(kw_only=True)
class Clip21(GradientStrategy):
    lr: Positive
    beta_hat: Share
    leak: Probability = 0.0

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
        kept = (1 - self.leak) * memory.get("g", 0) if self.leak else memory.get("g", 0)
        g = kept + self.beta_hat / self.federation.population * total
        return x - self.lr * g, {"g": g}

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        """`shortened` is the factor by which the clip has lately cut the mean update."""
        factor = {"shortened": state["shortened"]} if "shortened" in state else {}
        if "shortened" in reply.sums and len(reply.clients):
            now = np.array([reply["shortened"] / len(reply.clients)])
            factor = {"shortened": now + 0.8 * (state.get("shortened", now) - now)}
        return super().update(state, reply) | factor

    def private_form(self) -> PrivateForm:
        # With a leak, g is a momentum of the noise. Without, g is its running sum.
        return PrivateForm(self.clip, momentum=1 - self.leak if self.leak else 0.0)

    def report(self, state: Arrays) -> Report:
        report, factor = super().report(state), float(state.get("shortened", np.ones(1))[0])
        if factor > MOST_AGE and self.beta_hat / factor + self.leak < 1 / MOST_AGE:
            report.warnings.append(
                f"The clip still makes the updates about {factor:,.0f} times shorter, so the "
                "estimate of the gradient is stale. Raise strategy.clip or rounds. For a network, "
                "you can instead add strategy.leak=0.3 and raise strategy.lr."
            )
        if self.leak and factor > LEAST_BINDING and self.federation.linear:
            report.warnings.append(
                "The clip still shortens the updates, so strategy.leak biases the coefficients. "
                "Leave the leak out, or raise strategy.clip."
            )
        return report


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
