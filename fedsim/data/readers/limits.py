"""Sizes past which input is refused, before it can use up the memory."""

from fedsim.base.errors import InputError

BYTES = 8 * 2**30  # of one file, unpacked
ROWS = 50_000_000
COLUMNS = 50_000  # of a table, before and after its categories are encoded
LEVELS = 1_000  # of a table's text column
CLASSES = 10_000  # of an array of labels
CELLS = 1_000_000_000  # rows times encoded columns


def check_size(name: object, count: int, what: str, limit: int, fix: str) -> None:
    if count > limit:
        raise InputError(f"{name} has {count:,} {what}, and the limit is {limit:,}. {fix}")


def check_table(name: object, rows: int, columns: int) -> None:
    check_size(name, rows, "rows", ROWS, "Take a sample.")
    check_size(name, columns, "columns", COLUMNS, "Save the data as npz.")
    check_size(name, rows * columns, "cells", CELLS, "Take a sample.")
