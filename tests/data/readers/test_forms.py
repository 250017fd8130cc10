"""The ways a table gets saved all give the same rows."""

import bz2
import csv
import datetime
import gzip
import io
import lzma
import subprocess
import sys
import zipfile
from dataclasses import replace
from functools import cache

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsim.base.errors import InputError
from fedsim.config.checking import load_config

CLEAN = "site,age,town,score\n007,34,Zürich,1.5\n7,?,Bern,-2.25\nNA,51,NA,1250.5\n10,29,Bern,\n"
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")


@cache  # composing a config takes far longer than reading these files
def configured(*words):
    start = ["data=csv", "data.path=t.csv", "data.client=site", "data.target=score"]
    return load_config([*start, *words]).data


def load(path, *words):
    return replace(configured(*words), path=path).load()


def assert_is_clean(source):
    assert list(source.x) == ["age", "town"]
    assert source.x["age"].dtype == np.float64
    np.testing.assert_array_equal(source.x["age"], [34, np.nan, 51, 29])
    assert list(source.x["town"].cat.categories) == ["Bern", "Zürich"]
    assert list(source.x["town"].cat.codes) == [1, 0, -1, 0]
    np.testing.assert_array_equal(source.y, [1.5, -2.25, 1250.5, np.nan])
    assert list(source.client) == ["007", "7", "NA", "10"]
    assert list(source.client.categories) == ["007", "7", "10", "NA"]
    assert (source.target, source.warnings) == ("score", [])


def zipped(*members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in members:
            archive.writestr(name, CLEAN)
    return buffer.getvalue()


FORMS = {
    "clean": CLEAN,
    "no final newline": CLEAN.rstrip(),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": SEMICOLONS,
    "grouped with points": SEMICOLONS.replace("1250", "1.250"),
    "grouped with spaces": SEMICOLONS.replace("1250", "1\u00a0250"),
    "grouped with commas": CLEAN.replace("1250.5", '"1,250.5"'),
    "sep line": "sep=;\n" + SEMICOLONS,
    "unusual sep line": "sep=^\n" + CLEAN.replace(",", "^"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "whitespace": CLEAN.replace(",\n", ",NA\n").replace(",", "  \t").replace("\n", " \n "),
    "byte order mark": CLEAN.encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "title": "Study of score, by site\n\n" + CLEAN,
    "padded title": "Outcome;score;;\nMay 3, 2024;;;\n;;;\n" + SEMICOLONS,
    "blank lines": CLEAN.replace("\n", "\n\n") + "  \n",
    "empty rows": CLEAN.replace("\n", "\n,,,\n"),
    "padding": CLEAN.replace(",", " , "),
    "letter case": CLEAN.replace("site", "Site").replace("score", "SCORE"),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.split()),
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiters below the header": CLEAN.replace("\n", ",\n").replace("e,\n", "e\n"),
    "typeset minus": CLEAN.replace("-", "−"),
    "gz": gzip.compress(CLEAN.encode()),
    "bz2": bz2.compress(CLEAN.encode()),
    "xz": lzma.compress(CLEAN.encode()),
    "zip": zipped("table.csv", "__MACOSX/._table.csv"),
}


@pytest.mark.parametrize("form", FORMS)
def test_form_gives_the_clean_result(tmp_path, form):
    content = FORMS[form]
    (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    assert_is_clean(load(tmp_path / "t.csv"))


@pytest.mark.parametrize(
    ("content", "option"),
    [
        (CLEAN.replace(",", "^").encode(), "data.delimiter='^'"),
        (CLEAN.replace(",", "\t").encode(), "data.delimiter=tab"),
        (CLEAN.encode("cp850"), "data.encoding=cp850"),
        (CLEAN.encode("cp1252"), "data.encoding=windows-1252"),
        (CLEAN.encode(), "data.encoding=cp1250"),
        (("site,a,b,score\n" + CLEAN).encode(), "data.header_line=2"),
        (CLEAN.partition("\n")[2].encode(), "data.columns=[site,age,town,score]"),
        (CLEAN.encode(), "data.columns=[site,age,town,score]"),
    ],
)
def test_option_settles_the_form(tmp_path, content, option):
    (tmp_path / "t.csv").write_bytes(content)
    assert_is_clean(load(tmp_path / "t.csv", option))


@pytest.mark.parametrize(
    ("cell", "option", "value"),
    [
        ("1,234", "data.decimal=comma", 1.234),
        ("1,234", "data.thousands=comma", 1234),
        ("1.234", "data.decimal=point", 1.234),
        ("1.234", "data.decimal=comma", 1234),
    ],
)
def test_ambiguous_number_needs_an_option(tmp_path, cell, option, value):
    (tmp_path / "t.csv").write_text(f"site;x;score\na;5;1\nb;{cell};2\n")
    with pytest.raises(InputError, match=r"line 3, column x: .*data\.decimal"):
        load(tmp_path / "t.csv")
    assert list(load(tmp_path / "t.csv", option).x["x"]) == [5, value]


def test_text_that_is_not_unicode_is_named(tmp_path):
    (tmp_path / "t.csv").write_bytes(CLEAN.encode("cp1252"))
    source = load(tmp_path / "t.csv")
    (warning,) = source.warnings
    assert "read as cp1252" in warning and "data.encoding" in warning
    assert_is_clean(replace(source, warnings=[]))
    assert configured().read_new(tmp_path / "t.csv", {"age": False}).warnings == [warning]


@pytest.mark.parametrize(
    ("name", "encoding"), [("Plzeň ť", "cp1250"), ("Київ", "koi8-u"), ("北京", "gbk")]
)
def test_other_code_pages(tmp_path, name, encoding):
    for padding in ("", " "):  # an even number of bytes could pass for UTF-16
        (tmp_path / "t.csv").write_bytes(f"site,score\n{name},1{padding}\n".encode(encoding))
        assert list(load(tmp_path / "t.csv", f"data.encoding={encoding}").client) == [name]
        try:
            (message,) = load(tmp_path / "t.csv").warnings
        except InputError as error:
            message = str(error)
        assert "data.encoding" in message


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("name", ["ÄÖÜ", "Ñ", "°C", "€5"])
def test_table_that_is_unlike_prose(tmp_path, name, encoding):
    (tmp_path / "t.csv").write_bytes(("site;score\n" + f"{name};1\n" * 9).encode(encoding))
    source = load(tmp_path / "t.csv")
    assert list(source.client.categories) == [name]
    assert len(source.warnings) == (encoding == "cp1252")


def test_decimal_comma_that_first_shows_far_down(tmp_path):
    (tmp_path / "t.csv").write_text("site;x;score\n" + "a;1;2\n" * 500 + "b;1,5;3\n")
    assert list(load(tmp_path / "t.csv").x["x"][-2:]) == [1, 1.5]


def test_large_file_keeps_long_and_padded_ids(tmp_path):
    for last in ["eight---b", "a name far longer than the first"]:
        ids = ["7", "007", " 7 ", "NA", "é", "eight---a"] * 2000 + [last]
        rows = "".join(f"{row},{row % 3},{name}\n" for row, name in enumerate(ids))
        (tmp_path / "t.csv").write_text("x,score,site\n" + rows, encoding="utf-8")
        assert list(load(tmp_path / "t.csv").client) == [name.strip() for name in ids]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


ROWS = [
    ["site", "age", "town", "score"],
    ["007", 34, "Zürich", 1.5],
    [7, "?", "Bern", -2.25],
    ["NA", "51", None, 1250.5],
    [10.0, 29, "Bern"],
]


def test_workbook_with_notes_and_a_title(tmp_path):
    rows = [["A study", datetime.date(2024, 1, 2)], [], *ROWS]
    assert_is_clean(load(workbook(tmp_path / "t.xlsx", notes=[["Read me"]], rows=rows)))


def test_workbook_with_two_tables_needs_a_sheet(tmp_path):
    path = workbook(tmp_path / "t.xlsx", old=ROWS[:2], new=ROWS)
    with pytest.raises(InputError, match=r"old, new.*data\.sheet"):
        load(path)
    assert_is_clean(load(path, "data.sheet=new"))


def test_uncalculated_formula_is_not_a_missing_value(tmp_path):
    path = workbook(tmp_path / "t.xlsx", rows=[*ROWS, [], ["a", "=B2+1", "Bern", 1]])
    with pytest.raises(InputError, match=r"sheet rows, row 7, column age: .*never calculated"):
        load(path)


def test_parquet(tmp_path):
    table = {
        "site": ["007", "7", "NA", "10"],
        "age": pd.array([34, None, 51, 29], dtype="Int64"),
        "town": pd.Categorical(["Zürich", "Bern", None, "Bern"]),
        "score": [1.5, -2.25, 1250.5, None],
    }
    pd.DataFrame(table, index=[9, 3, 5, 1]).to_parquet(tmp_path / "t.parquet")
    assert_is_clean(load(tmp_path / "t.parquet"))


@pytest.mark.parametrize(("module", "extra"), [("openpyxl", "xlsx"), ("pyarrow", "parquet")])
def test_absent_extra_is_named(tmp_path, monkeypatch, module, extra):
    workbook(tmp_path / "t.xlsx", rows=ROWS)
    pd.DataFrame({"site": [1]}).to_parquet(tmp_path / "t.parquet")
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf"pip install 'flwr-fedsim\[{extra}\]'"):
        load(tmp_path / f"t.{extra}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (zipped("a.csv", "b.csv"), "holds 2 files"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:-12], "can't be read"),
        (b"\xd0\xcf\x11\xe0 and so on", "Save it as xlsx"),
        (b"site,score\na,\x81\n", r"line 2: .*data\.encoding"),
    ],
    ids=["two zipped", "cut short", "xls", "unknown encoding"],
)
def test_unreadable_file(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load(tmp_path / "t.csv")


def test_table_readers_do_not_import_torch():
    code = "import sys, fedsim.data.tables.reader; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    rows=st.lists(
        st.tuples(
            st.sampled_from(["007", "7", "NA", "1,5", "São Tomé", 'the "Elms"', "a;b|c"]),
            st.none() | st.integers(-(10**7), 10**7).map(lambda hundredths: hundredths / 100),
            st.sampled_from(["red", "dark, blue", "two\nlines", "Ünï", "x;y", None]),
            st.integers(-999, 999).map(lambda quarters: quarters / 4),
        ),
        min_size=1,
        max_size=12,
    ),
    order=st.permutations(range(4)),
    delimiter=st.sampled_from(",;\t|"),
    mark=st.sampled_from(".,"),
    missing=st.sampled_from(["", "?", "NA"]),
    newline=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "cp1252", "utf-16"]),
    above=st.sampled_from(["", "Results, May; draft\n\n"]),
)
@pytest.mark.slow
def test_round_trip(
    tmp_path_factory,
    rows,
    order,
    delimiter,
    mark,
    missing,
    newline,
    quoting,
    encoding,
    above,
):
    def written(value):
        if isinstance(value, float):
            return str(value).replace(".", mark)
        return missing if value is None else value

    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=newline)
    for row in [("site", "x", "colour", "score"), *rows]:
        writer.writerow([written(row[position]) for position in order])
    path = tmp_path_factory.getbasetemp() / "round_trip.csv"
    path.write_bytes((above + text.getvalue()).encode(encoding))

    source = load(path, "data.task=regression")
    sites, x, colours, scores = map(list, zip(*rows, strict=True))
    assert list(source.client) == sites
    np.testing.assert_array_equal(source.x["x"], np.array(x, dtype=float))
    assert [None if pd.isna(colour) else colour for colour in source.x["colour"]] == colours
    assert list(source.y) == scores
