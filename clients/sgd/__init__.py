"""Local epochs of SGD: the client half of FedAvg and its relatives."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from fedsim.base.settings import Count, NonNegative, Positive
from fedsim.method.client import Client, mean_change
from fedsim.method.declaration import Declaration
from fedsim.privacy import clipping
from fedsim.privacy.settings import TRAIN, UPDATE
from fedsim.protocol.messages import Reply, Request
from fedsim.protocol.state import Cohort
from fedsim.stats.optimum import newton_sums
from fedsim.training.settings import Local


@dataclass(kw_only=True)
class LocalSgd(Client):
    """A client that trains by `trainer.sgd`, to which it passes itself as `how`.

    Args:
        lr: The learning rate.
        epochs: Passes over a client's rows in a round.
        batch_size: None takes all of a client's rows.
        shuffle: Whether each epoch takes the rows in a new order.
        mu: Above 0 it is FedProx (Li et al. 2020): the loss gains (mu/2)‖θ − θ_server‖².
        local: The optimiser and its schedule, from `strategy.local`.

    Example:
        class Signs(LocalSgd):
            def train(self, request, cohort):
                changes, _ = self.trainer.sgd(request["parameters"], cohort, how=self)
                return fedsim.Reply({"weight": len(cohort)}, updates=np.sign(changes))
    """

    lr: Positive
    epochs: Count
    batch_size: Count | None
    shuffle: bool
    mu: NonNegative = 0.0
    local: Local = field(default_factory=Local)

    declaration = Declaration(updates=("update",))

    def train(self, request: Request, cohort: Cohort) -> Reply:
        return mean_change(self, request["parameters"], cohort, how=self)

    def _newton_sums(self, request: Request, cohort: Cohort) -> Reply:
        """At the end of a simulation, they tell whether a linear model has converged."""
        rows, classes = self.site.train.at(cohort.starts, cohort.sizes), self.site.schema.classes
        return Reply(newton_sums(request["theta"], rows, classes is not None))


@dataclass(kw_only=True)
class FedAvgClient(LocalSgd):
    clip: Positive | Literal["auto", "adaptive"] | None

    def train(self, request: Request, cohort: Cohort) -> Reply:
        return mean_change(self, request["parameters"], cohort, how=self, clip=self._fixed_clip)

    def numbers_per_client(self, request: Request) -> int:
        """Changes that go straight into a running sum take no room."""
        is_summed = not (self.site.private or self.site.door.takes_updates or self._fixed_clip)
        is_plain = type(self) is FedAvgClient and request.phase == TRAIN
        return 1 if is_summed and is_plain else self.site.model.size

    def _bounded(self, request: Request, reply: Reply) -> Reply:
        is_own = type(self).train is not FedAvgClient.train and UPDATE in reply.terms
        if not (is_own and self._fixed_clip and request.phase == TRAIN) or self.site.private:
            return reply
        updates = np.array(reply.terms[UPDATE], np.float32)
        clipping.clip(updates[:, : self.site.model.trainable], self._fixed_clip)
        return replace(reply, terms=reply.terms | {UPDATE: updates})

    @property
    def _fixed_clip(self) -> float | None:
        return None if isinstance(self.clip, str) else self.clip
