"""The client half of Ditto (Li, Hu, Beirami and Smith 2021, arXiv 2012.04221).

    global     w_k ← w, and then for each batch    w_k ← w_k − η_g ∇F_k(w_k)
    personal   for each batch                      v_k ← v_k − η_l (∇F_k(v_k) + λ (v_k − w))

It sends Δ_k = w_k − w, and keeps v_k. Until a client first takes part, its v_k is w.
The keys are `lr` for η_g, `personal_lr` for η_l, and `mu` for λ.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedsim import Cohort, Declaration, Reply, Request
from fedsim.base.arrays import Arrays
from fedsim.base.settings import Positive

from ..sgd import LocalSgd


@dataclass(kw_only=True)
class DittoClient(LocalSgd):
    personal_lr: Positive | None

    sends_rows = True  # the personal models, to be stored
    declaration = Declaration(updates=("delta",))
    _models_a_turn = 2  # for the clock

    def initial_state(self) -> Arrays:
        return {"v": np.zeros(self.site.model.size, np.float32), "joined": np.array(False)}

    def train(self, request: Request, cohort: Cohort) -> Reply:
        w, v = request["parameters"], self.personal(request, cohort)
        delta, _ = self.trainer.sgd(w, cohort, replace(self, mu=0.0))
        own = replace(self, lr=self.personal_lr or self.lr)
        # `mu` pulls towards the start of the steps, and the correction moves that anchor to w.
        change, losses = self.trainer.sgd(v, cohort, own, correction=self.mu * (v - w))
        n = cohort.sizes.astype(np.float32)
        sums = {"loss": n @ losses, "weight": cohort.sizes.sum()}
        state = {"v": v + change, "joined": np.ones(len(cohort), bool)}
        return Reply(sums, terms={"delta": delta}, weights=n, state=state)

    def personal(self, request: Request, cohort: Cohort) -> np.ndarray:
        return np.where(cohort.state["joined"][:, None], cohort.state["v"], request["parameters"])
