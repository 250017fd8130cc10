"""Clients on a node: their accepted and pending state, and the cohort that computes together."""

import os
import shutil
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from fedsim.base import randomness
from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed

UNCHANGED = -1  # as a slot: the client still has the initial state
UNKNOWN = -1  # as a slot's checksum
DOOR = "door."  # begins the name of a state that a stage keeps, and the method doesn't see


class ClientStates:
    """In memory. A change is written to a spare slot, so accepting it only moves a pointer."""

    slots_each = 2

    def __init__(self, initial: Arrays, clients: int) -> None:
        self._clients, self._initial = clients, initial
        self._own = [name for name in initial if not name.startswith(DOOR)]
        self._current = np.full(clients, UNCHANGED)
        self._pending: list[tuple[np.ndarray, np.ndarray]] = []
        self._pending_request = -1
        self._allocate()

    def begin(self, request: int, accepted: int) -> None:
        """Start on a request, which says whether the server accepted the pending change."""
        if accepted == self._pending_request:
            for clients, slots in self._pending:
                self._current[clients] = slots
        self._pending, self._pending_request = [], request

    @property
    def changed(self) -> bool:
        return bool(self._pending)

    def read(self, clients: np.ndarray, names: Iterable[str] | None = None) -> Arrays:
        """A copy, which the caller may change. By default, of the method's own state."""
        slots = self._current[clients] if self._initial else clients
        state = {name: self._read(name, slots) for name in (self._own if names is None else names)}
        for name, rows in state.items():
            rows[slots == UNCHANGED] = self._initial[name]
        return state

    def in_and_out(self, clients: np.ndarray) -> tuple[Arrays, Arrays]:
        """The state, only to be read, and room for the next. For neighbours, neither is a copy."""
        now, spare = self._current[clients], self._spare(clients)
        if not (_is_run(now) and _is_run(spare)):
            return self._copy_and_room(clients)
        old, new = ({n: self._rows[n][_span(s)] for n in self._own} for s in (now, spare))
        return old, new

    def stage(self, clients: np.ndarray, state: Arrays) -> None:
        own = [name for name in state if not name.startswith(DOOR)]
        if own and set(own) != set(self._own):
            raise ValueError(f"A reply's state must hold {self._own}, not {own}.")
        state = state | self.read(clients, self._initial.keys() - state.keys())
        slots = self._spare(clients)
        for name, rows in state.items():
            self._write(name, slots, rows)
        self._pending.append((clients, slots))

    def snapshot(self) -> Arrays:
        """What a checkpoint must hold, with a row for each client."""
        return self.read(np.arange(self._clients), self._initial)

    def restore(self, snapshot: Arrays) -> None:
        self._current = np.arange(self._clients)
        for name in self._initial:
            self._write(name, self._current, snapshot[name])

    def _copy_and_room(self, clients: np.ndarray) -> tuple[Arrays, Arrays]:
        old = self.read(clients)
        return old, {name: np.empty_like(rows) for name, rows in old.items()}

    def _spare(self, clients: np.ndarray) -> np.ndarray:
        slots = clients.copy()
        for _ in range(self.slots_each - 1):
            slots[self._in_use(clients, slots)] += self._clients
        return slots

    def _in_use(self, clients: np.ndarray, slots: np.ndarray) -> np.ndarray:
        return self._current[clients] == slots

    def _allocate(self) -> None:
        rows = self.slots_each * self._clients
        self._rows = {n: np.empty((rows, *a.shape), a.dtype) for n, a in self._initial.items()}

    def _read(self, name: str, slots: np.ndarray) -> np.ndarray:
        return self._rows[name][slots]

    def _write(self, name: str, slots: np.ndarray, rows: np.ndarray) -> None:
        # NumPy copies nothing when a slice is set to itself.
        self._rows[name][_span(slots) if _is_run(slots) else slots] = rows


class DiskStates(ClientStates):
    """In sparse files. The last checkpoint keeps a third slot, and so holds only the pointers."""

    slots_each = 3

    def __init__(self, initial: Arrays, clients: int, folder: Path) -> None:
        self._paths = {name: folder / f"state_{i}.bin" for i, name in enumerate(sorted(initial))}
        self._saved = np.full(clients, UNCHANGED)
        # A checksum for each slot. The last stands for UNCHANGED.
        self._sums = np.full(self.slots_each * clients + 1, UNKNOWN)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        super().__init__(initial, clients)

    def in_and_out(self, clients: np.ndarray) -> tuple[Arrays, Arrays]:
        return self._copy_and_room(clients)

    def snapshot(self) -> Arrays:
        self._sync()
        self._saved = self._current.copy()
        self._fill_sums(self._saved)
        return {"state.slots": self._saved, "state.checksums": self._sums[self._saved]}

    def restore(self, snapshot: Arrays) -> None:
        self._saved = snapshot["state.slots"]
        self._current = self._saved.copy()
        self._check_length(self._saved)
        self._sums[self._saved] = snapshot.get("state.checksums", UNKNOWN)
        self._check_sums(self._saved)

    def _fill_sums(self, slots: np.ndarray) -> None:
        """Only when a state is saved, so that the rounds in between pay nothing."""
        slots = slots[(slots != UNCHANGED) & (self._sums[slots] == UNKNOWN)]
        self._sums[slots] = self._checksums(slots)

    def _check_sums(self, slots: np.ndarray) -> None:
        slots = slots[self._sums[slots] != UNKNOWN]
        if self._checksums(slots) != self._sums[slots].tolist():
            raise InputError(
                f"The clients' state in {listed(self._paths.values())} is damaged (a checksum is "
                "wrong). Restore it from a copy."
            )

    def _checksums(self, slots: np.ndarray) -> list[int]:
        sums = [0] * len(slots)
        for name, path in self._paths.items():
            size = self._initial[name].nbytes
            with path.open("rb") as file:
                for row, slot in enumerate(slots.tolist()):
                    file.seek(slot * size)
                    sums[row] = zlib.crc32(file.read(size), sums[row])
        return sums

    def _sync(self) -> None:
        for path in self._paths.values():
            with path.open("rb+") as file:
                os.fsync(file.fileno())

    def _check_length(self, slots: np.ndarray) -> None:
        for name, path in self._paths.items():
            if path.stat().st_size < (slots.max() + 1) * self._initial[name].nbytes:
                raise InputError(f"{path} is missing or cut short. Restore it from a copy.")

    def _in_use(self, clients: np.ndarray, slots: np.ndarray) -> np.ndarray:
        return super()._in_use(clients, slots) | (self._saved[clients] == slots)

    def _allocate(self) -> None:
        for path in self._paths.values():
            path.touch()

    def _read(self, name: str, slots: np.ndarray) -> np.ndarray:
        initial = self._initial[name]
        rows = np.empty((len(slots), *initial.shape), initial.dtype)
        with self._paths[name].open("rb") as file:
            for row in np.flatnonzero(slots != UNCHANGED):
                file.seek(slots[row] * initial.nbytes)
                file.readinto(rows[row : row + 1].data)
        return rows

    def _write(self, name: str, slots: np.ndarray, rows: np.ndarray) -> None:
        initial = self._initial[name]
        self._sums[slots] = UNKNOWN
        with self._paths[name].open("rb+") as file:
            for slot, row in zip(slots, rows, strict=True):
                file.seek(slot * initial.nbytes)
                file.write(np.ascontiguousarray(row, initial.dtype).data)


def _is_run(slots: np.ndarray) -> bool:
    return len(slots) > 0 and slots[0] != UNCHANGED and bool(np.all(np.diff(slots) == 1))


def _span(run: np.ndarray) -> slice:
    return slice(run[0], run[-1] + 1)


def refuse_without_room(needed: int, folder: Path) -> None:
    """`needed` is the bytes of all clients' state. The folder need not exist yet."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    most, free = DiskStates.slots_each * needed, shutil.disk_usage(existing).free
    if most > free:
        raise InputError(
            f"The clients' state may take {most / 2**30:,.1f} GB of disk, but {existing} has "
            f"{free / 2**30:,.1f} GB free. Give an out= elsewhere, or use a smaller model."
        )


# -- The clients that a node computes together.

COHORT_NUMBERS = 2**23 - 2**10  # in a chunk; as float32, just under what the allocator reuses


@dataclass(frozen=True)
class Cohort:
    """Clients that are computed together, along the first axis of every array.

    Attributes:
        ids: Their numbers in the federation. `len(cohort)` says how many they are.
        index: Their numbers on this node.
        sizes: How many training rows each has.
        round: The number of the round, from 1.
        state: What they remember, a row each.

    Example:
        rows = self.site.train.of(cohort.index)
        means = np.add.reduceat(rows.y, rows.offsets[:-1]) / cohort.sizes
    """

    ids: np.ndarray
    index: np.ndarray
    starts: np.ndarray  # where their rows begin in `site.train`
    sizes: np.ndarray
    seed: int
    round: int
    states: ClientStates = field(repr=False)

    @cached_property
    def state(self) -> Arrays:
        """What they remember, a row each. It is a copy: return it in a Reply to keep a change."""
        return self.states.read(self.index)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, part: slice | np.ndarray) -> "Cohort":
        columns = (self.ids[part], self.index[part], self.starts[part], self.sizes[part])
        return Cohort(*columns, self.seed, self.round, self.states)

    def keys(self, purpose: str) -> np.ndarray:
        """A random 64-bit seed for each client, which no other client or round affects.

        Args:
            purpose: Any words that tell this use from others.

        Example:
            generators = [np.random.default_rng(key) for key in cohort.keys("masks")]
        """
        return randomness.client_keys(self.seed, purpose, self.round, self.ids)
