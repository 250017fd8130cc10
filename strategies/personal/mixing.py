"""Personal models that mix parameters, and not losses. This form of Q-aggregation is ours.

The warm rounds are FedAvg's. After them each client k trains only its own model θ_k, and then

    θ_t ← Σ_k ω_tk θ_k

So a client gets and sends one model a round, but no model minimises the paper's weighted loss.
"""

import numpy as np
import pandas as pd

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.protocol.messages import OWN_MODELS, Reply, Request

from .learners import MOST_NUMBERS, PersonalSettings


class MixingLearner:
    """It has one recipe, as a search would cost many times the training."""

    def __init__(self, method: PersonalSettings) -> None:
        self.method, self.federation = method, method.federation
        self.recipes = pd.DataFrame({"proposal": [0], "pooled": [0.0]})

    def initial_state(
        self, chosen: np.ndarray, proposed: np.ndarray, overall: np.ndarray
    ) -> Arrays:
        federation = self.federation
        return {
            "models": np.tile(federation.model.initial, (1 + federation.population, 1)),
            "warm_rounds": np.array(int(self.method.warm_share * federation.rounds)),
            "chosen": chosen,
            "proposed": proposed,
        }

    def request(self, state: Arrays) -> Request:
        if state["warm_rounds"]:
            models, weights = state["models"][:1], self._everyone[:, None]
        else:
            models, weights = state["models"][1:], np.eye(self.federation.population)
        return Request("train", {"models": models}, {"weights": weights}, {OWN_MODELS: True})

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        models, targets = state["models"].copy(), self.method.target_ids
        if state["warm_rounds"]:
            models[:] = models[0] + reply["update"]
        else:
            trained = models[1:] + reply["update"]
            models[:] = self._everyone.astype(trained.dtype) @ trained
            models[1 + targets] = state["proposed"].astype(trained.dtype) @ trained
        return {"models": models, "warm_rounds": np.maximum(state["warm_rounds"] - 1, 0)}

    def models(self, state: Arrays) -> tuple[np.ndarray, None, np.ndarray]:
        """The global model, no local ones, and the targets' personal ones."""
        return state["models"][0], None, state["models"][1 + self.method.target_ids]

    def shares(self, state: Arrays) -> tuple[np.ndarray, np.ndarray]:
        none = np.zeros(len(self.method.target_ids))
        return none, none

    def check(self) -> None:
        if self.federation.population * self.federation.model.size > MOST_NUMBERS:
            raise InputError(
                f"The clients' models would hold more than {MOST_NUMBERS:,} numbers. "
                "Use fewer clients, or a smaller model."
            )

    @property
    def _everyone(self) -> np.ndarray:
        sizes = self.federation.sizes["train"][: self.federation.population]
        return sizes / sizes.sum()
