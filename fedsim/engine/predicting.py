"""Predictions for new rows, from a finished run's model file."""

from typing import Any

import numpy as np
import pandas as pd

from fedsim.base import console
from fedsim.base.arrays import Arrays
from fedsim.base.errors import listed
from fedsim.base.settings import build
from fedsim.data.partition import Natural
from fedsim.data.schema import Schema
from fedsim.data.source import Source
from fedsim.data.task import numbered
from fedsim.models.model import Model
from fedsim.models.settings import ModelSettings
from fedsim.protocol.messages import from_json_array
from fedsim.stats.response import Response

# In model.safetensors, beside the global model's tensors.
PERSONAL = "personal/"
CLIENT_NAMES = "personal_clients"


def predictions(
    source: Source, response: Response, tensors: Arrays, config: dict[str, Any], device: str
) -> pd.DataFrame:
    schema = response.schema
    for message in source.warnings:
        console.warn(message)
    _warn_of_unknown_cells(source, schema)
    model = ModelSettings.check(config["model"]).build(schema, config["seed"], device)
    if config.get("init"):  # its frozen parameters are not those of a new module
        model.adopt(tensors, "The run")
    natural = isinstance(build("partition", config["partition"]), Natural)
    outputs = _outputs(model, tensors, schema.encode_features(source.x), source.client, natural)
    offset = schema.extra(source.x).get("offset", 0.0) / response.units.target_scale
    outputs = response.outputs(outputs, offset)

    table = pd.DataFrame({} if source.client is None else {"client": source.client})
    if schema.is_survival:  # a relative hazard, and no chance of the event
        return table.assign(prediction=np.exp(outputs.ravel()))
    columns = response.task.predictions(outputs) if model.predicts else numbered("output", outputs)
    return pd.concat([table, columns], axis=1)


def _outputs(
    model: Model, tensors: Arrays, x: np.ndarray, client: pd.Categorical | None, natural: bool
) -> np.ndarray:
    shared = model.from_tensors(tensors)
    if CLIENT_NAMES not in tensors:
        return model.outputs(shared, x)
    if not natural:
        console.warn("This run's clients were made up, so all rows get the global model.")
        return model.outputs(shared, x)
    if client is None:
        console.warn("The file names no clients, so all its rows get the global model.")
        return model.outputs(shared, x)

    names = pd.Index(from_json_array(tensors[CLIENT_NAMES]))
    own = {name: tensors[PERSONAL + name] for name in model.layout}
    places = names.get_indexer(client.categories)
    if (places < 0).any():
        strangers = listed(client.categories[places < 0])
        console.warn(f"These clients have no saved model, and get the global model: {strangers}.")
    parameters = np.where(
        places[:, None] < 0, shared, model.from_tensors(own, (len(names),))[places]
    )
    order = np.argsort(client.codes, kind="stable")
    sizes = np.bincount(client.codes, minlength=len(places))
    return model.own_outputs(parameters, x[order], sizes)[np.argsort(order)]


def _warn_of_unknown_cells(source: Source, schema: Schema) -> None:
    for name, levels in schema.columns.items():
        column: pd.Series = source.x[name]
        if missing := column.isna().sum():
            console.warn(f"{name} is missing in {missing:,} rows, which get its training mean.")
        if levels is not None and len(unseen := column.cat.categories.difference(levels)):
            console.warn(
                f"{name} has levels that training lacked, taken as missing: {listed(unseen)}."
            )
