"""What a reader must know before comparing one row of a table with another."""

from collections.abc import Iterator

import numpy as np

from fedsim.base.errors import listed
from fedsim.config import declared
from fedsim.data.partition import DEALT_AT_RANDOM
from fedsim.data.split import site_stratifies
from fedsim.engine.results import Run
from fedsim.report import scoring
from fedsim.report.configs import option
from fedsim.report.facts import is_rehearsal
from fedsim.report.row import Row
from fedsim.report.standings import Ranking


def caveats(rows: list[Row], metric: scoring.Metric) -> Iterator[str]:
    """For the rows that have a finished run."""
    varied = {key for row in rows for key in row.case}
    if any(row.at_edge for row in rows):
        yield "* At the edge of its grid: a wider grid may do better."
    yield from _about_scores(rows, metric.name)
    if any(row.folds > 1 for row in rows):
        yield (
            "Each client was scored by a model that was tuned and trained without it, and so by a "
            "method's shared model. The intervals hold for these clients, and a new one may differ."
        )
    splits = {frozenset(map(_split, row.runs)) for row in rows}
    if len(splits) > 1 and not varied & {"data.split_seed", "partition", "partition.seed"}:
        yield "These were not all split alike, so their test rows differ."
    if "participation" not in varied:
        yield from _about_participation(rows)
    if any(is_rehearsal(row.runs[0]) for row in rows):
        yield "Runs with an ε are rehearsals: they show what it would cost, and protect nobody."
    if any(row.privacy for row in rows):
        clipping = [row.name for row in rows if not row.privacy and _clips(row.runs[0])]
        if clipping:
            yield f"These have no noise, but still clip (strategy.clip): {listed(clipping)}."
    strategies = map(declared.strategy, sorted({row.runs[0].summary["strategy"] for row in rows}))
    yield from (each.note for each in sorted(strategies, key=lambda s: s.rank) if each.note)


def _about_scores(rows: list[Row], metric: str) -> Iterator[str]:
    constants = np.array([row.mean(f"constant_{metric}") for row in rows])
    if np.allclose(constants, constants[0]):
        yield f"A constant prediction scores {constants[0]:.4g}."
    first = rows[0].runs[0]
    if metric.startswith("train_") and scoring.usual_metric(first).startswith("train_"):
        yield "There are no test rows, so these scores favour whatever overfits."


def about_intervals(rankings: list[Ranking], metric: str) -> Iterator[str]:
    others = [each for ranking in rankings for each in ranking.standings[1:]]
    if not others:
        return
    about_rows = scoring.is_about_rows(others[0].row.runs[0], metric)
    if sure := [each for each in others if np.isfinite(each.margin)]:
        luck = ["the held-out rows"] * about_rows + ["the seeds"] * bool(sure[0].row.by_seed()[1:])
        yield (
            "A difference is from the best row. Its interval is paired, and allows for the luck of "
            f"{' and of '.join(luck)}."
        )
    if len(sure) < len(others):
        yield (
            "An interval needs exact scores on several groups of held-out rows or clients. AUC "
            "has one only for two classes, and only where no site has min_cell. A module's score "
            "that isn't a mean of its rows' own has none."
            if about_rows
            else "An interval for this metric needs two seeds or more."
        )


def _about_participation(rows: list[Row]) -> Iterator[str]:
    schedules: dict[str, list[str]] = {}
    for row in rows:
        schedule = option(row.runs[0].config["participation"]["_target_"])
        schedules.setdefault(schedule, []).append(row.name)
    if len(schedules) > 1:
        each = "; ".join(f"{name} for {listed(some, 3)}" for name, some in schedules.items())
        yield f"Participation differs too: {each}. participation= sets one for all."


def _split(run: Run) -> tuple[object, ...]:
    config, privacy = run.config, run.summary["privacy"] or {}
    made_up = "natural" if _has_own_clients(run) else config["partition"].get("seed", "natural")
    by_class = "test_accuracy" in run.summary["metrics"]
    at_sites = "cluster" in config["runtime"]
    unstratified = by_class and at_sites and not site_stratifies(privacy.get("unit"))
    partition = config["seed"] if made_up is None else made_up
    return config["data"]["split_seed"], partition, unstratified


def _has_own_clients(run: Run) -> bool:
    """Whether `partition=auto` found them. Otherwise it has settings, or it has warned."""
    partition = run.config["partition"]
    if option(partition["_target_"]) != "auto" or DEALT_AT_RANDOM in run.summary["warnings"]:
        return False
    return partition["clients"] is None and partition["seed"] is None


def _clips(run: Run) -> bool:
    return isinstance(run.config["strategy"].get("clip"), int | float)
