"""A fitted GLM as a statistician expects it: estimates and standard errors in the user's units."""

import numpy as np
import pandas as pd
from scipy import special

from fedsim.base.errors import listed
from fedsim.method.federation import Federation
from fedsim.method.report import Report
from fedsim.stats.roots import BEYOND_PRECISION, involved

from .glm_newton import NewtonSystem


def report(
    point: np.ndarray, system: NewtonSystem, null: np.ndarray, separated: int, converged: bool
) -> Report:
    federation, reply, schema = system.federation, system.reply, system.federation.schema
    slopes, intercepts = np.split(point, [schema.inputs])
    logistic, by_site = schema.classes is not None, bool(reply.rows)
    rows = {part: int(sizes.sum()) for part, sizes in federation.sizes.items()}
    used = rows.pop("train")
    freedom = used - system.rank - len(intercepts)
    dispersion = 1.0 if logistic else reply["deviance"] / freedom if freedom > 0 else np.nan

    to_slopes, to_intercept, offset = schema.to_user_units()
    from_slopes, from_own = to_intercept[:-1], to_intercept[-1]
    # An intercept errs by its own noise, and by the slopes' errors over the distance to zero.
    lever = from_slopes - from_own * system.means
    variances = np.r_[
        from_own**2 / system.own_curvature + np.square(lever @ system.factor).sum(axis=1),
        to_slopes**2 * np.square(system.factor).sum(axis=1),
    ]
    tangled = involved(null)
    # An intercept is the prediction at zero, which collinear columns may leave open too.
    drift = np.linalg.norm(lever @ np.linalg.qr(null).Q, axis=1)
    open_intercepts = drift > 1e-5 * max(from_own, np.abs(lever[:, tangled]).max(initial=0))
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
    left_out = _left_out(used, rows)
    if left_out:
        title = f"{title}. {left_out}"
    by_term = table.set_index("term")
    return Report(
        result={
            "coefficients": by_term["estimate"].to_dict(),
            "std_errors": by_term["std_error"].to_dict(),
            "deviance": reply["deviance"] * schema.target_scale**2,
            "degrees_of_freedom": freedom,
            "converged": converged,
            "rows_used": used,
            "rows_left_out": sum(rows.values()),
            "note": left_out,
        },
        files={"coefficients.csv": table},
        shown={title: pd.concat([table[len(names) :], table[: len(names)]]) if by_site else table},
        warnings=_warnings(federation, separated, tangled, converged),
    )


def _left_out(used: int, held: dict[str, int]) -> str | None:
    held = {part: rows for part, rows in held.items() if rows}
    if not held:
        return None
    counts = " and ".join(f"{rows:,} {part} rows" for part, rows in held.items())
    keys = " ".join(f"data.{part}_fraction=0" for part in held)
    note = f"Fitted on {used:,} of {used + sum(held.values()):,} rows: {counts} were left out. "
    note += f"To use them all, set {keys}"
    if "test" in held:
        note += ", and put any rows of data.test_path in data.path"
    return f"{note}."


def _warnings(
    federation: Federation, separated: int, tangled: np.ndarray, converged: bool
) -> list[str]:
    warnings = []
    if tangled.any():
        names = listed(np.array(federation.schema.terms)[tangled], 10)
        warnings.append(
            "These columns are constant, or collinear with each other or with the intercepts, so "
            f"they get no standard error: {names}. {BEYOND_PRECISION}"
        )
    if separated:
        rows = "1 row is" if separated == 1 else f"{separated:,} rows are"
        warnings.append(
            f"{rows} fitted with certainty: a column or a site separates the classes. Estimates "
            "with huge standard errors are really infinite. Merge rare levels, or leave out what "
            "separates them."
        )
    if federation.imputed:
        warnings.append(
            "Missing cells were filled with means, which the standard errors don't allow for. "
            "Compare with data.missing=drop."
        )
    if not converged:
        warnings.append("Newton's method had not converged. Raise rounds.")
    return warnings
