"""A generalised linear model, or the regression of a user's likelihood, by Newton's method."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed, suggest
from fedsim.base.settings import Name
from fedsim.data.schema import Schema
from fedsim.data.spelling import to_number
from fedsim.method.declaration import Declaration
from fedsim.method.federation import Federation
from fedsim.protocol.messages import Reply, Request
from fedsim.stats.catalogue import COUNTS, OF_CLASSES, GlmFamily, check_target, glm_model
from fedsim.stats.families import CAPPED_LOSS, ORDINAL, OWN, Poisson, Response
from fedsim.stats.fit import Fit
from fedsim.stats.likelihood import Likelihood
from fedsim.stats.negative_binomial import LARGEST

from .newton import Newton, rows_used

MOST_COLUMNS = 4000
PARTS = ("no intercept", "offset", "cbind", "weights", "person")


@dataclass(kw_only=True)
class Glm(Newton):
    site_intercepts: bool
    family: GlmFamily = "auto"
    standardise: Name | None = None

    declaration = Declaration(
        formula_parts=PARTS,
        private_halves={
            "any": (
                "fedsim.strategies.regression.private.PrivateGlm",
                "fedsim.clients.regression.private.PrivateGlmClient",
            )
        },
    )

    def initial_state(self) -> Arrays:
        check_counts(self.federation, self.family)
        return super().initial_state()

    def request(self, state: Arrays) -> Request:
        request = super().request(state)
        return replace(request, options={"from_counts": True}) if self._starts(state) else request

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        if not self._starts(state):
            return super().update(state, reply)
        point = self._step(state, reply)  # not downhill from zero, so only an absurd one is halved
        return state | {"point": point, "step": point, "deviance": np.array(CAPPED_LOSS)}

    def fitted(self, state: Arrays) -> Arrays:
        if self._model.by_row or self._own:
            return super().fitted(state)
        return linear_model(self._response, self.family, state["point"])

    def metrics(self, state: Arrays, reply: Reply) -> dict[str, float]:
        if self._own or not self._model.by_row:
            return super().metrics(state, reply)
        return {"deviance": reply["deviance"] * self._response.units.target_scale**2}

    def estimates(self, state: Arrays) -> Fit:
        federation, point = self.federation, state["point"]
        reply = federation.ask(self._about("train", point))
        fit = self._fit(state, reply)
        if self._own:
            family = type(self._own).__name__
        else:
            family = self._response.family.name if self.family == "auto" else self.family
        fit.statistics |= {"family": family} | rows_used(federation)
        fit.title = title_of(self._response) + (f", by {family}" if self._own else "")
        if "dispersion" in fit.statistics:
            fit.title += f", with a dispersion of {fit.statistics['dispersion']:.3g}"
        if self.standardise is not None and self.without is None:
            means = federation.ask(self._about("standardised", point))
            is_unknown = False
            if np.isnan(fit.estimates).any():
                is_unknown = _varies(means, self._model, self._collinear(state, reply))
            fit.tables["standardised.csv"] = _standardised_means(
                self.standardise, means, fit, self._model, self._response.units, is_unknown
            )
        if self.family == "negative_binomial":
            fit = _with_theta_apart(fit)
        fit.shown_last = federation.population if self.site_intercepts else 0
        self._weighing.add_to(fit)
        return fit

    def _built_in(self) -> tuple[Likelihood, Response]:
        return glm_model(self.federation.schema, self.family)

    @property
    def _by_site(self) -> bool:
        return self.site_intercepts

    def _starts(self, state: Arrays) -> bool:
        """Counts may be far from e⁰, so their first round fits the logs of the counts instead."""
        return isinstance(self._model, Poisson) and bool(np.isinf(state["deviance"]))

    def check(self) -> None:
        schema = self.federation.schema
        self.federation.require_linear("glm")
        if self._own and self.family != "auto":
            raise InputError("strategy.likelihood takes the place of strategy.family. Give one.")
        check_target(schema, self.family, "glm", self.federation.has_ordered_target)
        super().check()
        if self.standardise is not None:
            _check_standardise(self.federation, self.standardise)
        if not self._model.by_row and self.site_intercepts:
            kind = f"strategy.family={self.family}"
            if self._own:
                kind = "A likelihood without by_row = True"
            raise InputError(
                f"{kind} has no strategy.site_intercepts. Leave that out, and make the clients' "
                "column a term."
            )
        if self.site_intercepts and not schema.has_intercept:
            raise InputError(
                "data.formula has no intercept, but strategy.site_intercepts=true gives each "
                "client one. Take the 0 or -1 out of the formula."
            )
        columns = schema.inputs * (schema.outputs - 1 if self.family == "multinomial" else 1)
        if columns > MOST_COLUMNS:
            raise InputError(
                f"strategy=glm takes up to {MOST_COLUMNS:,} columns, not {columns:,}. "
                "Use fewer, or strategy=fedavg."
            )


def check_counts(federation: Federation, family: str) -> None:
    if family in COUNTS and (rows := int(federation.ask(Request("not_counts"))["rows"])):
        wrong = "negative" if family == "quasipoisson" else "negative or not whole"
        raise InputError(
            f"strategy.family={family} needs counts, but {federation.schema.target} is {wrong} in "
            f"{rows:,} of the rows. For a rate, give the count as the target and add "
            "offset(log(EXPOSURE)) to data.formula."
        )


def linear_model(response: Response, family: str, theta: np.ndarray) -> Arrays:
    """As `fitted` gives it, from the θ of a family's likelihood with summed derivatives."""
    schema, outputs = response.schema, response.schema.outputs
    weight, bias = np.zeros((outputs, schema.inputs)), np.zeros(outputs)
    if family == "ordinal":
        weight[:-1], bias[:-1] = theta[: schema.inputs], -theta[schema.inputs :]
    else:
        count = outputs - (family in OF_CLASSES)
        each = theta[: count * (schema.inputs + schema.has_intercept)].reshape(count, -1)
        weight[-count:], bias[-count:] = each[:, : schema.inputs], each[:, schema.inputs :].sum(1)
    return {"parameters": np.r_[weight.ravel(), bias]} | response.mark


def _with_theta_apart(fit: Fit) -> Fit:
    log_theta, covariance = fit.estimates[-1], np.asarray(fit.covariance)
    theta = float(np.exp(min(log_theta, LARGEST)))
    error = theta * np.sqrt(covariance[-1, -1]) if log_theta < LARGEST - 2 else None
    fit.statistics |= {"theta": theta, "theta_std_error": error}
    fit.title += f", negative binomial with θ = {theta:.4g}"
    if error is None:
        fit.warnings.append(
            "The counts vary no more than Poisson counts do, so θ is really infinite, and the fit "
            "is that of strategy.family=poisson."
        )
    terms, estimates = fit.terms[:-1], fit.estimates[:-1]
    return replace(
        fit, terms=terms, estimates=estimates, covariance=covariance[:-1, :-1], further=0
    )


def title_of(response: Response) -> str:
    target, classes = response.schema.target, response.schema.classes
    if response.name == OWN:
        return f"Regression of {target}" + (f" being {classes[1]}" if classes else "")
    if response.name == ORDINAL:
        return f"Log-odds of a higher {target}, in the order {' < '.join(classes or ())}"
    if classes and response.family.name != "binomial" and None in map(to_number, classes):
        scale = "Log of the chance" if isinstance(response.family, Poisson) else "Chance"
        return f"{scale} that {target} is {classes[1]}"
    if isinstance(response.family, Poisson):
        return f"Log of the mean count of {target}"
    if response.family.name != "binomial":
        return f"Regression of {target}"
    if classes is None:
        return f"Log-odds of {target}"
    modelled = classes[1] if len(classes) == 2 else "each class"
    return f"Log-odds that {target} is {modelled}, not {classes[0]}"


# -- Standardised means: the mean prediction with everyone given one level, and their differences.
#
# Their errors come from the summed gradient by the delta method, for the people in the study.

MOST_LEVELS = 50


def _check_standardise(federation: Federation, name: str) -> None:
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


def _varies(means: Reply, model: Likelihood, directions: np.ndarray) -> bool:
    """Whether the means change along any of these, so that the rows don't determine them."""
    gradient = means["gradient"]
    if model.by_row:
        gradient = np.concatenate([gradient, means["own_gradient"].T[:, None]], -1)
    sizes = np.abs(gradient).max() * np.abs(directions).sum(axis=0)
    return bool((np.abs(gradient @ directions) > 1e-6 * sizes).any())


def _standardised_means(
    name: str, reply: Reply, fit: Fit, model: Likelihood, units: Schema, is_unknown: bool
) -> pd.DataFrame:
    """For standardised.csv. `units` are those of η."""
    values = reply["means"] / reply["weight"] * units.target_scale + units.target_center
    gradients = _by_terms(reply, model, units) / reply["weight"] * units.target_scale
    if is_unknown:
        fit.warnings.append(
            f"A term that has no estimate is tied to {name}, so {name} has no standardised means."
        )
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
