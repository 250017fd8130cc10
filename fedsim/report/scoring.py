"""The number that a run is judged by."""

from typing import Any

import numpy as np

from fedsim.base.errors import InputError, suggest
from fedsim.data.scores import MAIN
from fedsim.engine.results import Run

RISING = ("accuracy", "auc", "likelihood", "concordance")
FALLING = ("mse", "loss", "error", "norm", "deviance", "bic", "rounds")


def higher_is_better(metric: str) -> bool:
    return any(word in metric for word in RISING)


def is_known(metric: str) -> bool:
    """Whether its name says which way is better."""
    return any(word in metric for word in RISING + FALLING)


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


def best(runs: list[Run | Exception], metric: str | None) -> int | Exception:
    """Which of a grid's runs wins, or why none does. Test rows have no say."""
    finished = [run for run in runs if isinstance(run, Run)]
    if not finished:
        return next(run for run in runs if isinstance(run, Exception))
    metric = metric or usual_metric(finished[0]).replace("train_", "test_")
    metric = metric.replace("test_", "validation_")
    sign = -1 if higher_is_better(metric) else 1
    losses = [sign * score(run, metric) if isinstance(run, Run) else np.nan for run in runs]
    if np.isnan(losses).all():
        return InputError(
            f"Its grid can't be searched, as no run has {metric}. {hint(finished[0], metric)}"
        )
    return int(np.nanargmin(losses))


def hint(run: Run, metric: str) -> str:
    given = [name for name, value in run.summary["metrics"].items() if value is not None]
    return suggest(metric, [*given, *run.history])
