"""Warnings about a plan that is sound, but unlikely to be what the user wants."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedsim.privacy.factorisations import factorise
from fedsim.privacy.plan import Plan, UpdateNoise
from fedsim.privacy.planning import RunFacts


def warnings(plan: Plan, run: RunFacts) -> Iterator[str]:
    guarantee, units = plan.guarantee, run.units
    if guarantee.obstacle:
        yield f"The sampling is accounted without amplification, as {guarantee.obstacle}."
    if guarantee.delta * units >= 1:
        smaller = 10 ** np.floor(np.log10(0.1 / units))
        yield (
            f"δ={guarantee.delta:g} is large for {units:,} {guarantee.unit}s: publishing one of "
            f"them whole would meet it. Use privacy.delta={smaller:g} or less."
        )
    if plan.update is not None:
        yield from _about_update(plan, plan.update, run)
    elif guarantee.mechanism != "gaussian":
        yield (
            f"strategy={run.method} sends no updates, and its statistics get independent noise, "
            "just as with privacy=gaussian."
        )


def _about_update(plan: Plan, update: UpdateNoise, run: RunFacts) -> Iterator[str]:
    factors = plan.factorisation()
    workload = factors.workload
    independent = factorise("gaussian", workload, 1).rmse
    named = plan.guarantee.mechanism != "gaussian" and not plan.guarantee.choice
    if named and (workload.participations == workload.steps or factors.rmse > 0.99 * independent):
        yield (
            "Correlation can't help much here: it needs rounds between a unit's turns. Use "
            "participation=cyclic with a small per_round and central or distributed trust, or "
            "privacy=gaussian."
        )
    if (ratio := _noise_to_signal(plan, update, run)) > (0.05 if run.units < 20 else 1):
        by_row = ", or protect rows with strategy=dp_sgd" if run.unit == "client" else ""
        yield (
            f"The noise will swamp the signal: it is {ratio:.2g} times the most that the "
            f"{run.units:,} {run.unit}s could move the model, if they all agreed. Use more of them "
            f"a round or a larger privacy.epsilon{by_row}."
        )


def _noise_to_signal(plan: Plan, update: UpdateNoise, run: RunFacts) -> float:
    """The noise in the iterates, against their movement if all updates were equal and clipped."""
    factors, turns = plan.factorisation(), plan.turns
    adders = turns.divisor if plan.own_releases else run.clients
    streams = adders * turns.rounds / turns.steps if plan.guarantee.trust == "local" else 1
    if plan.guarantee.distributed:
        streams = plan.guarantee.sites / plan.guarantee.honest_sites
    noise = update.noise_multiplier * factors.workload.error(factors.noise)
    path = replace(factors.workload, steps=turns.rounds).apply(np.full(turns.rounds, turns.divisor))
    return float(noise * np.sqrt(streams * run.trainable / np.mean(path**2)))
