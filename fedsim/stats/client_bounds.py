"""How large one client's means of whitened rows usually are, which is where they are clipped.

The server and the clients of private EM must agree on these. They depend only on public sizes.
"""

import numpy as np

OCTAVES = 40  # on either side of 1, in a histogram of magnitudes
MOST_SQUARE = 2.0  # a client's mean squared residual counts up to so many variances
SQUARE_BOUND = 1.26  # on that, less its expectation, which is least for one row


def gram_bound(sizes: np.ndarray | float, width: int) -> np.ndarray:
    """On the Frobenius norm of XᵀX / n."""
    return 1.25 * np.sqrt(width * (1 + width / np.asarray(sizes)))


def gradient_bound(sizes: np.ndarray, width: int, distance: np.ndarray) -> np.ndarray:
    """On Xᵀr / (nσ), as (clients, components), for fits that are `distance` · σ from the best."""
    return np.sqrt(width / sizes[:, None] + distance**2)
