"""A linear mixed model, grouped by client: the fit to the pooled training rows.

    y_j = X_j β + Z_j b_j + ε_j,      b_j ~ N(0, σ²ΛΛᵀ),      ε_j ~ N(0, σ²I)

β and σ² follow from Λ, so only Λ is searched for. A round asks about several Λ, and keeps the
best. The sums give its exact gradient and Hessian too, from which the next round's are made.
"""

from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Self

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed
from fedsim.data.schema import Schema
from fedsim.method.federation import Federation
from fedsim.protocol.messages import Reply, Request
from fedsim.stats.fit import Fit
from fedsim.stats.moments import pack
from fedsim.stats.roots import Aliased

from .inference import Regression
from .mixed_search import Profile, Steps, deviance, profile
from .newton import IMPUTED, rows_used

# -- The columns of a mixed model, as combinations of the encoded ones, a column of ones, and y.
#
# The fit doesn't depend on which combinations span X and Z. Orthonormal ones keep its digits, and
# make one set of starts suit all data.


def all_terms(schema: Schema) -> list[str]:
    return ["intercept", *schema.terms]


def fixed_terms(schema: Schema) -> list[str]:
    return all_terms(schema)[0 if schema.has_intercept else 1 : schema.fixed_inputs + 1]


def random_terms(schema: Schema) -> list[str]:
    return schema.random_terms or ["intercept"]


def are_correlated(federation: Federation) -> bool:
    formula = federation.formula
    return not (formula and formula.random) or formula.random.is_correlated


def check_uncorrelated(federation: Federation) -> None:
    """lme4 keeps the columns of one term correlated, which is seldom what || is meant to say."""
    if are_correlated(federation):
        return
    assert federation.formula and federation.formula.random
    for each in (each for term in federation.formula.random.products for each in term):
        if federation.schema.columns.get(each.name) or len(each.names) > 1:
            raise InputError(
                f"data.formula: || takes terms that are one number each, and {each.name} isn't. "
                "Use a single |, or write a level as a number, as in as.numeric(arm == 'new')."
            )


def design(federation: Federation, moments: np.ndarray, without: np.ndarray | None) -> Arrays:
    """`to_z` and `to_u`; `start`, the least-squares fit, which U's y is the residual of; and
    `kept`, the terms that aren't collinear with earlier ones."""
    schema, moments = federation.schema, moments / moments[-2, -2]
    columns = np.eye(len(moments))[:, np.r_[schema.inputs, : schema.inputs]]  # as `all_terms`
    is_fixed = np.isin(all_terms(schema), fixed_terms(schema))
    if without is not None:
        is_fixed[1:] &= ~without
    to_x, kept = _orthonormal(columns * is_fixed, moments)
    start = to_x @ (to_x.T @ moments[:, -1])
    residual = np.eye(len(moments))[-1] - start
    if residual @ moments @ residual <= 1e-14 * moments[-1, -1]:
        raise InputError(
            f"The columns give {schema.target} exactly, which leaves no variance to divide between "
            "clients and rows. Leave out any column that is made from it, or use strategy=glm."
        )

    random, is_correlated = random_terms(schema), are_correlated(federation)
    if not ("intercept" in random and is_correlated):  # then a slope turns about the user's zero
        columns[-2, 1:] = -schema.to_user_units()[1][:-1] / schema.target_scale
    own = columns[:, [all_terms(schema).index(term) for term in random]]
    to_z, apart = _orthonormal(own, moments)
    if not apart.all():
        raise InputError(
            "These random terms are constant, or collinear with the others: "
            f"{listed(np.array(random)[~apart])}. Put fewer terms before the bar."
        )
    if not is_correlated:  # combinations of them would be
        to_z = own / np.sqrt(np.diag(own.T @ moments @ own))
    to_u = np.column_stack([to_x, residual])
    return {"to_z": to_z, "to_u": to_u, "start": start[:-1], "kept": kept}


def _orthonormal(columns: np.ndarray, moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """By Gram–Schmidt. Also gives which columns add something to those before them."""
    kept = ~Aliased.among(columns.T @ moments @ columns, 1e-20)
    basis = np.zeros_like(columns[:, kept])
    for number, rest in enumerate(columns.T[kept]):
        for _ in range(2):  # the second pass takes out the rounding of the first
            rest = rest - basis @ (moments @ rest @ basis)
        basis[:, number] = rest / np.sqrt(rest @ moments @ rest)
    return basis, kept


# -- A fitted mixed model in the user's units: fixed effects, variances and the log-likelihood.
#
# Intervals take Student's t with Satterthwaite's degrees of freedom. For an estimate of variance
# s², with g the gradient of log s² and H the deviance's Hessian, both by Λ:
#
#     2 / degrees = Var log s² = 2/ν + 2 gᵀH⁻¹g

CONVERGED = 1e-6  # the deviance can fall by less than this
FEW_CLIENTS = 5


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
) -> Fit:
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
    fit = Fit(terms, estimates, covariance, degrees)
    fit.table["degrees_of_freedom"] = degrees
    return fit


def random_statistics(schema: Schema, factor: np.ndarray, is_correlated: bool) -> dict[str, Any]:
    """For the summary. `factor` gives a client's effects on the columns from standard normals."""
    terms = random_terms(schema)
    factor = _to_user_units(schema, factor)[[all_terms(schema).index(term) for term in terms]]
    if not is_correlated:  # each normal moves one term, and the rest is rounding
        factor = factor * (np.abs(factor) > 1e-12 * np.abs(factor).max(axis=0))
    random = factor @ factor.T
    covariances: dict[str, dict[str, float]] = {}
    for i, j in combinations(range(len(terms)), 2) if is_correlated else ():
        covariances.setdefault(terms[i], {})[terms[j]] = float(random[i, j])
    variances = dict(zip(terms, np.diag(random).tolist(), strict=True))
    return {"variances": variances, "covariances": covariances}


def warnings_of_variances(
    federation: Federation, variances: dict[str, float], singular: bool
) -> list[str]:
    warnings = []
    if zero := [term for term, variance in variances.items() if variance == 0]:
        warnings.append(
            f"The variance between clients is estimated as zero for: {listed(zero)}. That is a "
            "valid answer: the clients differ no more than chance would make them."
        )
    elif singular:
        warnings.append(
            "The fit is singular: some combination of the random terms has a variance of zero, as "
            "with a correlation of ±1. That is a valid answer, but fewer random terms may do."
        )
    if federation.population < FEW_CLIENTS:
        warnings.append(
            f"{federation.population} clients say little about the variance between clients. "
            "Compare with strategy=glm strategy.site_intercepts=true."
        )
    return warnings


def _undetermined(steps: Steps) -> bool:
    """Whether some change to Ψ leaves the deviance as it is."""
    outer = steps.axes.T[:, None, :, None] * steps.axes.T[None, :, None, :]
    changes = pack(outer + outer.mT)[np.triu_indices(len(outer))][steps.entries]
    return bool(np.abs(np.linalg.eigvalsh(changes @ steps.at.hessian @ changes.T)).min() < 1e-7)


def _warnings(federation: Federation, state: Arrays, steps: Steps, fit: Fit) -> list[str]:
    warnings = []
    if len(blank := np.array(fit.terms)[np.isnan(fit.estimates)]):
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
        warnings += warnings_of_variances(federation, {}, False)
    else:
        variances, singular = fit.statistics["variances"], fit.statistics["singular"]
        warnings += warnings_of_variances(federation, variances, singular)
    if federation.imputed:
        warnings.append(IMPUTED)
    if not state["gain"] < CONVERGED:
        warnings.append(
            "The fit had not converged. Raise rounds if they ran out. Otherwise, check that the "
            "target varies within clients, beyond what the random terms explain."
        )
    return warnings


# -- The rounds.

STARTS = (0.03, 0.2, 0.6, 2.0, 10.0, 100.0)  # Λ is at first these multiples of I
TOLERANCE = 1e-12  # on what the deviance can still fall by
ROUNDING = 1e-12  # of the deviance, for each row
MOST_NUMBERS = 2**22  # in the sums about one Λ


@dataclass(kw_only=True)
class LinearMixed(Regression):
    reml: bool

    def initial_state(self) -> Arrays:
        moments = self.federation.ask(Request("moments"))["moments"]
        state = design(self.federation, moments, self.without)
        rows, effects = self.federation.rows, state["kept"].sum()
        if rows <= effects + 1:
            raise InputError(
                f"strategy=mixed has {rows:,} rows for {effects:,} fixed effects "
                "and two variances or more. Use fewer columns, or strategy=pooled."
            )
        identity = np.eye(state["to_z"].shape[1])
        return state | {
            "factors": np.multiply.outer(STARTS, identity),
            "axes": identity,
            "factor": 0 * identity,
            "beta": np.zeros(state["kept"].sum()),
            "deviance": np.array(np.inf),
            "gain": np.array(np.inf),
            "radius": np.array(1.0),
        }

    def request(self, state: Arrays) -> Request:
        arrays = {"to_z": state["to_z"] @ state["axes"], "to_u": state["to_u"]}
        return Request("train", arrays | {"factors": state["factors"]})

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        freedom, rounding = self._freedom(state), ROUNDING * self.federation.rows
        pairs = zip(reply["S"], reply["D"], strict=True)
        values = np.array([deviance(s, d, freedom, self.reml) for s, d in pairs])
        # Near the end the values differ only by rounding, and Newton's step, the first, is best.
        best = np.argmax(values <= values.min() + rounding)
        fall = state["deviance"] - values[best]
        if fall > -rounding:
            sums = {name: each[best] for name, each in reply.sums.items() if np.ndim(each)}
            clients = self.federation.population
            at = profile(state["factors"][best], sums, clients, freedom, self.reml)
            state = state | {"to_z": state["to_z"] @ state["axes"]}
        else:
            at = Profile.stored(state)
        radius = min(1.0, float(state["radius"]) * (4 if fall > rounding else 1 / 16))
        steps = Steps(at, are_correlated(self.federation))
        factors = [steps.newton(radius * share) for share in (2, 0.4, 0.1)]
        factors += [steps.scoring(radius * share) for share in (1, 0.3, 4, 30)]
        search = {"axes": steps.axes, "factor": steps.factor, "factors": factors}
        search |= {"gain": steps.gain, "radius": radius}
        return state | at._asdict() | {name: np.array(value) for name, value in search.items()}

    def finished(self, state: Arrays) -> bool:
        return bool(state["gain"] < TOLERANCE or state["radius"] < 1e-5)

    def fitted(self, state: Arrays) -> Arrays:
        """The fixed effects, and what a client needs to add its own."""
        parameters = state["start"] + state["to_u"][:-1, :-1] @ state["beta"]
        return {"parameters": parameters, "to_z": state["to_z"], "factor": state["factor"]}

    def metrics(self, state: Arrays, reply: Reply) -> dict[str, float]:
        schema, freedom = self.federation.schema, self._freedom(state)
        return {"log_likelihood": log_likelihood(schema, state, freedom, self.reml)}

    def estimates(self, state: Arrays) -> Fit:
        federation, schema = self.federation, self.federation.schema
        is_correlated, freedom = are_correlated(federation), self._freedom(state)
        steps = Steps(Profile.stored(state), is_correlated)
        fit = _fixed_effects(schema, state, steps, self.fitted(state)["parameters"], freedom)
        factor = np.sqrt(state["variance"]) * state["to_z"] @ state["factor"]
        random = random_statistics(schema, factor, is_correlated)
        random["variances"]["residual"] = float(state["variance"]) * schema.target_scale**2
        how = "REML" if self.reml else "maximum likelihood"
        fit.title = f"Fixed effects on {schema.target}, by {how}"
        fit.statistics = {
            **random,
            "log_likelihood": log_likelihood(schema, state, freedom, self.reml),
            "singular": not steps.lengths.all(),
            "converged": bool(state["gain"] < CONVERGED),
            **rows_used(federation),
        }
        fit.warnings = _warnings(federation, state, steps, fit)
        return fit

    def _another(self) -> Self:
        return replace(self, reml=False)  # REML can't compare models with other fixed effects

    def _for_testing(self, fit: Fit) -> Fit:
        return self._beside(None) if self.reml else fit

    def check(self) -> None:
        super().check()
        schema = self.federation.schema
        q = len(random_terms(schema))
        if q * (q + 1) // 2 * (q * (schema.inputs + 2)) ** 2 > MOST_NUMBERS:
            raise InputError(
                f"With {schema.inputs:,} columns and {q} random terms, the sums of strategy=mixed "
                f"would hold over {MOST_NUMBERS:,} numbers. Use fewer of either."
            )
        if "residual" in random_terms(schema):
            raise InputError("The rows' own variance is named residual. Rename that column.")

    def _freedom(self, state: Arrays) -> int:
        return self.federation.rows - self.reml * len(state["beta"])
