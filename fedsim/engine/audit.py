"""An attack on the real strategy, client and noise, for a lower bound on ε.

Every client (or row) is a canary. The attacker reads its coordinate in every release, and must tell
it from one whose canary is absent or, under local trust, reversed. Under distributed trust it also
has the colluders' own sums, and attacks the other sites' canaries.
"""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ConfigRecord

from fedsim.base import console, randomness
from fedsim.base.errors import InputError
from fedsim.config.config import Config
from fedsim.engine import private_scores
from fedsim.engine.beginning import begin
from fedsim.engine.canaries import Canaries, canary_config
from fedsim.engine.connecting import connect
from fedsim.engine.folder import Checkpoint, Progress
from fedsim.engine.protection import noise_for, plan_for
from fedsim.engine.wiretap import TappedSender, Wiretap
from fedsim.privacy import attack, statement
from fedsim.privacy.bounds import lower_bounds
from fedsim.privacy.form import SCORES
from fedsim.privacy.plan import Plan
from fedsim.protocol.messages import from_record, to_record
from fedsim.runtimes.local import LocalRuntime

Scores = tuple[np.ndarray, np.ndarray]  # with the canary present, and with it absent or reversed


@dataclass(frozen=True)
class Finding:
    claim: str
    epsilon: float
    lower_bound: float  # by Clopper and Pearson
    gaussian_dp_bound: float | None  # only where the mechanism is a Gaussian one
    trials: int
    passed: bool

    def __str__(self) -> str:
        lines = [
            f"Claimed   {self.claim}",
            f"Measured  ε ≥ {self.lower_bound:.3f} at 95% confidence ({self.trials:,} trials)",
        ]
        if self.gaussian_dp_bound is not None:
            lines.append(
                f"          ε ≥ {self.gaussian_dp_bound:.3f} along the Gaussian mechanism's curve"
            )
        verdict = "No leak beyond the claim was found." if self.passed else "The claim is false."
        return "\n".join([*lines, verdict])


def attack_runs(tree: dict[str, Any], rate: float, trials: int) -> Finding:
    """`rate` is the share of the units that take part in a round."""
    sides: list[list[float]] = [[], []]
    with console.working("Auditing") as tick:
        for attempt in range(trials):
            config = canary_config(tree | {"seed": tree["seed"] * trials + attempt}, rate)
            tap = _tapped_run(config)
            for side, more in zip(sides, _scores(tap, config), strict=True):
                side += more.tolist()
            tick(min(1, min(map(len, sides)) / trials))
            if min(map(len, sides)) >= trials or not (tap.plan.update or tap.took_part.any()):
                break
    trials = min(trials, *map(len, sides))
    if trials < 10:
        raise InputError("Too few canaries had a turn. Raise rounds, or lower the dropout.")
    present, absent = np.array([side[:trials] for side in sides])
    plan, epsilon = tap.plan, tap.plan.guarantee.epsilon
    bound, along_curve = lower_bounds(present, absent, plan.guarantee.delta)
    gaussian_bound = None if plan.secret_cohorts else along_curve
    passed = max(bound, gaussian_bound or 0) <= epsilon
    return Finding(statement.headline(plan), epsilon, bound, gaussian_bound, trials, passed)


def _tapped_run(config: Config) -> Wiretap:
    assert isinstance(config.data, Canaries) and isinstance(config.runtime, LocalRuntime)
    strategy = config.strategy
    federation = strategy.federation = connect(config)
    federation.unit_noise = noise_for(config)
    plan = plan_for(config)
    with tempfile.TemporaryDirectory() as vault:
        begin(strategy, plan, Checkpoint(Progress(""), {}), Path(vault), fresh=True)
        tap = federation.aggregator = Wiretap(federation.aggregator, plan, config.data.signs)
        for node in config.runtime.hosted:
            site = node.client.site
            if hasattr(site.sender, "after_noise"):
                site.sender.after_noise = tap.overhearing(site.sender.after_noise)
            site.sender = TappedSender(site.sender, tap, _rows_before(config, site.first))
        arrays = to_record(strategy.initial_state())
        for round_ in range(1, plan.turns.rounds + 1):
            if plan.statistics and strategy.finished(from_record(arrays)):
                break
            messages = strategy.configure_train(
                round_, arrays, ConfigRecord(), federation.channel.grid
            )
            arrays, _ = strategy.aggregate_train(round_, tap.send(messages))
        if plan.statistics:  # the report may ask for some
            strategy.report(from_record(arrays))
        if plan.bounds(SCORES):
            private_scores.metrics(federation, plan, strategy.fitted(from_record(arrays)))
    return tap


def _rows_before(config: Config, client: int) -> int:
    return int(config.strategy.federation.sizes["train"][:client].sum())


def _scores(tap: Wiretap, config: Config) -> Scores:
    """The releases are independent, so their log-likelihood ratios add up."""
    plan, signs = tap.plan, tap.signs
    own, empty = np.split(tap.evidence, 2)
    first_honest = int(config.strategy.federation.bounds[plan.guarantee.colluders])
    honest = np.arange(len(signs)) >= _rows_before(config, first_honest)
    active = tap.took_part & honest  # a canary that never has a turn would only blunt the attack
    if plan.update is not None:
        seen = np.nan_to_num(tap.updates * tap.direction / plan.update.clip, posinf=0, neginf=0)
        loud, quiet = np.split(seen, 2, axis=1)
        if plan.secret_cohorts:
            rate = plan.turns.divisor / len(signs)
            loud, quiet = (loud * signs)[:, honest], quiet[:, honest]
            return attack.likelihood(plan, loud, rate), attack.likelihood(plan, quiet, rate)
        turns = _public_turns(config, plan, len(signs))
        active = active | (turns.any(axis=0) & honest)
        if plan.own_releases:
            # Each client's noise is correlated over its own releases, so bring those to the front.
            order = np.argsort(~turns, axis=0, kind="stable")[: plan.turns.steps]
            loud, quiet, turns = (np.take_along_axis(a, order, 0) for a in (loud, quiet, turns))
        weight = plan.factorisation().sensitivity / plan.update.noise_multiplier**2
        own = own + weight * attack.matched(plan, loud, turns)
        empty = empty + weight * attack.matched(plan, quiet, turns)
    if plan.own_releases:
        return own[active & (signs > 0)], own[active & (signs < 0)]
    return (own * signs)[active], empty[active]


def _public_turns(config: Config, plan: Plan, canaries: int) -> np.ndarray:
    """Who takes part in which round, if the schedule is public."""
    federation, participation = config.strategy.federation, config.participation
    turns, rounds = np.zeros((plan.turns.rounds, canaries), bool), range(1, plan.turns.rounds + 1)
    if plan.guarantee.unit == "client":
        schedule = participation.schedule(canaries, canaries, federation.rng)
        for round_ in rounds:
            turns[round_ - 1, participation.present(schedule(round_), config.seed, round_)] = True
        return turns
    for client, size in enumerate(federation.sizes["train"].tolist()):
        schedule = participation.schedule(size, canaries, randomness.within(federation.rng, client))
        for round_ in rounds:
            turns[round_ - 1, _rows_before(config, client) + schedule(round_)] = True
    return turns
