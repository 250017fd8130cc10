"""A two-stage meta-analysis: each client fits the model alone, and each term is then pooled."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pydantic import StrictBool

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, RunError, listed
from fedsim.base.settings import Count
from fedsim.method.declaration import Declaration
from fedsim.method.strategy import Report, Strategy
from fedsim.protocol.messages import Reply, Request
from fedsim.stats.catalogue import GlmFamily, any_model, check_target
from fedsim.stats.cox import Ties
from fedsim.stats.families import Response
from fedsim.stats.fit import Fit
from fedsim.stats.likelihood import Likelihood
from fedsim.stats.meta import Pooling, pooled, summed

from . import cox, glm
from .newton import rows_used
from .weights import Errors, Weighing, check_errors, require_scores

MOST_COLUMNS = 200
FEW_SITES = 5
NAMES = {"reml": "REML", "dersimonian_laird": "DerSimonian and Laird", "fixed": "a common effect"}
HETEROGENEITY = ["tau2", "i2", "q", "q_p_value", "prediction_low", "prediction_high"]


@dataclass(kw_only=True)
class Meta(Strategy):
    family: GlmFamily
    ties: Ties
    errors: Errors
    pooling: Pooling
    knapp_hartung: StrictBool
    least_rows: Count
    likelihood: Any = None  # a block that names the user's own

    default_rounds = 1
    needs_every_client = True
    declaration = Declaration(formula_parts=(*glm.PARTS, *cox.PARTS), predicts=False)

    def initial_state(self) -> Arrays:
        glm.check_counts(self.federation, self.family)
        return super().initial_state()

    def request(self, state: Arrays) -> Request:
        weighing = Weighing.of(self.federation, self.errors)
        options = {"errors": weighing.errors, "counts_weights": weighing.weights == "frequency"}
        return Request("train", options=options)

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        return state | {name: reply[name] for name in ("estimates", "variances")}

    def finished(self, state: Arrays) -> bool:
        return "estimates" in state

    def report(self, state: Arrays) -> Report:
        federation, schema = self.federation, self.federation.schema
        likelihood, response = self._model
        layout = summed(likelihood).layout(response.units)
        kept = slice(None, -1 if self.family == "negative_binomial" else None)  # θ is each site's
        terms, names = layout.terms[kept], federation.names[: federation.population]
        estimates, variances = state["estimates"][:, kept], state["variances"][:, kept]
        is_known = np.isfinite(estimates)
        if is_known.sum(axis=0).max() < 2:
            raise RunError(
                "Fewer than two sites can fit this model alone. Each needs strategy.least_rows "
                "rows, terms that vary, both outcomes, and cells that its rules allow. Use fewer "
                "terms, or the pooled fit."
            )
        found = pd.DataFrame(
            pooled(y[known], v[known], self.pooling, self.knapp_hartung) if sum(known) > 1 else {}
            for y, v, known in zip(estimates.T, variances.T, is_known.T, strict=True)
        )

        def fit_of(values: np.ndarray, variances: np.ndarray, degrees: Any = None) -> Fit:
            fit = Fit(terms, values, None, degrees, likelihood.ratio, variances=variances)
            fit.classes, fit.further = layout.classes, len(terms) - layout.coefficients
            return fit

        counts = is_known.sum(axis=0)
        degrees = np.maximum(counts - 1, 1) if self.knapp_hartung else None
        fit = fit_of(found["estimate"].to_numpy(), found["variance"].to_numpy(), degrees)
        spread = fit.table.filter(["class", "term"]).assign(sites=counts).join(found[HETEROGENEITY])
        if fit.ratio:
            for name in ("prediction_low", "prediction_high"):
                spread[f"ratio_{name}"] = np.exp(spread[name].clip(-700, 700))
        fit.tables["heterogeneity.csv"] = spread
        fit.title = "Hazard ratios" if schema.is_survival else glm.title_of(response)
        fit.title += f", pooled over {is_known.any(axis=1).sum():,} sites by {NAMES[self.pooling]}"
        fit.statistics = rows_used(federation) | {"pooling": self.pooling}
        sizes = federation.sizes["train"][: federation.population]
        fit.statistics["rows_used"] = int(sizes[is_known.any(axis=1)].sum())
        fit.statistics["rows_left_out"] += int(sizes[~is_known.any(axis=1)].sum())
        Weighing.of(federation, self.errors).add_to(fit)
        fit.warnings += self._warnings(names, np.array(fit.labels), is_known)

        weights = np.where(is_known, 1 / (variances + found["tau2"].to_numpy()), np.nan)
        shares = weights / np.nansum(weights, axis=0).clip(1e-300)
        each = {
            name: fit_of(estimates[n], variances[n]).table.assign(rows=sizes[n], weight=shares[n])
            for n, name in enumerate(names)
        }
        report = Report(**fit.report())
        report.files["sites.csv"] = pd.concat(each, names=["site"]).reset_index("site")
        return report

    @property
    def _model(self) -> tuple[Likelihood, Response]:
        return any_model(self.federation.schema, self.family, self.ties, self.likelihood)

    def _warnings(self, names: pd.Index, terms: np.ndarray, is_known: np.ndarray) -> list[str]:
        warnings, fits = [], is_known.any(axis=1)
        if not fits.all():
            warnings.append(
                f"These sites can't fit the model alone, and are left out: "
                f"{listed(names[~fits], 20)}. A site needs {self.least_rows} rows, terms that "
                "vary, both outcomes, and cells that its rules allow."
            )
        lacking = [
            f"{term} at {listed(names[fits & ~known], 3)}"
            for term, known in zip(terms, is_known.T, strict=True)
            if (fits & ~known).any()
        ]
        if lacking:
            warnings.append(
                "Some terms are pooled without the sites where they are constant, lack their "
                f"reference level, or have no finite estimate: {'; '.join(lacking[:10])}."
            )
        if fits.sum() < FEW_SITES and self.pooling != "fixed" and not self.knapp_hartung:
            warnings.append(
                f"{fits.sum()} sites say little about the variance between sites, so the intervals "
                "may be too narrow. strategy.knapp_hartung=true allows for that."
            )
        return warnings

    def check(self) -> None:
        federation, schema = self.federation, self.federation.schema
        federation.require_everyone()
        federation.require_linear("meta")
        if schema.is_survival:
            cox.check_survival(federation, "meta")
        else:
            check_target(schema, self.family, "meta", federation.has_ordered_target)
        idle = {
            "family": self.family != "auto" and (schema.is_survival or self.likelihood),
            "ties": self.ties != "efron" and (not schema.is_survival or self.likelihood),
            "knapp_hartung": self.knapp_hartung and self.pooling == "fixed",
        }
        for key, is_idle in idle.items():
            if is_idle:
                raise InputError(f"strategy.{key} has no effect on this model. Leave it out.")
        if self.errors == "cluster":
            raise InputError("A site's own fit has one cluster. Use strategy.errors=robust.")
        check_errors(federation, self.errors)
        require_scores(self._model[0], schema, self.errors)
        if federation.population < 2:
            raise InputError("strategy=meta needs two clients or more. Check data.client.")
        if schema.inputs > MOST_COLUMNS:
            raise InputError(f"strategy=meta takes up to {MOST_COLUMNS} columns. Use fewer.")
        if federation.sizes["test"].any() or federation.sizes["validation"].any():
            raise InputError("strategy=meta scores nothing, so it takes all rows. Hold none out.")
