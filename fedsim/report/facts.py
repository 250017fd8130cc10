"""The page's words: what was run, the privacy statements, the warnings and the configs."""

from collections.abc import Callable
from pathlib import PurePath
from typing import Any

from fedsim.base.errors import counted, listed
from fedsim.engine.results import Run
from fedsim.report import configs
from fedsim.report.study import Experiment, Study, capped

MOST_STATEMENTS = 12
MOST_WARNINGS = 30
MOST_CONFIGS = 50


def heading(study: Study) -> dict[str, str]:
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


def is_rehearsal(run: Run) -> bool:
    return (run.summary["privacy"] or {}).get("noise_source") == "seed"


def privacy(study: Study) -> dict[str, Any]:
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


def warnings(study: Study) -> list[str]:
    found = _by_message(study.experiments, lambda summary: summary["warnings"])
    notes: list[str] = []
    shown = capped(found.items(), MOST_WARNINGS, "warnings", notes)
    return [*(_about(message, some, study.experiments) for message, some in shown), *notes]


def settings(study: Study) -> dict[str, Any]:
    """What all the runs share, and what each experiment adds."""
    common = configs.shared([configs.flattened(entry.run.config) for entry in study.entries])
    notes: list[str] = []
    own = []
    for experiment in capped(study.experiments, MOST_CONFIGS, "experiments", notes):
        runs = [entry.run for entry in experiment.entries]
        agreed = configs.shared([configs.flattened(run.config) for run in runs])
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
    case = configs.shared([each.case for each in some])
    fitting = sum(e.method in methods and case.items() <= e.case.items() for e in everyone)
    if fitting == len(some):
        return Experiment(listed(methods), case).label
    return listed([each.label for each in some], 3)


def _data_name(data: dict[str, Any]) -> str:
    name = PurePath(str(data.get("path") or "")).name
    return name or str(data.get("name") or configs.option(data["_target_"]))
