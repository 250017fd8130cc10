"""The client half of IFCA (Ghosh, Chung, Yin and Ramchandran 2020, arXiv 2006.04088), option II.

    ĵ = argmin_j F_i(θ_j)
    θ̃_i ← θ_ĵ, and then for each batch    θ̃_i ← θ̃_i − γ ∇F_i(θ̃_i)

It sends ĵ and Δ_i = θ̃_i − θ_ĵ, for each restart.
"""

from dataclasses import dataclass

import numpy as np

from fedsim import Cohort, Declaration, Reply, Request
from fedsim.base.settings import Count

from ..sgd import LocalSgd


@dataclass(kw_only=True)
class IfcaClient(LocalSgd):
    restarts: Count

    sends_rows = True
    declaration = Declaration(phases=dict.fromkeys(("train", "pick"), "rows"))

    @property
    def _models_a_turn(self) -> int:
        """For the clock."""
        return self.restarts

    def train(self, request: Request, cohort: Cohort) -> Reply:
        n, deltas, rows, losses = cohort.sizes.astype(np.float32), [], [], []
        for restart, theta in enumerate(request["theta"]):
            j, loss = self._argmin(theta, cohort, restart)
            delta, _ = self.trainer.sgd(theta[j], cohort, self)
            weights = n * (j == np.arange(len(theta))[:, None])
            deltas.append(weights @ delta)
            rows.append(weights.sum(axis=1))
            losses.append(n @ loss)
        sums = {"delta": np.array(deltas), "rows": np.array(rows), "losses": np.array(losses)}
        return Reply(sums | {"weight": cohort.sizes.sum()})

    def pick(self, request: Request, cohort: Cohort) -> Reply:
        return Reply(rows={"pick": self._argmin(request["theta"], cohort)[0]})

    def personal(self, request: Request, cohort: Cohort) -> np.ndarray:
        return request["theta"][self.pick(request, cohort)["pick"]]

    def _argmin(
        self, theta: np.ndarray, cohort: Cohort, restart: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each client's best model, and its loss there. Ties are broken by lot."""
        losses = np.array([self.trainer.losses(model, cohort) for model in theta])
        lots = np.array([cohort.keys(f"tie {restart} {j}") for j in range(len(theta))])
        j = np.lexsort((lots, losses), axis=0)[0]
        return j, losses[j, np.arange(len(cohort))]
