"""An unchanged Flower app under `fedsim flower`, against Flower's own simulator."""

from pathlib import Path

import numpy as np

from benchmarks import table
from benchmarks.bench import THREADS, Bench
from benchmarks.results import Tensors, agree

AT_MOST = 0.2
SUPPORT = Path(__file__).parents[3] / "tests/support"
APP = SUPPORT / "flower_apps/messages"


def measure(bench: Bench) -> str:
    nodes, rounds = (4, 2) if bench.small else (100, 10)
    config, result = f"num-server-rounds={rounds} min-nodes={nodes}", bench.folder / "result.npz"

    def timed(*words: object) -> tuple[float, Tensors]:
        result.unlink(missing_ok=True)
        with bench.fresh(threads=1) as worker:
            seconds = worker("processes.time_python", *words)
        with np.load(result) as saved:
            return seconds, {name: saved[name] for name in ("weight", "bias")}

    mine, theirs, gaps = [], [], []
    for _ in range(bench.repeats):
        seconds, one = timed("-m", "fedsim", "flower", APP, "--nodes", nodes, "-c", config)
        mine.append(seconds)
        seconds, other = timed(SUPPORT / "flower_simulator.py", nodes, THREADS, APP, config)
        theirs.append(seconds)
        start = {name: np.zeros_like(array) for name, array in one.items()}
        gaps.append(agree("The app", one, other, start, within=1e-9))
    name = f"{nodes} nodes, {rounds} rounds"
    row = [*table.costs(name, mine, theirs, AT_MOST), f"{max(gaps):.0e}"]
    note = (
        "A whole process that runs softmax regression in NumPy, with every node training and "
        f"evaluating in each round, on one thread against {THREADS} one-thread actors. Flower's "
        "time leaves out the SuperLink that `flwr run` would start."
    )
    return table.render([row], "Flower's simulator", note, more=["Gap"])
