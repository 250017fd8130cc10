"""The weights that a run of a user's module starts from. Its constructor may load them anywhere."""

import json
from pathlib import Path

import numpy as np

from fedsim.base import files
from fedsim.config.config import Config
from fedsim.data.schema import Schema


def is_own(config: Config) -> bool:
    """A built-in model's weights follow from its config and fedsim's code."""
    return not config.model.target.startswith("fedsim.")


def note(config: Config, run: Path) -> None:
    """Once the run has begun, as only then is the encoding of its rows known."""
    if is_own(config) and not (path := _record(run)).exists():
        schema = config.strategy.federation.schema
        path.parent.mkdir(exist_ok=True)
        record = {"schema": schema.stored(), "checksum": _checksum(config, schema)}
        files.write_text(path, json.dumps(record))


def forget(run: Path) -> None:
    _record(run).unlink(missing_ok=True)


def is_same(config: Config, run: Path) -> bool:
    """Whether the constructor still gives the weights that the run began with."""
    try:
        record = json.loads(_record(run).read_text())
    except (FileNotFoundError, ValueError):  # it was stopped in its first round
        return False
    return bool(record["checksum"] == _checksum(config, Schema(**record["schema"])))


def _record(run: Path) -> Path:
    return run.parents[1] / "starts" / f"{run.name}.json"


def _checksum(config: Config, schema: Schema) -> int:
    """Of all that the module holds, whether it trains or not, and of which numbers train."""
    import torch

    from fedsim.models.ownership import tensors_of

    model = config.model.build(schema, config.seed, "cpu")
    module = model.network.module
    tensors = [each.detach().to_dense() for each in tensors_of(module) if each.is_leaf]
    # NumPy lacks some of torch's types.
    held = [each.contiguous().reshape(-1).view(torch.uint8).numpy() for each in tensors]
    plain = (value for layer in module.modules() for value in vars(layer).values())
    held += [each for each in plain if isinstance(each, np.ndarray) and not each.dtype.hasobject]
    arrays = {str(place): np.ascontiguousarray(each) for place, each in enumerate(held)}
    return files.checksum({"trained": list(model.layout)}, arrays)
