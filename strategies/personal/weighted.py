"""A model for each client, trained on a weighted mix of all the clients' losses.

A subclass proposes weights. A recipe says which proposal to take, and how to blend it with
training alone and with the global model. Recipes are chosen on rows held out of the training
rows, and the models are then fitted to all of them.
"""

import time
import weakref
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.method.declaration import Declaration
from fedsim.method.strategy import Report
from fedsim.protocol.messages import Reply, Request

from .baselines import IDLE_IF_EXACT, IDLE_IF_TRAINED
from .learners import MixingLearner, PersonalSettings, SgdLearner
from .ridge import RidgeLearner

# -- Whom each client learned from, and what it gained.

Learner = RidgeLearner | SgdLearner | MixingLearner

MOST_PAIRS = 10**6  # past this many, the weight spread over everyone is one row with no source


def report(method: PersonalSettings, learner: Learner, state: Arrays) -> Report:
    federation, targets, sizes = method.federation, method.target_ids, method.sizes
    own, pooled = learner.shares(state)
    direct = (1 - own - pooled).clip(0)[:, None] * state["proposed"]
    direct[np.arange(len(targets)), targets] += own
    weights = direct + pooled[:, None] * sizes / sizes.sum()

    clients = pd.DataFrame(index=targets)
    clients["own_weight"] = weights[np.arange(len(targets)), targets]
    clients["effective_rows"] = 1 / (weights**2 / sizes).sum(axis=1)
    gains, table = _gains(method, learner, state)
    clients = clients.join(gains).reindex(range(federation.population))

    number, count = pd.Series(state["chosen"]).value_counts().reset_index().iloc[0]
    recipe = learner.recipes.iloc[number].to_dict()
    proposal = int(recipe.pop("proposal"))
    recipe["proposal"] = method.proposals()[proposal] if proposal >= 0 else None
    shrinks = "alone" in state
    return Report(
        result={
            "targets": len(targets),
            "most_chosen": None if shrinks else recipe | {"targets": count},
            "shrinkage": {"alone": float(state["alone"])} if shrinks else None,
            "median_effective_rows": float(clients["effective_rows"].median()),
            "against": table.set_index("model").to_dict("index") if len(table) else None,
            "seconds": dict(zip(("validation", "weights"), state["seconds"].tolist(), strict=True)),
        },
        clients=clients.to_dict("series"),
        files={"weights.csv": _long_form(method, weights, direct, pooled)},
        shown={"The personal models against their baselines": table} if len(table) else {},
    )


def _gains(
    method: PersonalSettings, learner: Learner, state: Arrays
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """On test rows: each target's gain over its local and the global model, and the totals."""
    federation = method.federation
    tested = np.intersect1d(method.target_ids, federation.scorable("test"))
    if not len(tested):
        return pd.DataFrame(), pd.DataFrame()
    shared, alone, personal = learner.models(state)
    score = federation.model.metric
    sign = 1 if score == "accuracy" else -1
    gains, lines, ours = pd.DataFrame(index=tested), [], None
    for name, own in (("personal", personal), ("local", alone), ("global", shared)):
        if own is None:
            continue
        request = federation.about_model(
            "score", method.with_own(shared, own), part="test", detailed=False
        )
        reply = federation.poll(request, tested)
        if not len(reply.clients):
            return pd.DataFrame(), pd.DataFrame()
        total = np.sum(reply[score]) / np.sum(reply["rows"])
        line: dict[str, Any] = {"model": name, f"test_{score}": total}
        lines.append(line)
        if score not in reply.rows:  # secure sums give only the total
            continue
        values = pd.Series(reply[score] / reply["rows"], reply.clients)
        if ours is None:
            ours = values
        else:
            gain = gains[f"gain_over_{name}"] = (sign * (ours - values)).dropna()
            line |= {
                "share_that_gain": (gain > 1e-9).mean(),
                "share_that_lose": (gain < -1e-9).mean(),
            }
    return gains, pd.DataFrame(lines)


def _long_form(
    method: PersonalSettings, weights: np.ndarray, direct: np.ndarray, pooled: np.ndarray
) -> pd.DataFrame:
    sources = np.append(method.federation.names[: method.federation.population], "")
    if np.count_nonzero(weights) > MOST_PAIRS:
        weights = np.column_stack([direct, pooled])
    rows, columns = np.nonzero(weights)
    names = {"target": sources[method.target_ids[rows]], "source": sources[columns]}
    return pd.DataFrame(names | {"weight": weights[rows, columns]})


# -- The methods.

MOST_CLIENTS = 5000
# A client's own validation rows are pooled with this many rows of everyone's mean loss.
PRIOR_ROWS = 300


@dataclass(kw_only=True)
class Personal(PersonalSettings):
    """With no proposals, it is the plain blend of local and global."""

    default_rounds = 40
    needs_every_client = True
    extendable = False

    @property
    def declaration(self) -> Declaration:  # type: ignore[override]
        # A formula's parts are asked for before there is a federation.
        return Declaration(
            trains_linear_models=hasattr(self, "federation") and not self.closed_form
        )

    @property
    def closed_form(self) -> bool:
        return self.federation.least_squares

    @cached_property
    def learner(self) -> Learner:
        method = weakref.proxy(self)  # a cycle would keep a finished run's rows in memory
        return self._learner_class()(method)

    def _learner_class(self) -> type[Learner]:
        return RidgeLearner if self.closed_form else SgdLearner

    def idle_keys(self) -> dict[str, str]:
        idle = IDLE_IF_EXACT if self.closed_form else IDLE_IF_TRAINED
        if len(self.learner.recipes) == 1:
            return idle | {"folds": "these settings leave nothing to choose. Leave it out."}
        return idle

    def initial_state(self) -> Arrays:
        began, targets, recipes = time.perf_counter(), self.target_ids, self.learner.recipes
        population = self.federation.population
        losses, rows = np.zeros((population, 1)), np.zeros(population)
        if len(recipes) > 1 and not isinstance(self.learner, MixingLearner):
            losses, rows = self.learner.validate()
        losses = np.nan_to_num(losses, nan=1e100, posinf=1e100)
        overall = losses.sum(axis=0) / max(rows.sum(), 1)
        chosen = np.argmin(losses[targets] + PRIOR_ROWS * overall, axis=1)

        searched, numbers = time.perf_counter(), recipes["proposal"].to_numpy()[chosen]
        wanted = {
            number: targets[numbers == number]
            for number in np.unique(numbers[numbers >= 0]).tolist()
        }
        proposed = np.zeros((len(targets), population))
        for number, weights in self.propose(-1, wanted).items():
            proposed[numbers == number] = weights
        weighing = time.perf_counter() - searched
        state = self.learner.initial_state(chosen, proposed, overall)
        if isinstance(self.learner, RidgeLearner):
            state |= self.learner.shrinkage(state, losses, rows)
        return state | {"seconds": np.array([time.perf_counter() - began - weighing, weighing])}

    def request(self, state: Arrays) -> Request:
        return self.learner.request(state)

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        return state | self.learner.update(state, reply)

    def finished(self, state: Arrays) -> bool:
        return self.closed_form and "models" in state

    def fitted(self, state: Arrays) -> Arrays:
        shared, _, own = self.learner.models(state)
        return self.with_own(shared, own)

    def report(self, state: Arrays) -> Report:
        return report(self, self.learner, state)

    def check(self) -> None:
        self.federation.require_everyone()
        self.federation.require_one_prediction()
        if self.federation.population > MOST_CLIENTS:
            raise InputError(
                f"Personal weights are limited to {MOST_CLIENTS:,} clients, as every pair has one. "
                "Use fewer clients, or strategy=fedem."
            )
        if self.folds < 2:
            raise InputError("strategy.folds must be 2 or more.")
        if not len(self.learner.recipes):
            raise InputError("With strategy.blend=false, this strategy has nothing to fit.")
        self.learner.check()


@dataclass(kw_only=True)
class FineTune(Personal):
    """The global model, trained further by each client alone."""

    @property
    def closed_form(self) -> bool:
        return False

    def proposals(self) -> list[dict[str, float]]:
        return [{}]

    def propose(self, fold: int, wanted: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        return {number: self.alone(targets) for number, targets in wanted.items()}


@dataclass(kw_only=True)
class Oracle(Personal):
    """Each client learns from its true group, which only generated data can tell."""

    def proposals(self) -> list[dict[str, float]]:
        return [{}]

    def propose(self, fold: int, wanted: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        labels, sizes = self.federation.truth["labels"][: self.federation.population], self.sizes
        peers = {
            number: (labels[targets, None] == labels) * sizes for number, targets in wanted.items()
        }
        return {number: rows / rows.sum(axis=1, keepdims=True) for number, rows in peers.items()}

    def check(self) -> None:
        if "labels" not in self.federation.truth:
            raise InputError(
                "strategy=oracle needs the true groups. Use data=concept_shift, covariate_shift "
                "or mixture, with partition=natural."
            )
        super().check()
