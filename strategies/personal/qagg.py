"""Q-aggregation of kernel mean embeddings (arXiv 2603.02233): whom should each client learn from?

For a target t with n_t rows, and Δ_k = ν_k − ν_t, the weights minimise over the simplex

    ‖Σ_k ω_k Δ_k‖² + 2 ω_t tr(Σ_t)/n_t + C_Q Σ_k ω_k √(Δ_kᵀΣ_tΔ_k / n_t) + C_P (M/n_t) Σ_k ω_k ‖Δ_k‖

where M bounds ‖φ‖. No constants suit all data, so by default several are proposed, and
validation rows choose among them.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.base.settings import Count, NonNegative, Positive
from fedsim.method.strategy import Report
from fedsim.protocol.messages import Request

from .learners import MixingLearner
from .weighted import Learner, Personal

# -- Convex quadratic programs over the simplex, by an active-set method.

ENTERING = 8  # at a time


def minimise_on_simplex(
    gram: np.ndarray, linear: np.ndarray, start: np.ndarray | None = None
) -> np.ndarray:
    """argmin of wᵀ gram w + linear·w over w ≥ 0, Σw = 1. `gram` may be singular.

    The work grows with the solution's support, which is usually small.
    """
    diagonal = gram.diagonal()
    scale = max(diagonal.max(), 1e-100)
    if start is None:
        support, weights = np.array([np.argmin(diagonal + linear)]), np.ones(1)
    else:
        support, weights = np.flatnonzero(start), start[start != 0]
    best = np.inf
    while True:
        support, weights = _descend(gram, linear, support, weights, 1e-13 * scale)
        gradient = 2 * weights @ gram[support] + linear
        value = weights @ (gradient + linear)[support] / 2
        gains = weights @ gradient[support] - gradient
        gains[support] = 0
        entering = np.flatnonzero(gains > 1e-11 * scale)
        if not len(entering) or value >= best:  # the second only through rounding
            return np.bincount(support, weights, len(linear))
        best = value
        entering = entering[np.argsort(-gains[entering], kind="stable")[:ENTERING]]
        support = np.concatenate([support, entering])
        weights = np.concatenate([weights, np.zeros(len(entering))])


def _descend(
    gram: np.ndarray, linear: np.ndarray, support: np.ndarray, weights: np.ndarray, ridge: float
) -> tuple[np.ndarray, np.ndarray]:
    """Move to the minimum on the support's face, dropping each weight that reaches zero.

    Where the face has a flat direction, the tiny ridge sends the goal far along it, to an edge.
    """
    while True:
        size = len(support)
        system = np.ones((size + 1, size + 1))
        system[:size, :size] = 2 * gram[support[:, None], support]
        system.flat[:: size + 2] += ridge
        system[size, size] = 0
        right = np.append(linear[support].mean() - linear[support], 1)
        goal = np.linalg.solve(system, right)[:size]
        falling = goal < 0
        if not falling.any():
            return support, goal / goal.sum()
        shares = np.where(falling, weights / np.where(falling, weights - goal, 1), np.inf)
        kept = shares > shares.min()
        support = support[kept]
        weights = np.maximum(weights + shares.min() * (goal - weights), 0)[kept]


# -- The method.

STRENGTHS = [0.4, 0.15, 0.05, 0.0]  # c in (C_Q, C_P) = c · (√log B, log B); sparsest first
BANDWIDTHS = (1.0, 3.0)
FEWEST_ROWS = 3  # with fewer, Σ_t says nothing, and a target learns from everyone
MOST_NUMBERS = 2**28  # in all the embeddings


@dataclass(kw_only=True)
class Qagg(Personal):
    D: Count
    kernel: Literal["gaussian", "quadratic"]
    embed: Literal["xy", "x"]
    bandwidth: Positive | Literal["auto"]
    c_q: NonNegative | Literal["auto"]
    c_p: NonNegative | Literal["auto"]
    mix: Literal["losses", "models"] = "losses"

    @property
    def closed_form(self) -> bool:
        return super().closed_form and self.mix == "losses"

    def _learner_class(self) -> type[Learner]:
        return MixingLearner if self.mix == "models" else super()._learner_class()

    def idle_keys(self) -> dict[str, str]:
        exact = {"D": "strategy.kernel=quadratic takes no random features. Leave it out."}
        return super().idle_keys() | (exact if self.kernel == "quadratic" else {})

    def propose(self, fold: int, wanted: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
        proposals, settings = {}, self.proposals()
        for bandwidth in sorted({settings[number]["bandwidth"] for number in wanted}):
            numbers = [number for number in wanted if settings[number]["bandwidth"] == bandwidth]
            targets = np.unique(np.concatenate([wanted[number] for number in numbers]))
            terms = self.terms(fold, bandwidth, targets)
            solved: dict[int, np.ndarray] = {}  # each solution starts the target's next one
            for number in numbers:
                c_q, c_p = settings[number]["c_q"], settings[number]["c_p"]
                for t in wanted[number].tolist():
                    variances = terms["variances"][np.searchsorted(targets, t)]
                    solved[t] = self.weights(terms, variances, t, c_q, c_p, solved.get(t))
                proposals[number] = np.array([solved[t] for t in wanted[number].tolist()])
        return proposals

    def weights(
        self,
        terms: Arrays,
        variances: np.ndarray,
        t: int,
        c_q: float,
        c_p: float,
        start: np.ndarray | None,
    ) -> np.ndarray:
        gram, n = terms["gram"], terms["rows"][t]
        if n < FEWEST_ROWS:
            return terms["rows"] / terms["rows"].sum()
        bound = np.sqrt(2) if self.kernel == "gaussian" else terms["reach"].max()
        distances = np.sqrt(np.maximum(gram.diagonal() - 2 * gram[t] + gram[t, t], 0))
        # As the weights sum to 1, ‖Σ ω_k Δ_k‖² = ωᵀ gram ω − 2 gram_t·ω + a constant.
        linear = -2 * gram[t] + c_q * np.sqrt(variances / n) + c_p * bound / n * distances
        linear[t] += 2 * terms["trace"][t] / n
        return minimise_on_simplex(gram, linear, start)

    def terms(self, fold: int, bandwidth: float, targets: np.ndarray) -> Arrays:
        """The two exchanges: embeddings from everyone, and then the targets' penalty terms."""
        center, scale = self._pooled_scales
        ask = Request(
            "embedding", {"center": center, "scale": scale * bandwidth}, options={"fold": fold}
        )
        terms = self.federation.ask(ask).rows
        embeddings = terms.pop("embedding")
        ask = replace(ask, phase="penalties", arrays=ask.arrays | {"embeddings": embeddings})
        centred = embeddings - embeddings.mean(axis=0)
        return terms | self.federation.ask(ask, targets).rows | {"gram": centred @ centred.T}

    def proposals(self) -> list[dict[str, float]]:
        # Each proposal costs a network's training, so a network gets fewer.
        strengths = STRENGTHS if self.closed_form else STRENGTHS[:2]
        strengths = STRENGTHS[1:2] if self.mix == "models" else strengths
        bandwidths = BANDWIDTHS if self.closed_form else BANDWIDTHS[:1]
        log_clients = float(np.log(self.federation.population))
        constants = [
            (
                c * log_clients**0.5 if self.c_q == "auto" else self.c_q,
                c * log_clients if self.c_p == "auto" else self.c_p,
            )
            for c in strengths
        ]
        return [
            {"bandwidth": bandwidth, "c_q": c_q, "c_p": c_p}
            for bandwidth in (bandwidths if self.bandwidth == "auto" else [self.bandwidth])
            for c_q, c_p in dict.fromkeys(constants)
        ]

    @cached_property
    def _pooled_scales(self) -> tuple[np.ndarray, np.ndarray]:
        """With these, x as a whole has variance 1, and so has y."""
        federation = self.federation
        sums, rows = federation.ask(Request("spread")), federation.rows
        center = sums["sum"] / rows
        variance = np.maximum(sums["squares"] / rows - center**2, 0)
        variance[: federation.schema.inputs] = variance[: federation.schema.inputs].sum()
        return center, np.sqrt(np.where(variance > 0, variance, 1))

    @property
    def _embedding_size(self) -> int:
        schema, joint = self.federation.schema, self.embed == "xy"
        values = schema.inputs + (joint and schema.classes is None) + 1
        block = self.D if self.kernel == "gaussian" else values * (values + 1) // 2
        return block * (len(schema.classes) if joint and schema.classes else 1)

    def check(self) -> None:
        super().check()
        if self._embedding_size * self.federation.population > MOST_NUMBERS:
            raise InputError(
                f"The embeddings would hold more than {MOST_NUMBERS:,} numbers. "
                "Use strategy.kernel=gaussian with a smaller strategy.D."
            )

    def report(self, state: Arrays) -> Report:
        report, federation, size = super().report(state), self.federation, self._embedding_size
        report.result["communication"] = {
            "numbers_in_an_embedding": size,
            "bytes_from_each_client": 8 * size,
            "bytes_to_each_target": 8 * size * federation.population,
        }
        values = self.sizes * (federation.schema.inputs + 1)
        if exposed := np.count_nonzero(values < size):
            some = "1 client has" if exposed == 1 else f"{exposed:,} clients have"
            report.warnings.append(
                f"{some} fewer values (rows × columns) than the {size:,} numbers "
                "in an embedding, so the server and every target could rebuild their rows. "
                "If those must stay secret, use a method that takes privacy=, such as fedavg."
            )
        return report
