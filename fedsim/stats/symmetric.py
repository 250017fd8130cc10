"""Symmetric matrices as vectors of the same norm, which take half the room.

Noise of deviation s in such a vector is s on the matrix's diagonal, and s/√2 off it.
"""

import math

import numpy as np

from fedsim.stats.moments import pack, unpack


def packed(matrices: np.ndarray) -> np.ndarray:
    return pack(matrices) * pack(_stretch(matrices.shape[-1]))


def packed_squares(rows: np.ndarray) -> np.ndarray:
    """For each row u, the matrix uuᵀ as a vector. Its norm is ‖u‖²."""
    columns = np.ascontiguousarray(rows.T)
    size = len(columns)
    packed, first = np.empty((size * (size + 1) // 2, len(rows))), 0
    for place, column in enumerate(columns):
        packed[first] = column * column
        last = first + size - place
        np.multiply(columns[place + 1 :], math.sqrt(2) * column, out=packed[first + 1 : last])
        first = last
    return packed.T


def unpacked(vector: np.ndarray) -> np.ndarray:
    matrix = unpack(vector)
    return matrix / _stretch(len(matrix))


def _stretch(width: int) -> np.ndarray:
    return np.sqrt(2 - np.eye(width))
