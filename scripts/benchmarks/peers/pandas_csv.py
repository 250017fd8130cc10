"""Reading a table, and nothing more."""

import time
from pathlib import Path

import pandas as pd


def seconds(path: Path) -> float:
    began = time.perf_counter()
    table = pd.read_csv(path)
    seconds = time.perf_counter() - began
    del table  # freeing it is no part of reading
    return seconds
