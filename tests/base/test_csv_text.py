import csv
import io

import numpy as np
import pandas as pd

from fedsim.base import files
from fedsim.base.files import from_csv_cell, to_csv


def test_numbers_are_spelled_as_pandas_spells_them(monkeypatch):
    monkeypatch.setattr(files, "BLOCK", 1)
    rng = np.random.default_rng(0)
    powers = 10.0 ** np.arange(-25, 25)
    edges = [0.0, -0.0, np.nan, np.inf, -np.inf, 5e-324, 1.7976931348623157e308]
    any_bits = np.frombuffer(rng.bytes(8 * 1000), float)
    near = [np.nextafter(powers, 0), powers, -np.nextafter(powers, np.inf), powers * rng.random(50)]
    floats = np.concatenate([edges, any_bits[np.isfinite(any_bits)], *near])
    whole = rng.integers(-(2**63), 2**63, len(floats)) >> rng.integers(64, size=len(floats))
    table = pd.DataFrame({"float": floats, "whole": whole, "name": "a b"})
    table["gaps"] = table["whole"].astype("Int64").where(whole % 2 == 0)
    table["nullable"] = table["float"].astype("Float64")
    before = table.copy()
    for each in (table, table[:0], table[["float"]], table.assign(flag=True)):
        assert to_csv(each) == each.to_csv(index=False, lineterminator="\n")
    assert table.equals(before)


def test_text_comes_back_whole_and_is_never_a_formula():
    formulas = ["=1+1", "+A1", "-A1", "@SUM(A1)", "\tx", "\r=1", '=a,"b"']
    others = ["-1", "+2.5", "-", "a,b", 'say "a"', "a\nb", "a\r=b", " é ", "", "a-b"]
    names = [*formulas, *others]
    text = to_csv(pd.DataFrame({"=name": [*names, None], "n, all": 1}))
    header, *rows = csv.reader(io.StringIO(text, newline=""))
    assert header == ["'=name", "n, all"]
    assert [row[0] for row in rows] == [*("'" + name for name in formulas), *others, ""]
    assert [from_csv_cell(row[0]) for row in rows[:-1]] == names
