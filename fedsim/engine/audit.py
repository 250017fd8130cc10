"""`fedsim audit`: an attack on the real strategy, client and noise, for a lower bound on ε.

Every client (or row) is a canary whose gradient lies along a coordinate of its own, far above the
clip norm. The attacker reads that coordinate in every release, and must tell it from one whose
canary is absent or, under local trust, reversed.
"""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from flwr.app import ConfigRecord
from scipy import signal, special

from fedsim.base import console, randomness
from fedsim.base.errors import InputError
from fedsim.config import overrides
from fedsim.config.checking import Config, check
from fedsim.data.dataset import partition_and_split
from fedsim.data.partition import Natural
from fedsim.data.source import DataSettings, Source
from fedsim.engine.folder import RunFolder
from fedsim.engine.loop import Loop
from fedsim.method.federation import connect
from fedsim.models.model import ModelSettings
from fedsim.participation import Partial
from fedsim.privacy import statement
from fedsim.privacy.bounds import lower_bounds
from fedsim.privacy.plan import Plan, make_plan
from fedsim.protocol.messages import Arrays, Reply, from_record, to_record
from fedsim.runtimes.local import LocalRuntime

DEFAULTS = {"privacy": "bisr", "privacy.epsilon": 1, "participation": "cyclic", "rounds": 12}
RATE = 1 / 4  # of taking part, unless participation.per_round is given
CANARIES = 200  # in one run, about
MOST_PERIOD = 2000
LOUDNESS = 1e6  # a canary's target, in clip norms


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


@dataclass(kw_only=True)
class Canaries(DataSettings):
    """Canary i has x = e_i and y = signs[i] · height. As many coordinates again have none."""

    signs: np.ndarray
    height: float
    one_site: bool

    def load(self) -> Source:
        count = len(self.signs)
        owners = np.zeros(count, int) if self.one_site else np.arange(count)
        client = pd.Categorical.from_codes(owners, [str(i) for i in range(owners[-1] + 1)])
        return Source(x=np.eye(count, 2 * count), y=self.signs * self.height, client=client)

    def read_new(self, path: Path, columns: dict[str, bool]) -> Source:
        raise InputError("An audit has nothing to predict.")


def audit(words: Sequence[str], trials: int = 2000) -> Finding:
    if not 10 <= trials <= 1_000_000:
        raise InputError("--trials must be from 10 to 1,000,000.")
    given = {word.lstrip("+").partition("=")[0] for word in words}
    defaults = (
        [] if "experiment" in given else [f"{k}={v}" for k, v in DEFAULTS.items() if k not in given]
    )
    if "privacy=none" in words:
        defaults = []
    tree = overrides.compose([*defaults, *words])
    rate = _rate(check(tree))
    if defaults and "rounds" not in given:
        tree["rounds"] = max(tree["rounds"], round(1 / rate))  # so that every canary has a turn
    sides: list[list[float]] = [[], []]
    with console.working("Auditing") as tick:
        for attempt in range(trials):
            config = _canary_config(tree | {"seed": tree["seed"] * trials + attempt}, rate)
            plan, scores = _attack(config)
            for side, more in zip(sides, scores, strict=True):
                side += more.tolist()
            tick(min(1, min(map(len, sides)) / trials))
            if min(map(len, sides)) >= trials:
                break
    trials = min(trials, *map(len, sides))
    if trials < 10:
        raise InputError("Too few canaries had a turn. Raise rounds, or lower the dropout.")
    present, absent = np.array([side[:trials] for side in sides])
    bound, along_curve = lower_bounds(present, absent, plan.delta)
    gaussian_bound = None if plan.secret_cohorts else along_curve
    passed = max(bound, gaussian_bound or 0) <= plan.epsilon
    return Finding(statement.headline(plan), plan.epsilon, bound, gaussian_bound, trials, passed)


def _rate(config: Config) -> float:
    if config.privacy is None:
        raise InputError("There is no claim to audit. Use, for example, privacy=bisr.")
    if getattr(config.participation, "per_round", None) is None:
        return RATE
    dataset = partition_and_split(config.data.load(), config.data, config.partition, config.seed)
    units = (
        len(dataset.rows["train"][0]) if config.strategy.unit == "example" else dataset.population
    )
    if (period := config.participation.period(units)) > MOST_PERIOD:
        raise InputError(
            f"An audit can take up to {MOST_PERIOD:,} rounds between turns, not {period:,}."
        )
    return config.participation.mean_size(units) / units


def _canary_config(tree: dict[str, Any], rate: float) -> Config:
    """The user's method, mechanism, rounds and rate of taking part, on canaries."""
    config = check(tree)
    assert config.privacy is not None
    per_round = max(1, round(CANARIES * rate))
    count = round(per_round / rate)
    form, by_row = config.strategy.private_form(), config.strategy.unit == "example"
    if isinstance(config.participation, Partial):
        config.participation = replace(config.participation, per_round=per_round)
    config.data = Canaries(
        signs=np.resize([1.0, -1.0], count),
        height=LOUDNESS * ((form and form.clip) or 1.0),
        one_site=by_row,
        split="rows",
        split_seed=0,
        test_fraction=0,
        validation_fraction=0,
        scale="none",
        public={},
    )
    config.partition = Natural()
    config.model = ModelSettings(
        "torch.nn.Linear", {"in_features": 2 * count, "out_features": 1, "bias": False}
    )
    # The server is the attacker under local trust, and sees each client's own reply.
    nodes = count if config.privacy.trust == "local" and not by_row else 1
    config.runtime = LocalRuntime(nodes=nodes, state_mb=getattr(config.runtime, "state_mb", 256))
    return config


def _attack(config: Config) -> tuple[Plan, tuple[np.ndarray, np.ndarray]]:
    """Scores with the canary present, and with it absent or reversed."""
    assert config.privacy is not None and isinstance(config.data, Canaries)
    strategy, signs = config.strategy, config.data.signs
    strategy.federation = connect(config)
    plan = make_plan(config.privacy, strategy, config.strategy_name)
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder.create(scratch, "audit", {})
        seen = _observe(Loop(config, folder, plan, time.perf_counter()), plan, len(signs))
    seen = np.nan_to_num(seen * _direction(config, plan) / plan.clip, posinf=0, neginf=0)
    turns = _public_turns(config, plan, len(signs))
    active = turns.any(axis=0)  # a canary that never has a turn would only blunt the attack
    if plan.own_releases:
        # Each client's noise is correlated over its own releases, so bring those to the front.
        order = np.argsort(~turns, axis=0, kind="stable")[: plan.steps]
        seen, turns = (np.take_along_axis(a, order, 0) for a in (seen[:, : len(signs)], turns))
        scores = _matched(plan, seen, turns)
        return plan, (scores[active & (signs > 0)], scores[active & (signs < 0)])
    own, empty = seen[:, : len(signs)] * signs, seen[:, len(signs) :]
    if plan.secret_cohorts:
        rate = plan.divisor / len(signs)
        return plan, (_likelihood(plan, own, rate), _likelihood(plan, empty, rate))
    return plan, (_matched(plan, own, turns)[active], _matched(plan, empty, turns)[active])


def _direction(config: Config, plan: Plan) -> float:
    """1 if the method's updates are steps, and −1 if they are gradients."""
    strategy = config.strategy
    start = strategy.initial_state()
    push = Reply({"update": np.ones_like(start["parameters"]), "weight": plan.divisor})
    calm = Reply({"update": np.zeros_like(start["parameters"]), "weight": plan.divisor})
    pushed, left = (
        strategy.fitted(type(strategy).update(strategy, start, r)) for r in (push, calm)
    )
    return float(np.sign((pushed["parameters"] - left["parameters"]).sum()))


def _observe(loop: Loop, plan: Plan, canaries: int) -> np.ndarray:
    """Each round's release: the sum that the strategy is given, or each client's own reply."""
    strategy, channel = loop.strategy, loop.federation.channel
    seen = np.zeros((plan.rounds, 2 * canaries))
    update = strategy.update

    def watched(state: Arrays, reply: Reply) -> Arrays:
        if not plan.own_releases:
            seen[round_ - 1] = reply["update"]
        return update(state, reply)

    strategy.update = watched  # type: ignore[method-assign]
    arrays = to_record(loop.checkpoint.server)
    for round_ in range(1, plan.rounds + 1):
        replies = list(
            channel.send(strategy.configure_train(round_, arrays, ConfigRecord(), channel.grid))
        )
        for reply in replies if plan.own_releases else ():
            client = reply.metadata.src_node_id - 1
            seen[round_ - 1, client] = from_record(reply.content.array_records["arrays"])["update"][
                client
            ]
        arrays, _ = strategy.aggregate_train(round_, replies)
    return seen


def _public_turns(config: Config, plan: Plan, canaries: int) -> np.ndarray:
    """Who takes part in which round, if the schedule is public."""
    keyed, by_row = config.strategy.federation.rng, plan.unit == "example"
    schedule = config.participation.schedule(
        canaries, canaries, randomness.within(keyed, 0) if by_row else keyed
    )
    turns = np.zeros((plan.rounds, canaries), bool)
    for round_ in range(1, plan.rounds + 1):
        cohort = schedule(round_)
        turns[
            round_ - 1,
            cohort if by_row else config.participation.present(cohort, config.seed, round_),
        ] = True
    return turns


def _whitened(plan: Plan, series: np.ndarray) -> np.ndarray:
    """C times each column, which makes its noise independent again."""
    column = plan.factorisation().strategy[:, None]
    return signal.fftconvolve(column, series, axes=0)[: len(series)]


def _matched(plan: Plan, seen: np.ndarray, turns: np.ndarray) -> np.ndarray:
    """The projection on what a canary with those turns would add."""
    expected = _whitened(plan, turns.astype(float))
    return (expected * _whitened(plan, seen)).sum(axis=0) / np.maximum(
        np.linalg.norm(expected, axis=0), 1e-6
    )


def _likelihood(plan: Plan, seen: np.ndarray, rate: float) -> np.ndarray:
    """Of a canary whose turns are secret, against none."""
    variance, y = plan.noise_multiplier**2, _whitened(plan, seen)
    if plan.amplification == "poisson":
        return np.logaddexp(np.log1p(-rate), np.log(rate) + (y - 0.5) / variance).sum(axis=0)
    turns = np.arange(plan.rounds)[:, None] % plan.separation == np.arange(plan.separation)
    means = _whitened(plan, turns.astype(float))
    logits = (means.T @ y - np.square(means).sum(axis=0)[:, None] / 2) / variance
    return special.logsumexp(logits, axis=0)
