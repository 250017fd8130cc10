"""A report's runs, grouped into experiments and laid out in panels."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from fedsim.engine.results import Run
from fedsim.report import scoring
from fedsim.report.entry import Entry

MOST_PANELS = 12  # of a figure
MOST_SEEDS = 20
MOST_SERIES = 10  # in a panel
MOST_DETAILED = 4  # experiments of a kind that get figures of their own
MEANINGS = {
    "mse": "the mean squared error of the predictions",
    "accuracy": "the share of rows whose class is predicted correctly",
    "log_loss": "the mean surprise at the true class",
    "brier": "the mean squared error of the predicted chances",
    "auc": "the chance that a row of a class is ranked above a row outside it",
    "concordance": "the share of a client's pairs in which the higher hazard fails first",
    "train_loss": "the loss that training minimises",
    "gradient_norm": "the size of the loss's gradient, which is 0 where training has converged",
    "error": "the largest distance between a group's fitted slopes and its true ones",
    "log_likelihood": "how well the fitted model explains the training rows",
    "deviance": "the regression's misfit on the training rows",
}

Case = dict[str, str]
T = TypeVar("T")


@dataclass
class Experiment:
    """One method in one case, over its seeds."""

    method: str
    case: Case
    entries: list[Entry] = field(default_factory=list)

    @property
    def first(self) -> Run:
        return self.entries[0].run

    @property
    def label(self) -> str:
        return " with ".join(filter(None, [self.method, title(self.case, " ")]))


class Study:
    def __init__(
        self, entries: Sequence[Entry], metric: str | None, direction: str | None = None
    ) -> None:
        found: dict[object, Experiment] = {}
        for entry in entries:
            key = entry.method, frozenset(entry.case.items())
            found.setdefault(key, Experiment(entry.method, entry.case)).entries.append(entry)
        self.entries, self.experiments = entries, list(found.values())
        self.usual_metric = scoring.usual_metric(entries[0].run)
        self.metric, self._direction = metric or self.usual_metric, direction
        self.keys = list(dict.fromkeys(key for entry in entries for key in entry.case))
        methods = dict.fromkeys(entry.method for entry in entries)
        self._numbers = {method: number for number, method in enumerate(methods)}

    def number(self, series: str) -> int:
        """Of its style, which is the same in all figures."""
        return self._numbers.setdefault(series, len(self._numbers))

    def rises(self, metric: str) -> bool:
        """Whether higher is better."""
        return scoring.Metric(metric, self._direction if metric == self.metric else None).rises

    def explained(self, metric: str) -> str:
        """A sentence on what a metric is, if we know it."""
        if not (meaning := _meaning(metric)):
            return ""
        return f"{metric} is {meaning}; {'higher' if self.rises(metric) else 'lower'} is better."

    @property
    def same_units(self) -> bool:
        """Whether all panels can share a scale."""
        return not {"data", "data.path", "data.target"}.intersection(self.keys)

    def scores(self, experiment: Experiment) -> list[float]:
        return [
            scoring.score(entry.run, self.metric) if entry.score is None else entry.score
            for entry in experiment.entries
        ]

    def panels(
        self, notes: list[str], across: Callable[[str], bool] = lambda key: False
    ) -> dict[str, list[Experiment]]:
        """By title, one for each case. The keys that go `across` a panel don't split it.

        An experiment that lacks a key, as a baseline lacks ε, is in every panel that it fits.
        """
        cases = [{k: v for k, v in e.case.items() if not across(k)} for e in self.experiments]
        distinct = list({frozenset(case.items()): case for case in cases}.values())
        fullest = [a for a in distinct if not any(a.items() < b.items() for b in distinct)]
        pairs = list(zip(self.experiments, cases, strict=True))
        return {
            title(panel): [
                experiment for experiment, case in pairs if case.items() <= panel.items()
            ]
            for panel in capped(fullest, MOST_PANELS, "cases", notes)
        }


def capped(items: Iterable[T], most: int, what: str, notes: list[str]) -> list[T]:
    """The first few. If there are more, `notes` is told."""
    items = list(items)
    note = f"Only the first {most:,} of {len(items):,} {what} are shown."
    if len(items) > most and note not in notes:
        notes.append(note)
    return items[:most]


def title(case: Case, between: str = ", ") -> str:
    return between.join(f"{key}={value}" for key, value in case.items())


def _meaning(metric: str) -> str | None:
    name = metric.rpartition(".")[2]
    part, _, rest = name.partition("_")
    rows = {"test": "held-out test", "validation": "validation", "train": "the training"}.get(part)
    if name not in MEANINGS and rows and rest in MEANINGS:
        return f"{MEANINGS[rest]}, on {rows} rows"
    return MEANINGS.get(name)
