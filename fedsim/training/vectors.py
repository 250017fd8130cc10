"""Arithmetic on a row of parameters for each client, on all cores. Only `scale` works in place."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm


class Remembered(np.ndarray):
    """Clients' state, read-only. Its next value is computed where it will be kept, uncopied."""

    rows: np.ndarray | None = None
    room: np.ndarray | None = None


def remembered(rows: np.ndarray, room: np.ndarray) -> np.ndarray:
    view = rows.view(Remembered)
    view.rows, view.room, view.flags.writeable = rows, room, False
    return view


def lerp(start: np.ndarray, end: np.ndarray, weight: float) -> np.ndarray:
    """(1 − weight) · start + weight · end."""
    return _apply(torch.lerp, start, end, weight=weight)


def add(start: np.ndarray, step: np.ndarray, times: float) -> np.ndarray:
    """start + times · step."""
    return _apply(torch.add, start, step, alpha=times)


def sub(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """first − second."""
    result = np.empty(first.shape, first.dtype)
    torch.sub(_tensor(first), _tensor(second), out=torch.from_numpy(result))
    return result


def total(rows: np.ndarray) -> np.ndarray:
    result, tensor = np.empty(rows.shape[1], rows.dtype), _tensor(rows)
    torch.mv(tensor.T, tensor.new_ones(len(rows)), out=torch.from_numpy(result))
    return result


def norms(rows: np.ndarray, block: int) -> np.ndarray:
    """Summed in blocks, as one long float32 sum would fall short. Their squares may overflow."""
    whole, tensor = rows.shape[1] // block * block, _tensor(rows)
    blocks = vector_norm(tensor[:, :whole].unflatten(1, (whole // block, block)), dim=2)
    return vector_norm(torch.cat([blocks, tensor[:, whole:]], 1).double(), dim=1).numpy()


def scale(rows: np.ndarray, factors: np.ndarray) -> None:
    """Each row by its own factor, in place."""
    torch.from_numpy(rows).mul_(torch.from_numpy(factors.astype(rows.dtype))[:, None])


def _apply(operation: Any, first: np.ndarray, second: np.ndarray, **options: float) -> np.ndarray:
    room = None
    if isinstance(first, Remembered):
        room, first.room = first.room, None
    result = np.empty(first.shape, first.dtype) if room is None else room
    operation(_tensor(first), _tensor(second), out=torch.from_numpy(result), **options)
    return result


def _tensor(rows: np.ndarray) -> Tensor:
    if isinstance(rows, Remembered) and rows.rows is not None:
        return torch.from_numpy(rows.rows)  # torch would warn of a read-only array, or need a copy
    return torch.from_numpy(np.require(rows, requirements="W"))
