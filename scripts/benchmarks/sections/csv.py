"""From a large table to round 1, against only reading it."""

from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks import table
from benchmarks.bench import THREADS, Bench

ROWS_EACH, NUMBERS = 10, 9
AT_MOST = 3


def measure(bench: Bench) -> str:
    clients = 1000 if bench.small else 100_000
    ours, pandas = bench.worker(), bench.worker()

    def both(path: Path, threads: int) -> tuple[float, float]:
        for worker in (ours, pandas):
            worker("peers.pandas_csv.use_threads", threads)
        words = ["data=csv", f"data.path={path}", "data.client=site", "data.target=y"]
        return ours("ours.seconds_to_prepare", words), pandas("peers.pandas_csv.seconds", path)

    both(_write(bench.folder / "tiny.csv", clients=10), THREADS)  # pays for the imports
    path = _write(bench.folder / "large.csv", clients)
    rows = []
    for threads in (THREADS, 1):
        mine, theirs = zip(*(both(path, threads) for _ in range(bench.repeats)), strict=True)
        rows.append(table.costs(f"Both on {threads} threads", mine, theirs, AT_MOST))
    note = (
        f"{clients * ROWS_EACH:,} rows, {clients:,} clients, {path.stat().st_size / 1e6:.0f} MB. "
        f"The time until ready to train. A row has a client's name, a category, {NUMBERS} numbers "
        "and the target, and the rows are in no order."
    )
    return table.render(rows, "`pandas.read_csv`", note)


def _write(path: Path, clients: int) -> Path:
    rng, count = np.random.default_rng(0), clients * ROWS_EACH
    x, group = rng.standard_normal((NUMBERS, count)), rng.integers(4, size=count)
    y = rng.standard_normal(NUMBERS) @ x + group + rng.standard_normal(count)
    names = pa.array(f"site{number}" for number in range(clients))
    columns = {
        "site": names.take(rng.permutation(count) // ROWS_EACH),
        "region": pa.array(["north", "east", "south", "west"]).take(group),
        **{f"x{number}": column.round(4) for number, column in enumerate(x)},
        "y": y.round(4),
    }
    # pandas would take several times as long to write it as the measurements take.
    csv.write_csv(pa.table(columns), path, csv.WriteOptions(quoting_style="none"))
    return path
