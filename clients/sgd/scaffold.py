"""The client half of SCAFFOLD (Karimireddy et al. 2020, arXiv 1910.06378), with its option II.

    y_i ← x, and then K times    y_i ← y_i − η_l (∇f_i(y_i; batch) − c_i + c)
    c_i⁺ = c_i − c + (x − y_i) / (K η_l)

It sends Δy_i = y_i − x and Δc_i = c_i⁺ − c_i, and keeps c_i⁺.
"""

from dataclasses import dataclass, field

import numpy as np

from fedsim import Cohort, Declaration, InputError, Reply, Request
from fedsim.base.arrays import Arrays

from . import LocalSgd


@dataclass(kw_only=True)
class ScaffoldClient(LocalSgd):
    mu: float = field(default=0.0, init=False)  # not a setting, as a pull would enter c_i

    declaration = Declaration(updates=("delta_y", "delta_c"))

    def __post_init__(self) -> None:
        if (
            self.local.optimizer != "sgd"
            or self.local.momentum
            or self.local.clip
            or self.local.schedule != "constant"
        ):
            raise InputError(
                "strategy=scaffold reads a client's mean gradient from its steps, which must be "
                "plain SGD at one rate. "
                "Leave out strategy.local's optimizer, momentum, clip and schedule."
            )

    def initial_state(self) -> Arrays:
        """The buffers' places in c_i are never used, as a correction leaves buffers alone."""
        return {"c": np.zeros(self.site.model.size, np.float32)}

    def train(self, request: Request, cohort: Cohort) -> Reply:
        x, c, c_i = request["parameters"], request["c"], cohort.state["c"]
        delta_y, losses = self.trainer.sgd(x, cohort, self, correction=c - c_i)
        k = self.trainer.steps(cohort, self).astype(np.float32)
        delta_c = -c - delta_y / (k[:, None] * self.lr)
        n = cohort.sizes.astype(np.float32)
        sums = {"loss": n @ losses, "weight": cohort.sizes.sum()}
        terms = {"delta_y": delta_y, "delta_c": delta_c}
        return Reply(sums, terms=terms, weights=n, state={"c": c_i + delta_c})
