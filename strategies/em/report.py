"""What federated EM found, in the user's units: each group's coefficients and members."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from fedsim.base.errors import counted, listed
from fedsim.data.schema import Schema
from fedsim.method.federation import Federation
from fedsim.method.strategy import Report
from fedsim.protocol.messages import Request
from fedsim.stats.fit import Fit, covariance_table, printed, to_terms
from fedsim.stats.moments import cancels
from fedsim.stats.roots import BEYOND_PRECISION, involved

from .errors import FEWEST_CLIENTS, MOST_PARAMETERS, Information, slices, widened_root
from .regressions import EmSettings, Regressions
from .search import Search
from .starts import Fits, tie

# -- Each group's intercept at a typical row, for columns such as a year that are never near 0.

FAR = 5.0  # standard deviations between a column's mean and 0
MOST_NAMED = 2  # columns whose values fit in a cell of the table


@dataclass(frozen=True)
class TypicalRow:
    schema: Schema
    encoded: np.ndarray
    deviations: np.ndarray  # of the encoded columns
    name: str

    @classmethod
    def at_means(cls, schema: Schema, moments: np.ndarray) -> "TypicalRow":
        """From the moments of (x, 1, y)."""
        means, squares = (sums[:-2] / moments[-2, -2] for sums in (moments[-2], np.diag(moments)))
        return cls(schema, means, np.sqrt(np.maximum(squares - means**2, 0)), "the columns' means")

    @classmethod
    def at_centres(cls, schema: Schema) -> "TypicalRow":
        """For a private run, which knows only the schema."""
        return cls(schema, np.zeros(schema.inputs), np.ones(schema.inputs), "the columns' centres")

    @property
    def values(self) -> dict[str, float]:
        """In the user's units, by term."""
        scales = self.schema.target_scale / self.schema.to_user_units()[0]
        return dict(zip(self.schema.terms, (self._from_zero * scales).tolist(), strict=True))

    @property
    def to_intercept(self) -> np.ndarray:
        """A change of θ changes the intercept by its product with this."""
        return self.schema.target_scale * np.r_[self.encoded, 1]

    def intercepts(self, theta: np.ndarray) -> np.ndarray:
        return theta @ self.to_intercept + self.schema.target_center

    def shown(
        self, title: str, table: pd.DataFrame, intercepts: pd.DataFrame, note: str = ""
    ) -> dict[str, pd.DataFrame]:
        """The table of coefficients, with these `intercepts` if its own are far from any row."""
        far = np.abs(self._from_zero) > FAR * self.deviations
        if not far.any():
            return {f"{title}. {note}" if note else title: table}
        place = ", ".join(f"{term} = {value:.5g}" for term, value in self.values.items())
        are_numbers = all(self.schema.has_digits([term]) for term in self.schema.terms)
        place = place if are_numbers and len(far) <= MOST_NAMED else self.name
        table, first_rows = table.copy(), table.index[:: len(far) + 1]
        for name, values in intercepts.assign(term=f"intercept at {place}").items():
            table.loc[first_rows, name] = values.to_numpy()
        where = (
            f"The intercepts are at {self.name}, as 0 is far from the values of "
            f"{listed(np.array(self.schema.terms)[far])}; coefficients.csv has those at 0."
        )
        return {f"{title}. {where} {note}".strip(): table}

    @property
    def _from_zero(self) -> np.ndarray:
        """How far the row is from the user's 0, in encoded units."""
        return self.encoded - self.schema.to_user_units()[1][:-1] / self.schema.target_scale


# -- Each group's coefficients in the user's units, with their errors and intervals.

BOUNDLESS = 30.0  # a standard error in η, for a standard deviation of a column


@dataclass
class Errors:
    """For each group, of its terms and then of its intercept at the columns' means."""

    variances: np.ndarray
    degrees: np.ndarray | None = None  # of Student's t
    files: dict[str, pd.DataFrame] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # why some are left out
    warnings: list[str] = field(default_factory=list)
    arbitrary: np.ndarray | bool = False  # which terms a group's own rows don't determine


def coefficient_report(
    method: EmSettings,
    fit: Fits,
    order: np.ndarray,
    means: TypicalRow,
    aliased: np.ndarray,
    converged: bool,
) -> Report:
    """`order` lists the fit's components as they are numbered for the user. `aliased` marks the
    columns that are collinear in all the rows, which have a warning already."""
    schema, theta = method.response.units, fit.theta[0, order]
    terms = ["intercept", *schema.terms, "intercept"]
    if obstacle := _obstacle(method, fit, converged):
        errors = Errors(np.full(len(order) * len(terms), np.nan), notes=[obstacle])
    else:
        errors = _errors(method, fit, order, means, aliased)
    estimates = np.column_stack([schema.coefficients(theta), means.intercepts(theta)]).ravel()
    estimates, ratio = np.where(errors.arbitrary, np.nan, estimates), method.response.family.ratio
    groups = Fit(
        terms * len(order), estimates, None, errors.degrees, ratio, variances=errors.variances
    )
    both = groups.table
    both.insert(0, "component", np.repeat(np.arange(1, len(order) + 1), len(terms)))
    at_means = both.index % len(terms) == len(terms) - 1

    title = f"Each group's regression of {schema.target}"
    if schema.classes is not None and method.response.is_usual:
        title = f"Each group's log-odds that {schema.target} is {schema.classes[1]}"
    elif not method.gaussian:
        title = f"Each group's log of the mean of {schema.target}"
    shown = printed(both)
    if both["std_error"].isna().all():
        shown = shown.filter(["component", "term", "estimate", ratio])
    note = " ".join(errors.notes)
    return Report(
        result={"errors": method.errors or "model", "note": note or None},
        files={"coefficients.csv": both[~at_means].reset_index(drop=True)} | errors.files,
        shown=means.shown(title, shown[~at_means], shown[at_means], note),
        warnings=errors.warnings,
    )


def _obstacle(method: EmSettings, fit: Fits, converged: bool) -> str | None:
    if not converged:
        return "There are no standard errors, as the fit has not converged."
    if method.federation.imputed:
        return (
            "There are no standard errors, as missing cells were filled with means. "
            "data.missing=drop fits the complete rows instead."
        )
    if not Information.affordable(fit):
        return (
            f"There are no standard errors for more than {MOST_PARAMETERS:,} parameters. Use fewer "
            "columns or components."
        )
    return None


def _errors(
    method: EmSettings, fit: Fits, order: np.ndarray, means: TypicalRow, aliased: np.ndarray
) -> Errors:
    schema = method.response.units
    change = np.vstack([to_terms(schema), means.to_intercept])
    terms, numbers = ["intercept", *schema.terms], np.arange(1, len(order) + 1)
    labels = np.array([f"{term}[{number}]" for number in numbers for term in terms])
    in_files = np.tile(np.arange(len(change)) < len(terms), len(order))

    information = Information.of(method, fit, change)
    by_client = method.errors == "cluster" and method.federation.population > 1
    root = widened_root(information) if by_client else information.root
    covariance = information.covariance(change, root)[order][:, :, order].reshape(len(in_files), -1)
    sizes = np.tile(np.linalg.norm(change, axis=1), len(order))
    encoded = (np.sqrt(np.diag(covariance)) / sizes)[in_files]
    warned = np.tile([aliased.any(), *aliased], len(order))
    warnings = list(_error_warnings(method, information, labels, encoded, warned))

    arbitrary = np.zeros(len(in_files), bool)
    if information.curved.all() and information.filled.all():
        arbitrary[in_files] = np.isnan(encoded) & ~warned
    degrees, notes = None, []
    if by_client:
        clients, sliced = information.clients[order].ravel(), slices(information)[order]
        in_slice, lone = np.repeat(sliced, len(change)), clients < FEWEST_CLIENTS
        if sliced.any():
            which = " or ".join(map(str, numbers[sliced]))
            which = "" if sliced.all() else f" for group {which}"
            notes.append(
                f"There are no standard errors{which}: the groups may be only slices of one spread "
                "of clients, which another sample would cut elsewhere. strategy=mixed models such "
                "a spread."
            )
        # Such a term has only the faint weight that another group's client gives this one.
        is_faint = lone[in_files] & (encoded > BOUNDLESS) & method.gaussian
        arbitrary[in_files] |= is_faint
        if is_faint.any():
            notes.append(f"Their group has no rows to tell of these: {listed(labels[is_faint])}.")
        if len(named := labels[(lone & ~in_slice & ~arbitrary)[in_files] & ~np.isnan(encoded)]):
            notes.append(f"These rest on one client, and get no standard error: {listed(named)}.")
        covariance[in_slice | lone] = covariance[:, in_slice | lone] = np.nan
        degrees = np.maximum(clients, FEWEST_CLIENTS) - 1
    table = covariance_table(list(labels), covariance[np.ix_(in_files, in_files)])
    files = {"covariance.csv": table}
    return Errors(np.diag(covariance), degrees, files, notes, warnings, arbitrary)


def _error_warnings(
    method: EmSettings,
    information: Information,
    labels: np.ndarray,
    errors: np.ndarray,
    warned: np.ndarray,
) -> Iterator[str]:
    """`errors` are in the encoded columns' units."""
    blank = listed(labels[np.isnan(errors)], 10)
    if blank and not (information.curved.all() and information.filled.all()):
        yield (
            f"The likelihood is flat or not at a peak, so these get no standard error: {blank}. "
            "Groups that are empty or alike do that. Use fewer components."
        )
    elif np.isnan(errors[~warned]).any():
        yield (
            "These columns are constant or collinear within their group, so they get no estimate "
            f"or no standard error: {blank}."
        )
    if not method.gaussian and np.any(errors > BOUNDLESS):
        yield (
            f"These have huge standard errors: {listed(labels[errors > BOUNDLESS], 10)}. If a "
            "group's target never varies, or a column separates it, they are really infinite. "
            "Use fewer components or columns."
        )


# -- Who is in which group: how many from sums, and by name only where sites let that leave.


@dataclass(frozen=True)
class Members:
    """Of one fit. A client is a member of its most likely group."""

    log_likelihood: float
    counts: np.ndarray  # of each group's clients
    rows: np.ndarray  # and of their training rows
    posterior: np.ndarray  # (clients, groups); NaN where it stays at the site
    names: pd.Index

    @classmethod
    def ask(cls, federation: Federation, fit: Fits, order: np.ndarray, final: bool) -> "Members":
        """`order` lists the components as groups. Sites write down those of the `final` fit."""
        arrays, clients = fit.mixtures() | {"order": order}, np.arange(federation.population)
        sums = federation.ask(Request("members", arrays, options={"final": final}))
        posterior = np.full((len(clients), len(order)), np.nan)
        names = federation.names[: len(clients)]
        if federation.kept_back is not None:
            clients = clients[~federation.kept_back[clients]]
        if len(clients):  # apart from the sums, which must be asked of everyone
            posterior[clients] = federation.ask(Request("posterior", arrays), clients)["posterior"]
        counts = np.rint(sums["counts"]).astype(np.int64)
        return cls(sums["log_likelihood"], counts, sums["rows"], posterior, names)

    @property
    def unknown(self) -> np.ndarray:
        return np.isnan(self.posterior[:, 0])

    @cached_property
    def groups(self) -> np.ndarray:
        """Each client's, counted from 1, or NaN."""
        return np.where(self.unknown, np.nan, self.posterior.argmax(axis=1) + 1)

    def named(self, groups: np.ndarray | int, most: int | None = None) -> list[str]:
        """The known members of these groups, which are counted from 0."""
        return self.names[np.flatnonzero(np.isin(self.groups, groups + 1))[:most]].tolist()


# -- The whole report, with its warnings.


def report(search: Search) -> Report:
    federation, best = search.method.federation, search.best
    schema, size = search.method.response.units, int(best.size[0])
    # Rounded, so that the sums' last digits don't decide between groups of one size.
    order = np.argsort(-np.round(best.weights[0, :size] * federation.population, 6), kind="stable")
    members = Members.ask(federation, best, order, final=True)
    numbers = pd.RangeIndex(1, size + 1, name="component")
    coefficients = pd.DataFrame(
        schema.coefficients(best.theta[0, order]), numbers, ["intercept", *schema.terms]
    )
    weights, sigmas = best.weights[0, order], np.sqrt(best.variance[0, order]) * schema.target_scale

    leaders = search.leaders
    levels = np.where(leaders.size == size, members.log_likelihood, leaders.log_likelihood)
    certainty = federation.ask(Request("certainty", leaders.mixtures()))["certainty"]
    tried = pd.DataFrame(
        {
            "components": leaders.size,
            "log_likelihood": search.in_user_units(levels),
            "bic": search.bic(levels, leaders.size),
            "icl": search.bic(levels + certainty, leaders.size),
            "collapsed": ~leaders.sound,
        }
    )
    chosen = tried[tried["components"] == size].iloc[0]
    examples = [listed(members.named(k, most=3)) for k in range(size)]
    noise = {"sigma": sigmas} if search.method.gaussian else {}
    overview = {"weight": weights, "clients": members.counts, **noise}
    if not members.unknown.all():
        overview["for example"] = examples
    means = TypicalRow.at_means(schema, search.starts.pooled)
    at_means = means.intercepts(best.theta[0, order])
    converged = bool(np.all(search.running.size != size))
    inference = coefficient_report(search.method, best, order, means, _aliased(search), converged)
    title = (
        f"{counted(size, 'group')}, with log-likelihood {chosen['log_likelihood']:.2f}, "
        f"BIC {chosen['bic']:.2f} and ICL {chosen['icl']:.2f}"
    )
    if search.method.components != "auto":
        title += ". Their number was set by strategy.components, not found from the data."
    shown = {title: pd.DataFrame(overview, numbers).reset_index()} | inference.shown
    return Report(
        result={
            "log_likelihood": float(chosen["log_likelihood"]),
            "bic": float(chosen["bic"]),
            "icl": float(chosen["icl"]),
            "family": search.method.response.family.name,
            "converged": converged,
            "components": [
                {"weight": float(weights[k]), "clients": int(members.counts[k])}
                | {name: float(values[k]) for name, values in noise.items()}
                | {"coefficients": row, "intercept_at_means": float(at_means[k])}
                for k, row in enumerate(coefficients.to_dict("records"))
            ],
            "column_means": means.values,
            "candidates": tried.to_dict("records"),
        }
        | inference.result
        | error_of(federation, best.theta[0, :size]),
        clients={"component": members.groups}
        | {f"posterior_{k}": members.posterior[:, k - 1] for k in numbers},
        files=inference.files,
        shown=shown,
        warnings=[*_warnings(search, best.collapsed[0, order], members), *inference.warnings],
    )


def _warnings(search: Search, collapsed: np.ndarray, members: Members) -> Iterator[str]:
    method, size = search.method, len(collapsed)
    federation = method.federation
    if members.unknown.any():
        yield (
            "These clients' memberships stay at their sites, which don't set allow_rows, so they "
            f"are blank in clients.csv: {listed(members.names[members.unknown])}. Each operator "
            "has them in the site's folder, as runs/ID/memberships.csv."
        )
    for k in range(size):
        if collapsed[k]:
            yield (
                f"Component {k + 1} collapsed: it is empty or fits its rows exactly, so the "
                "likelihood means little. Use fewer components."
            )
        if members.counts[k] == 1 and federation.population > 1:
            (name,) = members.named(k) or ["so its coefficients are that client's own"]
            yield f"Component {k + 1} has only one client, {name}."
    # A start that collapsed while behind is no loss.
    rivals = search.set_aside.log_likelihood[search.set_aside.size == size]
    if np.any(rivals - tie(rivals) > search.best.log_likelihood) and not collapsed.any():
        yield (
            f"{search.collapses[size]} of the starts had to go, as a component collapsed: "
            "it emptied, or fitted some clients exactly."
        )
    yield from _set_aside(search)
    if method.learns_noise and not collapsed.any() and _exact(search):
        yield (
            "Every group fits its rows to within rounding error, so sigma, the likelihood and BIC "
            "mean little. If there is noise, it is too small beside the largest values: fit the "
            "clients that have those in a run of their own."
        )
    if (aliased := _aliased(search)).any():
        terms = np.array(federation.schema.terms)[aliased]
        advice = "Leave out a column that the others imply."
        advice = BEYOND_PRECISION if federation.schema.has_digits(terms) else advice
        yield (
            f"These columns are constant or collinear: {listed(terms, 10)}. Their separate "
            f"coefficients are not unique, and get no standard error. {advice}"
        )
    if len(search.running):
        yield f"EM's search had not ended after {federation.rounds:,} rounds. Raise rounds."
    if len(method.candidates()) > 1 and size == method.max_components < federation.population:
        yield (
            f"BIC chose {size} components, the most that were tried. Raise "
            "strategy.max_components to try more, or set strategy.components."
        )


def _aliased(search: Search) -> np.ndarray:
    return involved(search.starts.null)[:-1]


def _set_aside(search: Search) -> Iterator[str]:
    """Of larger sizes, which BIC would have chosen if they had not collapsed."""
    federation, best, fits = search.method.federation, search.best, search.set_aside
    better = search.bic(fits.log_likelihood, fits.size) < search.bic(best.log_likelihood, best.size)
    fits = fits[better & (fits.size > best.size)]
    stuck = search.champions.size[~search.champions.sound] == best.size + 1
    for number, size in enumerate(fits.size):
        members = Members.ask(federation, fits[number : number + 1], np.arange(size), final=False)
        collapsed = np.flatnonzero(fits.collapsed[number])
        rows = members.rows[collapsed].max(initial=0)
        # Any few rows can be fitted exactly, which is news only if the search got no further.
        if rows > 2 * search.starts.rank or (rows and size == best.size + 1 and stuck.any()):
            names = members.named(collapsed)
            if unnamed := members.counts[collapsed].sum() - len(names):
                names.append(f"{unnamed:,} whose sites keep their memberships")
            yield (
                f"Larger sizes were set aside: fits with {listed(fits.size[number:], 10)} "
                "components scored better, but a component collapsed, as it fits the rows of "
                f"these clients exactly: {listed(names, 10)}. That happens "
                "with a constant target or very few rows. They may be a group of their own: leave "
                "them out, or give the noise level as strategy.sigma."
            )
            return


def _exact(search: Search) -> bool:
    federation, best = search.method.federation, search.best
    if not cancels(best.theta, best.variance)[best.used].all():
        return False
    sums = federation.ask(Request("train", best.mixtures()))["moments"]
    solved = Regressions.solve(federation, best, sums, search.careful)
    return bool(np.all(solved.variance <= solved.floor))


def error_of(federation: Federation, theta: np.ndarray) -> dict[str, float]:
    """For generated data, the paper's error: max_k ‖θ_k − θ*_k‖ over the slopes, once matched."""
    truth = federation.truth.get("theta")
    if truth is None or len(truth) != len(theta):
        return {}
    slopes = federation.schema.coefficients(theta)[:, 1:]
    gaps = np.linalg.norm(slopes[:, None] - truth, axis=2)
    if len(set(gaps.argmin(axis=1))) == len(gaps):  # each has its nearest
        return {"error": float(gaps.min(axis=1).max())}
    from scipy.optimize import linear_sum_assignment  # slow to load

    return {"error": float(gaps[linear_sum_assignment(gaps)].max())}
