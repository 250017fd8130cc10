"""EM's search for the best likelihood: waves of starts, of which the hopeless are dropped.

The first wave is drawn at random. The others are drawn around the best fit while it still runs.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.data.synthetic import distances
from fedsim.stats.families import CAPPED_LOSS

from .regressions import EmSettings
from .starts import Fits, Mixtures, Starts, beaten_starts, long_steps, tie

YOUNGEST = 3  # rounds that a start runs before it can be dropped for being behind the leader
HORIZON = 30  # rounds at its present pace in which it must be able to take the lead
GRACE = 10  # rounds that it has to recover from a collapse, or to show that its size can win
WAVE_ROUNDS = 4  # between one wave and the next
PROGRESS = 0.2  # a fall of BIC that renews the search's patience
RIVAL = 30  # of BIC: the progress of a size that is further behind than this renews nothing
IMPROVEMENT = 0.01  # of the log-likelihood, below which two fits count as the same


@dataclass(frozen=True)
class Search:
    method: EmSettings
    starts: Starts
    running: Fits
    champions: Fits  # the best finished fit of each size
    set_aside: Fits  # and the best that ended collapsed
    careful: bool  # whether the columns need more digits than a round's sums have
    # These are indexed by the number of components.
    records: np.ndarray  # the lowest BIC that a sound fit has had
    waves: np.ndarray
    last_improved: np.ndarray  # how many waves had begun at the latest progress
    collapses: np.ndarray  # starts that ended collapsed

    @classmethod
    def begin(cls, method: EmSettings, starts: Starts, careful: bool) -> "Search":
        room = method.candidates()[-1]
        empty = np.ones((0, 1))
        none = Fits.new(np.ones((0, 1, len(starts.directions))), empty, empty, room)
        records, counters = np.full(room + 1, np.inf), np.zeros((3, room + 1), np.int64)
        return cls(method, starts, none, none, none, careful, records, *counters)._with_new_waves()

    @classmethod
    def restore(cls, method: EmSettings, state: Arrays) -> "Search":
        def fits(group: str) -> Fits:
            return Fits(**{name: state[f"{group}.{name}"] for name in Fits.__annotations__})

        starts = Starts(state["pooled"], state["directions"], state["null"])
        running, champions, set_aside = map(fits, ("running", "champions", "set_aside"))
        careful, records, counters = bool(state["careful"]), state["records"], state["counters"]
        return cls(method, starts, running, champions, set_aside, careful, records, *counters)

    def state(self) -> Arrays:
        return {
            **{f"running.{name}": values for name, values in vars(self.running).items()},
            **{f"champions.{name}": values for name, values in vars(self.champions).items()},
            **{f"set_aside.{name}": values for name, values in vars(self.set_aside).items()},
            **vars(self.starts),
            "careful": np.array(self.careful),
            "records": self.records,
            "counters": np.stack([self.waves, self.last_improved, self.collapses]),
        }

    @property
    def rows(self) -> float:
        return float(self.starts.pooled[-2, -2])

    def in_user_units(self, log_likelihood: np.ndarray) -> np.ndarray:
        return log_likelihood - self.rows * np.log(self.method.response.units.target_scale)

    def bic(self, log_likelihood: np.ndarray, size: np.ndarray) -> np.ndarray:
        each = self.starts.rank + self.method.learns_noise
        parameters = size * each + (size - 1) * self.method.learn_weights
        return parameters * np.log(self.rows) - 2 * self.in_user_units(log_likelihood)

    @cached_property
    def leaders(self) -> Fits:
        return (self.champions + self.running.proven()).best_of_each_size()

    @cached_property
    def best(self) -> Fits:
        leaders = self.leaders
        bic = self.bic(leaders.log_likelihood, leaders.size)
        return leaders[np.lexsort((bic, ~leaders.sound))[:1]]

    def advance(self, stepped: Fits, log_likelihood: np.ndarray) -> "Search":
        overshot = self.running.overshot(log_likelihood)
        log_likelihood = np.where(overshot, stepped.log_likelihood, log_likelihood)
        gain, least = log_likelihood - stepped.log_likelihood, self.method.tolerance * self.rows
        fits = replace(stepped, log_likelihood=log_likelihood, age=stepped.age + 1)
        beaten = beaten_starts(fits, gain)
        judged = replace(self, running=fits[~beaten])

        converged = (gain <= least) & (self.method.gaussian | (log_likelihood > -CAPPED_LOSS))
        converged &= ~beaten | (gain >= 0)  # a leap can fall
        overtaken, given_up = judged._hopeless(fits, gain)
        done = beaten | ((converged | overtaken | given_up) & ~overshot)
        # One that was dropped on its way is no fit, even if those that beat it collapse later.
        ended = fits[done & ((converged & ~overshot) | (given_up & ~beaten) | ~fits.sound)].proven()
        running, moved = fits[~done], ~done & ~overshot
        if not self._single:
            running += long_steps(self.running[moved], fits[moved])

        collapsed = ended[~ended.sound]
        records = np.minimum(self.records, self.bic(judged._levels, np.arange(len(self.waves))))
        improved = (records < self.records - PROGRESS) & (records < records.min() + RIVAL)
        improved |= records.min() < self.records.min() - PROGRESS  # the neighbours draw on it
        search = replace(
            self,
            running=running,
            champions=(self.champions + ended).best_of_each_size(),
            set_aside=(self.set_aside + collapsed).best_of_each_size(),
            records=records,
            last_improved=np.where(improved, self.waves, self.last_improved),
            collapses=self.collapses + np.bincount(collapsed.size, minlength=len(self.waves)),
        )
        return search._with_new_waves()

    def with_champion(self, fit: Fits) -> "Search":
        return replace(self, champions=(fit + self.champions).best_of_each_size())

    def again_with_care(self) -> "Search":
        return replace(self.begin(self.method, self.starts, careful=True), champions=self.champions)

    @property
    def _single(self) -> bool:
        return self.method.starts == 1 or self.method.start_radius is not None

    @property
    def _levels(self) -> np.ndarray:
        """The sound leaders' log-likelihoods, indexed by size."""
        levels, sound = np.full(len(self.waves), -np.inf), self.leaders[self.leaders.sound]
        levels[sound.size] = sound.log_likelihood
        return levels

    def _hopeless(self, fits: Fits, gain: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Those that can't catch the leader, and those that are collapsed or of a losing size."""
        best = self.best
        lead, hope = self._levels[fits.size], fits.log_likelihood + HORIZON * gain
        overtaken = (fits.log_likelihood + tie(lead) < lead) & (hope < lead + IMPROVEMENT)
        # Too many components creep upwards for thousands of rounds, and BIC won't choose them.
        best_case = self.bic(fits.log_likelihood + 3 * HORIZON * gain, fits.size)
        to_beat = self.bic(best.log_likelihood, best.size)
        outranked = (fits.size != best.size) & (best_case > to_beat)
        given_up = (outranked | ~fits.sound) & (fits.age >= GRACE)
        return overtaken & (fits.age >= YOUNGEST), given_up

    def _with_new_waves(self) -> "Search":
        if not (sizes := self._due()):
            return self
        method, running, waves = self.method, self.running, self.waves.copy()
        for size in sizes:
            waves[size] += 1
            rng = method.federation.rng("starts", size, waves[size])
            theta, variance, weights = self._draw(size, rng)
            if self.careful:
                # A client with extreme columns pins any component in which it has the least
                # share. With little variance, the first E-step gives each client to just one.
                variance[1::2] /= 1000
            if method.sigma is not None:
                variance[:] = (method.sigma / method.response.units.target_scale) ** 2
            if not method.learn_weights:
                weights[:] = 1
            running += Fits.new(theta, variance, weights, len(waves) - 1)
        return replace(self, running=running, waves=waves)

    def _due(self) -> list[int]:
        """The sizes that get a wave now: at first all, and then the best and its neighbours."""
        sizes = self.method.candidates()
        if not self.waves.any():
            return sizes
        if self._single:
            return []
        patience = self.method.patience * (2 if len(sizes) > 1 else 1)
        busy = self.running.size[self.running.age < WAVE_ROUNDS]
        return [
            size
            for size in sizes
            if size > 1
            and size not in busy
            and abs(size - self.best.size[0]) <= 1
            and self.waves[size] - self.last_improved[size] < patience
        ]

    def _draw(self, size: int, rng: np.random.Generator) -> Mixtures:
        method, starts = self.method, self.starts
        if method.start_radius is not None:
            return self._near_truth(method.start_radius, rng)
        choosing = len(method.candidates()) > 1
        if not self.waves[size]:
            count = self._share(1 / 4 if choosing else 1)
            return starts.around_pooled(count if size > 1 else 1, size, rng)
        own = self.leaders[self.leaders.size == size]
        if size == self.best.size[0]:
            count = self._share(1 if choosing or not own.sound[0] else min(max(5, size), 16) / 16)
            parents = [(own, count - count // (8 if own.sound[0] else 2))]
        else:
            count = self._share(1 / 2)
            parents = [(self.best, count // 2), (own, (count - count // 2) * int(own.sound[0]))]
        fresh = starts.around_pooled(count - sum(share for _, share in parents), size, rng)
        varied = (starts.around(fit, share, size, rng) for fit, share in parents)
        theta, variance, weights = map(np.concatenate, zip(fresh, *varied, strict=True))
        return theta, variance, weights

    def _share(self, share: float) -> int:
        """So much of `starts`. A few starts are not cut further."""
        return max(round(share * self.method.starts), min(self.method.starts, 4))

    def _near_truth(self, radius: float, rng: np.random.Generator) -> Mixtures:
        federation = self.method.federation
        truth = federation.truth["theta"]
        step = rng.standard_normal(truth.shape)
        step *= radius * distances(truth).min() / np.linalg.norm(step, axis=1, keepdims=True)
        to_slopes, to_intercept, offset = federation.schema.to_user_units()
        slopes = (truth + step) / to_slopes
        intercepts = -(slopes @ to_intercept[:-1] + offset) / to_intercept[-1]
        _, variance, weights = self.starts.around_pooled(1, len(truth), rng)
        return np.column_stack([slopes, intercepts])[None], variance, weights
