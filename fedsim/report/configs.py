"""How runs' configs agree and differ."""

import json
import re
from collections.abc import Sequence
from typing import Any

from fedsim.engine.results import Run
from fedsim.report.study import Case

TARGET = "._target_"
# They don't make a new case.
IDLE = ("seed", "out", "workdir", "evaluate_every", "experiment", "tensorboard")
ABOUT_THE_QUESTION = ("data.", "partition.", "privacy.epsilon")


def flattened(tree: dict[str, Any], prefix: str = "") -> Case:
    """By dotted key, as the values would be typed."""
    flat: Case = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            plain = isinstance(value, str)
            text = value if plain else json.dumps(value, ensure_ascii=False, default=str)
            flat[f"{prefix}{key}"] = text
    return flat


def shared(configs: Sequence[Case]) -> Case:
    return {k: v for k, v in configs[0].items() if all(other.get(k) == v for other in configs)}


def methods_and_cases(runs: Sequence[Run]) -> list[tuple[str, Case]]:
    """A key makes cases unless it only follows from a method or an option, as its defaults do."""
    configs = [_settings(run) for run in runs]
    methods = [_method(run) for run in runs]
    options = [frozenset(i for i in config.items() if i[0].endswith(TARGET)) for config in configs]

    def varies(key: str) -> bool:
        choice = key.partition(".")[0] + TARGET
        seen: dict[object, str | None] = {}
        for config, method, chosen in zip(configs, methods, options, strict=True):
            if key.startswith(ABOUT_THE_QUESTION):  # scores on other data never share a panel
                peers: object = None if key == choice else config.get(choice)
            else:
                peers = method if key.endswith(TARGET) else (method, chosen)
            if seen.setdefault(peers, config.get(key)) != config.get(key):
                return True
        return False

    keys = [key for key in dict.fromkeys(k for config in configs for k in config) if varies(key)]
    models = [option(config[f"model{TARGET}"]) for config in configs]
    if len(set(models)) > 1 and f"model{TARGET}" not in keys:
        methods = [f"{method} ({model})" for method, model in zip(methods, models, strict=True)]
    cases = [
        {
            key.removesuffix(TARGET): option(config[key]) if key.endswith(TARGET) else config[key]
            for key in keys
            if key in config
        }
        for config in configs
    ]
    return list(zip(methods, cases, strict=True))


def _settings(run: Run) -> Case:
    flat = flattened(run.config)
    return {k: v for k, v in flat.items() if k not in IDLE and not k.endswith((".seed", "_seed"))}


def _method(run: Run) -> str:
    mechanism = run.config["privacy"].get("mechanism")
    return run.summary["strategy"] + (f" + {mechanism}" if mechanism else "")


def option(target: str) -> str:
    """Ours by the class's name; a user's own in full."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", target.rpartition(".")[2])
    return words.lower() if target.startswith("fedsim.") else target
