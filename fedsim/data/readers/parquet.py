"""Parquet files."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError
from fedsim.data import limits
from fedsim.data.readers.files import import_extra
from fedsim.data.readers.sheet import Layout, Listing, Sheet, plain, text_positions
from fedsim.data.readers.spelling import spell, tidy


def read_parquet(path: Path, data: bytes, layout: Layout) -> Sheet:
    arrow = import_extra("pyarrow", "parquet", path)
    try:
        file = import_extra("pyarrow.parquet", "parquet", path).ParquetFile(io.BytesIO(data))
        limits.check_table(path, file.metadata.num_rows, file.metadata.num_columns)
        table = file.read()
    except (arrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not valid parquet: {error}. Export it again.") from None
    kept = [p for p, name in enumerate(table.column_names) if not name.startswith("__index_level_")]
    columns, types, unreadable, listings = {}, [], {}, {}
    factors, packed = _factors(table.schema), _with_dictionary(file.metadata)
    for position, column in enumerate(map(table.column, kept)):
        try:
            column.validate(full=True)  # or broken text would fail only once it is looked at
            cells = column.to_pandas()
            columns[position] = plain(cells)
        except MemoryError:
            raise
        except Exception as error:  # from Arrow, pandas, datetime or zoneinfo
            cells = columns[position] = pd.Series(np.full(len(column), np.nan))
            unreadable[position] = f"its type is {column.type}: {str(error).rstrip('.')}"
        types.append(cells.dtype)
        name = table.column_names[kept[position]]
        is_listed = isinstance(cells.dtype, pd.CategoricalDtype)
        is_declared = name in factors or (is_listed and cells.cat.ordered)
        if is_listed or is_declared:
            # Arrow makes up a list where the file has none, and drops one of numbers.
            levels = cells.cat.categories if is_listed and name in packed else []
            listings[position] = Listing(list(map(spell, levels)), is_declared)
    return Sheet(
        file=str(path),
        names=[tidy(table.column_names[position]) for position in kept],
        cells=pd.DataFrame(columns, copy=True),
        place=lambda row: f"row {row + 1}",
        decimal=layout.decimal,
        unsettled=[] if layout.decimal else text_positions(types),
        listings=listings,
        durations=[position for position, dtype in enumerate(types) if dtype.kind == "m"],
        unreadable=unreadable,
    )


def _factors(schema: Any) -> set[str]:
    """The columns that were categoricals in pandas, or factors in R."""
    if b"r" in (schema.metadata or {}):
        return {field.name for field in schema if hasattr(field.type, "index_type")}
    try:
        columns = (schema.pandas_metadata or {}).get("columns", [])
        return {each["name"] for each in columns if each["pandas_type"] == "categorical"}
    except (ValueError, KeyError):  # the table is whole without these notes
        return set()


def _with_dictionary(metadata: Any) -> set[str]:
    groups = map(metadata.row_group, range(min(1, metadata.num_row_groups)))
    chunks = (group.column(number) for group in groups for number in range(group.num_columns))
    return {chunk.path_in_schema for chunk in chunks if chunk.has_dictionary_page}
