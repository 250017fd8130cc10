"""What the terminal shows. Progress and warnings go to stderr, results to stdout."""

import io
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import numpy as np
import pandas as pd
from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedsim.base.terminal import printable

MOST_ROWS = 25  # of a table; the run folder has the rest
LOG_SECONDS = 10.0  # between lines of progress, where there is no terminal to draw a bar on
WATCHED = ("log_likelihood", "train_loss", "gradient_norm", "test_mse", "test_accuracy")


def say(message: str, style: str = "", stderr: bool = True) -> None:
    Console(stderr=stderr).print(_text(message, style, stderr), soft_wrap=True)


@contextmanager
def silenced() -> Iterator[None]:
    """For a run that is only a step towards another answer."""
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield


def warn(message: str) -> None:
    say(f"Warning: {message}", "yellow")


def show_table(title: str, frame: pd.DataFrame, most_rows: int | None = MOST_ROWS) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name, kind in frame.dtypes.items():
        numeric = pd.api.types.is_numeric_dtype(kind)
        table.add_column(_text(str(name)), justify="right" if numeric else "left", overflow="fold")
    for row in frame.iloc[:most_rows].itertuples(index=False):
        table.add_row(*(_text(as_read(cell)) for cell in row))
    if most_rows and len(frame) > most_rows:
        table.caption = f"and {len(frame) - most_rows:,} more rows"
    say(title, "bold", stderr=False)
    console = Console()
    if not console.is_terminal:
        console.width = 160
    console.print(table, "")


@contextmanager
def progress_bar(
    name: str, done: int, rounds: int, unit: str = "round"
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives a function to call with each round's metrics."""
    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(20),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[scores]}", markup=False),
    )
    latest: dict[str, float] = {}
    logged = time.monotonic()
    with progress.Progress(
        *columns,
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=not console.is_terminal,
    ) as bar:
        task = bar.add_task(name, total=rounds, completed=done, scores="")

        def show(line: dict[str, Any]) -> None:
            nonlocal logged
            latest.update({key: line[key] for key in WATCHED if key in line})
            scores = "  ".join(f"{key} {as_read(value)}" for key, value in latest.items())
            bar.update(task, completed=line["round"], scores=scores)
            if not console.is_terminal and time.monotonic() > logged + LOG_SECONDS:
                logged = time.monotonic()
                say(f"{name}: {unit} {line['round']:,} of {rounds:,}  {scores}")

        yield show


@contextmanager
def working(title: str) -> Iterator[Callable[[float], None]]:
    """For a slow step. Gives a function to call with the share that is done."""
    say(f"{title}...")
    with progress_bar(title, 0, 100, unit="step") as show:
        yield lambda share: show({"round": int(100 * share)})


def as_read(value: Any) -> str:
    """A table's cell for people: five digits, and an exponent only where it saves many zeros."""
    if not isinstance(value, float | np.floating):
        return "" if value is None or value is pd.NA else str(value)
    if 1e-7 <= (size := abs(float(value))) < 1e12:
        digits = 5 if size < 1e5 else len(f"{size:.0f}")
        return np.format_float_positional(value, digits, fractional=False, trim="-")
    return "" if np.isnan(value) else f"{value + 0:.5g}"


def _text(words: str, style: str = "", stderr: bool = False) -> Text:
    """Users' names stay text: no markup, and no control characters."""
    return Text(printable(words, sys.stderr if stderr else sys.stdout), style)
