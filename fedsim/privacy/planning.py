"""Making the plan from a method's private form and the public facts of a run."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fedsim.base.errors import InputError
from fedsim.participation import (
    All,
    Auto,
    BallsInBins,
    Cyclic,
    CyclicPoisson,
    Participation,
    Poisson,
    Schedule,
    Uniform,
)
from fedsim.privacy.accounting import gaussian_sigma
from fedsim.privacy.calibration import Calibration, Question, calibrate
from fedsim.privacy.factorisations import BANDED, MOST_BUFFERS, MOST_STEPS, Workload
from fedsim.privacy.plan import Guarantee, Plan, PlannedSchedule, StatisticNoise, UpdateNoise
from fedsim.privacy.settings import TRAIN, UPDATE, Privacy, PrivateForm, Statistic

# -- The public facts of a run, from which its plan is made.


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    method: str  # its name
    unit: str
    units: int
    clients: int
    trainable: int  # parameters
    rounds: int
    participation: Participation
    cohort: Schedule  # the public one
    deployed: bool
    nodes: int
    evaluation: tuple[Statistic, ...]  # what fedsim itself asks of every unit: scales and scores

    @property
    def sites(self) -> int:
        """A simulation on one node takes each client for a site."""
        return self.clients if self.nodes == 1 and not self.deployed else self.nodes

    @property
    def method_share(self) -> float:
        """Of the budget. The shares in the method's form are shares of this."""
        return 1 - sum(each.share for each in self.evaluation)

    @property
    def per_round(self) -> float:
        return self.participation.mean_size(self.units)


def why_public(settings: Privacy, form: PrivateForm, run: RunFacts) -> str | None:
    """Why no kind of sampling can amplify the run's privacy, if none can."""
    if run.participation.size(run.units) == run.units:
        return f"every {run.unit} takes part in every round"
    # Rows are sampled at their own site, each apart from all others.
    if run.unit == "client" and settings.trust != "central":
        return "the server picks the clients, and isn't trusted"
    if run.unit == "client" and run.deployed:
        return "whoever watches the network sees which sites are asked"
    return "the method declares statistics" if form.statistics else None


# -- `privacy=auto`: of the plans that a run allows, the one with the least noise in the iterates.

UNAMPLIFIED = ("gaussian", "band_mf", "blt", "band_inv_mf")  # BSR and BISR are special cases
LEAST_GAIN = 0.005  # for which a later candidate is preferred
BUDGETS = "a site's budget would count no amplification"


def chosen_plan(settings: Privacy, form: PrivateForm, run: RunFacts) -> Plan:
    """It reads only the settings and the public facts of the run, so choosing costs no privacy."""
    if form.clip is None:
        plan = plan_with(replace(settings, mechanism="gaussian"), form, run)
        return _saying(plan, "gaussian, as the method sends only statistics, and no updates.")
    public = why_public(settings, form, run)
    if isinstance(run.participation, Auto) and run.deployed and settings.trust != "central":
        public = public or BUDGETS
    first, *others = _candidates(settings, form, run, secret=not public)
    best = first
    for plan in others:
        if _error(plan) < (1 - LEAST_GAIN) * _error(best):
            best = plan
    assert best.update is not None
    bands = len(best.update.band)
    if bands == 1:
        best = replace(best, guarantee=replace(best.guarantee, mechanism="gaussian"))
    words = "gaussian" if bands == 1 else f"{best.guarantee.mechanism} with {bands:,} bands"
    if isinstance(run.participation, Auto):
        sampling = best.guarantee.amplification if best.secret_cohorts else "cyclic"
        words += f" and {sampling} sampling"
    if best is first:
        words += ", as nothing that the participation and privacy.memory_mb allow has less noise."
    else:
        words += (
            f", which leaves {1 - _error(best) / _error(first):.0%} less noise in the model than "
            "unamplified independent noise: the least that the participation and "
            "privacy.memory_mb allow."
        )
    return _saying(best, words + (f" Sampling amplifies nothing, as {public}." if public else ""))


def _candidates(
    settings: Privacy, form: PrivateForm, run: RunFacts, secret: bool
) -> Iterator[Plan]:
    def plan(mechanism: str, kind: type | None = None) -> Plan:
        # A stand-in has the same keys. Its plan must hold for the draws that the run will make.
        chosen = run.participation
        facts = replace(run, participation=kind(**vars(chosen)) if kind else chosen)
        return plan_with(replace(settings, mechanism=mechanism), form, facts)  # type: ignore[arg-type]

    kind = type(run.participation)
    # Whatever the method declares, the plan takes a unit to be in any round that it could be in.
    if kind is Poisson and not why_public(settings, PrivateForm(), run):
        yield plan("gaussian")
        return
    if secret and kind is CyclicPoisson:
        # `bisr` can't be amplified so, and with one band it is independent noise.
        yield plan_with(replace(settings, mechanism="bisr", bands=1), form, run)
        yield from map(plan, UNAMPLIFIED[1:])
        return
    for mechanism in UNAMPLIFIED:
        yield plan(mechanism, Cyclic if kind is BallsInBins else None)
    if secret and kind in (Auto, BallsInBins):
        amplified = plan("band_mf", CyclicPoisson) if kind is Auto else plan("bisr")
        if amplified.secret_cohorts:
            yield amplified


def _error(plan: Plan) -> float:
    assert plan.update is not None
    factors = plan.factorisation()
    return (
        plan.update.noise_multiplier * factors.workload.error(factors.noise) / plan.schedule.divisor
    )


def _saying(plan: Plan, words: str) -> Plan:
    return replace(plan, guarantee=replace(plan.guarantee, choice=f"privacy=auto chose {words}"))


# -- The plan of a named mechanism.

SEVERAL_STATISTICS = "the method declares statistics, which compose exactly only without it"
ACCOUNTABLE = (All, Uniform, Poisson, Cyclic, CyclicPoisson, BallsInBins, Auto)


def make_plan(settings: Privacy, form: PrivateForm, run: RunFacts) -> Plan:
    if settings.mechanism != "auto":
        return plan_with(settings, form, run)
    return chosen_plan(settings, form, run)


def plan_with(settings: Privacy, form: PrivateForm, run: RunFacts) -> Plan:
    """For a mechanism that is named."""
    _check(settings, form, run)
    guarantee = _guarantee(settings, run)
    if guarantee.distributed:
        _check_sites(settings.colluders, form, run)
    amplification = _amplification(settings, run)
    participations, separation = _limits(run, secret=amplification != "none")
    schedule = PlannedSchedule(
        rounds=run.rounds,
        steps=participations if guarantee.own_releases else run.rounds,
        participations=participations,
        separation=separation,
        divisor=run.per_round,
    )
    if form.statistics and amplification != "none":
        amplification, guarantee = "none", replace(guarantee, obstacle=SEVERAL_STATISTICS)
    if amplification == "cyclic_poisson" and settings.mechanism not in BANDED:
        obstacle: str | None = "only privacy=band_mf and bsr keep a unit's turns apart"
        amplification, guarantee = "none", replace(guarantee, obstacle=obstacle)
    update = None
    if form.clip is not None:
        separation = 1 if guarantee.own_releases else separation
        workload = Workload(schedule.steps, participations, separation, form.decay, form.momentum)
        found = _calibrated(settings, run, workload, amplification)
        obstacle = guarantee.obstacle or found.obstacle
        guarantee = replace(guarantee, amplification=found.amplification, obstacle=obstacle)
        if amplification == "cyclic_poisson" and found.amplification != "none":
            groups = len(found.band)
            schedule = replace(schedule, participations=-(-run.rounds // groups), separation=groups)
        reach = guarantee.reach(schedule.divisor)
        update = UpdateNoise(
            clip=form.clip,
            decay=form.decay,
            momentum=form.momentum,
            adaptive=form.adaptive,
            band=found.band,
            recursive=found.recursive,
            buffers=found.buffers or (),
            sensitivity=reach * found.sensitivity,
            noise_multiplier=reach * found.noise_multiplier / math.sqrt(form.update_share),
        )
    own = [replace(each, share=each.share * run.method_share) for each in form.statistics]
    statistics = tuple(_noise_for(each, guarantee, run.units) for each in (*own, *run.evaluation))
    return Plan(guarantee=guarantee, schedule=schedule, update=update, statistics=statistics)


def unit_noise(settings: Privacy, run: RunFacts) -> float:
    """All the noise in a sum over every unit, with a bound of 1 and the method's whole share."""
    guarantee = _guarantee(settings, run)
    whole = _noise_for(Statistic("", "", 1, run.method_share), guarantee, run.units)
    return whole.noise_multiplier * guarantee.excess(run.clients)


def _guarantee(settings: Privacy, run: RunFacts) -> Guarantee:
    if run.method_share <= 0:
        raise InputError("privacy.scale_share and privacy.score_share leave nothing. Lower them.")
    guarantee = Guarantee(
        **{key: getattr(settings, key) for key in ("mechanism", "epsilon", "delta", "trust")},
        unit=run.unit,
        noise_source=settings.noise_source,
        amplification="none",
        obstacle=None,
    )
    if guarantee.distributed:
        _check_sites(settings.colluders, PrivateForm(), run)
        return replace(guarantee, sites=run.sites, colluders=settings.colluders)
    return guarantee


def _noise_for(statistic: Statistic, guarantee: Guarantee, units: int) -> StatisticNoise:
    sigma = gaussian_sigma(guarantee.epsilon, guarantee.delta)
    spread = math.sqrt(statistic.releases / statistic.share)
    return StatisticNoise(
        phase=statistic.phase,
        name=statistic.name,
        bound=float(statistic.bound),
        releases=int(statistic.releases),
        units=units,
        noise_multiplier=guarantee.reach(units) * sigma * spread,
    )


def _calibrated(
    settings: Privacy, run: RunFacts, workload: Workload, amplification: str
) -> Calibration:
    return calibrate(
        Question(
            mechanism=settings.mechanism,
            workload=workload,
            bands=None if settings.bands == "auto" else settings.bands,
            most_bands=_most_bands(settings, run, workload.steps),
            epsilon=settings.epsilon,
            delta=settings.delta,
            amplification=amplification,
            rate=run.per_round / run.units,
            evaluation_share=1 - run.method_share,
        )
    )


def _check(settings: Privacy, form: PrivateForm, run: RunFacts) -> None:
    if form.clip is None and not form.statistics:
        raise InputError("Privacy needs a clip norm. Set one, such as strategy.clip=1.")
    if form.clip is not None and not 0 < form.clip < math.inf:
        raise InputError(f"The private form's clip must be a positive number, not {form.clip}.")
    if settings.unit == "example" and run.unit == "client":
        raise InputError(
            f"privacy.unit=example would be false for strategy={run.method}, where one row can "
            "move a client's whole update. Use strategy=dp_sgd, or privacy.unit=client."
        )
    if settings.unit == "client" and run.unit == "example":
        raise InputError(
            f"strategy={run.method} clips each row, so it can't protect whole clients. "
            "Use privacy.unit=example, or strategy=clip_sgd."
        )
    if type(run.participation) not in ACCOUNTABLE:
        raise InputError("Privacy can account only for the built-in kinds of participation.")
    if run.rounds > MOST_STEPS:
        raise InputError(f"A private run can have up to {MOST_STEPS:,} rounds. Lower rounds.")
    _check_statistics(form)


def _check_sites(colluders: int, form: PrivateForm, run: RunFacts) -> None:
    if run.sites < colluders + 2:
        fewer = "lower privacy.colluders, " if colluders and run.sites > 1 else ""
        raise InputError(
            f"privacy.trust=distributed with privacy.colluders={colluders} needs "
            f"{colluders + 2} sites or more, and this run has {run.sites}. Add sites, {fewer}or "
            "use privacy.trust=local. In a simulation each node is a site, or with "
            "runtime.nodes=1 each client."
        )
    if run.participation.dropout:
        raise InputError(
            "privacy.trust=distributed needs every site's share of the noise in every round. "
            "Use participation.dropout=0."
        )
    in_turns = run.participation.size(run.units) != run.units
    if in_turns and any(each.phase == TRAIN for each in form.statistics):
        raise InputError(
            f"strategy={run.method} declares a statistic in `{TRAIN}`. Under distributed trust, a "
            f"site with no {run.unit} in a round wouldn't know its shape, and couldn't add its "
            "share of the noise. Use participation=all."
        )


def _check_statistics(form: PrivateForm) -> None:
    declared = set() if form.clip is None else {(TRAIN, UPDATE)}
    for each in form.statistics:
        whole = isinstance(each.releases, int | np.integer) and 1 <= each.releases <= MOST_STEPS
        if not (0 < each.bound < math.inf and 0 < each.share <= 1 and whole):
            raise InputError(
                f"{each} needs a positive bound, a share above 0 and at most 1, and from 1 to "
                f"{MOST_STEPS:,} releases."
            )
        if not (each.phase.isidentifier() and each.name.isidentifier()):
            raise InputError(f"{each} needs a phase and a name of letters, digits and underscores.")
        if (each.phase, each.name) in declared:
            raise InputError(f"The private form bounds '{each.name}' in '{each.phase}' twice.")
        declared.add((each.phase, each.name))
    if form.update_share < (-1e-12 if form.clip is None else 1e-12):
        limit = "at most 1" if form.clip is None else "less than 1, as the updates get the rest"
        raise InputError(
            f"The statistics' shares add up to {1 - form.update_share:g}, but must be {limit}."
        )


def _amplification(settings: Privacy, run: RunFacts) -> str:
    participation = run.participation
    if why_public(settings, PrivateForm(), run):
        return "none"
    if isinstance(participation, CyclicPoisson):
        return "cyclic_poisson"
    if isinstance(participation, Poisson):
        if settings.mechanism != "gaussian":
            raise InputError(
                f"privacy={settings.mechanism} can't account for participation=poisson, where a "
                "unit may return in the very next round. Use participation=balls_in_bins or "
                "cyclic, privacy=band_mf with participation=cyclic_poisson, or privacy=gaussian."
            )
        return "poisson"
    return "balls_in_bins" if isinstance(participation, BallsInBins) else "none"


def _limits(run: RunFacts, secret: bool) -> tuple[int, int]:
    """The most participations of any unit, and the least separation between them."""
    participation, rounds = run.participation, run.rounds
    if not isinstance(participation, Uniform | Poisson):
        period = participation.period(run.units)
        return -(-rounds // period), period
    if secret or participation.size(run.units) == run.units:
        return rounds, 1
    if run.unit == "example":
        raise InputError(
            "participation=uniform can't be accounted for over rows. "
            "Use cyclic, balls_in_bins, or poisson with privacy=gaussian."
        )
    # A public schedule is known in advance, so read the limits off it.
    counts, last = np.zeros(run.units, int), np.full(run.units, -rounds)
    separation = rounds
    for round_ in range(1, rounds + 1):
        cohort = run.cohort(round_)
        separation = int((round_ - last[cohort]).min(initial=separation))
        counts[cohort] += 1
        last[cohort] = round_
    return max(1, int(counts.max())), separation


def _most_bands(settings: Privacy, run: RunFacts, steps: int) -> int:
    """A stream keeps a vector for each band after the first."""
    streams = {"central": 1, "distributed": run.nodes, "local": run.clients}[settings.trust]
    megabytes = streams * run.trainable * 8 / 2**20
    most = 1 + int(settings.memory_mb / megabytes)
    if settings.mechanism == "gaussian":
        return 1
    widest = min(steps, MOST_BUFFERS + 1) if settings.mechanism == "blt" else steps
    if settings.bands != "auto" and min(settings.bands, widest) > most:
        raise InputError(
            f"privacy.bands={settings.bands} needs {(settings.bands - 1) * megabytes:,.0f} MB for "
            f"the noise. Use at most {most}, or raise privacy.memory_mb."
        )
    return most
