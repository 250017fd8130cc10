"""A DataFrame, read as the same table in a parquet file is."""

import numpy as np
import pandas as pd

from fedsim.base.errors import InputError
from fedsim.data import limits
from fedsim.data.readers.sheet import NUMERIC, Layout, Listing, Sheet, plain, text_positions
from fedsim.data.readers.spelling import name_key, spell, tidy

FRAME = "The DataFrame"  # in a message, where a file's name would be


def read_frame(frame: pd.DataFrame, layout: Layout) -> Sheet:
    """The index is left out, and the caller's frame is never changed."""
    if frame.columns.nlevels > 1:
        raise InputError(f"{FRAME} has columns in several levels. Give each column one name.")
    limits.check_table(FRAME, *frame.shape)
    names = [tidy(str(name)) for name in frame.columns]
    lacking = set(map(name_key, layout.expected)) - set(map(name_key, names))
    for name in frame.index.names:
        if name is not None and name_key(str(name)) in lacking:
            raise InputError(f"{FRAME} has {name} in its index. Give frame.reset_index().")
    columns = [_usual(cells.reset_index(drop=True)) for _, cells in frame.items()]
    return Sheet(
        file=FRAME,
        names=names,
        cells=pd.DataFrame(dict(enumerate(map(plain, columns))), copy=True),
        place=lambda row: f"index {frame.index[row]}",
        decimal=layout.decimal,
        unsettled=[] if layout.decimal else text_positions(cells.dtype for cells in columns),
        listings={
            position: listing
            for position, (_, cells) in enumerate(frame.items())
            if (listing := _listing(cells))
        },
        durations=[position for position, cells in enumerate(columns) if cells.dtype.kind == "m"],
    )


def _listing(cells: pd.Series) -> Listing | None:
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return Listing(list(map(spell, cells.cat.categories)), is_declared=True)
    if not hasattr(getattr(cells.dtype, "pyarrow_dtype", None), "index_type"):
        return None
    levels = cells.array.__arrow_array__().to_pandas().cat.categories
    return Listing(list(map(spell, levels)), is_declared=cells.dtype.pyarrow_dtype.ordered)


def _usual(cells: pd.Series) -> pd.Series:
    """With NumPy's own types in place of those that are nullable, sparse or Arrow's."""
    if isinstance(cells.dtype, pd.CategoricalDtype | pd.SparseDtype):
        cells = cells.astype(object)
    if cells.dtype == object:
        return cells.infer_objects()
    if isinstance(cells.dtype, np.dtype) or cells.dtype.kind not in NUMERIC:
        return cells
    if cells.dtype.kind == "f" or not cells.hasnans:
        return cells.astype(cells.dtype.numpy_dtype)
    return cells.astype(object if cells.dtype.kind == "b" else np.float64)
