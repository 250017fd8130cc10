"""FedAvg with attention, BatchNorm and an LSTM, against a plain loop and against pfl."""

from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import table
from benchmarks.bench import THREADS, Bench, Failure, Worker
from benchmarks.results import agree
from benchmarks.sections.pfl import PYTHON
from benchmarks.workloads import BATCH, CLASSES, FEATURES, LR, TOKENS, VOCABULARY

ROWS = 50
# Each model of peers/layered.py, with its name and how many times as fast as the loop it must be.
MODELS = {"Transformer": ("Transformer", 4), "normed": ("BatchNorm MLP", 6), "Lstm": ("LSTM", 2)}
SEQUENCES = ("Transformer", "Lstm")  # pfl doesn't average BatchNorm's statistics


def measure(bench: Bench) -> str:
    if not PYTHON.exists():
        raise Failure("pfl is not installed.")
    ours = {threads: bench.worker(threads) for threads in (1, THREADS)}
    pfl = {threads: bench.worker(threads, PYTHON) for threads in ours}
    rows = [row for model in MODELS for row in _compare(bench, model, ours, pfl)]
    note = (
        f"A round of FedAvg on a user's own module, with 50 clients of {ROWS} rows in batches of "
        f"{BATCH}. Each side has its better thread count. The gap is the distance between the two "
        "final models, as a share of the way that they came."
    )
    return table.render(rows, "Peer", note, more=["Threads", "Gap"])


def _compare(
    bench: Bench, model: str, ours: dict[int, Worker], pfl: dict[int, Worker]
) -> list[list[str]]:
    (name, at_least), path = MODELS[model], _file(bench, model)
    words = [
        *("data=npz", f"data.path={path}", "data.scale=none", f"rounds={2 if bench.small else 5}"),
        *(f"model._target_=benchmarks.peers.layered.{model}", "strategy=fedavg"),
        *(f"strategy.lr={LR}", f"strategy.batch_size={BATCH}", "strategy.shuffle=false"),
    ]
    start = ours[1]("ours.start", words)
    peers = {"a plain loop": (ours, "peers.layered.run", at_least)}
    if model in SEQUENCES:
        peers["pfl"] = (pfl, "peers.pfl_fedavg.run_layered", 1)
    seconds: dict[str, dict[int, list[float]]] = {
        side: {threads: [] for threads in ours} for side in ("ours", *peers)
    }
    gaps = dict.fromkeys(peers, 0.0)
    for threads in [*ours] * bench.repeats:
        one = ours[threads]("ours.run", words)
        seconds["ours"][threads].append(median(one.warm))
        for peer, (workers, job, _) in peers.items():
            other = workers[threads](job, path, model, start)
            seconds[peer][threads].append(median(other.warm))
            gaps[peer] = max(gaps[peer], agree(name, one.tensors, other.tensors, start.tensors))
    best = {side: min(ours, key=lambda n: median(each[n])) for side, each in seconds.items()}
    mine = seconds["ours"][best["ours"]]
    return [
        [
            *table.faster(f"{name}, against {peer}", mine, seconds[peer][best[peer]], required),
            *(f"{best['ours']} and {best[peer]}", f"{gaps[peer]:.0e}"),
        ]
        for peer, (_, _, required) in peers.items()
    ]


def _file(bench: Bench, model: str) -> Path:
    """Each client has a test row too, as a run with none would end by scoring all its rows."""
    rng, ids = np.random.default_rng(0), np.arange(5 if bench.small else 50)
    client = np.r_[ids.repeat(ROWS), ids]
    y = rng.integers(CLASSES, size=len(client))
    if model in SEQUENCES:
        x = y[:, None] + rng.integers(VOCABULARY - CLASSES + 1, size=(len(y), TOKENS))
    else:
        x = (rng.normal(size=(CLASSES, FEATURES))[y] + rng.normal(size=(len(y), FEATURES))) / 2
    path = bench.folder / f"{model}.npz"
    x = x if model in SEQUENCES else x.astype(np.float32)
    np.savez(path, x=x, y=y, client=client, is_test=np.arange(len(y)) >= len(ids) * ROWS)
    return path
