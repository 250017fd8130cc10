"""EM's search against the released commit's: rounds, bytes and time, for a fit that is as good."""

from statistics import median
from typing import Any

from benchmarks import released, table
from benchmarks.bench import Bench, Failure, Worker

Summary = dict[str, Any]

SAME = 0.1  # of BIC


def measure(bench: Bench) -> str:
    ours, other = bench.worker(1), bench.worker(1, released.python(bench))
    rows = []
    for size, most_rounds in ((4, 40), ("auto", 100)):
        # With no data named, a run takes gapminder's life expectancy by year.
        words = [f"strategy.components={size}"]
        (_, new), (_, old) = _both(ours, other, words, range(1 if bench.small else 5))
        name, rounds = f"gapminder, `components={size}`", [[s["rounds"] for s in new]]
        rounds.append([s["rounds"] for s in old])
        megabytes = [[s["bytes_sent"] / 1e6 for s in each] for each in (new, old)]
        rows += [
            table.costs(f"{name}: rounds", *rounds, round(most_rounds / median(rounds[1]), 2), ""),
            table.costs(f"{name}: bytes", *megabytes, 0.2, "MB"),
        ]

    # The release takes minutes to try 8 sizes with 80 columns, so both sides stop at 4.
    columns = 10 if bench.small else 80
    words = ["data=mixture", "data.clients=50", "data.rows=80", f"data.dimensions={columns}"]
    words.append("strategy.max_components=4")
    (new_seconds, _), (old_seconds, _) = _both(ours, other, words, range(bench.slow_repeats))
    name = f"{columns} columns, 4,000 rows, 50 clients and up to 4 components"
    rows.append(table.costs(name, new_seconds, old_seconds, 0.2))
    note = "Whole runs on one thread, with a seed each. Our median BIC is as low as the release's."
    return table.render(rows, "Released", note)


def _both(
    ours: Worker, other: Worker, words: list[str], seeds: range
) -> list[tuple[list[float], list[Summary]]]:
    """For each side, the seconds and the summaries of its runs."""
    sides = []
    for worker in (ours, other):
        runs = [worker("ours.timed_run", [*words, f"seed={seed}"]) for seed in seeds]
        sides.append(([seconds for seconds, _ in runs], [result.summary for _, result in runs]))
    new, old = (median(s["result"]["bic"] for s in summaries) for _, summaries in sides)
    if not new < old + SAME:
        raise Failure(f"EM with {' '.join(words)}: BIC is {new:.1f}, and was {old:.1f}.")
    return sides
