"""Each group's coefficients in the user's units, with their errors and intervals."""

from collections.abc import Iterator

import numpy as np

from fedsim.base.errors import listed
from fedsim.method.report import Report

from .fedem_information import MOST_PARAMETERS, Information
from .fedem_intercepts import TypicalRow
from .fedem_settings import EmSettings
from .fedem_starts import Fits
from .inference import coefficient_table, covariance_table, to_terms

BOUNDLESS = 30.0  # a standard error in η, for a standard deviation of a column


def report(
    method: EmSettings, fit: Fits, order: np.ndarray, means: TypicalRow, tangled: np.ndarray
) -> Report:
    """`order` lists the fit's components as they are numbered for the user. `tangled` marks the
    columns that are collinear in all the rows, which have a warning already."""
    schema, terms = method.response.units, ["intercept", *method.federation.schema.terms]
    numbers = np.repeat(np.arange(1, len(order) + 1), len(terms))
    labels = np.array([f"{t}[{k}]" for t, k in zip(terms * len(order), numbers, strict=True)])
    if Information.affordable(fit):
        information = Information.of(method, fit)
        change = to_terms(schema)
        covariance = information.covariance(change)[order][:, :, order].reshape(len(labels), -1)
        variances = np.diag(covariance)
        files = {"covariance.csv": covariance_table(list(labels), covariance)}
        at_means = np.diag(information.covariance(means.to_intercept[None])[:, 0, :, 0])[order]
        sizes = np.tile(np.linalg.norm(change, axis=1), len(order))
        errors, warned = np.sqrt(variances) / sizes, np.tile([tangled.any(), *tangled], len(order))
        warnings = list(_warnings(method, information, labels, errors, warned))
    else:
        variances, at_means, files = np.full(len(labels), np.nan), np.full(len(order), np.nan), {}
        warnings = [
            f"There are no standard errors for more than {MOST_PARAMETERS:,} parameters. Use fewer "
            "columns or components."
        ]
    estimates = schema.coefficients(fit.theta[0, order]).ravel()
    ratio = method.response.family.ratio
    table = coefficient_table(terms * len(order), estimates, variances, ratio=ratio)
    table.insert(0, "component", numbers)
    intercepts = coefficient_table(
        terms[:1] * len(order), means.intercepts(fit.theta[0, order]), at_means, ratio=ratio
    )

    title = f"Each group's regression of {schema.target}"
    if schema.classes is not None and method.response.is_usual:
        title = f"Each group's log-odds that {schema.target} is {schema.classes[1]}"
    elif not method.gaussian:
        title = f"Each group's log of the mean of {schema.target}"
    shown = means.shown(title, table, intercepts)
    return Report(files={"coefficients.csv": table} | files, shown=shown, warnings=warnings)


def _warnings(
    method: EmSettings,
    information: Information,
    labels: np.ndarray,
    errors: np.ndarray,
    warned: np.ndarray,
) -> Iterator[str]:
    """`errors` are in the encoded columns' units."""
    blank = listed(labels[np.isnan(errors)], 10)
    if blank and not (information.curved.all() and information.filled.all()):
        yield (
            f"The likelihood is flat or not at a peak, so these get no standard error: {blank}. "
            "Groups that are empty or alike do that. Use fewer components."
        )
    elif np.isnan(errors[~warned]).any():
        yield (
            "These columns are constant or collinear within their group, so they get no standard "
            f"error: {blank}."
        )
    if not method.gaussian and np.any(errors > BOUNDLESS):
        yield (
            f"These have huge standard errors: {listed(labels[errors > BOUNDLESS], 10)}. If a "
            "group's target never varies, or a column separates it, they are really infinite. "
            "Use fewer components or columns."
        )
