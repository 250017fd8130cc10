"""Columns of dates, and the column that says which rows are later."""

import re
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from fedsim.base.errors import InputError
from fedsim.data.readers.column import DATE, Column

SHORT_YEAR_FORMATS = [
    s.join(order) for s in "/.-" for order in (["%d", "%m", "%y"], ["%m", "%d", "%y"])
]
DAY = 86_400  # seconds


def read_times(column: Column, date_format: str | None) -> np.ndarray:
    """The column's numbers, or its dates as seconds. Only their order counts."""
    if column.is_missing.any():
        problem = "the value is missing, so data.split can't place the row. Fill it in."
        raise column.error(column.is_missing, problem)
    if not column.is_text and not date_format:
        return column.numbers().copy()  # the column may be a feature too
    return _dates(column, date_format, np.argsort)[0]


def read_days(column: Column, date_format: str | None) -> np.ndarray:
    """Since 1970, with NaN for a missing cell."""
    if column.is_missing.all():
        return np.full(len(column.is_missing), np.nan)
    seconds, form = _dates(column, date_format, np.asarray)
    if "%y" in form and (later := seconds > pd.Timestamp.now("UTC").timestamp()).any():
        raise column.error(later, "the year's century is unclear. Write years with four digits.")
    return seconds / DAY


def has_dates(column: Column, date_format: str | None) -> bool:
    """Whether its words look like dates, or its numbers like 20241231."""
    if column.words:
        first = column.words[:20]
        return bool(date_format) or any(DATE.fullmatch(w) or _guesses(w) for w in first)
    values = column.numbers()[~column.is_missing]
    if not len(values) or values.min() < 1900_00_00 or values.max() > 2100_00_00:
        return False
    return not np.isnan(_seconds(column.categories(limited=False).categories, "%Y%m%d")).any()


def _dates(
    column: Column, date_format: str | None, meaning: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, str]:
    """As seconds, with their form. All forms that fit must give the same `meaning`."""
    dates = column.categories(limited=False)
    texts = dates.categories
    readings = {f: _seconds(texts, f) for f in ([date_format] if date_format else _forms(texts))}
    complete = {form: each for form, each in readings.items() if not np.isnan(each).any()}
    if not complete:
        unread = np.isnan(min(readings.values(), key=lambda seconds: np.isnan(seconds).sum()))
        unread = dates.isin(texts[unread])
        raise column.error(
            unread,
            f"{dates[np.argmax(unread)]!r} can't be read as a date. Write dates as 2024-12-31, "
            "or give their form, such as data.date_format=%d/%m/%Y.",
        )
    form, seconds = next(iter(complete.items()))
    for other in complete.values():
        if not np.array_equal(meaning(other), meaning(seconds)):
            differs = dates.isin(texts[other != seconds])
            raise column.error(
                differs,
                f"{dates[np.argmax(differs)]!r} could have the day or the month first. "
                "Give the form, such as data.date_format=%d/%m/%Y.",
            )
    return np.append(seconds, np.nan)[dates.codes], form


def _guesses(text: str) -> list[str]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that `dayfirst` doesn't fit
        forms = [guess_datetime_format(text, dayfirst=dayfirst) for dayfirst in (False, True)]
    # Nobody writes the year, then the day.
    return [form for form in forms if form and not re.match(r"%Y\W?%d", form)]


def _forms(texts: pd.Index) -> list[str]:
    usual = _guesses(texts[0]) + _guesses(texts[-1])
    return list(dict.fromkeys(["ISO8601", *usual, *SHORT_YEAR_FORMATS, "%d-%b-%y", "%d%b%Y"]))


def _seconds(texts: pd.Index, form: str) -> np.ndarray:
    try:
        dates = pd.to_datetime(texts, format=form, errors="coerce", utc=True)
    except ValueError as error:
        raise InputError(f"data.date_format={form} is not valid: {error}.") from None
    return (dates - pd.Timestamp(0, tz="UTC").as_unit("s")).total_seconds().to_numpy()
