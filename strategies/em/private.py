"""Federated EM that protects clients, for mixtures of linear regressions.

Starts side by side would each cost budget, but components cost none. So it runs one fit with spare
components, merges them halfway, and gives a weighted mean of the later rounds' fits.
"""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
import pandas as pd

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, counted, listed
from fedsim.method.declaration import Declaration
from fedsim.method.federation import Federation
from fedsim.method.strategy import Report
from fedsim.participation import All
from fedsim.privacy.settings import TRAIN, PrivateForm, Statistic
from fedsim.protocol.messages import Reply, Request
from fedsim.stats.fit import Fit
from fedsim.stats.mixture import OCTAVES, SQUARE_BOUND, gradient_bound, gram_bound
from fedsim.stats.moments import unpacked

from .regressions import EmSettings
from .report import TypicalRow, error_of

# -- Private EM's components, and how spare ones are moved and merged without asking the clients.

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


# -- Private EM's start: a basis that whitens the inputs, and the pooled fit, from noisy sums.

MAGNITUDES = Statistic("magnitudes", "bins", bound=1.0, share=0.025)
POOLED = Statistic("pooled", "gram", bound=1.0, share=0.1, releases=2)
LEAST_EIGENVALUE = 0.05  # whitening a collinear direction further would only magnify its noise


def deviation(federation: Federation, statistic: Statistic) -> float:
    return federation.unit_noise * math.sqrt(statistic.releases / statistic.share)


def pooled_fit(federation: Federation) -> tuple[np.ndarray, np.ndarray, float]:
    """The basis, θ and the residuals' variance. Each pass works in the units of the one before."""
    width, sizes = federation.schema.inputs + 1, federation.sizes["train"][: federation.population]
    bins = federation.ask(Request(MAGNITUDES.phase))[MAGNITUDES.name]
    of_x, sigma = (_magnitude(each, deviation(federation, MAGNITUDES)) for each in bins)
    basis, theta = np.diag(np.r_[np.full(width - 1, 1 / of_x), 1]), np.zeros(width)
    total = np.sum(1 / gram_bound(sizes, width + 1))
    for _ in range(POOLED.releases):
        both = np.column_stack([np.pad(basis, ((0, 1), (0, 0))), np.r_[-theta, 1] / sigma])
        sums = federation.ask(Request(POOLED.phase, {"basis": both}))[POOLED.name]
        gram = repaired(sums / total, deviation(federation, POOLED) / total)
        values, vectors = np.linalg.eigh(gram[:-1, :-1])
        step = np.linalg.solve(gram[:-1, :-1], gram[:-1, -1])
        theta = theta + sigma * basis @ step
        sigma *= math.sqrt(gram[-1, -1] - step @ gram[:-1, -1])
        basis = basis @ (vectors / np.sqrt(values)) @ vectors.T
    return basis, theta, sigma**2


def repaired(flat: np.ndarray, noise: float) -> np.ndarray:
    """A positive definite Gram matrix, which leaves the identity only as far as noise wouldn't."""
    values, vectors = np.linalg.eigh(unpacked(flat))
    edge = noise * math.sqrt(2 * len(values))  # of the noise's own spectrum
    values = 1 + (values - 1) * np.minimum(1, np.square((values - 1) / (1.5 * edge)))
    return (vectors * np.maximum(values, np.clip(edge / 2, LEAST_EIGENVALUE, 1))) @ vectors.T


def _magnitude(bins: np.ndarray, noise: float) -> float:
    """The root mean square over the bins that stand out. The encoding's 1 stays if it is near."""
    if not (clear := bins > 4.5 * noise).any():
        return 1.0
    most = np.searchsorted(np.cumsum(bins * clear), 0.8 * bins[clear].sum())
    clear[most + 3 :] = False  # or a few wild clients would decide it
    squares = 4.0 ** np.arange(-OCTAVES, OCTAVES + 1)
    found = math.sqrt(np.average(squares[clear], weights=bins[clear]))
    return 1.0 if 0.6 < found < 1.5 else found


# -- Private EM's M-step: a Newton step for each component, from sums of clipped residuals.

LEAST_DISTANCE = 0.1
LEAST_VARIANCE = 1e-24
STRETCH = 1.15  # clipping shortens a gradient by about this much


@dataclass(frozen=True)
class Step:
    """One round. `noise` is the deviation in each number of its sums."""

    groups: Groups
    sizes: np.ndarray
    noise: float
    components: int  # that are wanted in the end

    @property
    def width(self) -> int:
        return self.groups.theta.shape[1]

    @cached_property
    def gram_bound(self) -> float:
        return float(gram_bound(1 / np.mean(1 / self.sizes), self.width))

    @cached_property
    def shares(self) -> np.ndarray:
        """Of the round's budget: for counts, weights, residuals' squares, gradients and XᵀX.

        A part that would tell nothing leaves its share to the gradients.
        """
        edge = self.gram_bound * self.noise * math.sqrt(2 * self.width / 0.15)
        grams = 0.15 if edge < 0.75 * len(self.sizes) / self.components else 0.0
        weights = 0.05 if np.ptp(self.sizes) else 0.0
        counts = 0.2 if len(self.groups) > self.components else 0.08  # merging goes by them
        return np.array([counts, weights, 0.11, 0.89 - counts - weights - grams, grams])

    @property
    def count_noise(self) -> float:
        return self.noise / math.sqrt(self.shares[0])

    @cached_property
    def _weights(self) -> np.ndarray:
        """Of each client's gradient in each component's sum."""
        return 1 / gradient_bound(self.sizes, self.width, self.groups.distance)

    @cached_property
    def usual_bound(self) -> np.ndarray:
        return 1 / self._weights.mean(axis=0)

    def arrays(self) -> Arrays:
        distance = self.groups.distance
        return {"shares": self.shares, "usual_bound": self.usual_bound, "distance": distance}

    def taken(self, sums: np.ndarray, memory: float) -> tuple[Groups, np.ndarray]:
        """The new components, and about how large their squared errors are.

        `memory` is the weight of the earlier counts.
        """
        old, width = self.groups, self.width
        roots = np.sqrt(np.where(self.shares > 0, self.shares, 1))
        parts = np.split(sums, [1, 2, 3, 3 + width], axis=1)
        counts, weights, squares, gradients, grams = map(np.divide, parts, roots)
        noise = self.noise / roots
        count = memory * old.count + (1 - memory) * counts[:, 0]
        # Too small a divisor would overshoot, and too large a one only slows the steps.
        members = np.maximum(np.maximum(count, counts[:, 0] - noise[0]), max(1.5 * noise[0], 1))

        # A group's clients may be larger or smaller than most, as far as sizes vary at all.
        prior = np.minimum(self._weights * self.usual_bound, 2) - 1
        trust = prior.var(axis=0) / (prior.var(axis=0) + (noise[1] / members) ** 2)
        weight = 1 + (1 - trust) * prior.mean(axis=0) + trust * weights[:, 0] / members
        rate = STRETCH * self.usual_bound / (members * np.clip(weight, 0.4, 2))

        slopes = gradients * rate[:, None]
        steps = slopes.copy()
        jitter = width * (noise[3] * rate) ** 2  # the noise's part in the squared step
        if self.shares[-1]:  # the clients have sent XᵀX
            for k, unit in enumerate(self.gram_bound / members):
                inverse = np.linalg.inv(repaired(grams[k] * unit, noise[4] * unit))
                steps[k], jitter[k] = inverse @ slopes[k], jitter[k] * np.trace(inverse) / width
        length = np.vecdot(steps, slopes)  # squared, and in σ, which no true step passes
        steps /= np.sqrt(np.maximum(length, 1))[:, None]
        gain = np.clip(length - jitter, 0, 1)

        excess = SQUARE_BOUND * squares[:, 0] / members
        # A σ that noise made too small would lose its clients, and never win them back.
        least = np.minimum(0.25 + SQUARE_BOUND * noise[2] / members / 2, 0.7)
        factor = np.clip(1 + excess - gain, least, 1 / least.clip(0.5))
        new = Groups(
            theta=old.theta + np.sqrt(old.variance)[:, None] * steps,
            variance=np.maximum(old.variance * factor, LEAST_VARIANCE),
            count=count,
            distance=old.distance,
        )
        moved = np.sqrt(length * old.variance / new.variance)
        new.distance = np.clip(np.maximum(moved, old.distance / 2), LEAST_DISTANCE, 1)
        return new, old.variance * (jitter + gain / 2)


# -- What private EM found, in the user's units.

MEMBERS = Statistic("members", "counts", bound=1.0, share=0.025)
HIDDEN_INFLATION = 100  # of a coefficient's variance, over that of a standardised column alone


def hidden_terms(federation: Federation, basis: np.ndarray) -> list[str]:
    """A warning of those that the whitening stretches so far that they are mostly noise."""
    is_hidden = np.vecdot(basis, basis)[:-1] > HIDDEN_INFLATION
    if not is_hidden.any():
        return []
    return [
        f"The noise hides {listed(np.array(federation.schema.terms)[is_hidden], 10)}, whose "
        "coefficients may be far off. Leave out rare levels and collinear columns."
    ]


def report(federation: Federation, fitted: Arrays) -> Report:
    """Asking for the members also has each site write down its own clients' results."""
    schema, weights = federation.schema, fitted["weights"]
    noisy = federation.ask(Request(MEMBERS.phase, fitted))[MEMBERS.name]
    noisy = noisy + (federation.population - noisy.sum()) / len(noisy)
    counts = np.rint(noisy.clip(0, federation.population)).astype(np.int64)
    terms, numbers = ["intercept", *schema.terms], np.arange(1, len(weights) + 1)
    estimates = schema.coefficients(fitted["theta"])
    sigmas = np.sqrt(fitted["variance"]) * schema.target_scale
    overview = pd.DataFrame({"weight": weights, "clients": counts, "sigma": sigmas})
    blank = np.full(estimates.size, np.nan)
    table = Fit(terms * len(numbers), estimates.ravel(), None, variances=blank).table
    table.insert(0, "component", np.repeat(numbers, len(terms)))
    components = [
        row | {"coefficients": dict(zip(terms, own, strict=True))}
        for row, own in zip(overview.to_dict("records"), estimates.tolist(), strict=True)
    ]
    overview.insert(0, "component", numbers)
    noise = deviation(federation, MEMBERS)
    centres = TypicalRow.at_centres(schema)
    regressions = centres.shown(
        f"Each group's regression of {schema.target}, with no intervals under privacy",
        table[["component", "term", "estimate"]],
        pd.DataFrame({"estimate": centres.intercepts(fitted["theta"])}),
    )
    title = f"{counted(len(numbers), 'group')}, whose clients are counted to about ±{noise:,.0f}"
    return Report(
        result=dict.fromkeys(("log_likelihood", "bic", "icl", "converged"))
        | {"family": "gaussian", "components": components}
        | error_of(federation, fitted["theta"]),
        files={"coefficients.csv": table},
        shown={title: overview} | regressions,
        warnings=[
            f"Component {number} has too few clients to be told from the noise, so its "
            "coefficients mean little. Use fewer components, or a larger privacy.epsilon."
            for number in numbers[counts < max(2.5 * noise, 1)]
        ],
    )


# -- The method.

ROUNDS = Statistic(TRAIN, "sums", 1.0, 1 - MAGNITUDES.share - POOLED.share - MEMBERS.share)
FEWEST_ROUNDS = 4
CLIENTS_NEEDED = 18  # times components · noise · √coefficients
MEAN = "mean_"  # in the state, before the averaged fit's arrays
# The keys of the search, with their values in conf/strategy/fedem.yaml.
IDLE = {"max_components": 8, "starts": 32, "patience": 2, "tolerance": 1e-9, "start_radius": None}


@dataclass(kw_only=True)
class PrivateEm(EmSettings):
    default_rounds = 16
    needs_every_client = True
    extendable = False
    declaration = Declaration(formula_parts=("offset",), reads_sizes=True)

    def __post_init__(self) -> None:
        if self.components == "auto":
            raise InputError(
                "Private EM can't choose the number of components, as it has no BIC. Give it, as "
                "in strategy.components=3."
            )
        if self.exchange == "once":
            raise InputError(
                "strategy.exchange=once sends each client's own moments, which is not private. "
                "Leave it out."
            )
        if self.errors == "model":
            raise InputError("Private EM gives no standard errors. Leave strategy.errors out.")
        if idle := [f"strategy.{key}" for key in IDLE if getattr(self, key) != IDLE[key]]:
            raise InputError(
                f"Private EM makes one fit from a private start, for all of its rounds, so "
                f"{listed(idle)} would have no effect. Leave that out."
            )

    def private_form(self) -> PrivateForm:
        # The audit asks for the form before there is a federation, too.
        rounds = self.federation.rounds if hasattr(self, "federation") else self.default_rounds
        return PrivateForm(
            statistics=(MAGNITUDES, POOLED, replace(ROUNDS, releases=rounds), MEMBERS),
            not_covered=("the clients' numbers of rows, which set the length of its steps",),
        )

    def initial_state(self) -> Arrays:
        basis, theta, variance = pooled_fit(self.federation)
        size, width = 1 if self._size == 1 else 2 * self._size + 1, len(theta)
        shifts = self.federation.rng("private start").standard_normal((size, width)) * (size > 1)
        groups = Groups(
            theta=np.linalg.solve(basis, theta) + SPLIT * math.sqrt(variance / width) * shifts,
            variance=np.full(size, variance),
            count=np.full(size, self.federation.population / size),
            distance=np.ones(size),
        )
        fixed = {"basis": basis, "round": np.array(0), "precision": np.zeros(size)}
        return fixed | groups.state() | groups.state(MEAN)

    def request(self, state: Arrays) -> Request:
        step = self._step(state)
        arrays = self._mixture(step.groups, state) | step.arrays() | {"basis": state["basis"]}
        return Request(TRAIN, arrays, options={"gram_bound": step.gram_bound})

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        number, step = int(state["round"]) + 1, self._step(state)
        last_merge = self.federation.rounds * 9 // 16 if self._size > 1 else 0
        searching = number <= last_merge
        groups, errors = step.taken(reply[ROUNDS.name], memory=0.5 if searching else 0.7)
        if searching:
            groups = self._rearranged(groups, number, last_merge, step.count_noise)
            mean, precision = groups, np.zeros(len(groups))
        else:
            weight = math.sqrt(number - last_merge) / errors
            precision = state["precision"] + weight
            mean = Groups.read(state, MEAN).towards(groups, weight / precision)
        progress = {"round": np.array(number), "precision": precision}
        return state | progress | groups.state() | mean.state(MEAN)

    def fitted(self, state: Arrays) -> Arrays:
        groups = Groups.read(state, MEAN)
        while len(groups) > self._size:  # in the first rounds
            groups = groups.without_one(least=1)
        mixture = self._mixture(groups[np.argsort(-groups.count, kind="stable")], state)
        if self.sigma is not None:
            mixture["variance"] = np.full(self._size, self._known_variance)
        return mixture | {"parameters": mixture["weights"] @ mixture["theta"]}

    def metrics(self, state: Arrays, reply: Reply) -> dict[str, float]:
        error = error_of(self.federation, self.fitted(state)["theta"])
        return {"components": len(state["count"])} | error

    def report(self, state: Arrays) -> Report:
        found = report(self.federation, self.fitted(state))
        found.warnings += hidden_terms(self.federation, state["basis"])
        return found

    def check(self) -> None:
        federation = self.federation
        federation.require_linear("fedem")
        self.response.check("fedem")
        if not (self.gaussian and self.response.is_usual):
            raise InputError(
                "Private EM fits only a number as the target, with strategy.family=gaussian. For "
                "classes or counts use privacy=none, or a private strategy=glm or fedavg."
            )
        if not isinstance(federation.participation, All):
            raise InputError(
                "Private EM asks every client in every round, so it has no use for sampling or "
                "for correlated noise. Use privacy=gaussian with participation=all."
            )
        if federation.rounds < FEWEST_ROUNDS:
            raise InputError(
                f"Private EM needs {FEWEST_ROUNDS} rounds or more, to find groups and then fit "
                f"them. Leave rounds out, which gives {self.default_rounds}."
            )
        self._check_population()

    def _check_population(self) -> None:
        federation, width = self.federation, self.federation.schema.inputs + 1
        noise = federation.unit_noise * math.sqrt(max(1, federation.rounds / self.default_rounds))
        needed = math.ceil(self._size * max(1, CLIENTS_NEEDED * noise * math.sqrt(width)))
        if federation.population < needed:
            fewer = ", fewer rounds" if federation.rounds > self.default_rounds else ""
            raise InputError(
                f"There are too few clients for private EM: the noise would swamp the groups. At "
                f"this run's noise, {self._size} components of {width:,} coefficients need "
                f"{needed:,} clients, and there are {federation.population:,}. Use more clients, "
                f"fewer components or columns{fewer}, or a larger privacy.epsilon. Under "
                "privacy.trust=local the noise grows with the clients, so try distributed trust."
            )

    def _rearranged(self, groups: Groups, number: int, last_merge: int, noise: float) -> Groups:
        """Early on, an empty component moves to where the fit is worst. Later the spare ones go."""
        least, rounds_left = max(noise, 1), last_merge - number
        merging = max(1, last_merge // 3)  # rounds
        if rounds_left < merging:
            for _ in range(math.ceil((len(groups) - self._size) / (rounds_left + 1))):
                groups = groups.without_one(least)
        elif number > 1:
            rng = self.federation.rng("private split", number)
            for spare in np.flatnonzero(groups.count < least / 2).tolist():
                parent = int(np.argmax(groups.count * groups.variance))
                if groups.count[parent] > 3 * least:
                    groups.split(parent, spare, rng)
        return groups

    def _step(self, state: Arrays) -> Step:
        federation = self.federation
        noise = deviation(federation, replace(ROUNDS, releases=federation.rounds))
        sizes = federation.sizes["train"][: federation.population]
        groups = Groups.read(state)
        if self.sigma is not None:  # above it, the variance tells how far the fit still has to go
            groups.variance = np.maximum(groups.variance, self._known_variance)
        return Step(groups, sizes, noise, self._size)

    def _mixture(self, groups: Groups, state: Arrays) -> Arrays:
        least = max(1, deviation(self.federation, ROUNDS))
        counts = np.maximum(groups.count, least) if self.learn_weights else np.ones(len(groups))
        theta = groups.theta @ state["basis"].T
        return {"theta": theta, "variance": groups.variance, "weights": counts / counts.sum()}

    @property
    def _size(self) -> int:
        return int(self.components)

    @property
    def _known_variance(self) -> float:
        assert self.sigma is not None
        return (self.sigma / self.federation.schema.target_scale) ** 2
