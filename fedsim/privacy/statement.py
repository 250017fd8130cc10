"""What a plan guarantees, in plain words, and what users should know before they rely on it."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from fedsim.privacy.accounting import gaussian_epsilon
from fedsim.privacy.clipping import rounding_allowance
from fedsim.privacy.factorisations import factorise
from fedsim.privacy.plan import SHARING_KEYS, Guarantee, Plan, UpdateNoise
from fedsim.privacy.planning import RunFacts

REHEARSAL = (
    "No guarantee. This run is a rehearsal: its noise comes from the seed and can be taken off "
    "again, and its scores are exact, so it gives no protection."
)
NOTHING_COVERED = "anything at all, in a rehearsal"
ADAPTIVE = (
    "The clip norm adapts, within this ε: `clip` is its start, and in every round bounds one "
    "vector, which holds a unit's rescaled update and its vote on the next norm."
)
AMPLIFICATIONS = {
    "none": "no amplification",
    "poisson": "amplified by secret Poisson sampling",
    "cyclic_poisson": "amplified by secret cyclic Poisson sampling",
    "balls_in_bins": "amplified by secret balls-in-bins sampling",
}
UPDATE_KEYS = ("clip", "sum_bound", "sensitivity", "noise_multiplier", "bands", "rmse", "workload")


def statement(plan: Plan, not_covered: list[str], run: RunFacts) -> dict[str, Any]:
    """The `privacy` block of summary.json."""
    guarantee = plan.guarantee
    adjacency = "one row's gradients are replaced by zero"
    if guarantee.unit == "client":
        adjacency = "one client's contributions are replaced by zero"
    elif plan.statistics:
        adjacency = "one row's contributions are replaced by zero"
    if plan.own_releases:
        adjacency = "one client's data are replaced by any others"
    observer = "anyone who sees the model after each round, but not against the server"
    if guarantee.trust == "local":
        observer = "the server too, as each client adds its own noise"
    if guarantee.distributed:
        observer = "the server too, if no site helps it, but not against a site"
        if guarantee.colluders:
            observer = f"the server together with up to {guarantee.colluders:,} of the other sites"
    sentences = [
        f"{headline(plan)}. If {adjacency}, the chance of any outcome of training changes by "
        f"at most a factor of e^{guarantee.epsilon:g}, plus δ. This holds against {observer}."
    ]
    if guarantee.distributed:
        sentences += _about_sites(guarantee, run)
    if plan.update and plan.update.adaptive:
        sentences.append(ADAPTIVE)
    replacement = replacement_epsilon(plan)
    if not plan.own_releases:
        sentences.append(_about_replacement(plan, replacement))
    if not plan.protects:
        sentences = [REHEARSAL, f"It measures what a release would cost at {headline(plan)}."]
    if guarantee.choice:
        sentences.append(guarantee.choice)
    unstated = ("obstacle", "choice", *(() if guarantee.distributed else SHARING_KEYS))
    return {
        "kind": "release" if plan.protects else "rehearsal",
        "guarantee": " ".join(sentences),
        **{key: value for key, value in asdict(guarantee).items() if key not in unstated},
        "adjacency": adjacency,
        "replacement_epsilon": replacement,
        "participations": plan.schedule.participations,
        "separation": plan.schedule.separation,
        **_about_update(plan),
        "statistics": list(map(asdict, plan.statistics)),
        "not_covered": not_covered,
    }


def headline(plan: Plan) -> str:
    guarantee = plan.guarantee
    unit = "row" if guarantee.unit == "example" else guarantee.unit
    return (
        f"ε={guarantee.epsilon:g}, δ={guarantee.delta:g} for each {unit}, with "
        f"{guarantee.trust} trust and {AMPLIFICATIONS[guarantee.amplification]}"
    )


def replacement_epsilon(plan: Plan) -> float:
    """At the plan's δ, between two tables that differ in one unit's values."""
    if plan.own_releases:
        return plan.guarantee.epsilon
    # Two values can pull in opposite directions, and so lie twice as far apart as one from zero.
    return gaussian_epsilon(1 / (2 * plan.mu()), plan.guarantee.delta)


def spent_by_client(plan: Plan, releases: np.ndarray) -> np.ndarray:
    """Under local trust: each client's ε over its own updates, and all declared statistics."""
    guarantee, epsilons = plan.guarantee, {}
    for count in np.unique(releases).tolist():
        so_far = replace(plan, update=None)
        if count and plan.update is not None:
            schedule = replace(plan.schedule, steps=count, participations=count)
            update = replace(plan.update, band=plan.update.band[:count])
            so_far = replace(plan, schedule=schedule, update=update)
        spent = gaussian_epsilon(1 / mu, guarantee.delta) if (mu := so_far.mu()) else 0.0
        epsilons[count] = min(guarantee.epsilon, spent)
    return np.array([epsilons[count] for count in releases.tolist()])


def never_covered(plan: Plan, deployed: bool) -> list[str]:
    """What any method's release gives away."""
    items = ["the settings, and the columns' names"]
    if plan.guarantee.unit == "example":
        items.append("the clients' names, and how many rows each trains on and holds out")
    else:
        items.append("how many clients and rows train, and how many are held out")
    if deployed:
        items.append(
            "what the analyst sees of a site: its clients' names and sizes, its turns, and whether "
            "its rules let the run pass"
        )
    return [
        *items,
        "that the rows passed the checks on input, and whatever a refusal quotes of them",
        "tuning: any other run on the same data spends more",
        "timings, and the rounding of floating-point noise",
    ]


def _about_sites(guarantee: Guarantee, run: RunFacts) -> list[str]:
    shares = (
        f"Each of the {guarantee.sites:,} sites adds 1/{guarantee.honest_sites:,} of the variance "
        "that is needed, and all the others must add theirs faithfully. If more sites collude, "
        "less of the noise stays secret, and ε is larger."
    )
    if run.deployed:
        return [
            shares,
            "The server learns the noisy totals, and each site the model. This rests on the masks "
            "that hide each site's sum, whose protocol has had no outside review.",
        ]
    return [
        shares,
        f"This run is a simulation in which each {'client' if run.nodes == 1 else 'node'} is a "
        "site. It has no masks, so the claim against the server is what secure sums would give.",
    ]


def _about_update(plan: Plan) -> dict[str, Any]:
    if (update := plan.update) is None:
        return dict.fromkeys(UPDATE_KEYS)
    return {
        "clip": update.clip,
        "sum_bound": update.clip * rounding_allowance(plan.schedule.divisor),
        "sensitivity": update.sensitivity,
        "noise_multiplier": update.noise_multiplier,
        "bands": len(update.band),
        "rmse": plan.factorisation().rmse,
        "workload": {"decay": update.decay, "momentum": update.momentum},
    }


def _about_replacement(plan: Plan, epsilon: float) -> str:
    guarantee = plan.guarantee
    unit = "row" if guarantee.unit == "example" else "client"
    words = (
        f"Between two tables that differ in one {unit}'s values, ε is about {epsilon:.3g} at the "
        "same δ"
    )
    if not plan.secret_cohorts:
        return f"{words}."
    # Two steps, through the table in which that unit is zero.
    delta = guarantee.delta * (1 + np.exp(min(guarantee.epsilon, 100)))
    chained = f", and {2 * guarantee.epsilon:g} at δ={1.01 * delta:.3g} with it"
    return f"{words} without amplification{chained if delta < 0.1 else ''}."


# -- Warnings about a plan that is sound, but unlikely to be what the user wants.


def plan_warnings(plan: Plan, run: RunFacts) -> Iterator[str]:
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
        yield from _update_warnings(plan, plan.update, run)
    elif guarantee.mechanism != "gaussian":
        yield (
            f"strategy={run.method} sends no updates, and its statistics get independent noise, "
            "just as with privacy=gaussian."
        )


def _update_warnings(plan: Plan, update: UpdateNoise, run: RunFacts) -> Iterator[str]:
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
    factors, schedule = plan.factorisation(), plan.schedule
    adders = schedule.divisor if plan.own_releases else run.clients
    streams = adders * schedule.rounds / schedule.steps if plan.guarantee.trust == "local" else 1
    if plan.guarantee.distributed:
        streams = plan.guarantee.sites / plan.guarantee.honest_sites
    noise = update.noise_multiplier * factors.workload.error(factors.noise)
    path = replace(factors.workload, steps=schedule.rounds).apply(
        np.full(schedule.rounds, schedule.divisor)
    )
    return float(noise * np.sqrt(streams * run.trainable / np.mean(path**2)))
