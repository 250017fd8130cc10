"""The server half of SCAFFOLD (Karimireddy et al. 2020, arXiv 1910.06378).

    x ← x + η_g Σ_i n_i Δy_i / Σ_i n_i        c ← c + Σ_i n_i Δc_i / n

The sums are over the clients that answered. n counts all clients' rows, so that c stays the mean
of their c_i. The paper's clients weigh the same, and ours as their rows n_i do, as in FedAvg.
"""

from dataclasses import dataclass

import numpy as np

from fedsim import Reply, Request, Strategy
from fedsim.base.arrays import Arrays
from fedsim.base.settings import Positive


@dataclass(kw_only=True)
class Scaffold(Strategy):
    server_lr: Positive

    def initial_state(self) -> Arrays:
        x = self.federation.model.initial
        return {"parameters": x, "c": np.zeros_like(x)}

    def request(self, state: Arrays) -> Request:
        return Request("train", state)

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        if not reply.sums:
            return state
        model, n = self.federation.model, float(self.federation.rows)
        step = reply["delta_y"] / float(reply["weight"])
        step[: model.trainable] *= self.server_lr  # a longer step could make a variance negative
        return {"parameters": state["parameters"] + step, "c": state["c"] + reply["delta_c"] / n}
