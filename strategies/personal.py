"""A model for each client, trained on a weighted mix of all the clients' losses.

A subclass proposes weights. A recipe says which proposal to take, and how to blend it with
training alone and with the global model. Recipes are chosen on rows held out of the training
rows, and the models are then fitted to all of them.
"""

import time
import weakref
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.method.report import Report
from fedsim.protocol.messages import Reply, Request

from . import personal_report
from .personal_ridge import RidgeLearner
from .personal_settings import PersonalSettings
from .personal_sgd import SgdLearner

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
    def closed_form(self) -> bool:
        return self.federation.least_squares

    @cached_property
    def learner(self) -> RidgeLearner | SgdLearner:
        method = weakref.proxy(self)  # a cycle would keep a finished run's rows in memory
        return RidgeLearner(method) if self.closed_form else SgdLearner(method)

    def initial_state(self) -> Arrays:
        began, targets, recipes = time.perf_counter(), self.target_ids, self.learner.recipes
        population = self.federation.population
        losses, rows = np.zeros((population, 1)), np.zeros(population)
        if len(recipes) > 1:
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
        return personal_report.report(self, self.learner, state)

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
        everyone = np.arange(self.federation.population)
        return {number: 1.0 * (targets[:, None] == everyone) for number, targets in wanted.items()}


@dataclass(kw_only=True)
class Oracle(Personal):
    """Each client learns from its true group, which only generated data can tell."""

    def proposals(self) -> list[dict[str, float]]:
        return [{}]

    def propose(self, fold: int, wanted: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        population = self.federation.population
        labels = self.federation.truth["labels"][:population]
        sizes = self.federation.sizes["train"][:population]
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
