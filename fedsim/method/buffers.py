"""The core moves a model's buffers for a method that takes gradients, as they have none.

The clients' changes travel beside the method's own sums, and neither half sees them.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import RunError
from fedsim.models.model import Model
from fedsim.protocol.messages import Reply, Request

if TYPE_CHECKING:
    from fedsim.training.trainer import Trainer

WANTED = "buffers.wanted"  # an option of a round's request
CHANGE, UNITS = "buffers.change", "buffers.units"  # sums


def asking_for_changes(request: Request, model: Model) -> Request:
    if model.size == model.trainable:
        return request
    return replace(request, options=request.options | {WANTED: True})


def with_changes(answer: Callable[[], Reply], trainer: "Trainer") -> Reply:
    with trainer.following_buffers() as changes:
        reply = answer()
    if (total := changes.total()) is None:
        return reply
    return replace(reply, sums=reply.sums | dict(zip((CHANGE, UNITS), total, strict=True)))


def take_mean_change(reply: Reply) -> np.ndarray | None:
    total, units = reply.sums.pop(CHANGE, None), reply.sums.pop(UNITS, 0)
    return None if total is None else total / max(units, 1)


def moved(
    state: Arrays, before: Arrays, fitted: np.ndarray, change: np.ndarray, model: Model
) -> Arrays:
    """`state` with the buffers that `before` had, plus the change, whatever the method did to them.

    `fitted` is the model that the method made of `before`.
    """
    names = [
        name
        for name, array in before.items()
        if (name == "parameters" or array is fitted)
        and np.shape(state.get(name, 0)) == (model.size,)
    ]
    if not names and change.any():
        raise RunError(
            "The model has buffers, such as BatchNorm's statistics, and fedsim can't tell which of "
            "the strategy's arrays should get their changes. Keep the shared model in the state as "
            "`parameters`, or train by `trainer.sgd`, whose changes hold the buffers'."
        )
    count = model.trainable
    return state | {
        name: np.concatenate([state[name][:count], before[name][count:] + change]) for name in names
    }


def shared_where_unmoved(own: np.ndarray, shared: np.ndarray, model: Model) -> np.ndarray:
    """A personal model that gradients have trained has no statistics of its own."""
    count = model.trainable
    if count == model.size:
        return own
    unmoved = own == model.initial
    stale = unmoved[:, count:].all(axis=1) & ~unmoved[:, :count].all(axis=1)
    return np.where(stale[:, None] & (np.arange(model.size) >= count), shared, own)
