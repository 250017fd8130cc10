"""The M-step of federated EM for mixtures of regressions (Tao, Chandak, Kulkarni 2024).

From the clients' sums Σ_j w_jk M_j, which hold A_k = Σ w_jk XᵀX and b_k = Σ w_jk Xᵀy:

    θ_k = A_k⁻¹ b_k        σ_k² = Σ_j w_jk rss_jk / Σ_j w_jk n_j        π_k = Σ_j w_jk / m

The paper fixes σ and π, and starts near the truth. We learn them, and search over many starts.
"""

from dataclasses import dataclass, replace

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.method.declaration import Declaration
from fedsim.method.federation import Federation
from fedsim.method.strategy import Report
from fedsim.protocol.messages import Reply, Request
from fedsim.stats.families import GROUPS, PRIOR
from fedsim.stats.moments import inverse, least_squares, rank, unpack
from fedsim.stats.roots import FAINT

from .errors import Information
from .regressions import (
    ROUGH_VARIANCE,
    EmSettings,
    Regressions,
    StoredMoments,
    null_directions,
)
from .report import error_of, report
from .search import IMPROVEMENT, Search
from .starts import EMPTY, Fits, Starts, tie

# -- Federated EM for binary and count targets, whose M-step is one Newton step.
#
#     θ_k ← θ_k + (Σ_j w_jk ZᵀWZ)⁻¹ Σ_j w_jk Zᵀ(y − μ)
#
# If the next round finds that the likelihood fell, half of the step is taken back.

LONGEST_STEP = 3.0  # as the root mean square of the change in η
MOST_STEPS = 60  # towards the pooled fit
MOST_FINAL_STEPS = 5


def newton_m_step(method: EmSettings, fits: Fits, reply: Reply, pooled: np.ndarray) -> Fits:
    """`pooled` has the moments of all rows."""
    members, clients = reply["members"], method.federation.population
    newton = np.vecdot(inverse(unpack(reply["curvature"])), reply["gradient"][:, None])
    step = fits.padded(np.where(members[:, None] < EMPTY, 0, newton))
    squares = np.vecdot(step @ pooled[:-1, :-1], step) / pooled[-2, -2]
    step /= np.sqrt(np.maximum(squares / LONGEST_STEP**2, 1))[..., None]
    stepped = replace(
        fits,
        theta=fits.theta + step,
        step=step,
        weights=fits.shares(members, clients) if method.learn_weights else fits.weights,
        collapsed=fits.padded(members < 1e-3),
    )
    halved = replace(fits, theta=fits.theta - fits.step / 2, step=fits.step / 2)
    fell = fits.overshot(reply["log_likelihood"])
    return (stepped + halved)[np.arange(len(fits)) + len(fits) * fell]


def newton_starts(method: EmSettings, pooled: np.ndarray) -> Starts:
    """As for a numeric target that is the pooled fit's η, with noise like its residuals in η."""
    federation, fit = method.federation, Fits.one(len(pooled) - 1)
    for _ in range(MOST_STEPS):
        reply = federation.ask(Request("train", fit.mixtures()))
        level, before = reply["log_likelihood"], fit.log_likelihood
        fit = replace(
            newton_m_step(method, fit, reply, pooled), log_likelihood=np.fmax(level, before)
        )
        if abs(level - before)[0] < 1e-5 * pooled[-2, -2]:
            break
    theta, gram, rows = fit.theta[0, 0], pooled[:-1, :-1], pooled[-2, -2]
    spread = federation.ask(Request("spread", {"theta": theta}))
    variance = min(rows * spread["squares"] / reply["curvature"][0, -1] ** 2, 1)
    cross = gram @ theta
    working = np.block([[gram, cross[:, None]], [cross, theta @ cross + rows * variance]])
    return Starts.prepare(working, spread["scatter"], null_directions(federation, pooled))


def newton_finish(method: EmSettings, fit: Fits) -> Fits:
    """EM creeps where groups overlap, as they do with such targets, so Newton's method ends it."""
    if not (fit.sound[0] and Information.affordable(fit)):
        return fit
    no_terms = np.zeros((0, fit.theta.shape[2]))
    for _ in range(MOST_FINAL_STEPS):
        moved = Information.of(method, fit, no_terms).newton_step()
        level = method.federation.ask(Request("certainty", moved.mixtures()))["log_likelihood"]
        gain = (level - fit.log_likelihood)[0]
        if gain > -tie(fit.log_likelihood)[0]:  # the last step gains less than the rounding
            fit = replace(moved, log_likelihood=level)
        if not gain > 1e-8:
            break
    return fit


# -- The method, with the M-step of a gaussian mixture.

MOST_SUMS = 2**26  # numbers in a reply
MOST_MOMENTS = 2**30  # numbers that the clients keep


@dataclass(kw_only=True)
class FedEm(EmSettings):
    default_rounds = 2000
    needs_every_client = True
    declaration = Declaration(
        formula_parts=("offset",),
        private_halves={
            "any": (
                "fedsim.strategies.em.private.PrivateEm",
                "fedsim.clients.em.private.PrivateEmClient",
            )
        },
    )

    def m_step(
        self, clients: Federation | StoredMoments, fits: Fits, reply: Reply, careful: bool
    ) -> Fits:
        used, members = fits.used, reply["members"]
        solved = Regressions.solve(clients, fits, reply["moments"], careful)
        theta, variance, weights = fits.theta.copy(), fits.variance.copy(), fits.weights.copy()

        theta[used] = solved.theta
        if self.learn_weights:
            weights = fits.shares(members, self.federation.population)
        collapsed = np.zeros_like(used)
        if self.sigma is None:
            variance[used] = solved.variance
            # One component that fits exactly makes the likelihood meaningless, unless all do.
            collapsed[used] = solved.variance <= solved.floor
            collapsed &= (collapsed != used).any(axis=1, keepdims=True)
            collapsed[used] |= solved.rows < solved.rank + 1
        collapsed[used] |= members < 1e-3
        return replace(fits, theta=theta, variance=variance, weights=weights, collapsed=collapsed)

    def request(self, state: Arrays) -> Request:
        if self.exchange == "once":
            return Request("own_moments")
        return Request("train", self.search(state).running.mixtures())

    def update(self, state: Arrays, reply: Reply) -> Arrays:
        search = self.search(state)
        if self.exchange == "once":
            return self._whole_search(StoredMoments.of(self.federation, reply), search).state()
        if self.gaussian:
            return self._advance(self.federation, search, reply).state()
        stepped = newton_m_step(self, search.running, reply, search.starts.pooled)
        search = search.advance(stepped, reply["log_likelihood"])
        if not len(search.running):
            search = search.with_champion(newton_finish(self, search.best))
        return search.state()

    def _whole_search(self, clients: StoredMoments, search: Search) -> Search:
        for _ in range(self.default_rounds):
            reply = clients.ask(Request("train", search.running.mixtures()))
            search = self._advance(clients, search, reply)
            if not len(search.running):
                break
        return search

    def _advance(self, clients: Federation | StoredMoments, search: Search, reply: Reply) -> Search:
        stepped = self.m_step(clients, search.running, reply, search.careful)
        search = search.advance(stepped, reply["log_likelihood"])
        if len(search.running) or search.careful:
            return search
        lacked_digits = self._lacked_digits(clients, search.champions)
        return search.again_with_care() if lacked_digits else search

    def _lacked_digits(self, clients: Federation | StoredMoments, fits: Fits) -> bool:
        """Whether the rounds' sums hid something that matters to one of these groups."""
        sums = clients.ask(Request("train", fits.mixtures()))["moments"]
        rough, exact = (Regressions.solve(clients, fits, sums, c) for c in (False, True))
        gain = rough.rows * np.log(rough.variance / exact.variance) / 2
        hidden = (gain > IMPROVEMENT) & (rough.variance > rough.floor)
        # A fit from an older checkpoint may have ended on the rough floor, well above its noise.
        floored = np.isclose(fits.variance[fits.used], ROUGH_VARIANCE, atol=0)
        return bool(np.any(hidden | (floored & (exact.floor < ROUGH_VARIANCE))))

    def finished(self, state: Arrays) -> bool:
        return not len(self.search(state).running)

    def initial_state(self) -> Arrays:
        federation = self.federation
        if self.family == "poisson":
            self._check_counts()
        everyone = Fits.one(federation.schema.inputs + 1).mixtures()
        pooled = unpack(federation.ask(Request("moments", everyone))["moments"][0])
        if not self.gaussian:
            return Search.begin(self, newton_starts(self, pooled), careful=False).state()
        spread = federation.ask(Request("spread", {"theta": least_squares(pooled)[0]}))
        starts = Starts.prepare(pooled, spread["scatter"], null_directions(federation, pooled))
        nearly_collinear = rank(pooled[:-1, :-1], FAINT) < starts.rank
        careful = bool(nearly_collinear or np.any(spread["dwarfed"] > federation.population / 2))
        return Search.begin(self, starts, careful).state()

    def search(self, state: Arrays) -> Search:
        return Search.restore(self, state)

    def fitted(self, state: Arrays) -> Arrays:
        best = self.search(state).best
        shared = {"parameters": best.weights[0] @ best.theta[0]}
        if not self.gaussian:
            shared |= {GROUPS: best.theta[best.used], PRIOR: best.weights[best.used]}
        return best.mixtures() | shared | self.response.mark

    def metrics(self, state: Arrays, reply: Reply) -> dict[str, float]:
        search = self.search(state)
        best = search.best
        return {
            "log_likelihood": search.in_user_units(best.log_likelihood)[0],
            "components": best.size[0],
            "starts_running": len(search.running),
        } | error_of(self.federation, best.theta[0, : best.size[0]])

    def report(self, state: Arrays) -> Report:
        return report(self.search(state))

    def idle_keys(self) -> dict[str, str]:
        if self.start_radius is not None:
            reason = "strategy.start_radius makes one start, near the truth. Leave it out."
            return dict.fromkeys(("starts", "patience", "max_components"), reason)
        idle = {}
        if self.components != "auto":
            idle["max_components"] = "strategy.components is a number. Leave one of them out."
        if self.starts == 1:
            idle["patience"] = "strategy.starts=1 has no waves of new starts. Leave it out."
        return idle

    def _check_counts(self) -> None:
        if rows := int(self.federation.ask(Request("not_counts"))["rows"]):
            raise InputError(
                f"strategy.family=poisson needs counts, but {self.federation.schema.target} is "
                f"negative or not whole in {rows:,} of the rows. Choose another family."
            )

    def _check_family(self) -> None:
        self.response.check("fedem")
        family = self.response.family.name
        if self.exchange == "once" and not self.gaussian:
            raise InputError(
                f"strategy.exchange=once is for gaussian mixtures, and this one is {family}, "
                "whose likelihood doesn't follow from moments. Leave it out."
            )
        for key in ("sigma", "start_radius"):
            if not self.gaussian and getattr(self, key) is not None:
                raise InputError(
                    f"strategy.{key} is for gaussian mixtures, and this one is {family}. "
                    "Leave it out."
                )

    def check(self) -> None:
        federation, schema = self.federation, self.federation.schema
        federation.require_linear("fedem")
        self._check_family()
        federation.require_everyone()
        if self.start_radius is not None:
            true = len(federation.truth.get("theta", []))
            if true < 2 or self.components not in ("auto", true):
                raise InputError(
                    "strategy.start_radius needs the truth: use data=mixture with two or more "
                    "components, and leave strategy.components alone."
                )
        candidates = self.candidates()
        if candidates[-1] > federation.population:
            raise InputError(
                f"strategy.components={candidates[-1]} is more than the "
                f"{federation.population:,} clients. Lower it."
            )
        entries = (schema.inputs + 2) ** 2 // 2
        if entries * self.starts * len(candidates) * candidates[-1] > MOST_SUMS:
            raise InputError(
                f"With {schema.inputs:,} columns, a round would send more than {MOST_SUMS:,} "
                "numbers. Use fewer columns, fewer strategy.starts or a fixed strategy.components."
            )
        if self.exchange == "once" and entries * federation.population > MOST_SUMS:
            raise InputError(
                f"With strategy.exchange=once, {federation.population:,} clients with "
                f"{schema.inputs:,} columns would send more than {MOST_SUMS:,} numbers. "
                "Leave it out."
            )
        if entries * federation.population > MOST_MOMENTS:
            raise InputError(
                f"{federation.population:,} clients with {schema.inputs:,} columns would keep "
                f"more than {MOST_MOMENTS:,} numbers. Use fewer columns."
            )
