"""A deployed round, and a whole fit in an open study, against a bare Flower echo round."""

from collections import defaultdict
from dataclasses import replace

from benchmarks import table
from benchmarks.bench import Bench
from benchmarks.results import Result
from benchmarks.workloads import CLASSES, HIDDEN, PIXELS, W2

NODES, CLIENTS, DIMENSIONS = 3, 12, 10
AT_MOST, FIT_AT_MOST = 0.05, 1 / 3
REPLY, LINK, SENT_AT_MOST = 9e6, 1e6, 12e6  # bytes, bits a second, and bytes


def measure(bench: Bench) -> str:
    rounds, echo_rounds = (2, 1) if bench.small else (8, 3)
    # Many processes share the cores, so each gets one thread.
    worker, rows = bench.worker(threads=1), []
    for numbers, methods in _methods(bench, rounds).items():
        echoes: list[float] = []
        runs: dict[str, list[Result]] = defaultdict(list)
        for _ in range(bench.slow_repeats):
            echoes += worker("peers.echo.run", NODES, echo_rounds, numbers).seconds
            for name, words in methods.items():
                deployed = [*words, "runtime=flower", f"runtime.nodes={NODES}"]
                runs[name].append(worker("ours.run", deployed))
        for name, results in runs.items():
            times = [each for result in results for each in result.seconds]
            totals = [result.summary["timing"]["seconds_total"] for result in results]
            more = [str(results[0].summary["rounds"]), table.spread(totals)]
            rows.append(table.costs(name, times, echoes, AT_MOST) + more)
        if numbers == DIMENSIONS + 1:
            fits = worker("study.logistic_fits", 2 * rounds)
            name = "A whole logistic fit in an open study"
            rows.append([*table.costs(name, fits, echoes, FIT_AT_MOST), "", ""])
    note = (
        f"A round on {NODES} nodes with {CLIENTS} clients, over TLS on loopback. The echo is stock "
        "Flower returning an array of the model's size. A total includes starting the cluster."
    )
    note += " The study has three sites as they come, with secure sums, behind the gateway."
    size = REPLY / 20 if bench.small else REPLY
    seconds, sent = worker("study.slow_reply", size, LINK)
    slow = (
        f"At {LINK / 1e6:g} Mbit/s, a reply of {size / 1e6:.2g} MB arrived in {seconds:.0f} s, "
        f"with {sent / 1e6:.2f} MB sent. "
        f"At most {SENT_AT_MOST * size / REPLY / 1e6:.2g} MB is required."
    )
    return f"{table.render(rows, 'Echo', note, more=['Rounds', 'Total'])}\n\n{slow}"


def _methods(bench: Bench, rounds: int) -> dict[int, dict[str, list[str]]]:
    """By the size of their model."""
    linear = ["data=mixture", f"data.clients={CLIENTS}", "data.rows=50"]
    linear += [f"data.dimensions={DIMENSIONS}"]
    workload = replace(W2, clients=CLIENTS, per_round=CLIENTS // 2, rounds=rounds)
    private = ["privacy=bisr", "privacy.bands=2", f"data.public={{y:{list(range(CLASSES))}}}"]
    return {
        DIMENSIONS + 1: {
            "`fedem`": [*linear, "strategy=fedem", "strategy.components=3", f"rounds={rounds}"],
            "`qagg`": [*linear, "strategy=qagg"],  # it plans its own rounds
        },
        (PIXELS + 1) * HIDDEN + (HIDDEN + 1) * CLASSES: {
            "`clip21_sgd2m`, MLP": [*workload.words(bench.folder), "strategy=clip21_sgd2m"],
            "`fedavg`, MLP": [*workload.words(bench.folder), "strategy=fedavg"],
            "`fedavg`, MLP, BISR": [*workload.fedavg(bench.folder, "cyclic"), *private],
        },
    }
