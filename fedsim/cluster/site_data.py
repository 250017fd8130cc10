"""A site's rows. What the readers say of them can quote a cell, so it stays in the site's log."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base import console
from fedsim.base.errors import InputError
from fedsim.cluster.cells import are_few
from fedsim.cluster.disclosure import Disclosure
from fedsim.cluster.site import Site
from fedsim.config.config import Config
from fedsim.data import public
from fedsim.data.dataset import Dataset, partition_and_split
from fedsim.data.readers.sheet import MissingColumn
from fedsim.data.readers.spelling import name_key, repeat_ids
from fedsim.data.readers.table import TableReader
from fedsim.data.rows import PARTS, Rows
from fedsim.data.source import DataSettings, Source
from fedsim.data.split import site_stratifies

FEW_ROWS = 5  # a level with fewer is rare
MOST_RARE = 5  # levels; a column with more looks as if it names rows


class SiteData:
    def __init__(self, site: Site, config: Config) -> None:
        self._site, self._config = site, config
        with _unquoted():
            source = config.data.load()
        # A table's files would each be a client, and their names would leave the site.
        unnamed = getattr(config.data, "client", "") is None
        if site.rehearsal is None and (source.client is None or unnamed):
            source = replace(source, client=repeat_ids([site.name], [len(source.y)]))
        if site.budget is not None:
            source = public.with_listed_classes(source, config.data)
        if config.data.public:
            source = public.with_unlisted_warnings(source, config.data)
        elif not site.allow_rows:
            _refuse_naming_columns(source, is_table=isinstance(config.data, TableReader))
        self._source, self._settings = source, _in_own_names(config.data, site.name, source)
        dataset = self._dataset(0)
        index, count = site.rehearsal or (0, 1)
        self._range = dataset.bounds(count)[index : index + 2].tolist()
        self.names = dataset.names[slice(*self._range)]
        self._trained = min(dataset.population, self._range[1]) - self._range[0]
        self._sizes = np.diff(dataset.rows["train"][1])[slice(*self._range)]

    def too_few_to_score(self, by_client: bool) -> bool:
        """Of the training rows, before the clients' numbers have settled the split."""
        data, sizes = self._config.data, self._sizes[self._sizes > 0]
        # Another number can cost a client one more row for each part that is drawn.
        drawn = (data.test_fraction > 0) + (data.validation_fraction > 0)
        fewest = np.maximum(sizes - (drawn if data.split == "rows" else 0), 1)
        return are_few(fewest if by_client else fewest.sum(), self._site.min_cell or 1)

    def outline(self) -> dict[str, Any]:
        """Its clients' names, and its columns' names and kinds."""
        x, y = self._source.x, self._source.y
        if isinstance(x, pd.DataFrame):
            columns = {f"column {name}": _kind(x[name].values) for name in x}
        else:
            encoder = Path(getattr(self._config.data, "encoder", "")).name
            origin = f" from {encoder}" if encoder else ""
            columns = {"a row": f"of shape {x.shape[1:]}{origin}"}
        return {
            "names": self.names.tolist(),
            "trained": self._trained,
            "target": self._source.target,
            "layout": columns
            | {"the target": _kind(y), "the outcome": name_key(self._source.target)},
        }

    def split(self, first: int) -> tuple[dict[str, Rows], str, dict[str, Any]]:
        """Once its clients have their numbers: their rows, a fingerprint, and remarks on them."""
        dataset = self._dataset(first - self._range[0])
        for message in dataset.warnings:
            console.warn(message)
        missing = None if dataset.missing is None else dataset.missing.to_dict("index")
        if missing is not None and are_few(dataset.missing, self._site.min_cell or 1):
            missing = None
        remarks = {
            "warnings": len(dataset.warnings),
            "missing": missing,
            "imputed": bool(dataset.imputed),
        }
        return next(dataset.by_node(self._range))[1], dataset.fingerprint(), remarks

    def rehearsed_sizes(self, refusing: bool = True) -> np.ndarray:
        """Its clients' training rows, if `min_cell` lets the run pass. For its operator's eyes.

        The real split may differ by a row or two, as it follows the clients' numbers.
        """
        site, config, parts = self._site, self._config, self.split(0)[0]
        if site.min_cell and (config.privacy is None or config.privacy.trust == "central"):
            try:
                Disclosure(site.min_cell, config, site.roster is not None).check_rows(parts)
            except InputError as error:
                if refusing:
                    raise
                console.warn(f"A run on all the columns would be refused. {error}")
        return parts["train"].sizes

    def _dataset(self, first: int) -> Dataset:
        config = self._config
        stratify = site_stratifies(None if config.privacy is None else config.strategy.unit)
        with _unquoted():
            return partition_and_split(
                self._source, self._settings, config.partition, config.seed, first, stratify
            )


def without_small_parts(
    parts: dict[str, Rows], least: int, by_client: bool
) -> tuple[dict[str, Rows], list[str]]:
    """Held-out rows too few to be scored are set aside. Also gives the parts that lost any."""
    parts, withheld = dict(parts), []
    for part in PARTS[1:]:
        rows = parts[part]
        enough = (
            rows.sizes >= least if by_client else np.full(len(rows.sizes), len(rows.y) >= least)
        )
        if not (kept := enough[rows.owners]).all():
            offsets = np.r_[0, np.cumsum(rows.sizes * enough)]
            parts[part] = replace(rows, x=rows.x[kept], y=rows.y[kept], offsets=offsets)
            withheld.append(part)
    return parts, withheld


def _in_own_names(settings: DataSettings, site: str, source: Source) -> DataSettings:
    """Where sites' clients share a name, the server calls them SITE/CLIENT."""
    name = settings.test_client
    if name is None or source.client is None or name in source.client.categories:
        return settings
    settings = copy(settings)
    settings.split = "client:" + name.removeprefix(f"{site}/")
    return settings


def _refuse_naming_columns(source: Source, is_table: bool) -> None:
    """Levels leave the site. All rows count, as the run chooses which of them train."""
    x = source.x
    columns = {name: x[name].values for name in x} if isinstance(x, pd.DataFrame) else {}
    # A table's target can be any of its columns. An array's labels are its classes.
    for name, values in (columns | ({source.target: source.y} if is_table else {})).items():
        if (
            isinstance(values, pd.Categorical)
            and (values.value_counts() < FEW_ROWS).sum() > MOST_RARE
        ):
            raise InputError(
                f"Column {name} looks as if it names rows: more than {MOST_RARE} of its values "
                f"have under {FEW_ROWS} rows each, and they would leave the site. Leave it out "
                "with data.exclude, or list its levels in data.public; or the operator can set "
                "`allow_rows: true` in site.yaml."
            )


def _kind(values: np.ndarray | pd.Categorical) -> str:
    if values.ndim > 1:
        kind = "numbers" if values.dtype.kind == "f" else "labels"
        return f"{kind} of shape {values.shape[1:]}"
    return "categories" if isinstance(values, pd.Categorical) else "numbers"


@contextmanager
def _unquoted() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        console.warn(str(error))
        if isinstance(error, MissingColumn):
            raise InputError(f"Its data have no column {error.column}.") from None
        raise InputError("It can't use its data. The reason is in its operator's log.") from None
