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
# The run's other scores. Their constants, spreads and intervals would belong to another number.
TAKEN = ("rows", "loss", "mse", "accuracy", "log_loss", "brier", "auc")


def states(model: Model, outputs: np.ndarray, y: np.ndarray) -> Arrays:
    """Of some rows, with their outputs as `Model.outputs` gives them."""
    found = {}
    for name, metric in _fresh(model):
        try:
            metric.update(*_arguments(model, metric, outputs, y))
        except Exception as error:  # as where it can't skip a label
            raise _unusable(f"{name}: {error}") from error
        for key, state in metric.metric_state.items():
            if isinstance(state, list):
                raise _unusable(f"{name} keeps a list of all the rows")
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
    for name in model.summed_metrics:
        if not str(name).isidentifier() or name in TAKEN:
            raise _unusable(f"the name {name!r} is taken, or is no word")
    if isinstance(task, Classification) and not model.predicts:
        raise InputError(
            "The module's summed_metrics need an output for each class of the labels. If a label "
            f"only marks what to skip, make it {NO_LABEL}. Otherwise, take them out."
        )
    outputs = rng.uniform(0.1, 1, (4, model.network.width)).astype(np.float32)
    y: np.ndarray = rng.uniform(0.1, 1, (4, *task.shape))
    if isinstance(task, Classification):
        y = rng.integers(len(task.classes), size=y.shape)
    try:
        parts = (np.s_[:], np.s_[:2], np.s_[2:])
        whole, first, second = (states(model, outputs[rows], y[rows]) for rows in parts)
        values(model, whole)
        unfit = [key for key in whole if not np.allclose(whole[key], first[key] + second[key])]
    except InputError:
        raise
    except Exception as error:  # as where it gives a number for each class
        raise _unusable(error) from error
    if unfit:
        raise _unusable(f"{unfit[0].removeprefix(PREFIX)} is no sum over rows")


def _unusable(problem: object) -> InputError:
    return InputError(
        f"The module's summed_metrics can't be used ({problem}). Name each with a word of its own, "
        "and take torchmetrics that give one number from summed states, such as "
        "MulticlassF1Score, MulticlassJaccardIndex, or BinaryAUROC with `thresholds`."
    )


def _fresh(model: Model) -> Iterable[tuple[str, Any]]:
    for name, metric in model.summed_metrics.items():
        (fresh := metric.clone().cpu()).reset()
        if hasattr(fresh, "input_format"):  # those for segmentation must be told what they get
            fresh.input_format = "mixed"
        if model.schema.classes and getattr(fresh, "ignore_index", 0) is None:
            fresh.ignore_index = NO_LABEL
        yield name, fresh


def _arguments(model: Model, metric: Any, outputs: np.ndarray, y: np.ndarray) -> list[Any]:
    """Chances and classes as the metric takes them, or predictions and targets in their units."""
    import torch

    task: Any = model.schema.task
    if not isinstance(task, Classification):
        pair = outputs.reshape(y.shape), y
        return [torch.tensor(each * task.scale + task.center) for each in pair]
    log_p = log_probabilities(outputs.reshape(y.size, -1)).reshape(*y.shape, -1)
    kinds = tuple(kind.__name__ for kind in type(metric).__mro__)
    is_binary = any(kind.startswith(("Binary", "Multilabel")) for kind in kinds)
    has_one_output = outputs.shape[1] == task.places and not hasattr(metric, "num_classes")
    if "Perplexity" in kinds:
        given = log_p
    elif has_one_output or (is_binary and log_p.shape[-1] == 2):
        given = np.exp(log_p[..., 1])
    else:
        given = np.moveaxis(np.exp(log_p), -1, 1)
    labels = np.where(y == NO_LABEL, getattr(metric, "ignore_index", NO_LABEL), y)
    return [torch.tensor(given).contiguous(), torch.tensor(labels)]
