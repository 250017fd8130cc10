"""The client halves of Clip21-SGD2M and Clip-SGD (Islamov et al. 2025).

    v_i ← (1 − β) v_i + β ∇f_i(x; batch)
    u_i = clip_τ(v_i − g_i)
    g_i ← g_i + β̂ u_i

It sends u_i. Any noise is added after this, so none of it enters g_i.
"""

from dataclasses import dataclass

import numpy as np
import torch

from fedsim.base.settings import Count, Positive, Share
from fedsim.method.client import Client, Cohort
from fedsim.privacy.clipping import clip
from fedsim.protocol.messages import Arrays, Reply, Request


@dataclass(kw_only=True)
class ClipSgdClient(Client):
    clip: Positive
    batch_size: Count | None

    def make_updates(self, gradients: np.ndarray, cohort: Cohort) -> tuple[np.ndarray, Arrays]:
        """Turns the gradients into what is sent. Gives its norms before clipping, and the state."""
        return clip(gradients, self.clip), {}

    def train(self, request: Request, cohort: Cohort) -> Reply:
        gradients, losses = self.trainer.gradients(request["parameters"], cohort, self.batch_size)
        updates, buffer_changes = np.split(gradients, [self.site.model.trainable], axis=1)
        norms, state = self.make_updates(updates, cohort)
        finite = np.isfinite(norms)
        sums = {
            "loss": losses[finite].sum(),
            "buffers": buffer_changes[finite].sum(axis=0),
            "weight": finite.sum(),
            "clipped": (norms[finite] > self.clip).sum(),
            "non_finite": (~finite).sum(),
        }
        return Reply(sums, updates=updates, state=state)

    def full_gradient(self, request: Request, cohort: Cohort) -> Reply:
        gradients, _ = self.trainer.gradients(request["parameters"], cohort)
        return Reply(updates=gradients[:, : self.site.model.trainable])


@dataclass(kw_only=True)
class Clip21Client(ClipSgdClient):
    beta: Share
    beta_hat: Share

    def initial_state(self) -> Arrays:
        zero = np.zeros(self.site.model.trainable, np.float32)
        return {"v": zero, "g": zero}

    def make_updates(self, gradients: np.ndarray, cohort: Cohort) -> tuple[np.ndarray, Arrays]:
        old, new = cohort.old_and_new_state()
        as_torch = torch.from_numpy  # which shares the memory, and uses all cores
        gradient, g = as_torch(gradients), as_torch(old["g"])
        v = torch.lerp(as_torch(old["v"]), gradient, self.beta, out=as_torch(new["v"]))
        u = torch.sub(v, g, out=gradient)
        norms = clip(u.numpy(), self.clip)
        torch.add(g, u, alpha=self.beta_hat, out=as_torch(new["g"]))
        broken = ~np.isfinite(norms)  # then u is zero, and v must not keep the damage
        new["v"][broken] = old["v"][broken]
        return norms, new
