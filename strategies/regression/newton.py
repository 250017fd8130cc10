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
from scipy import special

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed
from fedsim.data.dataset import LEFT_OUT
from fedsim.method.federation import Federation
from fedsim.protocol.messages import Reply, Request
from fedsim.stats.families import CAPPED_LOSS, FURTHER, OWN, Gaussian, Response
from fedsim.stats.fit import Fit
from fedsim.stats.likelihood import Layout, Likelihood, Scored, named_likelihood
from fedsim.stats.roots import Aliased

from .by_row import Estimates, RowSystem, few_clusters
from .inference import Regression
from .weights import Errors, Weighing, check_errors, require_scores

TOLERANCE = 1e-12  # on the relative gain in the likelihood
FAR_TOO_SMALL = 0.01  # a sandwich variance, as a share of the model's
NO_LIKELIHOOD = (
    "strategy.against compares likelihoods, which takes independent rows, the model's errors and "
    "at most frequency weights. Leave it out, and read Wald's tests in tests.csv."
)
IMPUTED = (
    "This run began by filling missing cells with means, which the standard errors don't allow "
    "for. Start a new run, which uses the complete rows."
)


@dataclass(kw_only=True)
class Newton(Regression):
    """The state's `point` is θ, and for a likelihood `by_row` then the intercepts."""

    likelihood: Any = None  # a block that names the user's own
    errors: Errors = "auto"

    aliased_if: ClassVar[str] = "constant"  # a term that is left out is this, or collinear
    infinite_if: ClassVar[str] = "only one outcome"

    def __post_init__(self) -> None:
        super().__post_init__()
        self._own = None if self.likelihood is None else named_likelihood(self.likelihood)

    @abstractmethod
    def _built_in(self) -> tuple[Likelihood, Response]: ...

    def initial_state(self) -> Arrays:
        if self.against is not None:
            _ = self._weighing  # so that it refuses before round 1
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
        if self._model.longest_step is not None:  # such a deviance has more rounding than its slope
            gain, step = min(gain, reply["gradient"] @ step), self._shortened(step, reply)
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
        super().check()
        check_errors(self.federation, self.errors)
        schema = self.federation.schema
        require_scores(model, schema, self.errors)
        if self.against is not None and (self.errors not in ("auto", "model") or schema.balanced):
            raise InputError(NO_LIKELIHOOD)
        if model.by_row and (self._further or not model.intercept):
            raise InputError(
                f"With by_row, {name} must have an intercept and no further parameters. Leave "
                "by_row out, and give the derivatives by theta."
            )
        if taken := self._further.keys() & {"intercept", *schema.terms}:
            raise InputError(f"{name}.start names {listed(taken)}, as a term is named. Rename it.")

    @cached_property
    def _weighing(self) -> Weighing:
        with self.federation.channel.uncounted():
            weighing = Weighing.of(self.federation, self.errors)
        is_comparable = weighing.errors == "model" and weighing.has_likelihood
        if self.against is not None and not is_comparable:
            raise InputError(NO_LIKELIHOOD)
        return weighing

    def _fit(self, state: Arrays, reply: Reply) -> Fit:
        """`reply` is to the state's request."""
        converged = self.finished(state)
        if self._model.by_row:
            fit = self._fit_by_row(state, reply)
        else:
            fit = self._fit_of_sums(state, reply)
        fit.statistics["converged"] = converged
        if self.federation.imputed:
            fit.warnings.append(IMPUTED)
        if not converged:
            far = " It starts from coefficients of 0, so also rescale a target that is far from 1."
            fit.warnings.append(
                f"Newton's method had not converged. Raise rounds.{far if self._own else ''}"
            )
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
        intercepts = federation.population if self._by_site else 1
        count = federation.schema.inputs + intercepts if model.by_row else self._layout.coefficients
        return np.r_[np.zeros(count), [*self._further.values()]]

    @cached_property
    def _layout(self) -> Layout:
        return self._model.layout(self._response.units)

    @cached_property
    def _at_start(self) -> Reply:
        """Only a resumed run has to ask again."""
        with self.federation.channel.uncounted():
            return self.federation.ask(self._about("train", self._start))

    def _begin(self, reply: Reply) -> None:
        if self._own and reply["deviance"] >= CAPPED_LOSS:
            raise InputError(
                f"The derivatives of {type(self._own).__name__} are not finite at the start, where "
                "all coefficients are 0. Check them, and that the model suits the target."
            )
        self._at_start = reply

    def _about(self, phase: str, point: np.ndarray, step: np.ndarray | None = None) -> Request:
        smaller = {} if self.without is None else {"without": self.without}
        if not self._model.by_row:
            return Request(phase, {"theta": point} | smaller)
        inputs = self.federation.schema.inputs
        slopes, own = {"theta": point[:inputs]} | smaller, {"intercepts": point[inputs:]}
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
        request = replace(self._about("train", self._start), options={"even": True})
        inputs = self.federation.schema.inputs
        every = Aliased(np.ones(inputs, bool), np.eye(inputs))
        with self.federation.channel.uncounted():
            reply = self.federation.ask(request)
            directions = RowSystem(self.federation, request, reply, lambda: every).directions()
        return Aliased.of(directions.right[:, ~directions.real])

    def _collinear(self, state: Arrays, reply: Reply) -> np.ndarray:
        """The directions in which `point` can move with no change to the fit, as columns."""
        if self._model.by_row:
            system = self._system(self.request(state), reply)
            return np.vstack([system.aliased.null, -system.means @ system.aliased.null])
        start = self._at_start["curvature"]
        return (np.eye(len(start)) - self._inverse(start) @ start)[:, self._left_out]

    def _fit_by_row(self, state: Arrays, reply: Reply) -> Fit:
        point, separated = state["point"], 0
        system = self._system(self._about("train", point), reply)
        # With so small a step no row's η rises, and a question to real sites is saved.
        if not (isinstance(self._model, Gaussian) or np.abs(system.step()).sum() < 1e-11):
            request = self._about("separated", point, system.step())
            separated = int(self.federation.ask(request)["separated"])
        point, units = system.without_aliased(point), self._response.units
        return Estimates(self._model, units, self._weighing, point, system, separated).fit()

    # With summed derivatives.

    @cached_property
    def _left_out(self) -> np.ndarray:
        """The aliased columns, among θ. They are judged at the start, where rows weigh alike."""
        left_out = np.zeros(len(self._start), bool)
        order = self._layout.order[: self._layout.coefficients]  # any intercept first
        curvature = self._at_start["curvature"][np.ix_(order, order)]
        # A curvature that has no intercept is a difference, and may be all rounding.
        weight = self._weighing.statistics.get("sum_of_weights", self.federation.rows)
        noise = 0 if self._model.intercept else 1e-14 * weight
        left_out[order] = Aliased.among(curvature, noise)
        return left_out

    def _inverse(self, curvature: np.ndarray) -> np.ndarray:
        """Zero for what is left out. A direction whose curvature has faded is very uncertain."""
        block, inverse = np.ix_(~self._left_out, ~self._left_out), np.zeros_like(curvature)
        values, vectors = np.linalg.eigh(curvature[block])
        values = np.abs(values)  # so that a step goes uphill where the likelihood isn't concave too
        inverse[block] = vectors / np.maximum(values, 1e-15 * values.max(initial=1)) @ vectors.T
        return inverse

    def _shortened(self, step: np.ndarray, reply: Reply) -> np.ndarray:
        """While the coefficients are far off, any further parameters wait for them."""
        count, longest = self._layout.coefficients, self._model.longest_step
        start = self._at_start["curvature"][:count, :count]
        usual = np.abs(np.diag(start)).sum() / max(count, 1) or 1

        def length(step: np.ndarray) -> float:
            """About the root mean square of the change in η."""
            squares = abs(step[:count] @ start @ step[:count]) / usual
            return max(np.sqrt(squares), np.abs(step[count:]).max(initial=0)) / longest

        moves = np.arange(len(step)) < count
        inverse = self._inverse(reply["curvature"] * np.outer(moves, moves))
        alone = inverse @ (reply["gradient"] * moves)
        step = alone if length(alone) > 1 else step
        return step / max(1, length(step))

    def _covariance(self, state: Arrays, reply: Reply, statistics: dict[str, Any]) -> np.ndarray:
        """Of θ. It adds the likelihood's own measures to `statistics`."""
        errors = self._weighing.errors
        if not isinstance(self._model, Scored):
            return self._inverse(reply["curvature"])
        request = replace(self._about("sandwich", state["point"]), options={"errors": errors})
        sums = self.federation.ask(request).sums
        if "deviance" in sums:
            statistics["deviance"] = sums["deviance"]
        bread = self._inverse(sums["information"])
        if errors == "model":
            return bread
        # As in R, a Cox model's has no factor for people.
        is_plain = errors == "person" and self.federation.schema.is_survival
        factor = 1 if is_plain else self._weighing.factor(self.federation.population)
        return factor * bread @ sums["meat"] @ bread

    def _fit_of_sums(self, state: Arrays, reply: Reply) -> Fit:
        layout, point, clients = self._layout, state["point"], self.federation.population
        terms, order, change = np.array(layout.terms), layout.order, layout.change
        statistics, blank = {"log_likelihood": reply["deviance"] / -2}, self._left_out[order]
        estimates = change @ point
        covariance = change @ self._covariance(state, reply, statistics) @ change.T
        estimates[blank], unknown = np.nan, blank
        if self._weighing.errors != "model":
            # What only one row or client informs has a score of 0 there, and would seem exact.
            plain = np.vecdot(change @ self._inverse(reply["curvature"]), change)
            # Sampling weights give the model's variance no one unit.
            least = FAR_TOO_SMALL if self._weighing.has_likelihood else 1e-10
            if self._weighing.errors == "cluster":  # a few clients may agree by chance
                least = min(least, special.chdtri(clients - 1, 1 - 1e-6) / (clients - 1))
            unknown = blank | (np.diag(covariance) < least * plain * self._weighing.usual_weight)
        covariance[unknown] = covariance[:, unknown] = np.nan
        degrees = clients - 1 if self._weighing.errors == "cluster" else None
        fit = Fit(layout.terms, estimates, covariance, degrees, self._model.ratio, statistics)
        fit.classes, fit.further = layout.classes, len(terms) - layout.coefficients
        fit.warnings += few_clusters(self._weighing, clients)
        schema = self.federation.schema
        blank[layout.coefficients - schema.inputs + schema.fixed_inputs :] = False  # only random
        if blank.any():
            fit.warnings.append(
                f"These terms are {self.aliased_if}, or follow from earlier terms, so they are "
                f"left out and blank: {listed(dict.fromkeys(terms[blank]), 10)}."
            )
        # At a finite optimum the last step is nil. Towards an infinite one, it stays near 1,
        # until the curvature has faded and the error dwarfs even a huge slope.
        has_faded = np.abs(point[order]) > 100
        if self._own is None:  # its η has no unit
            has_faded |= np.diag(covariance) > 1e4 * np.vecdot(change, change)
        has_faded &= fit.table["p_value"].to_numpy() > 0.99
        moves = np.abs(change @ state["step"]) / np.linalg.norm(change, axis=1)
        endless = (moves > 1e-2) | has_faded
        endless[layout.coefficients :] &= self._own is not None  # fedsim's own speak for themselves
        if self.finished(state) and endless.any():
            fit.warnings.append(
                f"The estimates of {listed(np.array(fit.labels)[endless], 10)} may really be "
                f"infinite, as when a level has {self.infinite_if}. Merge rare levels, or leave "
                "those terms out."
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
    missing = federation.missing
    incomplete = 0 if missing is None or LEFT_OUT not in missing else int(missing[LEFT_OUT].sum())
    return {"rows_used": used, "rows_left_out": incomplete + sum(held.values()), "note": note}
