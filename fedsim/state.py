"""Clients' state on a node: what the server has accepted, and at most one pending change."""

import numpy as np

from fedsim.messages import Arrays


class ClientStates:
    """Each client has two slots for each array. Accepting a change only flips between them."""

    def __init__(self, initial: Arrays, clients: int) -> None:
        self._clients = clients
        self._initial = initial
        self._slots = {n: np.empty((2 * clients, *a.shape), a.dtype) for n, a in initial.items()}
        self._current = np.full(clients, -1)  # -1 until a client's state first changes
        self._pending: list[tuple[np.ndarray, np.ndarray]] = []
        self._pending_request = -1

    def begin(self, request: int, accepted: int) -> None:
        """Start on a request, which says whether the server accepted the pending change."""
        if accepted == self._pending_request:
            for clients, slots in self._pending:
                self._current[clients] = slots
        self._pending, self._pending_request = [], request

    def read(self, clients: np.ndarray) -> Arrays:
        """A copy, which the caller may change."""
        slots = self._current[clients]
        state = {name: array[slots] for name, array in self._slots.items()}
        for name, rows in state.items():
            rows[slots < 0] = self._initial[name]
        return state

    def stage(self, clients: np.ndarray, state: Arrays) -> None:
        if state.keys() != self._slots.keys():
            raise ValueError(f"A reply's state must hold {list(self._slots)}, not {list(state)}.")
        slots = np.where(self._current[clients] == clients, clients + self._clients, clients)
        for name, rows in state.items():
            self._slots[name][slots] = rows
        self._pending.append((clients, slots))

    def snapshot(self) -> Arrays:
        return self.read(np.arange(self._clients)) if self._slots else {}

    def restore(self, snapshot: Arrays) -> None:
        self._current, self._pending = np.arange(self._clients), []
        for name, array in self._slots.items():
            array[: self._clients] = snapshot[name]
