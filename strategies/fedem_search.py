"""EM's search for the best likelihood: waves of starts, of which the hopeless are dropped."""

from dataclasses import dataclass, replace

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.data.synthetic import distances
from fedsim.stats.families import CAPPED_LOSS

from .fedem_regressions import null_directions
from .fedem_settings import EmSettings
from .fedem_starts import Fits, Mixtures, Starts, tie

GRACE = 10  # rounds that a start runs before it can be dropped
HORIZON = 100  # rounds at its present pace in which it must be able to take the lead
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
    waves: np.ndarray
    last_improved: np.ndarray  # the latest wave that found a better fit
    collapses: np.ndarray  # starts that ended collapsed

    @classmethod
    def begin(cls, method: EmSettings, starts: Starts, careful: bool) -> "Search":
        room = method.candidates()[-1]
        empty = np.ones((0, 1))
        none = Fits.new(np.ones((0, 1, len(starts.directions))), empty, empty, room)
        counters = np.zeros((3, room + 1), np.int64)
        return cls(method, starts, none, none, none, careful, *counters)._with_new_waves()

    @classmethod
    def restore(cls, method: EmSettings, state: Arrays) -> "Search":
        def fits(group: str) -> Fits:
            known = {f"{group}.step": np.zeros_like(state[f"{group}.theta"])} | dict(state)
            return Fits(**{name: known[f"{group}.{name}"] for name in Fits.__annotations__})

        # An older checkpoint lacks the steps, and the last three.
        running, champions, pooled = fits("running"), fits("champions"), state["pooled"]
        null = state["null"] if "null" in state else null_directions(method.federation, pooled)
        set_aside = fits("set_aside") if "set_aside.size" in state else champions[~champions.sound]
        careful = bool(state.get("careful", False))
        starts = Starts(pooled, state["directions"], null)
        return cls(method, starts, running, champions, set_aside, careful, *state["counters"])

    def state(self) -> Arrays:
        return {
            **{f"running.{name}": values for name, values in vars(self.running).items()},
            **{f"champions.{name}": values for name, values in vars(self.champions).items()},
            **{f"set_aside.{name}": values for name, values in vars(self.set_aside).items()},
            **vars(self.starts),
            "careful": np.array(self.careful),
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

    def leaders(self) -> Fits:
        return (self.champions + self.running.proven()).best_of_each_size()

    def best(self) -> Fits:
        leaders = self.leaders()
        bic = self.bic(leaders.log_likelihood, leaders.size)
        return leaders[np.lexsort((bic, ~leaders.sound))[:1]]

    def advance(self, stepped: Fits, log_likelihood: np.ndarray) -> "Search":
        overshot = self.running.overshot(log_likelihood)
        log_likelihood = np.where(overshot, stepped.log_likelihood, log_likelihood)
        gain = log_likelihood - stepped.log_likelihood
        fits = replace(stepped, log_likelihood=log_likelihood, age=stepped.age + 1)
        done = replace(self, running=fits)._done(gain) & ~overshot

        champions = (self.champions + fits[done].proven()).best_of_each_size()
        improved = self._levels(champions) > self._levels(self.champions) + IMPROVEMENT
        collapsed = fits[done & ~fits.sound].proven()
        collapses = np.bincount(collapsed.size, minlength=len(self.waves))
        return replace(
            self,
            running=fits[~done],
            champions=champions,
            set_aside=(self.set_aside + collapsed).best_of_each_size(),
            last_improved=np.where(improved, self.waves, self.last_improved),
            collapses=self.collapses + collapses,
        )._with_new_waves()

    def with_champion(self, fit: Fits) -> "Search":
        return replace(self, champions=(fit + self.champions).best_of_each_size())

    def again_with_care(self) -> "Search":
        return replace(self.begin(self.method, self.starts, careful=True), champions=self.champions)

    def _done(self, gain: np.ndarray) -> np.ndarray:
        fits, best = self.running, self.best()
        converged = gain <= self.method.tolerance * self.rows
        converged &= self.method.gaussian | (fits.log_likelihood > -CAPPED_LOSS)
        lead = self._levels(self.leaders())[fits.size]
        hope = fits.log_likelihood + HORIZON * gain
        overtaken = (fits.log_likelihood + tie(lead) < lead) & (hope < lead + IMPROVEMENT)
        # Too many components creep upwards for thousands of rounds, and BIC won't choose them.
        best_case = self.bic(fits.log_likelihood + 10 * HORIZON * gain, fits.size)
        outranked = (fits.size != best.size) & (
            best_case > self.bic(best.log_likelihood, best.size)
        )
        hopeless = overtaken | ~fits.sound | (outranked & (fits.age >= 3 * GRACE))
        return converged | (hopeless & (fits.age >= GRACE))

    def _levels(self, fits: Fits) -> np.ndarray:
        """Sound fits' log-likelihoods, indexed by size."""
        levels = np.full(len(self.waves), -np.inf)
        levels[fits.size[fits.sound]] = fits.log_likelihood[fits.sound]
        return levels

    def _with_new_waves(self) -> "Search":
        method, running, waves = self.method, self.running, self.waves.copy()
        single = method.starts == 1 or method.start_radius is not None
        for size in np.setdiff1d(method.candidates(), running.size).tolist():
            failed = waves[size] - self.last_improved[size]
            if waves[size] and (single or size == 1 or failed >= method.patience):
                continue
            waves[size] += 1
            theta, variance, weights = self._draw(
                size, method.federation.rng("starts", size, waves[size])
            )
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

    def _draw(self, size: int, rng: np.random.Generator) -> Mixtures:
        if self.method.start_radius is not None:
            return self._near_truth(self.method.start_radius, rng)
        count = self.method.starts if size > 1 else 1
        champion = self.champions[(self.champions.size == size) & self.champions.sound]
        if not len(champion):
            return self.starts.around_pooled(count, size, rng)
        fresh = self.starts.around_pooled(count // 4, size, rng)
        varied = self.starts.around(champion, count - count // 4, rng)
        theta, variance, weights = map(np.concatenate, zip(fresh, varied, strict=True))
        return theta, variance, weights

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
