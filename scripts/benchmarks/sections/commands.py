"""The README's comparison as a whole command, against the released commit."""

import os
import shutil
import sys
from pathlib import Path

import pandas as pd

from benchmarks import released, table
from benchmarks.bench import THREADS, Bench, Failure

AT_MOST = 1 / 3
# Those that the released commit picks for these data. It had no others that suit them.
METHODS = (
    "strategy=local,pooled,fedavg,fedem,blend,qagg",
    "pooled:strategy.ridge=auto",
    "fedavg:strategy.lr=0.01,0.03,0.1,0.3",
)
WORSE_BY = 0.02  # the searches of EM and of the personal methods have changed since


def measure(bench: Bench) -> str:
    source = Path(os.environ.get("FEDSIM_DATA", ""), "exam/exam.csv").absolute()
    if not source.exists():
        return "Skipped, as FEDSIM_DATA does not name a folder with exam/exam.csv."
    out = bench.folder / "comparison"
    words = ["data=csv", f"data.path={source}", "data.client=school", "data.target=normexam"]
    words += [*METHODS, f"out={out}"]
    if bench.small:
        words += ["seed=0", "data.features=[standLRT]", "fedem:strategy.components=2"]

    def timed(python: str | Path, *more: str) -> tuple[float, pd.Series]:
        shutil.rmtree(out, ignore_errors=True)
        with bench.fresh(python=python) as worker:
            seconds = worker("processes.time_python", "-m", "fedsim", "compare", *words, *more)
        return seconds, pd.read_csv(out / "table.csv", index_col="method")["test_mse"]

    mine, theirs = [], []
    for _ in range(bench.slow_repeats):
        seconds, now = timed(sys.executable, f"jobs={THREADS}")
        mine.append(seconds)
        seconds, before = timed(released.python(bench))
        theirs.append(seconds)
        if not (now / before < 1 + WORSE_BY).all():
            raise Failure(f"The test errors are {now.to_dict()}, and were {before.to_dict()}.")
    name = f"`fedsim compare` on exam, with `jobs={THREADS}`"
    row = [*table.costs(name, mine, theirs, AT_MOST), f"{(now / before).max():.3f}"]
    note = (
        f"A whole process that compares {', '.join(now.index)}, and writes its table and page. "
        f"The released commit makes one run at a time, on {THREADS} threads."
    )
    return table.render([row], "Released", note, more=["Worst ratio of test errors"])
