"""A deployed round with secure sums against one without."""

from dataclasses import replace

from benchmarks import table
from benchmarks.bench import Bench
from benchmarks.results import agree
from benchmarks.workloads import W2

SITES, HIDDEN = 4, 1260  # which gives the MLP 1,001,710 parameters
AT_MOST = 1.3


def measure(bench: Bench) -> str:
    workload = replace(W2, clients=SITES, rows=10, rounds=2 if bench.small else 9)
    words = [*workload.words(bench.folder), "strategy=fedavg", f"model.hidden=[{HIDDEN}]"]
    # Many processes share the cores, so each gets one thread.
    worker = bench.worker(threads=1)
    start = worker("ours.start", words)
    deployed = [*words, "runtime=flower", f"runtime.nodes={SITES}"]
    secure, plain, gaps = [], [], []
    for _ in range(bench.slow_repeats):
        one = worker("ours.run", [*deployed, "runtime.secure=true"])
        other = worker("ours.run", deployed)
        gaps.append(agree("secure sums", one.tensors, other.tensors, start.tensors))
        secure += one.seconds[1:]
        plain += other.seconds[1:]
    row = [*table.costs("`fedavg`, MLP", secure, plain, AT_MOST), f"{max(gaps):.0e}"]
    note = (
        f"A round with runtime.secure=true on {SITES} sites, with a million parameters and one "
        "step of ten rows at each, over TLS on loopback."
    )
    return table.render([row], "Without masks", note, more=["Gap"])
