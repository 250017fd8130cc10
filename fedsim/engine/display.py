"""What a run shows of itself: before its first round, after its last, and in TensorBoard."""

import json
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from rich import filesize

from fedsim.base.console import say, show_table, warn
from fedsim.base.errors import InputError, counted, listed
from fedsim.data.dataset import LEFT_OUT
from fedsim.engine.folder import RunFolder
from fedsim.method.federation import Federation

NOTABLE_BYTES = 10**8
NOT_A_SCORE = re.compile("^constant_|_(predicted|observed)_share$")


def show_data(federation: Federation, hides_clients: bool) -> None:
    """What was understood of the data, before any training."""
    schema, sizes = federation.schema, federation.sizes
    until = f"time until {schema.target} is {(schema.classes or ['?'])[-1]}"
    say(f"Task     {until if schema.is_survival else schema.task.describe()}")
    names = [n if v is None else f"{n} ({len(v)} levels)" for n, v in schema.columns.items()]
    shape = " × ".join(map(str, schema.shape))
    if names or schema.inputs:
        say(f"Columns  {listed(names, 40)}" if names else f"Inputs   {shape} numbers a row")
    trained = sizes["train"][: federation.population]
    unseen = len(federation.names) - federation.population
    others = f"; {unseen:,} more never train" if unseen else ""
    if hides_clients or not federation.has_own_sizes:
        each = ""
    elif trained.min() == trained.max():
        each = f", with {counted(int(trained[0]), 'training row')} each"
    else:
        each = (
            f", with {trained.min():,} to {trained.max():,} training rows each "
            f"(median {np.median(trained):,.0f})"
        )
    say(f"Clients  {federation.population:,}{each}{others}")
    say("Rows     " + ", ".join(f"{n.sum():,} {part}" for part, n in sizes.items() if n.any()))
    if (flow := federation.flow_table) is not None and flow["left_out"].iloc[:-1].any():
        steps = [f"{each.step} leaves out {each.left_out:,}" for each in flow[1:-1].itertuples()]
        say(f"Cohort   of {flow['remaining'][0]:,} rows, {listed(steps, 20)} (in flow.csv)")
    if federation.missing is not None:
        cells = federation.missing.drop(columns=LEFT_OUT, errors="ignore")
        counts = [f"{name} {count:,}" for name, count in cells.sum().items()]
        say(f"Missing  {listed(counts, 20)} (by client in missing.csv)")
    if federation.state_bytes > NOTABLE_BYTES or federation.state_on_disk:
        place = "on disk" if federation.state_on_disk else "in memory"
        place = "at their sites" if federation.deployed else place
        say(f"State    the clients keep {filesize.decimal(federation.state_bytes)}, {place}")
    for message in federation.warnings:
        warn(message)


def show_summary(
    summary: dict[str, Any],
    tables: dict[str, pd.DataFrame],
    folder: Path,
    already_warned: list[str],
) -> None:
    rounds, clients = counted(summary["rounds"], "round"), counted(summary["clients"], "client")
    seconds = summary["timing"]["seconds_total"]
    if secure := summary.get("secure"):
        show_secure(secure)
    heading = f"{summary['strategy']}: {rounds} with {clients} in {seconds:.1f} s"
    say(f"\n{heading}\n", "bold", stderr=False)
    scores = score_table(summary["metrics"])
    is_inference = any("std_error" in frame for frame in tables.values())
    if is_inference and len(scores) and not summary["privacy"]:  # its result is the estimates
        scores = scores[~scores["score"].str.startswith("train_")]
    for title, frame in (tables | {"Scores": scores}).items():
        if len(frame):
            show_table(title, frame)
    if (privacy := summary["privacy"]) and privacy["kind"] == "rehearsal":
        say("Rehearsal of privacy", "bold", stderr=False)
        say(f"{privacy['guarantee']}\n", stderr=False)
    elif privacy:
        say("Private release", "bold", stderr=False)
        say(f"{privacy['guarantee']}\nNot covered:", stderr=False)
        say("".join(f"  - {item}\n" for item in privacy["not_covered"]), stderr=False)
    for message in summary["warnings"]:
        if message not in already_warned:
            warn(message)
    say(f"Saved in {folder}", stderr=False)


def show_secure(secure: dict[str, Any]) -> None:
    say("\nSecure sums", "bold", stderr=False)
    say("\n".join(f"  - {sentence}" for sentence in secure["statement"]), stderr=False)


def score_table(metrics: dict[str, Any]) -> pd.DataFrame:
    if not any(name.startswith("seen_") for name in metrics):  # then `unseen_` repeats the rest
        metrics = {name: value for name, value in metrics.items() if "unseen_" not in name}
    rows = [
        {
            "score": name,
            "model": value,
            "constant": metrics.get(f"constant_{name}"),
            "median client": metrics.get(f"{name}_spread", {}).get("median"),
            "worst tenth": metrics.get(f"{name}_spread", {}).get("worst_decile"),
        }
        for name, value in metrics.items()
        if isinstance(value, float) and not NOT_A_SCORE.search(name)
    ]
    return pd.DataFrame(rows).dropna(axis=1, how="all")


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise InputError(
            'tensorboard=true needs the extra. In the clone: pip install ".[tensorboard]"'
        )


@contextmanager
def tensorboard_writer(
    folder: RunFolder, kept_bytes: int
) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Gives a function to call with each line. A resume starts again from the lines it keeps."""
    from tensorboard.summary import Writer

    shutil.rmtree(folder.path / "tensorboard", ignore_errors=True)
    with closing(Writer(str(folder.path / "tensorboard"))) as writer:

        def write(line: dict[str, Any]) -> None:
            for name, value in line.items():
                if name != "round" and isinstance(value, int | float):
                    writer.add_scalar(name, value, line["round"])

        for text in folder.metrics.read_bytes()[:kept_bytes].splitlines() if kept_bytes else ():
            write(json.loads(text))
        yield write
