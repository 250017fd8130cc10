"""Newton's method for any `Likelihood`: the fit to the pooled training rows.

The log-likelihood, its gradient g and its curvature H are sums over clients, so

    θ ← θ + H⁻¹ g        Var θ = H⁻¹

A step that raises the deviance, which is −2 times the log-likelihood, is halved.
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed
from fedsim.method.federation import Federation
from fedsim.method.strategy import Strategy
from fedsim.protocol.messages import Reply, Request
from fedsim.stats.families import CAPPED_LOSS, FURTHER, OWN, Gaussian, Response
from fedsim.stats.fit import Fit, to_terms
from fedsim.stats.likelihood import Likelihood, named_likelihood
from fedsim.stats.roots import Aliased

from .by_row import Estimates, RowSystem

TOLERANCE = 1e-12  # on the relative gain in the likelihood
IMPUTED = (
    "This run began by filling missing cells with means, which the standard errors don't allow "
    "for. Start a new run, which uses the complete rows."
)


@dataclass(kw_only=True)
class Newton(Strategy):
    """The state's `point` is θ, and for a likelihood `by_row` then the intercepts."""

    likelihood: Any = None  # a block that names the user's own

    needs_every_client = True
    aliased_if: ClassVar[str] = "constant"  # a term that is left out is this, or collinear

    def __post_init__(self) -> None:
        self._own = None if self.likelihood is None else named_likelihood(self.likelihood)

    @abstractmethod
    def _built_in(self) -> tuple[Likelihood, Response]: ...

    def initial_state(self) -> Arrays:
        start = {"point": self._start, "step": 0 * self._start}
        return start | {"deviance": np.array(np.inf), "done": np.array(False)}

    def request(self, state: Arrays) -> Request:
        return self._about("train", state["point"])

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        deviance = reply["deviance"]
        if np.isinf(state["deviance"]):
            self._begin(reply)
        gain = state["deviance"] - deviance
        negligible = TOLERANCE * (abs(deviance) + 0.1)
        # Nearly collinear columns have huge slopes, whose rounding shows in the deviance.
        negligible += 1e-14 * np.linalg.norm(state["point"]) * np.sqrt(abs(deviance))
        if not gain > -negligible:
            half = state["step"] / 2
            return state | {"point": state["point"] - half, "step": half}
        step = self._step(state, reply)
        return {
            "point": state["point"] + step,
            "step": step,
            "deviance": np.array(deviance),
            "done": np.array(gain < negligible),
        }

    def finished(self, state: Arrays) -> bool:
        return bool(state["done"])

    def fitted(self, state: Arrays) -> Arrays:
        """A site that wasn't in training gets the median intercept.

        Where a likelihood has none, η is relative to a row of the training means.
        """
        point, inputs = state["point"], self.federation.schema.inputs
        slopes, intercepts, further = np.split(point, [inputs, len(point) - len(self._further)])
        if not self._model.intercept:
            intercepts = np.array([-self._at_start["total"] @ slopes / self.federation.rows])
        intercept = np.median(intercepts) if len(intercepts) else 0
        model = {"parameters": np.append(slopes, intercept)} | self._response.mark
        if self._by_site:
            model["personal"] = np.column_stack([np.tile(slopes, (len(intercepts), 1)), intercepts])
        return model | ({FURTHER: further} if len(further) else {})

    def metrics(self, state: Arrays, reply: Reply) -> dict[str, float]:
        return {"log_likelihood": reply["deviance"] / -2}

    def check(self) -> None:
        model, name = self._model, type(self._model).__name__
        self.federation.require_everyone()
        if model.by_row and (self._further or not model.intercept):
            raise InputError(
                f"With by_row, {name} must have an intercept and no further parameters. Leave "
                "by_row out, and give the derivatives by theta."
            )
        if taken := self._further.keys() & {"intercept", *self.federation.schema.terms}:
            raise InputError(f"{name}.start names {listed(taken)}, as a term is named. Rename it.")

    def _fit(self, state: Arrays, reply: Reply, errors: str = "model") -> Fit:
        """`reply` is to the state's request."""
        converged = self.finished(state)
        if self._model.by_row:
            fit = self._fit_by_row(state, reply, errors)
        else:
            fit = self._fit_of_sums(state, reply)
        fit.statistics["converged"] = converged
        if self.federation.imputed:
            fit.warnings.append(IMPUTED)
        if not converged:
            fit.warnings.append("Newton's method had not converged. Raise rounds.")
        return fit

    @cached_property
    def _model(self) -> Likelihood:
        return self._own or self._built_in()[0]

    @cached_property
    def _response(self) -> Response:
        return Response(self.federation.schema, OWN) if self._own else self._built_in()[1]

    @property
    def _by_site(self) -> bool:
        """Whether each client has an intercept of its own."""
        return False

    @cached_property
    def _further(self) -> dict[str, float]:
        return self._model.start(self.federation.schema)

    @property
    def _start(self) -> np.ndarray:
        federation, model = self.federation, self._model
        intercepts = int(model.by_row or model.ones(federation.schema))
        intercepts = federation.population if self._by_site else intercepts
        return np.r_[np.zeros(federation.schema.inputs + intercepts), [*self._further.values()]]

    @cached_property
    def _at_start(self) -> Reply:
        """Only a resumed run has to ask again."""
        return self.federation.ask(self._about("train", self._start))

    def _begin(self, reply: Reply) -> None:
        if self._own and reply["deviance"] >= CAPPED_LOSS:
            raise InputError(
                f"The derivatives of {type(self._own).__name__} are not finite at the start, where "
                "all coefficients are 0. Check them, and that the model suits the target."
            )
        self._at_start = reply

    def _about(self, phase: str, point: np.ndarray, step: np.ndarray | None = None) -> Request:
        if not self._model.by_row:
            return Request(phase, {"theta": point})
        inputs = self.federation.schema.inputs
        slopes, own = {"theta": point[:inputs]}, {"intercepts": point[inputs:]}
        if step is not None:
            slopes["theta_step"], own["intercepts_step"] = step[:inputs], step[inputs:]
        return Request(phase, slopes, own) if self._by_site else Request(phase, slopes | own)

    def _step(self, state: Arrays, reply: Reply) -> np.ndarray:
        if self._model.by_row:
            return self._system(self.request(state), reply).step()
        return self._inverse(reply["curvature"]) @ reply["gradient"]

    # With derivatives by row.

    def _system(self, request: Request, reply: Reply) -> RowSystem:
        return RowSystem(self.federation, request, reply, lambda: self._aliased)

    @cached_property
    def _aliased(self) -> Aliased:
        """They are judged with rows that weigh alike."""
        request = self._about("train", self._start)
        request = replace(request, options={"even": True})
        reply = self.federation.ask(request)
        inputs = self.federation.schema.inputs
        every = Aliased(np.ones(inputs, bool), np.eye(inputs))
        directions = RowSystem(self.federation, request, reply, lambda: every).directions()
        return Aliased.of(directions.right[:, ~directions.real])

    def _fit_by_row(self, state: Arrays, reply: Reply, errors: str) -> Fit:
        point, separated = state["point"], 0
        system = self._system(self._about("train", point), reply)
        # With so small a step no row's η rises, and a question to real sites is saved.
        if not (isinstance(self._model, Gaussian) or np.abs(system.step()).sum() < 1e-11):
            request = self._about("separated", point, system.step())
            separated = int(self.federation.ask(request)["separated"])
        point, units = system.without_aliased(point), self._response.units
        return Estimates(self._model, units, errors, point, system, separated).fit()

    # With summed derivatives.

    @cached_property
    def _left_out(self) -> np.ndarray:
        """The aliased columns, among θ. They are judged at the start, where rows weigh alike."""
        inputs, left_out = self.federation.schema.inputs, np.zeros(len(self._start), bool)
        order = np.r_[inputs : len(left_out) - len(self._further), :inputs]  # any intercept first
        curvature = self._at_start["curvature"][np.ix_(order, order)]
        # A curvature that has no intercept is a difference, and may be all rounding.
        noise = 0 if self._model.intercept else 1e-14 * self.federation.rows
        left_out[order] = Aliased.among(curvature, noise)
        return left_out

    def _inverse(self, curvature: np.ndarray) -> np.ndarray:
        """Zero for what is left out. A direction whose curvature has faded is very uncertain."""
        block, inverse = np.ix_(~self._left_out, ~self._left_out), np.zeros_like(curvature)
        values, vectors = np.linalg.eigh(curvature[block])
        values = np.abs(values)  # so that a step goes uphill where the likelihood isn't concave too
        inverse[block] = vectors / np.maximum(values, 1e-15 * values.max(initial=1)) @ vectors.T
        return inverse

    def _fit_of_sums(self, state: Arrays, reply: Reply) -> Fit:
        schema, point = self._response.units, state["point"]
        inputs, ones = schema.inputs, int(self._model.ones(schema))
        terms = np.array(["intercept"] * ones + [*schema.terms, *self._further])
        order = np.r_[inputs : inputs + ones, :inputs, inputs + ones : len(point)]  # θ as the terms
        change, blank = np.eye(len(point)), self._left_out[order]
        change[: inputs + ones, : inputs + ones] = to_terms(schema)[1 - ones :, : inputs + ones]
        estimates, covariance = (
            change @ point,
            change @ self._inverse(reply["curvature"]) @ change.T,
        )
        estimates[blank] = covariance[blank] = covariance[:, blank] = np.nan
        fit = Fit(terms.tolist(), estimates, covariance, ratio=self._model.ratio)
        fit.statistics["log_likelihood"] = reply["deviance"] / -2
        if blank.any():
            fit.warnings.append(
                f"These terms are {self.aliased_if}, or follow from earlier terms, so they are "
                f"left out and blank: {listed(terms[blank], 10)}."
            )
        # At a finite optimum the last step is nil. Towards an infinite one, it stays near 1,
        # until the curvature has faded and the error dwarfs even a huge slope.
        has_faded = (np.abs(point[order]) > 100) & (fit.table["p_value"].to_numpy() > 0.99)
        endless = (np.abs(state["step"][order]) > 1e-2) | has_faded
        if self.finished(state) and endless.any():
            fit.warnings.append(
                f"The estimates of {listed(terms[endless], 10)} may really be infinite, as when a "
                "level has no event. Merge rare levels, or leave those terms out."
            )
        return fit


def rows_used(federation: Federation) -> dict[str, Any]:
    """For summary.json, with a note if any rows were held out."""
    held = {part: int(sizes.sum()) for part, sizes in federation.sizes.items() if sizes.any()}
    used, note = held.pop("train"), None
    if held:
        counts = " and ".join(f"{rows:,} {part} rows" for part, rows in held.items())
        keys = " ".join(f"data.{part}_fraction=0" for part in held)
        files = ", and put any rows of data.test_path in data.path" if "test" in held else ""
        note = (
            f"Fitted on {used:,} of {used + sum(held.values()):,} rows: {counts} were left out. "
            f"To use them all, set {keys}{files}."
        )
    return {"rows_used": used, "rows_left_out": sum(held.values()), "note": note}
