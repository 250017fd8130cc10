"""A private regression's tables, in the layout of the plain one's."""

import numpy as np

from fedsim.method.federation import Federation
from fedsim.method.report import Report
from fedsim.stats.response import Response

from .glm_report import title_of
from .inference import (
    as_shown,
    by_term,
    coefficient_table,
    covariance_table,
    rows_used,
    to_terms,
)

HIDDEN = (
    "the noise hides some combination of the terms, and the estimates may be far off. Use fewer "
    "terms, tighter bounds, more rows or a larger privacy.epsilon, and leave out rare levels and "
    "collinear columns."
)
UNSETTLED = (
    "the fit had not settled in its fixed number of steps. That happens where the noise is large, "
    "one class is very rare, or the terms nearly separate the classes. Use fewer terms, more rows "
    "or a larger privacy.epsilon."
)


def private_report(
    federation: Federation,
    response: Response,
    parameters: np.ndarray,
    covariance: np.ndarray,
    *,
    clear: bool,
    converged: bool,
) -> Report:
    """`covariance` is that of the model's parameters."""
    schema = federation.schema
    kept = slice(0 if schema.has_intercept else 1, None)
    terms = ["intercept", *schema.terms][kept]
    matrix = to_terms(schema)[kept]
    covariance, warnings = matrix @ covariance @ matrix.T, []
    if not (clear and converged):
        covariance[:] = np.nan
        warnings.append(f"There are no intervals, as {UNSETTLED if clear else HIDDEN}")
    estimates = schema.coefficients(parameters[None])[0, kept]
    table = coefficient_table(terms, estimates, covariance, ratio=response.family.ratio)
    rows = rows_used(federation)
    title = f"{title_of(response)}, of complete rows, with errors that allow for the noise"
    return Report(
        result={
            "family": response.family.name,
            "errors": "model",
            **by_term(table),
            "converged": converged,
            "intervals_withheld": bool(warnings),
            **rows,
        },
        files={"coefficients.csv": table, "covariance.csv": covariance_table(terms, covariance)},
        shown={f"{title}. {rows['note']}" if rows["note"] else title: as_shown(table)},
        warnings=warnings,
    )
