"""The file of `data.public=FILE`: the form that a user is given to fill in, and reading it back."""

import shlex
from copy import copy
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd
import yaml
from pydantic import BaseModel

from fedsim.base import files, written
from fedsim.base.errors import InputError, listed
from fedsim.base.settings import Name
from fedsim.data.formula.design import EXTRA
from fedsim.data.public import entry_for
from fedsim.data.source import DataSettings, Public, Source

BOUNDS, LEVELS = {"low": None, "high": None}, list[str]()
HEADING = """\
# What anyone may know of the columns. Take it from a codebook or from common knowledge, and
# never from the rows: the run publishes these values as they are.
#
# A number gets its bounds, which may be loose:  age: {low: 0, high: 110}
# A category gets all its levels:                sex: [female, male]

"""


def read(name: str) -> dict[str, Any]:
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"data.public: there is no file {path}. Check the path.")
    entries = files.marked_yaml(path)
    if not (isinstance(entries, dict) and entries):
        raise InputError(
            f"{path} needs a line for each column, as in `age: {{low: 0, high: 110}}`."
        )
    entries = written.settled(entries, dict[Name, Public])
    if blank := [name for name, entry in entries.items() if _is_blank(entry)]:
        raise InputError(
            f"{path} is not filled in for {listed(blank, 10)}. Give a number its low and high, "
            "and a category its levels."
        )
    return entries


def blanks_for(source: Source, settings: DataSettings) -> dict[str, Any]:
    """For each column that needs public values. Only its name and kind come from the rows."""
    x, y = source.x, source.y
    blanks: dict[str, Any] = {}
    if isinstance(x, pd.DataFrame):
        names = [name for name in x if name not in EXTRA.values()]
        blanks = {n: LEVELS if isinstance(x[n].values, pd.Categorical) else BOUNDS for n in names}
    elif settings.scale == "standard" and source.vocabulary is None:
        blanks = {"x": BOUNDS}
    has_classes = isinstance(y, pd.Categorical) or y.dtype.kind != "f"
    return blanks | {settings.target_name: LEVELS if has_classes else BOUNDS}


def require(blanks: dict[str, Any], settings: DataSettings, other_way: str = "") -> None:
    """Refuses a run that lacks any of these, and writes the form."""
    given = {name: entry_for(settings, name) for name in blanks}
    lacking = [name for name, entry in given.items() if entry is None]
    if settings.public and not lacking:
        return
    path = _write({name: _plain(given[name]) or blank for name, blank in blanks.items()})
    raise InputError(
        f"A private run can't take the bounds or levels of {listed(lacking or blanks, 10)} from "
        f"the rows, as it would publish them. Fill in {path}, and add "
        f"{shlex.quote(f'data.public={path}')} to the command. {other_way}".strip()
    )


def _write(entries: dict[str, Any]) -> Path:
    """In the present folder, and never over a file that may have been filled in."""
    text = HEADING + yaml.safe_dump(
        {name: copy(entry) for name, entry in entries.items()},  # or YAML would write aliases
        default_flow_style=None,
        sort_keys=False,
        allow_unicode=True,
    )
    paths = (Path("public.yaml" if n == 1 else f"public_{n}.yaml") for n in count(1))
    path = next(p for p in paths if not p.exists() or p.read_bytes() == text.encode())
    try:
        files.write_text(path, text)
    except OSError as error:
        raise InputError(
            f"A private run needs data.public, and its form can't be written ({error}). Run the "
            "command in a folder that you may write to."
        ) from None
    return path


def _plain(entry: Public | None) -> Any:
    return entry.model_dump() if isinstance(entry, BaseModel) else entry


def _is_blank(entry: Any) -> bool:
    return not entry or (isinstance(entry, dict) and None in entry.values())
