"""What the rows' weights and people mean for a fit's errors, and how well weights balance."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError
from fedsim.data.schema import Schema
from fedsim.method.federation import Federation
from fedsim.protocol.messages import Reply, Request
from fedsim.stats.fit import Fit
from fedsim.stats.likelihood import Likelihood, Scored
from fedsim.stats.moments import standardised_difference

Errors = Literal["auto", "model", "robust", "cluster"]
UNBALANCED = 0.1  # a standardised difference, by the usual rule of thumb


@dataclass
class Weighing:
    errors: str  # model, robust, person or cluster
    rows: float  # that the rows stand for
    weights: str | None = None  # frequency, sampling or inverse-probability
    people: int = 0
    statistics: dict[str, Any] = field(default_factory=dict)
    balance: pd.DataFrame | None = None

    @classmethod
    def of(cls, federation: Federation, errors: Errors) -> "Weighing":
        schema, found = federation.schema, cls(errors, federation.rows)
        reply = federation.ask(Request("weights")) if schema.carried else Reply()
        if "weight" in schema.extra_names:
            is_frequency = not (schema.balanced or reply["fractional"] or errors == "robust")
            found.weights = "frequency" if is_frequency else "sampling"
            found.rows = reply["total"] if is_frequency else found.rows
            found.statistics["sum_of_weights"] = reply["total"]
            if not is_frequency:
                found.statistics["effective_rows"] = reply["total"] ** 2 / reply["squares"]
        if schema.balanced:
            found.weights = "inverse-probability"
            found.balance = _balance(schema.balanced[1:], reply)
        if found.weights:
            found.statistics["weights"] = found.weights
        if "person" in schema.extra_names:
            found.errors, found.people = "person", int(reply["people"])
            found.statistics["people"] = found.people
        elif errors == "auto":
            found.errors = "model" if found.weights in (None, "frequency") else "robust"
        return found

    @property
    def has_likelihood(self) -> bool:
        return self.weights in (None, "frequency")

    @property
    def usual_weight(self) -> float:
        """About how many times too much information the weights make the rows seem to have."""
        if self.has_likelihood:
            return 1.0
        return self.statistics["sum_of_weights"] / self.statistics["effective_rows"]

    def factor(self, clients: int) -> float:
        """Of a sandwich, for few clusters."""
        count = {"cluster": clients, "person": self.people}.get(self.errors, 0)
        return count / (count - 1) if count > 1 else 1.0

    def add_to(self, fit: Fit) -> None:
        fit.statistics |= {"errors": self.errors} | self.statistics
        said = [f"{self.weights} weights"] if self.weights else []
        if self.errors != "model":
            by_person = f"errors clustered by {self.people:,} people"
            said.append(by_person if self.errors == "person" else f"{self.errors} errors")
        fit.title += f", with {' and '.join(said)}" if said else ""
        if not self.has_likelihood:
            fit.statistics["log_likelihood"] = None
            fit.title += f". They are worth {self.statistics['effective_rows']:,.0f} equal rows"
        if self.balance is not None:
            fit.tables["balance.csv"] = self.balance
            fit.warnings += self.imbalance()

    def imbalance(self) -> list[str]:
        assert self.balance is not None
        if not len(far := self.balance["term"][self.balance["after"].abs() > UNBALANCED]):
            return []
        return [
            f"Even with the weights, the treated differ from the others in {', '.join(far)}. "
            "Give the fit of the treatment more terms, or adjust for those here too."
        ]


def check_errors(federation: Federation, errors: Errors) -> None:
    schema = federation.schema
    if errors == "cluster" and federation.population < 2:
        raise InputError(
            "strategy.errors=cluster needs several clients. Use strategy.errors=robust."
        )
    if "person" in schema.extra_names and errors in ("model", "cluster"):
        raise InputError(f"With strategy.errors={errors}, data.person has no effect. Drop one.")
    if schema.balanced and errors == "model":
        raise InputError("Inverse-probability weights need robust errors. Drop strategy.errors.")


def require_scores(likelihood: Likelihood, schema: Schema, errors: Errors) -> None:
    """A user's likelihood may know nothing of weights, entries or a row's own score."""
    name, is_by_row = type(likelihood).__name__, likelihood.by_row
    if "entry" in schema.extra_names and (is_by_row or not isinstance(likelihood, Scored)):
        raise InputError(f"{name} has no late entry. Give Surv() one time.")
    is_needed = schema.carried or "trials" in schema.extra_names or errors not in ("auto", "model")
    if is_needed and not (is_by_row or isinstance(likelihood, Scored)):
        raise InputError(
            "strategy.errors, data.weights, data.person and cbind() need a likelihood that has "
            "by_row = True. Leave them out."
        )


def _balance(terms: list[str], reply: Reply) -> pd.DataFrame:
    """The sums have a row for the untreated and one for the treated, and begin with 1's."""
    plain, weighted, squares = reply["plain"], reply["weighted"], reply["second"][:, 1:]
    rows, means = plain[:, :1], plain[:, 1:] / plain[:, :1]
    is_level = np.isclose(squares, plain[:, 1:]).all(axis=0)
    variances = (squares - rows * means**2) / np.maximum(rows - ~is_level, 1)
    both = {"before": means, "after": weighted[:, 1:] / weighted[:, :1]}
    differences = {name: standardised_difference(each, variances) for name, each in both.items()}
    return pd.DataFrame({"term": terms} | differences)
