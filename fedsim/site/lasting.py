"""What a site keeps of a run on disk, so that a restart changes nothing."""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base import console, files
from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, RunError
from fedsim.privacy.mechanism import KEY_FILE, Spend
from fedsim.protocol.state import DiskStates
from fedsim.site.settings import Site

RUN_ID = re.compile("[0-9a-f]{32}")
INITIAL = -1  # as the name of a state


class OwnResults:
    """A site's `NodeData.keep`: results that may not leave, as files that its operator can read."""

    def __init__(self, folder: Path, names: pd.Index) -> None:
        self._folder, self._names = folder, names

    def __call__(self, file: str, index: np.ndarray, table: pd.DataFrame) -> None:
        named = table.copy()
        named.insert(0, "client", self._names[index])
        files.write_text(self._folder / file, files.to_csv(named))
        console.say(f"Its clients' own results stay here, in {self._folder / file}")


class LastingStates(DiskStates):
    """On disk, so that a restart or a lost reply changes nothing.

    A state is named by the request that made it. Each request names the one to start from.
    """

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


def discard_key(site: Site, run: str) -> None:
    """With it, the noise could be taken off the results. The run's file rules out a new key."""
    if not RUN_ID.fullmatch(run):
        raise RunError("The run has no valid id.")
    if (folder := site.folder / "runs" / run).is_dir():
        (folder / KEY_FILE).unlink(missing_ok=True)
        files.sync_folder(folder)


def read_terms(folder: Path) -> dict[str, Any]:
    shown = Path(folder.name, "run.json")  # the analyst is told, and needn't know the site's paths
    try:
        stored = json.loads((folder / "run.json").read_bytes())
        files.check_format(stored, shown)
        return stored | {"terms": stored["terms"], "data": stored["data"]}
    except (json.JSONDecodeError, UnicodeError, KeyError):
        raise InputError(f"Its {shown} is damaged. Restore it, or start a new run.") from None
