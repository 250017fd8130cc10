"""Tables of the methods by client: which suits whom, and what each predicts there."""

from dataclasses import dataclass

import pandas as pd

from fedsim.base import files
from fedsim.data.scores import OBSERVED, PREDICTED
from fedsim.engine.folder import RunFolder
from fedsim.report import reading
from fedsim.report.row import Row
from fedsim.report.scoring import Metric
from fedsim.report.standings import Ranking

MOST_CLIENTS = 5000
MOST_SEEDS = 20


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
    tables = [reading.clients(run) for runs in row.by_seed()[:MOST_SEEDS] for run in runs]
    if not all(metric in table for table in tables):
        return pd.DataFrame()
    rows = pd.concat(tables)
    scored = rows[rows.filter([metric, metric.replace("_auc", "_accuracy")]).notna().any(axis=1)]
    return scored.groupby("client", sort=False).mean(numeric_only=True)
