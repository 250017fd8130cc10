"""The client halves of Clip21-SGD2M and Clip-SGD (Islamov et al. 2025, arXiv 2502.11682).

    Clip21-SGD2M   v_i ← (1 − β) v_i + β ∇f_i(x; batch)
                   u_i = clip_τ(v_i − g_i)
                   g_i ← g_i + β̂ u_i
    Clip-SGD       u_i = clip_τ(∇f_i(x; batch))

It sends u_i. Any noise is added after this, so none of it enters g_i.
"""

from dataclasses import dataclass

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.settings import Share
from fedsim.method.gradient_client import GradientClient, RowGradientClient
from fedsim.training.optimisers import add, lerp, sub


@dataclass(kw_only=True)
class Clip21Client(GradientClient):
    beta: Share
    beta_hat: Share

    remembers = ("v", "g")

    def step(self, gradient: np.ndarray, state: Arrays) -> tuple[np.ndarray, Arrays]:
        v = lerp(state["v"], gradient, self.beta)
        u = self.clipped(sub(v, state["g"]))
        g = add(state["g"], u, times=self.beta_hat)
        return u, {"v": v, "g": g}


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
