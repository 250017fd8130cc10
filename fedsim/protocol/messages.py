"""What a strategy asks, what clients answer, and the Flower records that carry both."""

import io
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict

from fedsim.base.arrays import Arrays
from fedsim.base.errors import RunError, listed

Scalar = bool | int | float | str | bytes

ROWS = "rows/"  # marks an array that has a row for each client
CHANGED = "changed-state"  # marks a reply whose acceptance changes its clients' state
DESCRIPTION = "description"  # a node's columns, as JSON; merged, it is a list of all the nodes'
RELEASE = "release-number"  # the option that counts a private phase's requests, from 1
SCORE, EXPORT = "score", "export"  # the phases that every client answers
SHARED = "score.shared"  # the option that sets the clients' own models aside
GROUPED = "score.grouped"  # the option that asks for totals by random groups, and says how
ALL_COARSE = "score.all_coarse"  # the option that says that no site sends a fine histogram
INFLUENCE = "score.influence"  # the array that asks for those of the AUC alone
OCCASION = "draws.occasion"  # the option that tells the questions of a user's strategy apart
# The option that says that each client uses only the `models` in which it has `weights`.
OWN_MODELS = "train.own_models"
PING = "site.ping"  # a phase that a site answers at once, with nothing
NODE = "node."  # begins a phase that the node answers itself
SPLIT, DESCRIBE, BEGIN, RESCALE = "site.split", "node.describe", "node.begin", "node.rescale"
# The phases that set a node up, in order. Only a site needs the first two, and only a run with
# private scales the last.
SETUP = ("site.open", SPLIT, DESCRIBE, "node.encode", BEGIN, RESCALE)


class ErrorCode(IntEnum):
    """Why there is no reply. These codes follow Flower's own."""

    REFUSED = 100
    STOPPED = 101
    FAILED = 102
    MALFORMED = 103
    ABSENT = 104
    NEW_KEY = 105  # a site has lost the key that the request's masks need
    HELD = 106  # a site's operator has yet to approve the run


@dataclass(frozen=True)
class Request:
    """A question for clients. `request[name]` gives one of its arrays or rows.

    Args:
        phase: The name of the client's method that answers it.
        arrays: The same for all clients. They arrive read-only.
        rows: Arrays with a row for every client. A client's method sees its cohort's rows.
        options: Numbers, text and flags.

    Example:
        >>> Request("train", {"parameters": np.zeros(2)}, options={"epochs": 2})["parameters"]
        array([0., 0.])
    """

    phase: str
    arrays: Arrays = field(default_factory=dict)
    rows: Arrays = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, name: str) -> np.ndarray:
        return self.rows[name] if name in self.rows else self.arrays[name]


@dataclass(init=False)
class Reply:
    """A cohort's answer. On the server, `reply[name]` gives a sum over all clients, or their rows.

    Args:
        sums: Numbers and arrays, already summed over the cohort.
        rows: Arrays with a row for each client, which reach the server as they are.
        updates: Short for `terms={"update": updates}`.
        state: The clients' new state. It stays on the node, and counts once the reply is accepted.
        clients: Who answered, in the order of the rows. The core fills it in.
        terms: Arrays with a row for each unit, of which the server gets only the sum. In a phase
            that is declared for privacy, they are clipped first, and nothing else is sent.
        weights: Each unit's in the sums of the terms. Under privacy, all weigh the same.

    Example:
        >>> Reply({"weight": 2}, updates=np.ones((2, 3))).terms["update"].shape
        (2, 3)
    """

    sums: dict[str, Any]
    rows: Arrays
    state: Arrays
    clients: np.ndarray
    terms: Arrays
    weights: np.ndarray | None

    def __init__(
        self,
        sums: dict[str, Any] | None = None,
        rows: Arrays | None = None,
        updates: np.ndarray | None = None,
        state: Arrays | None = None,
        clients: np.ndarray | None = None,
        terms: Arrays | None = None,
        weights: np.ndarray | None = None,
    ) -> None:
        self.weights = weights
        self.sums, self.rows, self.state = sums or {}, rows or {}, state or {}
        self.clients = np.empty(0, np.int64) if clients is None else clients
        self.terms = (terms or {}) | ({} if updates is None else {"update": updates})

    @property
    def updates(self) -> np.ndarray | None:
        return self.terms.get("update")

    @updates.setter
    def updates(self, rows: np.ndarray) -> None:
        self.terms["update"] = rows

    def __getitem__(self, name: str) -> Any:
        if name not in self.rows and name not in self.sums:
            given = listed([*self.sums, *self.rows], 20) or "nothing"
            raise KeyError(f"The clients' reply has no {name}. It has {given}.")
        return self.rows[name] if name in self.rows else self.sums[name]


def is_for_node(phase: str) -> bool:
    return phase.startswith(NODE)


def merge(replies: Iterable[Reply]) -> Reply:
    """One reply for all the clients: a running sum, and rows in the order of the clients."""
    total = Reply()
    clients, rows = [total.clients], []
    for reply in replies:
        for name, value in reply.sums.items():
            total.sums[name] = (
                _added(name, total.sums[name], value) if name in total.sums else value
            )
        clients.append(reply.clients)
        if reply.rows:
            rows.append(reply.rows)
    everyone = np.concatenate(clients)
    order = slice(None) if np.all(everyone[:-1] < everyone[1:]) else np.argsort(everyone)
    total.clients = everyone[order]
    for name in rows[0] if rows else ():
        total.rows[name] = np.concatenate([part[name] for part in rows])[order]
    return total


def _added(name: str, first: Any, second: Any) -> Any:
    """Broadcasting would count a short sum many times over, and so pass its bound."""
    if name != DESCRIPTION and np.shape(first) != np.shape(second):
        placeholder = any(np.ndim(each) == 0 and each == 0 for each in (first, second))
        if not placeholder:
            raise RunError(
                f"Some clients' '{name}' has the shape {np.shape(first)}, and others' "
                f"{np.shape(second)}. A sum must have one shape, whatever the data."
            )
    return first + second


def join_rows(arrays: Mapping[str, Any], rows: Arrays) -> dict[str, Any]:
    return {**arrays, **{ROWS + name: array for name, array in rows.items()}}


def split_rows(named: Mapping[str, Any]) -> tuple[dict[str, Any], Arrays]:
    rows = {name.removeprefix(ROWS): v for name, v in named.items() if name.startswith(ROWS)}
    return {name: v for name, v in named.items() if not name.startswith(ROWS)}, rows


def to_json_array(value: Any) -> np.ndarray:
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def from_json_array(array: np.ndarray) -> Any:
    return json.loads(array.tobytes())


def pack_reply(arrays: Mapping[str, Any], numbers: dict[str, Any]) -> RecordDict:
    return RecordDict({"arrays": to_record(arrays), "metrics": MetricRecord(numbers)})


def to_record(arrays: Mapping[str, Any]) -> ArrayRecord:
    """As Flower would write them, without the cost of np.save, which dominates a small round."""
    record = ArrayRecord()
    for name, value in arrays.items():
        array = np.asarray(value, order="C")
        data = _as_npy(array)
        record[name] = Array(_name(array.dtype), array.shape, "numpy.ndarray", data)
    return record


def _as_npy(array: np.ndarray) -> bytes:
    """One that `from_record` gave still lies in its bytes, and needs no copy."""
    header, source = _npy_header(array.dtype.str, array.shape), getattr(array.base, "base", None)
    if (
        type(source) is bytes
        and len(source) == len(header) + array.nbytes
        and source.startswith(header)
    ):
        return source
    return header + array.reshape(-1).view(np.uint8).data


def from_record(record: ArrayRecord) -> Arrays:
    """Read-only views of the record's bytes."""
    arrays = {}
    for name, array in record.items():
        dtype, shape = np.dtype(array.dtype), tuple(array.shape)
        header = _npy_header(dtype.str, shape)
        if array.data.startswith(header):
            arrays[name] = np.frombuffer(array.data, dtype, offset=len(header)).reshape(shape)
        else:
            arrays[name] = array.numpy()
    return arrays


@lru_cache
def _name(dtype: np.dtype) -> str:
    return dtype.name  # NumPy works it out in Python each time


@lru_cache(maxsize=256)
def _npy_header(dtype: str, shape: tuple[int, ...]) -> bytes:
    header = io.BytesIO()
    fields = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(header, fields)
    return header.getvalue()


# -- Terms in a narrow type, such as int8. A client sends them so, and their sum needs a wider one.

WIDTH = "bytes-a-number/"  # with a sum's name: what each number of one client's term takes


def summing_type(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype == np.float16 else np.zeros(0, dtype).sum().dtype


def pack_narrow(sums: dict[str, Any], types: dict[str, np.dtype]) -> dict[str, Any]:
    """Sums of terms of those types, each in its terms' type if that holds it, and their widths."""
    sums = dict(sums)
    for name, dtype in types.items():
        total = sums[name]
        if np.ndim(total) and dtype.itemsize < total.itemsize:
            with np.errstate(over="ignore"):
                narrow = total.astype(dtype)
            sums[name] = narrow if np.array_equal(narrow, total) else total
            sums[WIDTH + name] = dtype.itemsize
    return sums


def unpack_narrow(sums: Arrays, numbers: dict[str, Any]) -> int:
    """Undoes `pack_narrow` in place, and gives the bytes that one client alone would have sent."""
    sent = 0
    for name, array in sums.items():
        if (width := numbers.pop(WIDTH + name, None)) is not None:
            sums[name] = array.astype(summing_type(array.dtype), copy=False)
        sent += array.size * int(width or array.itemsize)
    return sent
