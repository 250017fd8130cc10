"""FedAvg against Flower's own simulation engine."""

from dataclasses import replace

from benchmarks import table
from benchmarks.bench import THREADS, Bench
from benchmarks.results import agree
from benchmarks.workloads import W1

AT_LEAST = 100


def measure(bench: Bench) -> str:
    workload = replace(W1, rounds=6).cut(bench.small)
    words, path = workload.fedavg(bench.folder), workload.file(bench.folder)
    worker, mine, theirs, gaps = bench.worker(), [], [], []
    start = worker("ours.start", words)
    for _ in range(bench.slow_repeats):
        # One run of ours is over so soon that a single stall would be its median.
        one, *more = (worker("ours.run", words) for _ in range(bench.repeats))
        with bench.fresh(threads=1) as flower:
            other = flower(
                "peers.flower_fedavg.run", path, workload.model, start, workload.clients, THREADS
            )
        gaps.append(agree(workload.name, one.tensors, other.tensors, start.tensors))
        mine += [seconds for run in (one, *more) for seconds in run.warm]
        theirs += other.warm
    row = [*table.faster(workload.name, mine, theirs, AT_LEAST), f"{max(gaps):.0e}"]
    note = (
        f"A round of FedAvg after the first, on {THREADS} threads against {THREADS} one-thread "
        "actors, with the same data, initial model and cohorts."
    )
    return table.render([row], "Flower's engine", note, more=["Gap"])
