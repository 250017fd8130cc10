"""One experiment, from its config to its finished run folder."""

import shlex
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedsim import console
from fedsim.board import board, require_tensorboard
from fedsim.config import Config, check, load_config
from fedsim.errors import InputError
from fedsim.federation import connect
from fedsim.folder import RunFolder, refuse_used
from fedsim.loop import Loop
from fedsim.overrides import parse_values
from fedsim.privacy.plan import Plan, make_plan
from fedsim.privacy.storage import PATIENCE_KEYS, store_plan, stored_plan
from fedsim.results import Run
from fedsim.runtimes.runtime import NodeLost
from fedsim.state import refuse_without_room
from fedsim.summary import write_results

RECOVERIES = 3  # from the death of a node, before the run gives up


def run(overrides: Sequence[str] = ()) -> Run:
    """Run one experiment. `overrides` are the KEY=VALUE words of `fedsim run`."""
    return start(load_config(shlex.split(overrides) if isinstance(overrides, str) else overrides))


def start(config: Config) -> Run:
    started = time.perf_counter()
    if config.out is not None:
        refuse_used(Path(config.out).expanduser())
    with config.runtime.session():
        plan = prepare(config)
        if (federation := config.strategy.federation).state_on_disk:
            refuse_without_room(
                federation.state_bytes, Path(config.out or "runs").expanduser().absolute()
            )
        folder = RunFolder.create(config.out, config.strategy_name, config.tree)
        with folder.locked():
            return _finish(config, folder, plan, started)


def resume(path: str | Path, overrides: Sequence[str] = ()) -> Run:
    """Continue a run from its last checkpoint, perhaps for more rounds or on another device."""
    started = time.perf_counter()
    folder = RunFolder.open(path)
    with folder.locked():
        stored = folder.read_config()
        config = check(_changed(stored, overrides))
        if config.rounds < stored["rounds"]:
            raise InputError(f"This run was set up for {stored['rounds']} rounds. Give no fewer.")
        if folder.summary.exists() and config.rounds == stored["rounds"]:
            console.say(f"{folder.path} has already finished. To go on, give a larger rounds=.")
            return Run(folder.path)
        if config.rounds > stored["rounds"] and not config.strategy.extendable:
            raise InputError(
                f"strategy={config.strategy_name} plans its rounds from the start, so it can't be "
                "extended. Start a new run with more rounds."
            )
        if not config.strategy.resumable:
            raise InputError(
                f"strategy={config.strategy_name} can't be resumed, as it keeps its state to "
                "itself. Start the run again."
            )
        config.runtime.recall(folder.secrets)
        with config.runtime.session():
            plan = prepare(config, stored_plan(config, folder))
            return _finish(config, folder, plan, started)


def _changed(stored: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    patience = {f"runtime.{key}": key for key in PATIENCE_KEYS if key in stored.get("runtime", ())}
    values = parse_values(overrides, allowed=("rounds", "device", *patience))
    runtime = {key: values.pop(word) for word, key in patience.items() if word in values}
    if "device" in values and "device" in stored.get("data", ()):  # where text is encoded
        values["data"] = stored["data"] | {"device": values["device"]}
    return stored | values | ({"runtime": stored["runtime"] | runtime} if runtime else {})


def prepare(config: Config, plan: Plan | None = None) -> Plan | None:
    """All that comes before round 1, and can refuse the run."""
    if config.tensorboard:
        require_tensorboard()
    strategy = config.strategy
    federation = strategy.federation = connect(config)
    console.show_data(federation)
    config.participation.size(strategy.units)
    strategy.check()
    if config.privacy is None:
        return None
    from fedsim.privacy import statement

    plan = plan or make_plan(config.privacy, strategy, config.strategy_name)
    console.say(f"Privacy  {statement.headline(plan)}")
    for message in statement.warnings(plan, federation, strategy.units):
        federation.warnings.append(message)
        console.warn(message)
    return plan


def _finish(config: Config, folder: RunFolder, plan: Plan | None, started: float) -> Run:
    for _ in range(RECOVERIES if config.strategy.resumable else 0):
        try:
            return _attempt(config, folder, plan, started)
        except NodeLost as error:
            console.warn(f"{error} Going on from the last checkpoint, with new nodes.")
        started = time.perf_counter()
        config = replace(check(config.tree), runtime=config.runtime)
        prepare(config, plan)
    return _attempt(config, folder, plan, started)


def _attempt(config: Config, folder: RunFolder, plan: Plan | None, started: float) -> Run:
    try:
        if plan is not None and not folder.plan.exists():
            store_plan(plan, config, folder)
        loop = Loop(config, folder, plan, started)
        # A run that is being extended must no longer look finished.
        folder.summary.unlink(missing_ok=True)
        folder.write_config(config.tree)
        watchers = [console.progress_bar(config.strategy_name, loop.progress.round, config.rounds)]
        watchers += [board(folder, loop.progress.metrics_bytes)] if config.tensorboard else []
        with ExitStack() as stack:
            loop.run([stack.enter_context(watcher) for watcher in watchers])
        warned = list(loop.federation.warnings)
        summary, shown = write_results(loop)
    except KeyboardInterrupt:
        command = shlex.join(["fedsim", "resume", str(folder.path)])
        console.say(
            f"Stopped. Continue with:\n  {command}" if config.strategy.resumable else "Stopped."
        )
        raise
    console.show_summary(summary, shown, folder.path, already_warned=warned)
    return Run(folder.path)
