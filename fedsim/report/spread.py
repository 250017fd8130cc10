"""How the score varies from client to client."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedsim.report import drawing, reading
from fedsim.report.drawing import Chart
from fedsim.report.study import MOST_SEEDS, MOST_SERIES, Experiment, Study, capped

MOST_SCORES = 200_000  # of a box: no further seed is read past this many
MOST_DOTS = 300
MOST_WORST = 5


def charts(study: Study) -> Iterator[Chart]:
    by_client = study.metric.endswith(("_mse", "_accuracy", "_log_loss", "_auc", "_brier"))
    plain = study.metric.startswith(("test_", "validation_", "train_"))
    column = study.metric if by_client and plain else study.usual_metric
    notes: list[str] = []
    cases = {}
    for title, experiments in study.panels(notes).items():
        shown = capped(experiments, MOST_SERIES, "methods", notes)
        scores = {e.method: _scores(e, column, notes) for e in shown}
        scores = {method: values for method, values in scores.items() if len(values)}
        if any(len(scores.get(e.method, ())) > len(e.entries) for e in shown):  # several clients
            cases[title] = scores
    if not cases:
        return
    every = np.concatenate([values for scores in cases.values() for values in scores.values()])
    long_tail = every.min() > 0 and every.max() > 10 * np.median(every)
    log = long_tail and drawing.suits_log(every) and not study.rises(column)
    panels = [_panel(study, title, column, scores, log) for title, scores in cases.items()]
    if study.same_units:
        drawing.share_scale(panels, "x")
    caption = (
        f"An average can hide clients that are served badly. {study.explained(column)} A box holds "
        "the middle half of the clients, its bar is the median, and its whiskers reach the best "
        "and the worst client. Scores of clients with few rows are noisy."
    )
    if len(study.entries) > len(study.experiments):
        caption += " Each client counts once for each seed."
    caption += f" Up to {MOST_DOTS} scores are also drawn as dots."
    tables = [_worst(study, column)] if len(study.entries) == 1 else []
    yield Chart("clients", "The spread over clients", caption, panels, notes, tables)


def _scores(experiment: Experiment, column: str, notes: list[str]) -> np.ndarray:
    seeds = int(np.clip(MOST_SCORES // experiment.first.summary["clients"], 1, MOST_SEEDS))
    scores = [np.empty(0)]
    for entry in capped(experiment.entries, seeds, "seeds", notes):
        with reading.checked(path := entry.run.folder / "clients.csv"):
            table = pd.read_csv(path, usecols=column.__eq__, dtype=float)
        scores.append(table.to_numpy().ravel())
    pooled = np.concatenate(scores)
    return pooled[np.isfinite(pooled)]


def _panel(study: Study, title: str, column: str, scores: dict[str, np.ndarray], log: bool) -> Axes:
    axes = drawing.panel(title, column, "", height=1.1 + 0.45 * len(scores))
    if log:
        drawing.log_scale(axes, "x")
    for row, (method, values) in enumerate(scores.items()):
        colour = drawing.line_style(study.number(method))["color"]
        least, low, median, high, most = np.quantile(values, [0, 0.25, 0.5, 0.75, 1])
        axes.plot([least, most], [row, row], color=colour, linewidth=1, marker="|", markersize=8)
        axes.barh(row, high - low, 0.56, low, color=(colour, 0.25), edgecolor=colour)
        axes.plot([median] * 2, [row - 0.28, row + 0.28], color="black", linewidth=2, zorder=3)
        if len(values) <= MOST_DOTS:
            jitter = (np.arange(len(values)) * 0.618 + 0.5) % 1 - 0.5
            axes.plot(values, row + 0.45 * jitter, ".", color=colour, alpha=0.55, markersize=4)
    axes.use_sticky_edges = False
    axes.set_yticks(range(len(scores)), [drawing.wrapped(method, 18) for method in scores])
    axes.set_ylim(len(scores) - 0.5, -0.5)
    axes.grid(False, axis="y")
    return axes


def _worst(study: Study, column: str) -> pd.DataFrame:
    clients = reading.clients(study.entries[0].run)
    pick = clients.nsmallest if study.rises(column) else clients.nlargest
    worst = pick(MOST_WORST, column).dropna(subset=column)
    rows = f"{column.partition('_')[0]}_rows"
    return worst[["client", rows, column]].rename(columns={"client": "worst-served client"})
