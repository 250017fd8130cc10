"""What federated EM found, in the user's units."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from fedsim.base.errors import listed
from fedsim.method.federation import Federation
from fedsim.method.report import Report
from fedsim.protocol.messages import Request
from fedsim.stats.moments import cancels
from fedsim.stats.roots import BEYOND_PRECISION, involved

from . import fedem_coefficients
from .fedem_intercepts import TypicalRow
from .fedem_members import Members
from .fedem_regressions import Regressions
from .fedem_search import Search
from .fedem_starts import tie


def progress(search: Search) -> dict[str, float]:
    best = search.best
    return {
        "log_likelihood": search.in_user_units(best.log_likelihood)[0],
        "components": best.size[0],
        "starts_running": len(search.running),
    } | error_of(search.method.federation, best.theta[0, : best.size[0]])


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
    inference = fedem_coefficients.report(
        search.method, best, order, means, _tangled(search), converged
    )
    title = (
        f"{size} groups, with log-likelihood {chosen['log_likelihood']:.2f}, "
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
    if (tangled := _tangled(search)).any():
        names = listed(np.array(federation.schema.terms)[tangled], 10)
        yield (
            f"These columns are constant or collinear: {names}. Their separate coefficients are "
            f"not unique, and get no standard error. {BEYOND_PRECISION}"
        )
    if len(search.running):
        yield f"EM's search had not ended after {federation.rounds:,} rounds. Raise rounds."
    if len(method.candidates()) > 1 and size == method.max_components < federation.population:
        yield (
            f"BIC chose {size} components, the most that were tried. Raise "
            "strategy.max_components to try more, or set strategy.components."
        )


def _tangled(search: Search) -> np.ndarray:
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
