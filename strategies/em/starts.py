"""Mixtures side by side, and where EM starts them."""

from dataclasses import dataclass, replace

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.stats.moments import inverse, least_squares

# A component with a smaller sum of posteriors stays as it is: secure sums lack its digits.
EMPTY = 1e-20


def tie(log_likelihood: np.ndarray) -> np.ndarray:
    """A smaller difference may be the sums' rounding, which must not steer the search."""
    return 1e-8 + 1e-11 * np.abs(np.nan_to_num(log_likelihood))


@dataclass(frozen=True, kw_only=True)
class Fits:
    """A mixture for each entry of the first axis. Unused components have weight 0."""

    theta: np.ndarray  # (fits, components, slopes and intercept)
    step: np.ndarray  # θ's latest Newton step, which is still on trial; 0 if gaussian
    variance: np.ndarray  # (fits, components); unless gaussian, it only sizes the splits
    weights: np.ndarray
    collapsed: np.ndarray
    size: np.ndarray  # (fits,): the number of components in use
    log_likelihood: np.ndarray  # before the latest M-step
    age: np.ndarray

    @classmethod
    def new(cls, theta: np.ndarray, variance: np.ndarray, weights: np.ndarray, room: int) -> "Fits":
        count, size = weights.shape
        padding = ((0, 0), (0, room - size))
        return cls(
            theta=np.pad(theta, (*padding, (0, 0))),
            step=np.zeros((count, room, theta.shape[2])),
            variance=np.pad(variance, padding, constant_values=1),
            weights=np.pad(weights / weights.sum(axis=1, keepdims=True), padding),
            collapsed=np.zeros((count, room), bool),
            size=np.full(count, size),
            log_likelihood=np.full(count, -np.inf),
            age=np.zeros(count, np.int64),
        )

    @classmethod
    def one(cls, width: int) -> "Fits":
        """A single component, to which every client belongs."""
        return cls.new(np.zeros((1, 1, width)), np.ones((1, 1)), np.ones((1, 1)), 1)

    def __len__(self) -> int:
        return len(self.size)

    def __getitem__(self, chosen: np.ndarray | slice) -> "Fits":
        return Fits(**{name: values[chosen] for name, values in vars(self).items()})

    def __add__(self, other: "Fits") -> "Fits":
        return Fits(**{n: np.concatenate([v, getattr(other, n)]) for n, v in vars(self).items()})

    @property
    def used(self) -> np.ndarray:
        return np.arange(self.weights.shape[1]) < self.size[:, None]

    @property
    def sound(self) -> np.ndarray:
        return self.collapsed.sum(axis=1) == 0

    def overshot(self, log_likelihood: np.ndarray) -> np.ndarray:
        """Whose Newton step led to this lower likelihood, by more than rounding."""
        least = self.log_likelihood - 1e-11 * np.abs(self.log_likelihood)
        return ~(log_likelihood >= least) & self.step.any(axis=(1, 2))

    def proven(self) -> "Fits":
        """Without the step whose likelihood is not known."""
        return replace(self, theta=self.theta - self.step, step=np.zeros_like(self.step))

    def mixtures(self) -> Arrays:
        return {"theta": self.theta, "variance": self.variance, "weights": self.weights}

    def best_of_each_size(self) -> "Fits":
        """Any sound fit beats any collapsed one. Of those that tie, the first wins."""
        order = np.lexsort((-self.log_likelihood, ~self.sound, self.size))
        _, firsts, place = np.unique(self.size[order], return_index=True, return_inverse=True)
        best, levels = order[firsts], self.log_likelihood[order]
        top = self.log_likelihood[best][place]
        tied = (self.sound[order] == self.sound[best][place]) & (levels + tie(levels) >= top)
        np.minimum.at(best, place[tied], order[tied])
        return self[best]

    def shares(self, members: np.ndarray, clients: int) -> np.ndarray:
        """The weights for these sums of posteriors. Only an unused component has none."""
        return self.padded(np.maximum(members, EMPTY) / clients)

    def padded(self, values: np.ndarray) -> np.ndarray:
        """From an entry for each component in use, with zeros for the others."""
        padded = np.zeros((*self.weights.shape, *values.shape[1:]), values.dtype)
        padded[self.used] = values
        return padded

    def beyond(self, before: "Fits", times: np.ndarray) -> "Fits":
        """Each goes so many times as far as it came from `before`. Weights stay positive."""

        def scaled(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            ratio = np.divide(new, old, out=np.ones_like(new), where=self.used)
            return new * np.exp(((times[:, None] - 1) * np.log(ratio)).clip(-1, 1))

        weights = scaled(before.weights, self.weights)
        return replace(
            self,
            theta=before.theta + times[:, None, None] * (self.theta - before.theta),
            step=np.zeros_like(self.step),
            variance=scaled(before.variance, self.variance),
            weights=weights / weights.sum(axis=1, keepdims=True),
        )


Mixtures = tuple[np.ndarray, np.ndarray, np.ndarray]  # theta, variance, weights


@dataclass(frozen=True)
class Starts:
    pooled: np.ndarray  # the moments of all rows
    # Steps of the form directions @ N(0, I) follow the ways in which clients differ,
    # and change predictions by about 1.
    directions: np.ndarray
    null: np.ndarray  # as columns, the steps that change no prediction

    @classmethod
    def prepare(cls, pooled: np.ndarray, scatter: np.ndarray, null: np.ndarray) -> "Starts":
        gram = pooled[:-1, :-1] / pooled[-2, -2]
        # The symmetric root is unique, so rounding in the sums can't flip or swap a direction.
        values, vectors = np.linalg.eigh(scatter)
        values = np.where(values > 1e-12 * values[-1], values, 0)
        directions = inverse(gram) @ (vectors * np.sqrt(values)) @ vectors.T
        reach = np.sqrt(np.trace(directions.T @ gram @ directions))
        return cls(pooled, directions / (reach or 1), null)

    @property
    def rank(self) -> int:
        return len(self.null) - self.null.shape[1]

    def around_pooled(self, count: int, size: int, rng: np.random.Generator) -> Mixtures:
        theta, rss = least_squares(self.pooled)
        variance = max(rss, 1e-6 * self.pooled[-1, -1]) / self.pooled[-2, -2]
        reach = np.sqrt(variance) * _log_uniform(0.2, 1.5, (count, 1, 1), rng)
        return (
            theta + reach * self._steps((count, size), rng),
            variance * _log_uniform(0.5, 1.5, (count, size), rng),
            np.ones((count, size)),
        )

    def around(self, fit: Fits, count: int, size: int, rng: np.random.Generator) -> Mixtures:
        """Copies of one fit, each with a component taken away and another split in two.

        If `size` is one more than the fit's, none is taken away, and if one less, none is split.
        """
        had, each = int(fit.size[0]), np.arange(count)
        theta, variance, weights = (
            np.repeat(values[:, : max(had, size)], count, axis=0)
            for values in fit.mixtures().values()
        )
        if size < had:
            gone = rng.permutation(had)[:count, None]
            kept = np.arange(len(gone))[:, None], (gone + 1 + np.arange(size)) % had
            return theta[kept], variance[kept], weights[kept]
        if size > had:
            moved, parent = np.full(count, had), np.resize(rng.permutation(had), count)
        else:
            moved, parent = (np.resize(order, count) for order in self._moves(fit, rng))
        reach = np.sqrt(variance[each, parent]) * _log_uniform(0.3, 1.5, (count,), rng)
        step = reach[:, None] * self._steps((count,), rng)
        stretch = _log_uniform(0.6, 1.6, (count,), rng)
        theta[each, moved] = theta[each, parent] + step
        theta[each, parent] -= step
        variance[each, moved] = variance[each, parent] * stretch
        variance[each, parent] /= stretch
        weights[each, moved] = weights[each, parent] = weights[each, parent] / 2
        return theta, variance, weights

    def _moves(self, fit: Fits, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Pairs of a component to take away and one to split, with the likelier ones mostly first.

        A small one with a near neighbour is missed least. A large, noisy one may hold two groups.
        """
        size = int(fit.size[0])
        theta, variance, weights = (values[0, :size] for values in fit.mixtures().values())
        gaps, others = theta[:, None] - theta, ~np.eye(size, dtype=bool)
        squares = np.abs(np.vecdot(gaps @ self.pooled[:-1, :-1], gaps)) / self.pooled[-2, -2]
        nearest = np.min(squares + variance[:, None], axis=1, where=others, initial=np.inf)
        if not fit.sound[0]:
            others &= fit.collapsed[0, :size, None]
        moved, parent = np.nonzero(others)
        odds = np.log(weights * variance)[parent] - np.log(weights * nearest)[moved]
        order = np.argsort(-odds - rng.gumbel(size=len(odds)))
        return moved[order], parent[order]

    def _steps(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        return rng.standard_normal((*shape, len(self.directions))) @ self.directions.T


def _log_uniform(
    low: float, high: float, shape: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    return np.exp(rng.uniform(np.log(low), np.log(high), shape))


# -- Which of EM's starts go on. Every start costs the clients a sum in every round that it runs.
#
# The starts of one size and one age are a wave. It is halved until one start is left. That one is
# then run beside a copy that leaps ahead, and each round keeps the better of the two.

HALVED_AFTER = (2, 3, 4, 6)  # rounds; a start's first likelihood is of its random draw
ALONE_AFTER = 8
LEAPS = np.array([2.0, 4.0])  # in turn, as multiples of EM's step


def beaten_starts(fits: Fits, gain: np.ndarray) -> np.ndarray:
    """The starts that lose to others of their wave. A young start's pace counts in its favour."""
    young = fits.age < ALONE_AFTER
    promise = fits.log_likelihood + np.where(young & (fits.age > HALVED_AFTER[0]), gain, 0)
    judged = ~young | np.isin(fits.age, HALVED_AFTER)
    lost = np.zeros(len(fits), bool)
    for size, age in set(zip(fits.size[judged].tolist(), fits.age[judged].tolist(), strict=True)):
        wave = np.flatnonzero((fits.size == size) & (fits.age == age))
        ranked = wave[_best_first(promise[wave])]
        survivors = 1
        if age < ALONE_AFTER:
            ranked = ranked[np.argsort(~fits.sound[ranked], kind="stable")]
            survivors = (len(wave) + 1) // 2
        lost[ranked[survivors:]] = True
    return lost


def long_steps(before: Fits, after: Fits) -> Fits:
    """EM's steps grow short long before it arrives, so a longer one often saves several rounds."""
    alone = (after.age >= ALONE_AFTER) & after.sound
    return after[alone].beyond(before[alone], LEAPS[after.age[alone] % len(LEAPS)])


def _best_first(levels: np.ndarray) -> np.ndarray:
    """Starts that tie keep their order."""
    order = np.argsort(-levels)
    ranked = levels[order]
    place = np.zeros(len(order), np.int64)
    place[order[1:]] = np.cumsum(~(ranked[1:] + tie(ranked[1:]) >= ranked[:-1]))
    return np.argsort(place, kind="stable")
