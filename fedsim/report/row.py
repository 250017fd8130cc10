"""One method in one case, over its seeds."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedsim.base.errors import Diverged
from fedsim.config.overrides import Settings, as_words
from fedsim.engine.results import Run
from fedsim.report import scoring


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
        """Why it has no score, or has it from only some of its seeds."""
        if self.faults:
            return "failed"
        # Such a run has a constant's score, and its own is not a finite number.
        blew_up = np.isnan(self.mean(metric)) and np.isfinite(self.mean(f"constant_{metric}"))
        return "diverged" if self.failures or blew_up else ""
