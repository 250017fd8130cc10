"""EM's search against the released commit's: rounds, bytes and time, and how good the fit is."""

import os
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import released, table
from benchmarks.bench import Bench, Failure, Worker

Runs = list[tuple[float, dict[str, Any]]]  # each one's seconds and summary

ALIKE = 1e-3  # of BIC; a likelihood with many peaks gives another for each seed


def measure(bench: Bench) -> str:
    ours, other = bench.worker(1), bench.worker(1, released.python(bench))
    rows = []
    for name, words, most_rounds in _tables():
        new, old = _both(ours, other, words, range(1 if bench.small else 5))
        rounds = [[summary["rounds"] for _, summary in runs] for runs in (new, old)]
        megabytes = [[summary["bytes_sent"] / 1e6 for _, summary in runs] for runs in (new, old)]
        limit, bics = round(most_rounds / median(rounds[1]), 2), _bics(new, old)
        rows.append(table.costs(f"{name}: rounds", *rounds, limit, "") + bics)
        rows.append(table.costs(f"{name}: bytes", *megabytes, 0.2, "MB") + bics)

    columns = 10 if bench.small else 80
    words = ["data=mixture", "data.clients=50", "data.rows=80", f"data.dimensions={columns}"]
    new, old = _both(ours, other, words, range(bench.slow_repeats))
    seconds = [[each for each, _ in runs] for runs in (new, old)]
    name = f"{columns} columns, 4,000 rows and 50 clients"
    rows.append(table.costs(name, *seconds, 0.2) + _bics(new, old))
    note = "Whole runs on one thread, with a seed each. Exam is left out without FEDSIM_DATA."
    return table.render(rows, "Released", note, more=["Median BIC", "Released BIC"])


def _tables() -> list[tuple[str, list[str], int]]:
    # With no data named, a run takes gapminder's life expectancy by year.
    tables = [("gapminder, 4 components", ["strategy.components=4"], 40)]
    if (path := Path(os.environ.get("FEDSIM_DATA", ""), "exam/exam.csv").absolute()).exists():
        exam = ["data=csv", f"data.path={path}", "data.client=school", "data.target=normexam"]
        one_column = [*exam, "data.features=[standLRT]", "strategy.components=3"]
        tables += [("exam, 3 components", one_column, 40), ("exam, all columns, auto", exam, 100)]
    return tables


def _both(ours: Worker, other: Worker, words: list[str], seeds: range) -> list[Runs]:
    sides = []
    for worker in (ours, other):
        runs = [worker("ours.timed_run", [*words, f"seed={seed}"]) for seed in seeds]
        sides.append([(seconds, result.summary) for seconds, result in runs])
    new, old = map(_bic, sides)
    if not new < old + ALIKE * abs(old):
        raise Failure(f"EM with {' '.join(words)}: BIC is {new:.1f}, and was {old:.1f}.")
    return sides


def _bic(runs: Runs) -> float:
    return median(summary["result"]["bic"] for _, summary in runs)


def _bics(*sides: Runs) -> list[str]:
    return [f"{_bic(runs):.1f}" for runs in sides]
