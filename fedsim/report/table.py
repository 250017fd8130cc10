"""A comparison's table: a row for each method in each case."""

import re
from collections.abc import Iterable
from functools import cached_property
from string import ascii_lowercase
from typing import Any

import numpy as np
import pandas as pd
from rich import filesize

from fedsim.base.errors import InputError, listed
from fedsim.config.overrides import as_words
from fedsim.engine.results import Run
from fedsim.report import scoring
from fedsim.report.by_site import SiteTables, site_tables
from fedsim.report.caveats import about_intervals, caveats
from fedsim.report.entry import Entry
from fedsim.report.row import Row
from fedsim.report.standings import rankings

MOST_VERDICTS = 12
LEFT_OUT = "left out"  # the key of a fold's case


class ComparisonTable:
    def __init__(self, rows: list[Row], metric: str | None, direction: str | None = None) -> None:
        self._rows, self._first = rows, next(row.runs[0] for row in rows if row.runs)
        self.metric = scoring.Metric(metric or scoring.usual_metric(self._first), direction)
        if metric and np.isnan([row.mean(metric) for row in rows]).all():
            raise InputError(f"No run has metric={metric}. {scoring.hint(self._first, metric)}")
        self.rankings = rankings(rows, self.metric)
        self._contested = [each for each in self.rankings if each.standings[1:]]
        self._standings = {id(s.row): s for each in self.rankings for s in each.standings}
        self._keys = list(dict.fromkeys(key for row in rows for key in row.case))
        promises = list(dict.fromkeys(row.promise for row in rows if row.promise))
        self._marks = dict(zip(promises, ascii_lowercase, strict=False)) if promises[1:] else {}
        self.title = self.metric.name
        if any(row.by_seed()[1:] for row in rows):
            self.title += ": mean ± standard deviation over seeds"

    def verdicts(self) -> list[str]:
        """Which methods are best, and which can't be told apart from them."""
        return [each.verdict(self.metric) for each in self._contested[:MOST_VERDICTS]]

    @cached_property
    def by_site(self) -> list[SiteTables]:
        """Where methods compete, or the clients were left out in turn."""
        wanted = [r for r in self.rankings if r.standings[1:] or r.standings[0].row.folds > 1]
        return list(filter(None, (site_tables(ranking, self.metric) for ranking in wanted)))

    def numbers(self) -> pd.DataFrame:
        return pd.DataFrame([self._numbers(row) for row in self._rows])

    def shown(self) -> pd.DataFrame:
        """As text, without the columns that are empty."""
        table = pd.DataFrame([self._shown(row, self._numbers(row)) for row in self._rows])
        return table.loc[:, (table != "").any()]

    def notes(self) -> list[str]:
        rows = self._rows
        notes = list(caveats([row for row in rows if row.runs], self.metric))
        notes += about_intervals(self._contested, self.metric.name)
        if self._marks:
            meanings = "; ".join(f"({mark}) {promise}" for promise, mark in self._marks.items())
            notes.append(f"These ε mean different things, so don't compare them: {meanings}.")
        elif promise := max(row.promise for row in rows):
            notes.append(f"ε is {promise}.")
        if any(row.promise for row in rows):
            notes.append("Each ε is for one run. All these runs together, grids too, spend more.")
        return notes + [_failure(row) for row in rows if row.failures]

    def warnings(self) -> list[str]:
        """Each once, with the rows that it is about unless it is about all."""
        finished = [row for row in self._rows if row.runs]
        about: dict[str, list[str]] = {}
        for row in finished:
            for message in _once(m for run in row.by_seed()[0] for m in run.summary["warnings"]):
                about.setdefault(message, []).append(row.name)
        return [
            message if len(names) == len(finished) else f"{listed(names, 3)}: {message}"
            for message, names in about.items()
        ]

    def entries(self) -> list[Entry]:
        return [
            Entry(run, row.method, row.case | _fold(row, run), scoring.score(run, self.metric.name))
            for row in self._rows
            for run in row.runs
        ]

    def _numbers(self, row: Row) -> dict[str, Any]:
        metric, standing = self.metric.name, self._standings.get(id(row))
        scores, brier = row.scores(metric), row.mean("test_brier")
        seconds = [run.summary["timing"]["seconds_total"] for run in row.runs]
        return {
            "method": row.method,
            **{key: row.case.get(key, "") for key in self._keys},
            metric: row.mean(metric),
            "std": np.std(scores, ddof=1) if len(scores) > 1 else np.nan,
            "worst_decile": row.mean(f"{metric}_spread.worst_decile") if row.folds == 1 else np.nan,
            **{key: row.privacy.get(key) for key in ("epsilon", "delta", "unit", "trust")},
            "bytes_sent": row.mean("bytes_sent"),
            "seconds": np.median(seconds or np.nan),  # a process's first run also pays for imports
            "seeds": len(scores),
            "failed": len(row.failures),
            "chosen": " ".join(as_words(row.chosen)),
            "at_edge": " ".join(row.at_edge),
            "runs": " ".join(run.folder.name for run in row.runs),
            "difference": standing.difference if standing else np.nan,
            "difference_low": standing.low if standing else np.nan,
            "difference_high": standing.high if standing else np.nan,
            **({"test_brier": brier} if np.isfinite(brier) else {}),
            "status": row.status(metric),
        }

    def _shown(self, row: Row, numbers: dict[str, Any]) -> dict[str, str]:
        def text(key: str, form: str) -> str:
            return "" if pd.isna(numbers.get(key)) else form.format(numbers[key])

        metric, sent, status = self.metric.name, numbers["bytes_sent"], numbers["status"]
        score = text(metric, "{:.4g}") + (
            text("std", " ± {:.2g}") if numbers["std"] > 1e-12 else ""
        )
        chosen = [
            f"{k.rpartition('.')[2]}={v}" + ("*" if k in row.at_edge else "")
            for k, v in row.chosen.items()
        ]
        mark = f" ({self._marks[row.promise]})" if row.promise in self._marks else ""
        return {
            **{key: numbers[key] for key in ("method", *self._keys) if key != "privacy.epsilon"},
            metric: f"{score} (some seeds {status})" if score and status else score or status,
            **self._difference(row),
            "Brier": text("test_brier", "{:.3f}") if metric != "test_brier" else "",
            "worst tenth": text("worst_decile", "{:.4g}"),
            "ε": (text("epsilon", "{:g}") or row.case.get("privacy.epsilon", "")) + mark,
            "sent": "" if np.isnan(sent) else filesize.decimal(int(sent)),
            "time": text("seconds", "{:.1f} s"),
            "chosen": " ".join(chosen),
        }

    def _difference(self, row: Row) -> dict[str, str]:
        for ranking in self._contested:
            best, *rest = ranking.standings
            if row is best.row:
                return {"difference": "best", "95% interval": ""}
            for each in (each for each in rest if each.row is row):
                gap, low, high = _alike(each.margin, each.difference, each.low, each.high)
                interval = "" if np.isnan(each.margin) else f"{low} to {high}"
                return {"difference": gap, "95% interval": interval}
        return {"difference": "", "95% interval": ""}


def _alike(margin: float, *values: float) -> list[str]:
    """With as many decimals as give the margin two digits, and the first value three at most."""
    size = np.nanmax([margin, abs(values[0]) / 10, 1e-300])
    decimals = 1 - int(np.floor(np.log10(size)))
    form = f"+,.{max(decimals, 0)}f" if -6 <= decimals <= 6 else "+.2g"
    return [format(value, form) if value else "0" for value in values]


def _once(messages: Iterable[str]) -> list[str]:
    """Folds warn of the same thing with other figures."""
    return list({re.sub(r"\d+\.\d+", "", message): message for message in messages}.values())


def _fold(row: Row, run: Run) -> dict[str, str]:
    return {LEFT_OUT: run.config["data"]["split"].partition(":")[2]} if row.folds > 1 else {}


def _failure(row: Row) -> str:
    if row.faults:
        return f"{row.name} failed: {row.faults[0]}"
    cause = str(row.failures[0]).partition(" Start a new run")[0]
    return f"{row.name} is not ranked. {cause} A lower strategy.lr may mend that."
