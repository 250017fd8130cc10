"""The number that a run is judged by."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedsim.base.errors import InputError, suggest
from fedsim.engine.results import Run
from fedsim.metrics.scores import MAIN

RISING = "accuracy|auc|auroc|likelihood|concordance|f1|r2|precision|recall|specificity|dice|iou|mcc"
FALLING = "r?mse|mae|loss|error|gradient_norm|deviance|[ab]ic|brier|rounds|seconds|bytes_.*"
# A name's last word says what it is: accuracy_drop is no accuracy.
KNOWN = re.compile(
    rf"(\w+[._])*?((?P<rising>{RISING})|{FALLING})"
    r"(_(score|rate|macro|micro|total|per_round|(top|at)?_?\d+))*"
    r"(_spread\.(mean|min|median|max|worst_decile))?"
)
TURNED = re.compile(r"(?<![a-z])(neg|negative|minus|inverse|inv)(?![a-z])")
ABOUT_ROWS = re.compile(r"(?<![a-z])(test|validation)_|concordance")


@dataclass(frozen=True)
class Metric:
    name: str
    direction: str | None = None  # higher or lower, where the user or a method has said so

    @classmethod
    def of(cls, name: str, direction: str | None, runs: Iterable[Run]) -> "Metric":
        """The user's direction, or else the one on which the methods that declare any agree."""
        key = name.removeprefix("result.")
        declared = {run.summary.get("directions", {}).get(key) for run in runs} - {None}
        return cls(name, direction or (declared.pop() if len(declared) == 1 else None))

    @property
    def rises(self) -> bool:
        return (self.direction or usual_direction(self.name)) == "higher"

    def require_direction(self) -> None:
        if not (self.direction or usual_direction(self.name)):
            raise InputError(
                f"fedsim can't tell whether a higher or a lower {self.name} is better. "
                "Add direction=higher or direction=lower."
            )

    def loss(self, scores: Any) -> Any:
        return -scores if self.rises else scores


def usual_direction(metric: str) -> str | None:
    """The better way, if the name tells it."""
    if TURNED.search(name := metric.lower()) or not (known := KNOWN.fullmatch(name)):
        return None
    return "higher" if known["rising"] else "lower"


def is_about_rows(run: Run, metric: str) -> bool:
    """Whether it is a score on some rows, and so has their luck in it."""
    return bool(ABOUT_ROWS.search(metric)) or metric.partition(".")[0] in run.summary["metrics"]


def usual_metric(run: Run) -> str:
    metrics, result = run.summary["metrics"], run.summary["result"]
    if not metrics and "concordance" in result:
        return "result.test_concordance" if "test_concordance" in result else "result.concordance"
    main = next((name for name in MAIN if f"test_{name}" in metrics), MAIN[0])
    return f"train_{main}" if f"train_{main}" in metrics else f"test_{main}"


def score(run: Run, metric: str) -> float:
    """A key of the summary's metrics; a path in it; or the last tenth of a logged column."""
    if run.summary["metrics"].get(metric, 0) is None:  # not finite, whatever it was before
        return np.nan
    for root in (run.summary["metrics"], run.summary):
        value: Any = root
        for key in metric.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if isinstance(value, int | float):
            return float(value)
    if metric in run.history and len(logged := run.history[metric].dropna()):
        return float(logged.tail(max(1, len(logged) // 10)).mean())
    return np.nan


def is_given(run: Run, metric: str) -> bool:
    """Even if it isn't finite."""
    return (
        metric in run.summary["metrics"]
        or metric in run.history
        or bool(np.isfinite(score(run, metric)))
    )


def counted(folds: list[Run], metric: str) -> list[Run]:
    """A client with one class has no AUC, which is no fault of the method's."""
    return [run for run in folds if "auc" not in metric or np.isfinite(score(run, metric))]


def over_folds(folds: list[Run], metric: str) -> float:
    """A score on test rows is weighted by their number."""
    if not (folds := counted(folds, metric)):
        return np.nan
    rows = [run.summary["metrics"].get("test_rows", 1) if "test_" in metric else 1 for run in folds]
    scores = [score(run, metric) for run in folds]
    return float(np.average(scores, weights=rows)) if folds[1:] else scores[0]


def best(runs: list[Run | Exception], metric: str | None, direction: str | None) -> int | Exception:
    """Which of a grid's runs wins, or why none does. Test rows have no say."""
    finished = [run for run in runs if isinstance(run, Run)]
    if not finished:
        return next(run for run in runs if isinstance(run, Exception))
    metric = metric or usual_metric(finished[0]).replace("train_", "test_")
    metric = metric.replace("test_", "validation_")
    scores = [score(run, metric) if isinstance(run, Run) else np.nan for run in runs]
    losses = Metric(metric, direction).loss(np.array(scores))
    if np.isnan(losses).all():
        return InputError(
            f"Its grid can't be searched, as no run has {metric}. {hint(finished[0], metric)}"
        )
    # A rate that blows up at once keeps the untrained model, which can beat an attacked one.
    sound = np.where([isinstance(run, Run) and is_ruined(run) for run in runs], np.nan, losses)
    return int(np.nanargmin(losses if np.isnan(sound).all() else sound))


def is_ruined(run: Run) -> bool:
    """Whether an attack ended it early, with the scores of its last good model."""
    return run.summary.get("ruined", False)


def hint(run: Run, metric: str) -> str:
    given = [name for name, value in run.summary["metrics"].items() if value is not None]
    results = [f"result.{name}" for name in run.summary["result"]]
    return suggest(metric, [*given, *run.history, *results])
