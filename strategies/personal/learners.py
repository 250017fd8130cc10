"""Weighted training by federated rounds, for any torch model.

Many models train in the same rounds, each by θ_m ← θ_m + Σ_k ω_mk · (client k's change to θ_m).
The global model and the targets' local ones train from the start. After the warm rounds the
personal ones branch off the global model. A recipe then mixes a target's parameters as

    (1 − pooled) · personal + pooled · global
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Literal

import numpy as np
import pandas as pd

from fedsim.base import console
from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, suggest
from fedsim.base.settings import Count, Fraction, Names, NonNegative
from fedsim.method.strategy import Strategy
from fedsim.protocol.messages import OWN_MODELS, Reply, Request

# -- What a personalised method gives its learner: its config keys, targets and proposals.


@dataclass(kw_only=True)
class PersonalSettings(Strategy):
    targets: Names | None
    blend: bool
    folds: Count
    ridge: NonNegative | Literal["auto"]
    warm_share: Fraction

    def proposals(self) -> list[dict[str, float]]:
        """The settings of each proposal."""
        return []

    def propose(self, fold: int, wanted: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        """By proposal, a row of weights for each target that wants it. Fold −1 is all rows."""
        return {}

    @cached_property
    def target_ids(self) -> np.ndarray:
        names = self.federation.names[: self.federation.population]
        for name in self.targets or ():
            if name not in names:
                raise InputError(
                    f"strategy.targets: no client {name} has training rows. {suggest(name, names)}"
                )
        return np.unique(names.get_indexer(self.targets)) if self.targets else np.arange(len(names))

    @property
    def sizes(self) -> np.ndarray:
        """Of the clients that train."""
        return self.federation.sizes["train"][: self.federation.population]

    def alone(self, targets: np.ndarray) -> np.ndarray:
        """For each target, a row of weights that are all on itself."""
        return 1.0 * (targets[:, None] == np.arange(self.federation.population))

    def with_own(self, shared: np.ndarray, own: np.ndarray) -> Arrays:
        """A client that is no target gets the global model."""
        personal = np.tile(shared, (self.federation.population, 1))
        personal[self.target_ids] = own
        return {"parameters": shared, "personal": personal}


# -- Mixing losses.

POOLED = (0.0, 0.25, 0.5, 0.75)
OWN, FROM_SCRATCH = -1, -2  # in place of a proposal: the target alone, from the global model or not
MOST_VALIDATED = 100  # clients
MOST_NUMBERS = 2**28  # in all the models that train together


class SgdLearner:
    def __init__(self, method: PersonalSettings) -> None:
        self.method, self.federation = method, method.federation

    @cached_property
    def recipes(self) -> pd.DataFrame:
        proposals = range(len(self.method.proposals()))
        rows = list(product(proposals, [0.0]))
        if self.method.blend:
            rows = [(OWN, 1.0), *product([OWN, *proposals], POOLED), (FROM_SCRATCH, 0.0)]
        return pd.DataFrame(rows, columns=["proposal", "pooled"])

    def validate(self) -> tuple[np.ndarray, np.ndarray]:
        """On one fold, as training is costly: each client's loss by recipe, and its held rows."""
        method, federation, recipes = self.method, self.federation, self.recipes
        branches = sorted(set(recipes["proposal"]) - {FROM_SCRATCH})
        room = max(1, MOST_NUMBERS // federation.model.size // (len(branches) + 2))
        shuffled = federation.rng("validated").permutation(method.target_ids)
        clients = np.sort(shuffled[: min(room, MOST_VALIDATED)])
        proposed = method.propose(0, {number: clients for number in branches if number >= 0})
        proposed[OWN] = method.alone(clients)
        weights = np.concatenate([proposed[number] for number in branches])
        state = self._start_models(clients, weights)
        with console.working("Choosing the weights on validation rows") as tick:
            for round_ in range(1, federation.rounds + 1):
                tick(round_ / federation.rounds)
                state |= self.update(state, federation.ask(self.request(state, 0), round_=round_))

        shared = state["models"][0]
        groups = np.split(state["models"][1:], len(branches) + 1)
        models = dict(zip([FROM_SCRATCH, *branches], groups, strict=True))
        rows = np.zeros(federation.population)
        losses = np.zeros((len(rows), len(recipes)))
        numbers = {"model_number": np.searchsorted(clients, np.arange(federation.population))}
        for column, (proposal, pooled) in enumerate(recipes.itertuples(index=False)):
            mixed = {"models": (1 - pooled) * models[proposal] + pooled * shared}
            reply = federation.ask(Request("validate", mixed, numbers, {"fold": 0}), clients)
            losses[clients, column], rows[clients] = reply["loss"], reply["rows"]
        return losses, rows

    def initial_state(
        self, chosen: np.ndarray, proposed: np.ndarray, overall: np.ndarray
    ) -> Arrays:
        targets, alone = self.method.target_ids, self.recipes["proposal"].to_numpy()[chosen] < 0
        weights = np.where(alone[:, None], self.method.alone(targets), proposed)
        return self._start_models(targets, weights) | {"chosen": chosen, "proposed": proposed}

    def request(self, state: Arrays, fold: int = -1) -> Request:
        active = slice(int(state["unbranched"]) if state["warm_rounds"] else None)
        weights = {"weights": state["weights"][active].T}
        options = {"fold": fold, OWN_MODELS: True}
        return Request("train", {"models": state["models"][active]}, weights, options)

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        models, active = state["models"].copy(), len(reply["update"])
        models[:active] += reply["update"]
        models[active:] = models[0]
        return {"models": models, "warm_rounds": np.maximum(state["warm_rounds"] - 1, 0)}

    def models(self, state: Arrays) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The global model, and for the targets their local and their personal ones."""
        shared, (alone, branched) = state["models"][0], np.split(state["models"][1:], 2)
        recipes = self.recipes.iloc[state["chosen"]]
        pooled = recipes[["pooled"]].to_numpy(np.float32)
        mixed = (1 - pooled) * branched + pooled * shared
        return shared, alone, np.where(recipes[["proposal"]] == FROM_SCRATCH, alone, mixed)

    def shares(self, state: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """Of each target's model: from itself, and from everyone. The rest is its proposal's."""
        recipes = self.recipes.iloc[state["chosen"]]
        pooled = recipes["pooled"].to_numpy()
        return (1 - pooled) * (recipes["proposal"].to_numpy() < 0), pooled

    def check(self) -> None:
        if 2 * len(self.method.target_ids) * self.federation.model.size > MOST_NUMBERS:
            raise InputError(
                f"The clients' models would hold more than {MOST_NUMBERS:,} numbers. "
                "Name some clients in strategy.targets, or use a smaller model."
            )

    def _start_models(self, clients: np.ndarray, branches: np.ndarray) -> Arrays:
        federation, sizes = self.federation, self.method.sizes
        weights = np.concatenate([[sizes / sizes.sum()], self.method.alone(clients), branches])
        return {
            "weights": weights,
            "models": np.tile(federation.model.initial, (len(weights), 1)),
            "unbranched": np.array(1 + len(clients)),
            "warm_rounds": np.array(int(self.method.warm_share * federation.rounds)),
        }


# -- Mixing parameters, and not losses. This form of Q-aggregation is ours.
#
# The warm rounds are FedAvg's. After them each client k trains only its own model θ_k, and then
#
#     θ_t ← Σ_k ω_tk θ_k
#
# So a client gets and sends one model a round, but no model minimises the paper's weighted loss.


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
        return self.method.sizes / self.method.sizes.sum()
