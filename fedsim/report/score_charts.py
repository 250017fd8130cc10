"""Charts of the scores: by method, by round, by client, and their calibration."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedsim.engine.results import Run
from fedsim.metrics.ranking import CALIBRATION_FILE
from fedsim.report import drawing
from fedsim.report.drawing import Chart
from fedsim.report.runs import (
    MOST_PANELS,
    MOST_SEEDS,
    MOST_SERIES,
    Experiment,
    RunSet,
    capped,
    read_clients,
    read_history,
    read_optional,
    reading,
)
from fedsim.report.standings import Ranking, Row

# -- The chart at the top of the page: the methods, with their intervals.

MOST_ROWS = 25


def difference_charts(study: RunSet, rankings: list[Ranking]) -> Iterator[Chart]:
    notes: list[str] = []
    contested = [ranking for ranking in rankings if ranking.standings[1:]]
    panels = [
        _difference_panel(study, each, notes)
        for each in capped(contested, MOST_PANELS, "cases", notes)
    ]
    caption = (
        "A dot is a method's score less the best one's, and its line is the 95% interval. "
        "A method whose line reaches 0 can't be told apart from the best."
    )
    if panels:
        yield Chart("differences", "How far each is from the best", caption, panels, notes)


def _difference_panel(study: RunSet, ranking: Ranking, notes: list[str]) -> Axes:
    standings = capped(ranking.standings, MOST_ROWS, "methods", notes)
    labels = [drawing.wrapped(each.label, 20) for each in standings]
    height = 0.9 + (0.4 if any("\n" in label for label in labels) else 0.26) * len(labels)
    axes = drawing.panel(ranking.case, f"difference in {study.metric}", "", height)
    axes.axvline(0, color="black", linewidth=0.8)
    for place, each in enumerate(standings):
        look = drawing.line_style(study.number(each.row.method))
        axes.plot([each.low, each.high], [place] * 2, color=look["color"], linewidth=2)
        axes.plot(each.difference, place, marker=look["marker"], color=look["color"], markersize=6)
    gaps = np.abs([each.difference for each in standings[1:]])
    if gaps.max() > drawing.LOG_RATIO * (usual := np.median(gaps)) > 0:  # one would hide the rest
        axes.set_xscale("symlog", linthresh=10 ** np.ceil(np.log10(usual)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_xlabel(f"{axes.get_xlabel()} (log scale)")
    else:
        axes.locator_params(axis="x", nbins=5)
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.grid(False, axis="y")
    return axes


# -- Learning curves, with bands over seeds.

MOST_POINTS = 400  # of a line
AXES = {"round": "round", "bytes_up": "megabytes uploaded", "clock": "simulated seconds"}
TRAINING = ("error", "gradient_norm", "log_likelihood", "train_loss", "deviance")


def curve_charts(study: RunSet) -> Iterator[Chart]:
    """The scores; and what training logs, if no score is logged or nothing is compared."""
    scores = dict.fromkeys([study.metric.removeprefix("result."), study.usual_metric])
    found = [chart for column in scores if (chart := _curve_chart(study, column))]
    for axis in ("bytes_up", "clock") if len(study.experiments) > 1 else ("clock",):
        if chart := _curve_chart(study, next(iter(scores)), axis):
            found.append(chart)
    for column in TRAINING:
        wanted = column not in scores and (not found or len(study.experiments) == 1)
        if wanted and (chart := _curve_chart(study, column)):
            found.append(chart)
    yield from found


def _curve_chart(study: RunSet, column: str, axis: str = "round") -> Chart | None:
    notes: list[str] = []
    cases = {}
    for title, experiments in study.panels(notes).items():
        shown = capped(experiments, MOST_SERIES, "methods", notes)
        bands = {each.method: _band(each, column, axis, notes) for each in shown}
        if bands := {method: band for method, band in bands.items() if len(band)}:
            cases[title] = bands
    every = [band for bands in cases.values() for band in bands.values()]
    if not any(len(band) > 1 for band in every):
        return None

    values = pd.concat(every).to_numpy().ravel()
    log = drawing.suits_log(values) and not study.rises(column)
    panels = [
        _curve_panel(study, title, column, axis, bands, log) for title, bands in cases.items()
    ]
    if study.same_units:
        drawing.share_scale(panels, "y")
    caption = f"How {column} changed as training went on. {study.explained(column)}"
    if any((band["max"] > band["min"]).any() for band in every):
        caption += (
            " A line is the mean over seeds, and its band runs from the lowest seed to the "
            "highest. A seed that finished early keeps its last value."
        )
    if any(len(band) == 1 for band in every):
        caption += " A dotted level is a method that was scored only once."
    if axis != "round":
        return Chart(
            f"curve-{column}-{axis}", f"{column} against {AXES[axis]}", caption, panels, notes
        )
    return Chart(f"curve-{column}", f"Learning curve: {column}", caption, panels, notes)


def _band(experiment: Experiment, column: str, axis: str, notes: list[str]) -> pd.DataFrame:
    """The mean, min and max over seeds, along the axis."""
    entries = capped(experiment.entries, MOST_SEEDS, "seeds", notes)
    logs = [log for entry in entries if len(log := _along(entry.run, column, axis))]
    if not logs:
        return pd.DataFrame()
    seeds = pd.concat(logs, axis=1).sort_index().ffill().dropna()
    if len(seeds) > MOST_POINTS:
        seeds = seeds.iloc[drawing.evenly(len(seeds), MOST_POINTS)]
        if (note := f"Long curves are drawn through {MOST_POINTS} of their rounds.") not in notes:
            notes.append(note)
    return pd.DataFrame({name: getattr(seeds, name)(axis=1) for name in ("mean", "min", "max")})


def _along(run: Run, column: str, axis: str) -> pd.Series:
    logged, history = _logged(run, column), read_history(run)
    if axis == "round":
        return logged
    if axis not in history or history[axis].isna().any():
        return logged[:0]
    places = history[axis].cumsum() / 1e6 if axis == "bytes_up" else history[axis]
    return logged.groupby(dict(zip(history["round"], places, strict=True))).last()


def _logged(run: Run, column: str) -> pd.Series:
    values = {}
    if column in (history := read_history(run)):
        values = dict(zip(history["round"], history[column], strict=True))
    # A run that converged may have stopped between two scorings.
    if (final := run.summary["metrics"].get(column)) is not None:
        values[run.summary["rounds"]] = final
    return pd.to_numeric(pd.Series(values), errors="coerce").dropna()


def _curve_panel(study: RunSet, title: str, column: str, axis: str, bands: dict, log: bool) -> Axes:
    axes, lines = drawing.panel(title, AXES[axis], column), {}
    if log:
        drawing.log_scale(axes, "y")
    for method, band in bands.items():
        number = study.number(method)
        if len(band) == 1:
            lines[method] = drawing.level(axes, band["mean"].iloc[0], number)
            continue
        look = drawing.line_style(number)
        (lines[method],) = axes.plot(band["mean"], markevery=max(1, len(band) // 6), **look)
        axes.fill_between(
            band.index, band["min"], band["max"], color=look["color"], alpha=0.18, linewidth=0
        )
    ends = [band.index[-1] for band in bands.values()]
    if axis == "round":
        drawing.whole_ticks(axes)
    elif max(ends) > 5 * min(ends) > 0:
        drawing.log_scale(axes, "x")
    drawing.legend(axes, lines)
    return axes


# -- How the score varies from client to client.

MOST_SCORES = 200_000  # of a box: no further seed is read past this many
MOST_DOTS = 300
MOST_WORST = 5


def spread_charts(study: RunSet) -> Iterator[Chart]:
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
    panels = [_spread_panel(study, title, column, scores, log) for title, scores in cases.items()]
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
        with reading(path := entry.run.folder / "clients.csv"):
            table = pd.read_csv(path, usecols=column.__eq__, dtype=float)
        scores.append(table.to_numpy().ravel())
    pooled = np.concatenate(scores)
    return pooled[np.isfinite(pooled)]


def _spread_panel(
    study: RunSet, title: str, column: str, scores: dict[str, np.ndarray], log: bool
) -> Axes:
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


def _worst(study: RunSet, column: str) -> pd.DataFrame:
    clients = read_clients(study.entries[0].run)
    pick = clients.nsmallest if study.rises(column) else clients.nlargest
    worst = pick(MOST_WORST, column).dropna(subset=column)
    rows = f"{column.partition('_')[0]}_rows"
    return worst[["client", rows, column]].rename(columns={"client": "worst-served client"})


# -- Whether the chances that a model predicts come true as often as it says.

FEWEST_CASES = 5  # behind a point


def calibration_charts(study: RunSet, rankings: list[Ranking]) -> Iterator[Chart]:
    notes: list[str] = []
    rows = [each.row for ranking in rankings for each in ranking.standings]
    rows = [row for row in rows if (row.runs[0].folder / CALIBRATION_FILE).exists()]
    panels = [_calibration_panel(study, row) for row in capped(rows, MOST_PANELS, "methods", notes)]
    caption = (
        "The predicted chances are put in ten bins. If they can be taken at their word, the dots "
        "lie on the diagonal, give or take their lines, which are 95% intervals. Bins with fewer "
        f"than {FEWEST_CASES} cases are left out. With more than two classes, each class's chance "
        "is a case. The Brier score is the chances' mean squared error, so lower is better. "
        "Each panel is of the first seed."
    )
    if panels:
        yield Chart("calibration", "Predicted against observed", caption, panels, notes)


def _calibration_panel(study: RunSet, row: Row) -> Axes:
    part = "test" if "test_brier" in row.runs[0].summary["metrics"] else "train"
    title = f"{row.name}: Brier score {row.scores(f'{part}_brier')[0]:.3f}"
    axes = drawing.panel(title, "predicted chance", f"share observed in {part} rows", height=2.8)
    bins = _pooled([read_optional(run, CALIBRATION_FILE) for run in row.by_seed()[0]])
    look = drawing.line_style(study.number(row.method))
    axes.plot([0, 1], [0, 1], ":", color="black", linewidth=1)
    axes.vlines(bins["predicted"], *_wilson(bins["observed"], bins["cases"]), color=look["color"])
    axes.plot(bins["predicted"], bins["observed"], look["marker"], color=look["color"])
    return axes


def _pooled(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """Over the folds, each of which has its own rows."""
    table = pd.concat([each for each in tables if len(each)]).set_index("from")
    cases = table["cases"].groupby("from").sum()
    totals = table[["predicted", "observed"]].mul(table["cases"], axis=0).groupby("from").sum()
    return totals.div(cases, axis=0).assign(cases=cases)[cases >= FEWEST_CASES]


def _wilson(share: pd.Series, cases: pd.Series) -> tuple[pd.Series, pd.Series]:
    pull = 1.96**2 / cases
    middle = (share + pull / 2) / (1 + pull)
    margin = (pull * (share * (1 - share) + pull / 4)) ** 0.5 / (1 + pull)
    return middle - margin, middle + margin
