"""Simulate federated learning on Flower."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# Flower and Ray read these on import, and call home unless they are set.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

if TYPE_CHECKING:
    from fedsim.client import Client, Cohort
    from fedsim.errors import InputError, RunError
    from fedsim.experiment import run
    from fedsim.messages import Reply, Request
    from fedsim.results import Run, load
    from fedsim.strategy import PrivateForm, Report, Strategy

__all__ = [
    "Client",
    "Cohort",
    "InputError",
    "PrivateForm",
    "Reply",
    "Report",
    "Request",
    "Run",
    "RunError",
    "Strategy",
    "load",
    "run",
]

# Imported on first use, so that `fedsim --help` loads nothing heavy.
_MODULES = {
    "Client": "client",
    "Cohort": "client",
    "InputError": "errors",
    "PrivateForm": "strategy",
    "Reply": "messages",
    "Report": "strategy",
    "Request": "messages",
    "Run": "results",
    "RunError": "errors",
    "Strategy": "strategy",
    "load": "results",
    "run": "experiment",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fedsim' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fedsim.{_MODULES[name]}"), name)
