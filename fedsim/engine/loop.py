"""The round loop: getting ready for it, each round, its checkpoints, and stopping a blow-up."""

import json
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ConfigRecord

from fedsim.aggregation.private import Private
from fedsim.base.arrays import Arrays
from fedsim.base.errors import Diverged, InputError
from fedsim.config.config import Config
from fedsim.config.migrations import current_state, reading_advice
from fedsim.engine.folder import Checkpoint, History, Progress, RunFolder, extend_trail
from fedsim.engine.private_evaluation import learn_scales
from fedsim.method.declaration import is_built_in
from fedsim.method.federation import Federation
from fedsim.method.own_draws import StrategyDraws
from fedsim.method.strategy import Strategy
from fedsim.privacy.plan import Plan
from fedsim.protocol.messages import Request, from_record, to_record

CHECKPOINT_SECONDS = 2.0  # at least this long between checkpoints,
CHECKPOINT_SHARE = 0.05  # and long enough that they take no more than this share of the time
DIVERGED_LOSS = 1e6  # times a constant model's
DIVERGED_PARAMETER = 1e15  # times the target's scale
FRUITLESS_ROUNDS = 5


def check_divergence(
    parameters: np.ndarray,
    line: dict[str, Any],
    progress: Progress,
    federation: Federation,
    folder: RunFolder,
) -> None:
    """Stops a run that has blown up, before it overwrites its last good checkpoint."""
    schema = federation.schema
    if answered := line.get("clients", 0):
        fruitless = line.get("non_finite") == answered
        progress.fruitless_rounds = progress.fruitless_rounds + 1 if fruitless else 0
    offset = schema.target_mean - schema.target_center
    usual_loss = (schema.target_variance + offset**2) / schema.target_scale**2 or 1
    largest = np.maximum(parameters.max(), -parameters.min())
    if not largest <= DIVERGED_PARAMETER * usual_loss**0.5:
        sign = f"a parameter reached {largest:.3g}"
    elif not line.get("train_loss", 0) <= DIVERGED_LOSS * usual_loss:
        sign = f"the training loss reached {line['train_loss']:.3g}"
    elif progress.fruitless_rounds >= min(FRUITLESS_ROUNDS, federation.rounds) or (
        line.get("non_finite") == federation.population
    ):
        sign = "no client's update is finite"
    else:
        return
    scale = " or data.scale=standard" if federation.scale == "none" else ""
    message = (
        f"Training diverged in round {progress.round}: {sign}. Start a new run with a lower "
        f"strategy.lr{scale}. The last good checkpoint is kept in {folder.secrets}."
    )
    if (rounds := folder.saved_round() or 1) < progress.round:
        message += f" To finish the run from there:\n  {folder.command(rounds)}"
    raise Diverged(message)


def begin(
    strategy: Strategy, plan: Plan | None, saved: Checkpoint, secrets_folder: Path, fresh: bool
) -> Private | None:
    """Puts the plan into force and the clients' state in place. A `fresh` run makes its keys."""
    federation, private = strategy.federation, None
    if not is_built_in(strategy):
        StrategyDraws(federation, saved.progress.round).follow(strategy)
    if plan is not None:
        from fedsim.engine import protection  # it needs SciPy, which is slow to load

        private = protection.enforce(plan, strategy, secrets_folder / "server", fresh)
        if saved.spend:
            private.restore(saved.spend)
    # With or without privacy, a declared statistic has a term for each unit.
    form = strategy.private_form() if strategy.unit == "example" else None
    options = {
        "run": saved.progress.run,
        "plan": json.dumps(plan and plan.stored()),
        "declared": " ".join(each.phase for each in form.statistics) if form else "",
        "rounds": saved.progress.planned or federation.rounds,
        "secrets_folder": str(secrets_folder),
        "fresh": fresh,
        "on_disk": federation.state_on_disk,
    }
    if plan is not None and plan.guarantee.distributed and not federation.deployed:
        options["shares"] = plan.guarantee.sites // (len(federation.bounds) - 1)
    federation.ask(Request("node.begin", rows=saved.clients, options=options))
    if federation.deployed:
        federation.channel.accepted.update(enumerate(saved.progress.accepted, 1))
    return private


class Loop:
    def __init__(
        self, config: Config, folder: RunFolder, plan: Plan | None, started: float
    ) -> None:
        self.config, self.folder = config, folder
        self.strategy, self.federation = config.strategy, config.strategy.federation
        saved = folder.read_checkpoint()
        if saved and saved.progress.fingerprint != self.federation.fingerprint:
            raise InputError(
                f"The data{', or the model in init,' if config.init else ''} have changed since "
                "this run began, so it can't be resumed. "
                f"Put the old files back, or start a new run.{reading_advice(config)}"
            )
        if saved:
            saved.server = current_state(saved.server, self.federation.schema, config)
        first = Progress(self.federation.fingerprint, planned=config.rounds, bytes_received=0)
        self.progress = saved.progress if saved else first
        if self.federation.clock is not None:
            self.federation.clock.now = self.progress.clock
        self._history = History(folder.metrics, self.progress)
        self.checkpoint = saved or Checkpoint(self.progress, {})
        fresh = saved is None and not folder.metrics.exists()
        self.private = begin(self.strategy, plan, self.checkpoint, folder.secrets, fresh)
        self.checkpoint.clients = {}
        if plan is not None:
            learn_scales(config, plan, folder.secrets)
        if saved is None:
            self._take_initial_state()
        self._saved_round = self.progress.round
        # A run that ends at its checkpoint has logged its last round without the scores.
        ends_here = self.progress.round == config.rounds and not folder.finished
        self._rescoring = ends_here and self.progress.unlogged is None
        if self._rescoring:
            self.progress.unlogged = self._history.take_back()
        self._origin = started - self.progress.seconds
        self._next_save = time.perf_counter() + CHECKPOINT_SECONDS

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._origin

    @property
    def has_secret_cohorts(self) -> bool:
        return self.private is not None and self.private.plan.secret_cohorts

    def run(self, watchers: Sequence[Callable[[dict[str, Any]], object]]) -> None:
        """Each watcher is called with each round's line."""
        self._watchers = watchers
        with _deferred_signals() as stop, self._history.opened():
            if self._rescoring:
                self._save()
            self._history.trim()
            if self.progress.unlogged is not None:
                self._record(self.progress.unlogged)
            while self.progress.round < self.config.rounds:
                if self.progress.is_ruined or self.strategy.finished(self.checkpoint.server):
                    break
                line = self._round(self.progress.round + 1)
                if self.federation.deployed:  # the next request makes the nodes' changes final
                    self.progress.unlogged = line
                    self._save()
                self._record(line)
                if stop.is_set():
                    self._save()
                    raise KeyboardInterrupt
                if time.perf_counter() > self._next_save:
                    self._save()
            self._save()

    def _take_initial_state(self) -> None:
        with self._counting_bytes():
            self.checkpoint.server = self.strategy.initial_state()
        self._note_channel()
        self.folder.write_checkpoint(replace(self.checkpoint, spend=self._spend()))

    def _spend(self) -> Arrays:
        return {} if self.private is None else self.private.snapshot()

    def _round(self, number: int) -> dict[str, Any]:
        federation, progress = self.federation, self.progress
        began = time.perf_counter()
        arrays = to_record(self.checkpoint.server)
        grid, before = federation.channel.grid, self.checkpoint.server
        # What was asked before the first round counts with it.
        up, down = (progress.bytes_sent, progress.bytes_received or 0) if number > 1 else (0, 0)
        with self._counting_bytes():
            messages = self.strategy.configure_train(number, arrays, ConfigRecord(), grid)
            replies = federation.aggregator.send(messages)
            arrays, metrics = self.strategy.aggregate_train(number, replies)
        self.checkpoint.server = from_record(arrays)
        self.checkpoint.round_seconds.append(time.perf_counter() - began)

        line: dict[str, Any] = {"round": number, **metrics}
        # Bytes would give away the sizes of secret cohorts.
        if progress.bytes_received is not None and not self.has_secret_cohorts:
            line["bytes_up"] = progress.bytes_sent - up
            line["bytes_down"] = progress.bytes_received - down
        if federation.clock is not None:
            line["clock"] = progress.clock = federation.clock.now
        progress.round = number
        progress.dropped += line.get("dropped", 0)
        progress.non_finite += line.get("non_finite", 0)
        rule, updates = self.config.update_steps.rule, line.get("clients", 0)
        progress.unguarded_rounds += bool(rule and updates and rule.is_mean_of(updates))
        parameters = self.strategy.fitted(self.checkpoint.server)["parameters"]
        if federation.linear:
            extend_trail(progress, parameters)
        try:
            check_divergence(parameters, line, progress, self.federation, self.folder)
        except Diverged:
            if federation.attackers is None or not len(federation.attackers):
                raise
            self.checkpoint.server, progress.is_ruined = before, True
        return line

    def _record(self, line: dict[str, Any]) -> None:
        """Log the latest round, with its scores if they are due."""
        number, every = self.progress.round, self.config.evaluate_every
        if every and (number % every == 0 or number == self.config.rounds):
            line = line | self._evaluate(number)
        self._history.append(line)
        self.progress.unlogged = None
        for watch in self._watchers:
            watch(dict(line))

    def _evaluate(self, number: int) -> dict[str, Any]:
        grid, arrays = self.federation.channel.grid, to_record(self.checkpoint.server)
        scores: dict[str, Any] = {}
        for part in ("validation", "test"):
            if len(self.federation.scorable(part)):
                config = ConfigRecord({"part": part})
                messages = self.strategy.configure_evaluate(number, arrays, config, grid)
                replies = self.federation.aggregator.send(messages)
                means = self.strategy.aggregate_evaluate(number, replies)
                scores |= {f"{part}_{name}": value for name, value in means.items()}
        return scores | self.strategy.probe(self.checkpoint.server, number)

    @contextmanager
    def _counting_bytes(self) -> Iterator[None]:
        channel, progress = self.federation.channel, self.progress
        sent, received = channel.bytes_sent, channel.bytes_received
        yield
        progress.bytes_sent += channel.bytes_sent - sent
        if progress.bytes_received is not None:
            progress.bytes_received += channel.bytes_received - received

    def _note_channel(self) -> None:
        channel = self.federation.channel
        self.progress.accepted = list(channel.accepted.values())
        self.progress.malformed += channel.malformed
        self.progress.unanswered += channel.unanswered
        channel.malformed = channel.unanswered = 0

    def _save(self) -> None:
        began = time.perf_counter()
        self._history.sync()
        self.progress.seconds = self.seconds
        self._note_channel()
        request = Request("node.snapshot", options={"saved_round": self._saved_round})
        rows = {} if self.federation.deployed else self.federation.ask(request).rows
        self.folder.write_checkpoint(replace(self.checkpoint, clients=rows, spend=self._spend()))
        self._saved_round = self.progress.round
        if self.private is not None:
            self.private.mechanism.forget(self._saved_round)
        now = time.perf_counter()
        self._next_save = now + max(CHECKPOINT_SECONDS, (now - began) / CHECKPOINT_SHARE)


@contextmanager
def _deferred_signals() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM lets the round end. A second one stops at once."""
    stop = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return

    def handle(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    before = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
