"""A report's runs: how they are read, told apart and laid out in panels."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from fedsim.base import files
from fedsim.base.errors import InputError
from fedsim.engine.results import Run
from fedsim.report import scoring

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


@dataclass(frozen=True)
class Entry:
    """Entries with the same method and case are one experiment's seeds."""

    run: Run
    method: str
    case: dict[str, str] = field(default_factory=dict)  # the settings that are varied, by key
    score: float | None = None  # what a comparison judges it by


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


class RunSet:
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
        return self._judged(metric).rises

    def explained(self, metric: str) -> str:
        """A sentence on what a metric is and which way is better, as far as we know."""
        better = f"{'higher' if self.rises(metric) else 'lower'} is better."
        if meaning := _meaning(metric):
            return f"{metric} is {meaning}; {better}"
        return f"For {metric}, {better}" if self._judged(metric).direction else ""

    def _judged(self, metric: str) -> scoring.Metric:
        direction = self._direction if metric == self.metric else None
        return scoring.Metric.of(metric, direction, (each.first for each in self.experiments))

    @property
    def same_units(self) -> bool:
        """Whether all panels can share a scale."""
        return not {"data", "data.path", "data.target"}.intersection(self.keys)

    def scores(self, experiment: Experiment) -> list[float]:
        return [
            scoring.score(entry.run, self.metric) if entry.score is None else entry.score
            for entry in experiment.entries
        ]

    @property
    def is_analysis(self) -> bool:
        """Whether its runs answer different questions, and so have no score to compare."""
        return any(not entry.run.summary.get("predicts", True) for entry in self.entries)

    def which_run(self, experiment: Experiment) -> str:
        """What ends the title of a chart of its first run, where the page has several."""
        if len(self.entries) > 1 and self.is_analysis:
            return f" ({experiment.first.folder.name})"
        if len(self.entries) > 1:
            return f" ({experiment.label}, seed {experiment.first.config['seed']})"
        return ""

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


# -- A run's tables, with an error that names the file if one is damaged.


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except PermissionError:
        raise files.unreadable(path) from None
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path} is damaged ({error}). Restore it from a copy, or leave this run out."
        ) from None


def read_history(run: Run) -> pd.DataFrame:
    with reading(run.folder / "metrics.jsonl"):
        return run.history


def read_optional(run: Run, name: str) -> pd.DataFrame:
    """A table of numbers that not every run has. It is then empty."""
    with reading(path := run.folder / name):
        return pd.read_csv(path, dtype=float) if path.exists() else pd.DataFrame()


def read_clients(run: Run) -> pd.DataFrame:
    with reading(run.folder / "clients.csv"):
        return run.clients


# -- How runs' configs agree and differ.

TARGET = "._target_"
# They don't make a new case.
IDLE = ("seed", "out", "workdir", "evaluate_every", "experiment", "tensorboard")
ABOUT_THE_QUESTION = ("data.", "partition.", "attack.", "privacy.epsilon")


def flattened(tree: dict[str, Any], prefix: str = "") -> Case:
    """By dotted key, as the values would be typed."""
    flat: Case = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            plain = isinstance(value, str)
            text = value if plain else json.dumps(value, ensure_ascii=False, default=str)
            flat[f"{prefix}{key}"] = text
    return flat


def shared_settings(configs: Sequence[Case]) -> Case:
    return {k: v for k, v in configs[0].items() if all(other.get(k) == v for other in configs)}


def methods_and_cases(runs: Sequence[Run]) -> list[tuple[str, Case]]:
    """A key makes cases unless it only follows from a method or an option, as its defaults do."""
    configs = [_settings(run) for run in runs]
    methods = [_method(run) for run in runs]
    options = [frozenset(i for i in config.items() if i[0].endswith(TARGET)) for config in configs]

    def varies(key: str) -> bool:
        choice = key.partition(".")[0] + TARGET
        seen: dict[object, str | None] = {}
        for config, method, chosen in zip(configs, methods, options, strict=True):
            if key.startswith(ABOUT_THE_QUESTION):  # scores on other data never share a panel
                peers: object = None if key == choice else config.get(choice)
            else:
                peers = method if key.endswith(TARGET) else (method, chosen)
            if seen.setdefault(peers, config.get(key)) != config.get(key):
                return True
        return False

    keys = [key for key in dict.fromkeys(k for config in configs for k in config) if varies(key)]
    models = [option_name(config[f"model{TARGET}"]) for config in configs]
    if len(set(models)) > 1 and f"model{TARGET}" not in keys:
        methods = [f"{method} ({model})" for method, model in zip(methods, models, strict=True)]
    cases = [dict(_as_chosen(k, config[k]) for k in keys if k in config) for config in configs]
    return list(zip(methods, cases, strict=True))


def _as_chosen(key: str, value: str) -> tuple[str, str]:
    """A `_target_` as its group and its option's name."""
    return (key.removesuffix(TARGET), option_name(value)) if key.endswith(TARGET) else (key, value)


def _settings(run: Run) -> Case:
    flat = flattened(run.config)
    return {k: v for k, v in flat.items() if k not in IDLE and not k.endswith((".seed", "_seed"))}


def _method(run: Run) -> str:
    mechanism = run.config["privacy"].get("mechanism")
    return run.summary["strategy"] + (f" + {mechanism}" if mechanism else "")


def is_rehearsal(run: Run) -> bool:
    return (run.summary["privacy"] or {}).get("noise_source") == "seed"


def option_name(target: str) -> str:
    """Ours by the class's name; a user's own in full."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", target.rpartition(".")[2])
    return words.lower() if target.startswith("fedsim.") else target
