"""The client halves of Clip21-SGD2M and Clip-SGD (Islamov et al. 2025, arXiv 2502.11682).

    Clip21-SGD2M   v_i ← (1 − β) v_i + β ∇f_i(x; batch)
                   u_i = clip_τ(v_i − g_i)
                   g_i ← g_i + β̂ u_i
    Clip-SGD       u_i = clip_τ(∇f_i(x; batch))

It sends u_i. Any noise is added after this, so none of it enters g_i.

The leak is ours: before each round, g_i ← (1 − λ) g_i. A client makes up for the rounds that it
missed when it next takes part.
"""

from dataclasses import dataclass

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.settings import Probability, Share
from fedsim.method.gradient_client import GradientClient, RowGradientClient
from fedsim.training.optimisers import add, lerp, sub


@dataclass(kw_only=True)
class Clip21Client(GradientClient):
    beta: Share
    beta_hat: Share
    leak: Probability = 0.0

    remembers = ("v", "g")

    def initial_state(self) -> Arrays:
        return super().initial_state() | ({"round": np.zeros(1, np.int64)} if self.leak else {})

    def step(self, gradient: np.ndarray, state: Arrays) -> tuple[np.ndarray, Arrays]:
        v, g, more = lerp(state["v"], gradient, self.beta), state["g"], {}
        if self.leak:
            g = np.asarray(g * ((1 - self.leak) ** (self.round - state["round"])).astype(g.dtype))
            more = {"round": np.full((len(g), 1), self.round)}
        u = self.clipped(sub(v, g))
        return u, {"v": v, "g": add(g, u, times=self.beta_hat)} | more


@dataclass(kw_only=True)
class ClipSgdClient(GradientClient):
    def step(self, gradient: np.ndarray, state: Arrays) -> tuple[np.ndarray, Arrays]:
        return self.clipped(gradient), {}


# -- Where rows are protected.
#
# The steps are the same, but ∇f_i(x; batch) is the noisy mean of the batch's clipped row gradients.


@dataclass(kw_only=True)
class RowClip21Client(RowGradientClient, Clip21Client):
    pass


@dataclass(kw_only=True)
class RowClipSgdClient(RowGradientClient, ClipSgdClient):
    pass
