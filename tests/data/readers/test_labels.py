"""Each file's labels apply to its own rows."""

import pandas as pd
import pyreadstat
import pytest

from tests.support.tables import cells, reader


@pytest.fixture
def folder(tmp_path):
    def write(codes, *codebooks, column="y"):
        for name, labels in zip("abc", codebooks, strict=False):
            table = pd.DataFrame({"y": 0.5, column: codes})
            labelled = {column: labels} if labels else None
            pyreadstat.write_dta(table, tmp_path / f"{name}.dta", variable_value_labels=labelled)
        return tmp_path

    return write


def test_a_positive_code_is_found_under_any_label(folder):
    path = folder([0, 1], {0: "No", 1: "Yes"}, {0: "Nein", 1: "Ja"}, {})
    source = reader(path, positive=["1"]).load()
    assert (list(source.y), source.warnings) == (["0", "1"] * 3, [])
    assert "'No' in" in reader(path).load().warnings[0]


def test_files_that_swap_their_codes(folder):
    path = folder([0, 1], {0: "No", 1: "Yes"}, {0: "Yes", 1: "No"})
    by_label, by_code = (reader(path, positive=[value]).load() for value in ("Yes", "1"))
    assert (list(by_label.y), by_label.warnings) == (["0", "1", "1", "0"], [])
    assert list(by_code.y) == ["0", "1", "0", "1"]
    assert all(word in by_code.warnings[0] for word in ("Code 1", "a.dta", "b.dta"))


@pytest.mark.parametrize("other", [{99: "oldest"}, {98: "unknown"}, {}])
def test_a_missing_label_leaves_other_files_numbers_alone(folder, other):
    path = folder([50, 99], {99: "unknown"}, other, column="age")
    assert cells(reader(path, na_values={"age": ["unknown"]}).load().x["age"]) == [50, None, 50, 99]


def test_missing_categories_by_label_and_by_code(folder):
    path = folder([1, 9], {1: "f", 9: "refused"}, {1: "f", 9: "other"}, column="sex")
    for value, last in (("refused", "other"), ("9", None)):
        found = reader(path, na_values={"sex": [value]}).load().x["sex"]
        assert cells(found) == ["f", None, "f", last]


def test_a_file_without_labels_borrows_those_that_the_others_agree_on(folder):
    path = folder([1, 2], {1: "m", 2: "f"}, {}, column="sex")
    assert list(reader(path).load().x["sex"]) == ["m", "f"] * 2
