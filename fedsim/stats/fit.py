"""A fitted regression: Wald's tests and 95% intervals, in files, the summary and the terminal."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy  # it loads `special` on first use

from fedsim.data.schema import Schema

UPPER = 0.975
SMALLEST_PRINTED = 2e-16


@dataclass
class Fit:
    """In the user's units. What is NaN in the estimates or the covariance is blank in tables."""

    terms: Sequence[str]
    estimates: np.ndarray
    covariance: np.ndarray | None  # where there are very many terms, only of the last ones, or none
    degrees: float | np.ndarray | None = None  # of Student's t; None takes the normal distribution
    ratio: str | None = None  # the name of the exponentiated estimates
    statistics: dict[str, Any] = field(default_factory=dict)  # for summary.json
    warnings: list[str] = field(default_factory=list)
    variances: np.ndarray | None = None  # of all terms, where the covariance lacks some

    @cached_property
    def table(self) -> pd.DataFrame:
        """For coefficients.csv."""
        special, degrees, variances = scipy.special, self.degrees, self.variances
        if variances is None:
            variances = np.diag(np.asarray(self.covariance))
        table = pd.DataFrame({"term": list(self.terms), "estimate": self.estimates})
        table["std_error"] = np.sqrt(np.where(variances >= 0, variances, np.nan))
        tail = -np.abs(table["estimate"] / table["std_error"])
        one_side = special.ndtr(tail) if degrees is None else special.stdtr(degrees, tail)
        table["p_value"] = np.maximum(2 * one_side, np.finfo(float).tiny)  # it is never truly 0
        quantile = special.ndtri(UPPER) if degrees is None else special.stdtrit(degrees, UPPER)
        table["low"] = table["estimate"] - quantile * table["std_error"]
        table["high"] = table["estimate"] + quantile * table["std_error"]
        return table if self.ratio is None else with_ratio(table, self.ratio)

    def report(self, title: str, shown_last: int = 0) -> dict[str, Any]:
        """The fields of a `Report`. The terminal has the first `shown_last` terms at the end."""
        files, terms = {"coefficients.csv": self.table}, self.table.set_index("term")
        if self.covariance is not None:
            covered = self.terms[len(self.terms) - len(self.covariance) :]
            files["covariance.csv"] = covariance_table(covered, self.covariance)
        if note := self.statistics.get("note"):
            title = f"{title}. {note}"
        result = {"coefficients": terms["estimate"], "std_errors": terms["std_error"]}
        return {
            "result": {name: values.to_dict() for name, values in result.items()} | self.statistics,
            "files": files,
            "shown": {title: self.printed().iloc[np.roll(np.arange(len(terms)), -shown_last)]},
            "warnings": self.warnings,
        }

    def printed(self) -> pd.DataFrame:
        """For the terminal. It has one interval, which is the ratio's where there is a ratio."""
        shown = self.table.drop(columns=["low", "high"] if self.ratio else [])
        return shown.assign(p_value=printed_p_values(shown["p_value"]))


def covariance_table(terms: Sequence[str], covariance: np.ndarray) -> pd.DataFrame:
    """For covariance.csv: a column `term`, and a row and a column for each term."""
    table = pd.DataFrame(covariance, columns=list(terms))
    table.insert(0, "term", list(terms), allow_duplicates=True)
    return table


def to_terms(schema: Schema) -> np.ndarray:
    """The matrix from encoded (slopes, intercept) to the user's (intercept, slopes)."""
    slopes, intercept, _ = schema.to_user_units()
    return np.vstack([intercept, np.diag(np.r_[slopes, 0])[:-1]])


def with_ratio(table: pd.DataFrame, name: str) -> pd.DataFrame:
    """The exponentials of `estimate`, `low` and `high`, side by side as the last columns."""
    sources = {name: "estimate", "ratio_low": "low", "ratio_high": "high"}
    ratios = {new: np.exp(table[old].clip(-700, 700)) for new, old in sources.items()}
    return table.drop(columns=list(sources), errors="ignore").assign(**ratios)


def printed_p_values(values: pd.Series) -> pd.Series:
    text = values.map("{:.3g}".format).mask(values < SMALLEST_PRINTED, f"<{SMALLEST_PRINTED:g}")
    return text.mask(values.isna(), "")
