"""An attack on the real strategy, client and noise, for a lower bound on ε.

Every client (or row) is a canary. The attacker reads its coordinate in every release, and must tell
it from one whose canary is absent or, under local trust, reversed. Under distributed trust it also
has the colluders' own sums, and attacks the other sites' canaries.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ConfigRecord
from scipy import signal, special

from fedsim.aggregation.door import Door
from fedsim.aggregation.private import NoiseByClient
from fedsim.audit.canaries import Canaries, LoudTerms, Wiretap, canary_config
from fedsim.base import console, randomness
from fedsim.base.errors import InputError
from fedsim.config import overrides
from fedsim.config.checking import check
from fedsim.config.config import Config
from fedsim.engine.connecting import connect
from fedsim.engine.folder import Checkpoint, Progress
from fedsim.engine.loop import begin
from fedsim.engine.private_evaluation import noisy_scores
from fedsim.engine.protection import noise_for, plan_for
from fedsim.privacy import statement
from fedsim.privacy.accounting import gaussian_epsilon
from fedsim.privacy.plan import Plan
from fedsim.privacy.settings import SCORES
from fedsim.protocol.messages import from_record, to_record
from fedsim.runtimes.local import LocalRuntime, simulated_data

# -- The best tests for a canary in a run's noisy updates, for an attacker who knows the plan.
#
# Each takes the releases in clips, with a row for each step and a column for each canary.


def matched_filter(plan: Plan, seen: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """The projection on what a canary with those turns would add."""
    expected = _whitened(plan, turns.astype(float))
    lengths = np.maximum(np.linalg.norm(expected, axis=0), 1e-6)
    return (expected * _whitened(plan, seen)).sum(axis=0) / lengths


def likelihood_ratio(plan: Plan, seen: np.ndarray, rate: float) -> np.ndarray:
    """Of a canary whose turns are secret, against none."""
    assert plan.update is not None
    variance, y = plan.update.noise_multiplier**2, _whitened(plan, seen)
    if plan.guarantee.amplification == "poisson":
        return np.logaddexp(np.log1p(-rate), np.log(rate) + (y - 0.5) / variance).sum(axis=0)
    if plan.guarantee.amplification == "cyclic_poisson":
        return _in_some_group(plan, y, rate)
    bins = plan.schedule.separation
    turns = np.arange(plan.schedule.rounds)[:, None] % bins == np.arange(bins)
    means = _whitened(plan, turns.astype(float))
    logits = (means.T @ y - np.square(means).sum(axis=0)[:, None] / 2) / variance
    return special.logsumexp(logits, axis=0)


def _in_some_group(plan: Plan, y: np.ndarray, rate: float) -> np.ndarray:
    """Within a group, each round's coin shows in rows of its own."""
    assert plan.update is not None
    groups, band, steps = plan.schedule.separation, np.array(plan.update.band), len(y)
    shown = signal.fftconvolve(band[:, None], y[::-1], axes=0)[:steps][::-1]
    squares = np.cumsum(plan.factorisation().strategy ** 2)[::-1, None]
    logits = (shown - squares / 2) / plan.update.noise_multiplier**2
    chance = min(groups * rate, 1 - 1e-12)
    coins = np.logaddexp(np.log1p(-chance), np.log(chance) + logits)
    return special.logsumexp([coins[group::groups].sum(axis=0) for group in range(groups)], axis=0)


def _whitened(plan: Plan, series: np.ndarray) -> np.ndarray:
    """C times each column, which makes its noise independent again."""
    column = plan.factorisation().strategy[:, None]
    return signal.fftconvolve(column, series, axes=0)[: len(series)]


# -- From an attack's scores to lower bounds on ε, which hold together at 95% confidence.

RISK = 0.05
SHARES = (0.002, 0.01, 0.05, 0.15, 0.4)  # of one side's trials that a threshold lets through


def lower_bounds(present: np.ndarray, absent: np.ndarray, delta: float) -> tuple[float, float]:
    """The bound from Clopper and Pearson's intervals alone, and the one from Gaussian DP.

    The second is tighter, but assumes that the mechanism's curve is a Gaussian one.
    """
    trials = len(absent)
    ranks = np.array([0, *(int(share * trials) for share in SHARES)])
    risk = RISK / (4 * len(ranks))  # two rates, at each threshold, in two directions
    # A threshold is an order statistic, so the share of its own side above it is Beta-distributed.
    false_rate = np.tile(special.betaincinv(ranks + 1, trials - ranks, 1 - risk), 2)
    hits = np.concatenate(
        [
            (one[:, None] > np.sort(other)[::-1][ranks]).sum(axis=0)
            for one, other in ((present, absent), (-absent, -present))
        ]
    )
    true_rate = np.where(hits, special.betaincinv(np.maximum(hits, 1), trials - hits + 1, risk), 0)
    epsilon = np.log(max(1, ((true_rate - delta) / false_rate).max()))
    mu = (special.ndtri(true_rate) - special.ndtri(false_rate)).max()
    return float(epsilon), gaussian_epsilon(1 / mu, delta) if mu > 0 else 0.0


# -- The runs that are attacked, and each canary's score.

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
    with tempfile.TemporaryDirectory() as secrets_folder:
        begin(strategy, plan, Checkpoint(Progress(""), {}), Path(secrets_folder), fresh=True)
        tap = federation.aggregator = Wiretap(federation, plan, config.data.signs)
        for node in config.runtime.hosted:
            site = node.client.site
            for stage in site.door.stages:
                if isinstance(stage, NoiseByClient):
                    stage.after_noise = tap.overhearing(stage.after_noise)
            site.door = Door(LoudTerms(tap, _rows_before(config, site.first)), *site.door.stages)
        arrays, grid = to_record(strategy.initial_state()), federation.channel.grid
        for round_ in range(1, plan.schedule.rounds + 1):
            if plan.statistics and strategy.finished(from_record(arrays)):
                break
            messages = strategy.configure_train(round_, arrays, ConfigRecord(), grid)
            arrays, _ = strategy.aggregate_train(round_, tap.send(messages))
        if plan.statistics:  # the report may ask for some
            strategy.report(from_record(arrays))
        if plan.bounds(SCORES):
            noisy_scores(federation, plan, strategy.fitted(from_record(arrays)))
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
            rate = plan.schedule.divisor / len(signs)
            loud, quiet = (loud * signs)[:, honest], quiet[:, honest]
            return likelihood_ratio(plan, loud, rate), likelihood_ratio(plan, quiet, rate)
        turns = _public_turns(config, plan, len(signs))
        active = active | (turns.any(axis=0) & honest)
        if plan.own_releases:
            # Each client's noise is correlated over its own releases, so bring those to the front.
            order = np.argsort(~turns, axis=0, kind="stable")[: plan.schedule.steps]
            loud, quiet, turns = (np.take_along_axis(a, order, 0) for a in (loud, quiet, turns))
        weight = plan.factorisation().sensitivity / plan.update.noise_multiplier**2
        own = own + weight * matched_filter(plan, loud, turns)
        empty = empty + weight * matched_filter(plan, quiet, turns)
    if plan.own_releases:
        return own[active & (signs > 0)], own[active & (signs < 0)]
    return (own * signs)[active], empty[active]


def _public_turns(config: Config, plan: Plan, canaries: int) -> np.ndarray:
    """Who takes part in which round, if the schedule is public."""
    federation, participation = config.strategy.federation, config.participation
    turns = np.zeros((plan.schedule.rounds, canaries), bool)
    rounds = range(1, plan.schedule.rounds + 1)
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


# -- `fedsim audit`: from the command's words to the runs that are attacked.

DEFAULTS = {"privacy": "bisr", "privacy.epsilon": 1, "participation": "cyclic", "rounds": 12}
RATE = 1 / 4  # of taking part, unless participation.per_round is given
MOST_PERIOD = 2000


def audit(words: Sequence[str], trials: int = 2000) -> Finding:
    if not 10 <= trials <= 1_000_000:
        raise InputError("--trials must be from 10 to 1,000,000.")
    overrides.refuse_unparsable(words, "audit")
    own = overrides.set_in_own_files(words)
    given = {overrides.parse(word).key_or_group for word in words}
    # As words, the values in the user's own files take the place of the defaults.
    values = {key: own[key] for key in DEFAULTS if own.get(key) and key not in given}
    uses_defaults = "experiment" not in given and "privacy=none" not in words
    given |= values.keys()
    # These have a participation of their own, which the audit should then attack.
    if "privacy=band_mf" in words or "privacy=auto" in words:
        given.add("participation")
    if uses_defaults:
        values = {key: value for key, value in DEFAULTS.items() if key not in given} | values
    tree = overrides.compose([*overrides.as_words(values), *words])
    rate = _rate(check(tree, is_measuring=True))
    if uses_defaults and "rounds" not in given:
        tree["rounds"] = max(tree["rounds"], round(1 / rate))  # so that every canary has a turn
    return attack_runs(tree, rate, trials)


def _rate(config: Config) -> float:
    if config.privacy is None:
        raise InputError("There is no claim to audit. Use, for example, privacy=bisr.")
    if getattr(config.participation, "per_round", None) is None:
        return RATE
    dataset = simulated_data(config)[0]
    by_row = config.strategy.unit == "example"
    units = len(dataset.rows["train"][0]) if by_row else dataset.population
    if (period := config.participation.period(units)) > MOST_PERIOD:
        raise InputError(
            f"An audit can take up to {MOST_PERIOD:,} rounds between turns, not {period:,}."
        )
    return config.participation.mean_size(units) / units
