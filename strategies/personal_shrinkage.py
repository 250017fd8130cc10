"""Each client's regression, shrunk towards everyone's by a learnt covariance, as in a mixed model.

Weights on losses pull a client's intercept and slopes towards its peers' all at one rate. But
where clients differ much in level, the peers' pooled slope is not the one within a client, and the
level wants no pull at all. With θ_t = β + b_t, b_t ~ N(0, σ²Ψ), and the gram matrix G_t = XᵀX:

    C_t = (Ψ⁻¹ + G_t)⁻¹      b_t = C_t Xᵀ(y − Xβ)      Ψ ← mean of (b_t b_tᵀ / σ² + C_t)

The last is EM's step. β and σ² are those of generalised least squares.
"""

import numpy as np

from fedsim.stats.moments import least_squares, unpack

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
