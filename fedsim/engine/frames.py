"""Runs on a DataFrame. Its rows stay in memory, and the stored config has `data.path: null`."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from fedsim.base.errors import InputError, listed
from fedsim.base.settings import REQUIRED, allow_imports, locate
from fedsim.config import overrides
from fedsim.config.config import Config
from fedsim.data.source import DataSettings, Source
from fedsim.data.tables.reader import Csv, TableReader
from fedsim.data.tables.settings import FILE_FORMS
from fedsim.data.tables.sheet import Layout, read_frame
from fedsim.engine.folder import RunFolder


def tree_for(frame: pd.DataFrame, words: Sequence[str]) -> dict[str, Any]:
    if not isinstance(frame, pd.DataFrame):
        raise InputError(
            f"data must be a pandas DataFrame, but is of type {type(frame).__name__}. For a file, "
            "give data=csv data.path=FILE among the overrides; for a Dataset, use fedsim.run."
        )
    tree = overrides.compose(words)
    chosen = any(word.lstrip("+").startswith("data=") for word in words)
    if not chosen and str(tree["data"].get("_target_")).endswith(".Gapminder"):  # only the default
        tree = overrides.compose(["data=csv", *words])
    allow_imports(str(Path.cwd()))
    reader = locate(tree["data"].get("_target_"), "data._target_")
    if not (isinstance(reader, type) and issubclass(reader, Csv)):
        raise InputError("A DataFrame is read by data=csv or data=text. Choose one, or drop data=.")
    if tree["data"].get("path") not in (REQUIRED, None):
        raise InputError("Both data.path and a DataFrame are given. Drop one.")
    idle = [f"data.{key}" for key in FILE_FORMS if tree["data"].get(key) is not None]
    if idle and tree["data"].get("test_path") is None:
        raise InputError(f"A DataFrame has no use for {listed(idle)}. Drop that.")
    return tree | {"data": tree["data"] | {"path": None}}


def attach(frame: pd.DataFrame, config: Config) -> None:
    assert isinstance(config.data, Csv)
    if config.runtime.deployed:
        raise InputError(
            "The sites of runtime=flower read files, and can't be given a DataFrame. "
            "Save it, and give data=csv data.path=FILE."
        )
    config.data.frame = frame


def rows_to_predict(
    reader: DataSettings, frame: pd.DataFrame, columns: dict[str, bool]
) -> tuple[Source, pd.Index]:
    """The rows, and their labels in the frame's index."""
    if not isinstance(reader, TableReader):
        raise InputError(
            "This run didn't train on a table, so it can't predict a DataFrame. "
            "Give the path of a file like its training data; for data=torch, an npz file with x."
        )
    source = reader.read_new(frame, columns)
    if len(source.y) == len(frame):
        return source, frame.index
    kept = read_frame(frame, Layout(expected=[])).without_empty_rows().cells.index
    return source, frame.index[kept]


def require_file(config: Config, folder: RunFolder, words: Sequence[str]) -> None:
    """Before a resume with those words."""
    data = config.data
    if isinstance(data, Csv) and data.path is data.frame is None and not config.runtime.deployed:
        rest = shlex.join([*words, "data.path=rows.parquet"])
        raise InputError(
            "This run was given a DataFrame, and keeps no copy of its rows. Save the same frame "
            'with frame.to_parquet("rows.parquet", index=False), which needs the parquet extra, '
            f"and continue with:\n  {folder.command()} {rest}"
        )
