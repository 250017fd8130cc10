"""The privacy plan: schedule, clip, noise and accounting, fixed together before round 1."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from fedsim.base.errors import InputError
from fedsim.participation import All, BallsInBins, Cyclic, Poisson, Uniform
from fedsim.privacy.clipping import rounding_allowance
from fedsim.privacy.settings import Privacy

if TYPE_CHECKING:
    from fedsim.method.strategy import PrivateForm, Strategy
    from fedsim.privacy.factorisations import Factorisation


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Plain values only, so that it travels and is stored as JSON."""

    mechanism: str
    epsilon: float
    delta: float
    unit: str  # client or example
    trust: str  # central or local
    noise_source: str
    amplification: str
    rounds: int
    # Each stream of noise has so many steps: a round each, or for a client that protects
    # all its data, one for each of its own releases.
    steps: int
    participations: int  # of one unit, at most
    separation: int  # in rounds between them, at least
    clip: float
    divisor: float  # of the noisy sum; it never depends on who answered
    decay: float
    momentum: float
    band: list[float]
    recursive: bool
    sensitivity: float  # in units of clip
    noise_multiplier: float  # the noise is clip · noise_multiplier · (q * z)
    obstacle: str | None  # why amplification was given up

    @property
    def own_releases(self) -> bool:
        return self.trust == "local" and self.unit == "client"

    @property
    def secret_cohorts(self) -> bool:
        return self.amplification != "none"

    def factorisation(self) -> "Factorisation":
        from fedsim.privacy.factorisations import Factorisation, Workload

        separation = 1 if self.own_releases else self.separation
        workload = Workload(self.steps, self.participations, separation, self.decay, self.momentum)
        return Factorisation(workload, np.array(self.band), self.recursive)

    def unamplified_sensitivity(self) -> float:
        """Of all the releases together, in clips, as if everyone knew who took part."""
        return _release_bound(self.own_releases, self.divisor) * self.factorisation().sensitivity


def _release_bound(own_releases: bool, per_round: float) -> float:
    """In clips. Any two data sets of one client can give opposite updates."""
    return (2 if own_releases else 1) * rounding_allowance(per_round)


def make_plan(settings: Privacy, strategy: "Strategy", name: str) -> Plan:
    # Imported here because SciPy is slow to load, and runs without privacy never need it.
    from fedsim.privacy.calibration import Question, calibrate
    from fedsim.privacy.factorisations import MOST_STEPS, Workload

    federation = strategy.federation
    form = _checked_form(settings, strategy, name)
    if federation.rounds > MOST_STEPS:
        raise InputError(f"A private run can have up to {MOST_STEPS:,} rounds. Lower rounds.")
    own_releases = settings.trust == "local" and strategy.unit == "client"
    amplification = "none" if own_releases else _amplification(settings, strategy)
    participations, separation = _limits(strategy, secret=amplification != "none")
    workload = Workload(federation.rounds, participations, separation, form.decay, form.momentum)
    if own_releases:
        workload = replace(workload, steps=participations, separation=1)

    per_round = federation.participation.mean_size(strategy.units)
    answer = calibrate(
        Question(
            mechanism=settings.mechanism,
            workload=workload,
            bands=None if settings.bands == "auto" else settings.bands,
            most_bands=_most_bands(settings, strategy, workload.steps),
            epsilon=settings.epsilon,
            delta=settings.delta,
            amplification=amplification,
            rate=per_round / strategy.units,
        )
    )
    bound = _release_bound(own_releases, per_round)
    return Plan(
        mechanism=settings.mechanism,
        epsilon=settings.epsilon,
        delta=settings.delta,
        unit=strategy.unit,
        trust=settings.trust,
        noise_source=settings.noise_source,
        amplification=answer.amplification,
        rounds=federation.rounds,
        steps=workload.steps,
        participations=participations,
        separation=separation,
        clip=form.clip or 0.0,
        divisor=per_round,
        decay=form.decay,
        momentum=form.momentum,
        band=answer.band,
        recursive=answer.recursive,
        sensitivity=bound * answer.sensitivity,
        noise_multiplier=bound * answer.noise_multiplier,
        obstacle=answer.obstacle,
    )


def _checked_form(settings: Privacy, strategy: "Strategy", name: str) -> "PrivateForm":
    form = strategy.private_form()
    if form is None or strategy.needs_every_client:
        raise InputError(
            f"strategy={name} has no private form. Use fedavg, fedavgm, fedadam, dp_sgd, "
            "clip_sgd or clip21_sgd2m, or privacy=none."
        )
    for hook in ("configure_train", "aggregate_train"):
        owner = next(kind for kind in type(strategy).__mro__ if hook in vars(kind))
        if not owner.__module__.startswith("fedsim."):
            raise InputError(
                f"{owner.__name__}.{hook} could use the replies before they have their noise. "
                "Write the method with `request` and `update`, or use privacy=none."
            )
    if form.clip is None:
        raise InputError("Privacy needs a clip norm. Set one, such as strategy.clip=1.")
    if settings.unit == "example" and strategy.unit == "client":
        raise InputError(
            f"privacy.unit=example would be false for strategy={name}, where one row can move a "
            "client's whole update. Use strategy=dp_sgd, or privacy.unit=client."
        )
    if settings.unit == "client" and strategy.unit == "example":
        raise InputError(
            f"strategy={name} clips each row, so it can't protect whole clients. "
            "Use privacy.unit=example, or strategy=clip_sgd."
        )
    if type(strategy.federation.participation) not in (All, Uniform, Poisson, Cyclic, BallsInBins):
        raise InputError("Privacy can account only for the built-in kinds of participation.")
    strategy.federation.require_no_batch_statistics()
    return form


def _amplification(settings: Privacy, strategy: "Strategy") -> str:
    participation = strategy.federation.participation
    # Whoever watches a real network sees which sites are asked.
    watched = strategy.federation.deployed and strategy.unit == "client"
    if watched or participation.size(strategy.units) == strategy.units:
        return "none"
    if isinstance(participation, Poisson):
        if settings.mechanism != "gaussian":
            raise InputError(
                f"privacy={settings.mechanism} can't account for participation=poisson, where a "
                "unit may return in the very next round. Use participation=balls_in_bins or "
                "cyclic, or privacy=gaussian."
            )
        return "poisson"
    return "balls_in_bins" if isinstance(participation, BallsInBins) else "none"


def _limits(strategy: "Strategy", secret: bool) -> tuple[int, int]:
    """The most participations of any unit, and the least separation between them."""
    federation = strategy.federation
    participation, rounds = federation.participation, federation.rounds
    if not isinstance(participation, Uniform | Poisson):
        period = participation.period(strategy.units)
        return -(-rounds // period), period
    if secret or participation.size(strategy.units) == strategy.units:
        return rounds, 1
    if strategy.unit == "example":
        raise InputError(
            "participation=uniform can't be accounted for over rows. "
            "Use cyclic, balls_in_bins, or poisson with privacy=gaussian."
        )
    # A public schedule is known in advance, so read the limits off it.
    counts, last = np.zeros(strategy.units, int), np.full(strategy.units, -rounds)
    separation = rounds
    for round_ in range(1, rounds + 1):
        cohort = strategy.cohort(round_)
        separation = int((round_ - last[cohort]).min(initial=separation))
        counts[cohort] += 1
        last[cohort] = round_
    return max(1, int(counts.max())), separation


def _most_bands(settings: Privacy, strategy: "Strategy", steps: int) -> int:
    """A stream keeps a vector for each band after the first."""
    streams = strategy.federation.population if settings.trust == "local" else 1
    megabytes = streams * strategy.federation.model.trainable * 8 / 2**20
    most = 1 + int(settings.memory_mb / megabytes)
    if settings.mechanism == "gaussian":
        return 1
    if settings.bands != "auto" and min(settings.bands, steps) > most:
        raise InputError(
            f"privacy.bands={settings.bands} needs {(settings.bands - 1) * megabytes:,.0f} MB for "
            f"the noise. Use at most {most}, or raise privacy.memory_mb."
        )
    return most
