"""The page: its sections, filled into page.html."""

import re
from base64 import b64encode
from collections.abc import Sequence
from importlib.resources import files
from itertools import count
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from fedsim.report import (
    coefficients,
    curves,
    destination,
    drawing,
    facts,
    groups,
    spread,
    trends,
    weights,
)
from fedsim.report.drawing import Chart
from fedsim.report.entry import Entry
from fedsim.report.study import Study, explained

SECTIONS = {
    "Coefficients": coefficients.charts,
    "Cost of privacy": trends.against_epsilon,
    "Varied settings": trends.against_keys,
    "Groups": groups.charts,
    "Weights": weights.charts,
    "Clients": spread.charts,
    "Training": curves.charts,
}


def write(
    entries: Sequence[Entry], out: Path, table: pd.DataFrame, notes: Sequence[str], metric: str
) -> None:
    """Write one self-contained page, and its figures as SVG files in a folder beside it."""
    destination.refuse_foreign(out)
    study = Study(entries, metric)
    svgs: dict[str, str] = {}
    with drawing.our_look():
        sections = {
            heading: [(chart, _images(chart, svgs)) for chart in charts(study)]
            for heading, charts in SECTIONS.items()
        }
    page = _template().render(
        **facts.heading(study),
        mark=destination.MARK,
        table=table,
        seeds=any(each.entries[1:] for each in study.experiments),
        meaning=explained(study.metric),
        notes=notes,
        warnings=facts.warnings(study),
        sections={heading: charts for heading, charts in sections.items() if charts},
        privacy=facts.privacy(study),
        settings=facts.settings(study),
        folder=destination.figures_folder(out).name if svgs else None,
    )
    destination.save(out, drawing.printable(page), svgs)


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
