"""The `data` keys that a run may set, with the values by which it could pick out rows refused."""

from copy import copy
from typing import Any

import pandas as pd

from fedsim.base.errors import InputError
from fedsim.cluster.cells import are_few
from fedsim.data import public
from fedsim.data.readers.spelling import name_key
from fedsim.data.readers.table import Csv
from fedsim.data.source import DataSettings, Source

FRACTIONS = ("test_fraction", "validation_fraction")
USUAL_FRACTION = 0.2
FRACTION_STEP = 0.05  # two shares that are closer could hold out the same rows but one


def refuse_split(asked: dict[str, Any], own: dict[str, Any], is_ruled: bool) -> None:
    """`own` is what the operator has set, and `is_ruled` says that `min_cell` applies."""
    if "split" not in own and str(asked.get("split")).startswith("last:"):
        raise InputError(
            f"The run has data.split={asked['split']}, which would choose the rows to hold out. "
            "Leave that out, or have its operator set it under `data` in site.yaml."
        )
    for key in FRACTIONS if is_ruled else ():
        if key in own or not isinstance(share := asked.get(key), float):
            continue
        if str(own.get("split")).startswith("last:") and share not in (0, USUAL_FRACTION):
            raise InputError(
                f"data.{key}={share} would choose where the last rows begin. Use 0 or "
                f"{USUAL_FRACTION}, or have its operator set it under `data` in site.yaml."
            )
        if round(share / FRACTION_STEP, 9) % 1:
            raise InputError(
                f"With min_cell in site.yaml, data.{key} must be a multiple of {FRACTION_STEP}, "
                "as two close shares could differ by one row. Round it, or have its operator set "
                "it under `data` in site.yaml."
            )


def refuse_excluded(asked: dict[str, Any], own: dict[str, Any]) -> None:
    """The reader itself refuses an excluded column as the target, or in a formula."""
    excluded = {name_key(name) for name in _names(own.get("exclude"))}
    for key in ("features", "categorical", "public"):
        for name in _names(None if key in own else asked.get(key)):
            if name_key(name) in excluded:
                raise InputError(
                    f"data.{key} names {name}, which its operator excludes. Leave that column out."
                )


def refuse_filter(source: Source, data: DataSettings) -> None:
    """Under `missing=drop`, a list of levels that lacks one would choose the rows that are kept."""
    x = source.x
    for name in x.select_dtypes("category") if isinstance(x, pd.DataFrame) else ():
        if not x[name].dropna().isin(public.levels(data, name)).all():
            raise InputError(
                f"data.public lacks a level of {name}, whose rows would be dropped, and with "
                "min_cell in site.yaml a run can't choose its rows. List every level, leave the "
                "column out, or have its operator set data.public in site.yaml."
            )


def names_rare_value(source: Source, data: DataSettings, least: int) -> bool:
    """Whether `positive` does. Runs with and without that value would differ by its rows."""
    if not isinstance(data, Csv) or not data.positive:
        return False
    plain = copy(data)
    plain.positive, plain.formula, plain.features, plain.public = None, None, [], {}
    plain.task = "auto"
    return are_few(pd.Series(plain.load().y[source.y == "1"]).value_counts(), least)


def _names(value: Any) -> list[str]:
    if value is None:
        return []
    return [str(name) for name in (value if isinstance(value, list | dict) else [value])]
