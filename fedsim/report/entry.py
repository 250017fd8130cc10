"""A run's place in a report."""

from dataclasses import dataclass, field

from fedsim.engine.results import Run


@dataclass(frozen=True)
class Entry:
    """Entries with the same method and case are one experiment's seeds."""

    run: Run
    method: str
    case: dict[str, str] = field(default_factory=dict)  # the settings that are varied, by key
    score: float | None = None  # what a comparison judges it by
