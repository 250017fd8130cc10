"""Federated EM that protects clients, for mixtures of linear regressions.

Starts side by side would each cost budget, but components cost none. So it runs one fit with spare
components, merges them halfway, and gives a weighted mean of the later rounds' fits.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed
from fedsim.method.report import Report
from fedsim.participation import All
from fedsim.privacy.form import TRAIN, PrivateForm, Statistic
from fedsim.protocol.messages import Reply, Request

from . import fedem_private_report
from .fedem_private_groups import SPLIT, Groups
from .fedem_private_report import MEMBERS
from .fedem_private_start import MAGNITUDES, POOLED, deviation, pooled_fit
from .fedem_private_step import Step
from .fedem_report import error_of
from .fedem_settings import EmSettings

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
    formula_parts = ("offset",)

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
        return fedem_private_report.report(self.federation, self.fitted(state))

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
