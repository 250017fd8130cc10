"""The tables of a fitted regression: Wald's tests and 95% intervals, and the covariance."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from fedsim.data.schema import Schema
from fedsim.method.federation import Federation
from fedsim.stats.wald import printed_p_values, with_ratio

UPPER = 0.975
IMPUTED = (
    "This run began by filling missing cells with means, which the standard errors don't allow "
    "for. Start a new run, which uses the complete rows."
)


def coefficient_table(
    terms: Sequence[str],
    estimates: np.ndarray,
    covariance: np.ndarray,
    degrees: float | np.ndarray | None = None,
    ratio: str | None = None,
) -> pd.DataFrame:
    """For coefficients.csv. What is NaN in the estimates or variances is blank there.

    Args:
        terms: The coefficients' names.
        estimates: In the user's units.
        covariance: Their covariance matrix, or only its diagonal.
        degrees: Of Student's t, for all terms or for each. None takes the normal distribution.
        ratio: The name of a column for the exponentiated estimates, whose own interval is
            `ratio_low` and `ratio_high`.
    """
    variances = np.diag(covariance) if np.ndim(covariance) == 2 else covariance
    table = pd.DataFrame({"term": list(terms), "estimate": estimates})
    table["std_error"] = np.sqrt(np.where(variances >= 0, variances, np.nan))
    tail = -np.abs(table["estimate"] / table["std_error"])
    one_side = special.ndtr(tail) if degrees is None else special.stdtr(degrees, tail)
    table["p_value"] = np.maximum(2 * one_side, np.finfo(float).tiny)  # it is never truly 0
    quantile = special.ndtri(UPPER) if degrees is None else special.stdtrit(degrees, UPPER)
    table["low"] = table["estimate"] - quantile * table["std_error"]
    table["high"] = table["estimate"] + quantile * table["std_error"]
    return table if ratio is None else with_ratio(table, ratio)


def covariance_table(terms: Sequence[str], covariance: np.ndarray) -> pd.DataFrame:
    """For covariance.csv: a column `term`, and a row and a column for each term."""
    table = pd.DataFrame(covariance, columns=list(terms))
    table.insert(0, "term", list(terms), allow_duplicates=True)
    return table


def to_terms(schema: Schema) -> np.ndarray:
    """The matrix from encoded (slopes, intercept) to the user's (intercept, slopes)."""
    slopes, intercept, _ = schema.to_user_units()
    return np.vstack([intercept, np.diag(np.r_[slopes, 0])[:-1]])


def as_shown(table: pd.DataFrame) -> pd.DataFrame:
    """For the terminal. It has one interval, which is the ratio's where there is a ratio."""
    shown = table.drop(columns=["low", "high"]) if "ratio_low" in table else table
    return shown.assign(p_value=printed_p_values(table["p_value"]))


def by_term(table: pd.DataFrame) -> dict[str, Any]:
    """A table of coefficients, as summary.json has it."""
    terms = table.set_index("term")
    return {"coefficients": terms["estimate"].to_dict(), "std_errors": terms["std_error"].to_dict()}


def rows_used(federation: Federation) -> dict[str, Any]:
    """For summary.json, with a note if any rows were held out."""
    held = {part: int(sizes.sum()) for part, sizes in federation.sizes.items() if sizes.any()}
    used, note = held.pop("train"), None
    if held:
        counts = " and ".join(f"{rows:,} {part} rows" for part, rows in held.items())
        keys = " ".join(f"data.{part}_fraction=0" for part in held)
        files = ", and put any rows of data.test_path in data.path" if "test" in held else ""
        note = (
            f"Fitted on {used:,} of {used + sum(held.values()):,} rows: {counts} were left out. "
            f"To use them all, set {keys}{files}."
        )
    return {"rows_used": used, "rows_left_out": sum(held.values()), "note": note}
