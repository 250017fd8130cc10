"""Ways to deal rows to clients."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError, suggest
from fedsim.base.settings import Count, Name, Positive, Whole, locate, unknown_key
from fedsim.data.source import Source

QUANTILE_BINS = 10  # these stand in for classes where the target is a number
AUTO_CLIENTS = 10
DEALT_AT_RANDOM = (
    f"The data name no clients, so their rows are dealt to {AUTO_CLIENTS} at random. "
    "Choose with partition.clients=N, or with another partition, such as dirichlet."
)


class Partition(ABC):
    seed: int | None = None

    @abstractmethod
    def assign(self, source: Source, rng: np.random.Generator) -> pd.Categorical:
        """Whose each row is. A row that is nobody's is left out."""

    def warnings(self, source: Source, assigned: pd.Categorical) -> list[str]:
        if source.client is None:
            return []
        return ["The data's own client ids are not used. partition=natural uses them."]


@dataclass(kw_only=True)
class Natural(Partition):
    def assign(self, source: Source, rng: np.random.Generator) -> pd.Categorical:
        if source.client is None:
            how = "data.client=COLUMN"
            if not isinstance(source.x, pd.DataFrame):
                how = f"data.client_file (for text, {how}; for data=torch, a dict of data sets)"
            raise InputError(
                f"partition=natural needs client ids, and the data have none. Name them with {how}"
                ", or make clients up with partition=iid partition.clients=10."
            )
        return source.client

    def warnings(self, source: Source, assigned: pd.Categorical) -> list[str]:
        return []


@dataclass(kw_only=True)
class Auto(Natural):
    """For a reader that can't tell, before it has read the data, whether they name clients."""

    clients: Count | None
    seed: Whole | None

    @property
    def has_settings(self) -> bool:
        return self.clients is not None or self.seed is not None

    def assign(self, source: Source, rng: np.random.Generator) -> pd.Categorical:
        if source.client is None:
            return Iid(clients=self.clients or AUTO_CLIENTS, shuffle=True).assign(source, rng)
        if self.has_settings:
            raise InputError(
                "The data name their own clients, so partition.clients and partition.seed have "
                "no effect. Drop them, or deal the rows afresh with partition=iid."
            )
        return source.client

    def warnings(self, source: Source, assigned: pd.Categorical) -> list[str]:
        if source.client is not None or self.clients is not None:
            return []
        return [DEALT_AT_RANDOM]


@dataclass(kw_only=True)
class Artificial(Partition):
    clients: Count
    seed: Whole | None = None

    needs_labels = True

    @abstractmethod
    def owners(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """A client for each row, such that every client has a row."""

    def assign(self, source: Source, rng: np.random.Generator) -> pd.Categorical:
        if self.needs_labels:
            require_one_label(source, f"partition={type(self).__name__.lower()}")
        labels = strata(source.y)
        is_test = np.zeros(len(labels), bool) if source.is_test is None else source.is_test
        if (rows := np.count_nonzero(~is_test)) < self.clients:
            raise InputError(
                f"partition.clients={self.clients} is more than the {rows:,} rows. Lower it."
            )
        owners = np.empty(len(labels), np.int64)
        owners[~is_test] = self.owners(labels[~is_test], rng)
        assign_test_rows(owners, labels, is_test, rng)
        return pd.Categorical.from_codes(owners, [str(i) for i in range(self.clients)])


@dataclass(kw_only=True)
class Iid(Artificial):
    shuffle: bool

    needs_labels = False

    def owners(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        owners = np.arange(len(labels)) * self.clients // len(labels)
        return rng.permutation(owners) if self.shuffle else owners


@dataclass(kw_only=True)
class Dirichlet(Artificial):
    """Each class is shared out in proportions drawn from Dirichlet(alpha)."""

    alpha: Positive

    def owners(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        owners = np.empty(len(labels), np.int64)
        for label in np.unique(labels):
            chosen = labels == label
            shares = rng.dirichlet(np.full(self.clients, self.alpha))
            owners[chosen] = rng.choice(self.clients, np.count_nonzero(chosen), p=shares)
        # Each client left with nothing takes a row that is not its owner's first.
        present, firsts = np.unique(owners, return_index=True)
        empty = np.setdiff1d(np.arange(self.clients), present)
        spare = np.delete(np.arange(len(owners)), firsts)
        owners[rng.choice(spare, len(empty), replace=False)] = empty
        return owners


@dataclass(kw_only=True)
class Shards(Artificial):
    """Rows are sorted by label and cut into shards, and each client draws a few."""

    per_client: Count

    def owners(self, labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        shards = self.clients * self.per_client
        if shards > len(labels):
            raise InputError(
                f"{len(labels):,} rows can't be cut into {shards:,} shards. "
                "Lower partition.clients or partition.per_client."
            )
        order = np.lexsort((rng.random(len(labels)), labels))
        holders = rng.permutation(shards) % self.clients
        owners = np.empty(len(labels), np.int64)
        owners[order] = holders[np.arange(len(labels)) * shards // len(labels)]
        return owners


def assign_test_rows(
    owners: np.ndarray, labels: np.ndarray, is_test: np.ndarray, rng: np.random.Generator
) -> None:
    """Each goes to the owner of a training row like it, so a client is tested on its own mix."""
    trains = ~is_test & (owners >= 0)
    for label in np.unique(labels[is_test]):
        alike = owners[trains & (labels == label)]
        chosen = is_test & (labels == label)
        pool = rng.permutation(alike if len(alike) else owners[trains])
        owners[chosen] = np.resize(pool, np.count_nonzero(chosen))


def require_one_label(source: Source, who: str) -> None:
    if source.y.ndim > 1:
        raise InputError(
            f"{who} deals rows by their one label, but each row's target has the shape "
            f"{source.y.shape[1:]}. Use partition=iid, or the data's own clients."
        )


def strata(y: np.ndarray | pd.Categorical) -> np.ndarray:
    """A number for each row's class, or for what stands in for it."""
    if y.ndim > 1:
        return np.zeros(len(y), np.int64)
    if isinstance(y, pd.Categorical):
        return np.asarray(y.codes)
    return np.searchsorted(np.quantile(y, np.arange(1, QUANTILE_BINS) / QUANTILE_BINS), y)


# -- Clients from a partitioner of flwr-datasets. Needs the `datasets` extra.

ROW, LABEL = "__row__", "label"
CLIENTS = 100
OWN_KEYS = {"num_partitions": "partition.clients", "seed": "partition.seed"}


@dataclass(kw_only=True)
class Flower(Partition):
    """The keys are explained in conf/partition/flower.yaml."""

    partitioner: Name
    clients: Count | None
    options: dict[str, Any]
    seed: Whole | None

    def __post_init__(self) -> None:
        for name in OWN_KEYS.keys() & self.options.keys():
            raise InputError(f"partition.options.{name} has no effect. Set {OWN_KEYS[name]}.")

    def assign(self, source: Source, rng: np.random.Generator) -> pd.Categorical:
        kind = self._kind()
        arguments = self._arguments(kind, seed=int(rng.integers(2**31)))
        is_test = np.zeros(len(source.y), bool) if source.is_test is None else source.is_test
        # Several partitioners cut the rows as they come, and rely on their being shuffled.
        rows = rng.permutation(np.flatnonzero(~is_test))
        columns, labels = {ROW: rows}, strata(source.y)
        if (name := arguments.get("partition_by")) is not None:
            values = _column(source, name, continuous=kind.__name__ == "ContinuousPartitioner")
            columns[name] = values[rows]
            labels = strata(values) if values.dtype.kind == "f" else values

        owners = np.full(len(is_test), -1)
        shares = [share for share in self._shares(kind, arguments, columns) if len(share)]
        for client, share in enumerate(shares):
            owners[share] = client
        if not shares or sum(map(len, shares)) != np.count_nonzero(owners >= 0):
            raise InputError(
                f"{self.partitioner} gives no rows, or gives a row to several clients. "
                "Choose a partitioner that deals each row once."
            )
        assign_test_rows(owners, labels, is_test, rng)
        return pd.Categorical.from_codes(owners, [str(i) for i in range(len(shares))])

    def warnings(self, source: Source, assigned: pd.Categorical) -> list[str]:
        by_client = self.options.get("partition_by") == "client"
        found = [] if by_client else super().warnings(source, assigned)
        if left := np.count_nonzero(assigned.codes < 0):
            found.append(f"{self.partitioner} gives {left:,} rows to nobody. They are left out.")
        if (made := len(assigned.categories)) < (self.clients or 0):
            found.append(f"{self.partitioner} gives rows to only {made:,} of the clients.")
        return found

    def _kind(self) -> Any:
        try:
            from flwr_datasets import partitioner as stock
        except ImportError:
            raise InputError(
                "partition=flower needs the datasets extra: pip install 'flwr-fedsim[datasets]'."
            ) from None
        name = self.partitioner
        if "." not in name and name not in stock.__all__:
            raise InputError(f"flwr-datasets has no {name}. {suggest(name, stock.__all__)}")
        kind = locate(name, "partition.partitioner") if "." in name else getattr(stock, name)
        if not (isinstance(kind, type) and issubclass(kind, stock.Partitioner)):
            raise InputError(f"partition.partitioner={name} must name a subclass of Partitioner.")
        if kind.__name__.startswith("Vertical"):
            raise InputError(f"{name} deals columns, but clients hold whole rows. Choose another.")
        return kind

    def _arguments(self, kind: type, seed: int) -> dict[str, Any]:
        parameters = inspect.signature(kind).parameters
        if self.clients is not None and "num_partitions" not in parameters:
            raise InputError(f"{self.partitioner} takes no partition.clients. Drop that key.")
        for key in self.options.keys() - parameters.keys():
            raise InputError(unknown_key("partition.options", key, list(parameters)))
        ours = {"num_partitions": self.clients or CLIENTS, "partition_by": LABEL, "seed": seed}
        arguments = {key: ours[key] for key in ours if key in parameters} | self.options
        for key, parameter in parameters.items():
            is_named = parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if is_named and parameter.default is parameter.empty and key not in arguments:
                raise InputError(f"{self.partitioner} needs a value. Add partition.options.{key}=.")
        if "distribution_array" in arguments:  # a config can spell only a list
            arguments["distribution_array"] = np.array(arguments["distribution_array"])
        return arguments

    def _shares(
        self, kind: type, arguments: dict[str, Any], columns: dict[str, np.ndarray]
    ) -> list[np.ndarray]:
        """Each partition's rows. The partitioner sees no inputs, and nothing is cached on disk."""
        try:
            with _quiet_datasets() as datasets:
                partitioner = kind(**arguments)
                partitioner.dataset = datasets.Dataset.from_dict(columns)
                parts = map(partitioner.load_partition, range(partitioner.num_partitions))
                return [np.array(part[:][ROW], np.int64) for part in parts]
        except (ValueError, TypeError, LookupError, AssertionError, ArithmeticError) as error:
            raise InputError(
                f"{self.partitioner} can't deal these rows: {error}\n"
                "Change partition.clients or partition.options."
            ) from error


def _column(source: Source, name: str, continuous: bool) -> np.ndarray:
    """What `partition_by` names. Categories are given as their numbers."""
    if name in (LABEL, source.target):
        require_one_label(source, "This partitioner")
        return source.y if continuous and isinstance(source.y, np.ndarray) else strata(source.y)
    others = source.columns | ({} if source.client is None else {"client": source.client})
    if name not in others:
        hint = suggest(str(name), [LABEL, *others])
        raise InputError(f"partition.options.partition_by: there is no column {name}. {hint}")
    values = others[name]
    if pd.isna(values).any():
        raise InputError(f"{name} has missing cells, so it can't deal rows. Set data.missing=drop.")
    if isinstance(values, pd.Categorical):
        return np.asarray(values.codes, np.int64)
    return values if continuous else np.unique(values, return_inverse=True)[1]


@contextmanager
def _quiet_datasets() -> Iterator[Any]:
    """Some partitioners draw a progress bar for each client."""
    import datasets

    shown = not datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        yield datasets
    finally:
        if shown:
            datasets.enable_progress_bars()
