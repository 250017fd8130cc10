"""How buffers, such as BatchNorm's running statistics, move while a method takes gradients."""

import numpy as np

from fedsim.protocol.cohort import Cohort


class BufferChanges:
    """Each unit's change so far in one phase. Units are told apart by their first row."""

    def __init__(self, trainable: int) -> None:
        self._trainable = trainable
        self._changes: dict[int, np.ndarray] = {}
        self.are_the_methods = False  # once `sgd` has given it changes that hold them

    def applied(self, at: np.ndarray, cohort: Cohort) -> np.ndarray:
        """The points with their buffers moved on, as a plain loop's next step would find them."""
        if not self._changes:
            return at
        points = np.array(np.broadcast_to(at, (len(cohort), at.shape[-1])))
        for point, unit in zip(points, cohort.starts.tolist(), strict=True):
            point[self._trainable :] += self._changes.get(unit, 0)
        return points

    def add(self, changes: np.ndarray, cohort: Cohort) -> None:
        for change, unit in zip(changes, cohort.starts.tolist(), strict=True):
            self._changes[unit] = self._changes.get(unit, 0) + change

    def total(self) -> tuple[np.ndarray, int] | None:
        """The sum of the finite changes and their number, if they are the core's to apply."""
        if self.are_the_methods or not self._changes:
            return None
        changes = np.stack(list(self._changes.values()))
        finite = np.isfinite(changes).all(axis=1)
        return changes[finite].sum(axis=0), int(finite.sum())
