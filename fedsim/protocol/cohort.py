"""The clients that a node computes together."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fedsim.base import randomness
from fedsim.base.arrays import Arrays
from fedsim.protocol.state import ClientStates


@dataclass(frozen=True)
class Cohort:
    """Clients that are computed together, along the first axis of every array.

    Attributes:
        ids: Their numbers in the federation. `len(cohort)` says how many they are.
        index: Their numbers on this node.
        sizes: How many training rows each has.
        round: The number of the round, from 1.
        state: What they remember, a row each.

    Example:
        rows = self.site.train.of(cohort.index)
        means = np.add.reduceat(rows.y, rows.offsets[:-1]) / cohort.sizes
    """

    ids: np.ndarray
    index: np.ndarray
    starts: np.ndarray  # where their rows begin in `site.train`
    sizes: np.ndarray
    seed: int
    round: int
    states: ClientStates = field(repr=False)

    @cached_property
    def state(self) -> Arrays:
        """What they remember, a row each. It is a copy: return it in a Reply to keep a change."""
        return self.states.read(self.index)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice | np.ndarray) -> "Cohort":
        columns = (self.ids[part], self.index[part], self.starts[part], self.sizes[part])
        return Cohort(*columns, self.seed, self.round, self.states)

    def keys(self, purpose: str) -> np.ndarray:
        """A random 64-bit seed for each client, which no other client or round affects.

        Args:
            purpose: Any words that tell this use from others.

        Example:
            generators = [np.random.default_rng(key) for key in cohort.keys("masks")]
        """
        return randomness.client_keys(self.seed, purpose, self.round, self.ids)
