"""Private EM's components, and how spare ones are moved and merged without asking the clients."""

from dataclasses import dataclass, fields

import numpy as np

from fedsim.base.arrays import Arrays

SPLIT = 0.25  # how far a new component starts from its parent, in the parent's σ


@dataclass
class Groups:
    """An entry for each component. θ is in the whitened basis, so distances are in y's units."""

    theta: np.ndarray
    variance: np.ndarray
    count: np.ndarray  # of clients; noisy, and so perhaps negative
    distance: np.ndarray  # about how far θ may still have to move, in σ

    @classmethod
    def read(cls, state: Arrays, prefix: str = "") -> "Groups":
        return cls(*(state[prefix + field.name].copy() for field in fields(cls)))

    def state(self, prefix: str = "") -> Arrays:
        return {prefix + name: values for name, values in vars(self).items()}

    def __getitem__(self, index: np.ndarray) -> "Groups":
        return Groups(*(values[index] for values in vars(self).values()))

    def __len__(self) -> int:
        return len(self.count)

    def towards(self, other: "Groups", share: np.ndarray) -> "Groups":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return Groups(*(own + (share * (theirs - own).T).T for own, theirs in pairs))

    def split(self, parent: int, spare: int, rng: np.random.Generator) -> None:
        """Puts the spare component beside the parent, with half of its clients."""
        shift = rng.standard_normal(self.theta.shape[1])
        shift *= SPLIT * np.sqrt(self.variance[parent]) / np.linalg.norm(shift)
        pair = [parent, spare]
        self.theta[pair] = self.theta[parent] + np.outer([-0.5, 0.5], shift)
        self.variance[spare], self.distance[pair] = self.variance[parent], 1
        self.count[pair] = self.count[parent] / 2

    def without_one(self, least: float) -> "Groups":
        """Drops a component with at most `least` clients, or else merges the two most alike.

        Alike is by the log-likelihood that a row of theirs would lose, times their clients.
        """
        if self.count.min() <= least:
            return self[np.arange(len(self)) != self.count.argmin()]
        first, second = np.triu_indices(len(self), 1)
        one, other = self[first], self[second]
        share = other.count / (one.count + other.count)
        both = one.towards(other, share)
        both.count = one.count + other.count
        gaps = np.square(one.theta - other.theta).sum(axis=1)
        sure, others = one.count - least, other.count - least  # beyond what noise could give
        between = gaps * sure * others / (sure + others) ** 2
        best = np.argmin((sure + others) * np.log1p(between / both.variance))
        both.variance += share * (1 - share) * gaps
        merged = self[np.arange(len(self))]
        for name, values in vars(merged).items():
            values[first[best]] = getattr(both, name)[best]
        return merged[np.arange(len(self)) != second[best]]
