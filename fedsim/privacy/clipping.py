"""Clipping by norm, for a row of updates at once."""

import numpy as np

BLOCK = 1024


def norms(updates: np.ndarray) -> np.ndarray:
    """Summed in blocks, as one long float32 sum would fall short. Not finite if a row isn't."""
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
    # A factor too small for float32 would be rounded, perhaps upwards.
    updates *= scales[:, None].astype(updates.dtype if scales.min(initial=1) > 1e-30 else float)
    return lengths


def bounded_sum(updates: np.ndarray, bound: float) -> np.ndarray:
    """The sum of the clipped rows, which stay under the bound in spite of rounding."""
    lengths = norms(updates)
    scales = factors(lengths, bound * (1 - 1e-5))
    if not (scales > 1e-30).all():
        updates, scales = updates[scales > 0].astype(np.float64), scales[scales > 0]
    return np.einsum("c,cp->p", scales.astype(updates.dtype), updates).astype(np.float64)
