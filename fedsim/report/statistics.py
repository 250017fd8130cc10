"""The rest of a study's page: its cohort, survival curves, a forest plot by site, and tests."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from fedsim.base import files
from fedsim.data.formula.terms import parse
from fedsim.data.tables.cohort import FLOW
from fedsim.engine.results import Run
from fedsim.report import coefficients, drawing, runs
from fedsim.report.drawing import Chart
from fedsim.report.runs import MOST_PANELS, RunSet, capped
from fedsim.stats.fit import TABLES, printed

MOST_CURVES, MOST_SITES, MOST_ROWS = 8, 80, 500
MOST_STEPS = 1000  # of a curve; more would only make the file large
CURVES = (
    "Each line is the share without the event, and its band is the 95% interval. The numbers at "
    "risk stand below."
)
BY_SITE = (
    "Each square is a site's own estimate, with an area for its weight, and its line is the 95% "
    "interval. The diamond is the pooled estimate's interval. Any dotted line is the prediction "
    "interval, in which a new site's true effect would lie."
)


def _each(study: RunSet, name: str, draw: Callable[[Run], Chart]) -> Iterator[Chart]:
    """For the experiments that have that file."""
    having = [each for each in study.experiments if (each.first.folder / name).is_file()]
    notes: list[str] = []
    for experiment in capped(having, MOST_PANELS, f"experiments with {name}", notes):
        with runs.reading(experiment.first.folder / name):
            chart = draw(experiment.first)
        chart.title += study.which_run(experiment)
        chart.notes += notes
        yield chart


def _table_chart(title: str, table: pd.DataFrame, caption: str = "") -> Chart:
    notes: list[str] = []
    shown = len(capped(range(len(table)), MOST_ROWS, "rows", notes))
    return Chart("", title, caption, [], notes, [printed(table[:shown])])


def flow_charts(study: RunSet) -> list[Chart]:
    """One for all the runs, where they agree."""
    charts = [*_each(study, "flow.csv", lambda run: _table_chart(FLOW, run.table("flow")))]
    distinct = {str(chart.tables[0].values) for chart in charts}
    if len(charts) == len(study.experiments) and len(distinct) == 1:
        return [replace(charts[0], title=FLOW)]
    return charts


def cohort_chart(path: Path) -> Chart:
    """From the table_one.csv of `fedsim describe`."""
    with runs.reading(path):
        table = pd.read_csv(path, dtype=str, keep_default_na=False).map(files.from_csv_cell)
    caption = "Count (share), mean ± standard deviation, and median [quartiles]. A * is hidden."
    return _table_chart(f"The cohort ({path.parent.name})", table, caption)


def test_charts(study: RunSet) -> Iterator[Chart]:
    for name in TABLES:
        yield from _each(study, name, partial(_tests, name))


def _tests(name: str, run: Run) -> Chart:
    is_log_rank = name == "tests.csv" and run.summary["strategy"] == "km"
    heading = "Whether the curves differ" if is_log_rank else TABLES[name]
    return _table_chart(heading, run.table(name.removesuffix(".csv")))


# -- Survival curves.


def curve_charts(study: RunSet) -> Iterator[Chart]:
    return _each(study, "survival.csv", _curves)


def _curves(run: Run) -> Chart:
    has_times, is_grid = run.config["strategy"].get("times"), run.summary["result"]["on_a_grid"]
    stated, notes = run.table("survival"), [*filter(None, [run.summary["result"].get("note")])]
    whole = run.table("curves") if has_times and not is_grid else stated
    groups = dict(capped([*whole.groupby("group", sort=False)], MOST_CURVES, "curves", notes))
    axes, lines = drawing.panel("", "time", "share without the event"), {}
    for number, (name, curve) in enumerate(groups.items()):
        curve = curve.iloc[drawing.evenly(len(curve), MOST_STEPS)]
        time, style = np.r_[0, curve["time"]], drawing.line_style(number)
        level, low, high = (np.r_[1, curve[column]] for column in ("survival", "low", "high"))
        # Nothing is known between the points of a grid, so they are joined by straight lines.
        style |= {} if is_grid else {"marker": "", "drawstyle": "steps-post"}
        lines[str(name)] = axes.plot(time, level, **style)[0]
        step: Any = None if is_grid else "post"
        axes.fill_between(time, low, high, step=step, color=style["color"], alpha=0.15, linewidth=0)
    axes.set(ylim=(0, 1.02), xlim=(0, 1.03 * whole["time"].max()))
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    drawing.legend(axes, lines)

    if has_times:
        at_risk = stated.pivot(index="group", columns="time", values="at_risk").loc[[*groups]]
    else:
        times = [t for t in axes.get_xticks() if t <= whole["time"].max()]
        found = {name: _at_risk(curve, times) for name, curve in groups.items()}
        at_risk = pd.DataFrame(found, times).T
    # The curve doesn't say when rows entered, so between two exits their number is unknown.
    is_late = not has_times and parse(run.config["data"]["formula"]).entry
    heading = "at risk at the first exit from" if is_late else "at risk at"
    at_risk = at_risk.rename(columns="{:g}".format).rename_axis(heading).reset_index()
    title = f"{run.summary['strategy']}: {run.config['data']['formula']}"
    tables = [at_risk, run.table("medians"), *([stated[:MOST_ROWS]] if has_times else [])]
    return Chart("survival", title, CURVES, [axes], notes, tables)


def _at_risk(curve: pd.DataFrame, times: list[float]) -> np.ndarray:
    """As at the next time when anyone leaves."""
    return np.r_[curve["at_risk"], 0][np.searchsorted(curve["time"], times)]


# -- A meta-analysis.


def site_charts(study: RunSet) -> Iterator[Chart]:
    return _each(study, "sites.csv", _by_site)


def _by_site(run: Run) -> Chart:
    sites, notes = run.table("sites").dropna(subset="estimate"), list[str]()
    overall = run.table("coefficients").join(run.table("heterogeneity").filter(regex="i2|predic"))
    ratio = next((name for name in overall if name.endswith("_ratio")), None)
    overall = overall.dropna(subset=ratio or "estimate")
    is_intercept = overall["term"] == "intercept"
    shown = (overall if is_intercept.all() else overall[~is_intercept]).to_dict("records")
    panels = []
    for term in capped(shown, MOST_PANELS, "terms", notes):
        keys = [key for key in ("class", "term") if key in term]
        own = sites[(sites[keys] == [term[key] for key in keys]).all(axis=1)]
        heaviest = own.sort_values("weight", ascending=False).index
        own = own.loc[sorted(capped(heaviest, MOST_SITES, "sites", notes))]
        panels.append(_forest(own, term, " ".join(term[key] for key in keys), ratio))
    data = run.config["data"]
    title = f"Each site's own fit: {data.get('formula') or data['target']}"
    return Chart("sites", title, BY_SITE, panels, notes)


def _forest(own: pd.DataFrame, term: dict[Any, Any], name: str, ratio: str | None) -> Axes:
    table = pd.concat([own, pd.DataFrame([term])])
    title = f"{name}  (I² = {term['i2']:.0%})"
    axes = coefficients.forest(table, [*own["site"], "pooled"], ratio, title)
    place, names = len(own), ["low", "estimate", "high", "prediction_low", "prediction_high"]
    values = np.array([term[each] for each in names])
    low, middle, high, *reach = np.exp(values.clip(-12, 12)) if ratio else values
    colour = drawing.COLOURS[1]
    axes.plot(reach, [place] * 2, ":", color=colour)
    axes.fill([low, middle, high, middle], place + np.r_[0, 0.35, 0, -0.35], color=colour, zorder=3)
    axes.get_yticklabels()[-1].set_fontweight("bold")
    return axes
