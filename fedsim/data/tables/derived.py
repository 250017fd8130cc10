"""The columns that a formula makes of a table's."""

import re
import warnings
from collections.abc import Callable, Collection, Sequence
from functools import cache

import numpy as np
import pandas as pd
import scipy  # it loads `interpolate`, which is slow, on first use
from pandas.tseries.api import guess_datetime_format

from fedsim.base.errors import InputError, listed
from fedsim.data.formula.design import EXTRA
from fedsim.data.formula.syntax import Tree, evaluate, refusal
from fedsim.data.formula.terms import ANY_CLIENT, CONDITION_LEVELS, Formula, Variable
from fedsim.data.spelling import is_among, name_key, spell
from fedsim.data.tables.column import DATE, Column, Kind
from fedsim.data.tables.level_order import arranged
from fedsim.data.tables.sheet import Layout, Values, case_warnings, read_frame

# -- Columns of dates, and the column that says which rows are later.

SHORT_YEAR_FORMATS = [
    s.join(order) for s in "/.-" for order in (["%d", "%m", "%y"], ["%m", "%d", "%y"])
]
DAY_FORMATS = [*SHORT_YEAR_FORMATS, "%d-%b-%y", "%d %b %y", "%d%b%Y", "%d%b%y"]
TIME_FORMATS = [" %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p", ":%H:%M:%S"]  # the last: SAS
ALL_DIGITS = re.compile("(%[dmyY]){2,3}")
# The forms of dates that pass for numbers, and how far apart those numbers must lie.
LEAST_SPREADS = dict.fromkeys(["%d%m%Y", "%m%d%Y", "%d%m%y", "%m%d%y", "%m%Y"], 10_000)
LEAST_SPREADS |= {"%y%m%d": 100, "%m.%Y": 0}
FEWEST_DATES, MOST_TRIED = 10, 10_000
EARLIEST, LATEST = (pd.Timestamp(year, 1, 1, tz="UTC").timestamp() for year in (1900, 2100))
ISO_DAY = re.compile(r"\d{4}-\d\d-\d\d")
ZONE = r":\d\d(?:\.\d+)? ?([+-]\d\d):?(\d\d)?$"
DAY = 86_400  # seconds


def read_times(column: Column, date_format: str | None) -> np.ndarray:
    """The column's numbers, or its dates as seconds. Only their order counts."""
    if column.is_missing.any():
        problem = "the value is missing, so data.split can't place the row. Fill it in."
        raise column.error(column.is_missing, problem)
    if not (column.is_text or date_format or has_dates(column, None)):
        return column.numbers().copy()  # the column may be a feature too
    return _dates(column, date_format, np.argsort)[0]


def read_days(column: Column, date_format: str | None) -> np.ndarray:
    """Since 1970, with NaN for a missing cell."""
    if column.is_missing.all():
        return np.full(len(column.is_missing), np.nan)
    seconds, is_short = _dates(column, date_format, np.asarray)
    if (later := is_short & (seconds > pd.Timestamp.now("UTC").timestamp())).any():
        raise column.error(later, "the year's century is unclear. Write years with four digits.")
    return seconds / DAY


def read_calendar_days(column: Column, date_format: str | None) -> np.ndarray:
    """Any hour is on the day that its own time zone gives it."""
    dates = column.categories(limited=False)
    zones = dates.categories.str.extract(ZONE).astype(np.float64).fillna(0).to_numpy()
    ahead = zones[:, 0] / 24 + np.copysign(zones[:, 1], zones[:, 0]) / 1440
    days = read_days(column, date_format) + np.append(ahead, 0)[dates.codes]
    return np.floor(days.round(9))


def has_dates(column: Column, date_format: str | None) -> bool:
    """Whether its words look like dates, or its numbers like 20241231 or as `date_format` says."""
    if column.words:
        return bool(date_format) or _has_a_date(column.words)
    values = column.numbers()[~column.is_missing]
    if not len(values):
        return False
    forms = ["%Y%m%d"] if values.min() >= 1900_00_00 and values.max() <= 2100_00_00 else []
    forms += [date_format] if date_format and ALL_DIGITS.fullmatch(date_format) else []
    texts = pd.Index(map(spell, pd.unique(values[:MOST_TRIED])), dtype=str)
    return bool(_number_forms(texts)) or any(
        not np.isnan(_seconds(column.categories(limited=False).categories, form)).any()
        for form in forms
    )


def _has_a_date(words: list[str]) -> bool:
    return any(DATE.fullmatch(word) or _guesses(word) for word in words[:20])


def _number_forms(texts: pd.Index) -> list[str]:
    """The forms of dates that all these numbers fit, where that can't be by chance."""
    if len(texts) < FEWEST_DATES or not texts.str.fullmatch(r"\d{5,8}|\d\d?\.\d{1,4}").all():
        return []

    def fits(form: str) -> bool:
        seconds = _seconds(texts, form)
        return bool(np.all((seconds > EARLIEST) & (seconds < LATEST)))

    if fits("%Y%m"):  # they are in order as they are
        return []
    # Serial days, such as 42005, and ids that count up would fit for a while.
    numbers = texts.astype(np.float64)
    spread = numbers.max() - numbers.min() if numbers.max() >= 10**5 else 0
    forms = [form for form, least in LEAST_SPREADS.items() if spread >= least and fits(form)]
    return ["%m%Y"] if "%m%Y" in forms else forms  # 012019 is not the 20th of January


def _dates(
    column: Column, date_format: str | None, meaning: Callable[[np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """As seconds, and whether each year has just two digits.

    All forms that fit must give the same `meaning`. Files may differ in their form, but the rows
    of one may not: that is how a spreadsheet leaves the dates whose day it took for the month.
    """
    dates = column.categories(limited=False)
    parts = [(dates, _readings(dates.categories, date_format))]
    files = column.by_file(dates.codes)
    if len(files) > 1 and not _fits_each_file(dates.categories, parts[0][1], files, date_format):
        each = (pd.Categorical.from_codes(codes, dtype=dates.dtype) for codes in files)
        own = (part.remove_unused_categories() for part in each)
        parts = [(part, _readings(part.categories, date_format)) for part in own]
        meaning = np.asarray  # the order within a file says nothing of that between files
    seconds, is_short = list[np.ndarray](), list[np.ndarray]()

    def refuse(part: pd.Categorical, wrong: np.ndarray, problem: str) -> InputError:
        rows = part.isin(part.categories[wrong])
        return column.error(
            np.r_[np.zeros(sum(map(len, seconds)), bool), rows],
            f"{part[np.argmax(rows)]!r} {problem}. Write dates as 2024-12-31, or give their form, "
            "such as data.date_format=%d/%m/%Y.",
        )

    for part, readings in parts:
        if not (complete := _complete(readings)):
            unread = min(map(np.isnan, readings.values()), key=np.sum)
            form = f" of the form {date_format}" if date_format else ""
            raise refuse(part, unread, f"can't be read as a date{form}")
        form, first = next(iter(complete.items()))
        for other_form, other in complete.items():
            if not np.array_equal(meaning(other), meaning(first)):
                unit = "year" if "%y" in (form[:2], other_form[:2]) else "month"
                raise refuse(part, other != first, f"could have the day or the {unit} first")
        seconds.append(np.append(first, np.nan)[part.codes])
        is_short.append(np.full(len(part), "%y" in form))
    return np.concatenate(seconds), np.concatenate(is_short)


def _fits_each_file(
    texts: pd.Index, readings: dict[str, np.ndarray], files: list[np.ndarray], given: str | None
) -> bool:
    """One file's 25/03/2020 doesn't say what another's 01/02/2020 is."""
    form, seconds = next(iter(_complete(readings).items()), ("", np.empty(0)))
    if not form or form == given or not re.match(r"%[dm]\W*%[dm]", form):
        return bool(form)
    swapped = _seconds(texts, re.sub("%[dm]", lambda m: "%m" if m[0] == "%d" else "%d", form))
    owns = (codes[codes >= 0] for codes in files)
    return all(np.isnan(swapped[own]).any() or (swapped[own] == seconds[own]).all() for own in owns)


def _readings(texts: pd.Index, date_format: str | None) -> dict[str, np.ndarray]:
    """By form. Dates that aren't in `date_format` may be in one that leaves no doubt."""
    if texts.empty:
        return {"": np.empty(0)}
    given = {date_format: _seconds(texts, date_format)} if date_format else {}
    if _complete(given):
        return given
    forms = (f for f in _forms(texts) if not given or "%m" not in f or f.startswith("%Y"))
    return given | {form: _seconds(texts, form) for form in forms}


def _complete(readings: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {form: each for form, each in readings.items() if not np.isnan(each).any()}


def _guesses(text: str) -> list[str]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that `dayfirst` doesn't fit
        forms = [guess_datetime_format(text, dayfirst=dayfirst) for dayfirst in (False, True)]
    # Nobody writes the year, then the day.
    return [form for form in forms if form and not re.match(r"%Y\W?%d", form)]


def _forms(texts: pd.Index) -> list[str]:
    usual = _guesses(texts[0]) + _guesses(texts[-1])
    others = DAY_FORMATS
    if ":" in texts[0] and not re.match(r"\d{4}", texts[0]):
        days = [*others, *(form.replace("%y", "%Y") for form in others)]
        timed = (day + time for day in days for time in TIME_FORMATS)
        others = [form for form in timed if not np.isnan(_seconds(texts[:1], form)).any()]
    unusual = [*_number_forms(texts), *_year_first_forms(texts)]
    return list(dict.fromkeys(["ISO8601", *usual, *others, *unusual]))


def _year_first_forms(texts: pd.Index) -> list[str]:
    """Where 19-01-03 with the day first would be a few days of the month, in many years."""
    fields = texts.str.extract(r"^(\d\d)([-/.])\d\d\2(\d\d)$")
    if fields[0].isna().any() or fields[0].min() <= "12":
        return []
    is_likely = fields[2].nunique() >= max(FEWEST_DATES, 2 * fields[0].nunique())
    return [fields[1][0].join(["%y", "%m", "%d"])] if is_likely else []


def _seconds(texts: pd.Index, form: str) -> np.ndarray:
    if ALL_DIGITS.fullmatch(form):  # as a number, 01022020 has lost its zero
        texts = texts.str.zfill(len(form) + 2 * ("%Y" in form))
    if form == "%m.%Y":  # and so has 01.2020
        texts = texts.str.replace(r"\.\d{1,3}$", lambda year: year[0].ljust(5, "0"), regex=True)
    try:
        dates = pd.to_datetime(texts, format=form, errors="coerce", utc=True)
    except ValueError as error:
        raise InputError(f"data.date_format={form} is not valid: {error}.") from None
    return (dates - pd.Timestamp(0, tz="UTC").as_unit("s")).total_seconds().to_numpy()


# -- The columns that a formula makes of a table's.

EARLY = "They count as ending before all others. Correct them, or leave them out with data.where."
AS_MISSING = "They count as having a missing cell."
BETWEEN_DATES = (
    "A formula takes the days between two columns of dates, as in Surv(end - start, event) or "
    "end - start > 30."
)


class Derived:
    def __init__(
        self,
        read: Callable[[str, Kind], Column],
        date_format: str | None,
        whole: bool,
        in_days: Collection[str] = (),
    ) -> None:
        """Rows that aren't the `whole` may lack a level that a condition names.

        The columns `in_days` are dates that have been made numbers already.
        """
        self._read, self._in_days = cache(read), in_days
        self._date_format, self._whole = date_format, whole
        self._used: list[Column] = []  # by the variable at hand
        # By column: its cells, and whether they have each level that a condition names.
        self._sought: dict[str, tuple[pd.Categorical, dict[str, bool]]] = {}
        self.warnings: list[str] = []

    def features(
        self, formula: Formula, plain: Values, client: pd.Categorical | None, is_training: bool
    ) -> Values:
        """`plain` has the columns that the formula takes as they are, but for the client's."""
        x = Values()
        for variable in formula.variables:
            if variable.is_computed:
                x |= self.computed(variable)
            else:
                x[variable.name] = plain.get(variable.name, client)
        for variable in formula.strata:
            if variable.is_computed:
                x |= self.computed(variable)
            elif variable.name in plain:
                x[variable.name] = plain[variable.name]
        if formula.offsets:
            x[EXTRA["offset"]] = np.sum([self.values(each) for each in formula.offsets], axis=0)
        if formula.time and is_training:
            x[EXTRA["time"]] = time = self.values(formula.time)
            if not formula.entry:
                self._remark(time < 0, f"{formula.time.name} is negative", EARLY)
            else:
                x[EXTRA["entry"]] = entry = self.values(formula.entry)
                if (early := time <= entry).any():
                    raise self._used[0].error(
                        early,
                        "the row ends no later than it starts. Correct it, or leave such rows out "
                        f"with 'data.where={formula.time.name} > {formula.entry.name}'.",
                    )
        if formula.counts and is_training:
            x[EXTRA["trials"]] = self.values(formula.response)
        return x

    def target(self, formula: Formula) -> Column:
        """A computed target, as if the file held it."""
        name = formula.response.name
        if formula.counts:
            cases, others = map(self._counts, formula.counts)
            self._remark(cases + others == 0, "Both counts of cbind() are 0", AS_MISSING)
            values = {name: cases / np.where(cases + others > 0, cases + others, np.nan)}
        else:
            values = self.computed(formula.response)
        return Column([read_frame(pd.DataFrame(values), Layout(expected=[name]))], name, [])

    def _counts(self, variable: Variable) -> np.ndarray:
        values = self.values(variable)
        if (wrong := (values < 0) | (values % 1 > 0)).any():
            problem = f"{variable.name} is negative or not whole, but cbind() needs two counts."
            raise self._used[0].error(wrong, f"{problem} Write cbind(cases, total - cases).")
        return values

    def holds(self, condition: Tree) -> np.ndarray:
        """False where a missing cell leaves it open."""
        self._used = []
        values = evaluate(condition, self)
        self._warn([warning for column in self._used for warning in column.warnings])
        return np.nan_to_num(values) != 0

    def values(self, variable: Variable) -> np.ndarray:
        self._used = []
        values = evaluate(variable.value, self)
        is_missing = np.any([column.is_missing for column in self._used], axis=0)
        if (undefined := ~(np.isfinite(values) | is_missing)).any():
            problem = f"{variable.value} has no finite value. Correct it, or change data.formula."
            raise self._used[0].error(undefined, problem)
        self._warn([warning for column in self._used for warning in column.warnings])
        return np.where(np.isfinite(values), values, np.nan)

    def numbers(self, name: str, is_summed: bool) -> np.ndarray:
        column = self._column(name, "numbers")
        if column.words and set(column.words) <= set(CONDITION_LEVELS):
            return column.truth_values()
        if column.words and has_dates(column, None):
            raise column.error_at_word(column.words[0], f"is a date. {BETWEEN_DATES}")
        if is_summed and self._whole and not column.words and has_dates(column, None):
            raise refusal(f"{name} has dates such as 20241231, which aren't days. {BETWEEN_DATES}")
        return column.numbers()

    def equal(self, name: str, level: str) -> np.ndarray:
        column = self._column(name, "categories")
        if ISO_DAY.fullmatch(level) and self._has_other_dates(column):
            days, day = self.dates(name), _seconds(pd.Index([level]), "ISO8601")[0] / DAY
            return np.where(np.isnan(days), np.nan, days == day)
        values = column.categories(limited=False)
        matches = values.isin(column.levels_for(level)) & ~column.coded_otherwise([level], values)
        if self._whole and not matches.any() and level not in CONDITION_LEVELS:
            raise refusal(f"{name} has no level {level}. It has {listed(values.categories, 20)}.")
        self._warn(case_warnings({name: values}))
        if self._whole:
            self._warn(column.unshared_warnings(values, matches, level))
        self._sought.setdefault(name, (values, {}))[1][level] = bool(matches.any())
        return np.where(column.is_missing, np.nan, matches)

    def _has_other_dates(self, column: Column) -> bool:
        """Whether some are written otherwise than as 2024-12-31, so that no text would match."""
        if column.as_written or is_among(column.name, self._in_days):
            return False
        if not column.words:
            return has_dates(column, self._date_format)
        levels = column.categories(limited=False).categories
        return _has_a_date([level for level in levels if not ISO_DAY.fullmatch(level)])

    def unmet_warnings(self) -> list[str]:
        """For rows to predict, where another spelling of a level would just fail its condition."""
        return [
            f"data.formula looks for {listed(map(repr, levels))} in {name}, which has only "
            f"{listed(map(repr, values.categories))}. If they mean the same, spell them alike."
            for name, (values, levels) in self._sought.items()
            if len(values.categories) and not any(levels.values())
        ]

    def days(self, first: str, second: str) -> list[np.ndarray] | None:
        columns = [self._column(name, "numbers") for name in (first, second)]
        filled = [column for column in columns if not column.is_missing.all()]
        if not (filled and all(has_dates(column, self._date_format) for column in filled)):
            return None
        return [read_days(column, self._date_format) for column in columns]

    def dates(self, name: str) -> np.ndarray:
        column = self._column(name, "numbers")
        if is_among(name, self._in_days):
            return np.floor(column.numbers())
        if not (column.is_missing.all() or has_dates(column, self._date_format)):
            raise refusal(f"it compares {name} with a date, but that column holds no dates.")
        return read_calendar_days(column, self._date_format)

    def missing(self, name: str) -> np.ndarray:
        return self._column(name, "auto").is_missing

    def _column(self, name: str, kind: Kind) -> Column:
        self._used.append(self._read(name, kind))
        return self._used[-1]

    def _warn(self, warnings: list[str]) -> None:
        self.warnings = list(dict.fromkeys(self.warnings + warnings))

    def _remark(self, rows: np.ndarray, problem: str, fate: str) -> None:
        """Not at a site, whose number of warnings would tell if any row is past a chosen value."""
        if self._whole and rows.any():
            self._warn([f"{problem} in {rows.sum():,} of the rows. {fate}"])

    def computed(self, variable: Variable) -> Values:
        if variable.levels:
            places = {name: float(place) for place, (name, _) in enumerate(variable.levels)}
            # A level may have no rows, as after data.where. Only a misspelt one leaves some over.
            lenient = Derived(self._read, self._date_format, False, self._in_days)
            tests = [lenient.holds(test) for _, test in variable.levels]
            is_placed = np.any([*tests, *(column.is_missing for column in lenient._used)], axis=0)
            if not is_placed.all():
                tests = [self.holds(test) for _, test in variable.levels]
            self._warn(lenient.warnings)
            self._remark(~is_placed, f"{variable.name} has none of its levels", AS_MISSING)
            levels = pd.Categorical.from_codes(np.select(tests, range(len(tests)), -1), [*places])
            return {variable.name: arranged(levels.remove_unused_categories(), places)}
        if variable.degree:
            values = self.values(variable)
            return {name: values ** (power + 1) for power, name in enumerate(variable.names)}
        if variable.kind == "condition":
            codes = np.nan_to_num(self.values(variable), nan=-1).astype(np.int8)
            levels = pd.Categorical.from_codes(codes, CONDITION_LEVELS)
            return {variable.name: levels.remove_unused_categories()}
        if not variable.knots:
            return {variable.name: self.values(variable)}
        basis = natural_basis(self.values(variable), variable.knots)
        return dict(zip(variable.names, np.ascontiguousarray(basis.T), strict=True))


def natural_basis(x: np.ndarray, knots: tuple[float, ...]) -> np.ndarray:
    """Natural cubic splines, in the basis that R's `ns` has.

    It has a column for each knot but one. Beyond the first and the last knot it is linear.
    """
    low, high = knots[0], knots[-1]
    padded = np.r_[[low] * 3, knots, [high] * 3]
    cubics = scipy.interpolate.BSpline(padded, np.eye(len(knots) + 2)[:, 1:], 3)
    inside = np.clip(x, low, high)
    values = cubics(inside) + (x - inside)[:, None] * cubics(inside, 1)
    # The combinations whose second derivative is zero at both ends.
    return values @ np.linalg.qr(cubics([low, high], 2).T, mode="complete")[0][:, 2:]


def check_roles(
    formula: Formula,
    target: str,
    client: str | None,
    features: Sequence[str] | None,
    exclude: Sequence[str],
) -> None:
    """A site's operator may have set any of these, and a formula can't get round them."""
    if name_key(target) != name_key(formula.target):
        raise refusal(f"its target is {formula.target}, but data.target={target}. Drop one.")
    if name_key(formula.group or ANY_CLIENT) not in (ANY_CLIENT, name_key(client or "")):
        raise refusal(
            f"it groups by {formula.group}, but data.client={client}. The groups must be the "
            f"clients, which the word {ANY_CLIENT} always stands for."
        )
    for name in formula.columns:
        if is_among(name, exclude):
            raise refusal(f"it uses {name}, which data.exclude leaves out. Drop one.")
        if features is not None and not is_among(name, [*features, client or ""]):
            raise refusal(f"it uses {name}, which data.features lacks. Drop data.features.")


def refuse_missing_extra(x: Values) -> None:
    for role, name in EXTRA.items():
        if name in x and np.isnan(x[name]).any():
            raise InputError(
                f"Some rows have no {role}, and it can't be imputed. Fill it in, or leave those "
                "rows out; in training, data.missing=drop does that."
            )
