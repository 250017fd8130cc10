"""Parquet files."""

import io
from pathlib import Path

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError
from fedsim.data import limits
from fedsim.data.readers.files import import_extra
from fedsim.data.readers.sheet import Layout, Sheet, plain, text_positions
from fedsim.data.readers.spelling import tidy


def read_parquet(path: Path, data: bytes, layout: Layout) -> Sheet:
    arrow = import_extra("pyarrow", "parquet", path)
    try:
        file = import_extra("pyarrow.parquet", "parquet", path).ParquetFile(io.BytesIO(data))
        limits.check_table(path, file.metadata.num_rows, file.metadata.num_columns)
        table = file.read()
    except (arrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not valid parquet: {error}. Export it again.") from None
    kept = [p for p, name in enumerate(table.column_names) if not name.startswith("__index_level_")]
    columns, types, unreadable = {}, [], {}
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
    return Sheet(
        file=str(path),
        names=[tidy(table.column_names[position]) for position in kept],
        cells=pd.DataFrame(columns, copy=True),
        place=lambda row: f"row {row + 1}",
        decimal=layout.decimal,
        unsettled=[] if layout.decimal else text_positions(types),
        unreadable=unreadable,
    )
