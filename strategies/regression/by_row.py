"""A likelihood `by_row`, such as a family's: its Newton step, and its three kinds of error.

The intercepts (one, or one for each site) are eliminated before the solve, so that it stays the
size of the slopes however many sites there are. With c_j, w_j and r_j their terms:

    S = XᵀWX − Σ_j c_j c_jᵀ / w_j      δβ = S⁻¹ (Xᵀr − Σ_j c_j r_j / w_j)
    δa_j = (r_j − c_j·δβ) / w_j
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from fedsim.base.errors import listed
from fedsim.data.schema import Schema
from fedsim.method.federation import Federation
from fedsim.protocol.messages import Reply, Request
from fedsim.stats import roots
from fedsim.stats.families import Family, Gaussian, Poisson, Proportion, QuasiPoisson
from fedsim.stats.fit import Fit
from fedsim.stats.likelihood import Likelihood

from .weights import Weighing


class RowSystem:
    """`aliased` gives the columns to do without, and is called only if there may be any.

    That is a matter of the columns alone. Under separation the weights hide directions too.
    """

    def __init__(
        self,
        federation: Federation,
        request: Request,
        reply: Reply,
        aliased: Callable[[], roots.Aliased],
    ) -> None:
        self.federation, self.request, self.reply = federation, request, reply
        self.own_curvature = np.maximum(reply["own_curvature"], 1e-300)
        if not federation.schema.has_intercept:  # infinitely stiff, it stays 0
            self.own_curvature = np.full(1, np.inf)
        # For each intercept, the weighted mean of its rows.
        self.means = reply["cross"] / self.own_curvature[:, None]
        curvature = reply["curvature"] - reply["cross"].T @ self.means
        self.whitening = roots.Whitening(curvature, np.diag(reply["curvature"]))

        clear = self.whitening.values > roots.FAINT
        self.aliased = roots.Aliased.of(np.zeros((len(clear), 0))) if clear.all() else aliased()
        self.rank = int(np.count_nonzero(~self.aliased.columns))
        # The slopes' covariance is factor · factorᵀ, which as one matrix would lose digits.
        if clear.sum() >= self.rank:
            self.factor = self.whitening.basis[:, len(clear) - self.rank :]
            self.known = np.ones(self.rank, bool)
        else:
            directions = self.directions()
            self.factor = (directions.right / np.maximum(directions.lengths, 1))[:, : self.rank]
            self.known = directions.real[: self.rank]
        self.factor = self.aliased.removed(self.factor)

    def directions(self) -> roots.Directions:
        """Of the curvature in full precision, which takes a second question."""
        reply = self.ask_in_basis("magnified", self.whitening.basis)
        errors = roots.rounding(
            self.federation.schema,
            np.diag(self.reply["curvature"]),
            self.reply["own_curvature"].sum(),
            single=bool(reply["single"]),
        )
        return roots.Directions.of(self.whitening.root(reply["magnified"]), errors)

    def ask_in_basis(self, phase: str, basis: np.ndarray, **options: str) -> Reply:
        """A question at the same point, about the columns less their `means`, times the basis."""
        arrays, rows = self.request.arrays | {"basis": basis}, dict(self.request.rows)
        if rows:  # each site has its own intercept
            rows["means"] = self.means
        else:
            arrays["means"] = self.means
        return self.federation.ask(Request(phase, arrays, rows, self.request.options | options))

    def without_aliased(self, point: np.ndarray) -> np.ndarray:
        """The slopes and intercepts that give the same fit with no aliased column."""
        slopes, intercepts = np.split(point, [len(self.factor)])
        kept = self.aliased.removed(slopes)
        return np.r_[kept, intercepts + self.means @ (slopes - kept)]

    def step(self) -> np.ndarray:
        """For the slopes, and then for the intercepts."""
        own_gradient, factor = self.reply["own_gradient"], self.factor[:, self.known]
        slopes = factor @ ((self.reply["gradient"] - own_gradient @ self.means) @ factor)
        return np.concatenate([slopes, own_gradient / self.own_curvature - self.means @ slopes])


# -- The covariance H⁻¹ M H⁻¹, with u_i a row's score and m the number of clients.
#
#     model  M = φH        robust  M = Σ_i u_i u_iᵀ        cluster  M = m/(m − 1) Σ_j u_j u_jᵀ
#
# where u_j sums a client's scores. All is held in coordinates where H is diagonal: γ, for which the
# slopes are factor · γ, and for each intercept the level α_j at the weighted mean of its rows.

FALSE_ALARMS = 0.01  # about the most that clients who are alike get the warning
MISLEADING = 1.25  # an error that is too small by this factor makes a 95% interval one of 88%


@dataclass(frozen=True)
class Covariance:
    """Levels are uncorrelated with each other, as no row and no client has two."""

    slopes: np.ndarray  # of γ
    cross: np.ndarray  # of each level with γ
    levels: np.ndarray  # the variance of each

    @classmethod
    def of(
        cls, errors: str, system: RowSystem, spread: Reply, dispersion: float, factor: float = 1
    ) -> "Covariance":
        weights, rank = system.own_curvature, system.rank
        if errors == "model":
            return cls(
                dispersion * np.eye(rank), np.zeros((len(weights), rank)), dispersion / weights
            )
        if errors != "cluster":  # the clients have summed each person's scores
            rows, cross, own = (factor * spread[name] for name in ("by_row", "cross", "own"))
            return cls(rows, cross / weights[:, None], own / weights / weights)
        meat = _by_client(system, spread)
        if spread.rows:  # a client's residuals sum to zero about its own intercept
            return cls(meat[:-1, :-1], np.zeros((len(weights), rank)), weights * np.nan)
        return cls(meat[:-1, :-1], meat[-1:, :-1] / weights, meat[-1, -1] / weights / weights)

    def variances(self, own: float, levers: np.ndarray, factor: np.ndarray) -> np.ndarray:
        """Of the intercepts own · α + levers · γ, and then of the slopes factor · γ."""
        intercepts = own**2 * self.levels + np.vecdot(
            levers, 2 * own * self.cross + levers @ self.slopes
        )
        return np.r_[intercepts, np.vecdot(factor @ self.slopes, factor)]

    def matrix(self, own: float, levers: np.ndarray, factor: np.ndarray) -> np.ndarray:
        """Of the same terms as `variances`. With no levers, it is that of the slopes alone."""
        count, both = len(levers), np.vstack([levers, factor])
        matrix, mixed = both @ self.slopes @ both.T, own * self.cross[:count] @ both.T
        matrix[:count] += mixed
        matrix[:, :count] += mixed.T
        matrix[:count, :count] += np.diag(own**2 * self.levels[:count])
        return (matrix + matrix.T) / 2


def understated(system: RowSystem, spread: Reply) -> tuple[np.ndarray, np.ndarray]:
    """For each slope and then the level: the cluster error over the robust one, and ν + 1.

    The ratio is given as 1 unless it is large and beyond chance. If rows are independent, its
    square is about χ²_ν/ν, where ν + 1 = (Σ v_j)²/Σ v_j² counts clients by their shares v_j of
    the variance.
    """
    meat, factor = _by_client(system, spread), system.factor
    by_client = np.r_[np.vecdot(factor @ meat[:-1, :-1], factor), meat[-1, -1]]
    by_row = np.r_[np.vecdot(factor @ spread["by_row"], factor), spread["own"].sum()]
    with np.errstate(all="ignore"):  # a perfect fit has no spread at all
        ratios = by_client / by_row
        degrees = np.maximum(by_row**2 / spread["squared_shares"] - 1, 1)
        beyond_chance = special.chdtrc(degrees, degrees * ratios) < FALSE_ALARMS / len(ratios)
        return np.sqrt(np.where(beyond_chance & (ratios > MISLEADING**2), ratios, 1)), degrees + 1


def _by_client(system: RowSystem, spread: Reply) -> np.ndarray:
    clients = system.federation.population
    return spread["by_client"] * clients / max(1, clients - 1)


# -- The estimates and their errors in the user's units, and what to warn of.

MOST_COVARIANCES = 1000  # terms in covariance.csv, which grows with their square
FEW_CLUSTERS = 30
FEW_EFFECTIVE = 10  # clients, counted by their shares of a term's variance


@dataclass
class Estimates:
    likelihood: Likelihood
    schema: Schema  # in the linear predictor's units
    weighing: Weighing
    point: np.ndarray
    system: RowSystem
    separated: int  # how many rows are fitted with certainty

    def __post_init__(self) -> None:
        self.federation = self.system.federation
        self.is_linear = isinstance(self.likelihood, Gaussian)
        self.has_dispersion = isinstance(self.likelihood, Gaussian | QuasiPoisson)
        self.intercepts = ["intercept"] if self.schema.has_intercept else []
        if self.system.reply.rows:
            names = self.federation.names[: self.federation.population]
            self.intercepts = [f"intercept[{name}]" for name in names]
        self.used, self.errors = round(self.weighing.rows), self.weighing.errors
        self.freedom = self.used - self.system.rank - len(self.intercepts)
        self.deviance = self.system.reply["deviance"] * self.schema.target_scale**2
        self.aliased = self.system.aliased.columns

    def fit(self) -> Fit:
        fit = self._coefficients()
        fit.statistics = {"log_likelihood": self._log_likelihood()}
        if isinstance(self.likelihood, Family):
            fit.statistics["deviance"] = self.deviance
        if isinstance(self.likelihood, QuasiPoisson):
            fit.statistics |= {"log_likelihood": None, "dispersion": self._dispersion()}
        fit.statistics["degrees_of_freedom"] = self.freedom
        fit.warnings = self._warnings_of_fit() + self._warnings_of_errors()
        return fit

    @cached_property
    def _spread(self) -> Reply:
        return self.system.ask_in_basis("spread", self.system.factor, errors=self.errors)

    def _coefficients(self) -> Fit:
        system, schema = self.system, self.schema
        slopes, intercepts = np.split(self.point, [schema.inputs])
        to_slopes, to_intercept, shift = schema.to_user_units()
        from_slopes, from_own = to_intercept[:-1], to_intercept[-1]
        estimates = np.r_[from_own * intercepts + from_slopes @ slopes + shift, to_slopes * slopes]

        # An intercept errs by its own noise, and by the slopes' errors over the distance to zero.
        lever = from_slopes - from_own * system.means
        levers, factor = lever @ system.factor, to_slopes[:, None] * system.factor
        few = self.weighing.factor(self.federation.population)
        covariance = Covariance.of(self.errors, system, self._spread, self._dispersion(), few)
        variances = covariance.variances(from_own, levers, factor)
        if self.errors != "model":
            # What only one row or client informs has a score of 0 there, and would seem exact.
            plain = Covariance.of("model", system, self._spread, self._dispersion())
            least = np.where(np.r_[np.zeros(len(levers), bool), self._rest_on_one()], 0.25, 1e-10)
            usual = plain.variances(from_own, levers, factor)
            if not self.has_dispersion:  # which would have the weights' unit already
                usual = usual * self.weighing.usual_weight
            variances[variances < least * usual] = np.nan
        aliased = len(levers) + np.flatnonzero(self.aliased)
        estimates[aliased] = variances[aliased] = np.nan

        terms = [*self.intercepts, *schema.terms]
        kept = slice(len(estimates) - len(terms), None)
        matrix, ratio = None, self.likelihood.ratio
        if schema.inputs <= MOST_COVARIANCES:
            count = len(self.intercepts) if len(terms) <= MOST_COVARIANCES else 0
            matrix = covariance.matrix(from_own, levers[:count], factor)
            blank = np.isnan(variances[len(variances) - len(matrix) :])
            matrix[blank] = matrix[:, blank] = np.nan
        return Fit(
            terms, estimates[kept], matrix, self._degrees(), ratio, variances=variances[kept]
        )

    def _rest_on_one(self) -> np.ndarray:
        """Of each slope: whether one client, person or row has nearly all that is known of it."""
        whole = np.vecdot(self.system.factor, self.system.factor)
        return self._spread["squared_parts"] > 0.8 * whole**2

    def _dispersion(self) -> float:
        """In the encoded target's units."""
        if not self.has_dispersion:
            return 1.0
        squares = self.system.reply["deviance"] if self.is_linear else self._spread["pearson"]
        return squares / self.freedom if self.freedom > 0 else np.nan

    def _degrees(self) -> int | None:
        if self.errors == "cluster":
            return self.federation.population - 1
        if not self.has_dispersion:
            return None
        return self.weighing.people - 1 if self.errors == "person" else self.freedom

    def _log_likelihood(self) -> float:
        if not self.is_linear:
            return float(self._spread["log_density"])
        with np.errstate(divide="ignore"):  # a perfect fit
            return float(-self.used / 2 * (1 + np.log(2 * np.pi * self.deviance / self.used)))

    def _warnings_of_fit(self) -> list[str]:
        warnings = []
        if self.aliased.any():
            terms = np.array(self.schema.terms)[self.aliased]
            advice = f" {roots.BEYOND_PRECISION}" if self.schema.has_digits(terms) else ""
            warnings.append(
                "These columns are constant, or collinear with earlier ones, so they are left out "
                f"and have no estimate: {listed(terms, 10)}.{advice}"
            )
        if self.separated:
            rows = "1 row is" if self.separated == 1 else f"{self.separated:,} rows are"
            has_classes = isinstance(self.likelihood, Proportion) or bool(self.schema.classes)
            has_classes &= not isinstance(self.likelihood, Poisson)
            what = "separates the classes" if has_classes else "has only zeros"
            warnings.append(
                f"{rows} fitted with certainty: a column or a site {what}. Estimates that are "
                "huge, or have huge standard errors, are really infinite. Merge rare levels, or "
                "leave out what sets those rows apart."
            )
        return warnings

    def _warnings_of_errors(self) -> list[str]:
        few = few_clusters(self.weighing, self.federation.population)
        if self.errors == "cluster" or self.separated or self.freedom <= 0:
            return few
        return few + self._warn_of_clients() + self._warn_of_dispersion()

    def _warn_of_clients(self) -> list[str]:
        ratios, clients = understated(self.system, self._spread)
        ratios[np.r_[self.aliased, self.intercepts != ["intercept"]]] = 1
        exact = self._dispersion() < 1e-20  # what is left is rounding
        if exact or not (ratios > 1).any():
            return []
        worst_first = np.argsort(-ratios)[: np.count_nonzero(ratios > 1)]
        names = listed(np.array([*self.schema.terms, "intercept"])[worst_first], 5)
        return [
            "The clients differ more than chance explains, so these intervals hold only for these "
            f"clients. For clients in general, errors are up to {ratios.max():.1f} times as large, "
            f"for: {names}. {self._remedy(ratios > 1, clients)}"
        ]

    def _remedy(self, differing: np.ndarray, clients: np.ndarray) -> str:
        """Cluster errors are advised only where every term rests on enough clients."""
        has_error = np.r_[~self.aliased, self.intercepts == ["intercept"]]
        enough = self.federation.population >= FEW_CLUSTERS
        if enough and np.all(clients[has_error] >= FEW_EFFECTIVE):
            return "Use strategy.errors=cluster."
        if self.is_linear:
            return (
                "Use strategy=mixed, with a random slope for each such term that varies within "
                "clients, as in (1 + age | client)."
            )
        remedy = (
            "There are too few clients for cluster errors. strategy=meta shows how their effects "
            "differ."
        )
        if differing[-1]:
            remedy += " strategy.site_intercepts=true compares rows only within each client."
        return remedy

    def _warn_of_dispersion(self) -> list[str]:
        if type(self.likelihood) not in (Poisson, Proportion) or self.errors != "model":
            return []
        others = ""
        if isinstance(self.likelihood, Poisson):
            others = ", or strategy.family=negative_binomial or quasipoisson"
        remedy = f"Use strategy.errors=robust{others}."
        return overdispersion(self.likelihood, self._spread["pearson"], self.freedom, remedy)


def overdispersion(family: Likelihood, pearson: float, freedom: float, remedy: str) -> list[str]:
    if (
        not 0 < freedom * MISLEADING**2 <= pearson
        or special.chdtrc(freedom, pearson) > FALSE_ALARMS
    ):
        return []
    kind = "Poisson" if isinstance(family, Poisson) else "binomial"
    return [
        f"The counts vary {pearson / freedom:.1f} times as much as {kind} counts do. They are "
        f"overdispersed, so these errors may be too small. {remedy}"
    ]


def few_clusters(weighing: Weighing, clients: int) -> list[str]:
    count, what = (weighing.people, "people") if weighing.people else (clients, "clients")
    if weighing.errors not in ("cluster", "person") or count >= FEW_CLUSTERS:
        return []
    return [
        f"Cluster errors from only {count} {what} are unreliable, and can be several times too "
        "small. Report none that is smaller than with strategy.errors=model."
    ]
