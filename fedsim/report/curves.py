"""Learning curves, with bands over seeds."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.axes import Axes

from fedsim.engine.results import Run
from fedsim.report import drawing, reading
from fedsim.report.drawing import Chart
from fedsim.report.study import MOST_SEEDS, MOST_SERIES, Experiment, Study, capped

MOST_POINTS = 400  # of a line
TRAINING = ("error", "gradient_norm", "log_likelihood", "train_loss", "deviance")


def charts(study: Study) -> Iterator[Chart]:
    """The scores; and what training logs, if no score is logged or nothing is compared."""
    scores = dict.fromkeys([study.metric.removeprefix("result."), study.usual_metric])
    found = [chart for column in scores if (chart := _chart(study, column))]
    for column in TRAINING:
        wanted = column not in scores and (not found or len(study.experiments) == 1)
        if wanted and (chart := _chart(study, column)):
            found.append(chart)
    yield from found


def _chart(study: Study, column: str) -> Chart | None:
    notes: list[str] = []
    cases = {}
    for title, experiments in study.panels(notes).items():
        shown = capped(experiments, MOST_SERIES, "methods", notes)
        bands = {each.method: _band(each, column, notes) for each in shown}
        if bands := {method: band for method, band in bands.items() if len(band)}:
            cases[title] = bands
    every = [band for bands in cases.values() for band in bands.values()]
    if not any(len(band) > 1 for band in every):
        return None

    values = pd.concat(every).to_numpy().ravel()
    log = drawing.suits_log(values) and not study.rises(column)
    panels = [_panel(study, title, column, bands, log) for title, bands in cases.items()]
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
    return Chart(f"curve-{column}", f"Learning curve: {column}", caption, panels, notes)


def _band(experiment: Experiment, column: str, notes: list[str]) -> pd.DataFrame:
    """The mean, min and max over seeds, by round."""
    entries = capped(experiment.entries, MOST_SEEDS, "seeds", notes)
    logs = [log for entry in entries if len(log := _logged(entry.run, column))]
    if not logs:
        return pd.DataFrame()
    seeds = pd.concat(logs, axis=1).sort_index().ffill().dropna()
    if len(seeds) > MOST_POINTS:
        seeds = seeds.iloc[drawing.evenly(len(seeds), MOST_POINTS)]
        if (note := f"Long curves are drawn through {MOST_POINTS} of their rounds.") not in notes:
            notes.append(note)
    return pd.DataFrame({name: getattr(seeds, name)(axis=1) for name in ("mean", "min", "max")})


def _logged(run: Run, column: str) -> pd.Series:
    values = {}
    if column in (history := reading.history(run)):
        values = dict(zip(history["round"], history[column], strict=True))
    # A run that converged may have stopped between two scorings.
    if (final := run.summary["metrics"].get(column)) is not None:
        values[run.summary["rounds"]] = final
    return pd.to_numeric(pd.Series(values), errors="coerce").dropna()


def _panel(study: Study, title: str, column: str, bands: dict, log: bool) -> Axes:
    axes, lines = drawing.panel(title, "round", column), {}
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
    drawing.whole_ticks(axes)
    drawing.legend(axes, lines)
    return axes
