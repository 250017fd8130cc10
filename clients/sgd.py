"""Local epochs of SGD: the client half of FedAvg and its relatives."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedsim.base.settings import Count, NonNegative, Positive
from fedsim.method.client import Client, Cohort
from fedsim.privacy.clipping import clip
from fedsim.protocol.messages import Reply, Request


@dataclass(kw_only=True)
class LocalSgd(Client):
    """With mu > 0 it is FedProx (Li et al. 2020): the loss gains (mu/2)‖θ − θ_server‖²."""

    lr: Positive
    epochs: Count
    batch_size: Count | None
    shuffle: bool
    mu: NonNegative = 0.0

    def train(self, request: Request, cohort: Cohort) -> Reply:
        total, losses = self.trainer.summed_sgd(request["parameters"], cohort, self)
        if np.isfinite(total).all() and np.isfinite(losses).all():
            weight, loss = cohort.sizes.sum(), cohort.sizes @ losses
            return Reply({"update": total, "weight": weight, "loss": loss, "non_finite": 0})
        changes, losses = self.trainer.sgd(request["parameters"], cohort, self)  # to find whose
        return Reply(weighted_sums(changes, losses, cohort.sizes))


@dataclass(kw_only=True)
class FedAvgClient(LocalSgd):
    clip: Positive | Literal["auto"] | None

    def train(self, request: Request, cohort: Cohort) -> Reply:
        if self.private:
            return Reply(updates=self.trainer.sgd(request["parameters"], cohort, self)[0])
        if self.clip is None or self.clip == "auto":
            return super().train(request, cohort)
        changes, losses = self.trainer.sgd(request["parameters"], cohort, self)
        lengths = clip(changes[:, : self.site.model.trainable], self.clip)
        losses[~np.isfinite(lengths)] = np.nan  # so that they are left out and counted
        return Reply(sums=weighted_sums(changes, losses, np.ones(len(cohort))))


def weighted_sums(
    changes: np.ndarray, losses: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray | float]:
    """Sums over the clients whose change is finite, and a count of the others."""
    finite = np.isfinite(losses)
    total = np.einsum("c,cp->p", weights.astype(changes.dtype), changes)
    if not (finite.all() and np.isfinite(total).all()):
        finite &= np.isfinite(changes).all(axis=1)
        total = np.einsum("c,cp->p", weights[finite].astype(changes.dtype), changes[finite])
    return {
        "update": total,
        "weight": weights[finite].sum(),
        "loss": weights[finite] @ losses[finite],
        "non_finite": (~finite).sum(),
    }
