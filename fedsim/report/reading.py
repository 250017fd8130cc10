"""A run's tables, with an error that names the file if one is damaged."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

from fedsim.base import files
from fedsim.base.errors import InputError
from fedsim.engine.results import Run


@contextmanager
def checked(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except PermissionError:
        raise files.unreadable(path) from None
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path} is damaged ({error}). Restore it from a copy, or leave this run out."
        ) from None


def history(run: Run) -> pd.DataFrame:
    with checked(run.folder / "metrics.jsonl"):
        return run.history


def optional(run: Run, name: str) -> pd.DataFrame:
    """A table of numbers that not every run has. It is then empty."""
    with checked(path := run.folder / name):
        return pd.read_csv(path, dtype=float) if path.exists() else pd.DataFrame()


def clients(run: Run) -> pd.DataFrame:
    with checked(run.folder / "clients.csv"):
        return run.clients
