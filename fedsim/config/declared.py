"""What the options declare about themselves, each in its own file."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fedsim.config import about, own_files
from fedsim.config.about import AboutStrategy


def strategies(own: bool = True) -> dict[str, AboutStrategy]:
    """Those that declare something, by rank. The user's `own` are in conf/."""
    found = {file.stem: about.checked(keys, file) for file, keys in _declaring("strategy", own)}
    return dict(sorted(found.items(), key=lambda item: (item[1].rank, item[0])))


def strategy(name: str) -> AboutStrategy:
    """By the name that a run has stored."""
    file = own_files.options()["strategy"].get(name)
    keys = _keys(file) if file else {}
    return about.checked(keys, file) if file and about.KEY in keys else AboutStrategy()


def is_inference(block: Mapping[Any, Any]) -> bool:
    """Of the method in a `strategy` block, which may build on one that says so."""
    return any(
        about.checked(keys, file).inference
        for file, keys in _declaring("strategy", own=True)
        if isinstance(keys[about.KEY], dict) and "inference" in keys[about.KEY]
        if _identity(block) & (_identity(keys) | {file.stem})
    )


def _identity(block: Mapping[Any, Any]) -> set[str]:
    """Its name, and the class of its server."""
    return {str(block[key]) for key in ("name", "_target_") if key in block}


def from_data(target: object) -> list[str]:
    """The keys that the model with this `_target_` takes from the data."""
    return [
        key
        for file, keys in _declaring("model", own=True)
        if keys.get("_target_") == target
        for key in about.checked(keys, file).from_data
    ]


def _declaring(group: str, own: bool) -> Iterator[tuple[Path, dict[str, Any]]]:
    for file in own_files.options(own)[group].values():
        if about.KEY in (keys := _keys(file)):
            yield file, keys


def _keys(file: Path) -> dict[str, Any]:
    # A file that declares nothing isn't parsed, so a fault in it stops only its own runs.
    declares = file.is_file() and about.KEY.encode() in file.read_bytes()
    return own_files.group_keys(file) if declares else {}
