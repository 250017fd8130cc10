"""Writes docs/reference/config.md from the argument parser and the files in conf/."""

import argparse
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mode

from fedsim.cli.parser import _parser
from fedsim.config import catalogue
from fedsim.config.catalogue import keys_of
from fedsim.config.options import BUILT_IN, OPTIONAL_GROUPS, option_files

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "config.md"
INTRODUCTION = """\
<!-- `python scripts/reference.py` writes this page. Edit the parser or conf/ instead. -->
# Commands and keys

This page lists the commands, and the options and keys of \
[the config](../guides/running.md#config). \
Each key is shown with its default, and `???` means that you must give a value. \
To see all the keys of one option together:

    fedsim list strategy=fedavg"""
GROUPS = ("data", "partition", "model", "strategy", "participation", "privacy", "runtime")
GROUPS += OPTIONAL_GROUPS


def page() -> str:
    run_keys = keys_of(BUILT_IN / "config.yaml")
    parts = [INTRODUCTION, "## Commands", "\n".join(commands(_parser())), "## Keys of a run"]
    parts.append("\n".join(item(f"{name}={k.default}", k.meaning) for name, k in run_keys.items()))
    for group in GROUPS:
        parts += [f"## {group}", *section(group)]
    return "\n\n".join(parts) + "\n"


def commands(parser: argparse.ArgumentParser, purpose: str = "") -> Iterator[str]:
    own = [a for a in parser._actions if a.dest != "help" and a.help != argparse.SUPPRESS]
    groups = [a for a in own if isinstance(a, argparse._SubParsersAction)]
    if not groups:
        yield item(" ".join([parser.prog, *map(usage, own)]), purpose)
    # The KEY=VALUE words have the rest of the page.
    for action in (a for a in own if a.help and a.dest != "overrides"):
        if groups:
            yield item(f"{parser.prog} {spelled(action)}", action.help or "")
        else:
            yield "  " + item(spelled(action), action.help or "")
    # The words of `fedsim compare` are explained in its epilog, in two columns.
    for word, meaning in re.findall(r"^  (\S+=\S+)  +(.*)", parser.epilog or "", re.MULTILINE):
        yield "  " + item(word, meaning)
    for group in groups:
        for choice in group._choices_actions:
            yield from commands(group.choices[choice.dest], choice.help or "")


def spelled(action: argparse.Action) -> str:
    value = "" if action.nargs == 0 else str(action.metavar or action.dest.upper())
    return " ".join(filter(None, ["/".join(action.option_strings), value]))


def usage(action: argparse.Action) -> str:
    text = spelled(action) + ("..." if action.nargs in ("*", "+") else "")
    return text if action.required and action.nargs != "*" else f"[{text}]"


def section(group: str) -> Iterator[str]:
    """The options, each with its own keys, and then the keys that several share."""
    files = option_files(own=False)[group]
    defaults: dict[tuple[str, str], dict[str, str]] = {}
    for option, file in files.items():
        for name, key in keys_of(file).items():
            defaults.setdefault((f"{group}.{name}", key.meaning), {})[option] = key.default
    by_owners: dict[tuple[str, ...], list[str]] = {}
    for (name, meaning), values in defaults.items():
        by_owners.setdefault(tuple(values), []).append(key_item(name, meaning, values))

    purposes = dict(re.findall(rf"^{group}=(\w+) +(.*)", catalogue.describe(group), re.MULTILINE))
    lines = []
    for option in files:
        lines.append(f"- **`{group}={option}`**: {purposes[option]}.")
        lines += [f"  {line}" for line in by_owners.pop((option,), [])]
    yield "\n".join(lines)
    for owners in sorted(by_owners, key=len, reverse=True):
        others = [option for option in files if option not in owners]
        who = "All options" + (f" but {listed(others)}" if others else "")
        yield f"{who if len(others) + 2 < len(owners) else listed(owners)} take:"
        yield "\n".join(by_owners[owners])


def key_item(name: str, meaning: str, defaults: dict[str, str]) -> str:
    usual = mode(defaults.values())
    exceptions = [
        f"`{value}` for {listed([option for option in defaults if defaults[option] == value])}"
        for value in dict.fromkeys(defaults.values())
        if value != usual
    ]
    line = item(f"{name}={usual}", meaning)
    return f"{line} It is {', and '.join(exceptions)}." if exceptions else line


def item(name: str, meaning: str) -> str:
    return f"- `{name}`: {meaning.removesuffix('.')}." if meaning else f"- `{name}`"


def listed(names: Sequence[str]) -> str:
    *most, last = (f"`{name}`" for name in names)
    return f"{', '.join(most)} and {last}" if most else last


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
