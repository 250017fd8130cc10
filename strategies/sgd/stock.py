"""Any of Flower's own strategies, unchanged: it samples the nodes, and each node is one client."""

import inspect
from dataclasses import dataclass
from typing import Any

from flwr.app import ConfigRecord
from flwr.serverapp.strategy import Strategy as FlowerStrategy

from fedsim.base.errors import InputError
from fedsim.base.settings import Positive, arguments, locate
from fedsim.method.adapter import FlowerAdapter, quiet
from fedsim.participation import All


@dataclass(kw_only=True)
class Stock(FlowerAdapter):
    stock: str
    options: dict[str, Any]
    lr: Positive | None = None  # the clients', which the strategy may read and change

    def __post_init__(self) -> None:
        self._train_config = ConfigRecord({} if self.lr is None else {"lr": self.lr})
        with quiet():
            self._adapted = _build(self.stock, self.options)

    def check(self) -> None:
        federation = self.federation
        if federation.participation != All(dropout=0):
            raise InputError(
                "strategy=flower does its own sampling. "
                "Use participation=all, and for example strategy.options.fraction_train=0.1."
            )
        for key in ("min_train_nodes", "min_available_nodes"):
            # Flower would wait for the missing nodes for ever.
            if getattr(self._adapted, key, 0) > federation.population:
                raise InputError(
                    f"strategy.options.{key} is more than the {federation.population:,} clients."
                    " Lower it."
                )


def _build(name: str, options: dict[str, Any]) -> FlowerStrategy:
    kind = locate(name if "." in name else f"flwr.serverapp.strategy.{name}", "strategy.stock")
    is_strategy = isinstance(kind, type) and issubclass(kind, FlowerStrategy)
    if not is_strategy or inspect.isabstract(kind):
        raise InputError(f"strategy.stock={name} is not a flwr.serverapp.strategy.Strategy.")
    if name.rpartition(".")[2].startswith(("DifferentialPrivacy", "FedXgb")):
        raise InputError(
            f"strategy.stock={name} is not supported: it needs a client that fedsim doesn't have, "
            "or would claim a privacy that fedsim can't account for."
        )
    try:
        return kind(**arguments("strategy.options", options, kind)[0])
    except ValueError as error:
        raise InputError(str(error)) from None
