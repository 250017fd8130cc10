"""What follows a regression's fit: tests of whole terms, contrasts, and a smaller model."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed
from fedsim.base.settings import Names
from fedsim.data.formula.syntax import in_key, refusal
from fedsim.data.formula.terms import Formula, Term, Variable, parse
from fedsim.data.schema import Schema
from fedsim.method.federation import Federation
from fedsim.method.strategy import Report, Strategy
from fedsim.stats.fit import Fit, chi_square_tests


@dataclass(kw_only=True)
class Regression(Strategy):
    against: str | None = None
    contrast: Names | None = None

    needs_every_client = True

    def __post_init__(self) -> None:
        self.without: np.ndarray | None = None  # of each input, whether this model leaves it out

    @abstractmethod
    def estimates(self, state: Arrays) -> Fit: ...

    def check(self) -> None:
        self.federation.require_everyone()
        if self.against is not None:
            _dropped(self.federation, self.against)

    def report(self, state: Arrays) -> Report:
        fit, schema = self.estimates(state), self.federation.schema
        tests = fit.tests(dict(zip(schema.terms, schema.whole_terms, strict=True)))
        fit.tables = ({"tests.csv": tests} if len(tests) else {}) | fit.tables
        if self.against is not None:
            fit.tables["likelihood_ratio.csv"] = self._likelihood_ratio(self.against, fit)
        if self.contrast:
            try:
                fit.tables["contrasts.csv"] = fit.contrasts(self.contrast)
            except InputError as error:  # which needn't cost the fit
                fit.warnings.append(f"There is no contrasts.csv. {error}")
        return Report(**fit.report())

    def _likelihood_ratio(self, against: str, fit: Fit) -> pd.DataFrame:
        larger, smaller = self._for_testing(fit), self._beside(_dropped(self.federation, against))
        figures = [each.statistics for each in (larger, smaller)]
        if "dispersion" in figures[0]:
            statistic = (figures[1]["deviance"] - figures[0]["deviance"]) / figures[0]["dispersion"]
        else:
            statistic = 2 * (figures[0]["log_likelihood"] - figures[1]["log_likelihood"])
        if not all(each["converged"] for each in figures):
            fit.warnings.append("A fit of strategy.against had not converged. Raise rounds.")
            statistic = np.nan
        degrees = np.isfinite(larger.estimates).sum() - np.isfinite(smaller.estimates).sum()
        return chi_square_tests({against: (np.maximum(statistic, 0), degrees, np.inf)})

    def _for_testing(self, fit: Fit) -> Fit:
        """The fit, as one whose likelihood can be compared with another's."""
        return fit

    def _another(self) -> Self:
        return replace(self)

    def _beside(self, without: np.ndarray | None) -> Fit:
        """Another fit to the same rows, whose rounds aren't among the run's."""
        other = self._another()
        other.federation, other.without = self.federation, without
        state = other.initial_state()
        for _ in range(self.federation.rounds):
            if not other.finished(state):
                state = other.update(state, self.federation.ask(other.request(state)))
        return other.estimates(state)


def _dropped(federation: Federation, text: str) -> np.ndarray:
    """The inputs that the smaller formula lacks."""
    if (larger := federation.formula) is None:
        raise InputError("strategy.against needs data.formula. Write the model as one.")
    with in_key("strategy.against"):
        smaller = parse(text)
        if _beside_terms(smaller) != _beside_terms(larger):
            raise refusal("it may only lack terms. Keep the target and all else as they are.")
        kept, every = ({frozenset(t): t for t in f.fixed.products} for f in (smaller, larger))
        if foreign := [_name(kept[key]) for key in kept.keys() - every.keys()]:
            raise refusal(
                f"it has {listed(foreign)}, which the fit lacks. Add that to the fit's formula, "
                "as in age + ns(age, ...) to test a curve against a line."
            )
        if not (dropped := [key for key in every if key not in kept]):
            raise refusal("it has all the fit's terms. Leave out those to test.")
        for key in dropped:
            if within := [_name(term) for other, term in kept.items() if key < other]:
                raise refusal(f"it lacks {_name(every[key])} but has {within[0]}. Drop both.")
        _refuse_recoding(larger, dropped, federation.schema)
    return np.isin(federation.schema.whole_terms, [_name(every[key]) for key in dropped])


def _refuse_recoding(larger: Formula, dropped: list[frozenset[Variable]], schema: Schema) -> None:
    """By R's rule, a term may lack a reference level only because a dropped term covers it."""
    factors = {each for each in larger.variables if schema.columns.get(each.name)}
    if factors and not larger.fixed.has_intercept:
        raise refusal("with no intercept, its factors would be coded otherwise. Add one.")
    keys = list(map(frozenset, larger.fixed.products))
    for place, term in enumerate(larger.fixed.products):
        for factor in () if keys[place] in dropped else factors.intersection(term):
            rest = tuple(each for each in term if each != factor)
            covering = [key for key in keys[:place] if key.issuperset(rest)]
            if rest and covering and all(key in dropped for key in covering):
                raise refusal(
                    f"it would code {_name(term)} otherwise than the fit does. Add {_name(rest)} "
                    "to both formulas."
                )


def _beside_terms(formula: Formula) -> Formula:
    return replace(formula, fixed=replace(formula.fixed, products=[]))


def _name(term: Term) -> str:
    return ":".join(each.name for each in term)
