"""`fedsim report`: finding the runs, and filling the sections of page.html."""

import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.resources import files
from itertools import count
from pathlib import Path, PurePath
from typing import Any

import jinja2

from fedsim.base import console
from fedsim.base.console import as_read
from fedsim.base.errors import InputError, counted, listed
from fedsim.config import trust
from fedsim.engine.folder import RunFolder
from fedsim.engine.results import Run
from fedsim.report import (
    client_charts,
    coefficients,
    drawing,
    score_charts,
    scoring,
    statistics,
    trends,
)
from fedsim.report.drawing import Chart
from fedsim.report.runs import (
    MOST_DETAILED,
    Experiment,
    RunSet,
    capped,
    flattened,
    is_rehearsal,
    methods_and_cases,
    option_name,
    shared_settings,
)
from fedsim.report.standings import Row
from fedsim.report.table import ComparisonTable

# -- The page's words: what was run, the privacy statements, the warnings and the configs.

MOST_STATEMENTS = 12
MOST_WARNINGS = 30
MOST_CONFIGS = 50


def page_heading(study: RunSet) -> dict[str, str]:
    runs = [entry.run for entry in study.entries]
    methods = dict.fromkeys(entry.method for entry in study.entries)
    data = dict.fromkeys(_data_name(run.config["data"]) for run in runs)
    clients = sorted(
        {run.summary["clients"] + ("client:" in run.config["data"]["split"]) for run in runs}
    )
    seeds = max(len(experiment.entries) for experiment in study.experiments)
    fewest = f"{clients[0]:,} to " if len(clients) > 1 else ""
    up_to = "up to " if seeds * len(study.experiments) > len(runs) else ""
    each = " each" if len(study.experiments) > 1 else ""
    parts = [
        counted(len(runs), "run"),
        fewest + counted(clients[-1], "client"),
        up_to + counted(seeds, "seed") + each,
        f"fedsim {listed(dict.fromkeys(run.summary['versions']['fedsim'] for run in runs))}",
    ]
    if any(map(is_rehearsal, runs)):
        parts.append("a rehearsal of privacy, with no guarantee")
    subject = listed(methods) if len(methods) <= 3 else f"{len(methods)} methods"
    return {"title": f"{subject} on {listed(data, 2)}", "subtitle": " · ".join(parts)}


def privacy_facts(study: RunSet) -> dict[str, Any]:
    private = [each for each in study.experiments if each.first.summary["privacy"]]
    unprotected = [each for each in study.experiments if not each.first.summary["privacy"]]
    guarantees = _by_message(private, lambda summary: [summary["privacy"]["guarantee"]])
    releases = [each for each in private if not is_rehearsal(each.first)]
    gaps = _by_message(releases, lambda summary: summary["privacy"]["not_covered"])
    secure = _by_message(study.experiments, lambda s: s.get("secure", {}).get("statement", []))
    notes: list[str] = []
    shown = capped(guarantees.items(), MOST_STATEMENTS, "statements", notes)
    return {
        "guarantees": [(_named(some, study.experiments), words) for words, some in shown],
        "not_covered": [_about(gap, some, releases) for gap, some in gaps.items()],
        "secure": [_about(words, some, study.experiments) for words, some in secure.items()],
        "unprotected": _named(unprotected, study.experiments) if unprotected else "",
        "notes": notes,
        "is_covered": len(releases) == len(study.experiments)
        and all(each.first.summary["privacy"].get("kind") == "release" for each in releases),
    }


def warning_facts(study: RunSet) -> list[str]:
    found = _by_message(study.experiments, lambda summary: summary["warnings"])
    notes: list[str] = []
    shown = capped(found.items(), MOST_WARNINGS, "warnings", notes)
    if study.is_analysis:
        return [message + "".join(map(study.which_run, some)) for message, some in shown] + notes
    return [*(_about(message, some, study.experiments) for message, some in shown), *notes]


def settings_facts(study: RunSet) -> dict[str, Any]:
    """What all the runs share, and what each experiment adds."""
    common = shared_settings([flattened(entry.run.config) for entry in study.entries])
    notes: list[str] = []
    own = []
    for experiment in capped(study.experiments, MOST_CONFIGS, "experiments", notes):
        runs = [entry.run for entry in experiment.entries]
        agreed = shared_settings([flattened(run.config) for run in runs])
        rest = {k: v for k, v in agreed.items() if k not in common and k not in ("seed", "out")}
        rest["seeds"] = listed([run.config["seed"] for run in runs], 20)
        rest["folders"] = listed([run.folder for run in runs])
        own.append((experiment.label, rest))
    return {"common": common, "own": own if len(study.entries) > 1 else [], "notes": notes}


def _by_message(
    experiments: list[Experiment], messages: Callable[[dict[str, Any]], list[str]]
) -> dict[str, list[Experiment]]:
    """Each message of the runs' summaries, with the experiments that have it."""
    found: dict[str, list[Experiment]] = {}
    for each in experiments:
        for message in dict.fromkeys(m for e in each.entries for m in messages(e.run.summary)):
            found.setdefault(message, []).append(each)
    return found


def _about(message: str, some: list[Experiment], everyone: list[Experiment]) -> str:
    return message if len(some) == len(everyone) else f"{message} ({_named(some, everyone)})"


def _named(some: list[Experiment], everyone: list[Experiment]) -> str:
    """By their methods and what their cases share, if that fits no others. Else one by one."""
    methods = dict.fromkeys(each.method for each in some)
    case = shared_settings([each.case for each in some])
    fitting = sum(e.method in methods and case.items() <= e.case.items() for e in everyone)
    if fitting == len(some):
        return Experiment(listed(methods), case).label
    return listed([each.label for each in some], 3)


def _data_name(data: dict[str, Any]) -> str:
    name = PurePath(str(data.get("path") or "")).name
    return name or str(data.get("name") or option_name(data["_target_"]))


# -- The page: its sections, filled into page.html.

MOST_LISTED = 200  # clients
STATISTICS = {
    "Survival": statistics.curve_charts,
    "Coefficients": coefficients.charts,
    "By site": statistics.site_charts,
    "Tests": statistics.test_charts,
}
SCORES = {
    "Cost of privacy": trends.against_epsilon,
    "Varied settings": trends.against_keys,
    "Groups": client_charts.group_charts,
    "Weights": client_charts.weight_charts,
    "Clients": score_charts.spread_charts,
    "Training": score_charts.curve_charts,
}


def write(
    table: ComparisonTable, out: Path, notes: Sequence[str] = (), cohorts: Sequence[Path] = ()
) -> None:
    """Write one self-contained page, and its figures as SVG files in a folder beside it."""
    drawing.refuse_foreign(out)
    study = RunSet(table.entries(), table.metric.name, table.metric.direction)
    svgs: dict[str, str] = {}
    has_scores = not study.is_analysis

    def drawn(charts: Iterable[Chart]) -> list[tuple[Chart, list[dict[str, str]]]]:
        return [(chart, _images(chart, svgs)) for chart in charts]

    with drawing.our_look():
        lead = drawn(score_charts.difference_charts(study, table.rankings))
        sections = {
            "Cohort": drawn(
                [*statistics.flow_charts(study), *map(statistics.cohort_chart, cohorts)]
            ),
            "By client": drawn(_site_tables(table)),
            "Calibration": drawn(score_charts.calibration_charts(study, table.rankings)),
            **{heading: drawn(charts(study)) for heading, charts in STATISTICS.items()},
            **{heading: drawn(charts(study)) for heading, charts in SCORES.items() if has_scores},
        }
    page = _template().render(
        **page_heading(study),
        mark=drawing.MARK,
        has_scores=has_scores,
        verdicts=table.verdicts(),
        lead=lead,
        table=table.shown(),
        seeds=any(each.entries[1:] for each in study.experiments),
        meaning=study.explained(study.metric),
        notes=[*(table.notes() if has_scores else ()), *notes],
        warnings=warning_facts(study),
        sections={heading: charts for heading, charts in sections.items() if charts},
        privacy=privacy_facts(study),
        settings=settings_facts(study),
        folder=drawing.figures_folder(out).name if svgs else None,
    )
    drawing.save_page(out, drawing.printable(page), svgs)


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
    environment.filters["cell"] = as_read
    return environment.from_string((files(__package__) / "page.html").read_text(encoding="utf-8"))


# -- Finding the runs, and telling their methods and cases apart.

MOST_RUNS = 2000
COHORT = "table_one.csv"


def report(paths: list[Path], out: Path | None) -> Path:
    """`paths` are run folders, or folders of them. Returns the page."""
    cohorts = [file for path in paths for file in (*path.glob(COHORT), *path.glob(f"*/{COHORT}"))]
    named = [path for path in paths if path / COHORT not in cohorts] or paths
    folders = list({f.resolve(): f for path in named for f in _run_folders(path)}.values())
    if len(folders) > MOST_RUNS:
        raise InputError(
            f"These are {len(folders):,} runs, and a page holds {MOST_RUNS:,}. Name fewer."
        )
    out = out or (paths[0] if len(paths) == 1 else Path("runs").absolute()) / "report.html"
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out names the page, so it must end in .html, unlike {out}.")
    drawing.refuse_foreign(out)
    figures = drawing.figures_folder(out)
    for path in (figures, *figures.glob(".*"), *out.parent.glob(".*.part")):
        trust.refuse_link(path)

    runs, notes = _read(folders)
    rows = _rows(runs)
    table = ComparisonTable(rows, None)
    metric = table.metric.name
    if any(len({run.config["seed"] for run in row.runs}) < len(row.runs) for row in rows):
        notes.append("Some runs share their settings and `seed`. Each still counts as a seed.")
    others = [run.folder for run in runs if scoring.usual_metric(run) != metric]
    if others and all(run.summary.get("predicts", True) for run in runs):
        notes.append(f"These runs have no {metric}; report them apart: {listed(others)}.")
    for note in notes:
        console.warn(note)
    write(table, out, notes, cohorts[:MOST_DETAILED])
    return out


def _run_folders(path: Path) -> list[Path]:
    if (path / "compare.yaml").is_file() or (
        path.name == "runs" and (path.parent / "compare.yaml").is_file()
    ):
        raise InputError(
            f"{path} holds a comparison, whose runs include tuning trials. Open its report.html. "
            "If it has none yet, run the same `fedsim compare` again to finish it."
        )
    if (path / "config.yaml").is_file():
        return [path]
    if not path.is_dir():
        cause = "is a file" if path.exists() else "doesn't exist"
        raise InputError(f"{path} {cause}. Name a folder that `fedsim run` wrote.")
    inside = [config.parent for config in path.glob("[!.]*/config.yaml")]
    if not inside:
        raise InputError(
            f"{path} is not a run folder, and has none directly inside it. "
            "Name a folder that `fedsim run` wrote."
        )
    return sorted(inside, key=_natural_order)


def _natural_order(folder: Path) -> str:
    """A sweep's job 10 comes after its job 9."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), folder.name)


def _read(folders: list[Path]) -> tuple[list[Run], list[str]]:
    """The runs that can be read, and a note on the others: a sweep may have failed jobs."""
    runs, problems = [], []
    for folder in folders:
        try:
            runs.append(_whole(Run(folder)))
        except (InputError, OSError) as error:
            problems.append(str(error))
    if not runs:
        raise InputError(problems[0])
    note = f"{len(problems):,} of {len(folders):,} runs are left out. {' '.join(problems[:3])}"
    return runs, [note] if problems else []


def _whole(run: Run) -> Run:
    for name in ("metrics.jsonl", "clients.csv", "model.safetensors"):
        if not RunFolder(run.folder).result(name).is_file():
            raise InputError(f"{run.folder / name} is missing. Copy the whole run folder.")
    return run


def _rows(runs: list[Run]) -> list[Row]:
    rows: dict[object, Row] = {}
    for run, (method, case) in zip(runs, methods_and_cases(runs), strict=True):
        rows.setdefault((method, *case.items()), Row(method, case)).runs.append(run)
    return list(rows.values())
