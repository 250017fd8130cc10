"""The client halves of the `local` and `pooled` baselines."""

from dataclasses import dataclass, replace

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.method.client import own_changes
from fedsim.method.declaration import Declaration
from fedsim.protocol.messages import Reply, Request
from fedsim.protocol.state import Cohort
from fedsim.stats.moments import PENALTIES, ridge

from ..sgd import LocalSgd


@dataclass(kw_only=True)
class BaselineClient(LocalSgd):
    declaration = Declaration(phases=dict.fromkeys(("train", "leave_one_out", "solve"), "rows"))

    def leave_one_out(self, request: Request, cohort: Cohort) -> Reply:
        _, errors = ridge(self.site.train, cohort.starts, cohort.sizes, PENALTIES)
        return Reply(sums={"errors": errors.sum(axis=0)})

    def solve(self, request: Request, cohort: Cohort) -> Reply:
        penalty = np.array([request.options["ridge"]])
        theta = ridge(self.site.train, cohort.starts, cohort.sizes, penalty)[0][:, 0]
        sums = {"solution": cohort.sizes @ theta, "weight": cohort.sizes.sum()}
        return Reply(sums, state=dict.fromkeys(cohort.state, theta))


@dataclass(kw_only=True)
class LocalClient(BaselineClient):
    sends_rows = True

    def initial_state(self) -> Arrays:
        return {"parameters": self.site.model.initial.astype(self.site.train.x.dtype)}

    def train(self, request: Request, cohort: Cohort) -> Reply:
        return own_changes(self, "parameters", cohort, how=self)

    def personal(self, request: Request, cohort: Cohort) -> np.ndarray:
        return cohort.state["parameters"]


@dataclass(kw_only=True)
class PooledClient(BaselineClient):
    def answer(self, request: Request, cohort: Cohort) -> Reply:
        """It trains as one client that has every row, and is scored client by client."""
        if request.phase not in ("score", "export"):
            cohort = replace(cohort[:1], sizes=cohort.sizes.sum(keepdims=True))
        return super().answer(request, cohort)
