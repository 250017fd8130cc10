"""The page: its sections, filled into page.html."""

import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from itertools import count
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from fedsim.report import (
    calibration,
    coefficients,
    curves,
    destination,
    differences,
    drawing,
    facts,
    groups,
    spread,
    trends,
    weights,
)
from fedsim.report.drawing import Chart
from fedsim.report.study import MOST_DETAILED, Study, capped
from fedsim.report.table import ComparisonTable

MOST_LISTED = 200  # clients
SECTIONS = {
    "Coefficients": coefficients.charts,
    "Cost of privacy": trends.against_epsilon,
    "Varied settings": trends.against_keys,
    "Groups": groups.charts,
    "Weights": weights.charts,
    "Clients": spread.charts,
    "Training": curves.charts,
}


def write(table: ComparisonTable, out: Path, notes: Sequence[str] = ()) -> None:
    """Write one self-contained page, and its figures as SVG files in a folder beside it."""
    destination.refuse_foreign(out)
    study = Study(table.entries(), table.metric.name, table.metric.direction)
    svgs: dict[str, str] = {}

    def drawn(charts: Iterable[Chart]) -> list[tuple[Chart, list[dict[str, str]]]]:
        return [(chart, _images(chart, svgs)) for chart in charts]

    with drawing.our_look():
        lead = drawn(differences.charts(study, table.rankings))
        sections = {
            "By client": drawn(_site_tables(table)),
            "Calibration": drawn(calibration.charts(study, table.rankings)),
            **{heading: drawn(charts(study)) for heading, charts in SECTIONS.items()},
        }
    page = _template().render(
        **facts.heading(study),
        mark=destination.MARK,
        verdicts=table.verdicts(),
        lead=lead,
        table=table.shown(),
        seeds=any(each.entries[1:] for each in study.experiments),
        meaning=study.explained(study.metric),
        notes=[*table.notes(), *notes],
        warnings=facts.warnings(study),
        sections={heading: charts for heading, charts in sections.items() if charts},
        privacy=facts.privacy(study),
        settings=facts.settings(study),
        folder=destination.figures_folder(out).name if svgs else None,
    )
    destination.save(out, drawing.printable(page), svgs)


def _site_tables(table: ComparisonTable) -> Iterator[Chart]:
    for sites in table.by_site[:MOST_DETAILED]:
        case, notes = f", with {sites.case}" if sites.case else "", list[str]()
        shown = len(capped(sites.rows, MOST_LISTED, "clients", notes))
        caption = (
            "Each is the mean over seeds. A client has few rows, so a small lead there may be luck."
        )
        title = f"{table.metric.name} by client{case}"
        yield Chart("", title, caption, [], notes, [sites.shown().head(shown)])
        if (shares := sites.shown_shares()) is not None:
            caption = (
                f"The share of {sites.outcome}, and each method's mean predicted chance of "
                "that. Where they are far apart, the method's chances mislead at that client."
            )
            yield Chart(
                "", f"Observed and predicted{case}", caption, [], notes, [shares.head(shown)]
            )


def _images(chart: Chart, svgs: dict[str, str]) -> list[dict[str, str]]:
    """Adds the chart's panels to `svgs`, each under a file name that is new and harmless."""
    stem = re.sub(r"[^a-z0-9_]+", "-", chart.name.lower())[:60].strip("-")
    images = []
    for axes in chart.panels:
        names = (f"{stem}.svg" if n == 1 else f"{stem}-{n}.svg" for n in count(1))
        name = next(name for name in names if name not in svgs)
        svgs[name] = drawing.to_svg(axes)
        case = axes.get_title("left").replace("\n", " ")
        data = b64encode(svgs[name].encode()).decode()
        images.append({"name": name, "alt": f"{chart.title} {case}".strip(), "data": data})
    return images


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["cell"] = _cell
    return environment.from_string((files(__package__) / "page.html").read_text(encoding="utf-8"))


def _cell(value: Any) -> str:
    if pd.isna(value):
        return ""
    return f"{value:.5g}" if isinstance(value, float) else str(value)
