"""The regressions' states and tables, as earlier releases stored them."""

from typing import Any

import numpy as np
import pandas as pd

from fedsim.base.arrays import Arrays
from fedsim.stats.fit import Fit


def newton_state(state: Arrays, strategy: dict[str, Any]) -> Arrays:
    """Version 0.2 gave Cox's model a state of its own."""
    if not (str(strategy.get("_target_")).endswith(".cox.Cox") and "slopes" in state):
        return state
    kept = {"step": state["step"], "done": state["done"]}
    return kept | {"point": state["slopes"], "deviance": np.array(-2 * state["log_likelihood"])}


def with_intervals(table: pd.DataFrame, result: dict[str, Any]) -> pd.DataFrame:
    """A coefficients.csv from before 0.2 gets them from the distribution of its p-values."""
    if {"low", "high"} <= {*table}:
        return table
    degrees = None if "odds_ratio" in table else result.get("degrees_of_freedom")
    fit = Fit(table["term"], table["estimate"], None, degrees, variances=table["std_error"] ** 2)
    return table.join(fit.table[["low", "high"]])
