"""What a site keeps of a run on its disk, so that a restart or a lost reply changes nothing."""

from pathlib import Path

import numpy as np

from fedsim.base import files
from fedsim.base.arrays import Arrays
from fedsim.base.errors import RunError
from fedsim.privacy.ledger import Spend
from fedsim.protocol.state import DiskStates

INITIAL = -1  # as the name of a state


class LastingStates(DiskStates):
    """A state is named by the request that made it. Each request names the one to start from."""

    slots_each = 2

    def __init__(self, initial: Arrays, clients: int, folder: Path) -> None:
        super().__init__(initial, clients, folder)
        self._path, self._name = folder / "slots.safetensors", INITIAL
        self._checked = False
        files.remove_leftovers(folder)
        if self._path.exists():
            arrays, notes = files.read_arrays(self._path)
            self._pending = [(arrays["pending_clients"], arrays["pending_slots"])]
            self._check_length(np.r_[arrays["slots"], arrays["pending_slots"]])
            self._current, self._name = arrays["slots"], notes["accepted"]
            self._pending_request = notes["pending"]
            self._sums = arrays.get("checksums", self._sums)

    def begin(self, request: int, accepted: int) -> None:
        if self._pending and accepted == self._pending_request:
            self._name = accepted
        elif accepted != self._name:
            raise RunError(
                "It lacks the clients' state that the run has reached. Its `runs` folder, or the "
                "run's checkpoint, was lost or put back to an older copy. Start a new run."
            )
        super().begin(request, accepted)
        # Only now is it known which state counts. A crash may have half overwritten the other.
        if not self._checked:
            self._check_sums(self._current)
            self._checked = True

    def save(self) -> None:
        """Before a reply leaves."""
        if self.changed:
            self._sync()
            clients, slots = map(np.concatenate, zip(*self._pending, strict=True))
            arrays = {"slots": self._current, "pending_clients": clients, "pending_slots": slots}
            self._fill_sums(np.r_[self._current, slots])
            arrays["checksums"] = self._sums
            names = {"accepted": self._name, "pending": self._pending_request}
            files.write_arrays(self._path, arrays, names)


class LastingSpend(Spend):
    """On disk before the noise is drawn. A repeated round gets its stored release, and is free."""

    def keep_in(self, path: Path) -> None:
        self._path = path
        if path.exists():
            self.restore(files.read_arrays(path)[0])

    def charge(self, clients: np.ndarray, round_: int) -> None:
        # Even with no client: a stream's noise past its last round would tell of the earlier noise.
        if not 1 <= round_ <= self._rounds or np.any(self.last[clients] != round_):
            super().charge(clients, round_)
            files.write_arrays(self._path, self.snapshot(), {})
