"""A fitted GLM as a statistician expects it: estimates and standard errors in the user's units."""

import numpy as np
import pandas as pd
from scipy import special

from fedsim.errors import listed
from fedsim.federation import Federation
from fedsim.messages import Reply
from fedsim.models.moments import collinear, rank
from fedsim.strategy import Report

from .glm_newton import NewtonSystem


def report(federation: Federation, point: np.ndarray, reply: Reply, converged: bool) -> Report:
    schema, system = federation.schema, NewtonSystem(reply)
    slopes, intercepts = np.split(point, [schema.inputs])
    logistic, by_site = schema.classes is not None, bool(reply.rows)
    freedom = int(federation.sizes["train"].sum() - rank(system.curvature) - len(intercepts))
    dispersion = 1.0 if logistic else reply["deviance"] / freedom if freedom > 0 else np.nan

    to_slopes, to_intercept, offset = schema.to_user_units()
    from_slopes, from_own = to_intercept[:-1], to_intercept[-1]
    # An intercept errs by its own noise, and by the slopes' errors over the distance to zero.
    lever = from_slopes - from_own * system.means
    variances = np.r_[
        from_own**2 / system.own_curvature + ((lever @ system.covariance) * lever).sum(axis=1),
        to_slopes**2 * np.diag(system.covariance),
    ]
    tangled = collinear(system.curvature)
    # An intercept is the prediction at zero, which collinear columns may leave open too.
    reachable = (system.curvature @ system.covariance @ lever.T).T
    open_intercepts = ~np.isclose(reachable, lever, atol=1e-5 * np.abs(lever).max(initial=1)).all(
        axis=1
    )
    variances[np.r_[open_intercepts, tangled]] = np.nan

    names = (
        [f"intercept[{n}]" for n in federation.names[: len(intercepts)]]
        if by_site
        else ["intercept"]
    )
    table = pd.DataFrame(
        {
            "term": [*names, *schema.terms],
            "estimate": np.r_[
                from_own * intercepts + from_slopes @ slopes + offset, to_slopes * slopes
            ],
            "std_error": np.sqrt(dispersion * variances),
        }
    )
    tail = -np.abs(table["estimate"] / table["std_error"])
    table["p_value"] = 2 * (special.ndtr(tail) if logistic else special.stdtr(freedom, tail))
    if logistic:
        table["odds_ratio"] = np.exp(table["estimate"].clip(-700, 700))

    title = f"Regression of {schema.target}"
    if schema.classes is not None:
        title = f"Log-odds that {schema.target} is {schema.classes[1]}, not {schema.classes[0]}"
    by_term = table.set_index("term")
    return Report(
        result={
            "coefficients": by_term["estimate"].to_dict(),
            "std_errors": by_term["std_error"].to_dict(),
            "deviance": reply["deviance"] * schema.target_scale**2,
            "degrees_of_freedom": freedom,
            "converged": converged,
        },
        files={"coefficients.csv": table},
        shown={title: pd.concat([table[len(names) :], table[: len(names)]]) if by_site else table},
        warnings=_warnings(federation, reply, tangled, converged),
    )


def _warnings(
    federation: Federation, reply: Reply, tangled: np.ndarray, converged: bool
) -> list[str]:
    warnings = []
    if tangled.any():
        warnings.append(
            "These columns are constant, or collinear with each other or with the intercepts, so "
            f"they get no standard error: {listed(np.array(federation.schema.terms)[tangled], 10)}."
        )
    if reply["certain"]:
        warnings.append(
            f"{reply['certain']:,.0f} rows are fitted with certainty: a column or a site separates "
            "the classes. Estimates with huge standard errors are really infinite."
        )
    if federation.imputed:
        warnings.append(
            "Missing cells were filled with means, which the standard errors don't allow for. "
            "Compare with data.missing=drop."
        )
    if not converged:
        warnings.append("Newton's method had not converged. Raise rounds.")
    return warnings
