"""Descriptions without a least or a greatest value."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from fedsim.data import statistics
from fedsim.data.rows import Rows
from fedsim.data.statistics import pool_schema

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    "x",
    [
        pd.DataFrame({"a": RNG.normal(size=21), "same": 0.1, "by_site": [0.1] * 7 + [0.3] * 14}),
        RNG.random((21, 3)),
        np.r_[RNG.random((20, 3)), [[0, 0, 1.5]]],
        RNG.normal(size=(21, 2, 3, 3)),
    ],
)
def test_they_pool_to_the_same_schema(x):
    y, settings = np.arange(21.0), SimpleNamespace(scale="standard")
    full = [
        statistics.describe({"train": Rows(x[own], y[own], np.array([0]))}, settings)
        for own in (slice(7), slice(7, None))
    ]
    told = [statistics.without_extremes(each) for each in full]
    assert "low" not in json.dumps(told)
    assert "high" not in json.dumps(told)
    for descriptions in (told, [told[0], full[1]]):
        assert pool_schema(descriptions, "y", "standard") == pool_schema(full, "y", "standard")
