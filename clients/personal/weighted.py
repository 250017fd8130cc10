"""The client half of weighted training: each model minimises its own mix of the clients' losses.

With the option `fold` a client answers from its other folds, so that a method can be tuned.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from fedsim.base import randomness
from fedsim.base.settings import Count
from fedsim.data.rows import Rows, spans
from fedsim.data.schema import log_probabilities
from fedsim.method.client import mixed_changes
from fedsim.method.declaration import Declaration
from fedsim.method.node_data import NodeData
from fedsim.protocol.messages import Reply, Request
from fedsim.protocol.state import Cohort
from fedsim.stats.moments import client_moments

from ..sgd import LocalSgd

if TYPE_CHECKING:
    from fedsim.training.trainer import Trainer


@dataclass(frozen=True)
class Fold:
    number: int
    kept: Rows
    held: Rows
    is_held: np.ndarray  # for each training row
    site: NodeData

    @cached_property
    def trainer(self) -> "Trainer":
        return self.site.trainer_for(self.kept)


@dataclass(kw_only=True)
class PersonalClient(LocalSgd):
    folds: Count

    largest_first = False
    sends_rows = True
    declaration = Declaration(
        phases=dict.fromkeys(
            ("train", "moments", "validate", "embedding", "penalties", "spread"), "rows"
        )
    )

    def __post_init__(self) -> None:
        self._fold: Fold | None = None  # the latest one asked for

    def moments(self, request: Request, cohort: Cohort) -> Reply:
        fold = self.fold(request)
        kept, held = (client_moments(rows.of(cohort.index)) for rows in (fold.kept, fold.held))
        return Reply(rows={"kept": kept} | ({"held": held} if fold.number >= 0 else {}))

    def train(self, request: Request, cohort: Cohort) -> Reply:
        """Σ_k ω_mk · (client k's change to model m), over the pairs with ω_mk > 0."""
        fold, index = self.fold(request), cohort.index
        kept = replace(cohort, starts=fold.kept.offsets[index], sizes=fold.kept.sizes[index])
        models, weights = request["models"], request["weights"]
        return mixed_changes(fold.trainer, models, weights, kept, how=self)

    def validate(self, request: Request, cohort: Cohort) -> Reply:
        """Each client's squared error on its held rows: of the value, or the classes' chances."""
        held = self.fold(request).held.of(cohort.index)
        models = request["models"][request["model_number"]]
        outputs = self.site.model.own_outputs(models, held.x, held.sizes)
        if self.site.schema.classes is None:
            errors = np.square(outputs[:, 0] - held.y)
        else:
            misses = np.exp(log_probabilities(outputs))
            misses[np.arange(len(misses)), held.y] -= 1
            errors = np.square(misses).sum(axis=1)
        return Reply(
            rows={"loss": np.bincount(held.owners, errors, len(cohort)), "rows": held.sizes}
        )

    def numbers_per_client(self, request: Request) -> int:
        # `train` makes its own chunks, of pairs.
        return 1 if request.phase == "train" else self.site.model.size

    def fold(self, request: Request) -> Fold:
        number, train = request.options.get("fold", -1), self.site.train
        if self._fold is None or self._fold.number != number:
            held = self._fold_of_row == number if number >= 0 else np.zeros(len(train.y), bool)
            kept = train.where(~held) if held.any() else train
            self._fold = Fold(number, kept, train.where(held), held, self.site)
        return self._fold

    @cached_property
    def _fold_of_row(self) -> np.ndarray:
        """A client deals its shuffled rows to the folds in turn. A lone row is never held out."""
        train = self.site.train
        ids = self.site.first + np.arange(len(train.sizes))
        keys = randomness.client_keys(self.site.seed, "folds", 0, ids)[train.owners]
        place = spans(np.zeros_like(train.sizes), train.sizes)
        folds = np.empty(len(place), np.int64)
        first = (keys % np.uint64(self.folds)).astype(np.int64)
        shuffled = np.lexsort((randomness.derive(keys, place), train.owners))
        folds[shuffled] = (place + first) % self.folds
        return np.where(train.sizes[train.owners] > 1, folds, -1)
