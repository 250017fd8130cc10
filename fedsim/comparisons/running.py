"""Making a comparison's runs, one after another or side by side, under one progress bar."""

import gc
import io
import json
import multiprocessing
import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor, as_completed
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from datetime import timedelta
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console

from fedsim.base import console
from fedsim.base.errors import Diverged, InputError, RunError, explanation
from fedsim.base.processes import environment, refuse_windows
from fedsim.comparisons.design import config_of
from fedsim.comparisons.store import Store, forget_start, note_start
from fedsim.config import trust
from fedsim.config.checking import check
from fedsim.config.overrides import Settings, as_words
from fedsim.engine import experiment, study
from fedsim.engine.folder import RunFolder
from fedsim.engine.results import Run
from fedsim.engine.resuming import PATIENCE_KEYS

Job = tuple[Settings, str]  # a run's settings, and its title
Outcome = Run | Exception


class Runner:
    def __init__(
        self, store: Store, pool: Executor | None, jobs: int, total: int, bar: progress.Progress
    ) -> None:
        self._store, self._pool, self._bar = store, pool, bar
        self._jobs, self._total = jobs, total
        self._task = bar.add_task("", total=total, left="")
        self._done, self._seconds = 0, list[float]()
        self._ahead: set[Path] = set()

    def ahead(self, jobs: Sequence[Job]) -> list[Outcome]:
        """Of jobs that will be asked for again, and are then not counted twice."""
        outcomes = self.outcomes(jobs)
        self._ahead |= {each.folder for each in outcomes if isinstance(each, Run)}
        return outcomes

    def outcomes(self, jobs: Sequence[Job]) -> list[Outcome]:
        """Each job's finished run, or why there is none."""
        paths = [self._path(job[0]) for job in jobs]
        found: dict[Path, Outcome] = {}
        waiting: dict[Path, Job] = {}
        for path, job in zip(paths, jobs, strict=True):
            if isinstance(path, Exception):
                self._tell(job[1], path)
            elif RunFolder(path).finished:
                found[path] = Run(path)
                if path not in self._ahead:
                    self._tell(job[1], "already done")
                self._ahead.discard(path)
            elif waiting.setdefault(path, job) is not job:
                self._tell(job[1], "the same as another run")
        for path, result in self._results(waiting):
            found[path] = result if isinstance(result, Exception) else Run(path)
            self._tell(waiting[path][1], result)
        return [path if isinstance(path, Exception) else found[path] for path in paths]

    def _path(self, settings: Settings) -> Path | Exception:
        config = config_of(settings)
        try:
            return self._store.path(config)
        except Exception as error:  # its data can't be read, or its module built
            return _explained(error)

    def _results(self, waiting: dict[Path, Job]) -> Iterator[tuple[Path, float | Exception]]:
        configs = {path: config_of(job[0]) for path, job in waiting.items()}
        self._store.refuse_second_release(configs.values())
        trees = {path: config.tree for path, config in configs.items()}
        if self._pool is None:
            yield from map(_attempt, trees.values(), trees)
            return
        try:
            begun = [self._pool.submit(_attempt, tree, path) for path, tree in trees.items()]
            yield from (each.result() for each in as_completed(begun))
        except BrokenExecutor:
            raise RunError(
                "A run's process was killed, perhaps for want of memory. Lower jobs=, and the same "
                "command goes on from here."
            ) from None

    def _tell(self, title: str, result: float | str | Exception) -> None:
        self._done += 1
        if isinstance(result, float):
            self._seconds.append(result)
        left, count = "", max(self._total - self._done, 0)
        if self._seconds and count:
            each = sum(self._seconds) / len(self._seconds)
            left = f"about {timedelta(seconds=round(each * -(-count // self._jobs)))} left"
        self._bar.update(self._task, completed=self._done, left=left)
        if isinstance(result, Exception):
            known = isinstance(result, InputError | RunError)
            cause = f"failed. {result if known else repr(result)}"
            console.say(f"{title}: {'diverged' if isinstance(result, Diverged) else cause}", "red")
        elif isinstance(result, str):
            console.say(f"{title}: {result}")
        elif self._bar.disable:
            place = ", ".join(filter(None, [f"run {self._done} of {self._total}", left]))
            console.say(f"{title}: {result:.1f} s ({place})")
        else:
            console.say(f"{title}: {result:.1f} s")


@contextmanager
def runner(store: Store, pool: Executor | None, jobs: int, total: int) -> Iterator[Runner]:
    terminal = Console(file=sys.stderr)  # which stays the terminal while a run's output is held
    columns = (
        progress.BarColumn(20),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[left]}"),
    )
    hidden = not terminal.is_terminal
    with progress.Progress(*columns, console=terminal, transient=True, disable=hidden) as bar:
        yield Runner(store, pool, jobs, total, bar)


def _attempt(tree: dict[str, Any], path: Path) -> tuple[Path, float | Exception]:
    """With the seconds that the run took, or why it failed."""
    began, said = time.perf_counter(), io.StringIO()
    try:
        with redirect_stdout(said), redirect_stderr(said):
            _finish(tree, path)
    except Exception as error:  # a bug in one method must not lose the others
        return path, _explained(error)
    return path, time.perf_counter() - began


def _explained(error: Exception) -> Exception:
    return RunError(cause) if (cause := explanation(error)) else error


def _finish(tree: dict[str, Any], path: Path) -> None:
    config = check(tree | {"out": str(path)}, is_measuring=True)
    if path.exists() and config.strategy.resumable:
        runtime = tree["runtime"]
        keys = [key for key in (*PATIENCE_KEYS, "address") if key in runtime]
        words = as_words({f"runtime.{key}": json.dumps(runtime[key]) for key in keys})
        # The command has just named this code itself.
        own = [name for each in trust.named(tree) for name in (each.module, each.target)]
        experiment.resume(path, words, own)
        return
    if path.exists():
        shutil.rmtree(path)
    forget_start(path)
    # Noted after a round, so that a run that is killed can go on; or at the end, if it has none.
    study.start(config, lambda line: note_start(config, path))
    note_start(config, path)


# -- The processes. They are forked from one that has done the imports.

THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@contextmanager
def workers(jobs: int) -> Iterator[Executor | None]:
    """None for one job, which is done in this process. The imports go on in the background."""
    if jobs == 1:
        yield None
        return
    refuse_windows(f"jobs={jobs}", ", or use jobs=1")
    from multiprocessing import forkserver

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    share = str(max(1, (os.cpu_count() or 1) // jobs))
    with environment(**{name: os.environ.get(name, share) for name in THREAD_LIMITS}):
        forkserver.ensure_running()
    pool = ProcessPoolExecutor(jobs, context, _prepare_worker, (gc.get_threshold(),))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _prepare_worker(threshold: tuple[int, int, int]) -> None:
    gc.freeze()  # or each collection would copy the pages that all the workers share
    gc.set_threshold(*threshold)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """If that is killed, a worker would wait for its next run for ever."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)
