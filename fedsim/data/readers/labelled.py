"""The files of Stata, SPSS and SAS, whose codes may have labels."""

import datetime
import io
import re
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError
from fedsim.data import limits
from fedsim.data.readers.files import import_extra
from fedsim.data.readers.sheet import Layout, Sheet, plain, text_positions
from fedsim.data.readers.spelling import spell, tidy

# How a file starts, whose it is, pyreadstat's function, and whether it states its own encoding.
KINDS = [
    (rb"<stata_dta><header><release>117", "Stata", "read_dta", False),
    (rb"<stata_dta>", "Stata", "read_dta", True),
    (rb"[\x66-\x73][\x00-\x02]\x01", "Stata", "read_dta", False),
    (rb"\$FL[23]", "SPSS", "read_sav", True),
    (rb".{40}ASCII SPSS PORT FILE", "SPSS", "read_por", True),
    (rb"\0{12}\xc2\xea\x81\x60", "SAS", "read_sas7bdat", True),
    (rb"HEADER RECORD\*{7}LIB", "SAS", "read_xport", False),
]


def read_labelled(path: Path, data: bytes, layout: Layout) -> Sheet | None:
    """The table, or None if the file is of another kind. Every missing code becomes NaN."""
    kind = next((kind for kind in KINDS if re.match(kind[0], data, re.S)), None)
    if kind is None:
        return None
    _, program, function, states_encoding = kind
    parse = getattr(import_extra("pyreadstat", "stats", path), function)
    options = {"encoding": layout.encoding} if layout.encoding and not states_encoding else {}

    def read(names: list[str] | None, has_dates: bool = True) -> pd.DataFrame:
        chosen = {"usecols": names, "disable_datetime_conversion": not has_dates}
        return parse(io.BytesIO(data), **chosen, **options)[0]

    fix = "" if states_encoding else ", or set data.encoding if its text isn't Unicode"
    try:
        about = parse(io.BytesIO(data), metadataonly=True, **options)[1]
        limits.check_table(path, about.number_rows or 0, about.number_columns)
        table, faults = _readable(read, about)
        # pyreadstat makes a time of day of each, so that 26 hours would be 2.
        if durations := [name for name, cells in table.items() if _holds_times(cells)]:
            per_second = 1000 if program == "Stata" else 1
            table[durations] = read(durations, has_dates=False)[durations] / per_second
    except (InputError, MemoryError):
        raise
    except Exception as error:  # its own errors share no base, and dates raise Python's
        raise InputError(
            f"{path} can't be read as a file of {program}: {error}. Export it again{fix}."
        ) from None
    columns = [
        # Narrow again, so that a value such as 0.1 in data.na_values finds them.
        cells.astype(np.float32)
        if about.readstat_variable_types[name] == "float" and cells.dtype.kind == "f"
        else plain(cells)
        for name, cells in table.items()
    ]
    return Sheet(
        file=str(path),
        names=[tidy(name) for name in table],
        cells=pd.DataFrame(dict(enumerate(columns)), copy=True),
        place=lambda row: f"row {row + 1}",
        decimal=layout.decimal,
        unsettled=[] if layout.decimal else text_positions(table.dtypes),
        value_labels={
            table.columns.get_loc(name): _unique(labels)
            for name, labels in about.variable_value_labels.items()
        },
        durations=[table.columns.get_loc(name) for name in durations],
        unreadable={
            table.columns.get_loc(name): f"{fault}; correct it{fix}"
            for name, fault in faults.items()
        },
    )


def _readable(read: Callable[..., pd.DataFrame], about: Any) -> tuple[pd.DataFrame, dict[str, str]]:
    """The table, with a blank in place of each column that can't be read, and their faults."""
    faults: dict[str, str] = {}

    def pieces(names: list[str]) -> list[pd.DataFrame]:
        try:
            return [read(names)]
        except MemoryError:
            raise
        except Exception as error:
            if len(names) == 1:
                faults[names[0]] = str(error)
                return []
        return pieces(names[: len(names) // 2]) + pieces(names[len(names) // 2 :])

    try:
        return read(None), faults
    except MemoryError:
        raise
    except Exception:
        numbers = [name for name, kind in about.readstat_variable_types.items() if kind != "string"]
        if numbers:  # these fail only if the file as a whole is damaged
            read(numbers, has_dates=False)
        if not (found := pieces(about.column_names)):
            raise
    return pd.concat(found, axis=1).reindex(columns=about.column_names), faults


def _holds_times(cells: pd.Series) -> bool:
    first = cells.first_valid_index() if cells.dtype == object else None
    return first is not None and isinstance(cells[first], datetime.time)


def _unique(labels: dict[Any, str]) -> dict[str, str]:
    """Two codes with one label must stay two levels, or two clients."""
    named = {spell(code): tidy(label) for code, label in labels.items() if tidy(label)}
    counts = Counter(named.values())
    return {code: f"{text} ({code})" if counts[text] > 1 else text for code, text in named.items()}
