"""The commands that are a study of one fit: run, describe and resume."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from fedsim.base import console, given
from fedsim.base.errors import InputError, explained
from fedsim.config.checking import check
from fedsim.config.migrations import restore_reading
from fedsim.engine import frames, notebook, resuming
from fedsim.engine.folder import RunFolder, new_path
from fedsim.engine.results import Run
from fedsim.engine.study import (
    OnRound,
    Study,
    finish,
    hiding_overflows,
    prepare,
    save_tables,
    saying_how_to_go_on,
    tabulate,
)


def run(
    overrides: Sequence[str] = (),
    data: Any = None,
    on_round: OnRound | None = None,
    model: Any = None,
) -> Run:
    """Run one experiment, and give its finished `Run`.

    Args:
        overrides: The KEY=VALUE words of `fedsim run`, as a list or as one string.
        data: A DataFrame, or what a `data.factory` would return, such as a dict with a Dataset
            for each client. No copy is stored.
        on_round: Called after each round with a dict, which is its line in metrics.jsonl.
        model: A torch module, of which a copy is trained; or a class or function that gives one.

    Raises:
        InputError: For bad data or a bad config, before any round.
        RunError: For a failure while running.

    Example:
        run = fedsim.run(["strategy=local", "out=runs/alone"])
        run = fedsim.run("data.client=school data.target=normexam", data=frame)
        run = fedsim.run("rounds=20", data={"train": by_client, "test": test_set}, model=net)
    """
    if isinstance(overrides, dict | pd.DataFrame):
        raise InputError(
            'The first argument holds KEY=VALUE words, as in fedsim.run(["data.target=y"], '
            "data=frame)."
        )
    if isinstance(data, str | Path):
        raise InputError("`data` takes no file. Add the words data=csv data.path=FILE instead.")
    words = notebook.words_with(overrides, data, model)
    if model is not None and not notebook.keys_of(words).keys() & {"strategy", "experiment"}:
        words.insert(0, "strategy=fedavg")  # a table's usual method takes no module
    frame = data if isinstance(data, pd.DataFrame) else None
    with given.using(data, model):
        finished = Study(words, frame).fit(on_round=on_round)
    finished.given_module = model
    return finished


@explained()
def describe(words: Sequence[str]) -> None:
    config = Study(()).config_to_describe(words)
    report = tabulate(config)
    for title, table in report.shown.items():
        console.show_table(title, table, most_rows=None)
    save_tables(report, Path(config.out or new_path("describe")))


@explained()
def resume(path: str | Path, overrides: Sequence[str] = (), trust: Sequence[str] = ()) -> Run:
    """Continue a run from its last checkpoint, perhaps to another round or on another device."""
    started = time.perf_counter()
    folder = RunFolder.open(path)
    with (
        resuming.given_again(folder, overrides) as words,
        resuming.opened(folder, words, trust) as tree,
    ):
        progress = resuming.checked_progress(folder)
        if tree.get("rounds") == 0 and progress.round:  # too few, like any other such number
            resuming.refuse_fewer(folder, progress)
        config = check(tree)
        restore_reading(config)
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
        with (
            config.runtime.session(),
            hiding_overflows(config),
            saying_how_to_go_on(config, folder),
        ):
            plan = resuming.stored_plan(config, folder)
            with resuming.finding_data(config, folder):
                plan = prepare(config, plan)
            return finish(config, folder, plan, started)
