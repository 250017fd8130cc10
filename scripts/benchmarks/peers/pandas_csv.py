"""Reading a table, and nothing more."""

import os
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd


def use_threads(count: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(count)  # fedsim's readers follow this
    with suppress(KeyError):  # before pandas 3.1, it parses on one
        pd.set_option("mode.max_threads", count)


def seconds(path: Path) -> float:
    began = time.perf_counter()
    table = pd.read_csv(path)
    seconds = time.perf_counter() - began
    del table  # freeing it is no part of reading
    return seconds
