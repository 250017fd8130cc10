"""`fedsim list`: the config groups, described by the comments in their own files."""

import re
from pathlib import Path

import yaml

from fedsim.base.errors import InputError, suggest
from fedsim.config import about, overrides

ABOUT = re.compile(rf"^( *){about.KEY}:.*(\n\1 .*)*", re.MULTILINE)


def describe(which: str) -> str:
    """`which` is empty, a group, or GROUP=OPTION."""
    groups = overrides.options()
    group, _, option = which.partition("=")
    if group and group not in groups:
        raise InputError(f"There is no group {group}. {suggest(group, groups)}")
    if group == "experiment" and option in groups[group]:
        overrides.compose([which])  # to refuse a broken one
        text = _with_parents(groups[group][option], groups[group])
        return f"{text}\n# `fedsim compare {which}` runs it all, and `fedsim run {which}` one run."
    if option:
        block = overrides.compose([which])
        return _keys(group, block.get(group) or {}, groups[group][option])
    lines = [
        f"{f'{name}={option}':<30} {_description(file)}"
        for name, options in groups.items()
        for option, file in options.items()
        if group in ("", name)
    ]
    return "\n".join([*lines, "", "`fedsim list GROUP=OPTION` shows an option's keys."])


def _with_parents(experiment: Path, others: dict[str, Path]) -> str:
    """Its text, after that of the experiments that it builds on."""
    text = _text(experiment)
    defaults = (yaml.safe_load(text) or {}).get("defaults", [])
    names = [entry.rpartition("/")[2] for entry in defaults if isinstance(entry, str)]
    parents = [others.get(name, experiment.with_stem(name)) for name in names]
    texts = [
        _with_parents(file, others) for file in parents if file.is_file() and file != experiment
    ]
    return "\n".join([*texts, text.removeprefix("# @package _global_\n")])


def _description(file: Path) -> str:
    found = re.match(r"(?:# @package.*\n)?# (.*)", _text(file))
    return found[1] if found else ""


def _keys(group: str, block: dict[str, object], file: Path) -> str:
    # An inherited key's comment is in the file that it came from.
    parents = re.search(r"^defaults:(.*(?:\n +-.*)*)", _text(file), re.MULTILINE)
    inherited = [
        f
        for f in sorted(file.parent.glob("*.yaml"))
        if f.stem[0] == "_" or (parents and f.stem in parents[1])
    ]
    text = "\n".join(ABOUT.sub("", _text(source)) for source in (*inherited, file))
    comments = dict(re.findall(r"^ *(\w+):.*?  # (.*)$", text, re.MULTILINE))
    lines = [_description(file)]
    for key, value in block.items():
        if key not in ("_target_", "name") and not (group == "strategy" and key == "client"):
            spelled = yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]
            lines.append(f"  {f'{group}.{key}={spelled}':<38} {comments.get(key, '')}".rstrip())
    return "\n".join(lines)


def _text(file: Path) -> str:
    return file.read_text(encoding="utf-8-sig", errors="replace")
