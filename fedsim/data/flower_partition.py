"""Clients from a partitioner of flwr-datasets. Needs the `datasets` extra."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError, suggest
from fedsim.base.settings import Count, Name, Whole, locate, unknown_key
from fedsim.data.partition import Partition, assign_test_rows, require_one_label, strata
from fedsim.data.source import Source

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
    others = {n: source.x[n].values for n in source.x} if isinstance(source.x, pd.DataFrame) else {}
    others |= {} if source.client is None else {"client": source.client}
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
