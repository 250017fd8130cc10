"""What a table's columns mean, which tables are refused, and rows to predict."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

from fedsim.base.errors import InputError
from fedsim.config.checking import load_config
from fedsim.data import limits
from fedsim.data.tables.sheet import _distinct_bytes


@cache  # composing a config takes far longer than reading these files
def configured(*words):
    return load_config(["data=csv", "data.path=t.csv", "data.target=y", *words]).data


def reader(path, *words):
    return replace(configured(*words), path=path)


@pytest.fixture
def write(tmp_path):
    def write(text, name="t.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text.replace(" / ", "\n") + "\n", encoding="utf-8")
        return path

    return write


@pytest.fixture
def load(write):
    return lambda text, *words: reader(write(text), *words).load()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("x,y / 1,1 / abc,2 / 3,3", "", "t.csv, line 3, column x: 'abc' is not a plain number"),
        ('Title /  / x,z,y / 1,"a / b",1 /  / abc,c,2', "", "line 7, column x: 'abc'"),
        ("x,y / 1,1 / 2,2 / 3,oops", "data.positive=[1]", "line 4, column y: 'oops'"),
        ("x,y / 1.234,1 / abc,2", "", "line 3, column x: 'abc'"),
        ("x,y / 5%,1 / 12%,2", "", "line 2, column x: '5%'"),
        ("x;y / 1,5;1 / 2,5;2 / 3.5;3", "", "line 4, column x: '3.5'"),
        ("x,y / a,1 / #REF!,2 / b,3", "", "line 3, column x: '#REF!'"),
        ("x,z,y / 1,2,3 / 1,2 / 1,2,3", "", "t.csv, line 3: .*2 fields instead of 3.*column y"),
        ("x,y / 1,2 / 1,2,3 / 1,2", "", "t.csv, line 3: .*3 fields instead of 2.*column y"),
        ("x,y / 1,5, / 1,2 / 1,2", "", "line 2: .*3 fields instead of 2"),
        ("x,y / 1,2,3 / 4,5,6", "", "line 2: .*3 fields instead of 2"),
        ('x,y / a,1 / "b,2 / "c,3 / d,4', "", "line 3: a quote"),
        ("x,y / 1,1 / -inf,2", "", "t.csv, line 3, column x: the value is infinite"),
        ("x,y / 1,1 / 2,1e999", "", "line 3, column y: the value is infinite"),
        ("1,2 / 3,4", "", r"t.csv, line 1: the header is all numbers.*data\.columns"),
        ("1,2 / 3,4", "data.columns=[a,b,y]", r"line 1: .*2 fields, but data\.columns has 3"),
        ("x,y / 1,1 / ?,2", "data.missing=error", "line 3, column x: the value is missing"),
        ("c,y / a,1 / ,2", "data.client=c", "line 3, column c: the client id is empty"),
        ("c,y / a,1 / b,2 / Total,3", "data.client=c", "line 4, column c: 'Total' looks like"),
        ("x,X,y / 1,2,3", "", "columns 1 and 2 are both named"),
        ("age,y / 1,2", "data.features=[agee]", "no column agee .*Did you mean age"),
        ("age,y / 1,2", "data.exclude=[agee]", r"no column agee \(data\.exclude\)"),
        ("age,y / 1,2", "data.na_values.agee=[0]", r"no column agee \(data\.na_values\)"),
        ("x,y / 1,2", "data.features=[x,Y]", r"both data\.target and data\.features"),
        ("x,y / 1,2", "data.client=y", r"both data\.target and data\.client"),
        ("x,y / 1,2", "data.client=x data.features=[x]", r"both data\.client and data\.features"),
        ("x,y / 1,a / 2,b", "data.task=regression", "line 2, column y: 'a'"),
        ("x,y / 1,a / 2,b", "data.positive=[c]", "matches no row. The values of y are a, b"),
        ("x,y / 1,a / 2,a", "", "the one class a"),
        ("x,y / 1,? / 2,?", "", "column y is empty"),
        ("x,y", "", "no rows"),
        ("", "", "is empty"),
        ("t,y / 01/02/2024,1 / 02/01/2024,2", "data.split=last:t", r"line 2, .*data\.date_format"),
        ("t,y / 2024-01-02,1 / soon,2", "data.split=last:t", "line 3, column t: 'soon'"),
        ("t,y / 1,1 / ,2", "data.split=last:t", "line 3, column t: the value is missing"),
    ],
)
def test_refusal_names_the_place(load, text, options, message):
    with pytest.raises(InputError, match=message):
        load(text, *options.split())


def test_text_column_with_thousands_of_levels(load):
    text = "note,y / " + " / ".join(f"note {row},{row}" for row in range(3000))
    with pytest.raises(InputError, match=r"line 1002, column note: .*3,000 .*data\.exclude"):
        load(text)


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("BYTES", 10, "bytes"),
        ("ROWS", 3, "6 lines"),
        ("COLUMNS", 1, "2 columns"),
        ("COLUMNS", 3, "4 columns once encoded"),
        ("CELLS", 15, "20 cells once encoded"),
    ],
)
def test_limits(load, monkeypatch, limit, value, message):
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(InputError, match=f"{message}, and the limit is {value}"):
        load("x,y / a,1 / b,2 / c,3 / d,4 / e,5")


def test_unused_columns_may_hold_anything(load):
    text = "x,junk,junk,y / 1,inf,1,1 / 2,abc,,2"
    assert list(load(text, "data.features=[x]", "data.missing=error").x) == ["x"]
    assert list(load(text, "data.exclude=[JUNK]").x) == ["x"]


def test_names_are_as_the_user_typed_them(load):
    source = load("Site,AGE, Sex ,Y / a,1,f,1", "data.client=site", "data.features=[sex,age]")
    assert (list(source.x), source.target) == (["sex", "age"], "y")


def test_categories(load):
    text = "code,word,flag,y / 10, b,TRUE,1 / 2.0,B2,false,2 / 2,b ,?,3 / 1.5,None,true,4"
    x = load(text, "data.categorical=[code]").x
    assert list(x["code"]) == ["10", "2", "2", "1.5"]
    assert list(x["code"].cat.categories) == ["1.5", "2", "10"]
    assert list(x["word"].cat.categories) == ["B2", "None", "b"]
    assert list(x["flag"].cat.codes) == [1, 0, -1, 1]


@pytest.mark.parametrize(
    "ids", [["2", "010", "11"], ["s2", "s010", "s11"], ["2", "s2b", "s10a"], ["07", "7", "8"]]
)
def test_clients_are_in_natural_order(load, ids):
    source = load("c,y / " + " / ".join(f"{name},1" for name in reversed(ids)), "data.client=c")
    assert list(source.client.categories) == ids


def test_na_values_apply_to_their_column_only(load):
    text = "a,b,y / 0.0,0,1 / unknown,1,2 / 3,2,3"
    x = load(text, "data.na_values.a=[0,unknown]").x
    np.testing.assert_array_equal(x, [[np.nan, 0], [np.nan, 1], [3, 2]])


@pytest.mark.parametrize(
    ("values", "options", "classes", "codes"),
    [
        ("yes no ?", "", ["no", "yes"], [1, 0, -1]),
        ("1.0 -1 1", "", ["-1", "1"], [1, 0, 1]),
        ("10 2 3", "data.task=classification", ["2", "3", "10"], [2, 0, 1]),
        ("0 2.0 ? 1", "data.positive=[1,2]", ["0", "1"], [0, 1, -1, 1]),
        ("ill well dead", "data.positive=[ill,dead]", ["0", "1"], [1, 0, 1]),
    ],
)
def test_classes(load, values, options, classes, codes):
    y = load("x,y / " + " / ".join(f"1,{v}" for v in values.split()), *options.split()).y
    assert (list(y.categories), list(y.codes)) == (classes, codes)


def test_few_whole_values_are_regression_with_a_warning(load):
    text = "x,y / 1,0 / 2,2 / 3,4"
    source = load(text)
    assert list(source.y) == [0, 2, 4]
    assert "data.task" in source.warnings[0] and "data.positive" in source.warnings[0]
    assert load(text, "data.task=regression").warnings == []


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (",c,y / 0,a,1.5 / 1,b,2", "Column 1 of"),
        ("c,y / North,1.5 / north,2", "both 'North' and 'north'"),
        ("c,day,y / a,2024-01-02,1.5 / b,2024-01-03,2", "day holds dates"),
    ],
)
def test_warnings(load, text, warning):
    (only,) = load(text, "data.client=c").warnings
    assert warning in only


@pytest.mark.parametrize(
    ("times", "options"),
    [
        ("10 2 9.5", []),
        ("2024-10-01 2023-12-31 2024-02-01T10:00:00", []),
        ("01/02/2024 13/01/2023 02/01/2024", []),
        ("02/01/24 01/13/23 01/02/24", []),
        ("01/02/2024 03/01/2023 02/01/2024", ["data.date_format=%d/%m/%Y"]),
    ],
)
def test_time_orders_the_rows(load, times, options):
    text = "t,x,y / " + " / ".join(f"{time},1,1" for time in times.split())
    source = load(text, "data.split=last:T", *options)
    assert list(np.argsort(source.time)) == [1, 2, 0]
    assert list(source.x) == (["t", "x"] if times[2] == " " else ["x"])


def test_folder_with_a_file_a_client(write):
    write("x,y / 1,1.5 / 2,2.5", "sites [old]/s10.csv")
    write("Y;X / 3,5;3", "sites [old]/s2.txt")
    for ignored in [".hidden.csv", "~$s2.xlsx", ".~lock.s10.csv#", "README.txt"]:
        folder = write("junk", f"sites [old]/{ignored}").parent
    test = write("x,y,extra / 4,4.5,0", "test/s2.csv").parent
    source = reader(folder, f"data.test_path='{test}'").load()
    assert list(source.client) == ["s10", "s10", "s2", "s2"]
    assert list(source.client.categories) == ["s2", "s10"]
    assert (list(source.x["x"]), list(source.y)) == ([1, 2, 3, 4], [1.5, 2.5, 3.5, 4.5])
    assert list(source.is_test) == [False, False, False, True]
    assert "README.txt" in source.warnings[0]


@pytest.mark.parametrize(
    ("pattern", "options", "clients"),
    [
        ("*/part.*.csv", [], ["one/part.a", "two/part.b"]),
        ("one/part.*.csv", [], ["a"]),
        ("one/part.*", [], ["a"]),
        ("*/part.b.csv", [], ["two"]),
        ("*/*.csv", ["data.client=c"], ["p", "q"]),
    ],
)
def test_glob_names_the_clients(write, tmp_path, pattern, options, clients):
    write("c,y / p,1", "[x]/one/part.a.csv")
    write("c,y / q,2", "[x]/two/part.b.csv")
    assert list(reader(tmp_path / "[x]" / pattern, *options).load().client) == clients


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("b.csv", "x,y / 1,1", "b.csv has no column z .*a.csv has it"),
        ("b.csv", "x,z,w,y / 1,1,1,1", "a.csv has no column w .*b.csv has it"),
        ("b.csv", "x,z,y / one,1,1", "b.csv, line 2, column x: 'one'"),
        ("a.tsv", "x,z,y / 1,1,1", "would both be client a"),
    ],
)
def test_site_that_does_not_fit(write, name, text, message):
    write("x,z,y / 1,2,3", "sites/a.csv")
    with pytest.raises(InputError, match=message):
        reader(write(text, f"sites/{name}").parent).load()


def test_absent_file_suggests_a_neighbour(write):
    with pytest.raises(InputError, match=r"no file .*Did you mean table\.csv"):
        reader(write("x,y", "table.csv").with_name("tabel.csv")).load()


def test_gapminder_is_built_in():
    config = load_config([])
    source = config.data.load()
    assert (source.x.shape, len(source.client.categories)) == ((1704, 1), 142)
    assert (source.client[0], source.x["year"][0], source.y[0]) == ("Afghanistan", 1952, 28.801)
    assert "builtin" not in str(config.tree["data"])
    assert list(load_config(["data.features=[pop]"]).data.load().x) == ["pop"]
    with pytest.raises(InputError, match="data=csv"):
        load_config(["data.path=mine.csv"])


def test_new_rows_keep_their_order_and_the_trained_kinds(write):
    trained = reader(write("c,x,code,y / a,1,1,1"), "data.client=c", "data.delimiter=comma")
    new = write("CODE;other;x / 2,0;;1,5 / ;; / 10;z;?", "new.csv")
    source = trained.read_new(new, {"x": False, "code": True})
    assert list(source.x) == ["x", "code"]
    np.testing.assert_array_equal(source.x["x"], [1.5, np.nan, np.nan])
    assert list(source.x["code"].astype(object).fillna("")) == ["2", "", "10"]
    assert source.client is None and np.isnan(source.y).all() and len(source.y) == 3
    with pytest.raises(InputError, match="line 3, column other: 'z'"):
        trained.read_new(write("other / 1 / z", "new.csv"), {"other": False})
    with pytest.raises(InputError, match="no column x"):
        trained.read_new(write("c,y / a,1", "new.csv"), {"x": False})


@pytest.mark.parametrize("text", ["1,2,0 / 3,4,?", "1,2 / 3,4", "z,x / 2,1 / 4,3"])
def test_new_rows_of_a_headerless_run(write, tmp_path, text):
    write("1,2,3", "sites/site.a.data")
    trained = reader(tmp_path / "sites/site.*.data", "data.columns=[x,z,y]")
    source = trained.read_new(write(text, "new/site.b.data"), {"x": False, "z": False})
    assert source.x.to_numpy().tolist() == [[1, 2], [3, 4]]
    assert list(source.client) == ["b", "b"]


def test_hospitals_own_files_equal_the_joined_table(real_data):
    folder = real_data / "heart_disease"
    names = "age,sex,cp,trestbps,chol,fbs,restecg,thalach,exang,oldpeak,slope,ca,thal,num"
    options = ["data.target=num", "data.positive=[1,2,3,4]", "data.na_values.chol=[0]"]
    options += ["data.categorical=[cp,thal]"]
    joined = reader(folder / "heart_disease.csv", "data.client=hospital", *options).load()
    own = reader(folder / "processed.*.data", f"data.columns=[{names}]", *options).load()
    pd.testing.assert_frame_equal(own.x, joined.x)
    assert own.y.equals(joined.y) and own.client.equals(joined.client)
    sizes = {"cleveland": 303, "hungarian": 294, "switzerland": 123, "va": 200}
    assert own.client.value_counts().to_dict() == sizes
    assert ((own.y == "1").sum(), own.x["chol"].isna().sum()) == (509, 202)


def test_chem97_score_is_a_quantity(real_data):
    source = reader(
        real_data / "chem97/chem97.csv", "data.client=school", "data.target=score"
    ).load()
    assert (source.y.dtype, len(source.y), len(source.client.categories)) == (
        "float64",
        31022,
        2410,
    )


def test_ids_that_fold_into_one_number_stay_apart():
    # A first word that is larger by 2 is made up for by a second that is smaller by two steps.
    words = np.random.default_rng(0).integers(1, 128, (100_000, 8), dtype=np.uint8)
    partners = (words.view(np.uint64) - np.uint64(2 * 0x9E3779B97F4A7C15 % 2**64)).view(np.uint8)
    row = np.flatnonzero(((partners > 0) & (partners < 128)).all(axis=1))[0]
    ids = [b"aaaaaaaa" + words[row].tobytes(), b"caaaaaaa" + partners[row].tobytes()]
    codes, values = _distinct_bytes(np.array([*ids, ids[0]], "S16"))
    assert [values[code].encode() for code in codes] == [*ids, ids[0]]


@pytest.mark.parametrize("words", ["data.positive=['250.1']", "data.task=classification"])
def test_target_codes_that_are_one_number_are_reported(load, words):
    source = load("x,y / 1,250.1 / 2,250.10 / 3,38", words)
    assert any("250.1 and 250.10" in warning for warning in source.warnings)


def test_one_files_whole_numbers_show_anothers_thousands(write, tmp_path):
    write("x,y / 850,1 / 300,2 / 410,7", "sites/a.csv")
    write("x,y / 1.251,3 / 4.873,4", "sites/b.csv")
    with pytest.raises(InputError, match=r"b\.csv, line 2, column x: 1\.251 beside 850"):
        reader(tmp_path / "sites").load()
    found = reader(tmp_path / "sites", "data.thousands=point").load().x["x"]
    assert found.tolist() == [850, 300, 410, 1251, 4873]


def test_files_that_code_a_column_differently_are_both_named(write):
    test = write("x,y / 1,1 / 2,0", "test.csv")
    table = reader(write("x,y / 1,yes / 2,no"), "data.positive=[yes]")
    with pytest.raises(InputError, match=r"words in \S+/t\.csv, but numbers in \S+/test\.csv"):
        replace(table, test_path=test).load()
