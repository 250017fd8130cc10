"""The classic Flower client, for stock strategies: one client, which sends its whole model."""

from dataclasses import dataclass, replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from fedsim.base.errors import InputError, listed
from fedsim.base.settings import Count, NonNegative
from fedsim.method.adapter import STRATEGY_KEYS
from fedsim.method.client import trained_model
from fedsim.method.declaration import Declaration, is_built_in
from fedsim.protocol.messages import Reply, Request
from fedsim.protocol.state import Cohort

from . import LocalSgd

_RATE: TypeAdapter[float] = TypeAdapter(NonNegative)
_COUNT: TypeAdapter[int] = TypeAdapter(Count)
# The keys of a strategy's config, as Flower's examples spell them, and the fields that they set.
FOLLOWED: dict[str, tuple[str, TypeAdapter[Any]]] = {
    "lr": ("lr", _RATE),
    "local-epochs": ("epochs", _COUNT),
    "epochs": ("epochs", _COUNT),
    "batch-size": ("batch_size", _COUNT),
    "batch_size": ("batch_size", _COUNT),
    "proximal-mu": ("mu", _RATE),
}


@dataclass(kw_only=True)
class StockClient(LocalSgd):
    declaration = Declaration()

    def train(self, request: Request, cohort: Cohort) -> Reply:
        unknown = [key for key in request.options.get(STRATEGY_KEYS, ()) if key not in FOLLOWED]
        if unknown and is_built_in(self):  # a user's subclass may read them itself
            raise InputError(
                f"The strategy's config for clients has {listed(unknown)}, but they follow only "
                f"{', '.join(FOLLOWED)}. Use those, or name a client of your own in "
                "strategy.client._target_."
            )
        how = replace(self, **_settings(request.options))
        return trained_model(self, request["parameters"], cohort, how)


def _settings(config: dict[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key in FOLLOWED.keys() & config.keys():
        field, kind = FOLLOWED[key]
        sent = f"The strategy's config for clients has {key}={config[key]!r}"
        try:
            value = kind.validate_python(config[key])
        except ValidationError as error:
            raise InputError(f"{sent}. {error.errors()[0]['msg']}.") from None
        if settings.setdefault(field, value) != value:
            raise InputError(f"{sent}, and another value for {field} too. Send only one.")
    return settings
