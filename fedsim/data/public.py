"""Scales and levels that are given as public values, in place of statistics of the rows."""

import re
import shlex
from copy import copy
from dataclasses import replace
from itertools import count, filterfalse
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import yaml
from pydantic import BaseModel

from fedsim.base import files, written
from fedsim.base.errors import InputError, listed
from fedsim.base.settings import Name
from fedsim.data import limits
from fedsim.data.formula.design import is_extra
from fedsim.data.rows import Rows
from fedsim.data.schema import shape_of
from fedsim.data.source import Bounds, DataSettings, Public, Source
from fedsim.data.spelling import is_among, look_up, name_key, tidy
from fedsim.data.statistics import Description
from fedsim.data.tables import level_order
from fedsim.data.tables.column import level


def describe(parts: dict[str, Rows], settings: DataSettings) -> Description:
    """As `statistics.describe`, but only the columns' names and kinds come from the rows."""
    x, y, given = parts["train"].x, parts["train"].y, settings.public_columns
    target = _target(settings, y)
    for rows in parts.values():
        if "levels" in target and not _are_listed(rows.y, target["levels"]):
            raise InputError(f"data.public must list every class of {settings.target_name}.")
    names = [*x] if isinstance(x, pd.DataFrame) else ["x"]
    known = {name_key(name) for name in (*names, settings.target_name)}
    if unused := [name for name in given if name_key(name) not in known]:
        raise InputError(f"data.public names {listed(unused)}, which the run doesn't use.")
    if isinstance(x, pd.DataFrame):
        return {"target": target, "columns": {n: _column(settings, n, x[n].values) for n in x}}
    ids = parts["train"].vocabulary
    # Token ids are looked up, and need no scale.
    scaled = settings.scale == "standard" and (ids is None or is_among("x", given))
    moments = _column(settings, "x", x) if scaled else None
    return {"target": target, **shape_of(x), "moments": moments, "ids": ids}


def levels(settings: DataSettings, name: str) -> list[str]:
    return list(_column(settings, name, pd.Categorical([]))["levels"])


def with_listed_classes(source: Source, settings: DataSettings) -> Source:
    """Rows of other classes get the first. Refusing them would tell which classes there are."""
    if _are_labels(source.y):
        is_listed = source.y < len(_target(settings, source.y)["levels"])
        return replace(source, y=np.where(is_listed, source.y, 0))
    if not isinstance(source.y, pd.Categorical):
        return source
    classes = list(_column(settings, settings.target_name, source.y)["levels"])
    y = source.y.set_categories(pd.Index(classes, name=source.y.categories.name)).copy()
    unlisted = y.isna() & ~source.y.isna()
    y[unlisted] = classes[0]
    warning = f"{unlisted.sum():,} rows' class isn't in data.public, and is taken as {classes[0]}."
    return replace(source, y=y, warnings=source.warnings + ([warning] if unlisted.any() else []))


def with_listed_levels(source: Source, settings: DataSettings, missing: str | None) -> Source:
    """A feature's cell that is none of its public levels is a missing one, as `missing` treats it.

    To impute it, nothing need change here, as the encoding doesn't know its level.
    """
    x, warnings = source.x, list(source.warnings)
    if not isinstance(x, pd.DataFrame):
        return source
    for name in filterfalse(is_extra, x.select_dtypes("category")):
        values = x[name].values
        given = _column(settings, name, values)["levels"]
        if not (unlisted := [value for value in values.categories if value not in given]):
            continue
        found = (
            f"{values.isin(unlisted).sum():,} rows have values of {name} that data.public "
            f"doesn't list: {listed(unlisted)}. They count as missing"
        )
        fix = f"If they mean one of {listed(given)}, spell them so."
        if missing == "error":
            raise InputError(f"{found}. {fix} Or list them, or set data.missing=drop or impute.")
        warnings.append(f"{found}. {fix}")
        if missing == "drop":
            x = x.assign(**{name: values.remove_categories(unlisted)})
    return replace(source, x=x, warnings=warnings)


def entry_for(settings: DataSettings, name: str) -> Public | None:
    return look_up(settings.public_columns, name)


def _are_labels(y: Any) -> bool:
    """Whether each row has several class numbers."""
    return y.ndim > 1 and y.dtype.kind != "f"


def _are_listed(y: Any, levels: dict[str, int]) -> bool:
    return y.max(initial=0) < len(levels) if _are_labels(y) else y.isin(levels).all()


def _target(settings: DataSettings, y: Any) -> Description:
    """Several outputs share one public scale."""
    name = settings.target_name
    if _are_labels(y) and isinstance(ends := entry_for(settings, name), Bounds) and not ends.low:
        limits.check_size(
            name, int(ends.high), "class numbers", limits.CLASS_NUMBERS, "Lower `high`."
        )
        numbers = map(str, range(int(ends.high) + 1))  # a vocabulary is too long to list
        return {"levels": dict.fromkeys(numbers, 1), "shape": list(y.shape[1:])}
    described = _column(settings, name, pd.Categorical([]) if _are_labels(y) else y)
    if y.ndim == 1:
        return described
    if not _are_labels(y):
        places = int(np.prod(y.shape[1:]))
        described |= {key: described[key] * places for key in ("mean", "variance", "low", "high")}
    elif set(described["levels"]) != set(map(str, range(len(described["levels"])))):
        raise InputError(f"data.public.{name} must list the class numbers, from 0 and with no gap.")
    return described | {"shape": list(y.shape[1:])}


def _column(settings: DataSettings, name: str, values: Any) -> Description:
    entry = entry_for(settings, name)
    if isinstance(values, pd.Categorical):
        if not isinstance(entry, list) or not entry:
            raise InputError(f"{name} holds categories. List them: 'data.public.{name}=[a,b]'.")
        spelled = tidy if settings.keeps_as_written(name) else level
        order = level_order.order_of(values)
        # A blank stays as it is: in a text, it can be the next character.
        listing: Description = {"levels": {spelled(value) or value: 1 for value in entry}}
        return listing | ({"order": order} if order else {})
    if entry is None or isinstance(entry, list):
        raise InputError(
            f"{name} holds numbers. Give 'data.public.{name}={{center:0,scale:1}}' or "
            "{low:0,high:9}, in its own units; or if they are codes, say so with "
            "data.categorical or data.task."
        )
    mean, variance = [entry.center], [entry.scale * entry.scale]
    described = {"count": 1, "mean": mean, "variance": variance, "low": [-1], "high": [1]}
    if not isinstance(entry, Bounds):
        return described
    if not 1e-100 < entry.high - entry.low < 1e100:
        raise InputError(f"data.public.{name} needs a `low` that is below its `high`.")
    return described | {"bounds": [entry.low, entry.high]}


# -- The file of `data.public=FILE`: the form that a user is given to fill in, and reading it back.

BOUNDS, LEVELS = {"low": None, "high": None}, list[str]()
HEADING = """\
# What anyone may know of the columns. Take it from a codebook or from common knowledge, and
# never from the rows: the run publishes these values as they are.
#
# A number gets its bounds, which may be loose:  age: {low: 0, high: 110}
# A category gets all its levels:                sex: [female, male]

"""


def read_public_file(name: str) -> dict[str, Any]:
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(f"data.public: there is no file {path}. Check the path.")
    entries = files.marked_yaml(path)
    if not (isinstance(entries, dict) and entries):
        raise InputError(
            f"{path} needs a line for each column, as in `age: {{low: 0, high: 110}}`."
        )
    entries = written.settled(entries, dict[Name, Public])
    for name, entry in entries.items():
        # YAML ends a value at a comma, and takes low:18 for one word.
        if isinstance(entry, dict) and any(re.match(r"\d|.*:", str(key)) for key in entry):
            raise InputError(
                f"{path} can't be read at {name}. Write numbers with no comma, and a space after "
                "each colon, as in {low: 1.5, high: 1000}."
            )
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
        names = [name for name in x if not is_extra(name)]
        blanks = {n: LEVELS if isinstance(x[n].values, pd.Categorical) else BOUNDS for n in names}
    elif settings.scale == "standard" and source.vocabulary is None:
        blanks = {"x": BOUNDS}
    has_classes = isinstance(y, pd.Categorical) or y.dtype.kind != "f"
    return blanks | {settings.target_name: LEVELS if has_classes else BOUNDS}


def require_public(blanks: dict[str, Any], settings: DataSettings, other_way: str = "") -> None:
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
