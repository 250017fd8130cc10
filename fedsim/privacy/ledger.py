"""What has been spent, and what has been released."""

from collections.abc import Callable
from pathlib import Path
from typing import Self

import numpy as np

from fedsim.base import files
from fedsim.base.arrays import Arrays
from fedsim.base.errors import RunError
from fedsim.privacy.plan import Plan


class Spend:
    """Each unit's participations so far. Asking counts, whether or not a reply arrives."""

    def __init__(self, plan: Plan, clients: int, limited: bool = True) -> None:
        """Not `limited` are sites whose rows are the units: they answer once in every round."""
        turns = plan.turns
        self._name = plan.guarantee.unit if limited else "site"
        self._most, self._gap = (
            (turns.participations, turns.separation) if limited else (turns.rounds, 1)
        )
        self._rounds = turns.rounds
        self.counts = np.zeros(clients, np.int64)
        self.last = np.full(clients, -self._gap)

    @classmethod
    def of_clients(cls, plan: Plan, clients: int) -> Self:
        return cls(plan, clients, limited=plan.guarantee.unit == "client")

    def charge(self, clients: np.ndarray, round_: int) -> None:
        if not 1 <= round_ <= self._rounds:
            problem = f"round {round_} is outside its {self._rounds} rounds"
        elif np.any(clients[1:] <= clients[:-1]):
            problem = "a cohort must name each member once, in order"
        elif np.any(self.counts[clients] >= self._most):
            problem = f"one {self._name} would take part more than {self._most} times"
        elif np.any(round_ - self.last[clients] < self._gap):
            problem = f"one {self._name} would return within {self._gap} rounds"
        else:
            self.counts[clients] += 1
            self.last[clients] = round_
            return
        raise RunError(f"The privacy plan refuses round {round_}: {problem}.")

    def snapshot(self) -> Arrays:
        return {"spend.counts": self.counts, "spend.last": self.last}

    def restore(self, snapshot: Arrays) -> None:
        self.counts, self.last = snapshot["spend.counts"].copy(), snapshot["spend.last"].copy()


class Releases:
    """Noisy sums, each put on disk before it is used, so that no step ever has two values."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._folder = folder
        self._stored = sorted(int(path.stem) for path in folder.glob("*.safetensors"))

    def once(self, number: int, clients: np.ndarray, make: Callable[[], np.ndarray]) -> np.ndarray:
        if self._stored and number <= self._stored[-1]:
            stored = files.read_arrays(self._path(number))[0] if number in self._stored else None
            if stored is None or not np.array_equal(stored["clients"], clients):
                raise RunError(
                    f"Sum {number} was released before, and can't be given again in the same "
                    "form. A second value would break the privacy guarantee, so the run ends here."
                )
            return stored["value"]
        value = make()
        files.write_arrays(self._path(number), {"clients": clients, "value": value}, {})
        self._stored.append(number)
        return value

    def forget(self, up_to: int) -> None:
        """Free what no resume can ask for. The latest stays, to mark how far releases have come."""
        while len(self._stored) > 1 and self._stored[0] <= up_to:
            self._path(self._stored.pop(0)).unlink()

    def _path(self, number: int) -> Path:
        return self._folder / f"{number:08}.safetensors"
