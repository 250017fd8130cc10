"""`privacy=auto`: of the plans that a run allows, the one with the least noise in the iterates."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from fedsim.participation import Auto, BallsInBins, Cyclic, CyclicPoisson, Poisson
from fedsim.privacy.facts import RunFacts, why_public
from fedsim.privacy.form import PrivateForm
from fedsim.privacy.plan import Plan
from fedsim.privacy.settings import Privacy

Planner = Callable[[Privacy, PrivateForm, RunFacts], Plan]  # for a mechanism that is named

UNAMPLIFIED = ("gaussian", "band_mf", "blt", "band_inv_mf")  # BSR and BISR are special cases
LEAST_GAIN = 0.005  # for which a later candidate is preferred
BUDGETS = "a site's budget would count no amplification"


def chosen_plan(settings: Privacy, form: PrivateForm, run: RunFacts, plan_with: Planner) -> Plan:
    """It reads only the settings and the public facts of the run, so choosing costs no privacy."""
    if form.clip is None:
        plan = plan_with(replace(settings, mechanism="gaussian"), form, run)
        return _saying(plan, "gaussian, as the method sends only statistics, and no updates.")
    public = why_public(settings, form, run)
    if isinstance(run.participation, Auto) and run.deployed and settings.trust != "central":
        public = public or BUDGETS
    first, *others = _candidates(settings, form, run, plan_with, secret=not public)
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
    settings: Privacy, form: PrivateForm, run: RunFacts, plan_with: Planner, secret: bool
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
    return plan.update.noise_multiplier * factors.workload.error(factors.noise) / plan.turns.divisor


def _saying(plan: Plan, words: str) -> Plan:
    return replace(plan, guarantee=replace(plan.guarantee, choice=f"privacy=auto chose {words}"))
