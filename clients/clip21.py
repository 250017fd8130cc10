"""The client halves of Clip21-SGD2M and Clip-SGD (Islamov et al. 2025).

    v_i ← (1 − β) v_i + β ∇f_i(x; batch)
    u_i = clip_τ(v_i − g_i)
    g_i ← g_i + β̂ u_i

It sends u_i. Any noise is added after this, so none of it enters g_i.
"""

from dataclasses import dataclass

import numpy as np
import torch

from fedsim.client import Client, Cohort
from fedsim.messages import Arrays, Reply, Request
from fedsim.privacy.clipping import clip
from fedsim.settings import Count, Positive, Share


@dataclass(kw_only=True)
class ClipSgdClient(Client):
    clip: Positive
    batch_size: Count | None

    def updates(self, gradients: np.ndarray, state: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """What is sent, and its norms before clipping."""
        return gradients, clip(gradients, self.clip)

    def train(self, request: Request, cohort: Cohort) -> Reply:
        gradients, losses = self.trainer.gradients(request["parameters"], cohort, self.batch_size)
        gradients, buffer_changes = np.split(gradients, [self.site.model.trainable], axis=1)
        updates, norms = self.updates(gradients, cohort.state)
        finite = np.isfinite(norms)
        sums = {
            "loss": losses[finite].sum(),
            "buffers": buffer_changes[finite].sum(axis=0),
            "weight": finite.sum(),
            "clipped": (norms[finite] > self.clip).sum(),
            "non_finite": (~finite).sum(),
        }
        return Reply(sums, updates=updates, state=cohort.state)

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

    def updates(self, gradients: np.ndarray, state: Arrays) -> tuple[np.ndarray, np.ndarray]:
        old, g, gradient = map(torch.from_numpy, (state["v"], state["g"], gradients))
        v = torch.lerp(old, gradient, self.beta)
        u = torch.sub(v, g, out=gradient)
        norms = clip(u.numpy(), self.clip)
        g.add_(u, alpha=self.beta_hat)
        broken = ~np.isfinite(norms)  # then u is zero, and v must not keep the damage
        v.numpy()[broken] = state["v"][broken]
        state["v"] = v.numpy()
        return u.numpy(), norms

    def numbers_per_client(self, request: Request) -> int:
        return 4 * self.site.model.size
