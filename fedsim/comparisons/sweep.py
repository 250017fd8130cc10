"""`fedsim run -m`: a sweep, by Hydra's sweeper and launchers."""

import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from fedsim.base import console
from fedsim.base.errors import Diverged, InputError, RunError
from fedsim.config import overrides, written_words
from fedsim.config.checking import check
from fedsim.engine.folder import new_path, refuse_used
from fedsim.engine.results import Run
from fedsim.engine.study import start
from fedsim.report import scoring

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
        tree = overrides.resolve(composed, [*words, *places])
        tree = overrides.with_stated_groups(tree, words)
        if tree.get("out") is not None:
            raise InputError(f"A sweep takes `out` only from the command. Add out={tree['out']}.")
        metric, direction = tree.pop("metric", None), _direction(job.sweeper)
        if metric and not direction:
            raise InputError(
                "metric= is for a sweeper that searches, such as hydra/sweeper=optuna."
            )
        config = check(tree | {"out": job.runtime.output_dir})
        if direction and not config.data.validation_fraction:
            raise InputError(
                "This sweeper picks settings by their score, which must not be that of the test "
                "rows. Add data.validation_fraction=0.2."
            )
        try:
            run = start(config)
        except Diverged:
            if not direction:
                raise
            # An error would end the search, which must instead learn to avoid these settings.
            console.say(f"Job {job.job.num} diverged, and gets the worst score.", "red")
            return math.inf if direction == "minimize" else -math.inf
        return _score(run, metric, direction) if direction else _score_for_callbacks(run)
    except (InputError, RunError) as error:
        # Hydra goes on with the other jobs, and at the end raises only the first error.
        console.say(f"Job {job.job.num} failed: {error}", "red")
        raise


def _direction(sweeper: DictConfig) -> str | None:
    """`minimize` or `maximize`, as Optuna's sweeper has it. One that doesn't search has none."""
    direction = sweeper.get("direction")
    return None if direction is None else str(getattr(direction, "name", direction))


def _score_for_callbacks(run: Run) -> float | None:
    """On the validation rows, or else on the test rows or the training rows."""
    name = scoring.usual_metric(run).removeprefix("train_").removeprefix("test_")
    names = (f"{part}_{name}" for part in ("validation", "test", "train"))
    given = (each for each in names if run.summary["metrics"].get(each) is not None)
    return next((scoring.score(run, each) for each in given), None)


def _score(run: Run, metric: str | None, direction: str) -> float:
    """On the validation rows, wherever a search would otherwise look at the test rows."""
    metric = metric or scoring.usual_metric(run).replace("train_", "test_")
    if "result.against" in metric:
        raise InputError(f"metric={metric} is from test rows, so it can't pick settings.")
    for name in (f"validation_{metric}", metric.replace("test_", "validation_")):
        if scoring.is_given(run, name):
            break
    else:
        raise InputError(f"The job gives no {name}. {scoring.hint(run, name)}")
    better = scoring.Metric.of(name, None, [run]).direction or scoring.usual_direction(name)
    wanted = {"higher": "maximize", "lower": "minimize"}.get(str(better), direction)
    if wanted != direction:
        raise InputError(f"A job's score is its {name}. Set hydra.sweeper.direction={wanted}.")
    return scoring.score(run, name)
