"""Targets of several values a row: outputs, labels, or a label for each token."""

import numpy as np

from fedsim.base.errors import InputError
from fedsim.data import limits
from fedsim.data.readers.target import TaskName
from fedsim.data.source import NO_LABEL

FEW_CLASSES = 100
QUANTITY = "If the values are quantities, set data.task=regression."


def shaped_target(y: np.ndarray, task: TaskName, name: object) -> tuple[np.ndarray, list[str]]:
    """Finite numbers as float64 outputs or int64 class numbers, and warnings about them."""
    if task == "regression":
        return y.astype(np.float64), []
    is_binary = bool(((y == 0) | (y == 1)).all())
    if task == "auto" and y.dtype.kind == "f" and not is_binary:
        return y.astype(np.float64), []

    known = y[y != NO_LABEL]
    if not known.size:
        raise InputError(f"Every label of {name} is {NO_LABEL}, which marks none. Give some.")
    wrong = (known < 0) | (known != np.floor(known)) if y.dtype.kind == "f" else known < 0
    if wrong.any():
        raise InputError(
            f"{name} has the label {known[wrong][0]}, but several labels a row must be class "
            f"numbers from 0, or {NO_LABEL} for a place without one. {QUANTITY}"
        )
    classes = int(known.max()) + 1
    limits.check_size(name, classes, "class numbers", limits.CLASS_NUMBERS, QUANTITY)
    warnings = []
    if is_binary and y.ndim == 2 and (y.sum(axis=1) == 1).all():
        warnings.append(
            f"Each row of {name} has exactly one label that is 1, yet its {y.shape[1]:,} labels "
            "are learnt apart. If they are one-hot classes, give y.argmax(1) as the target."
        )
    elif task == "auto" and classes > max(FEW_CLASSES, known.size / 5):
        warnings.append(f"The labels of {name} are taken as {classes:,} classes. {QUANTITY}")
    return y.astype(np.int64), warnings
