"""The page's words: what was run, the privacy statements, the warnings and the configs."""

from pathlib import PurePath
from typing import Any

from fedsim.errors import listed
from fedsim.report import configs
from fedsim.report.study import Study, capped

MOST_STATEMENTS = 12
MOST_WARNINGS = 30
MOST_CONFIGS = 50


def heading(study: Study) -> dict[str, str]:
    runs = [entry.run for entry in study.entries]
    methods = dict.fromkeys(entry.method for entry in study.entries)
    data = dict.fromkeys(_data_name(run.config["data"]) for run in runs)
    clients = sorted({run.summary["clients"] for run in runs})
    seeds = max(len(experiment.entries) for experiment in study.experiments)
    parts = [
        _counted(len(runs), "run"),
        f"{clients[0]:,} to " * (len(clients) > 1) + _counted(clients[-1], "client"),
        "up to " * (seeds * len(study.experiments) > len(runs))
        + _counted(seeds, "seed")
        + " each" * (len(study.experiments) > 1),
        f"fedsim {listed(dict.fromkeys(run.summary['versions']['fedsim'] for run in runs))}",
    ]
    subject = listed(methods) if len(methods) <= 3 else f"{len(methods)} methods"
    return {"title": f"{subject} on {listed(data, 2)}", "subtitle": " · ".join(parts)}


def privacy(study: Study) -> dict[str, Any]:
    guarantees: dict[str, dict[str, None]] = {}
    gaps: dict[str, dict[str, None]] = {}
    unprotected = []
    for experiment in study.experiments:
        if statement := experiment.first.summary["privacy"]:
            guarantees.setdefault(statement["guarantee"], {})[experiment.label] = None
            for gap in statement["not_covered"]:
                gaps.setdefault(gap, {})[experiment.label] = None
        else:
            unprotected.append(experiment.label)
    notes: list[str] = []
    private = len(study.experiments) - len(unprotected)
    shown = capped(guarantees.items(), MOST_STATEMENTS, "statements", notes)
    return {
        "guarantees": [(listed(labels), words) for words, labels in shown],
        "not_covered": [_about(gap, labels, private) for gap, labels in gaps.items()],
        "unprotected": listed(unprotected),
        "notes": notes,
    }


def warnings(study: Study) -> list[str]:
    about: dict[str, dict[str, None]] = {}
    for experiment in study.experiments:
        for entry in experiment.entries:
            for message in entry.run.summary["warnings"]:
                about.setdefault(message, {})[experiment.label] = None
    notes: list[str] = []
    shown = capped(about.items(), MOST_WARNINGS, "warnings", notes)
    return [*(_about(message, labels, len(study.experiments)) for message, labels in shown), *notes]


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


def _about(message: str, labels: dict[str, None], everyone: int) -> str:
    return message if len(labels) == everyone else f"{message} ({listed(labels, 3)})"


def _data_name(data: dict[str, Any]) -> str:
    name = PurePath(str(data.get("path") or "")).name
    return name or str(data.get("name") or data["_target_"].rpartition(".")[2].lower())


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)
