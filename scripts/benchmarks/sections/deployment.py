"""A deployed round against a bare Flower echo round."""

from collections import defaultdict
from dataclasses import replace

from benchmarks import table
from benchmarks.bench import Bench
from benchmarks.results import Result
from benchmarks.workloads import CLASSES, HIDDEN, PIXELS, W2

NODES, CLIENTS, DIMENSIONS = 3, 12, 10
AT_MOST = 1.3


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
            seconds = [each for result in results for each in result.seconds]
            totals = [result.summary["timing"]["seconds_total"] for result in results]
            more = [str(results[0].summary["rounds"]), table.spread(totals)]
            rows.append(table.costs(name, seconds, echoes, AT_MOST) + more)
    note = (
        f"A round on {NODES} nodes with {CLIENTS} clients, over TLS on loopback. The echo is stock "
        "Flower returning an array of the model's size. A total includes starting the cluster."
    )
    return table.render(rows, "Echo", note, more=["Rounds", "Total"])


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
