"""What a personalised method gives its learner: its config keys, targets and proposals."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, suggest
from fedsim.base.settings import Count, Fraction, Names, NonNegative
from fedsim.method.strategy import Strategy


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

    def with_own(self, shared: np.ndarray, own: np.ndarray) -> Arrays:
        """A client that is no target gets the global model."""
        personal = np.tile(shared, (self.federation.population, 1))
        personal[self.target_ids] = own
        return {"parameters": shared, "personal": personal}
