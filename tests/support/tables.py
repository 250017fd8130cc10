"""Reading a table without a run, and writing one whose levels have an order."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pyreadstat

from fedsim.config.checking import load_config

DOSES = ["low", "medium", "high"]


@cache  # composing a config takes far longer than reading these files
def _configured():
    return load_config(["data=csv", "data.path=t.csv", "data.target=y"]).data


def reader(table, **keys):
    """Of a path or a DataFrame."""
    is_frame = isinstance(table, pd.DataFrame)
    made = replace(_configured(), path=None if is_frame else table, **keys)
    made.frame = table if is_frame else None
    return made


def cells(column):
    return [None if pd.isna(value) else value for value in column]


def trial(doses=DOSES, site="a"):
    """Of each 20 patients, 5 are sick on the low dose, 10 on the medium and 15 on the high."""
    sick = np.concatenate([np.arange(20) < 5 * (DOSES.index(dose) + 1) for dose in doses])
    return pd.DataFrame(
        {
            "site": site,
            "dose": pd.Categorical(np.repeat(doses, 20), DOSES),
            "y": pd.Categorical.from_codes(sick.astype(int), ["well", "sick"], ordered=True),
        }
    )


def assert_odds_of_trial(folder):
    """The odds are 1/3, 1 and 3, and a saturated model gives them back."""
    found = pd.read_csv(folder / "coefficients.csv")
    assert list(found["term"]) == ["intercept", "dose=medium", "dose=high"]
    np.testing.assert_allclose(found["estimate"], np.log([1 / 3, 3, 9]), atol=1e-5)


def save(table, path):
    """Stata's and SPSS's files get codes and labels in place of categoricals."""
    if path.suffix == ".parquet":
        table.to_parquet(path)
        return path
    factors = {name: table[name].cat for name in table.select_dtypes("category")}
    labels = {name: dict(enumerate(each.categories)) for name, each in factors.items()}
    coded = table.assign(**{name: each.codes.astype(int) for name, each in factors.items()})
    getattr(pyreadstat, f"write_{path.suffix[1:]}")(coded, path, variable_value_labels=labels)
    return path
