"""Durations, placeholders, numbers with units, and cells that can't be read."""

import datetime

import openpyxl
import pandas as pd
import pyreadstat
import pytest

from fedsim.base.errors import InputError
from tests.support.tables import cells, reader

HOURS = [2, 26, 50]
SECONDS = [7_200, 93_600, 180_000]


@pytest.fixture
def column(tmp_path):
    def write(values, **keys):
        rows = [f"{value},{number / 2}" for number, value in enumerate(values)]
        (tmp_path / "t.csv").write_text("\n".join(["x,y", *rows]), encoding="utf-8")
        return reader(tmp_path / "t.csv", task="regression", **keys)

    return write


def assert_seconds(table):
    source = reader(table).load()
    assert list(source.x["x"]) == SECONDS
    assert ["in seconds" in warning for warning in source.warnings] == [True]


@pytest.mark.parametrize(
    ("function", "form", "per_second"),
    [
        ("write_sav", "TIME8", 1),
        ("write_sav", "DTIME11", 1),
        ("write_xport", "TIME8.", 1),
        ("write_xport", "HHMM5.", 1),
        ("write_dta", "%tcHH:MM:SS", 1000),
    ],
)
def test_durations_of_statistics_programs(tmp_path, function, form, per_second):
    table = pd.DataFrame({"x": [float(each * per_second) for each in SECONDS], "y": 0.5})
    getattr(pyreadstat, function)(table, tmp_path / "t", variable_format={"x": form})
    assert_seconds(tmp_path / "t")


@pytest.mark.parametrize("form", ["[h]:mm:ss", "h:mm", "[Red]h:mm"])
def test_durations_of_a_workbook(tmp_path, form):
    book = openpyxl.Workbook()
    book.active.append(["x", "y"])
    for row, hours in enumerate(HOURS, 2):
        book.active.append([hours / 24, 0.5])
        book.active.cell(row, 1).number_format = form
    book.save(tmp_path / "t.xlsx")
    assert_seconds(tmp_path / "t.xlsx")


def test_durations_of_pandas_and_parquet(tmp_path):
    frame = pd.DataFrame({"x": pd.to_timedelta(HOURS, unit="h"), "y": 0.5})
    frame.to_parquet(tmp_path / "t")
    for table in (frame, frame.astype(object), tmp_path / "t"):
        assert_seconds(table)


@pytest.mark.parametrize(
    ("function", "form"), [("write_dta", "%td"), ("write_sav", "DATE11"), ("write_xport", "DATE9.")]
)
def test_a_bad_date_or_text_spoils_only_its_column(tmp_path, function, form):
    days = [datetime.date(2024, 2, 29), datetime.date(1959, 12, 31)]
    table = pd.DataFrame({"seen": [1e13, 0], "day": days, "note": ["abcd", "e"], "y": [0.5, 1]})
    path = tmp_path / "t"
    getattr(pyreadstat, function)(table, path, variable_format={"seen": form})
    path.write_bytes(path.read_bytes().replace(b"abcd", b"a\xff\xfed"))
    source = reader(path, features=["day"], task="regression").load()
    assert (list(source.x["day"]), list(source.y)) == (["2024-02-29", "1959-12-31"], [0.5, 1])
    for name in ("seen", "note"):
        with pytest.raises(InputError, match=f"column {name} can't be read"):
            reader(path, features=[name]).load()


@pytest.mark.parametrize("dot", [".", ".a", ".Z", "._"])
@pytest.mark.parametrize("known", [["no", "yes"], [1.5, 2]])
def test_dots_are_missing(column, dot, known):
    source = column([dot, *known, dot]).load()
    assert cells(source.x["x"]) == [None, *known, None]
    assert f"{dot!r} counts as missing" in source.warnings[0] and "2 of its" in source.warnings[0]
    assert column([dot, *known], na_values={"x": [dot]}).load().warnings == []
    assert column([dot, *known], as_written=["x"]).load().x["x"][0] == dot


def test_a_model_may_know_a_placeholder_as_a_level(column):
    data = column([".", "-", "no", "yes"])
    assert list(data.read_new(data.path, {"x": True}).x["x"]) == [".", "-", "no", "yes"]


@pytest.mark.parametrize("word", ["-", "--", "—", "..", "n.a.", "N/a"])
def test_a_placeholder_among_levels_is_refused(column, word):
    with pytest.raises(InputError, match=r"line 3, column x: .* may mean missing.*as_written"):
        column(["no", word, "yes"]).load()
    found = column(["no", word, "yes"], na_values={"x": [word]}).load().x["x"]
    assert cells(found) == ["no", None, "yes"]


@pytest.mark.parametrize(
    "form",
    ["{} yrs", "{} years old", "{}kg", "{}y", "<{}", "≥ {}", "{} kg/m2", "{}:30:00", "1{}/80"],
)
def test_whole_numbers_with_units_are_refused(column, form):
    for numbers in ([*range(50, 60)] * 3, [51, 62, 73]):
        values = list(map(form.format, numbers))
        with pytest.raises(InputError, match=r"line 2, column x: .* not a plain number"):
            column(values).load()
    assert list(column(values, categorical=["x"]).load().x["x"]) == values


@pytest.mark.parametrize(
    "levels",
    [
        ["+", "-"],
        ["-", "1+", "2+"],
        ["-", "x"],
        ["Na", "K", "Cl"],
        ["Placebo", "10 mg", "20 mg", "40 mg"],
        ["1st", "2nd", "3rd", *(f"{n}th" for n in range(4, 13))],
        [f"{n}{letter}" for n in range(1, 9) for letter in "ab"],
        ["<10", *(f"{n}0-{n}9 yrs" for n in range(1, 9)), "90+"],
        [f"{n} to {n + 9}" for n in range(0, 90, 10)],
        ["1 no", "2 bit", "3 few", "4 some", "5 half", "6 many", "7 most", "8 all"],
        [f"Ward {n}" for n in range(12)],
        [f"{n}jan2020" for n in range(10, 20)],
    ],
    ids=lambda levels: levels[1],
)
def test_true_levels_stay(column, levels):
    assert list(column(levels * 3).load().x["x"]) == levels * 3
