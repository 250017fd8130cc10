"""Sites' files, and rows to predict, that were not all saved in one way."""

from dataclasses import replace
from datetime import date
from functools import cache

import numpy as np
import pandas as pd
import pytest

import fedsim
from fedsim.base.errors import InputError
from fedsim.config.checking import load_config
from fedsim.data.public import read_public_file


@cache
def configured():
    return load_config(["data=csv", "data.path=t.csv", "data.target=y"]).data


def reader(path, **keys):
    return replace(configured(), path=path, **keys)


@pytest.fixture
def folder(tmp_path):
    def write(*texts):
        for name, text in zip("abc", texts, strict=False):
            (tmp_path / f"{name}.csv").write_text(text.replace(" / ", "\n"), encoding="utf-8")
        return tmp_path

    return write


def term(path, text, **keys):
    return list(reader(path, formula=f"y ~ I({text})", **keys).load().x.iloc[:, 0])


@pytest.mark.parametrize(
    ("form", "date_format"),
    [
        ("%d.%m.%Y", None),
        ("%d.%m.%Y", "%d.%m.%Y"),
        ("%m/%d/%y 9:30", None),
        ("%m/%d/%Y 2:05 PM", None),
        ("%d%b%Y", "%d.%m.%Y"),
        ("%d%b%Y:10:30:00", None),
    ],
)
def test_each_file_has_its_own_form_of_dates(folder, form, date_format):
    first, second = (f"{day:{form}}" for day in (date(2020, 2, 1), date(2020, 3, 25)))
    path = folder("t,y / 2020-01-03,0.5", f"t,y / {first},1.5 / {second},2.5")
    assert term(path, "t - as.Date('2020-01-01')", date_format=date_format) == [2, 31, 84]


@pytest.mark.parametrize(
    ("rows", "date_format", "message"),
    [
        ("01/02/2020,1", None, "line 2, .*day or the month first"),
        ("03/25/2020,1", "%d/%m/%Y", "line 2, .*of the form %d/%m/%Y"),
        ("25/03/2020,1 / 2020-01-02,2", None, "line ., .*can't be read as a date"),
    ],
)
def test_a_files_dates_are_not_guessed(folder, rows, date_format, message):
    path = folder("t,y / 2020-01-03,0.5", f"t,y / {rows}")
    with pytest.raises(InputError, match=rf"b\.csv, {message}"):
        term(path, "t > '2020-01-01'", date_format=date_format)


@pytest.mark.parametrize(
    ("row", "date_format"), [("01022020,25032020", "%d%m%Y"), ("01FEB2020,25MAR2020", None)]
)
def test_dates_without_separators(folder, row, date_format):
    assert term(folder(f"s,e,y / {row},0.5"), "e - s", date_format=date_format) == [53]


def test_a_time_is_on_its_own_day(folder):
    times = ["2020-01-02 00:00:00+01:00", "2020-01-02 23:45:00-00:30", "2020-01-02 00:00+05:30"]
    path = folder("t,y / " + " / ".join(f"{time},0.5" for time in times))
    assert term(path, "t - as.Date('2020-01-01')") == [1, 1, 1]
    published = reader(folder("t,y / 30.4,0.5 / 31,1.5"), formula="y ~ I(t <= '1970-01-31')")
    published.in_days = ["t"]
    assert list(published.load().x.iloc[:, 0]) == ["True", "False"]


def test_true_is_one_in_arithmetic(folder):
    path = folder("f,y / TRUE,0.5 / FALSE,1.5", "f,y / 1,2.5 / 0,3.5")
    assert term(path, "2 * f") == [2, 0, 2, 0]


def test_a_condition_names_a_file_with_other_levels(folder):
    path = folder("s,y / m,0.5 / f,1.5", "s,y / 1,2.5 / 2,3.5", "s,y / f,4.5")
    (warning,) = reader(path, formula="y ~ I(s == 'm')").load().warnings
    assert "b.csv has only '1', '2'" in warning


@pytest.mark.parametrize(("level", "warnings"), [("low", 0), ("LOW", 1), ("2", 1)])
def test_new_rows_that_lack_a_conditions_levels(tmp_path, level, warnings):
    trained = reader(tmp_path, formula="y ~ I(arm %in% c('low', 'high'))")
    found = trained.read_new(pd.DataFrame({"arm": [level]}), {}).warnings
    assert [f"in arm, which has only '{level}'" in each for each in found] == [True] * warnings


@pytest.mark.parametrize("row", ['1.234,"a"', '"1,234",a'])
def test_quoted_words_do_not_make_a_point_a_thousands_separator(folder, row):
    path = folder(f'"x","s" / {row}')
    assert reader(path, decimal=",").read_new(path, {"x": False}).x["x"][0] == 1.234


def test_a_workbooks_numbers_say_nothing_of_its_texts(tmp_path):
    pd.DataFrame({"x": [0.5, "1,234"], "y": [0.5, 1.5]}).to_excel(path := tmp_path / "t.xlsx")
    with pytest.raises(InputError, match=r"row 3, column x: 1,234 could have"):
        reader(path).load()
    assert list(reader(path, decimal=",").load().x["x"]) == [0.5, 1.234]
    assert list(reader(path, thousands=",").load().x["x"]) == [0.5, 1234]


@pytest.mark.parametrize("cell", ["#WERT!", "#¡VALOR!", "#NOM?", "#SPILL!", "#NV"])
def test_a_failed_formula_is_no_level_in_any_language(folder, cell):
    with pytest.raises(InputError, match=r"line 3, .*formula that failed"):
        reader(folder(f"s,y / a,0.5 / {cell},1.5")).load()


def test_a_summary_is_no_client_but_total_may_be_a_level(folder):
    with pytest.raises(InputError, match="looks like a summary"):
        reader(folder("c,x,y / a,1,1 / b,2,2 / Average,1.5,1.5"), client="c").load()
    path = folder("hip,x / Total,1")
    assert list(reader(path).read_new(path, {"hip": True}).x["hip"]) == ["Total"]


@pytest.mark.parametrize("entry", ["{low: 1,5, high: 9}", "{low:1, high:9}"])
def test_slips_in_a_public_file(tmp_path, entry):
    (path := tmp_path / "public.yaml").write_text(f"age: {entry}\n")
    with pytest.raises(InputError, match=r"at age\. Write numbers with no comma"):
        read_public_file(str(path))


def test_predictions_for_faulty_rows(tmp_path):
    rows = pd.DataFrame({"c": ["a", "b"] * 10, "x": np.arange(20.0), "o": np.arange(20.0) % 3})
    rows["y"] = rows.x + rows.o + np.sin(rows.x)
    words = ["data.client=c", "data.formula=y ~ x + offset(o)", f"out={tmp_path / 'run'}"]
    run = fedsim.run(words, data=rows)
    found = run.predict(pd.DataFrame({"x": [1, 1], "o": [2, None]}))["prediction"]
    expected = np.polyval(np.polyfit(rows.x, rows.y - rows.o, 1), 1) + 2
    np.testing.assert_allclose(found, [expected, np.nan])
    with pytest.raises(InputError, match="predict keeps the run's keys"):
        run.predict(pd.DataFrame({"x": ["1,234"], "o": [2]}))


GERMAN = {"x": ["6.215", "12.500", "1.000"], "z": ["2,5", "3", "4,25"], "y": [0.5, 1.5, 2.125]}


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_points_in_cells_of_text_follow_the_key_and_need_one(tmp_path, suffix):
    table, path = pd.DataFrame(GERMAN), tmp_path / f"t.{suffix}"
    (table.to_excel if suffix == "xlsx" else table.to_parquet)(path, index=False)
    with pytest.raises(InputError, match=r"column x: 6\.215 could have a decimal mark"):
        reader(path).load()
    keyed = reader(path, thousands=".")
    assert list(keyed.load().y) == GERMAN["y"]
    for rows in (keyed.load(), *(keyed.read_new(new, {"x": False}) for new in (path, table))):
        assert list(rows.x["x"]) == [6215, 12500, 1000]


def test_a_workbooks_true_numbers_stay_beside_texts_with_thousands(tmp_path):
    pd.DataFrame({"x": [1.234, "6.215"], "y": [0.5, 1.5]}).to_excel(path := tmp_path / "t.xlsx")
    assert list(reader(path, thousands=".", features=["x"]).load().x["x"]) == [1.234, 6215]


@pytest.mark.parametrize(
    ("x", "other"), [("4,200", "03.2020"), ("4,200", "250.1"), ("4.200", "11.2020")]
)
def test_a_month_or_a_code_does_not_settle_another_columns_mark(folder, x, other):
    with pytest.raises(InputError, match=r"column x: 4.200 could have a decimal mark"):
        reader(folder(f"x;other;y / {x};{other};1 / {x};{other};2"), features=["x"]).load()


def test_a_missing_code_may_have_the_files_decimal_comma(folder):
    x = reader(folder("x;y / 99,9;1,5 / 2,5;3,5"), na_values={"x": ["99,9"]}).load().x["x"]
    np.testing.assert_array_equal(x, [np.nan, 2.5])


DAYS = pd.date_range("2019-01-03", periods=40, freq="23D")


def dated(folder, form, days=DAYS):
    rows = [f"{day:{form}},{days[0]:{form}},{at + 0.5}" for at, day in enumerate(days)]
    return folder(" / ".join(["t,first,y", *rows]))


@pytest.mark.parametrize(
    ("form", "days"),
    [
        *[(form, DAYS) for form in ("%d%m%Y", "%m%d%Y", "%m%d%y", "%d %b %y")],
        *[(f, pd.date_range("2019-01-01", periods=30, freq="MS")) for f in ("%m%Y", "%m.%Y")],
    ],
)
def test_dates_that_pass_for_numbers_are_read_as_dates(folder, form, days):
    path = dated(folder, form, days)
    assert term(path, "t - as.Date('2019-01-01')") == list((days - pd.Timestamp(2019, 1, 1)).days)
    assert (np.diff(reader(path, split="last:t", features=[]).load().time) > 0).all()


@pytest.mark.parametrize("form", ["%y-%m-%d", "%y/%m/%d", "%y%m%d"])
def test_a_short_year_that_may_be_first_needs_the_form(folder, form):
    path = dated(folder, form)
    with pytest.raises(InputError, match="day or the year first"):
        reader(path, split="last:t", features=[]).load()
    assert term(path, "t - first", date_format=form) == list(23 * np.arange(40))


@pytest.mark.parametrize("first", [1, 20100, 42001, 100101, 1012001])
def test_serial_days_and_ids_stay_numbers(folder, first):
    rows = [f"{first + at},{first},{at + 0.5}" for at in range(30)]
    assert term(folder(" / ".join(["t,first,y", *rows])), "t - first") == list(range(30))


def test_one_files_dates_do_not_settle_anothers(folder):
    path = folder("t,y / 03/25/2020,0.5", "t,y / 01/02/2020,1.5")
    with pytest.raises(InputError, match=r"b\.csv, line 2, .*day or the month first"):
        term(path, "t - as.Date('2020-01-01')")
    assert term(path, "t - as.Date('2020-01-01')", date_format="%m/%d/%Y") == [84, 1]


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%Y-%m-%d 09:30", "%Y%m%d"])
def test_a_day_is_equal_however_it_is_written(folder, form):
    rows = [f"{date(2019, 1, day):{form}},{day}.5" for day in (15, 16)]
    path = folder(" / ".join(["t,y", *rows]), "t,y / 2019-01-15,1.5 / 2019-01-17,2.5")
    assert term(path, "t != '2019-01-15'") == ["False", "True", "False", "True"]


PEOPLE = [f"p{at},{20 + 3 * at},{at + 0.5}" for at in range(12)]  # the totals are 438 and 72


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        ([*PEOPLE, "Total,438,72", "Source: registry,,"], 14),
        ([*PEOPLE, ",438,72", "SD,10.8,3.6"], 14),
        ([*PEOPLE, "Razem,438,72"], 14),
        (["All,438,72", *PEOPLE], 2),
        ([*PEOPLE, "Average,36.5,6"], 14),
        ([*PEOPLE, "west Total,100,20"], 14),
        ([*PEOPLE, "id,x,y", *PEOPLE], 14),
    ],
)
def test_a_row_that_is_no_person_is_refused(folder, rows, line):
    with pytest.raises(InputError, match=rf"line {line}\b.* Remove"):
        reader(folder(" / ".join(["id,x,y", *rows])), features=["x"]).load()


def test_levels_and_large_values_at_the_foot_are_kept(folder):
    rows = [*(f"Good,{at},{at + 0.5}" for at in range(12)), "Total hip,66,1", "Average,900,2"]
    assert len(reader(folder(" / ".join(["grade,x,y", *rows]))).load().y) == 14


def test_a_wrong_entry_of_the_public_bounds_is_named():
    words = ["data=csv", "data.path=t.csv", "data.target=y", "data.public={sex:[f,m],age:{min:1}}"]
    with pytest.raises(InputError, match=r"data\.public\.age=\{'min': 1\} .* or have low and high"):
        load_config(words)


def test_free_text_may_speak_of_a_total(folder):
    rows = [f"a total of {at},{at + 0.5}" for at in range(12)]
    assert len(reader(folder(" / ".join(["note,y", *rows])), features=[]).load().y) == 12


def test_signed_changes_and_ids_like_sum_are_no_totals(folder):
    for seed in range(40):
        changes = np.random.default_rng(seed).integers(-3, 4, 60)
        rows = [f"SUM-{at},{change}" for at, change in enumerate(changes)]
        assert list(reader(folder(" / ".join(["id,y", *rows])), features=[]).load().y) == [*changes]


def test_a_workbooks_column_of_text_settles_its_own_points(tmp_path):
    table = pd.DataFrame({"x": ["2.459", "0.567"], "picks": ["1,2", "3"], "y": [0.5, 1.5]})
    table.to_excel(path := tmp_path / "t.xlsx")
    assert list(reader(path, features=["x"]).load().x["x"]) == [2.459, 0.567]


def test_years_with_months_stay_numbers(folder):
    months = [100 * year + month for year in (2010, 2011, 2012) for month in range(1, 13)]
    path = folder(" / ".join(["t,y", *(f"{month},{month}.5" for month in months)]))
    assert term(path, "t - 201000") == [month - 201000 for month in months]
