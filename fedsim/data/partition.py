"""Ways to deal rows to clients."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError
from fedsim.base.settings import Count, Positive, Whole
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
