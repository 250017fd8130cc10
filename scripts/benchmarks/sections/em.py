"""Federated EM against its own arithmetic, and how costs grow with the population."""

from collections import defaultdict

import numpy as np

from benchmarks import table
from benchmarks.bench import THREADS, Bench, Worker
from benchmarks.results import Result, Tensors, agree

ROUNDS, COHORT, MOST_GB = 8, 100, 4
LEVEL = 1.2  # what "doesn't grow" allows for noise


def measure(bench: Bench) -> str:
    few, many = (2_000, 20_000) if bench.small else (100_000, 1_000_000)
    worker, peer = bench.worker(), bench.worker()
    start, gap = _check(bench, worker, peer, few)
    path = bench.folder / "many.npz"
    worker("ours.save_generated", _mixture(many), path)

    rounds, totals, peaks = (defaultdict[int, list[float]](list) for _ in range(3))
    bare = []
    for _ in range(bench.slow_repeats):
        for clients in (few, many):
            with bench.fresh() as alone:
                seconds, result = alone("ours.timed_run", _em(clients, ROUNDS))
                peaks[clients].append(alone("machine.peak_gigabytes"))
            rounds[clients] += result.warm
            totals[clients].append(seconds)
        bare += peer("peers.numpy_em.run", path, start, ROUNDS).warm

    growth = f"{many:,} clients against {few:,}"
    rows = [
        table.costs(f"A round of {many:,} clients against bare NumPy", rounds[many], bare, 2),
        table.costs("Its peak memory against the limit", peaks[many], [MOST_GB], 1, "GB"),
        table.costs(f"{growth}: a round", rounds[many], rounds[few], 12),
        table.costs(f"{growth}: the whole run", totals[many], totals[few], 12),
        table.costs(f"{growth}: peak memory", peaks[many], peaks[few], 12, "GB"),
        *(_fixed_cohort(bench, worker, name, few) for name in ("fedavg", "clip21_sgd2m")),
    ]
    note = (
        f"Federated EM with 10 rows a client, d = 10, K = 3 and one start, on {THREADS} threads. "
        f"On {few:,} clients, its gap from the NumPy script is {gap:.0e}. EM needs every client, "
        "so the fixed cohorts are those of other methods."
    )
    return table.render(rows, "Against", note)


def _check(bench: Bench, worker: Worker, peer: Worker, clients: int) -> tuple[Tensors, float]:
    """The script takes over after our first round, and must arrive where our third does."""
    first, third = (_fitted(worker("ours.run", _em(clients, rounds))) for rounds in (1, 3))
    path = bench.folder / "few.npz"
    worker("ours.save_generated", _mixture(clients), path)
    bare = peer("peers.numpy_em.run", path, first, 2).tensors
    order = np.argsort(-bare["weight"])  # as in a summary
    return first, agree("EM", third, {key: bare[key][order] for key in first}, first, within=1e-5)


def _fixed_cohort(bench: Bench, worker: Worker, strategy: str, many: int) -> list[str]:
    words = [f"strategy={strategy}", "participation=uniform", f"participation.per_round={COHORT}"]
    seconds: dict[int, list[float]] = {many: [], 1000: []}
    for _ in range(bench.repeats):
        for clients, each in seconds.items():
            each.append(worker("ours.run", [*_mixture(clients), *words, "rounds=100"]).per_round)
    name = f"A `{strategy}` round of {COHORT} clients out of {many:,}, against out of 1,000"
    return table.costs(name, seconds[many], seconds[1000], LEVEL)


def _mixture(clients: int) -> list[str]:
    return ["data=mixture", f"data.clients={clients}", "data.rows=10", "data.dimensions=10"]


def _em(clients: int, rounds: int) -> list[str]:
    search = ["strategy.components=3", "strategy.starts=1", "strategy.tolerance=0"]
    return [*_mixture(clients), "strategy=fedem", *search, f"rounds={rounds}"]


def _fitted(result: Result) -> Tensors:
    components = result.summary["result"]["components"]
    return {
        "theta": np.array([[*each["coefficients"].values()] for each in components]),
        "sigma": np.array([each["sigma"] for each in components]),
        "weight": np.array([each["weight"] for each in components]),
    }
