"""The privacy plan: schedule, bounds, noise and accounting, fixed together before round 1."""

import math
from collections.abc import Sequence
from dataclasses import MISSING, asdict, dataclass, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from fedsim.participation import Partial, Participation, PlannedPoisson, Poisson
from fedsim.privacy.clipping import rounding_allowance
from fedsim.privacy.settings import TRAIN, UPDATE

if TYPE_CHECKING:
    from fedsim.privacy.factorisations import Factorisation

# Sites hash a plan's JSON, so these keep their order, and a new key is left out at its default.
STORED_KEYS = (
    *("mechanism", "epsilon", "delta", "unit", "trust", "noise_source", "amplification"),
    *("rounds", "steps", "participations", "separation", "clip", "divisor", "decay", "momentum"),
    *("band", "recursive", "sensitivity", "noise_multiplier", "obstacle"),
)
SHARING_KEYS = ("sites", "colluders")


@dataclass(frozen=True, kw_only=True)
class Guarantee:
    mechanism: str
    epsilon: float
    delta: float
    unit: str  # client or example
    trust: str  # central, distributed or local
    noise_source: str
    amplification: str
    obstacle: str | None  # why amplification was given up
    # Only under distributed trust: the sites that share the noise, and how many may collude.
    sites: int = 0
    colluders: int = 0
    choice: str | None = None  # what privacy=auto picked, and why

    @property
    def distributed(self) -> bool:
        return self.trust == "distributed"

    @property
    def honest_sites(self) -> int:
        """Those whose shares of the noise stay secret, and must be enough by themselves."""
        return self.sites - self.colluders

    @property
    def own_releases(self) -> bool:
        """Whether each client protects all its data by itself."""
        return self.trust == "local" and self.unit == "client"

    def excess(self, clients: int) -> float:
        """How many times central trust's noise is in a sum over so many clients."""
        if self.distributed:
            return math.sqrt(self.sites / self.honest_sites)
        return math.sqrt(clients) if self.trust == "local" else 1.0

    def reach(self, units: float) -> float:
        """How many bounds one of so many units can move a sum by, between neighbouring tables."""
        # Any two data sets of one client can give opposite terms.
        return (2 if self.own_releases else 1) * rounding_allowance(units)


@dataclass(frozen=True, kw_only=True)
class PlannedSchedule:
    rounds: int
    # Each stream of noise has so many steps: a round each, or for a client that protects
    # all its data, one for each of its own releases.
    steps: int
    participations: int  # of one unit, at most
    separation: int  # in rounds between them, at least
    divisor: float  # of a round's noisy sum; it never depends on who answered


@dataclass(frozen=True, kw_only=True)
class UpdateNoise:
    """The noise on the rounds' updates, which is clip · noise_multiplier · (q * z)."""

    clip: float
    decay: float
    momentum: float
    band: list[float]
    recursive: bool
    sensitivity: float  # in units of clip
    noise_multiplier: float
    adaptive: bool = False  # whether the vector that `clip` bounds is a rescaled update and a count
    buffers: Sequence[Sequence[float]] = ()  # a BLT's (θ, φ), which then take the band's place


@dataclass(frozen=True, kw_only=True)
class StatisticNoise:
    """Each release of a declared statistic gets the noise bound · noise_multiplier · z."""

    phase: str
    name: str
    bound: float
    releases: int
    units: int  # in one release, at most
    noise_multiplier: float


@dataclass(frozen=True, kw_only=True)
class Plan:
    guarantee: Guarantee
    schedule: PlannedSchedule
    update: UpdateNoise | None
    statistics: tuple[StatisticNoise, ...] = ()

    @property
    def own_releases(self) -> bool:
        return self.guarantee.own_releases

    @property
    def secret_cohorts(self) -> bool:
        return self.guarantee.amplification != "none"

    @property
    def protects(self) -> bool:
        return self.guarantee.noise_source == "entropy"

    def sampling(self, chosen: Participation) -> Participation:
        """How units are drawn in secret, where the config leaves the groups to the plan."""
        by_coins = self.guarantee.amplification in ("poisson", "cyclic_poisson")
        if not by_coins or isinstance(chosen, Poisson) or not isinstance(chosen, Partial):
            return chosen
        groups = self.schedule.separation
        return PlannedPoisson(dropout=chosen.dropout, per_round=chosen.per_round, groups=groups)

    def has_update(self, phase: str) -> bool:
        return phase == TRAIN and self.update is not None

    def takes_turns(self, phase: str, is_round: bool) -> bool:
        """Whether the schedule picks the units: any round's clients, or a batch's rows."""
        return phase == TRAIN if self.guarantee.unit == "example" else is_round

    def bounds(self, phase: str) -> dict[str, float]:
        """Of each statistic that the phase releases, by name. Empty for any other phase."""
        bounds = {each.name: each.bound for each in self.statistics if each.phase == phase}
        return bounds | {UPDATE: self.update.clip} if self.update and phase == TRAIN else bounds

    def deviation(self, phase: str, name: str, clients: int) -> float:
        """Of all the noise in one release of a statistic, for which so many clients are asked."""
        (noise,) = (each for each in self.statistics if (each.phase, each.name) == (phase, name))
        return noise.bound * noise.noise_multiplier * self.guarantee.excess(clients)

    def factorisation(self) -> "Factorisation":
        from fedsim.privacy.factorisations import Factorisation, Workload

        schedule, update = self.schedule, self.update
        assert update is not None
        separation = 1 if self.own_releases else schedule.separation
        workload = Workload(
            schedule.steps, schedule.participations, separation, update.decay, update.momentum
        )
        return Factorisation(workload, np.array(update.band), update.recursive, update.buffers)

    def mu(self) -> float:
        """The whole run is a Gaussian mechanism with this μ = √Σμᵢ², amplification aside."""
        reach = self.guarantee.reach
        parts = [reach(s.units) * s.releases**0.5 / s.noise_multiplier for s in self.statistics]
        if self.update is not None:
            sensitivity = reach(self.schedule.divisor) * self.factorisation().sensitivity
            parts.append(sensitivity / self.update.noise_multiplier)
        return math.hypot(*parts)

    def stored(self) -> dict[str, Any]:
        """Plain values, as it travels and is stored."""
        flat = asdict(self.guarantee) | asdict(self.schedule)
        flat |= asdict(self.update) if self.update else {}
        stored = {key: flat[key] for key in STORED_KEYS if key in flat}
        if self.guarantee.distributed:
            stored |= {key: flat[key] for key in SHARING_KEYS}
        if self.update and self.update.adaptive:
            stored["adaptive"] = True
        if self.update and self.update.buffers:
            stored["buffers"] = self.update.buffers
        if self.guarantee.choice:
            stored["choice"] = self.guarantee.choice
        if self.statistics:
            stored["statistics"] = list(map(asdict, self.statistics))
        return stored

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "Plan":
        if stored["trust"] != "distributed":
            stored = stored | dict.fromkeys(SHARING_KEYS, 0)

        def part(kind: Any) -> Any:
            given = (f.name for f in fields(kind) if f.name in stored or f.default is MISSING)
            return kind(**{name: stored[name] for name in given})

        return cls(
            guarantee=part(Guarantee),
            schedule=part(PlannedSchedule),
            update=part(UpdateNoise) if "clip" in stored else None,
            statistics=tuple(StatisticNoise(**each) for each in stored.get("statistics", ())),
        )
