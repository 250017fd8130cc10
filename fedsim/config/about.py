"""The `_about_` block, in which an option's file tells fedsim how to treat that option."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import StrictBool

from fedsim.base.errors import InputError
from fedsim.base.settings import Names, Whole, arguments

KEY = "_about_"
Problem = Literal["least_squares", "trained", "two_classes", "private"]


@dataclass(frozen=True, kw_only=True)
class AboutStrategy:
    # Where `fedsim compare` picks it unasked, and there the values to try for its keys.
    suits: dict[Problem, dict[str, Any]] = field(default_factory=dict)
    rank: Whole = 100  # the lower comes first
    charts: tuple[Literal["groups", "weights"], ...] = ("groups", "weights")
    note: str = ""
    inference: StrictBool = False  # it takes all complete rows by default, and imputes nothing


@dataclass(frozen=True, kw_only=True)
class AboutModel:
    from_data: Names = field(default_factory=list)  # keys that always take the data's value


KINDS = {"strategy": AboutStrategy, "model": AboutModel}


def checked(keys: dict[str, Any], file: Path) -> Any:
    """The block among the `keys` that an option's own file gives to its group."""
    kind, block = KINDS[file.parent.name], keys[KEY]
    if not isinstance(block, dict):
        raise InputError(f"{file}: {KEY} must hold `key: value` lines.")
    try:
        about = kind(**arguments(KEY, block, kind)[0])
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    # A stored run knows its strategy's name and its model's class, but not their files.
    if block.keys() & {"charts", "note", "inference"} and keys.get("name") != file.stem:
        raise InputError(f"{file}: {KEY} is found by the run's name. Add `name: {file.stem}`.")
    if "from_data" in block and "_target_" not in keys:
        raise InputError(f"{file}: {KEY} is found by the model's class. Add its `_target_`.")
    for problem, grid in block.get("suits", {}).items():
        for key in (key for key, values in grid.items() if values == []):
            raise InputError(f"{file}: {KEY}.suits.{problem}.{key} is empty. Give it a value.")
    return about


def misplaced(place: object) -> InputError:
    return InputError(
        f"{place}: {KEY} has no effect here. Put it in the option's own file, "
        "conf/strategy/NAME.yaml or conf/model/NAME.yaml."
    )
