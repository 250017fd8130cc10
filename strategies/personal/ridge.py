"""Weighted training in closed form, for linear regression.

A client's mean loss is a quadratic form in its moments, so a weighted mix of losses is ridge
regression on the same mix of moments. A recipe blends the weights of a target with n rows as

    ω = own · e_t + (1 − own) ((1 − pooled) · proposal + pooled · everyone),   own = n / (n + rows)

and then moves the intercept n / (n + offset_rows) of the way to the target's own mean residual.
Where validation favours it, a mixed model takes the recipes' place.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import product

import numpy as np
import pandas as pd

from fedsim.base import console
from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed
from fedsim.data.schema import Schema
from fedsim.protocol.messages import Reply, Request
from fedsim.stats.moments import elimination_pays, least_squares, solve_by_elimination, unpack
from fedsim.stats.roots import Whitening, involved

from .learners import PersonalSettings

# -- Each client's regression, shrunk towards everyone's by a learnt covariance, as lme4 does.
#
# Weights on losses pull a client's intercept and slopes towards its peers' all at one rate. But
# where clients differ much in level, the peers' pooled slope is not the one within a client, and
# the level wants no pull at all. With θ_t = β + b_t, b_t ~ N(0, σ²Ψ), and G_t = XᵀX:
#
#     C_t = (Ψ⁻¹ + G_t)⁻¹      b_t = C_t Xᵀ(y − Xβ)      Ψ ← mean of (b_t b_tᵀ / σ² + C_t)
#
# The last is EM's step. β and σ² are those of generalised least squares.

STEPS, TOLERANCE = 60, 1e-3


def shrunk(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each client's θ, and the share of it that is its own, from packed moments."""
    m, rows = unpack(moments), moments[:, -3].sum()
    total, cross, gram = m.sum(axis=0), m[:, :-1], m[:, :-1, :-1]
    psi = identity = np.eye(gram.shape[1])
    for _ in range(STEPS):
        c = np.linalg.solve(identity + psi @ gram, psi[None])
        pulled = c @ cross
        beta, squares = least_squares(_less(total, np.tensordot(cross, pulled, ((0, 1), (0, 1)))))
        b = pulled @ np.append(-beta, 1)
        variance = max(squares / rows, 1e-8)
        before, psi = psi, b.T @ b / (variance * len(b)) + c.mean(axis=0)
        if np.allclose(psi, before, rtol=TOLERANCE, atol=0):
            break
    return beta + b, np.einsum("tab,tba->t", c, gram) / len(beta)


def _less(total: np.ndarray, part: np.ndarray) -> np.ndarray:
    """The difference, whose diagonal rounding mustn't make negative."""
    rest = total - part
    np.fill_diagonal(rest, np.maximum(rest.diagonal(), 1e-14 * total.diagonal()))
    return rest


def excess(losses: np.ndarray, others: np.ndarray, rows: np.ndarray) -> float:
    """How much larger the clients' held-out errors are than the others, in standard errors.

    They are compared as roots, so that a few clients with large errors don't decide it.
    """
    gaps = (np.sqrt(rows * losses.clip(0)) - np.sqrt(rows * others.clip(0)))[rows > 0]
    return float(gaps.mean() / max(gaps.std(ddof=1), 1e-300) * np.sqrt(len(gaps)))


# -- The learner.

POOLED = (0.0, 0.3, 0.7)
ROWS = (np.inf, 200, 50, 12, 3, 0.7, 0.15, 0.02)
OFFSET_ROWS = (np.inf, 20, 5, 0)
RIDGES = (0.0, 0.003, 0.03, 0.15, 0.6)
# Shares of training alone to mix with the mixed model. Validation has fewer rows than the final
# fit, and so favours shrinking too much. Hence the first that does well enough is taken. The
# last two are for when the mixed model fails only the noisiest clients, whose few held-out rows
# would otherwise pick a recipe by luck.
ALONE = (0.5, 0.0, 0.75, 1.0)
MOST_EXCESS = 1.0  # standard errors; the best of thousands of recipes looks better than it is
MOST_RATIO = 1.05  # of its total error to that of training alone
FEWEST_CLIENTS = 10  # to learn a covariance from, and to tell a standard error by
MOST_SHRUNK = 12  # coefficients; the time grows with their cube
MOST_VALIDATED = 200  # clients; they are enough to choose a recipe by
MOST_COLUMNS = 300
# A trace of ridge keeps collinear columns solvable. The least is just above the moments' rounding.
LEAST_TRACE, MOST_TRACE = 1e-14, 1e-10


class RidgeLearner:
    def __init__(self, method: PersonalSettings) -> None:
        self.method, self.federation = method, method.federation

    @cached_property
    def recipes(self) -> pd.DataFrame:
        """Proposal −1 is none. The offsets come last, so that recipes that share a fit adjoin."""
        method, proposals = self.method, range(len(self.method.proposals()))
        mixes = [(proposal, 0.0, np.inf) for proposal in proposals]
        if method.blend:
            mixes = [*product([-1], [1.0], [*ROWS, 0.0]), *product(proposals, POOLED, ROWS)]
        rows = [(*mix, *rest) for mix in mixes for rest in product(self._ridges, self._offsets)]
        return pd.DataFrame(rows, columns=["proposal", "pooled", "rows", "ridge", "offset_rows"])

    def validate(self) -> tuple[np.ndarray, np.ndarray]:
        """Over all folds: each client's squared error under each recipe, and its held rows."""
        method, federation = self.method, self.federation
        shuffled = federation.rng("validated").permutation(federation.population)
        others_last = np.argsort(~np.isin(shuffled, method.target_ids), kind="stable")
        clients = np.sort(shuffled[others_last][:MOST_VALIDATED])
        rows = np.zeros(federation.population)
        losses = np.zeros((len(rows), len(self.recipes)))
        fits = self.recipes[:: len(self._offsets)]
        mixes = {name: values.to_numpy()[:: len(self._ridges)] for name, values in fits.items()}
        ridges = fits["ridge"].to_numpy()
        with console.working("Choosing the weights on validation rows") as tick:
            for fold in range(method.folds):
                tick(fold / method.folds)
                reply = federation.ask(Request("moments", options={"fold": fold}))
                kept, held = reply["kept"], reply["held"]
                tested = clients[held[clients, -3] > 0]
                if not len(tested):
                    continue
                wanted = dict.fromkeys(range(len(method.proposals())), tested)
                proposed = method.propose(fold, wanted)
                means, everyone = _mean_moments(kept)
                trace = _trace(means, everyone)
                each = [proposed[number] @ means for number in sorted(proposed)]
                mixed = np.stack([*each, 0 * kept[tested]], 1)  # the last is for proposal −1
                for t, own_mixes in zip(tested, mixed, strict=True):
                    mix = _mix(kept[t], own_mixes[mixes["proposal"]], everyone, mixes)
                    theta = _solve(mix.repeat(len(self._ridges), axis=0), ridges, trace)
                    theta = _offset(theta[:, None], kept[t], np.array(self._offsets))
                    losses[t] += _squared_error(theta, held[t]).ravel()
                    rows[t] += held[t, -3]
        return losses, rows

    def shrinkage(self, state: Arrays, losses: np.ndarray, rows: np.ndarray) -> Arrays:
        """The share of training alone beside the mixed model, if that is to be used."""
        method, federation, size = self.method, self.federation, self.federation.schema.inputs + 1
        if (
            not method.blend
            or method.ridge != "auto"
            or np.count_nonzero(rows) < FEWEST_CLIENTS
            or size > MOST_SHRUNK
            or federation.population < size * (size + 1) // 2  # the entries of the covariance
        ):
            return {}
        ours = np.zeros((len(ALONE), len(rows)))
        for fold in range(method.folds):
            reply = federation.ask(Request("moments", options={"fold": fold}))
            means, everyone = _mean_moments(reply["kept"])
            alone = _solve(means, state["baseline_ridges"][1], _trace(means, everyone))
            theta = shrunk(reply["kept"])[0]
            mixes = np.stack([theta + share * (alone - theta) for share in ALONE], axis=1)
            ours += _squared_error(mixes, reply["held"]).T
        best = losses[:, losses.sum(axis=0).argmin()]
        local = losses.sum(axis=0)[self.recipes["rows"] == 0].min()
        for share, its_losses in zip(ALONE, ours, strict=True):
            unmixed = excess(its_losses, ours[ALONE.index(0)], rows)
            is_level = excess(its_losses, best, rows) < MOST_EXCESS and unmixed < 3 * MOST_EXCESS
            # It has one noise level, and so may serve most clients well, but not the largest.
            if is_level and its_losses.sum() <= MOST_RATIO * local:
                return {"alone": np.array(share)}
        return {}

    def initial_state(
        self, chosen: np.ndarray, proposed: np.ndarray, overall: np.ndarray
    ) -> Arrays:
        """The baselines that the result is set against each get their own best ridge."""
        recipes = self.recipes.assign(loss=overall)
        plain = recipes[(recipes["proposal"] < 0) & (recipes["offset_rows"] == np.inf)]
        ridges = [
            (alike if len(alike) else recipes).nsmallest(1, "loss")["ridge"].item()
            for alike in (plain[plain["rows"] == np.inf], plain[plain["rows"] == 0])
        ]
        return {"chosen": chosen, "proposed": proposed, "baseline_ridges": np.array(ridges)}

    def request(self, state: Arrays) -> Request:
        return Request("moments")

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        means, everyone = _mean_moments(reply["kept"])
        own = reply["kept"][self.method.target_ids]
        columns = {
            name: values.to_numpy()[state["chosen"]] for name, values in self.recipes.items()
        }
        trace = _trace(means, everyone)
        mixed = _mix(own, state["proposed"] @ means, everyone, columns)
        theta = _solve(mixed, columns["ridge"], trace)
        shared_ridge, own_ridge = state["baseline_ridges"]
        models = [
            _solve(everyone[None], shared_ridge, trace),
            _solve(means[self.method.target_ids], own_ridge, trace),
            _offset(theta, own, columns["offset_rows"]),
        ]
        shares = {}
        if "alone" in state:
            theta, theirs = (each[self.method.target_ids] for each in shrunk(reply["kept"]))
            models[2] = theta + state["alone"] * (models[1] - theta)
            shares["own_shares"] = theirs + state["alone"] * (1 - theirs)
        for message in _lost_digits(means, everyone, self.federation.schema):
            self.federation.warnings.append(message)
            console.warn(message)
        return {"models": np.concatenate(models)} | shares

    def models(self, state: Arrays) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The global model, and for the targets their local and their personal ones."""
        alone, personal = np.split(state["models"][1:], 2)
        return state["models"][0], alone, personal

    def shares(self, state: Arrays) -> tuple[np.ndarray, np.ndarray]:
        """Of each target's weight: on itself, and on everyone. The rest follows its proposal."""
        if "own_shares" in state:
            return state["own_shares"], 1 - state["own_shares"]
        recipes = self.recipes.iloc[state["chosen"]]
        n = self.federation.sizes["train"][self.method.target_ids]
        own = n / (n + recipes["rows"].to_numpy())
        return own, (1 - own) * recipes["pooled"].to_numpy()

    def check(self) -> None:
        if self.federation.schema.inputs > MOST_COLUMNS:
            raise InputError(
                f"The closed form takes up to {MOST_COLUMNS} columns. Use fewer, or train by "
                "rounds with model=mlp model.hidden=[]."
            )

    @property
    def _ridges(self) -> tuple[float, ...]:
        return RIDGES if self.method.ridge == "auto" else (self.method.ridge,)

    @property
    def _offsets(self) -> tuple[float, ...]:
        return OFFSET_ROWS if self.method.blend else (np.inf,)


# In packed moments, entry −3 is the number of rows.


def _mean_moments(moments: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each client, and of all rows."""
    return moments / moments[:, -3:-2], moments.sum(axis=0) / moments[:, -3].sum()


def _within(means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's mean in each client, and its variance in the median client."""
    first, second = np.triu_indices(len(unpack(means[0])))
    columns = first < first[-1] - 1
    centers = means[:, columns & (second == first[-1] - 1)]
    return centers, np.median(means[:, columns & (first == second)] - centers**2, axis=0)


def _lost_digits(means: np.ndarray, everyone: np.ndarray, schema: Schema) -> Iterator[str]:
    """Moments show only the first 7 digits of how the rows differ."""
    gram, terms = unpack(everyone)[:-1, :-1], np.array(schema.terms)
    whitening = Whitening(gram, np.diag(gram))
    aliased = involved(whitening.vectors[:, whitening.values < 10 * LEAST_TRACE])[:-1]
    # A constant column is exactly zero once centred, so nothing of it is lost.
    aliased &= np.diag(gram)[:-1] > 0
    if schema.has_digits(terms[aliased]):
        yield (
            f"These columns are collinear to about 7 digits: {listed(terms[aliased], 10)}. If they "
            "differ beyond that, as high powers of a year do, the fit misses it and its "
            "predictions are affected: subtract a typical value before taking powers or products."
        )
    centers, within = _within(means)
    if len(centers) > 2:
        # Unlike a column that is constant in each client, it leaves their means a hair apart.
        gaps = np.median(np.diff(np.sort(centers, axis=0), axis=0), axis=0)
        dwarfed = (within < 10 * LEAST_TRACE) & (gaps > 1e-14) & (gaps < 1e-7)
        if dwarfed.any():
            yield (
                "In most clients these columns vary by under a millionth of their overall spread: "
                f"{listed(terms[dwarfed], 10)}. The fit misses that, and its predictions are "
                "affected. Check the units of the clients with extreme values, or take logarithms."
            )


def _trace(means: np.ndarray, everyone: np.ndarray) -> float:
    """Far less than the columns vary in any direction, or than one varies in a typical client."""
    spreads = np.r_[np.linalg.eigvalsh(unpack(everyone)[:-1, :-1]), _within(means)[1]]
    faintest = spreads[spreads > LEAST_TRACE].min(initial=1)
    return float(np.clip(1e-4 * faintest, LEAST_TRACE, MOST_TRACE))


def _mix(
    own: np.ndarray, proposed: np.ndarray, everyone: np.ndarray, recipes: Arrays
) -> np.ndarray:
    n, pooled = own[..., -3:-2], recipes["pooled"][:, None]
    share = n / (n + recipes["rows"][:, None])
    return share * own / n + (1 - share) * ((1 - pooled) * proposed + pooled * everyone)


def _solve(moments: np.ndarray, ridge: np.ndarray, trace: float) -> np.ndarray:
    if elimination_pays(moments):
        return solve_by_elimination(moments, ridge + trace, 1 + trace)
    matrices = unpack(moments)
    slopes = np.arange(matrices.shape[1] - 2)
    diagonal = matrices[:, slopes, slopes]
    matrices[:, slopes, slopes] += np.reshape(ridge, (-1, 1)) + trace * (1 + diagonal)
    return np.linalg.solve(matrices[:, :-1, :-1], matrices[:, :-1, -1:])[..., 0]


def _offset(theta: np.ndarray, own: np.ndarray, rows: np.ndarray) -> np.ndarray:
    sums = unpack(own)[..., -2, :]  # of x, of 1 and of y
    shift = (sums[..., -1] - np.vecdot(theta, sums[..., :-1])) / (sums[..., -2] + rows)
    moved = np.broadcast_to(theta, (*shift.shape, theta.shape[-1])).copy()
    moved[..., -1] += shift
    return moved


def _squared_error(theta: np.ndarray, moments: np.ndarray) -> np.ndarray:
    v = np.concatenate([theta, -np.ones((*theta.shape[:-1], 1))], axis=-1)
    if moments.ndim == 1:  # one product, and not one for each fit
        v = v.reshape(-1, v.shape[-1])
    return np.vecdot(v @ unpack(moments), v).reshape(theta.shape[:-1])
