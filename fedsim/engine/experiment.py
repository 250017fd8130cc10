"""The commands that are a study of one fit: run, describe and resume; and a sweep of runs."""

import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
import pandas as pd
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from fedsim.base import console, files
from fedsim.base.errors import InputError, RunError, explained
from fedsim.config import overrides, written_words
from fedsim.config.checking import check
from fedsim.config.overrides import with_stated_groups
from fedsim.engine import frames, resuming
from fedsim.engine.folder import RunFolder, new_path, refuse_used
from fedsim.engine.results import Run
from fedsim.engine.resuming import stored_plan
from fedsim.engine.study import (
    OnRound,
    Study,
    finish,
    prepare,
    saying_how_to_go_on,
    start,
    tabulate,
)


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
    return Study(overrides, data).fit(on_round=on_round)


@explained()
def describe(words: Sequence[str]) -> None:
    config = Study(()).config_to_describe(words)
    folder = None if config.out is None else Path(config.out).expanduser().absolute()
    if folder is not None:
        refuse_used(folder)
    report = tabulate(config)
    for title, table in report.shown.items():
        console.show_table(title, table, most_rows=None)
    folder = folder or new_path("describe")
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in report.files.items():
        files.write_csv(folder / name, table)
        console.say(f"Saved {folder / name}", stderr=False)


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
        with config.runtime.session(), saying_how_to_go_on(config, folder):
            plan = stored_plan(config, folder)
            with resuming.finding_data(config, folder):
                plan = prepare(config, plan)
            return finish(config, folder, plan, started)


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
