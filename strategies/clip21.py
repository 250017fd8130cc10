"""The server halves of Clip21-SGD2M and Clip-SGD (Islamov et al. 2025, arXiv 2502.11682).

    Clip21-SGD2M   g ← g + (β̂/n) Σ_i u_i        x ← x − γ g
    Clip-SGD                                     x ← x − γ mean_i u_i

n counts all clients, also when only some take part, so that g stays the mean of their g_i.
Clip21-SGD is the case β = β̂ = 1. Under privacy the sum of the u_i comes with its noise.
"""

from dataclasses import dataclass

import numpy as np

from fedsim.base.settings import Positive, Share
from fedsim.method.strategy import PrivateForm, Strategy
from fedsim.protocol.messages import Arrays, Reply, Request


@dataclass(kw_only=True)
class ClipSgd(Strategy):
    lr: Positive
    clip: Positive
    diagnostics: bool

    default_rounds = 500

    def direction(
        self, state: Arrays, total: np.ndarray, count: float
    ) -> tuple[np.ndarray, Arrays]:
        """The step's direction, and the new state beside the parameters."""
        return total / count, {}

    def initial_state(self) -> Arrays:
        return {"parameters": self.federation.model.initial.astype(np.float64)}

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        x, buffers = np.split(state["parameters"], [self.federation.model.trainable])
        total = reply["update"][: len(x)] if reply.sums else np.zeros_like(x)
        count = reply.sums.get("weight") or 1
        direction, rest = self.direction(state, total.astype(np.float64), count)
        buffers = buffers + reply.sums.get("buffers", 0) / count
        return {"parameters": np.concatenate([x - self.lr * direction, buffers]), **rest}

    def private_form(self) -> PrivateForm:
        # Clip21's g sums all the noise so far, just as Clip-SGD's x does: decay 1, momentum 0.
        sent = "each node's full gradient, for its logged norm, and the share of updates clipped"
        return PrivateForm(self.clip, not_covered=(sent,) if self.diagnosing else ())

    @property
    def diagnosing(self) -> bool:
        """Diagnostics have no noise, so a run that really protects anyone has none."""
        return self.diagnostics and (self.guard is None or self.guard.plan.noise_source == "seed")

    def metrics(self, state: Arrays, reply: Reply) -> dict[str, float]:
        metrics = super().metrics(state, reply)
        if self.diagnosing and "clipped" in reply.sums:
            metrics["clipped_share"] = reply["clipped"] / len(reply.clients)
        return metrics

    def probe(self, state: Arrays, round_: int) -> dict[str, float]:
        if not self.diagnosing:
            return {}
        request = Request("full_gradient", {"parameters": state["parameters"]})
        reply = self.federation.poll(request, round_=round_)
        if len(reply.clients) < self.federation.population:
            return {}
        return {"gradient_norm": float(np.linalg.norm(reply["update"])) / len(reply.clients)}


@dataclass(kw_only=True)
class Clip21(ClipSgd):
    beta_hat: Share

    def direction(
        self, state: Arrays, total: np.ndarray, count: float
    ) -> tuple[np.ndarray, Arrays]:
        g = state.get("g", 0) + self.beta_hat / self.federation.population * total
        return g, {"g": g}
