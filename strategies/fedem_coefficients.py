"""Each group's coefficients in the user's units, with their errors and intervals."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from fedsim.base.errors import listed
from fedsim.method.report import Report

from .fedem_errors import FEWEST_CLIENTS, slices, widened_root
from .fedem_information import MOST_PARAMETERS, Information
from .fedem_intercepts import TypicalRow
from .fedem_settings import EmSettings
from .fedem_starts import Fits
from .inference import as_shown, coefficient_table, covariance_table, to_terms

BOUNDLESS = 30.0  # a standard error in η, for a standard deviation of a column


@dataclass
class Errors:
    """For each group, of its terms and then of its intercept at the columns' means."""

    variances: np.ndarray
    degrees: np.ndarray | None = None  # of Student's t
    files: dict[str, pd.DataFrame] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # why some are left out
    warnings: list[str] = field(default_factory=list)


def report(
    method: EmSettings,
    fit: Fits,
    order: np.ndarray,
    means: TypicalRow,
    tangled: np.ndarray,
    converged: bool,
) -> Report:
    """`order` lists the fit's components as they are numbered for the user. `tangled` marks the
    columns that are collinear in all the rows, which have a warning already."""
    schema, theta = method.response.units, fit.theta[0, order]
    terms = ["intercept", *schema.terms, "intercept"]
    if obstacle := _obstacle(method, fit, converged):
        errors = Errors(np.full(len(order) * len(terms), np.nan), notes=[obstacle])
    else:
        errors = _errors(method, fit, order, means, tangled)
    estimates = np.column_stack([schema.coefficients(theta), means.intercepts(theta)]).ravel()
    ratio = method.response.family.ratio
    both = coefficient_table(terms * len(order), estimates, errors.variances, errors.degrees, ratio)
    both.insert(0, "component", np.repeat(np.arange(1, len(order) + 1), len(terms)))
    at_means = both.index % len(terms) == len(terms) - 1

    title = f"Each group's regression of {schema.target}"
    if schema.classes is not None and method.response.is_usual:
        title = f"Each group's log-odds that {schema.target} is {schema.classes[1]}"
    elif not method.gaussian:
        title = f"Each group's log of the mean of {schema.target}"
    printed = as_shown(both)
    if both["std_error"].isna().all():
        printed = printed.filter(["component", "term", "estimate", ratio])
    note = " ".join(errors.notes)
    return Report(
        result={"errors": method.errors or "model", "note": note or None},
        files={"coefficients.csv": both[~at_means].reset_index(drop=True)} | errors.files,
        shown=means.shown(title, printed[~at_means], printed[at_means], note),
        warnings=errors.warnings,
    )


def _obstacle(method: EmSettings, fit: Fits, converged: bool) -> str | None:
    if not converged:
        return "There are no standard errors, as the fit has not converged."
    if method.federation.imputed:
        return (
            "There are no standard errors, as missing cells were filled with means. "
            "data.missing=drop fits the complete rows instead."
        )
    if not Information.affordable(fit):
        return (
            f"There are no standard errors for more than {MOST_PARAMETERS:,} parameters. Use fewer "
            "columns or components."
        )
    return None


def _errors(
    method: EmSettings, fit: Fits, order: np.ndarray, means: TypicalRow, tangled: np.ndarray
) -> Errors:
    schema = method.response.units
    change = np.vstack([to_terms(schema), means.to_intercept])
    terms, numbers = ["intercept", *schema.terms], np.arange(1, len(order) + 1)
    labels = np.array([f"{term}[{number}]" for number in numbers for term in terms])
    in_files = np.tile(np.arange(len(change)) < len(terms), len(order))

    information = Information.of(method, fit, change)
    by_client = method.errors == "cluster" and method.federation.population > 1
    root = widened_root(information) if by_client else information.root
    covariance = information.covariance(change, root)[order][:, :, order].reshape(len(in_files), -1)
    sizes = np.tile(np.linalg.norm(change, axis=1), len(order))
    encoded = (np.sqrt(np.diag(covariance)) / sizes)[in_files]
    warned = np.tile([tangled.any(), *tangled], len(order))
    warnings = list(_warnings(method, information, labels, encoded, warned))

    degrees, notes = None, []
    if by_client:
        clients, sliced = information.clients[order].ravel(), slices(information)[order]
        in_slice, lone = np.repeat(sliced, len(change)), clients < FEWEST_CLIENTS
        if sliced.any():
            notes.append(
                f"Groups {listed(numbers[sliced], 10)} get no standard errors: they may be only "
                "slices of one spread of clients, which another sample would cut elsewhere. "
                "strategy=mixed models such a spread."
            )
        if len(named := labels[(lone & ~in_slice)[in_files] & ~np.isnan(encoded)]):
            notes.append(f"These rest on one client, and get no standard error: {listed(named)}.")
        covariance[in_slice | lone] = covariance[:, in_slice | lone] = np.nan
        degrees = np.maximum(clients, FEWEST_CLIENTS) - 1
    table = covariance_table(list(labels), covariance[np.ix_(in_files, in_files)])
    return Errors(np.diag(covariance), degrees, {"covariance.csv": table}, notes, warnings)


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
