"""The score against ε, and against each other key that is varied."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from fedsim.report import drawing
from fedsim.report.drawing import Chart
from fedsim.report.runs import MOST_SERIES, Experiment, RunSet, capped, shared_settings, title

EPSILON = "privacy.epsilon"
MOST_KEYS = 6
MOST_NAMED_VALUES = 12
MOST_TICKS = 6
BARS = "A point is the mean over seeds, and any bar runs from the lowest seed to the highest."

Place = Callable[[Experiment], tuple[str, str | None]]  # its series, and its x if it has one
Series = dict[str | None, list[float]]  # the seeds' scores, by x


def against_epsilon(study: RunSet) -> Iterator[Chart]:
    statements = [experiment.first.summary["privacy"] for experiment in study.experiments]
    if len({statement and statement["epsilon"] for statement in statements}) < 2:
        return
    promises = {_promise(statement) for statement in statements if statement}

    private = [each.case for each in study.experiments if each.first.summary["privacy"]]
    plain = {EPSILON, *shared_settings(private)}  # keys that don't tell the lines apart

    def place(experiment: Experiment) -> tuple[str, str | None]:
        if not (statement := experiment.first.summary["privacy"]):
            return experiment.method, None
        own = {k: v for k, v in experiment.case.items() if _about_privacy(k) and k not in plain}
        parts = [experiment.method, title(own), _promise(statement) if len(promises) > 1 else ""]
        return ", ".join(filter(None, parts)), str(statement["epsilon"])

    notes: list[str] = []
    panels = _panels(study, "ε", _about_privacy, place, notes)
    caption = (
        "What privacy costs. A smaller ε, to the left, is a stronger guarantee and needs more "
        f"noise. {study.explained(study.metric)} {BARS}"
    )
    if None in statements:
        caption += " A dotted level is a method without privacy."
    if len(promises) > 1:
        caption += " These ε protect different things, so compare only lines with the same promise."
    if panels:
        yield Chart("against-epsilon", f"{study.metric} against ε", caption, panels, notes)


def against_keys(study: RunSet) -> Iterator[Chart]:
    varied = [
        key
        for key in study.keys
        if key != EPSILON and len({e.case[key] for e in study.experiments if key in e.case}) > 1
    ]
    left_out: list[str] = []
    for key in capped(varied, MOST_KEYS, "varied keys", left_out):
        if chart := _against_key(study, key, list(left_out)):
            yield chart


def _against_key(study: RunSet, key: str, notes: list[str]) -> Chart | None:
    panels = _panels(study, key, key.__eq__, lambda e: (e.method, e.case.get(key)), notes)
    caption = f"How the final score depends on {key}. {study.explained(study.metric)} {BARS}"
    if any(key not in experiment.case for experiment in study.experiments):
        caption += " A dotted level is a method that has no such setting."
    name = f"{study.metric} against {key}"
    return Chart(f"against-{key}", name, caption, panels, notes) if panels else None


def _about_privacy(key: str) -> bool:
    return key.partition(".")[0] == "privacy"


def _promise(statement: dict[str, Any]) -> str:
    return "each {unit}, {trust} trust, δ={delta:g}".format(**statement)


def _panels(
    study: RunSet, x: str, across: Callable[[str], bool], place: Place, notes: list[str]
) -> list[Axes]:
    cases = {}
    for heading, experiments in study.panels(notes, across).items():
        found: dict[str, Series] = {}
        for experiment in experiments:
            if scores := [score for score in study.scores(experiment) if np.isfinite(score)]:
                name, value = place(experiment)
                found.setdefault(name, {}).setdefault(value, []).extend(scores)
        shown = dict(capped(found.items(), MOST_SERIES, "methods", notes))
        if len({value for series in shown.values() for value in series}) > 1:
            cases[heading] = shown
    every = [v for shown in cases.values() for s in shown.values() for v in chain(*s.values())]
    panels = [drawing.panel(heading, x, study.metric) for heading in cases]
    log = drawing.suits_log(np.array(every)) and not study.rises(study.metric)
    for axes, shown in zip(panels, cases.values(), strict=True):
        if log:
            drawing.log_scale(axes, "y")
        _draw(study, axes, shown, notes)
    if panels and study.same_units:
        drawing.share_scale(panels, "y")
    return panels


def _draw(study: RunSet, axes: Axes, shown: dict[str, Series], notes: list[str]) -> None:
    values = dict.fromkeys(v for series in shown.values() for v in series if v is not None)
    numbers = _numeric_axis(axes, list(values))
    places = numbers or _named_axis(axes, capped(values, MOST_NAMED_VALUES, "values", notes))
    lines = {}
    for order, (name, series) in enumerate(shown.items()):
        number = study.number(name)
        if None in series:
            without = "privacy" if axes.get_xlabel().startswith("ε") else "the setting"
            label = f"{name}, without {without}" if len(series) > 1 else name
            lines[label] = drawing.level(axes, float(np.mean(series[None])), number)
        points = [(places[v], np.mean(s), min(s), max(s)) for v, s in series.items() if v in places]
        if not points:
            continue
        x, mean, low, high = np.array(sorted(points)).T
        look = drawing.line_style(number)
        if not numbers:  # nothing lies between two names
            x, look = x + 0.06 * (order - (len(shown) - 1) / 2), look | {"linestyle": "none"}
        (lines[name],) = axes.plot(x, mean, **look)
        axes.vlines(x, low, high, color=look["color"], linewidth=1.2)
    drawing.legend(axes, lines)


def _numeric_axis(axes: Axes, values: list[str]) -> dict[Any, float]:
    """The values' places; none unless all are numbers."""
    try:
        numbers = np.array([float(value) for value in values])
    except ValueError:
        return {}
    if not np.isfinite(numbers).all():
        return {}
    ticks = np.unique(numbers)
    gaps = np.diff(ticks)
    if len(ticks) > 2 and ticks[0] > 0 and gaps.max() >= 4 * gaps.min():
        drawing.log_scale(axes, "x")
        ticks = ticks[drawing.evenly(len(ticks), MOST_TICKS)]
        gaps = np.diff(np.log(ticks))
    if len(ticks) <= MOST_TICKS and (gaps >= gaps.sum() / 12).all():
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    elif axes.get_xscale() == "log":
        ticks = np.geomspace(ticks[0], ticks[-1], 5)
        ticks = np.unique([float(f"{tick:.2g}") for tick in ticks])
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    elif (ticks % 1 == 0).all():
        drawing.whole_ticks(axes)
    return dict(zip(values, numbers.tolist(), strict=True))


def _named_axis(axes: Axes, values: list[str]) -> dict[Any, float]:
    places, names = drawing.names_as_ticks(values)
    crowded = len(names) * max(map(len, names)) > 40
    axes.set_xticks(places, names, rotation=40 * crowded, ha="right" if crowded else "center")
    axes.set_xlim(-0.5, len(values) - 0.5)
    return dict(zip(values, places, strict=True))
