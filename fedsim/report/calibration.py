"""Whether the chances that a model predicts come true as often as it says."""

from collections.abc import Iterator

import pandas as pd
from matplotlib.axes import Axes

from fedsim.data.ranking import CALIBRATION_FILE
from fedsim.report import drawing, reading
from fedsim.report.drawing import Chart
from fedsim.report.row import Row
from fedsim.report.standings import Ranking
from fedsim.report.study import MOST_PANELS, Study, capped

FEWEST_CASES = 5  # behind a point


def charts(study: Study, rankings: list[Ranking]) -> Iterator[Chart]:
    notes: list[str] = []
    rows = [each.row for ranking in rankings for each in ranking.standings]
    rows = [row for row in rows if (row.runs[0].folder / CALIBRATION_FILE).exists()]
    panels = [_panel(study, row) for row in capped(rows, MOST_PANELS, "methods", notes)]
    caption = (
        "The predicted chances are put in ten bins. If they can be taken at their word, the dots "
        "lie on the diagonal, give or take their lines, which are 95% intervals. Bins with fewer "
        f"than {FEWEST_CASES} cases are left out. With more than two classes, each class's chance "
        "is a case. The Brier score is the chances' mean squared error, so lower is better. "
        "Each panel is of the first seed."
    )
    if panels:
        yield Chart("calibration", "Predicted against observed", caption, panels, notes)


def _panel(study: Study, row: Row) -> Axes:
    part = "test" if "test_brier" in row.runs[0].summary["metrics"] else "train"
    title = f"{row.name}: Brier score {row.scores(f'{part}_brier')[0]:.3f}"
    axes = drawing.panel(title, "predicted chance", f"share observed in {part} rows", height=2.8)
    bins = _pooled([reading.optional(run, CALIBRATION_FILE) for run in row.by_seed()[0]])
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
