"""A regression as it is published: its model, a table of coefficients, and a forest plot."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from fedsim.base import files
from fedsim.base.errors import listed
from fedsim.config.migrations import with_intervals
from fedsim.engine.folder import RunFolder
from fedsim.engine.results import Run
from fedsim.report import drawing
from fedsim.report.drawing import Chart
from fedsim.report.runs import MOST_PANELS, RunSet, capped, reading
from fedsim.stats.fit import printed, with_ratio

MOST_ROWS = 500  # of the table
GROUPINGS = ("group", "component", "class", "client")  # columns that tell a term's rows apart
FIGURES = (
    "rows_used",
    "events",
    "log_likelihood",
    "deviance",
    "concordance",
    "theta",
    "dispersion",
    "people",
    "effective_rows",
)
ERRORS = {"robust": "robust", "cluster": "clustered by client", "person": "clustered by person"}
CAPTION = (
    "Each point is an estimate, and its line is the 95% interval. A line that crosses the dashed "
    "one is compatible with no effect. An estimate is for one unit of its column, so their sizes "
    "can't be compared."
)
AT_ZERO = "These intercepts are where every column is 0. Groups has those at the columns' means."


def charts(study: RunSet) -> Iterator[Chart]:
    fitted = [each for each in study.experiments if _has_errors(each.first)]
    left_out: list[str] = []
    for experiment in capped(fitted, MOST_PANELS, "experiments with standard errors", left_out):
        chart = _chart(experiment.first, list(left_out))
        chart.title += study.which_run(experiment)
        yield chart


def _has_errors(run: Run) -> bool:
    path = RunFolder(run.folder).result("coefficients.csv")
    with reading(path):
        return path.is_file() and {"term", "estimate", "std_error"} <= {*pd.read_csv(path, nrows=0)}


def _chart(run: Run, notes: list[str]) -> Chart:
    table = _read(run)
    result = run.summary["result"]
    figures = [
        f"{name.replace('_', ' ')} {result[name]:,.{4 if name == 'concordance' else 7}g}"
        for name in FIGURES
        if isinstance(result.get(name), int | float)
    ]
    if figures:
        notes.append(f"The fit: {'; '.join(figures)}.")
    if "weights" in result:
        notes.append(f"The rows have {result['weights']} weights.")
    if errors := ERRORS.get(str(result.get("errors"))):
        notes.append(f"The errors are {errors}.")
    if result.get("family") == "ordinal":
        notes.append("An odds ratio above 1 means a higher class.")
    if "modelled_class" in result:
        classes = result["modelled_class"], result.get("reference_class")
        notes.append("The model is of the outcome {}, as against {}.".format(*classes))
    if isinstance(result.get("note"), str):
        notes.append(result["note"])
    if result.get("column_means"):
        notes.append(AT_ZERO)
    ratio = next((name for name in table if name.endswith("_ratio")), None)
    if ratio and "ratio_low" not in table:
        table = with_ratio(table, ratio)

    # An intercept is on another scale than the effects, and would squeeze them.
    is_intercept = table["term"].str.fullmatch(r"(?s)intercept(\[.*\])?")
    drawn = table if is_intercept.all() else table[~is_intercept]
    drawn = drawn[np.isfinite(drawn[["estimate", "low", "high"]]).all(axis=1)]
    if ratio:  # an ordinal model's cuts have none
        drawn = drawn[drawn[ratio].notna()]
    drawn = drawn.iloc[capped(range(len(drawn)), drawing.MOST_NAMED, "points of the plot", notes)]
    if len(table) > MOST_ROWS:
        notes.append(f"The table has {MOST_ROWS} of the {len(table):,} rows of coefficients.csv.")
        table = pd.concat([table[~is_intercept], table[is_intercept]])[:MOST_ROWS]
    drawn_ratio = None if is_intercept.all() else ratio
    panels = [forest(drawn, _labels(drawn), drawn_ratio)] if len(drawn) else []
    tables = [table.assign(**printed(table)), *_variances(result)]
    return Chart("coefficients", _model(run, table), CAPTION, panels, notes, tables)


def _variances(result: dict[str, Any]) -> Iterator[pd.DataFrame]:
    """A mixed model's, between clients and of rows."""
    if isinstance(variances := result.get("variances"), dict):
        table = pd.DataFrame(variances.items(), columns=["random term", "variance"])
        yield table.assign(std_dev=np.sqrt(pd.to_numeric(table["variance"], errors="coerce")))


def _model(run: Run, table: pd.DataFrame) -> str:
    data, strategy = run.config["data"], run.summary["strategy"]
    if data.get("formula"):
        return f"{strategy}: {data['formula']}"
    return f"{strategy}: {data.get('target') or 'the target'} on {listed(table['term'].unique())}"


def _read(run: Run) -> pd.DataFrame:
    with reading(path := RunFolder(run.folder).result("coefficients.csv")):
        names = dict.fromkeys(("term", *GROUPINGS), files.from_csv_cell)
        table = pd.read_csv(path, converters=names, keep_default_na=False, na_values=[""])
        numbers = table.columns.intersection(["estimate", "std_error", "p_value", "low", "high"])
        table = table.astype(dict.fromkeys(numbers, float))
    return with_intervals(table, run.summary["result"])


def _labels(table: pd.DataFrame) -> pd.Series:
    labels = table["term"]
    for name in table.columns.intersection(GROUPINGS):
        if table[name].nunique() > 1:
            labels = labels + f", {'group' if name == 'component' else name} " + table[name]
    return labels


def forest(table: pd.DataFrame, labels: Iterable[str], ratio: str | None, title: str = "") -> Axes:
    """A `weight` sets the area of a row's square."""
    estimate, low, high = table[["estimate", "low", "high"]].to_numpy().T
    if ratio:  # an interval that is all but endless runs off the panel
        estimate, low, high = np.exp(np.clip([estimate, low, high], -12, 12))
    axes = drawing.panel(
        title, (ratio or "estimate").replace("_", " "), "", 0.9 + 0.25 * len(table)
    )
    places = np.arange(len(table))
    axes.axvline(1 if ratio else 0, color="#515a63", linestyle="--", linewidth=1)
    axes.hlines(places, low, high, color=drawing.COLOURS[0])
    areas = 6 + 60 * table["weight"] / table["weight"].max() if "weight" in table else 20
    axes.scatter(estimate, places, areas, drawing.COLOURS[0], marker="s", zorder=2)
    axes.set_yticks(places, [drawing.shortened(label, 30) for label in labels])
    axes.set_ylim(len(table) - 0.5, -0.5)
    if ratio:
        drawing.log_scale(axes, "x")
        span = max(high.max(), 1) / min(low.min(), 1)
        if span < 200:  # powers of ten alone would leave a tick or two
            steps = ticker.MaxNLocator(5) if span < 6 else ticker.LogLocator(subs=(1, 2, 5))
            axes.xaxis.set_major_locator(steps)
    return axes
