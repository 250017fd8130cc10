"""Stopping a run that has blown up, before it overwrites its last good checkpoint."""

from typing import Any

import numpy as np

from fedsim.base.errors import Diverged
from fedsim.engine.folder import Progress, RunFolder
from fedsim.method.federation import Federation

DIVERGED_LOSS = 1e6  # times a constant model's
DIVERGED_PARAMETER = 1e15  # times the target's scale
FRUITLESS_ROUNDS = 5


def check_divergence(
    parameters: np.ndarray,
    line: dict[str, Any],
    progress: Progress,
    federation: Federation,
    folder: RunFolder,
) -> None:
    schema = federation.schema
    if answered := line.get("clients", 0):
        fruitless = line.get("non_finite") == answered
        progress.fruitless_rounds = progress.fruitless_rounds + 1 if fruitless else 0
    offset = schema.target_mean - schema.target_center
    usual_loss = (schema.target_variance + offset**2) / schema.target_scale**2 or 1
    largest = np.abs(parameters).max()
    if not largest <= DIVERGED_PARAMETER * usual_loss**0.5:
        sign = f"a parameter reached {largest:.3g}"
    elif not line.get("train_loss", 0) <= DIVERGED_LOSS * usual_loss:
        sign = f"the training loss reached {line['train_loss']:.3g}"
    elif progress.fruitless_rounds >= min(FRUITLESS_ROUNDS, federation.rounds) or (
        line.get("non_finite") == federation.population
    ):
        sign = "no client's update is finite"
    else:
        return
    scale = " or data.scale=standard" if federation.scale == "none" else ""
    message = (
        f"Training diverged in round {progress.round}: {sign}. Start a new run with a lower "
        f"strategy.lr{scale}. The last good checkpoint is kept in {folder.secrets}."
    )
    if (rounds := folder.saved_round() or 1) < progress.round:
        message += f" To finish the run from there:\n  {folder.command(rounds)}"
    raise Diverged(message)
