"""Simulate federated learning on Flower."""

import importlib
import os
from typing import TYPE_CHECKING, Any

# Flower and Ray read these on import, and call home unless they are set.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["USE_HUB_KERNELS"] = "0"  # or on a GPU, transformers fetches code from its hub

if TYPE_CHECKING:
    from fedsim.base.errors import InputError, RunError
    from fedsim.comparisons.comparison import compare
    from fedsim.engine.experiment import run
    from fedsim.engine.results import Run
    from fedsim.engine.study import connect, load
    from fedsim.method.client import Client
    from fedsim.method.declaration import Declaration
    from fedsim.method.strategy import Report, Strategy
    from fedsim.privacy.settings import PrivateForm, Statistic
    from fedsim.protocol.messages import Reply, Request
    from fedsim.protocol.state import Cohort
    from fedsim.stats.likelihood import Likelihood

__all__ = [
    "Client",
    "Cohort",
    "Declaration",
    "InputError",
    "Likelihood",
    "PrivateForm",
    "Reply",
    "Report",
    "Request",
    "Run",
    "RunError",
    "Statistic",
    "Strategy",
    "compare",
    "connect",
    "load",
    "run",
]

# Imported on first use, so that `fedsim --help` loads nothing heavy.
_MODULES = {
    "Client": "method.client",
    "Cohort": "protocol.state",
    "Declaration": "method.declaration",
    "InputError": "base.errors",
    "Likelihood": "stats.likelihood",
    "PrivateForm": "privacy.settings",
    "Statistic": "privacy.settings",
    "Reply": "protocol.messages",
    "Report": "method.strategy",
    "Request": "protocol.messages",
    "Run": "engine.results",
    "RunError": "base.errors",
    "Strategy": "method.strategy",
    "compare": "comparisons.comparison",
    "connect": "engine.study",
    "load": "engine.study",
    "run": "engine.experiment",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'fedsim' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fedsim.{_MODULES[name]}"), name)
