"""`fedsim list`: the config groups, described by the comments in their own files."""

import re
from pathlib import Path
from typing import NamedTuple

import yaml

from fedsim.base.errors import InputError, suggest
from fedsim.config import overrides
from fedsim.config.options import ABOUT, BUILT_IN, option_files

ABOUT_BLOCK = re.compile(rf"^( *){ABOUT}:.*(\n\1 .*)*", re.MULTILINE)
LINE = re.compile(r"^( *)(\w+):(?: (\S.*?))?(?:  # (.*))?$", re.MULTILINE)
NOT_SETTINGS = ("defaults", "_target_", "name", "mechanism")


class Key(NamedTuple):
    default: str
    meaning: str


def describe(which: str) -> str:
    """`which` is empty, a group, or GROUP=OPTION."""
    groups = option_files()
    group, _, option = which.partition("=")
    if group and group not in groups:
        meant = [f"{name}={group}" for name, options in groups.items() if group in options]
        hint = f"Did you mean {meant[0]}?" if meant else suggest(group, groups)
        raise InputError(f"There is no group {group}. {hint}")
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


def keys_of(file: Path) -> dict[str, Key]:
    """With those that it inherits, which keep the meaning that they have in the parent."""
    text = ABOUT_BLOCK.sub("", _text(file))
    found: dict[str, Key] = {}
    for parent in (yaml.safe_load(text) or {}).get("defaults", []):
        if isinstance(parent, str) and (name := parent.partition("@")[0]) != "_self_":
            places = (file.parent, BUILT_IN / file.parent.name)
            sources = (place / f"{name}.yaml" for place in places)
            found |= next((keys_of(f) for f in sources if f.is_file() and f != file), {})
    path: list[str] = []
    for indent, key, default, meaning in LINE.findall(text):
        path[len(indent) // 2 :] = [key]
        name = ".".join(path).removeprefix(f"{file.parent.name}.")
        if default and key not in NOT_SETTINGS:
            inherited = found[name].meaning if name in found else ""
            found[name] = Key(default, inherited or meaning)
    return found


def options_with(group: str, key: str) -> list[str]:
    files = option_files()[group].items()
    return [name for name, file in files if key in {k.partition(".")[0] for k in keys_of(file)}]


def _keys(group: str, block: dict[str, object], file: Path) -> str:
    keys, lines = keys_of(file), [_description(file)]

    def add(name: str, value: object) -> None:
        if isinstance(value, dict) and value and name not in keys:
            for key, inner in value.items():
                add(f"{name}.{key}", inner)
            return
        spelled = yaml.safe_dump([value], default_flow_style=True).strip()[1:-1]
        spelled = "(required)" if value == "???" else spelled
        meaning = keys[name].meaning if name in keys else ""
        lines.append(f"  {f'{group}.{name}={spelled}':<38} {meaning}".rstrip())

    for key, value in block.items():
        if key not in ("_target_", "name") and not (group == "strategy" and key == "client"):
            add(key, value)
    return "\n".join(lines)


def _text(file: Path) -> str:
    return file.read_text(encoding="utf-8-sig", errors="replace")
