"""Arithmetic on a row of parameters for each client, on all cores. No argument is changed."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


class Remembered(np.ndarray):
    """Clients' state, read-only. Its next value is computed where it will be kept, uncopied."""

    rows_and_room: tuple[np.ndarray, np.ndarray] | None = None


def remembered(rows: np.ndarray, room: np.ndarray) -> np.ndarray:
    view = rows.view(Remembered)
    view.rows_and_room, view.flags.writeable = (rows, room), False
    return view


def lerp(start: np.ndarray, end: np.ndarray, weight: float) -> np.ndarray:
    """(1 − weight) · start + weight · end."""
    return _apply(torch.lerp, start, end, weight=weight)


def add(start: np.ndarray, step: np.ndarray, times: float) -> np.ndarray:
    """start + times · step."""
    return _apply(torch.add, start, step, alpha=times)


def _apply(operation: Any, first: np.ndarray, second: np.ndarray, **options: float) -> np.ndarray:
    rows, room = first, None
    if isinstance(first, Remembered) and first.rows_and_room is not None:
        (rows, room), first.rows_and_room = first.rows_and_room, None
    result = np.empty(first.shape, first.dtype) if room is None else room
    operation(_tensor(rows), _tensor(second), out=torch.from_numpy(result), **options)
    return result


def _tensor(rows: np.ndarray) -> Tensor:
    return torch.from_numpy(np.require(rows, requirements="W"))
