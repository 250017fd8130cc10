"""Cox regression with a baseline hazard for each client: the pooled fit, stratified by client.

The model's formulas are in `fedsim.stats.cox`.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed
from fedsim.data.formula.design import cell_names
from fedsim.method.declaration import Declaration
from fedsim.method.federation import Federation
from fedsim.method.strategy import Report
from fedsim.protocol.messages import Request
from fedsim.stats import curves
from fedsim.stats.catalogue import check_events
from fedsim.stats.cox import PartialLikelihood, Ties
from fedsim.stats.curves import Times
from fedsim.stats.families import Response
from fedsim.stats.fit import Fit, chi_square_tests
from fedsim.stats.likelihood import Likelihood

from .gathering import every_row, survival_rows
from .newton import Newton

MOST_COLUMNS = 2000
MOST_BASELINES = 10**7  # numbers in baseline.csv
PARTS = ("Surv", "entry", "strata", "offset", "weights", "person")
ALL_TERMS = "(all terms)"
FALSE_ALARMS = 0.01  # for the test of all terms, and again for those of single ones


@dataclass(kw_only=True)
class Cox(Newton):
    ties: Ties
    times: Times | None = None
    transform: Literal["identity", "km"] = "identity"

    declaration = Declaration(formula_parts=PARTS)
    aliased_if = "constant within each client's risk sets"
    infinite_if = "no event"

    def estimates(self, state: Arrays) -> Fit:
        federation, schema = self.federation, self.federation.schema
        reply = federation.ask(self.request(state))
        fit, events = self._fit(state, reply), int(reply["events"])
        # Otherwise a high η needn't mean a short time, or pairs would need weights.
        has_pairs = fit.ratio == "hazard_ratio" and not self._weighing.weights
        concordances = {
            f"{part}_concordance".removeprefix("train_"): self._concordance(state, part)
            for part, sizes in federation.sizes.items()
            if sizes.any() and has_pairs and self.without is None
        }
        event = f"{schema.target} is {(schema.classes or [])[-1]}"
        if self._own:
            fit.title = f"Time until {event}, by {type(self._own).__name__}"
        else:
            fit.title = f"Hazard that {event}, within {listed(['clients', *schema.strata])}"
            fit.statistics["null_log_likelihood"] = self._at_start["deviance"] / -2
        what = "rows with events among" if self._weighing.weights == "frequency" else "events in"
        fit.title += f": {events:,} {what} {federation.rows:,} rows"
        fit.title += "".join(f", {k} {v:.3f}" for k, v in concordances.items() if v is not None)
        fit.statistics |= {**concordances, "events": events, "rows_used": federation.rows}
        self._weighing.add_to(fit)
        if not self._own and self.without is None and not self._left_out.all():
            self._test_proportions(state["point"], reply["curvature"], fit)
        return fit

    def report(self, state: Arrays) -> Report:
        report = super().report(state)
        if self.times:
            report.files["baseline.csv"] = self._baseline(state)
        return report

    def _built_in(self) -> tuple[Likelihood, Response]:
        return PartialLikelihood(self.ties), Response(self.federation.schema)

    def _concordance(self, state: Arrays, part: str) -> float | None:
        slopes = state["point"][: self.federation.schema.inputs]
        request = Request("concordance", {"slopes": slopes}, options={"part": part})
        # Clients without such rows too, as a secure sum needs everyone.
        reply = self.federation.ask(request, np.arange(len(self.federation.names)))
        return reply["concordant"] / reply["pairs"] if reply["pairs"] else None

    def _test_proportions(self, point: np.ndarray, curvature: np.ndarray, fit: Fit) -> None:
        """The score test for the terms times g(t), as in R's cox.zph."""
        request = self._about("proportional", point)
        if self.transform == "km":
            rows = survival_rows(every_row(self.federation), self.federation.schema)
            curve = curves.kaplan_meier(rows)
            steps = {"times": curve["time"].to_numpy(), "g": np.r_[0, 1 - curve["survival"]]}
            request = replace(request, arrays=request.arrays | steps)
        reply, kept = self.federation.ask(request), ~self._left_out
        lever = reply["first"] @ self._inverse(curvature)
        rest = reply["second"] - lever @ reply["first"]
        sizes = np.diag(reply["second"]) * self._weighing.usual_weight
        if not self._weighing.has_likelihood:  # or the statistic would grow with the weights' unit
            request = replace(request, arrays=request.arrays | {"lever": lever})
            rest = self.federation.ask(request)["meat"]
        names, tests = np.array(self.federation.schema.whole_terms), {}
        groups = {name: kept & (names == name) for name in dict.fromkeys(names[kept])}
        for name, chosen in (groups | {ALL_TERMS: kept}).items():
            values, vectors = np.linalg.eigh(np.nan_to_num(rest[np.ix_(chosen, chosen)]))
            real = values > 1e-11 * sizes[chosen].max()
            along = (reply["gradient"][chosen] @ vectors)[real]
            statistic = along @ (along / values[real]) if real.any() else np.nan
            tests[name] = statistic, real.sum(), np.inf
        fit.tables["proportional_hazards.csv"] = table = chi_square_tests(tests)
        each, overall = table[:-1], table["p_value"].iloc[-1]
        fit.statistics["proportional_hazards_p_value"] = overall
        failing = each["term"][each["p_value"] < FALSE_ALARMS / len(each)]
        if overall < FALSE_ALARMS or len(failing):
            which = f" for {listed(failing)}" if len(failing) else ""
            fit.warnings.append(
                f"The hazards aren't proportional{which} "
                f"(p = {table['p_value'].min():.2g}), so a ratio here is only an average over "
                "time. Put such a term in strata(), or look at its curves with strategy=km."
            )

    def _baseline(self, state: Arrays) -> pd.DataFrame:
        """Of a row whose relative hazard is 1, with what the errors of other rows' chances need."""
        federation, schema, times = self.federation, self.federation.schema, self.times or []
        arrays = {"theta": state["point"], "bias": self.fitted(state)["parameters"][-1]}
        options = {} if self._weighing.has_likelihood else {"robust": True}
        sums = federation.ask(Request("baseline", arrays, options=options))["baseline"]
        names = federation.names[: federation.population], cell_names(schema.strata), times
        index = pd.MultiIndex.from_product(names, names=["client", "stratum", "time"])
        hazard, variance, totals = np.split(sums.reshape(len(index), -1), [1, 2], axis=1)
        means = totals / np.where(hazard > 0, hazard, 1) * schema.scale + schema.center
        table = pd.DataFrame(means, index, [f"mean({term})" for term in schema.terms])
        table.insert(0, "survival", np.exp(-hazard))
        table.insert(1, "hazard", hazard)
        table.insert(2, "hazard_variance", variance)
        return table.reset_index()

    def check(self) -> None:
        federation, schema = self.federation, self.federation.schema
        check_survival(federation, "cox")
        super().check()
        if self._own and (self.ties, self.times, self.transform) != ("efron", None, "identity"):
            raise InputError(
                "strategy.ties, times and transform have no effect on strategy.likelihood. Leave "
                "them out."
            )
        if self.transform == "km" and federation.deployed:
            raise InputError(
                "strategy.transform=km needs everyone's times, which stay at the sites. Leave it "
                "out, and the test goes by the time itself."
            )
        cells = federation.population * len(cell_names(schema.strata)) * (schema.inputs + 2)
        if cells * len(self.times or ()) > MOST_BASELINES:
            raise InputError("There are too many clients and strata for strategy.times. Drop it.")


def check_survival(federation: Federation, strategy: str) -> None:
    schema = federation.schema
    check_events(schema, strategy)
    federation.require_linear(strategy)
    if not 0 < schema.inputs <= MOST_COLUMNS:
        raise InputError(
            f"strategy={strategy} takes 1 to {MOST_COLUMNS:,} columns, not {schema.inputs:,}. "
            "Change the terms of data.formula, or draw the curve with strategy=km."
        )
    # The usual scores take the event for a class, and would ignore how long a row was watched.
    federation.scored = np.zeros_like(federation.scored)
