"""What a plan guarantees, in plain words, and what users should know before they rely on it."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from fedsim.privacy import gaussian
from fedsim.privacy.clipping import rounding_allowance
from fedsim.privacy.plan import SHARING_KEYS, Guarantee, Plan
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
        "participations": plan.turns.participations,
        "separation": plan.turns.separation,
        **_about_update(plan),
        "statistics": list(map(asdict, plan.statistics)),
        "not_covered": not_covered,
    }


def headline(plan: Plan) -> str:
    guarantee = plan.guarantee
    return (
        f"ε={guarantee.epsilon:g}, δ={guarantee.delta:g} for each {guarantee.unit}, with "
        f"{guarantee.trust} trust and {AMPLIFICATIONS[guarantee.amplification]}"
    )


def replacement_epsilon(plan: Plan) -> float:
    """At the plan's δ, between two tables that differ in one unit's values."""
    if plan.own_releases:
        return plan.guarantee.epsilon
    # Two values can pull in opposite directions, and so lie twice as far apart as one from zero.
    return gaussian.epsilon(1 / (2 * plan.mu()), plan.guarantee.delta)


def spent_by_client(plan: Plan, releases: np.ndarray) -> np.ndarray:
    """Under local trust: each client's ε over its own updates, and all declared statistics."""
    guarantee, epsilons = plan.guarantee, {}
    for count in np.unique(releases).tolist():
        so_far = replace(plan, update=None)
        if count and plan.update is not None:
            turns = replace(plan.turns, steps=count, participations=count)
            update = replace(plan.update, band=plan.update.band[:count])
            so_far = replace(plan, turns=turns, update=update)
        spent = gaussian.epsilon(1 / mu, guarantee.delta) if (mu := so_far.mu()) else 0.0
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
            "what the server sees of a site: its clients' names and sizes, its turns, and whether "
            "its rules let the run pass"
        )
    return [
        *items,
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
        "sum_bound": update.clip * rounding_allowance(plan.turns.divisor),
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
