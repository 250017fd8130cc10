"""Processes for a comparison's runs. They are forked from one that has done the imports."""

import gc
import multiprocessing
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager

from fedsim.base.processes import environment, refuse_windows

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
    context.set_forkserver_preload(["fedsim.comparisons.running"])
    share = str(max(1, (os.cpu_count() or 1) // jobs))
    with environment(**{name: os.environ.get(name, share) for name in THREAD_LIMITS}):
        forkserver.ensure_running()
    pool = ProcessPoolExecutor(jobs, context, _prepare, (gc.get_threshold(),))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _prepare(threshold: tuple[int, int, int]) -> None:
    gc.freeze()  # or each collection would copy the pages that all the workers share
    gc.set_threshold(*threshold)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """If that is killed, a worker would wait for its next run for ever."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)
