"""A comparison's rows, with each one's difference from its best rival, and that in words."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedsim.base.errors import Diverged
from fedsim.config.overrides import Settings, as_words
from fedsim.engine.results import Run
from fedsim.metrics import paired
from fedsim.metrics.scores import GROUPS_FILE
from fedsim.report import scoring
from fedsim.report.runs import read_optional, shared_settings
from fedsim.report.scoring import Metric

# -- One method in one case, over its seeds.


@dataclass(frozen=True)
class Row:
    method: str
    case: Settings
    runs: list[Run] = field(default_factory=list)  # for each seed that finished, one a fold
    failures: list[Exception] = field(default_factory=list)
    chosen: Settings = field(default_factory=dict)  # from its grid
    at_edge: list[str] = field(default_factory=list)  # those keys of `chosen`
    folds: int = 1  # more where each client is left out in turn

    @property
    def name(self) -> str:
        return " ".join([self.method, *as_words(self.case)])

    @property
    def privacy(self) -> dict[str, Any]:
        return (self.runs[0].summary["privacy"] or {}) if self.runs else {}

    @property
    def promise(self) -> str:
        """What its ε means."""
        meaning = "for each {unit}, with {trust} trust, at δ={delta:g}"
        return meaning.format(**self.privacy) if self.privacy else ""

    @property
    def faults(self) -> list[Exception]:
        """The failures that are no result of the method's."""
        return [error for error in self.failures if not isinstance(error, Diverged)]

    def by_seed(self) -> list[list[Run]]:
        return [self.runs[i : i + self.folds] for i in range(0, len(self.runs), self.folds)]

    def scores(self, metric: str) -> list[float]:
        """One for each seed."""
        return [scoring.over_folds(runs, metric) for runs in self.by_seed()]

    def mean(self, metric: str) -> float:
        return float(np.mean(self.scores(metric) or np.nan))

    def status(self, metric: str) -> str:
        """Why it has no score, or has it from only some of its seeds or rounds."""
        if self.faults:
            return "failed"
        # Such a run has a constant's score, and its own is not a finite number.
        blew_up = np.isnan(self.mean(metric)) and np.isfinite(self.mean(f"constant_{metric}"))
        if self.failures or blew_up:
            return "diverged"
        return "ruined" if any(map(scoring.is_ruined, self.runs)) else ""

    def leads_over_constant(self, metric: Metric) -> np.ndarray:
        """For each seed; above 0 where it beats a constant prediction."""
        constants = np.array(self.scores(f"constant_{metric.name}"))
        return metric.loss(constants - self.scores(metric.name))


# -- The rows, ranked.

# Keys of the data that change the model's inputs, and leave the question as it is.
INPUTS = ("data.features", "data.exclude", "data.categorical", "data.transform", "data.public")
ROUNDING = 1e-6  # of a score: two ways to the same model can differ by this much
MOST_NAMED = 8


@dataclass(frozen=True)
class Standing:
    row: Row
    label: str  # tells it from its rivals
    difference: float  # its score less the best
    margin: float  # half of the 95% interval's width; NaN where there is none

    @property
    def low(self) -> float:
        return self.difference - self.margin

    @property
    def high(self) -> float:
        return self.difference + self.margin


@dataclass(frozen=True)
class Ranking:
    """Rows that answer the same question on the same terms."""

    case: str  # what sets them apart from the table's other rows
    standings: list[Standing]  # the best first

    def verdict(self, metric: Metric) -> str:
        best = [each.label for each in self.standings if not each.difference]
        rest = self.standings[len(best) :]
        close = [each for each in rest if abs(each.difference) <= each.margin]
        # Seeds that blow up differ so widely that their interval holds anything.
        learns = bool(close) and (self.standings[0].row.leads_over_constant(metric) > 0).all()
        lost = [e.label for e in close if learns and (e.row.leads_over_constant(metric) < 0).all()]
        level = [each.label for each in close if each.label not in lost]
        worse = [each.label for each in rest if abs(each.difference) > each.margin]
        unsure = [each.label for each in rest if np.isnan(each.margin)]
        score = self.standings[0].row.mean(metric.name)
        words = (
            f"{f'With {self.case}, ' if self.case else ''}{_are(best)} best, with the "
            f"{'highest' if metric.rises else 'lowest'} {metric.name}, {score:.4g}"
        )
        leader = "them" if best[1:] else "it"
        words += f", but {_and(level)} can't be told apart from {leader}." if level else "."
        if worse:
            words += f" With 95% confidence, {_are(worse)} worse."
        if lost:
            words += f" With every seed, {_are(lost)} worse than a constant prediction."
        if unsure:
            words += f" Nothing says how sure the lead over {_and(unsure)} is."
        return words


def rankings(rows: list[Row], metric: Metric) -> list[Ranking]:
    """Rivals share the data, the budget and its meaning: as many as leave some row a rival."""
    ranked = [row for row in rows if np.isfinite(row.mean(metric.name)) and not row.failures]
    for shared in (3, 2, 1):
        by_terms: dict[Hashable, list[Row]] = {}
        for row in ranked:
            terms = _question(row), _budget(row), row.promise
            by_terms.setdefault(terms[:shared], []).append(row)
        if len(groups := list(by_terms.values())) < len(ranked):
            break
    return [_ranking(group, metric, alone=len(groups) == 1) for group in groups]


def _question(row: Row) -> Hashable:
    keys = [key for key in row.case if key.startswith(("data", "partition"))]
    same = frozenset((key, row.case[key]) for key in keys if not key.startswith(INPUTS))
    # An attack changes which clients are scored, and may be one method's own.
    return same, rows_kept(row), str(row.runs[0].config.get("attack"))


def rows_kept(row: Row) -> Hashable:
    """Where incomplete rows are left out, other inputs can mean other rows."""
    run = row.runs[0]
    if run.config["data"].get("missing") != "drop" or not any(
        key.startswith(INPUTS) for key in row.case
    ):
        return None
    gaps = run.table("missing")["column"] if (run.folder / "missing.csv").exists() else ()
    counts = (run.summary["metrics"].get(f"{part}_rows") for part in ("train", "test"))
    return frozenset(gaps), *counts  # secure sums tell only the counts


def _budget(row: Row) -> tuple[float | None, ...]:
    return tuple(row.runs[0].config["privacy"].get(key) for key in ("epsilon", "delta"))


def _ranking(rows: list[Row], metric: Metric, alone: bool) -> Ranking:
    shared = shared_settings([row.case for row in rows])
    rows = sorted(rows, key=lambda row: metric.loss(row.mean(metric.name)))
    best = rows[0]
    its_scores = _scores(best, metric.name) if len(rows) > 1 else None

    def standing(row: Row) -> Standing:
        own = {key: value for key, value in row.case.items() if key not in shared}
        label = " ".join([row.method, *as_words(own)])
        if row is best:
            return Standing(row, label, 0.0, 0.0)
        score, scores, margin = row.mean(metric.name), _scores(row, metric.name), np.nan
        if scores is not None and its_scores is not None:
            counts = metric.name.endswith("_accuracy")
            margin = paired.margin(scores, its_scores, _seeds(row) == _seeds(best), counts)
        difference = score - best.mean(metric.name)
        if abs(difference) <= 1e-12 * abs(score):  # a mean of seeds rounds
            difference = 0.0
        return Standing(row, label, difference, float(np.maximum(margin, ROUNDING * abs(score))))

    epsilon = _budget(best)[0]
    case = " ".join(as_words(shared)) or (f"ε={epsilon:g}" if epsilon else "no privacy")
    return Ranking("" if alone else case, list(map(standing, rows)))


def _seeds(row: Row) -> list[int]:
    return [runs[0].config["seed"] for runs in row.by_seed()]


def _scores(row: Row, metric: str) -> paired.Scores | None:
    """None for a score of some rows whose luck the runs don't tell."""
    by_seed = np.array(row.scores(metric))
    if not scoring.is_about_rows(row.runs[0], metric):
        return paired.Scores(by_seed)
    name = metric.removeprefix("metrics.")
    columns = [name, "validation_rows" if "validation_" in name else "test_rows"]
    sums = []
    for runs in row.by_seed():
        tables = [read_optional(run, GROUPS_FILE) for run in scoring.counted(runs, metric)]
        if not all(column in table for table in tables for column in columns):
            return None
        sums.append(np.sum([table[columns].to_numpy(float).T for table in tables], axis=0))
    return paired.Scores(by_seed, *np.swapaxes(sums, 0, 1))


def _are(names: list[str]) -> str:
    return f"{_and(names)} {'are' if names[1:] else 'is'}"


def _and(names: list[str]) -> str:
    if len(names) > MOST_NAMED:
        names = [*names[: MOST_NAMED - 1], f"{len(names) - MOST_NAMED + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
