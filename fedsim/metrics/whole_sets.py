"""Scores of a whole set of rows, such as macro-F1, from the summed states of torchmetrics."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.data.schema import Classification, log_probabilities
from fedsim.data.source import NO_LABEL
from fedsim.models.model import Model

PREFIX = "states/"  # marks a sum that is part of a metric's state


def states(model: Model, outputs: np.ndarray, y: np.ndarray) -> Arrays:
    """Of some rows, with their outputs as `Model.outputs` gives them."""
    found = {}
    for name, metric in _fresh(model):
        metric.update(*_arguments(model, outputs, y))
        for key, state in metric.metric_state.items():
            found[f"{PREFIX}{name}/{key}"] = state.numpy().astype(np.float64)
    return found


def values(model: Model, sums: dict[str, Any]) -> dict[str, float]:
    """From the states of all the rows."""
    if not any(key.startswith(PREFIX) for key in sums):
        return {}
    found = {}
    for name, metric in _fresh(model):
        for key, state in metric.metric_state.items():
            setattr(metric, key, state.new_tensor(sums[f"{PREFIX}{name}/{key}"]))
        with warnings.catch_warnings(action="ignore"):  # that it has seen no rows itself
            found[name] = float(metric.compute())
    return found


def check(model: Model) -> None:
    """On trial rows, the states of two halves must add up to those of the whole."""
    rng, task = np.random.default_rng(0), model.schema.task
    outputs = rng.uniform(0.1, 1, (4, model.network.width)).astype(np.float32)
    y: np.ndarray = rng.uniform(0.1, 1, (4, *task.shape))
    if isinstance(task, Classification):
        y = rng.integers(len(task.classes), size=y.shape)
    try:
        parts = (np.s_[:], np.s_[:2], np.s_[2:])
        whole, first, second = (states(model, outputs[rows], y[rows]) for rows in parts)
        values(model, whole)
        unfit = [key for key in whole if not np.allclose(whole[key], first[key] + second[key])]
        problem = f"{unfit[0].removeprefix(PREFIX)} is no sum over rows" if unfit else ""
    except Exception as error:  # as where a state is a list of all the rows
        problem = str(error)
    if problem or not all(map(str.isidentifier, model.summed_metrics)):
        raise InputError(
            f"The module's summed_metrics can't be used ({problem or 'a name is no word'}). Name "
            "each with a word, and take torchmetrics that give one number from summed states, "
            "such as MulticlassF1Score, or BinaryAUROC with `thresholds`."
        )


def _fresh(model: Model) -> Iterable[tuple[str, Any]]:
    for name, metric in model.summed_metrics.items():
        (fresh := metric.clone().cpu()).reset()
        yield name, fresh


def _arguments(model: Model, outputs: np.ndarray, y: np.ndarray) -> list[Any]:
    """Chances and classes, or else predictions and targets in the user's units."""
    import torch

    task: Any = model.schema.task
    if not isinstance(task, Classification):
        pair = [each * task.scale + task.center for each in (outputs.reshape(y.shape), y)]
    elif outputs.shape[1] == task.places:
        pair = [np.exp(log_probabilities(outputs.reshape(-1, 1))[:, 1]).reshape(y.shape), y]
    else:
        labelled = y.ravel() != NO_LABEL
        pair = [
            np.exp(log_probabilities(outputs.reshape(y.size, -1)[labelled])),
            y.ravel()[labelled],
        ]
    return [torch.tensor(each) for each in pair]
