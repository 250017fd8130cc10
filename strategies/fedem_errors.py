"""A mixture's errors where the clients of a group still differ, so that rows aren't independent.

With I the observed information and s_j client j's score, the sandwich is I⁻¹ (Σ_j s_j s_jᵀ) I⁻¹.
From few clients it is often too small, so in no direction may it fall below the model's I⁻¹, and
intervals take Student's t, with one degree of freedom less than the term has clients.
"""

import numpy as np
from scipy import special

from .fedem_information import Information
from .inference import UPPER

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
