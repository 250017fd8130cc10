"""FedAvg against Apple's pfl, and with unequal clients against itself."""

import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median

from benchmarks import table
from benchmarks.bench import THREADS, Bench, Failure, Worker
from benchmarks.results import agree
from benchmarks.workloads import W1, W2, W3, Workload

AT_LEAST = {W1: 25, W2: 6, W3: 3.5}
UNEQUAL_AT_MOST = 1.5
PYTHON = Path(sys.prefix, "pfl/bin/python")  # scripts/benchmark makes it


def measure(bench: Bench) -> str:
    if not PYTHON.exists():
        raise Failure("pfl is not installed.")
    ours = {threads: bench.worker(threads) for threads in (1, THREADS)}
    pfl = {threads: bench.worker(threads, PYTHON) for threads in ours}
    rows = [
        _compare(bench, workload.cut(bench.small), at_least, ours, pfl)
        for workload, at_least in AT_LEAST.items()
    ]
    note = (
        "A round of FedAvg, with the same data, initial model and cohorts, and no shuffling. Each "
        "has its better thread count. The gap is the distance between the two final models, as a "
        "share of the way that they came."
    )
    peer = f"pfl {pfl[1]('peers.pfl_fedavg.version')}"
    against_pfl = table.render(rows, peer, note, more=["Threads", "Gap"])
    return f"{against_pfl}\n\n{_unequal(bench, ours[THREADS])}"


def _compare(
    bench: Bench,
    workload: Workload,
    at_least: float,
    ours: dict[int, Worker],
    pfl: dict[int, Worker],
) -> list[str]:
    words, path = workload.fedavg(bench.folder), workload.file(bench.folder)
    start, gaps = ours[1]("ours.start", words), []
    mine: dict[int, list[float]] = {threads: [] for threads in ours}
    theirs: dict[int, list[float]] = {threads: [] for threads in ours}
    for _ in range(bench.repeats):
        for threads in ours:
            one = ours[threads]("ours.run", words)
            other = pfl[threads]("peers.pfl_fedavg.run", path, workload.model, start)
            gaps.append(agree(workload.name, one.tensors, other.tensors, start.tensors))
            mine[threads].append(one.per_round)
            theirs[threads].append(other.per_round)
    my_best, their_best = _best(mine), _best(theirs)
    row = table.faster(workload.name, mine[my_best], theirs[their_best], at_least)
    return [*row, f"{my_best} and {their_best}", f"{max(gaps):.0e}"]


def _best(seconds: dict[int, list[float]]) -> int:
    return min(seconds, key=lambda threads: median(seconds[threads]))


def _unequal(bench: Bench, worker: Worker) -> str:
    equal = W2.cut(bench.small)
    # After the first round, one turn of the cycle takes every row once, whatever the sizes.
    equal = replace(equal, rounds=1 + equal.clients // equal.per_round)
    words = equal.fedavg(bench.folder, "cyclic")
    dealt = ["partition=dirichlet", f"partition.clients={equal.clients}"]
    runs = {
        "equal": words,
        "W2, `partition=dirichlet`": [*words, *dealt],
        "W2, sizes from Dirichlet(0.5)": replace(equal, alpha=0.5).fedavg(bench.folder, "cyclic"),
    }
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(bench.repeats):
        for name, words in runs.items():
            seconds[name].append(fmean(worker("ours.run", words).warm))
    base = seconds.pop("equal")
    rows = [table.costs(name, each, base, UNEQUAL_AT_MOST) for name, each in seconds.items()]
    note = f"Unequal clients: the mean round of a cycle through all rows, on {THREADS} threads."
    return table.render(rows, "Equal sizes", note)
