"""A comparison's table: a row for each method in each case."""

from string import ascii_lowercase
from typing import Any

import numpy as np
import pandas as pd
from rich import filesize

from fedsim.base.errors import InputError, listed
from fedsim.config.overrides import as_words
from fedsim.report import scoring
from fedsim.report.caveats import caveats
from fedsim.report.entry import Entry
from fedsim.report.row import Row


class ComparisonTable:
    def __init__(self, rows: list[Row], metric: str | None) -> None:
        self._rows, first = rows, next(row.runs[0] for row in rows if row.runs)
        self.metric = metric or scoring.usual_metric(first)
        if metric and np.isnan([row.mean(metric) for row in rows]).all():
            raise InputError(f"No run has metric={metric}. {scoring.hint(first, metric)}")
        self._keys = list(dict.fromkeys(key for row in rows for key in row.case))
        promises = list(dict.fromkeys(row.promise for row in rows if row.promise))
        self._marks = dict(zip(promises, ascii_lowercase, strict=False)) if promises[1:] else {}
        self.title = self.metric
        if any(row.runs[1:] for row in rows):
            self.title += ": mean ± standard deviation over seeds"

    def numbers(self) -> pd.DataFrame:
        return pd.DataFrame([self._numbers(row) for row in self._rows])

    def shown(self) -> pd.DataFrame:
        """As text, without the columns that are empty."""
        table = pd.DataFrame([self._shown(row, self._numbers(row)) for row in self._rows])
        return table.loc[:, (table != "").any()]

    def notes(self) -> list[str]:
        rows = self._rows
        notes = list(caveats([row for row in rows if row.runs], self.metric))
        if self._marks:
            meanings = "; ".join(f"({mark}) {promise}" for promise, mark in self._marks.items())
            notes.append(f"These ε mean different things, so don't compare them: {meanings}.")
        elif promise := max(row.promise for row in rows):
            notes.append(f"ε is {promise}.")
        if any(row.promise for row in rows):
            notes.append("Each ε is for one run. All these runs together, grids too, spend more.")
        return notes + [f"{row.name} failed: {row.failures[0]}" for row in rows if row.failures]

    def warnings(self) -> list[str]:
        """Each once, with the rows that it is about unless it is about all."""
        finished = [row for row in self._rows if row.runs]
        about: dict[str, list[str]] = {}
        for row in finished:
            for message in dict.fromkeys(row.runs[0].summary["warnings"]):
                about.setdefault(message, []).append(row.name)
        return [
            message if len(names) == len(finished) else f"{listed(names, 3)}: {message}"
            for message, names in about.items()
        ]

    def entries(self) -> list[Entry]:
        return [
            Entry(run, row.method, row.case, scoring.score(run, self.metric))
            for row in self._rows
            for run in row.runs
        ]

    def _numbers(self, row: Row) -> dict[str, Any]:
        scores = [scoring.score(run, self.metric) for run in row.runs]
        seconds = [run.summary["timing"]["seconds_total"] for run in row.runs]
        return {
            "method": row.method,
            **{key: row.case.get(key, "") for key in self._keys},
            self.metric: row.mean(self.metric),
            "std": np.std(scores, ddof=1) if len(scores) > 1 else np.nan,
            "worst_decile": row.mean(f"{self.metric}_spread.worst_decile"),
            **{key: row.privacy.get(key) for key in ("epsilon", "delta", "unit", "trust")},
            "bytes_sent": row.mean("bytes_sent"),
            "seconds": np.median(seconds or np.nan),  # a process's first run also pays for imports
            "seeds": len(row.runs),
            "failed": len(row.failures),
            "chosen": " ".join(as_words(row.chosen)),
            "at_edge": " ".join(row.at_edge),
            "runs": " ".join(run.folder.name for run in row.runs),
        }

    def _shown(self, row: Row, numbers: dict[str, Any]) -> dict[str, str]:
        def text(key: str, form: str) -> str:
            return "" if pd.isna(numbers[key]) else form.format(numbers[key])

        sent = numbers["bytes_sent"]
        chosen = [
            f"{k.rpartition('.')[2]}={v}" + ("*" if k in row.at_edge else "")
            for k, v in row.chosen.items()
        ]
        mark = f" ({self._marks[row.promise]})" if row.promise in self._marks else ""
        return {
            **{key: numbers[key] for key in ("method", *self._keys) if key != "privacy.epsilon"},
            self.metric: text(self.metric, "{:.4g}") + text("std", " ± {:.2g}"),
            "worst tenth": text("worst_decile", "{:.4g}"),
            "ε": (text("epsilon", "{:g}") or row.case.get("privacy.epsilon", "")) + mark,
            "sent": "" if np.isnan(sent) else filesize.decimal(int(sent)),
            "time": text("seconds", "{:.1f} s"),
            "chosen": " ".join(chosen),
            "failed": str(len(row.failures) or ""),
        }
