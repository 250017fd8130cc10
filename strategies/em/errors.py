"""A mixture's observed information, by Louis's formula (1982), and the errors that follow.

With s_jk client j's score and H_jk its curvature if it is in group k, and w_jk its posterior:

    I = Σ_j Σ_k w_jk H_jk − Σ_j Cov_w(s_j)        Var = I⁻¹

A component's parameters are θ_k, log σ_k² and α_k, with π = softmax(α) and one α fixed.
θ_k is in a basis in which its group's columns are orthonormal, which keeps the digits.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from fedsim.method.federation import Federation
from fedsim.protocol.messages import Request
from fedsim.stats.fit import UPPER
from fedsim.stats.moments import rank, unpack
from fedsim.stats.roots import SINGLE, Directions, rounding

from .regressions import EmSettings, ask_roots
from .starts import EMPTY, Fits

MOST_PARAMETERS = 2048  # the information has the square of this many entries
FLAT = 1e-8  # a smaller share of the information that known groups would give counts as none
CLEAR = 1e-6  # moments whose eigenvalues all have this share of the largest need no second look


@dataclass(frozen=True)
class Information:
    fit: Fits
    filled: np.ndarray  # which components aren't empty
    directions: Directions  # of each group's columns
    basis: np.ndarray  # (components, θ, directions)
    score: np.ndarray  # (components, parameters)
    # The eigenvalues of I, with known groups' information scaled to 1, and a vector for each.
    values: np.ndarray
    vectors: np.ndarray  # (components, parameters, eigenvalues)
    complete: np.ndarray  # known groups' information, as (components, parameters, parameters)
    scatter: np.ndarray  # Σ_j s_j s_jᵀ of the clients' scores, as (components, parameters) twice
    # For each component and term: how many equal clients would share what is known of it so evenly.
    clients: np.ndarray

    @staticmethod
    def affordable(fit: Fits) -> bool:
        return bool(fit.size[0] * (fit.theta.shape[2] + 2) <= MOST_PARAMETERS)

    @classmethod
    def of(cls, method: EmSettings, fit: Fits, to_terms: np.ndarray) -> "Information":
        """Each row of `to_terms` makes a term of θ_k."""
        federation, size = method.federation, int(fit.size[0])
        moments = unpack(federation.ask(Request("moments", fit.mixtures()))["moments"])
        filled = moments[:, -2, -2] >= EMPTY
        directions = _directions(federation, fit, moments, filled)
        basis = directions.right * (directions.real / np.maximum(directions.lengths, 1))[:, None]
        along = _unit(to_terms @ basis) @ basis.mT
        asked = fit.mixtures() | {"basis": basis, "directions": along}
        reply = federation.ask(Request("information", asked))

        weights, clients = fit.weights[0, :size], federation.population
        score = reply["score"].copy()
        diagonal = np.einsum("kl,kij->kilj", np.eye(size), reply["complete"])
        complete = diagonal.reshape(score.size, -1)
        score[:, -1] -= clients * weights
        alphas = slice(score.shape[1] - 1, None, score.shape[1])
        complete[alphas, alphas] = clients * (np.diag(weights) - np.outer(weights, weights))
        observed = complete - reply["missing"].reshape(complete.shape)

        learnt_weights = (np.arange(size) != weights.argmax()) & method.learn_weights
        free = np.column_stack(
            [directions.real, np.full(size, method.learns_noise), learnt_weights]
        )
        free = (free & filled[:, None]).ravel()
        norms = np.sqrt(np.maximum(np.diag(complete)[free], 1e-100))[:, None]
        values, scaled = np.linalg.eigh(observed[np.ix_(free, free)] / norms / norms.T)
        vectors = np.zeros((len(free), len(values)))
        vectors[free] = scaled / norms
        vectors = vectors.reshape(*score.shape, -1)
        mean = reply["score"] / clients  # it is 0 at the peak, but for the weights' part
        scatter = reply["outer"] - clients * np.multiply.outer(mean, mean)
        even = reply["shares"] ** 2 / np.maximum(reply["squares"], 1e-300)
        return cls(
            fit, filled, directions, basis, score, values, vectors, reply["complete"], scatter, even
        )

    @property
    def curved(self) -> np.ndarray:
        return self.values > FLAT

    @property
    def root(self) -> np.ndarray:
        """The R with I⁻¹ = RRᵀ, as (components, parameters, curved directions)."""
        return self.vectors[..., self.curved] / np.sqrt(self.values[self.curved])

    def covariance(self, to_terms: np.ndarray, root: np.ndarray) -> np.ndarray:
        """Of to_terms · θ_k, as (components, terms, components, terms). NaN where it is open.

        `root` is a root of the covariance of all parameters, as `self.root` is of the model's.
        """
        loads = to_terms @ self.basis @ self.vectors[:, :-2]
        lengths = np.linalg.norm(loads, axis=2)
        unknown = np.linalg.norm(loads[..., ~self.curved], axis=2) > 1e-3 * lengths
        for k, real in enumerate(self.directions.real):
            null = np.linalg.qr(self.directions.right[k][:, ~real]).Q
            drift = np.linalg.norm(to_terms @ null, axis=1)
            unknown[k] |= drift > 1e-5 * np.linalg.norm(to_terms, axis=1)
        factor = to_terms @ self.basis @ root[:, :-2]
        covariance = np.tensordot(factor, factor, (2, 2))
        covariance[unknown] = covariance[:, :, unknown] = np.nan
        return covariance

    def newton_step(self) -> Fits:
        """The fit after a step of θ and the weights on the mixture's own likelihood."""
        vectors, size = self.vectors[..., self.curved], len(self.score)
        step = vectors @ (np.tensordot(self.score, vectors, 2) / self.values[self.curved])
        theta, weights = self.fit.theta.copy(), self.fit.weights.copy()
        theta[0, :size] += np.vecdot(self.basis, step[:, None, :-2])
        weights[0, :size] *= np.exp(step[:, -1].clip(-1, 1))
        return replace(self.fit, theta=theta, weights=weights / weights.sum())


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-300)


def _directions(
    federation: Federation, fit: Fits, moments: np.ndarray, filled: np.ndarray
) -> Directions:
    """Of each group's columns. The clients are asked again only if the moments leave a doubt."""
    gram = moments[:, :-1, :-1]
    if filled.all() and np.all(rank(gram, CLEAR) == gram.shape[-1]):
        squares = np.einsum("kii->ki", gram)
        of_x = rounding(federation.schema, squares[:, :-1], squares[:, -1], single=True)
        most_errors = np.column_stack([of_x, SINGLE * np.sqrt(squares[:, -1])])
        directions = Directions.of(np.linalg.cholesky(gram).mT, most_errors)
        if directions.real.all():
            return directions
    root, errors = np.zeros_like(moments), np.ones(moments.shape[:2])
    root[filled], errors[filled] = ask_roots(federation, fit, moments, filled)
    return Directions.of(root[..., :-1], errors[:, :-1])


# -- A mixture's errors where the clients of a group still differ, so that rows aren't independent.
#
# With I the observed information and s_j client j's score, the sandwich is I⁻¹ (Σ_j s_j s_jᵀ) I⁻¹.
# From few clients it is often too small, so in no direction may it fall below the model's I⁻¹, and
# intervals take Student's t, with one degree of freedom less than the term has clients.

FEWEST_CLIENTS = 1.5  # with fewer, a term is in effect one client's, and nothing shows its spread
MISFIT = 1.25  # times the variance that the model allows a group's clients


def widened_root(information: Information) -> np.ndarray:
    """A root of the covariance, in the shape of `information.root`."""
    clients, root = _clients(information), information.root
    scaled = root * np.sqrt(clients / (clients - 1))[:, None, None]
    meat = np.tensordot(scaled, np.tensordot(information.scatter, scaled, 2), ((0, 1), (0, 1)))
    ratios, turn = np.linalg.eigh(meat)
    return root @ (turn * np.sqrt(np.maximum(ratios, 1)))


def slices(information: Information) -> np.ndarray:
    """Which groups are only slices of a spread of clients. Even the sandwich is too small there.

    With Δ the way to another group's θ, client j changes sides where Δᵀs_j passes ΔᵀH_jΔ/2. Both
    are slices if Δᵀs_j varies more than the model allows, and its 95% range reaches that border.
    """
    size = len(information.filled)
    theta, clients = information.fit.theta[0, :size], _clients(information)[:, None]
    ways = (theta - theta[:, None]) @ np.linalg.pinv(information.basis).mT
    scatter = np.einsum("kikj->kij", information.scatter)
    allowed, found = (
        np.vecdot(ways @ each[:, :-2, :-2], ways) for each in (information.complete, scatter)
    )
    found *= clients / (clients - 1)
    reach = special.stdtrit(clients - 1, UPPER) * np.sqrt(found.clip(0) * (clients + 1))
    touches = (found > MISFIT * allowed) & (reach > allowed / 2)
    return (touches | touches.T).any(axis=1)


def _clients(information: Information) -> np.ndarray:
    return np.maximum(information.clients.max(axis=1), FEWEST_CLIENTS)
