"""Labels, codes and numbers that would be misread without a word, and other programs' files."""

import gzip
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest

from fedsim.base.errors import InputError
from fedsim.config.checking import load_config


@cache  # composing a config takes far longer than reading these files
def configured():
    return load_config(["data=csv", "data.path=t.csv", "data.target=y"]).data


def reader(path, **keys):
    return replace(configured(), path=path, **keys)


@pytest.fixture
def write(tmp_path):
    def write(text, name="t.csv"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text.replace(" / ", "\n") + "\n", encoding="utf-8")
        return path

    return write


@pytest.fixture
def load(write):
    return lambda text, **keys: reader(write(text), **keys).load()


def cells(column):
    return [None if pd.isna(value) else value for value in column]


def test_positive_matches_whatever_the_case_and_spacing(load):
    text = "y / very ill / well / Very Ill / VERY  ILL / Unknown"
    source = load(text, positive=["very ill"], na_values={"y": ["unknown"]})
    assert cells(source.y) == ["1", "0", "1", "1", None]
    assert "'Very Ill'" in source.warnings[0]
    exact = load(text, positive=["very ill"], as_written=["y"])
    assert (list(exact.y), exact.warnings) == (["1", "0", "0", "0", "0"], [])


def test_labels_that_differ_in_nothing_but_case_stay_apart(load):
    source = load("y / AA / Aa / aa", positive=["aa"])
    assert list(source.y) == ["0", "0", "1"]
    assert "'AA', 'Aa'" in source.warnings[0]


@pytest.mark.parametrize(
    "label", ["re-admitted.", "readmitted", "Re_admitted", "\uff52e-admitted", "'ré-admitted'"]
)
def test_label_that_nearly_matches_positive_is_refused(write, label):
    test = write(f"y / home / {label}", "test.csv")
    data = reader(write("y / re-admitted / home"), positive=["re-admitted"], test_path=test)
    with pytest.raises(InputError, match=rf"test.csv, line 3, column y: .{label}. looks like"):
        data.load()


def test_signs_tell_labels_apart_but_short_forms_are_named(load):
    source = load("y / >50K / <=50K / A+ / A-", positive=[">50K", "A+"])
    assert (list(source.y), source.warnings) == (["1", "0", "1", "0"], [])
    (warning,) = load("y / pos / neg / positive", positive=["positive"]).warnings
    assert "'pos' is class 0" in warning


def test_site_or_test_file_with_labels_of_its_own_is_named(load, write):
    text = "c,y / a,dead / a,alive / b,alive / z,deceased / z,alive"
    (warning,) = load(text, client="c", positive=["dead"]).warnings
    assert "client z" in warning and "'deceased'" in warning and "alive" not in warning
    test = write("y / 1 / 2", "test.csv")
    (warning,) = load("y / 0 / 5", positive=["5"], test_path=test).warnings
    assert "test.csv" in warning and "'1', '2'" in warning


@pytest.mark.parametrize("delimiter", ["\t", "|", " ", ","])
@pytest.mark.parametrize("rows_above", [0, 150])
def test_point_between_thousands_is_not_guessed(write, delimiter, rows_above):
    path = write(("x;y / " + "640;1 / " * rows_above + "720;2 / 2.300;3").replace(";", delimiter))
    message = rf"line {rows_above + 3}, column x: 2.300 beside 720 .*data\.thousands"
    with pytest.raises(InputError, match=message):
        reader(path).load()
    with pytest.raises(InputError, match=message):
        reader(path).read_new(path, {"x": False})
    assert list(reader(path, thousands=".").load().x["x"][-2:]) == [720, 2300]
    assert list(reader(path, decimal=".").read_new(path, {"x": False}).x["x"][-2:]) == [720, 2.3]


@pytest.mark.parametrize(
    ("text", "values", "is_named"),
    [
        ("x|y / 41.250|1 / 38.000|2", [41.25, 38], True),
        ("x|y / 2.300|0.5 / 720|2", [2.3, 720], True),
        ("x|y / 2.301|0.5 / 7.200|2", [2.301, 7.2], False),
        ("x|y / 2.300|1 / 720|2 / 0.5|1", [2.3, 720, 0.5], False),
        ("x,y / 2.301,1 / 3,2", [2.301, 3], False),
    ],
)
def test_point_that_is_only_in_doubt(load, text, values, is_named):
    source = load(text, task="regression")
    assert list(source.x["x"]) == values
    assert ["data.thousands" in warning for warning in source.warnings] == [True][:is_named]


CODES = "icd,area,y / 410.1,NA,1 / 410.10,EU,2 / 042,,3 / 42,NA,5.5"


def test_merged_codes_are_named(load, write):
    merged, lost = load(CODES, categorical=["icd", "area"]).warnings
    assert "042 and 42" in merged and "410.1 and 410.10" in merged and "as_written=[icd]" in merged
    assert "NA counts as missing" in lost
    path = write("icd,y / V01,1 / E11,2 / E12,2 / 8.1,3 / 8.10,4.5")
    assert "8.1 and 8.10" in reader(path).load().warnings[0]
    assert "8.1 and 8.10" in reader(path).read_new(path, {"icd": True}).warnings[0]
    assert load("icd,y / 1,1 / 1.0,2 / 2,3.5", categorical=["icd"]).warnings == []


def test_column_as_written_from_training_to_prediction(run, write):
    means = {"410.1": 1, "410.10": 2, "042": 4, "42": 8, "NA": 16}
    rows = [f"{site},{code},{mean + site - 0.5}" for code, mean in means.items() for site in (0, 1)]
    path = write("c,icd,y / " + " / ".join(rows))
    words = f"data=csv data.path={path} data.client=c data.target=y data.as_written=[icd]"
    public = "data.public={icd:['410.1','410.10','042','42',NA],y:{center:0,scale:1}}"
    for more in ("", public):
        result = run(words, more, "data.test_fraction=0 strategy=glm")
        predicted = result.predict(write("icd / " + " / ".join(means), "new.csv"))
        np.testing.assert_allclose(predicted["prediction"], list(means.values()), atol=1e-5)


@pytest.mark.parametrize(
    ("text", "is_guessed"),
    [
        ('"town" "x" "y" / "1" "Le Mans" 0.5 3 / "7" "Pau" NA 4.5', False),
        ('"town","x","y" / "1","Le Mans",0.5,3 / "2","Pau",NA,4.5', False),
        ('"town";"x";"y" / "1";"Le Mans";0,5;3 / "2";"Pau";NA;4,5', False),
        ("town\tx\ty / ann\tLe Mans\t0.5\t3 / bob\tPau\tNA\t4.5", True),
        ("'town'\t'x'\t'y' / Le Mans\t0.5\t3 / Pau\t\t4.5", False),
        ("'town' 'x' 'y' / 'Le Mans' 0.5 3 / 'Pau' NA 4.5", False),
        ("'town','x','y' / 'Le Mans','0,5','3' /  / 'Pau','','4,5'", False),
    ],
)
def test_row_names_and_single_quotes(load, text, is_guessed):
    source = load(text, features=["town", "x"], task="regression")
    assert (list(source.x["town"]), cells(source.x["x"])) == (["Le Mans", "Pau"], [0.5, None])
    assert list(source.y) == [3, 4.5]
    assert any("one name short" in warning for warning in source.warnings) == is_guessed


@pytest.mark.parametrize("text", ['"c","y" / "a",1,5 / "b",2,5', "x y / 0.5 1 2 / 1.5 3 4"])
def test_field_too_many_is_not_always_a_row_name(load, text):
    with pytest.raises(InputError, match="3 fields instead of 2"):
        load(text)


EVALUATION = pd.DataFrame(
    {"c": [1, 2, 3, 3], "sex": [1, 2, 9, 1], "age": [30, 99, 41, 52], "y": [0, 1, 1, 0]}
)
LABELS = {
    "c": {1: "Oslo", 2: "Bern", 3: "Bern"},
    "sex": {1: "male", 2: "female", 9: "refused"},
    "age": {99: "not known"},
    "y": {0: "well", 1: "ill"},
}


@pytest.mark.parametrize(
    ("function", "options"),
    [
        ("write_dta", {"version": 15}),
        ("write_dta", {"version": 13}),
        ("write_dta", {"version": 10}),
        ("write_sav", {"compress": True}),
        ("write_por", {}),
        ("write_xport", {"file_format_version": 5}),
        ("write_xport", {"file_format_version": 8}),
        ("write_sas7bdat", {}),
    ],
)
def test_files_of_stata_spss_and_sas(tmp_path, function, options):
    table = pd.DataFrame({"c": ["007", "NA"], "x": [0.5, None], "y": [3.25, -4]})
    getattr(pyreadstat, function)(table, tmp_path / "t", **options)
    source = reader(tmp_path / "t", client="c", features=["x"], task="regression").load()
    assert (list(source.client), cells(source.x["x"])) == (["007", "NA"], [0.5, None])
    assert list(source.y) == [3.25, -4]

    (tmp_path / "t").write_bytes((tmp_path / "t").read_bytes()[:90])
    with pytest.raises(InputError, match="can't be read as a file of"):
        reader(tmp_path / "t").load()


def test_value_labels(tmp_path):
    path = tmp_path / "t.dta"
    EVALUATION.to_stata(path, write_index=False, value_labels=LABELS)
    source = reader(path, client="c").load()
    assert list(source.client) == ["Oslo", "Bern (2)", "Bern (3)", "Bern (3)"]
    assert list(source.x["sex"]) == ["male", "female", "refused", "male"]
    assert list(source.x["age"]) == [30, 99, 41, 52]
    assert ["99 (not known)" in warning for warning in source.warnings] == [True]
    assert list(source.y.categories) == ["well", "ill"]
    for positive, sex, age in (["1", "9", "99"], ["ill", "refused", "not known"]):
        keys = {"positive": [positive], "na_values": {"sex": [sex], "age": [age]}}
        source = reader(path, client="c", **keys).load()
        assert cells(source.x["sex"]) == ["male", "female", None, "male"]
        assert cells(source.x["age"]) == [30, None, 41, 52]
        assert (list(source.y), source.warnings) == (["0", "1", "1", "0"], [])
    assert list(reader(path, task="regression").load().y) == [0, 1, 1, 0]
    assert list(reader(path).read_new(path, {"sex": False}).x["sex"]) == [1, 2, 9, 1]


def test_declared_missing_codes(tmp_path):
    ranges = {"sex": [9], "age": [{"lo": 97, "hi": 99}]}
    pyreadstat.write_sav(
        EVALUATION, tmp_path / "t.sav", variable_value_labels=LABELS, missing_ranges=ranges
    )
    coded = EVALUATION.assign(sex=[1, 2, "a", 1], age=[30, "b", 41, 52])
    labels = {"sex": {1: "male", 2: "female", "a": "refused"}}
    codes = {"sex": ["a"], "age": ["b"]}
    pyreadstat.write_dta(
        coded, tmp_path / "t.dta", variable_value_labels=labels, missing_user_values=codes
    )
    for name in ("t.sav", "t.dta"):
        x = reader(tmp_path / name).load().x
        assert cells(x["sex"]) == ["male", "female", None, "male"]
        assert cells(x["age"]) == [30, None, 41, 52]


def test_folder_of_stata_files_and_of_their_exports(write, tmp_path, monkeypatch):
    EVALUATION.to_stata(tmp_path / "a.dta", write_index=False)
    assert list(reader(tmp_path).load().client) == ["a"] * 4
    write("x,y / 1,2.5", "a.csv")
    source = reader(tmp_path).load()
    assert list(source.y) == [2.5] and "a.dta" in source.warnings[0]
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(InputError, match=r"flwr-fedsim\[stats\]"):
        reader(tmp_path / "a.dta").load()


@pytest.mark.parametrize("layout", [{}, {"orient": "records", "indent": 2}])
def test_json_is_named(tmp_path, layout):
    EVALUATION.to_json(tmp_path / "t.json", **layout)
    with pytest.raises(InputError, match="is a JSON file"):
        reader(tmp_path / "t.json").load()


@pytest.mark.parametrize("start", [b"RDX3\nX\n\0\0\0\3", b"X\n\0\0\0\2", b"RDA2\nA\n2\n"])
def test_r_data_file_is_named(tmp_path, start):
    (tmp_path / "t.rds").write_bytes(gzip.compress(start + b"\0\4\3\1\xfe"))
    with pytest.raises(InputError, match=r"is an R data file.*write\.csv"):
        reader(tmp_path / "t.rds").load()


@pytest.mark.parametrize("save", ["to_parquet", "to_stata"])
def test_float32_is_matched_by_the_value_as_typed(tmp_path, save):
    table = pd.DataFrame({"x": [0.1, 0.5, -999.9], "y": [0.3, 0.7, 0.3]}, dtype=np.float32)
    getattr(table, save)(tmp_path / "t")
    source = reader(tmp_path / "t", na_values={"x": ["0.1", "-999.9"]}, positive=["0.3"]).load()
    assert (cells(source.x["x"]), list(source.y)) == ([None, 0.5, None], ["1", "0", "1"])


@pytest.mark.parametrize(
    "odd",
    [
        pa.array([2**31 - 1, 0], pa.date32()),
        pa.array([0, 1], pa.timestamp("ms", tz="Mars/Olympus")),
        pa.array([b"\xff", b"a"]).view(pa.string()),
    ],
    ids=["date", "zone", "text"],
)
def test_parquet_column_that_cannot_be_converted(tmp_path, odd):
    pq.write_table(pa.table({"odd": odd, "x": [1, 2], "y": [0.5, 1.5]}), tmp_path / "t")
    assert list(reader(tmp_path / "t", exclude=["odd"]).load().x["x"]) == [1, 2]
    with pytest.raises(InputError, match=r"column odd can't be read .*data\.exclude"):
        reader(tmp_path / "t").load()


@pytest.mark.parametrize(
    "text",
    [
        "c,x / a,1 / b,2 / Total,3",
        "note,x / a,1 / b,2 / TOTAL (n=2),3 / ,",
        "x,u,v,c / 1,1,1,a / 2,2,2,b / 3,3,3,Sum",
    ],
)
def test_total_row_is_not_predicted(write, text):
    with pytest.raises(InputError, match=r"line 4, .*looks like a summary"):
        reader(write(text), client="c").read_new(write(text), {"x": False})
