"""Mixed models against statsmodels and glmer on chem97, and with ten times the clients."""

import os
from pathlib import Path

import pandas as pd

from benchmarks import table
from benchmarks.bench import THREADS, Bench, Failure
from benchmarks.peers import glmer

FIXED = "score ~ gcsecnt + gender + age"
RANDOM = {"A random intercept": "1", "A random intercept and slope": "gcsecnt"}
LOGISTIC = {
    "Logistic, a random intercept": ("1", 1),
    "Logistic, by quadrature at 15 points": ("1", 15),
    "Logistic, a random intercept and slope": ("gcsecnt", 1),
}


def measure(bench: Bench) -> str:
    source = Path(os.environ.get("FEDSIM_DATA", ""), "chem97/chem97.csv")
    if not source.exists():
        return "Skipped, as FEDSIM_DATA does not name a folder with chem97/chem97.csv."
    rows = pd.read_csv(source)
    rows = rows[rows["school"] <= 100] if bench.small else rows
    last = rows["school"].max()
    tiny, few, many = (bench.folder / f"{name}.csv" for name in ("tiny", "few", "many"))
    rows[rows["school"] <= 30].to_csv(tiny, index=False)
    rows.to_csv(few, index=False)
    # Clients with the very same rows would be refused.
    copies = [
        rows.assign(school=rows["school"] + copy * last, score=rows["score"] + copy / 1000)
        for copy in range(10)
    ]
    pd.concat(copies).to_csv(many, index=False)
    worker, peer = bench.worker(), bench.worker()

    def ours(path: Path, random: str) -> tuple[float, float]:
        words = ["data=csv", f"data.path={path}", "data.client=school", "strategy=mixed"]
        formula = f"data.formula={FIXED} + ({random} | school)"
        seconds, result = worker("ours.timed_run", [*words, formula])
        return seconds, result.summary["result"]["log_likelihood"]

    def theirs(path: Path, random: str) -> tuple[float, float]:
        return peer("peers.statsmodels_mixed.run", path, FIXED, random, "school")

    for contestant in (ours, theirs):  # pays for the imports
        contestant(tiny, "1")
    lines, gaps = [], []
    for name, random in RANDOM.items():
        mine, reached = zip(*(ours(few, random) for _ in range(bench.repeats)), strict=True)
        other, best = zip(*(theirs(few, random) for _ in range(bench.slow_repeats)), strict=True)
        gaps.append(reached[0] - best[0])
        if not -1e-4 < gaps[-1] < 1:  # statsmodels may stop short of the maximum
            raise Failure(f"{name}: the log-likelihoods are {reached[0]} and {best[0]}.")
        larger = [ours(many, random)[0] for _ in range(bench.repeats)]
        lines.append(table.costs(f"{name}, against `MixedLM`", mine, other, 1))
        lines.append(table.costs("Ten times the clients, against our own time", larger, mine, 12))
    for name, (random, points) in LOGISTIC.items() if glmer.is_installed() else ():
        formula = f"I(score >= 8) ~ gcsecnt + gender + age + ({random} | school)"
        words = [
            "data=csv",
            f"data.path={few}",
            f"data.formula={formula}",
            f"strategy.points={points}",
        ]
        mine, results = zip(
            *(worker("ours.timed_run", words) for _ in range(bench.repeats)), strict=True
        )
        other, best = peer("peers.glmer.run", few, formula, points)
        if not -1e-3 < (gap := results[0].summary["result"]["log_likelihood"] - best) < 1:
            raise Failure(f"{name}: the log-likelihoods differ by {gap}.")
        lines.append(table.costs(f"{name}, against `glmer`", mine, [other], 1))
    note = (
        f"`{FIXED}` by REML on {len(rows):,} rows of {rows['school'].nunique():,} schools, on "
        f"{THREADS} threads, from reading the file to the results. Our log-likelihood is within "
        f"{max(map(abs, gaps)):.0e} of statsmodels'. The larger table has each school ten times. "
        "The logistic models, which need R and lme4, are of a score of 8 or more."
    )
    return table.render(lines, "Against", note)
