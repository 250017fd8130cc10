"""Shared by the measurement scripts: quiet runs that are remembered, and a search on a grid."""

import contextlib
import io
import itertools
import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import fedsim

REMEMBERED = Path("runs/measurements.jsonl")  # delete it to measure afresh
SEEDS = (0, 1, 2)

Outcome = dict[str, Any]


def outcome(words: str) -> Outcome:
    """A run's summary. Empty if the run diverged."""
    REMEMBERED.parent.mkdir(exist_ok=True)
    REMEMBERED.touch()
    for line in REMEMBERED.read_text().splitlines():
        if (known := json.loads(line))["words"] == words:
            return known["outcome"]
    silence = io.StringIO()
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(silence),
        contextlib.redirect_stderr(silence),
    ):
        try:
            found = fedsim.run(f"{words} out={folder}").summary
        except fedsim.RunError:
            found = {}
    with REMEMBERED.open("a") as file:
        file.write(json.dumps({"words": words, "outcome": found}) + "\n")
    return found


def tuned(
    words: str,
    grid: dict[str, Sequence[Any]],
    merit: Callable[[Outcome], float],
    seeds: Sequence[int] = SEEDS,
) -> tuple[str, list[Outcome]]:
    """The grid's best point on seed 0, starred where at an edge, and each seed's run there."""

    def at(point: Sequence[Any], seed: int) -> Outcome:
        return outcome(" ".join([words, *map("{}={}".format, grid, point), f"seed={seed}"]))

    points = itertools.product(*grid.values())
    best = max(points, key=lambda point: merit(at(point, 0)) if at(point, 0) else -np.inf)
    labels = [
        f"{value}{'*' * (value in (values[0], values[-1]))}"
        for value, values in zip(best, grid.values(), strict=True)
    ]
    return ", ".join(labels), [at(best, seed) for seed in seeds]


def spread(values: Sequence[float], form: str) -> str:
    if len(values) == 1:
        return f"{values[0]:{form}}"
    return f"{np.mean(values):{form}} ± {np.std(values, ddof=1):{form}}"


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main(usage: str, *tables: Callable[[str], None]) -> None:
    by_name = {table.__name__: table for table in tables}
    if len(sys.argv) < 2 or sys.argv[1] not in by_name:
        sys.exit(f"{usage}\nThe tables are {', '.join(by_name)}.")
    by_name[sys.argv[1]](sys.argv[2] if sys.argv[2:] else "data")
