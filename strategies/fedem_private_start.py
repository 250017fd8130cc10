"""Private EM's start: a basis that whitens the inputs, and the pooled fit, from noisy sums."""

import math

import numpy as np

from fedsim.method.federation import Federation
from fedsim.privacy.form import Statistic
from fedsim.protocol.messages import Request
from fedsim.stats import client_bounds as bounds
from fedsim.stats.symmetric import unpacked

MAGNITUDES = Statistic("magnitudes", "bins", bound=1.0, share=0.025)
POOLED = Statistic("pooled", "gram", bound=1.0, share=0.1, releases=2)
LEAST_EIGENVALUE = 0.05  # whitening a collinear direction further would only magnify its noise


def deviation(federation: Federation, statistic: Statistic) -> float:
    return federation.unit_noise * math.sqrt(statistic.releases / statistic.share)


def pooled_fit(federation: Federation) -> tuple[np.ndarray, np.ndarray, float]:
    """The basis, θ and the residuals' variance. Each pass works in the units of the one before."""
    width, sizes = federation.schema.inputs + 1, federation.sizes["train"][: federation.population]
    bins = federation.ask(Request(MAGNITUDES.phase))[MAGNITUDES.name]
    of_x, sigma = (_magnitude(each, deviation(federation, MAGNITUDES)) for each in bins)
    basis, theta = np.diag(np.r_[np.full(width - 1, 1 / of_x), 1]), np.zeros(width)
    total = np.sum(1 / bounds.gram_bound(sizes, width + 1))
    for _ in range(POOLED.releases):
        both = np.column_stack([np.pad(basis, ((0, 1), (0, 0))), np.r_[-theta, 1] / sigma])
        sums = federation.ask(Request(POOLED.phase, {"basis": both}))[POOLED.name]
        gram = repaired(sums / total, deviation(federation, POOLED) / total)
        values, vectors = np.linalg.eigh(gram[:-1, :-1])
        step = np.linalg.solve(gram[:-1, :-1], gram[:-1, -1])
        theta = theta + sigma * basis @ step
        sigma *= math.sqrt(gram[-1, -1] - step @ gram[:-1, -1])
        basis = basis @ (vectors / np.sqrt(values)) @ vectors.T
    return basis, theta, sigma**2


def repaired(flat: np.ndarray, noise: float) -> np.ndarray:
    """A positive definite Gram matrix, which leaves the identity only as far as noise wouldn't."""
    values, vectors = np.linalg.eigh(unpacked(flat))
    edge = noise * math.sqrt(2 * len(values))  # of the noise's own spectrum
    values = 1 + (values - 1) * np.minimum(1, np.square((values - 1) / (1.5 * edge)))
    return (vectors * np.maximum(values, np.clip(edge / 2, LEAST_EIGENVALUE, 1))) @ vectors.T


def _magnitude(bins: np.ndarray, noise: float) -> float:
    """The root mean square over the bins that stand out. The encoding's 1 stays if it is near."""
    if not (clear := bins > 4.5 * noise).any():
        return 1.0
    most = np.searchsorted(np.cumsum(bins * clear), 0.8 * bins[clear].sum())
    clear[most + 3 :] = False  # or a few wild clients would decide it
    squares = 4.0 ** np.arange(-bounds.OCTAVES, bounds.OCTAVES + 1)
    found = math.sqrt(np.average(squares[clear], weights=bins[clear]))
    return 1.0 if 0.6 < found < 1.5 else found
