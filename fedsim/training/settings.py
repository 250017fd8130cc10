"""How a client trains locally. Nothing here needs torch."""

import math
from dataclasses import dataclass
from typing import Literal, Protocol

from pydantic import BaseModel

from fedsim.base.errors import InputError
from fedsim.base.settings import Count, Fraction, NonNegative


class Local(BaseModel, extra="forbid", frozen=True):
    """`strategy.local`. The keys are explained in conf/strategy/_local_sgd.yaml."""

    optimizer: Literal["sgd", "adam"] = "sgd"
    momentum: Fraction | None = None
    weight_decay: NonNegative = 0.0
    steps: Count | None = None
    schedule: Literal["constant", "cosine", "linear"] = "constant"


class Sgd(Protocol):
    """It may also have `local`."""

    lr: float
    epochs: int
    batch_size: int | None
    shuffle: bool
    mu: float  # adds (mu/2)‖θ − start‖² to the loss


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """One round's local training. The optimiser starts afresh in each."""

    optimizer: str
    lr: float
    momentum: float  # for Adam, β₁
    weight_decay: float
    mu: float
    epochs: int
    steps: int | None
    batch_size: int | None
    shuffle: bool
    least_rows: int = 1  # to which an epoch's last batch is filled up

    @classmethod
    def of(cls, how: Sgd, round_: int, rounds: int, least_rows: int = 1) -> "Recipe":
        local = local_settings(how)
        done = min(max(round_ - 1, 0) / rounds, 1)
        rates = {"constant": 1, "cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done}
        usual_momentum = 0.9 if local.optimizer == "adam" else 0.0
        return cls(
            optimizer=local.optimizer,
            lr=how.lr * rates[local.schedule],
            momentum=usual_momentum if local.momentum is None else local.momentum,
            weight_decay=local.weight_decay,
            mu=how.mu,
            epochs=how.epochs,
            steps=local.steps,
            batch_size=how.batch_size,
            shuffle=how.shuffle,
            least_rows=least_rows,
        )

    @property
    def is_plain_sgd(self) -> bool:
        return self.optimizer == "sgd" and not (self.momentum or self.weight_decay)


def check_batch_size(batch_size: int | None, least_rows: int) -> None:
    if batch_size is not None and batch_size < least_rows:
        raise InputError(
            f"A batch would have fewer than {least_rows} rows, which min_cell in site.yaml "
            f"forbids. Raise strategy.batch_size to {least_rows} or more."
        )


def local_settings(how: object) -> Local:
    local = getattr(how, "local", None)
    if not isinstance(local, Local):
        return _DEFAULTS
    if local.steps is not None and getattr(how, "epochs", 1) != 1:
        raise InputError("strategy.local.steps takes the place of strategy.epochs. Set only one.")
    return local


_DEFAULTS = Local()
