"""A comparison's table: a row for each method in each case."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from string import ascii_lowercase
from typing import Any

import numpy as np
import pandas as pd
from rich import filesize

from fedsim.base import files
from fedsim.base.errors import InputError, listed
from fedsim.config.options import about_strategy
from fedsim.config.overrides import as_words
from fedsim.data.dataset import site_stratifies
from fedsim.data.partition import DEALT_AT_RANDOM
from fedsim.engine.folder import RunFolder
from fedsim.engine.results import Run
from fedsim.metrics.scores import OBSERVED, PREDICTED
from fedsim.report import scoring
from fedsim.report.runs import MOST_SEEDS, Entry, is_rehearsal, option_name, read_clients
from fedsim.report.scoring import Metric
from fedsim.report.standings import Ranking, Row, rankings, rows_kept

# -- Tables of the methods by client: which suits whom, and what each predicts there.

MOST_CLIENTS = 5000


@dataclass(frozen=True)
class SiteTables:
    """Each has a row for each client, in the same order, and a column for each method."""

    case: str
    outcome: str  # the second of two classes, in words
    rows: pd.Series  # that were scored
    scores: pd.DataFrame
    best: pd.Series
    observed: pd.Series | None  # for two classes: the share of the second
    predicted: pd.DataFrame | None

    def numbers(self) -> pd.DataFrame:
        return self._beside({"rows": self.rows}, self.scores, {"best": self.best})

    def shown(self) -> pd.DataFrame:
        best = {"best": self.best} if len(self.scores.columns) > 1 else {}
        scores = self.scores.map("{:.4g}".format, na_action="ignore").fillna("")
        return self._beside({"rows": self.rows}, scores, best)

    def shown_shares(self) -> pd.DataFrame | None:
        if self.observed is None or self.predicted is None:
            return None
        predicted = self.predicted.map("{:.0%}".format, na_action="ignore").fillna("")
        before = {"rows": self.rows, "observed": self.observed.map("{:.0%}".format)}
        return self._beside(before, predicted, {})

    def _beside(self, before: dict, methods: pd.DataFrame, after: dict) -> pd.DataFrame:
        table = pd.concat([pd.DataFrame(before), methods, pd.DataFrame(after)], axis=1)
        return table.rename_axis("client").reset_index(allow_duplicates=True)


def site_tables(ranking: Ranking, metric: Metric) -> SiteTables | None:
    """None where the metric isn't known by client, or the clients are one or very many."""
    first = ranking.standings[0].row
    part = metric.name.partition("_")[0]
    if first.runs[0].summary["clients"] > MOST_CLIENTS:
        return None
    tables = {each.label: _by_client(each.row, metric.name) for each in ranking.standings}
    leader = next(iter(tables.values()))
    if len(leader) < 2 or f"{part}_rows" not in leader:
        return None

    def column(name: str) -> pd.DataFrame:
        columns = {label: table[name] for label, table in tables.items() if name in table}
        return pd.DataFrame(columns).reindex(leader.index)

    scores, observed = column(metric.name), leader.get(f"{part}_{OBSERVED}")
    losses = metric.loss(scores.round(9))
    winners = losses.eq(losses.min(axis=1), axis=0)
    best = winners.apply(lambda won: _leaders(list(won.index[won])), axis=1)
    predicted = None if observed is None else column(f"{part}_{PREDICTED}")
    rows = leader[f"{part}_rows"].round().astype(int)
    return SiteTables(ranking.case, _outcome(first), rows, scores, best, observed, predicted)


def _outcome(row: Row) -> str:
    schema = files.read_notes(RunFolder(row.runs[0].folder).model)["schema"]
    return f"rows where {schema['target']} is {(schema['classes'] or ['1'])[-1]}"


def _leaders(names: list[str]) -> str:
    return f"{len(names)} tie" if len(names) > 2 else ", ".join(names)


def _by_client(row: Row, metric: str) -> pd.DataFrame:
    """The clients that were scored, even with one class and no AUC, with their means over seeds."""
    tables = [read_clients(run) for runs in row.by_seed()[:MOST_SEEDS] for run in runs]
    if not all(metric in table for table in tables):
        return pd.DataFrame()
    rows = pd.concat(tables)
    scored = rows[rows.filter([metric, metric.replace("_auc", "_accuracy")]).notna().any(axis=1)]
    return scored.groupby("client", sort=False).mean(numeric_only=True)


# -- What a reader must know before comparing one row of a table with another.


def caveats(rows: list[Row], metric: Metric) -> Iterator[str]:
    """For the rows that have a finished run."""
    varied = {key for row in rows for key in row.case}
    if any(row.at_edge for row in rows):
        yield "* At the edge of its grid: a wider grid may do better."
    yield from _about_scores(rows, metric.name)
    if any(row.folds > 1 for row in rows):
        yield (
            "Each client was scored by a model that was tuned and trained without it, and so by a "
            "method's shared model. The intervals hold for these clients, and a new one may differ."
        )
    splits = {frozenset(map(_split, row.runs)) for row in rows}
    if len(splits) > 1 and not varied & {"data.split_seed", "partition", "partition.seed"}:
        yield "These were not all split alike, so their test rows differ."
    if len(set(map(rows_kept, rows))) > 1:
        yield (
            "Inputs with other missing cells leave other rows, so their scores don't compete. "
            "To rank them, keep only the rows that are complete for all, with data.where."
        )
    if any("deadline" in (row.runs[0].config.get("clock") or ()) for row in rows):
        yield "The column time is that of computing. Simulated seconds are in the page's curves."
    if "participation" not in varied:
        yield from _about_participation(rows)
    if any(is_rehearsal(row.runs[0]) for row in rows):
        yield "Runs with an ε are rehearsals: they show what it would cost, and protect nobody."
    if any(row.privacy for row in rows):
        clipping = [row.name for row in rows if not row.privacy and _clips(row.runs[0])]
        if clipping:
            yield f"These have no noise, but still clip (strategy.clip): {listed(clipping)}."
    strategies = map(about_strategy, sorted({row.runs[0].summary["strategy"] for row in rows}))
    yield from (each.note for each in sorted(strategies, key=lambda s: s.rank) if each.note)


def _about_scores(rows: list[Row], metric: str) -> Iterator[str]:
    constants = np.array([row.mean(f"constant_{metric}") for row in rows])
    if np.allclose(constants, constants[0]):
        yield f"A constant prediction scores {constants[0]:.4g}."
    first = rows[0].runs[0]
    if metric.startswith("train_") and scoring.usual_metric(first).startswith("train_"):
        yield "There are no test rows, so these scores favour whatever overfits."


def _about_intervals(rankings: list[Ranking], metric: str) -> Iterator[str]:
    others = [each for ranking in rankings for each in ranking.standings[1:]]
    if not others:
        return
    about_rows = scoring.is_about_rows(others[0].row.runs[0], metric)
    if sure := [each for each in others if np.isfinite(each.margin)]:
        luck = ["the held-out rows"] if about_rows else []
        if len(sure[0].row.by_seed()) > 1:
            luck.append("the seeds")
        yield (
            "A difference is from the best row. Its interval is paired, and allows for the luck of "
            f"{' and of '.join(luck)}."
        )
    if len(sure) < len(others):
        yield (
            "An interval needs exact scores on several groups of held-out rows or clients. AUC "
            "has one only for two classes, and only where no site has min_cell. A module's score "
            "that isn't a mean of its rows' own has none."
            if about_rows
            else "An interval for this metric needs two seeds or more."
        )


def _about_participation(rows: list[Row]) -> Iterator[str]:
    schedules: dict[str, list[str]] = {}
    for row in rows:
        schedule = option_name(row.runs[0].config["participation"]["_target_"])
        schedules.setdefault(schedule, []).append(row.name)
    if len(schedules) > 1:
        each = "; ".join(f"{name} for {listed(some, 3)}" for name, some in schedules.items())
        yield f"Participation differs too: {each}. participation= sets one for all."


def _split(run: Run) -> tuple[object, ...]:
    config, privacy = run.config, run.summary["privacy"] or {}
    made_up = "natural" if _has_own_clients(run) else config["partition"].get("seed", "natural")
    by_class = "test_accuracy" in run.summary["metrics"]
    at_sites = "cluster" in config["runtime"]
    unstratified = by_class and at_sites and not site_stratifies(privacy.get("unit"))
    partition = config["seed"] if made_up is None else made_up
    return config["data"]["split_seed"], partition, unstratified


def _has_own_clients(run: Run) -> bool:
    """Whether `partition=auto` found them. Otherwise it has settings, or it has warned."""
    partition = run.config["partition"]
    if option_name(partition["_target_"]) != "auto" or DEALT_AT_RANDOM in run.summary["warnings"]:
        return False
    return partition["clients"] is None and partition["seed"] is None


def _clips(run: Run) -> bool:
    return isinstance(run.config["strategy"].get("clip"), int | float)


# -- The table itself.

MOST_VERDICTS = 12
ASIDES = ["Brier", "worst tenth", "sent", "time", "chosen"]  # the columns that matter least
LEFT_OUT = "left out"  # the key of a fold's case


class ComparisonTable:
    def __init__(self, rows: list[Row], metric: str | None, direction: str | None = None) -> None:
        self._rows, self._first = rows, next(row.runs[0] for row in rows if row.runs)
        runs = (run for row in rows for run in row.runs)
        self.metric = Metric.of(metric or scoring.usual_metric(self._first), direction, runs)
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
        notes += _about_intervals(self._contested, self.metric.name)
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
            kinds: set[str] = set()
            for runs in row.by_seed():
                messages = _once(m for run in runs for m in run.summary["warnings"])
                # A later seed may be the only one that an attack has ruined.
                seed = "" if runs[0] is row.runs[0] else f" (seed {runs[0].config['seed']})"
                for message in (m for m in messages if _kind(m) not in kinds):
                    about.setdefault(message, []).append(row.name + seed)
                kinds.update(map(_kind, messages))
        everyone = [row.name for row in finished]
        return [
            message if names == everyone else f"{listed(names, 3)}: {message}"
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
            **({"privacy_kind": _kind_of_privacy(row.runs[0])} if row.privacy else {}),
        }

    def _shown(self, row: Row, numbers: dict[str, Any]) -> dict[str, str]:
        def text(key: str, form: str) -> str:
            return "" if pd.isna(numbers.get(key)) else form.format(numbers[key])

        metric, sent, status = self.metric.name, numbers["bytes_sent"], numbers["status"]
        score = text(metric, "{:.4g}")
        if numbers["std"] > 1e-7 * abs(numbers[metric]):
            score += text("std", " ± {:.2g}")
        if score and status:
            is_of_all = status == "ruined" and all(map(scoring.is_ruined, row.runs))
            score += f" ({'' if is_of_all else 'some seeds '}{status})"
        difference, interval = self._difference(row)
        chosen = [
            f"{k.rpartition('.')[2]}={v}" + ("*" if k in row.at_edge else "")
            for k, v in row.chosen.items()
        ]
        mark = f" ({self._marks[row.promise]})" if row.promise in self._marks else ""
        return {
            **{key: numbers[key] for key in ("method", *self._keys) if key != "privacy.epsilon"},
            metric: score or status,
            "difference": difference,
            "95% interval": interval,
            "Brier": text("test_brier", "{:.3f}") if metric != "test_brier" else "",
            "worst tenth": text("worst_decile", "{:.4g}"),
            "ε": (text("epsilon", "{:g}") or row.case.get("privacy.epsilon", "")) + mark,
            "sent": "" if np.isnan(sent) else filesize.decimal(int(sent)),
            "time": text("seconds", "{:.1f} s"),
            "chosen": " ".join(chosen),
        }

    def _difference(self, row: Row) -> tuple[str, str]:
        """From the best of its rivals, and the interval of that."""
        for ranking in self._contested:
            best, *rest = ranking.standings
            if row is best.row:
                return "best", ""
            for each in rest:
                if each.row is row:
                    gap, low, high = _alike(each.margin, each.difference, each.low, each.high)
                    return gap, "" if np.isnan(each.margin) else f"{low} to {high}"
        return "", ""


def _kind_of_privacy(run: Run) -> str:
    return "rehearsal" if is_rehearsal(run) else "release"


def _alike(margin: float, *values: float) -> list[str]:
    """With as many decimals as give the margin two digits, and the first value three at most."""
    size = np.nanmax([margin, abs(values[0]) / 10, 1e-300])
    decimals = 1 - int(np.floor(np.log10(size)))
    form = f"+,.{max(decimals, 0)}f" if -6 <= decimals <= 6 else "+.2g"
    return [format(value, form) if value else "0" for value in values]


def _once(messages: Iterable[str]) -> list[str]:
    """Folds warn of the same thing with other figures."""
    return list({re.sub(r"\d+\.\d+", "", message): message for message in messages}.values())


def _kind(message: str) -> str:
    """Its first words, as seeds may name other figures and other clients."""
    return " ".join(re.findall(r"[^\W\d]+", message)[:6])


def _fold(row: Row, run: Run) -> dict[str, str]:
    return {LEFT_OUT: run.config["data"]["split"].partition(":")[2]} if row.folds > 1 else {}


def _failure(row: Row) -> str:
    if row.faults:
        return f"{row.name} failed: {row.faults[0]}"
    cause = str(row.failures[0]).partition(" Start a new run")[0]
    return f"{row.name} is not ranked. {cause} A lower strategy.lr may mend that."
