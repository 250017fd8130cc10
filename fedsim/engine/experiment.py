"""An experiment, from its config to its finished run folder, alone or in a sweep."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
import pandas as pd
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from fedsim.base import console
from fedsim.base.errors import InputError, NodeLost, RunError, explained, explanation
from fedsim.config import implied, overrides, written_words
from fedsim.config.checking import check, load_config
from fedsim.config.config import Config
from fedsim.config.overrides import with_stated_groups
from fedsim.engine import frames, resuming
from fedsim.engine.connecting import connect
from fedsim.engine.display import require_tensorboard, show_data, show_summary, tensorboard_writer
from fedsim.engine.folder import RunFolder, new_path, refuse_used
from fedsim.engine.loop import Loop
from fedsim.engine.results import Run
from fedsim.engine.resuming import store_plan, stored_plan
from fedsim.engine.summary import write_results
from fedsim.engine.training_checks import check_training
from fedsim.privacy.plan import Plan
from fedsim.protocol.state import refuse_without_room

# -- One experiment, from its config to its finished run folder.

OnRound = Callable[[dict[str, Any]], object]
RECOVERIES = 3  # from the death of a node, before the run gives up


@explained()
def run(
    overrides: Sequence[str] = (), data: pd.DataFrame | None = None, on_round: OnRound | None = None
) -> Run:
    """Run one experiment, and give its finished `Run`.

    Args:
        overrides: The KEY=VALUE words of `fedsim run`, as a list or as one string.
        data: A table to train on, in place of `data=csv data.path=FILE`. No copy is stored.
        on_round: Called after each round with a dict, which is its line in metrics.jsonl.

    Raises:
        InputError: For bad data or a bad config, before any round.
        RunError: For a failure while running.

    Example:
        run = fedsim.run(["strategy=local", "out=runs/alone"])
        run = fedsim.run("data.client=school data.target=normexam", data=frame)
    """
    words = written_words.split(overrides) if isinstance(overrides, str) else overrides
    return start(load_config(words) if data is None else frames.config_with(data, words), on_round)


@explained()
def start(config: Config, on_round: OnRound | None = None) -> Run:
    started = time.perf_counter()
    implied.refuse_imputing(config.tree)
    if config.out is not None:
        refuse_used(Path(config.out).expanduser())
    with config.runtime.session():
        plan = prepare(config)
        if (federation := config.strategy.federation).state_on_disk:
            refuse_without_room(
                federation.state_bytes, Path(config.out or "runs").expanduser().absolute()
            )
        folder = RunFolder.create(config.out, config.strategy_name, config.tree)
        with folder.locked(), _saying_how_to_go_on(config, folder):
            return _finish(config, folder, plan, started, on_round)


@explained()
def resume(path: str | Path, overrides: Sequence[str] = (), trust: Sequence[str] = ()) -> Run:
    """Continue a run from its last checkpoint, perhaps to another round or on another device."""
    started = time.perf_counter()
    folder = RunFolder.open(path)
    with resuming.opened(folder, overrides, trust) as tree:
        progress = resuming.checked_progress(folder)
        if tree.get("rounds") == 0 and progress.round:  # too few, like any other such number
            resuming.refuse_fewer(folder, progress)
        config = check(tree)
        if resuming.nothing_to_do(config, folder):
            folder.read_model()
            folder.drop_goal()
            more = "" if config.privacy else " To go on, give a larger rounds=."
            console.say(f"{folder.path} has already finished.{more}")
            return Run(folder.path)
        if folder.is_sealed:
            raise InputError(
                f"{folder.path} is a finished release, whose key and checkpoint are gone, so it "
                "can't be extended or changed. A new run on the same data would spend a new budget."
            )
        resuming.check_rounds(config, folder, progress)
        frames.require_file(config, folder, overrides)
        config.runtime.recall(folder.secrets)
        with config.runtime.session(), _saying_how_to_go_on(config, folder):
            plan = stored_plan(config, folder)
            with resuming.finding_data(config, folder):
                plan = prepare(config, plan)
            return _finish(config, folder, plan, started)


def prepare(config: Config, plan: Plan | None = None) -> Plan | None:
    """All that comes before round 1, and can refuse the run."""
    if config.tensorboard:
        require_tensorboard()
    strategy = config.strategy
    federation = strategy.federation = connect(config)
    show_data(federation, config.hides_clients)
    config.participation.size(federation.units)
    if config.privacy is not None:
        from fedsim.engine import protection  # it needs SciPy, which is slow to load

        federation.unit_noise = protection.noise_for(config)
    strategy.check()
    check_training(config)
    if config.privacy is None:
        return None
    plan = plan or protection.plan_for(config)
    protection.announce(plan, config)
    return plan


def _finish(
    config: Config,
    folder: RunFolder,
    plan: Plan | None,
    started: float,
    on_round: OnRound | None = None,
) -> Run:
    for _ in range(RECOVERIES if config.strategy.resumable else 0):
        try:
            return _attempt(config, folder, plan, started, on_round)
        except NodeLost as error:
            console.warn(f"{error} Going on from the last checkpoint, with new nodes.")
        started = time.perf_counter()
        earlier, config = config, replace(check(config.tree), runtime=config.runtime)
        frames.hand_on(earlier, config)
        prepare(config, plan)
    return _attempt(config, folder, plan, started, on_round)


def _attempt(
    config: Config, folder: RunFolder, plan: Plan | None, started: float, on_round: OnRound | None
) -> Run:
    if plan is not None and not folder.plan.exists():
        store_plan(plan, config, folder)
    loop = Loop(config, folder, plan, started)
    progress = loop.progress
    progress.planned = progress.planned or folder.read_config()["rounds"]
    folder.write_goal(config.tree)
    watchers = [console.progress_bar(config.strategy_name, progress.round, config.rounds)]
    watchers += [tensorboard_writer(folder, progress.metrics_bytes)] if config.tensorboard else []
    with ExitStack() as stack:
        callbacks = [stack.enter_context(watcher) for watcher in watchers]
        loop.run(callbacks if on_round is None else [*callbacks, on_round])
    warned = list(loop.federation.warnings)
    loop.federation.warnings.extend(_early_end_warnings(loop, plan))
    with folder.new_results(config.tree) as loop.folder:
        summary, shown = write_results(loop)
    show_summary(summary, shown, folder.path, already_warned=warned)
    return Run(folder.path)


def _early_end_warnings(loop: Loop, plan: Plan | None) -> Iterator[str]:
    planned, made = (
        plan.schedule.rounds if plan else loop.progress.planned or 0,
        loop.progress.round,
    )
    if made >= planned or loop.strategy.finished(loop.checkpoint.server):
        return
    ended = f"The run was ended after {made:,} of its {planned:,} planned rounds."
    if plan is not None and plan.own_releases and not plan.protects:
        yield (
            f"{ended} The noise is that of the whole plan. A client's own ε in clients.csv leaves "
            "out any later rounds that were sent before the run stopped."
        )
    elif plan is not None:
        yield f"{ended} The noise and its ε are those of the whole plan."
    elif not loop.strategy.extendable:
        yield f"{ended} The method made its choices for all of them."


@contextmanager
def _saying_how_to_go_on(config: Config, folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        console.say(f"Stopped. {folder.ways_on(config.strategy.resumable)}")
        raise
    except Exception as error:
        if (cause := explanation(error)) is None:
            raise
        if isinstance(error, FileNotFoundError) and not folder.config.exists():
            raise RunError(
                f"{folder.path} was moved or deleted during the run. If it was moved, continue "
                "with `fedsim resume` and its new path."
            ) from error
        raise RunError(f"{cause}\n{folder.ways_on(config.strategy.resumable)}") from error


# -- `fedsim run -m`: a sweep, by Hydra's sweeper and launchers.

NO_OUT = "++out=null"  # the command's `out` replaces that of a file


def sweep(words: Sequence[str]) -> None:
    """Each job's run folder is a numbered folder inside `out`."""
    outs = [word for word in words if word.lstrip("+").startswith("out=")]
    prepared = overrides.prepare([word for word in words if word not in outs], sweep=True)
    out = overrides.parse_values(outs, ["out"], ["run", "-m"], {}).get("out")
    if out is not None:
        prepared.append(NO_OUT)
    root = new_path("sweep") if out is None else Path(str(out)).expanduser().absolute()
    refuse_used(root)
    quiet = ["hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.output_subdir=null"]
    argv = ["fedsim", "--multirun", f"hydra.sweep.dir={overrides.quoted(str(root))}", *quiet]
    # Hydra reads its arguments from sys.argv, and hides errors unless told not to.
    with (
        overrides.own_hydra(),
        mock.patch.object(sys, "argv", argv + prepared),
        mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
    ):
        hydra.main("pkg://fedsim.conf", "config", version_base="1.3")(_job)()


def _job(composed: DictConfig) -> float | None:
    """Gives its score, for a sweeper that searches."""
    job = HydraConfig.get()
    typed: Any = OmegaConf.to_container(job.overrides)
    words = [word.lstrip("+") for word in typed["task"] if word != NO_OUT]
    console.say(f"\nJob {job.job.num}: {' '.join(map(written_words.unmarked, words))}", "bold")
    try:
        places = [word for word in typed["hydra"] if word.startswith("hydra.searchpath=")]
        tree = with_stated_groups(overrides.resolve(composed, [*words, *places]), words)
        if tree.get("out") is not None:
            raise InputError(f"A sweep takes `out` only from the command. Add out={tree['out']}.")
        config = check(tree | {"out": job.runtime.output_dir})
        direction = _direction(job.sweeper)
        if direction and not config.data.validation_fraction:
            raise InputError(
                "This sweeper picks settings by their score, which must not be that of the test "
                "rows. Add data.validation_fraction=0.2."
            )
        metrics = start(config).summary["metrics"]
        return _score(metrics, config.strategy.federation.model.metric, direction)
    except (InputError, RunError) as error:
        # Hydra goes on with the other jobs, and at the end raises only the first error.
        console.say(f"Job {job.job.num} failed: {error}", "red")
        raise


def _direction(sweeper: DictConfig) -> str | None:
    """`minimize` or `maximize`, as Optuna's sweeper has it. One that doesn't search has none."""
    direction = sweeper.get("direction")
    return None if direction is None else str(getattr(direction, "name", direction))


def _score(metrics: dict[str, Any], metric: str, direction: str | None) -> float | None:
    wanted = "maximize" if metric == "accuracy" else "minimize"
    if direction not in (None, wanted):
        raise InputError(f"A job's score is its {metric}. Set hydra.sweeper.direction={wanted}.")
    scores = (metrics.get(f"{part}_{metric}") for part in ("validation", "test", "train"))
    return next((score for score in scores if score is not None), None)
