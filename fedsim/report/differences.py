"""The chart at the top of the page: the methods, with their intervals."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes

from fedsim.report import drawing
from fedsim.report.drawing import Chart
from fedsim.report.standings import Ranking
from fedsim.report.study import MOST_PANELS, Study, capped

MOST_ROWS = 25


def charts(study: Study, rankings: list[Ranking]) -> Iterator[Chart]:
    notes: list[str] = []
    contested = [ranking for ranking in rankings if ranking.standings[1:]]
    panels = [_panel(study, each, notes) for each in capped(contested, MOST_PANELS, "cases", notes)]
    caption = (
        "A dot is a method's score less the best one's, and its line is the 95% interval. "
        "A method whose line reaches 0 can't be told apart from the best."
    )
    if panels:
        yield Chart("differences", "How far each is from the best", caption, panels, notes)


def _panel(study: Study, ranking: Ranking, notes: list[str]) -> Axes:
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
