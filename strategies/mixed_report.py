"""A fitted mixed model in the user's units: fixed effects, variances and the log-likelihood.

Intervals take Student's t with Satterthwaite's degrees of freedom. For an estimate of variance s²,
with g the gradient of log s² and H the deviance's Hessian, both by Λ:

    2 / degrees = Var log s² = 2/ν + 2 gᵀH⁻¹g
"""

from itertools import combinations

import numpy as np
import pandas as pd

from fedsim.base.arrays import Arrays
from fedsim.base.errors import listed
from fedsim.data.schema import Schema
from fedsim.method.federation import Federation
from fedsim.method.report import Report
from fedsim.stats.moments import pack

from .inference import IMPUTED, as_shown, by_term, coefficient_table, covariance_table, rows_used
from .mixed_design import all_terms, fixed_terms, random_terms
from .mixed_profile import Profile
from .mixed_steps import Steps

CONVERGED = 1e-6  # the deviance can fall by less than this
FEW_CLIENTS = 5


def report(
    federation: Federation, state: Arrays, parameters: np.ndarray, freedom: int, reml: bool
) -> Report:
    schema, steps = federation.schema, Steps(Profile.stored(state))
    fixed, covariance = _fixed_effects(schema, state, steps, parameters, freedom)
    terms, random = random_terms(schema), _random_covariance(schema, state)
    residual = float(state["variance"]) * schema.target_scale**2
    variances = dict(zip(terms, np.diag(random).tolist(), strict=True)) | {"residual": residual}
    covariances: dict[str, dict[str, float]] = {}
    for i, j in combinations(range(len(terms)), 2):
        covariances.setdefault(terms[i], {})[terms[j]] = float(random[i, j])

    rows = rows_used(federation)
    title = f"Fixed effects on {schema.target}, by {'REML' if reml else 'maximum likelihood'}"
    spread = pd.DataFrame({"term": list(variances), "variance": list(variances.values())})
    return Report(
        result={
            **by_term(fixed),
            "variances": variances,
            "covariances": covariances,
            "log_likelihood": log_likelihood(schema, state, freedom, reml),
            "singular": not steps.lengths.all(),
            "converged": bool(state["gain"] < CONVERGED),
            **rows,
        },
        files={"coefficients.csv": fixed, "covariance.csv": covariance},
        shown={
            f"{title}. {rows['note']}" if rows["note"] else title: as_shown(fixed),
            "Variances between clients, and of rows": spread.eval("std_dev = variance ** 0.5"),
        },
        warnings=_warnings(federation, state, steps, fixed, variances),
    )


def log_likelihood(schema: Schema, state: Arrays, freedom: int, reml: bool) -> float:
    """REML's value depends on the columns' units, so it is given for the user's."""
    change = _to_user_units(schema, state["to_u"][:, :-1])[state["kept"]] / schema.target_scale
    units = freedom * np.log(schema.target_scale) - reml * np.linalg.slogdet(change)[1]
    return float(-state["deviance"] / 2 - units)


def _to_user_units(schema: Schema, basis: np.ndarray) -> np.ndarray:
    """The matrix from effects of the basis's columns to effects of `all_terms`."""
    slopes, intercept, _ = schema.to_user_units()
    return np.vstack([intercept @ basis[:-1], slopes[:, None] * basis[:-2]])


def _fixed_effects(
    schema: Schema, state: Arrays, steps: Steps, parameters: np.ndarray, freedom: int
) -> tuple[pd.DataFrame, pd.DataFrame]:
    change = _to_user_units(schema, state["to_u"][:, :-1])
    estimates = schema.coefficients(parameters[None])[0]
    change[~state["kept"]] = estimates[~state["kept"]] = np.nan
    terms = fixed_terms(schema)
    is_fixed = np.isin(all_terms(schema), terms)
    change, estimates = change[is_fixed], estimates[is_fixed]

    covariance = change @ state["covariance"] @ change.T
    by_psi = np.vecdot(change @ state["covariance_gradient"], change) / np.diag(covariance)
    gradients = (steps.jacobian @ by_psi).T
    degrees = 1 / (1 / freedom + np.vecdot(gradients, steps.solve(gradients)))
    table = coefficient_table(terms, estimates, covariance, degrees)
    return table.assign(degrees_of_freedom=degrees), covariance_table(terms, covariance)


def _random_covariance(schema: Schema, state: Arrays) -> np.ndarray:
    chosen = [all_terms(schema).index(term) for term in random_terms(schema)]
    factor = _to_user_units(schema, state["to_z"])[chosen] @ state["factor"]
    return state["variance"] * factor @ factor.T


def _undetermined(steps: Steps) -> bool:
    """Whether some change to Ψ leaves the deviance as it is."""
    outer = steps.axes.T[:, None, :, None] * steps.axes.T[None, :, None, :]
    changes = pack(outer + outer.mT)[np.triu_indices(len(outer))]
    return bool(np.abs(np.linalg.eigvalsh(changes @ steps.at.hessian @ changes.T)).min() < 1e-7)


def _warnings(
    federation: Federation,
    state: Arrays,
    steps: Steps,
    fixed: pd.DataFrame,
    variances: dict[str, float],
) -> list[str]:
    warnings = []
    if len(blank := fixed["term"][fixed["estimate"].isna()]):
        warnings.append(
            "These columns are constant, or collinear with earlier ones, so they are left out and "
            f"have no estimate: {listed(blank, 10)}."
        )
    if _undetermined(steps):
        warnings.append(
            "These rows don't determine the variances: others would fit as well. Leave out any "
            "column that names the clients, and any random slope of a column that is constant "
            "within each client."
        )
    elif zero := [term for term, variance in variances.items() if variance == 0]:
        warnings.append(
            f"The variance between clients is estimated as zero for: {listed(zero)}. That is a "
            "valid answer: the clients differ no more than chance would make them."
        )
    elif not steps.lengths.all():
        warnings.append(
            "The fit is singular: some combination of the random terms has a variance of zero, as "
            "with a correlation of ±1. That is a valid answer, but fewer random terms may do."
        )
    if federation.population < FEW_CLIENTS:
        warnings.append(
            f"{federation.population} clients say little about the variance between clients. "
            "Compare with strategy=glm strategy.site_intercepts=true."
        )
    if federation.imputed:
        warnings.append(IMPUTED)
    if not state["gain"] < CONVERGED:
        warnings.append(
            "The fit had not converged. Raise rounds if they ran out. Otherwise, check that the "
            "target varies within clients, beyond what the random terms explain."
        )
    return warnings
