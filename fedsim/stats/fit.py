"""A fitted regression: Wald's tests and 95% intervals, in files, the summary and the terminal."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import scipy  # it loads `special` on first use

from fedsim.base.errors import InputError, listed
from fedsim.data.schema import Schema

UPPER = 0.975
SMALLEST_PRINTED = 0.0001
TABLES = {  # the files that may go with a fit, and their titles
    "tests.csv": "Tests of whole terms",
    "proportional_hazards.csv": "Test of proportional hazards",
    "likelihood_ratio.csv": "Likelihood-ratio test against a smaller model, on the same rows",
    "contrasts.csv": "Contrasts",
    "standardised.csv": "Standardised means, with everyone given each level in turn",
    "balance.csv": "Standardised differences between the treated and the others",
    "heterogeneity.csv": "Heterogeneity between the sites",
}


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
    classes: Sequence[str] | None = None  # of each term, in a model with an equation for each
    further: int = 0  # so many of the last terms are no coefficients, and have no ratio
    title: str = ""
    shown_last: int = 0  # the terminal has so many of the first terms at the end
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)  # more files, of those in TABLES

    @property
    def labels(self) -> list[str]:
        """They tell all the terms apart."""
        if self.classes is None:
            return list(self.terms)
        return [f"{term}[{name}]" for term, name in zip(self.terms, self.classes, strict=True)]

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
        if self.classes is not None:
            table.insert(0, "class", list(self.classes))
        if self.ratio is None:
            return table
        table = with_ratio(table, self.ratio)
        table.iloc[len(table) - self.further :, -3:] = np.nan
        return table

    def tests(self, wholes: Mapping[str, str]) -> pd.DataFrame:
        """For tests.csv: that all the columns of a term have no effect. `wholes` names each's."""
        covariance, is_known = self._covered
        names = np.array([wholes.get(term, "") for term in self.terms])
        names[len(names) - self.further :] = ""
        found = {}
        for name in filter(None, dict.fromkeys(names[is_known])):
            chosen = is_known & (names == name)
            errors = np.sqrt(np.diag(covariance)[chosen])
            matrix = covariance[np.ix_(chosen, chosen)] / np.outer(errors, errors)
            z = self.estimates[chosen] / errors
            is_regular = np.linalg.eigvalsh(matrix)[0] > 1e-12  # not with very few clusters
            wald = z @ np.linalg.solve(matrix, z) if is_regular else np.nan
            found[name] = wald, len(z), self._degrees_of(chosen)
        return chi_square_tests(found)

    def combined(self, weights: Mapping[str, np.ndarray], at: np.ndarray | None = None) -> "Fit":
        """Weighted sums of the estimates, by name; or values `at` which those are the gradients."""
        (covariance, is_known), matrix = self._covered, np.array([*weights.values()])
        values = matrix @ np.nan_to_num(self.estimates) if at is None else at
        variances = np.vecdot(matrix @ covariance, matrix)
        variances[matrix[:, ~is_known].any(axis=1)] = np.nan
        degrees = None if self.degrees is None else np.array([*map(self._degrees_of, matrix != 0)])
        ratio = self.ratio if at is None else None
        return Fit(list(weights), values, None, degrees, ratio, variances=variances)

    def contrasts(self, texts: Sequence[str]) -> pd.DataFrame:
        """Each is a sum of terms, as in `stage=III - stage=II` or `10 * age`."""
        return self.combined({text: self._weights(text) for text in texts}).table

    def _weights(self, text: str) -> np.ndarray:
        labels, weights, rest = self.labels, np.zeros(len(self.terms)), text.strip()
        names = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
        part = re.compile(rf"([-+]?)\s*(?:(\d*\.?\d+)\s*\*\s*)?({names})\s*(?=[-+]|$)")
        while match := part.match(rest):
            weights[labels.index(match[3])] += float(match[1] + (match[2] or "1"))
            rest = rest[match.end() :]
        if rest or not weights.any():
            raise InputError(
                f"The contrast can't be read from {rest or text!r} on. Add or subtract terms, as "
                f"in 'stage=III - stage=II' or '10 * age'. The terms are {listed(labels, 30)}."
            )
        if len(blank := np.array(labels)[(weights != 0) & ~self._covered[1]]):
            raise InputError(f"The contrast needs {listed(blank)}, which has no error in this fit.")
        return weights

    @cached_property
    def _covered(self) -> tuple[np.ndarray, np.ndarray]:
        """The covariance of all terms, with 0 for those whose own is unknown, and the others."""
        given = np.zeros((0, 0)) if self.covariance is None else self.covariance
        whole = np.pad(np.nan_to_num(given), (len(self.terms) - len(given), 0))
        return whole, np.diag(whole) > 0

    def _degrees_of(self, chosen: np.ndarray) -> float:
        if self.degrees is None:
            return np.inf
        return float(np.min(np.broadcast_to(self.degrees, len(chosen))[chosen], initial=1e12))

    def report(self) -> dict[str, Any]:
        """The fields of a `Report`."""
        files, terms = {"coefficients.csv": self.table}, self.table.set_axis(self.labels)
        if self.covariance is not None:
            covered = self.labels[len(self.terms) - len(self.covariance) :]
            files["covariance.csv"] = covariance_table(covered, self.covariance)
        title = ". ".join(filter(None, [self.title, self.statistics.get("note")]))
        shown = {title: printed(self.table).iloc[np.roll(np.arange(len(terms)), -self.shown_last)]}
        for name, table in self.tables.items():
            if name != "tests.csv" or (table["degrees"] > 1).any():  # or it repeats the p-values
                shown[TABLES[name]] = printed(table)
        result = {"coefficients": terms["estimate"], "std_errors": terms["std_error"]}
        return {
            "result": {name: values.to_dict() for name, values in result.items()} | self.statistics,
            "files": files | self.tables,
            "shown": shown,
            "warnings": self.warnings,
        }


def stored_fit(table: pd.DataFrame, covariance: pd.DataFrame, summary: dict[str, Any]) -> Fit:
    """From coefficients.csv, covariance.csv and summary.json."""
    result, degrees = summary["result"], None
    if "degrees_of_freedom" in table:
        degrees = table["degrees_of_freedom"].to_numpy()
    elif result.get("errors") == "cluster":
        degrees = summary["clients"] - 1
    elif result.get("family") in ("gaussian", "quasipoisson") and not summary["privacy"]:
        degrees = result["people"] - 1 if "people" in result else result["degrees_of_freedom"]
    ratio = next((name for name in table if name.endswith("_ratio")), None)
    matrix = covariance.iloc[:, 1:].to_numpy(np.float64)
    terms, classes = table["term"].tolist(), table["class"].tolist() if "class" in table else None
    return Fit(terms, table["estimate"].to_numpy(), matrix, degrees, ratio, classes=classes)


def chi_square_tests(tests: Mapping[str, tuple[float, float, float]]) -> pd.DataFrame:
    """By name: the statistic, its degrees of freedom, and those of its variance for an F test."""
    statistic, degrees, of_variance = np.reshape([*tests.values()], (-1, 3)).T
    with np.errstate(all="ignore"):
        by_f = scipy.special.fdtrc(degrees, of_variance, statistic / degrees)
    p = np.where(np.isinf(of_variance), scipy.special.chdtrc(degrees, statistic), by_f)
    table = {"term": list(tests), "chi_square": statistic, "degrees": degrees.astype(np.int64)}
    return pd.DataFrame(table | {"p_value": np.maximum(p, np.finfo(float).tiny)})


def printed(table: pd.DataFrame) -> pd.DataFrame:
    """For people. It has one interval, which is the ratio's where there is a ratio."""
    shown = table.drop(columns=[name for name in table if f"ratio_{name}" in table])
    if {"estimate", "std_error"} <= {*shown}:  # rounding leaves such as -8.5e-14 for a true zero
        shown["estimate"] *= ~(shown["estimate"].abs() < 1e-9 * shown["std_error"])
    p_values = [name for name in shown if name.endswith("p_value")]
    return shown.assign(**{name: _printed_p_values(shown[name]) for name in p_values})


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


def _printed_p_values(values: pd.Series) -> pd.Series:
    text = values.map("{:.3g}".format).mask(values < SMALLEST_PRINTED, f"<{SMALLEST_PRINTED:g}")
    return text.mask(values.isna(), "")
