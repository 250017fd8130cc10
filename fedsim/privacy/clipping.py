"""Clipping by norm, for a row of updates at once. No row has any effect on another's rounding."""

from typing import TYPE_CHECKING, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from fedsim.training.factored import Factored

Terms: TypeAlias = "np.ndarray | Factored"

BLOCK = 128
NORM_ERROR = 4e-6  # relative, at most: half that of a float32 sum of a block's squares
MARGIN = 1e-5  # of the bound, left for rounding
CANCELLING = 32  # a row in factors whose products are so many times as long as itself is formed


def norms(updates: Terms) -> np.ndarray:
    """Summed in blocks, as one long float32 sum would fall short. Not finite if a row isn't."""
    if not isinstance(updates, np.ndarray):
        return updates.measures()[0]
    whole = updates.shape[1] // BLOCK * BLOCK
    blocks, rest = updates[:, :whole].reshape(len(updates), -1, BLOCK), updates[:, whole:]
    with np.errstate(over="ignore", invalid="ignore", under="ignore"):
        squares = np.vecdot(blocks, blocks).sum(axis=1, dtype=np.float64) + np.vecdot(rest, rest)
        lengths = np.sqrt(squares)
        for row in np.flatnonzero(~((squares > 1e-20) & (squares < np.inf))):  # out of range
            if largest := np.float64(np.abs(updates[row]).max(initial=0)):
                lengths[row] = largest * np.linalg.norm(updates[row] / largest)
    return lengths


def factors(lengths: np.ndarray, bound: float) -> np.ndarray:
    """min(1, bound / length), and 0 where the length is not finite."""
    return np.where(np.isfinite(lengths), bound / np.fmax(lengths, bound), 0.0)


def clip(updates: np.ndarray, bound: float) -> np.ndarray:
    """Shorten each row to the bound, in place; a row that isn't finite becomes zero.

    Returns the rows' norms before.
    """
    lengths = norms(updates)
    scales = factors(lengths, bound)
    updates[~np.isfinite(lengths)] = 0
    tiny = scales <= 1e-30  # in float32 such a factor would be rounded, perhaps upwards
    updates[tiny] *= scales[tiny, None]
    updates *= np.where(tiny, 1, scales)[:, None].astype(updates.dtype)
    return lengths


def bounded_sum(updates: Terms, bound: float) -> np.ndarray:
    """The sum of the rows, each clipped to just under the bound, added up in float64.

    In float32, one row could tip the rounding of all the others (arXiv 2207.10635).
    """
    updates = widened(updates)
    if not isinstance(updates, np.ndarray):
        return _bounded_sum_of_factors(updates, bound)
    scales = factors(norms(updates), bound * (1 - MARGIN))
    if not scales.all():
        updates, scales = updates[scales > 0], scales[scales > 0]
    return np.einsum("c,cp->p", scales, updates, dtype=np.float64)


def widened(updates: Terms) -> Terms:
    """A type narrower than float32 would spoil the norms."""
    if not isinstance(updates, np.ndarray):
        return updates.widened()
    return updates if updates.dtype == np.float32 else updates.astype(np.float64, copy=False)


def _bounded_sum_of_factors(updates: "Factored", bound: float) -> np.ndarray:
    """Rounding errs by a share of the products that make up a row, not of the row itself.

    So they may be only 32 times as long. A matrix product adds up 2¹¹ of them at most, and two sums
    of n rows then err by n · 2¹⁶ · 2⁻⁵² ≤ (n² / 2 + 2³¹) · 2⁻⁵² bounds more than formed rows' do.
    The first part is the half of `rounding_allowance` that a sum never needs. The second, 5 · 10⁻⁷,
    fits in NORM_ERROR, as these norms are float64 and err by under 2 · 10⁻⁶ even after cancelling.
    """
    lengths, spans = updates.measures()
    cancels = spans > CANCELLING * lengths
    total = updates.weighted_sum(np.where(cancels, 0, factors(lengths, bound * (1 - MARGIN))))
    for row in np.flatnonzero(cancels):
        total += bounded_sum(np.asarray(updates[row : row + 1], np.float64), bound)
    return total


def rounding_allowance(per_round: float) -> float:
    """The most that one unit moves a sum, in clips, when so many take part on average.

    A float64 sum of n terms, in any order, errs by at most n · 2⁻⁵³ times the sum of their norms,
    and two such sums are compared. n is taken as twice the average, as it may be random.
    """
    return max(1.0, 1 - MARGIN + NORM_ERROR + (2 * per_round) ** 2 * 2.0**-52)
