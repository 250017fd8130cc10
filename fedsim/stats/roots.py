"""Least squares and collinear columns, from a square root R of the moments, RᵀR = ZᵀZ.

Sums of squares lose any direction in which the rows vary by less than about 10⁻⁷ of their size.
Roots can't be summed over nodes, so a `Whitening` finds the root from a second sum: that of the
rows in a basis that magnifies what the first sum could hardly see.
"""

from dataclasses import dataclass

import numpy as np

from fedsim.data.rows import Rows, padded
from fedsim.data.schema import Schema
from fedsim.stats.moments import COLLINEAR, pack

FAINT = 1e-9  # in moments with a unit diagonal, a smaller eigenvalue has few correct digits
# Shares of a value's size that may be rounding, in the file or in the encoding.
DOUBLE, SINGLE = 1e-13, 1e-6
BEYOND_PRECISION = (
    "If they do differ in their last digits, as high powers of a year do, the fit misses that "
    "and its predictions are affected: subtract a typical value before taking powers or products."
)


def client_roots(rows: Rows) -> np.ndarray:
    """A packed triangular R for each client, with Z = [X, 1, y]."""
    x = rows.x.reshape(len(rows.x), int(np.prod(rows.x.shape[1:])))
    width = x.shape[1] + 2
    roots = np.zeros((len(rows.sizes), width * (width + 1) // 2))
    for clients, index, real in padded(rows.offsets[:-1], rows.sizes, width * width):
        z = np.concatenate([x[index], np.ones((*index.shape, 1)), rows.y[index][..., None]], 2)
        root = np.asarray(np.linalg.qr(z * real[..., None], mode="r"))
        roots[clients] = pack(np.pad(root, ((0, 0), (0, width - root.shape[1]), (0, 0))))
    return roots


def symmetric_roots(roots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A packed symmetric S and the columns' norms, such that S·diag(norms) is a root too.

    It follows from the moments alone. A triangular root can hold a row itself, as the first row
    does if the first column is zero.
    """
    norms = np.linalg.norm(roots, axis=-2)
    _, lengths, right = np.linalg.svd(roots / np.where(norms > 0, norms, 1)[..., None, :])
    return pack(right.mT @ (lengths[..., None] * right)), norms


class Whitening:
    """From rough moments, and the sums of squares that their rounding is relative to."""

    def __init__(self, moments: np.ndarray, squares: np.ndarray) -> None:
        self.norms = np.sqrt(np.where(squares > 1e-300, squares, 1))[..., None]
        self.values, self.vectors = np.linalg.eigh(moments / self.norms / self.norms.mT)
        self._lengths = np.sqrt(np.maximum(self.values, 1e-14))[..., None, :]

    @property
    def basis(self) -> np.ndarray:
        """The B for which no column of ZB is much longer than 1."""
        return self.vectors / self.norms / self._lengths

    def root(self, magnified: np.ndarray) -> np.ndarray:
        """R, from (ZB)ᵀ(ZB)."""
        second = Whitening(magnified, np.einsum("...ii->...i", magnified))
        # Here a column of zeros is not to be lengthened.
        norms = np.sqrt(np.einsum("...ii->...i", magnified))[..., None]
        root = (norms * second.vectors * np.sqrt(np.maximum(second.values, 0))[..., None, :]).mT
        return root @ (self.norms * self.vectors * self._lengths).mT


def rounding(schema: Schema, squares: np.ndarray, rows: np.ndarray, single: bool) -> np.ndarray:
    """How long the rounding error of each column of X may be. Centring doesn't shorten it."""
    centers = schema.to_user_units()[1][:-1] / schema.target_scale
    sizes = np.sqrt(squares + np.multiply.outer(rows, centers**2))
    return (SINGLE if single else DOUBLE) * np.where(sizes > 0, sizes, 1)


@dataclass(frozen=True)
class Directions:
    """The singular value decomposition of a root, in units of its columns' rounding errors."""

    left: np.ndarray
    lengths: np.ndarray  # longest first
    right: np.ndarray  # a column for each direction, in the root's own units

    @classmethod
    def of(cls, root: np.ndarray, errors: np.ndarray) -> "Directions":
        left, lengths, right = np.linalg.svd(root / errors[..., None, :], full_matrices=False)
        return cls(left, lengths, right.mT / errors[..., None])

    @property
    def real(self) -> np.ndarray:
        """Which are more than rounding error."""
        return self.lengths > 1

    def solve(self, target: np.ndarray) -> np.ndarray:
        """The θ that brings root·θ nearest to the target."""
        along = np.vecdot(self.left.mT, target[..., None, :]) / np.maximum(self.lengths, 1)
        return np.vecdot(self.right, np.where(self.real, along, 0)[..., None, :])


@dataclass(frozen=True)
class Aliased:
    """The columns that follow from earlier ones. As in R, a fit does without them."""

    columns: np.ndarray  # whether each is one
    # For each of them, the collinear direction that has 1 there, and 0 at the rest.
    null: np.ndarray

    @staticmethod
    def among(moments: np.ndarray, noise: float) -> np.ndarray:
        """`columns`, where there is no root: by the pivots of the moments' LDLᵀ factorisation.

        A sum of squares below `noise` is none.
        """
        lower, pivots = np.zeros_like(moments), np.zeros(len(moments))
        for j in range(len(moments)):
            rest = moments[j:, j] - lower[j:, :j] @ (lower[j, :j] * pivots[:j])
            if abs(rest[0]) > COLLINEAR * abs(moments[j, j]) + noise:
                lower[j:, j], pivots[j] = rest / rest[0], rest[0]
        return pivots == 0

    @classmethod
    def of(cls, null: np.ndarray) -> "Aliased":
        """From any columns that span the collinear directions."""
        basis = np.linalg.qr(null).Q
        columns, rest = np.zeros(len(null), bool), basis.copy()
        for _ in range(null.shape[1]):
            lengths = np.linalg.norm(rest, axis=1)
            last = np.flatnonzero(lengths > 1e-5)[-1]
            columns[last], along = True, rest[last] / lengths[last]
            rest -= np.outer(rest @ along, along)
        return cls(columns, basis @ np.linalg.inv(basis[columns]))

    def removed(self, slopes: np.ndarray) -> np.ndarray:
        """Slopes, or columns of them, that fit as these do but are zero where aliased."""
        moved = slopes - self.null @ slopes[self.columns]
        moved[self.columns] = 0
        return moved


def involved(null: np.ndarray) -> np.ndarray:
    """Which columns take part in these collinear directions."""
    return np.linalg.norm(np.linalg.qr(null).Q, axis=1) > 1e-5
