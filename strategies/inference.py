"""The tables of a fitted regression: Wald's tests and 95% intervals, and the covariance."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import special

UPPER = 0.975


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
        ratio: The name of a column for the exponentiated estimates. `low` and `high` bound the
            estimate, not the ratio.
    """
    variances = np.diag(covariance) if np.ndim(covariance) == 2 else covariance
    table = pd.DataFrame({"term": list(terms), "estimate": estimates})
    table["std_error"] = np.sqrt(np.where(variances >= 0, variances, np.nan))
    tail = -np.abs(table["estimate"] / table["std_error"])
    table["p_value"] = 2 * (special.ndtr(tail) if degrees is None else special.stdtr(degrees, tail))
    if ratio is not None:
        table[ratio] = np.exp(table["estimate"].clip(-700, 700))
    quantile = special.ndtri(UPPER) if degrees is None else special.stdtrit(degrees, UPPER)
    table["low"] = table["estimate"] - quantile * table["std_error"]
    table["high"] = table["estimate"] + quantile * table["std_error"]
    return table


def covariance_table(terms: Sequence[str], covariance: np.ndarray) -> pd.DataFrame:
    """For covariance.csv: a column `term`, and a row and a column for each term."""
    table = pd.DataFrame(covariance, columns=list(terms))
    table.insert(0, "term", list(terms), allow_duplicates=True)
    return table
