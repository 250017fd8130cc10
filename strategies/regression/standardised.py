"""Standardised means: the mean prediction with everyone given one level, and their differences.

Their errors come from the summed gradient by the delta method, for the people in the study.
"""

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError, listed, suggest
from fedsim.data.schema import Schema
from fedsim.method.federation import Federation
from fedsim.protocol.messages import Reply, Request
from fedsim.stats.fit import Fit
from fedsim.stats.likelihood import Likelihood

MOST_LEVELS = 50


def check(federation: Federation, name: str) -> None:
    schema, formula = federation.schema, federation.formula
    if name not in schema.columns:
        raise InputError(
            f"strategy.standardise: no term is {name}. {suggest(name, schema.columns)}"
        )
    if schema.columns[name] is None and not _is_flag(schema, name):
        raise InputError(
            f"strategy.standardise needs categories, or 0 and 1, but {name} is another number. "
            f"Make it factor({name}), or divide it with cut()."
        )
    if len(schema.columns[name] or ()) > MOST_LEVELS:
        raise InputError(f"strategy.standardise takes up to {MOST_LEVELS} levels. Merge some.")
    used = [*formula.variables, *formula.offsets] if formula else []
    own = {column for each in used if each.name == name for column in each.columns}
    if others := [each.name for each in used if each.name != name and own & {*each.columns}]:
        raise InputError(
            f"strategy.standardise can't set {name} while {listed(others)} stays as it is. Write "
            "a product with : or *, or leave that term out."
        )


def _is_flag(schema: Schema, name: str) -> bool:
    """Whether it has the variance that its mean would give a column of 0 and 1."""
    if name not in schema.terms:
        return False
    mean, deviation = (each[schema.terms.index(name)] for each in (schema.fill, schema.scale))
    return bool(np.isclose(deviation**2, mean * (1 - mean), rtol=1e-9, atol=0))


def means(
    federation: Federation, name: str, request: Request, fit: Fit, model: Likelihood, units: Schema
) -> pd.DataFrame:
    """For standardised.csv. `request` has the fitted point, and `units` are those of η."""
    reply = federation.ask(request)
    values = reply["means"] / reply["weight"] * units.target_scale + units.target_center
    gradients = _by_terms(reply, model, units) / reply["weight"] * units.target_scale
    # Where a term of the column is left out, its rows say nothing of some of these predictions.
    wholes = dict(zip(units.terms, units.whole_terms, strict=True))
    is_own = np.array([name in f"{wholes.get(term)}".split(":") for term in fit.terms])
    if (is_own & np.isnan(fit.estimates)).any():
        fit.warnings.append(f"A term of {name} has no estimate, so it has no standardised means.")
        values, gradients = values * np.nan, gradients * np.nan
    gradients[..., np.isnan(fit.estimates)] = 0

    levels = [f"{name}={level}" for level in units.columns[name] or ("0", "1")]
    names = [*levels, *(f"{level} - {levels[0]}" for level in levels[1:])]
    values, gradients = (np.concatenate([each, each[1:] - each[0]]) for each in (values, gradients))
    tables = []
    for place in range(values.shape[1]):
        by_name = dict(zip(names, gradients[:, place], strict=True))
        tables.append(table := fit.combined(by_name, values[:, place]).table)
        table.loc[: len(levels) - 1, "p_value"] = np.nan  # nobody asks whether a mean is 0
        if values.shape[1] > 1:
            table.insert(0, "class", (units.classes or [])[place])
    return pd.concat(tables, ignore_index=True)


def _by_terms(reply: Reply, model: Likelihood, units: Schema) -> np.ndarray:
    """The gradients for each level and class, by the fit's terms in the user's units."""
    if not model.by_row:
        return reply["gradient"] @ np.linalg.inv(model.layout(units).change)
    to_slopes, to_intercept, _ = units.to_user_units()
    own = reply["own_gradient"].T[:, None] / to_intercept[-1]
    slopes = (reply["gradient"] - own.sum(-1, keepdims=True) * to_intercept[:-1]) / to_slopes
    return np.concatenate([own, slopes], -1) if units.has_intercept else slopes
