"""Where the `_target_`s that stored configs name are now. No alias stays at an old place."""

from typing import Any

MODULES = {
    "fedsim.clients.baselines": "fedsim.clients.personal.baselines",
    "fedsim.clients.clip21": "fedsim.clients.sgd.clip21",
    "fedsim.clients.cox": "fedsim.clients.regression.cox",
    "fedsim.clients.describe": "fedsim.clients.regression.describe",
    "fedsim.clients.ditto": "fedsim.clients.personal.ditto",
    "fedsim.clients.dp_sgd": "fedsim.clients.sgd.dp_sgd",
    "fedsim.clients.fedem": "fedsim.clients.em.fedem",
    "fedsim.clients.glm": "fedsim.clients.regression.newton",
    "fedsim.clients.ifca": "fedsim.clients.personal.ifca",
    "fedsim.clients.mixed": "fedsim.clients.regression.mixed",
    "fedsim.clients.personal": "fedsim.clients.personal.weighted",
    "fedsim.clients.qagg": "fedsim.clients.personal.qagg",
    "fedsim.clients.scaffold": "fedsim.clients.sgd.scaffold",
    "fedsim.clients.stock": "fedsim.clients.sgd.stock",
    "fedsim.data.flower_partition": "fedsim.data.partition",
    "fedsim.data.readers.factory": "fedsim.data.arrays.factory",
    "fedsim.data.readers.gapminder": "fedsim.data.tables.reader",
    "fedsim.data.readers.image_folder": "fedsim.data.arrays.images",
    "fedsim.data.readers.leaf": "fedsim.data.arrays.leaf",
    "fedsim.data.readers.libsvm": "fedsim.data.arrays.libsvm",
    "fedsim.data.readers.npz": "fedsim.data.arrays.npz",
    "fedsim.data.readers.table": "fedsim.data.tables.reader",
    "fedsim.data.readers.text": "fedsim.data.tables.text",
    "fedsim.data.readers.vision": "fedsim.data.arrays.images",
    "fedsim.models.deep": "fedsim.models.zoo",
    "fedsim.models.sequence": "fedsim.models.zoo",
    "fedsim.strategies.baselines": "fedsim.strategies.personal.baselines",
    "fedsim.strategies.clip21": "fedsim.strategies.sgd.clip21",
    "fedsim.strategies.cox": "fedsim.strategies.regression.cox",
    "fedsim.strategies.describe": "fedsim.strategies.regression.describe",
    "fedsim.strategies.ditto": "fedsim.strategies.personal.ditto",
    "fedsim.strategies.dp_sgd": "fedsim.strategies.sgd.dp_sgd",
    "fedsim.strategies.fedavg": "fedsim.strategies.sgd.fedavg",
    "fedsim.strategies.fedem": "fedsim.strategies.em.fedem",
    "fedsim.strategies.glm": "fedsim.strategies.regression.glm",
    "fedsim.strategies.ifca": "fedsim.strategies.personal.ifca",
    "fedsim.strategies.mixed": "fedsim.strategies.regression.mixed",
    "fedsim.strategies.personal": "fedsim.strategies.personal.weighted",
    "fedsim.strategies.qagg": "fedsim.strategies.personal.qagg",
    "fedsim.strategies.scaffold": "fedsim.strategies.sgd.scaffold",
    "fedsim.strategies.stock": "fedsim.strategies.sgd.stock",
}


def current(target: str) -> str:
    module, dot, name = target.rpartition(".")
    return MODULES.get(module, module) + dot + name


def in_current_names(block: Any) -> Any:
    """A copy of a config. The stored one must stay as it is, as sites hash it."""
    if not isinstance(block, dict):
        return block
    return {
        key: current(value)
        if key == "_target_" and isinstance(value, str)
        else in_current_names(value)
        for key, value in block.items()
    }
