"""Two Ray actors against one process."""

from dataclasses import replace

from benchmarks import table
from benchmarks.bench import Bench
from benchmarks.results import agree
from benchmarks.workloads import W3

AT_LEAST = 1.5
ACTORS = ["runtime=ray", "runtime.nodes=2", "runtime.cpus=1"]


def measure(bench: Bench) -> str:
    # The actors' shares of a cohort vary, so the median needs more rounds.
    workload = replace(W3, rounds=9).cut(bench.small)
    words, worker = workload.fedavg(bench.folder), bench.worker(threads=1)  # actors inherit it
    start = worker("ours.start", words)
    actors, alone, gaps = [], [], []
    for _ in range(bench.repeats):
        one, other = worker("ours.run", [*words, *ACTORS]), worker("ours.run", words)
        gaps.append(agree(workload.name, one.tensors, other.tensors, start.tensors))
        actors.append(one.per_round)
        alone.append(other.per_round)
    row = [*table.faster(workload.name, actors, alone, AT_LEAST), f"{max(gaps):.0e}"]
    note = "A round on two one-thread Ray actors, against fedsim in one one-thread process."
    return table.render([row], "One process", note, more=["Gap"])
