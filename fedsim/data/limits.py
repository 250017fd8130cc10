"""Sizes past which input is refused, before it can use up the memory."""

from fedsim.base.errors import InputError

BYTES = 8 * 2**30  # of one file, unpacked; and of the rows that are held at once
ROWS = 50_000_000
COLUMNS = 50_000  # of a table, before and after its categories are encoded
LEVELS = 1_000  # of a table's text column
CLASSES = 10_000  # of an array of labels
CLASS_NUMBERS = 1_000_000  # of a target with several labels a row, such as tokens
CELLS = 1_000_000_000  # rows times encoded columns


def check_size(name: object, count: int, what: str, limit: int, fix: str) -> None:
    if count > limit:
        raise InputError(f"{name} has {count:,} {what}, and the limit is {limit:,}. {fix}")


def check_memory(name: object, rows: int, row_bytes: int, fix: str) -> None:
    if rows * row_bytes > BYTES:
        raise InputError(
            f"{name} would take {rows * row_bytes / 2**30:,.1f} GiB for {rows:,} rows, and the "
            f"limit for what is held in memory is {BYTES / 2**30:g} GiB. {fix}"
        )
    check_size(name, rows, "rows", ROWS, fix)


def check_table(name: object, rows: int, columns: int) -> None:
    check_size(name, rows, "rows", ROWS, "Take a sample.")
    check_size(name, columns, "columns", COLUMNS, "Save the data as npz.")
    check_size(name, rows * columns, "cells", CELLS, "Take a sample.")
