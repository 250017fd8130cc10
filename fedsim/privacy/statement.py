"""What a plan guarantees, in plain words, and what users should know before they rely on it."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedsim.method.federation import Federation
from fedsim.privacy import gaussian
from fedsim.privacy.clipping import rounding_allowance
from fedsim.privacy.factorisations import factorise
from fedsim.privacy.plan import Plan

SEEDED = "The noise comes from the seed, so this is simulation only: no protection."
AMPLIFICATIONS = {
    "none": "no amplification",
    "poisson": "amplified by secret Poisson sampling",
    "balls_in_bins": "amplified by secret balls-in-bins sampling",
}


def statement(plan: Plan, federation: Federation, diagnostics: list[str]) -> dict[str, Any]:
    """The `privacy` block of summary.json."""
    adjacency = "one row's gradients are replaced by zero"
    if plan.unit == "client":
        adjacency = "one client's contributions are replaced by zero"
    if plan.own_releases:
        adjacency = "one client's data are replaced by any others"
    observer = "anyone who sees the model after each round, but not against the server"
    if plan.trust == "local":
        observer = "the server too, as each client adds its own noise"
    words = (
        f"{headline(plan)}. If {adjacency}, the chance of any outcome of training changes by "
        f"at most a factor of e^{plan.epsilon:g}, plus δ. "
        f"This holds against {observer}."
    )
    replacement = replacement_epsilon(plan)
    if not plan.own_releases:
        words += f" {_about_replacement(plan, replacement)}"
    keys = ("mechanism", "epsilon", "delta", "unit", "trust", "sensitivity", "noise_multiplier")
    more = ("amplification", "noise_source", "clip", "participations", "separation")
    return {
        "guarantee": f"{words} {SEEDED}" if plan.noise_source == "seed" else words,
        **{key: getattr(plan, key) for key in (*keys, *more)},
        "adjacency": adjacency,
        "replacement_epsilon": replacement,
        "sum_bound": plan.clip * rounding_allowance(plan.divisor),
        "bands": len(plan.band),
        "rmse": plan.factorisation().rmse,
        "workload": {"decay": plan.decay, "momentum": plan.momentum},
        "not_covered": [*_not_covered(plan, federation), *diagnostics],
    }


def replacement_epsilon(plan: Plan) -> float:
    """At the plan's δ, between two tables that differ in one unit's values."""
    if plan.own_releases:
        return plan.epsilon
    # Two values can pull in opposite directions, and so lie twice as far apart as one from zero.
    noise = plan.noise_multiplier / (2 * plan.unamplified_sensitivity())
    return gaussian.epsilon(noise, plan.delta)


def _about_replacement(plan: Plan, epsilon: float) -> str:
    unit = "row" if plan.unit == "example" else "client"
    words = (
        f"Between two tables that differ in one {unit}'s values, ε is about {epsilon:.3g} at the "
        "same δ"
    )
    if not plan.secret_cohorts:
        return f"{words}."
    # Two steps, through the table in which that unit is zero.
    delta = plan.delta * (1 + np.exp(min(plan.epsilon, 100)))
    chained = f", and {2 * plan.epsilon:g} at δ={1.01 * delta:.3g} with it" if delta < 0.1 else ""
    return f"{words} without amplification{chained}."


def outside_the_rounds(phases: set[str]) -> list[str]:
    """For `not_covered`: what the clients answered without noise, by the phases that were asked."""
    return [
        f"the clients' answers to '{phase}', which the strategy asks for without noise"
        for phase in sorted(phases - {"score", "export"})
        if not phase.startswith("node.")
    ]


def headline(plan: Plan) -> str:
    return (
        f"ε={plan.epsilon:g}, δ={plan.delta:g} for each {plan.unit}, with {plan.trust} trust and "
        f"{AMPLIFICATIONS[plan.amplification]}"
    )


def spent_by_client(plan: Plan, releases: np.ndarray) -> np.ndarray:
    """Under local trust: each client's ε at the plan's δ, over its own releases."""
    epsilons = {0: 0.0}
    for count in np.unique(releases[releases > 0]).tolist():
        so_far = replace(plan, steps=count, participations=count, band=plan.band[:count])
        sensitivity = so_far.unamplified_sensitivity()
        epsilons[count] = min(
            plan.epsilon, gaussian.epsilon(plan.noise_multiplier / sensitivity, plan.delta)
        )
    return np.array([epsilons[count] for count in releases.tolist()])


def warnings(plan: Plan, federation: Federation, units: int) -> list[str]:
    found = [f"{SEEDED} Use privacy.noise_source=entropy."] * (plan.noise_source == "seed")
    if plan.obstacle:
        found.append(f"The sampling is accounted without amplification, as {plan.obstacle}.")
    if plan.delta * units >= 1:
        found.append(
            f"δ={plan.delta:g} is large for {units:,} {plan.unit}s: publishing one of them whole "
            f"would meet it. Use privacy.delta={10 ** np.floor(np.log10(0.1 / units)):g} or less."
        )
    factors = plan.factorisation()
    workload = factors.workload
    independent = factorise("gaussian", workload, 1).rmse
    if plan.mechanism != "gaussian" and (
        workload.participations == workload.steps or factors.rmse > 0.99 * independent
    ):
        found.append(
            "Correlation can't help much here: it needs rounds between a unit's turns. Use "
            "participation=cyclic with a small per_round and central trust, or privacy=gaussian."
        )
    if (ratio := _noise_to_signal(plan, federation)) > (0.05 if units < 20 else 1):
        found.append(
            f"The noise will swamp the signal: it is {ratio:.2g} times the most that the "
            f"{units:,} {plan.unit}s could move the model, if they all agreed. Use more of them a "
            "round or a larger privacy.epsilon"
            + ", or protect rows with strategy=dp_sgd."
            * (plan.unit == "client")
        )
    return found


def _noise_to_signal(plan: Plan, federation: Federation) -> float:
    """The noise in the iterates, against their movement if all updates were equal and clipped."""
    factors = plan.factorisation()
    adders = plan.divisor if plan.own_releases else federation.population
    streams = adders * plan.rounds / plan.steps if plan.trust == "local" else 1
    noise = plan.noise_multiplier * factors.workload.error(factors.noise)
    path = replace(factors.workload, steps=plan.rounds).apply(np.full(plan.rounds, plan.divisor))
    return float(noise * np.sqrt(streams * federation.model.trainable / np.mean(path**2)))


def _not_covered(plan: Plan, federation: Federation) -> list[str]:
    schema = federation.schema
    items = []
    if not federation.public:
        if schema.columns or any(schema.center):
            items.append("column scales and means, which come from the training rows without noise")
        if any(schema.columns.values()):
            items.append("category levels")
        target = (
            "the classes and their shares" if schema.classes else "the target's mean and variance"
        )
        items += [target, "each node's smallest and largest values, which the server sees"]
    if plan.unit == "example" and schema.classes and not federation.deployed:
        items.append("the choice of any held-out rows, which depends on their classes")
    items += [
        "evaluation scores",
        "client sizes and names, counts of missing cells, and warnings about the data",
        "the checkpoint folder, which holds secrets",
        "tuning: any other run on the same data spends more",
        "timings, and the rounding of floating-point noise",
    ]
    if not plan.secret_cohorts:
        items.append("who took part in each round")
    return items
