"""A column that is constant at a site is reported only where its value may mean "missing"."""

import numpy as np
import pandas as pd
import pytest

from fedsim.data.checks import suspicions
from fedsim.data.source import Source

SIZES = [60, 70, 20, 80, 25, 90, 30, 20]
MEASURED = np.arange(150.0, 300)


def reported(*by_site):
    """Each site's rows are drawn from its values."""
    rng, sizes = np.random.default_rng(0), SIZES[: len(by_site)]
    values = np.concatenate([rng.choice(v, n) for v, n in zip(by_site, sizes, strict=True)])
    column = pd.Categorical(values) if values.dtype.kind == "U" else values.astype(float)
    client = pd.Categorical(np.repeat(list("ABCDEFGH")[: len(sizes)], sizes))
    y = rng.normal(size=len(values))
    source = Source(x=pd.DataFrame({"v": column}), y=y, client=client, target="y")
    found = [text for text in suspicions(source, np.ones(len(y), bool)) if "constant" in text]
    return "".join(found).removeprefix("v is constant at ").partition(". If")[0]


@pytest.mark.parametrize(
    "by_site",
    [
        pytest.param([["mixed"], ["single"]] * 4, id="a kind of site"),
        pytest.param([[0], [1]] * 4, id="a site's flag"),
        pytest.param([[-1], [1]] * 4, id="a site's flag as a contrast"),
        pytest.param([[n] for n in range(2, 10)], id="a site's grade up to 9"),
        pytest.param([[0], [50], [0], [50]], id="a site's dose"),
        pytest.param([[0], [24], [31, 35], [12, 14, 17], [8, 40], [0, 3]], id="a site's years"),
        pytest.param([["F"], ["M"], ["F", "M"], ["F", "M"]], id="single-sex schools"),
        pytest.param([[0], *[[0, 1]] * 7], id="one such school, in numbers"),
        pytest.param([["0"], ["0", "1"], ["0", "1"]], id="one such school, in codes"),
        pytest.param([["F"]], id="a lone girls' school"),
        pytest.param([[0.166]], id="a lone school's average"),
    ],
)
def test_an_ordinary_value_is_not_reported(by_site):
    assert reported(*by_site) == ""


@pytest.mark.parametrize(
    ("by_site", "expected"),
    [
        ([[0], MEASURED, [*MEASURED, *[0] * 50]], "A, where it is 0"),
        ([[0], [0], [0], [0], MEASURED], "A, B, C, D, where it is 0"),
        ([MEASURED, [221.5], MEASURED], "B, where it is 221.5"),  # filled with a mean
        ([MEASURED, [-9], [999], MEASURED], "B, C, where it is -9, 999"),
        ([[0, 1], [0], [9], [0, 1, 9]], "C, where it is 9"),
        ([[0, 1], [-1], [0, 1]], "B, where it is -1"),
        ([[1, 2], [0], [1], [1, 2]], "B, where it is 0"),
        ([["1", "2"], ["-9"], ["1"]], "B, where it is -9"),
        ([["yes", "no"], ["Unknown"], ["no"]], "B, where it is Unknown"),
        ([[0.2], [-0.4], [999], [0.1]], "C, where it is 999"),
        ([[0]], "A, where it is 0"),
        ([[-99]], "A, where it is -99"),
    ],
)
def test_a_value_that_is_out_of_place_is_reported(by_site, expected):
    assert reported(*by_site) == expected
