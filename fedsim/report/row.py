"""One method in one case, over its seeds."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedsim.config.overrides import Settings, as_words
from fedsim.engine.results import Run
from fedsim.report import scoring


@dataclass(frozen=True)
class Row:
    method: str
    case: Settings
    runs: list[Run] = field(default_factory=list)  # one for each seed that finished
    failures: list[Exception] = field(default_factory=list)
    chosen: Settings = field(default_factory=dict)  # from its grid
    at_edge: list[str] = field(default_factory=list)  # those keys of `chosen`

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

    def mean(self, metric: str) -> float:
        return float(np.mean([scoring.score(run, metric) for run in self.runs] or np.nan))
