"""The column that says which rows are later."""

import warnings

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from fedsim.base.errors import InputError
from fedsim.data.readers.column import Column

SHORT_YEAR_FORMATS = [
    s.join(order) for s in "/.-" for order in (["%d", "%m", "%y"], ["%m", "%d", "%y"])
]


def read_times(column: Column, date_format: str | None) -> np.ndarray:
    """The column's numbers, or its dates as seconds."""
    if column.is_missing.any():
        problem = "the value is missing, so data.split can't place the row. Fill it in."
        raise column.error(column.is_missing, problem)
    if not column.is_text and not date_format:
        return column.numbers().copy()  # the column may be a feature too
    dates = column.categories(limited=False)
    texts = dates.categories
    readings = [_seconds(texts, form) for form in ([date_format] if date_format else _forms(texts))]
    complete = [seconds for seconds in readings if not np.isnan(seconds).any()]
    if not complete:
        unread = np.isnan(min(readings, key=lambda seconds: np.isnan(seconds).sum()))[dates.codes]
        raise column.error(
            unread,
            f"{dates[np.argmax(unread)]!r} can't be read as a date. Write dates as 2024-12-31, "
            "or give their form, such as data.date_format=%d/%m/%Y.",
        )
    for other in complete[1:]:
        if not np.array_equal(np.argsort(other), np.argsort(complete[0])):
            differs = (other != complete[0])[dates.codes]
            raise column.error(
                differs,
                f"{dates[np.argmax(differs)]!r} could have the day or the month first. "
                "Give the form, such as data.date_format=%d/%m/%Y.",
            )
    return complete[0][dates.codes]


def _forms(texts: pd.Index) -> list[str]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that `dayfirst` doesn't fit
        guesses = [
            guess_datetime_format(text, dayfirst=dayfirst)
            for text in (texts[0], texts[-1])
            for dayfirst in (False, True)
        ]
    # Nobody writes the year, then the day.
    usual = [form for form in guesses if form and not (form[:2] == "%Y" and form[3:5] == "%d")]
    return list(dict.fromkeys(["ISO8601", *usual, *SHORT_YEAR_FORMATS, "%d-%b-%y"]))


def _seconds(texts: pd.Index, form: str) -> np.ndarray:
    try:
        dates = pd.to_datetime(texts, format=form, errors="coerce", utc=True)
    except ValueError as error:
        raise InputError(f"data.date_format={form} is not valid: {error}.") from None
    return (dates - pd.Timestamp(0, tz="UTC").as_unit("s")).total_seconds().to_numpy()
