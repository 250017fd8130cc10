"""Predictions for new rows, from a finished run's model file."""

from typing import Any

import numpy as np
import pandas as pd

from fedsim.base import console
from fedsim.base.arrays import Arrays
from fedsim.base.errors import listed
from fedsim.base.settings import build
from fedsim.config.migrations import imputed_unlisted
from fedsim.data.partition import Natural
from fedsim.data.schema import Schema
from fedsim.data.source import Source
from fedsim.data.task import numbered
from fedsim.models.model import Model
from fedsim.models.settings import ModelSettings
from fedsim.protocol.messages import from_json_array
from fedsim.stats.mixture_mean import GROUPS, POSTERIOR, PRIOR, mixed_outputs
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
    # Only a model that was fitted to filled-in cells can be given them.
    fills = config["data"].get("missing", "impute") == "impute" or imputed_unlisted(config)
    unknown = _unknown_rows(source, schema, fills)
    model = ModelSettings.check(config["model"]).build(schema, config["seed"], device)
    if config.get("init"):  # its frozen parameters are not those of a new module
        model.adopt(tensors, "The run")
    natural = isinstance(build("partition", config["partition"]), Natural)
    x, owners = schema.encode_features(source.x), _owners(tensors, source.client, natural)
    offset = schema.extra(source.x).get("offset", 0.0) / response.units.target_scale
    if GROUPS in tensors:
        weights = tensors[PRIOR]
        if owners is not None:
            weights = np.vstack([tensors[POSTERIOR], weights])[owners]
        outputs = mixed_outputs(response.family, tensors[GROUPS], weights, x, offset)
    else:
        outputs = _outputs(model, tensors, x, owners)
    outputs = response.outputs(outputs, offset)

    if schema.is_survival:  # a relative hazard, and no chance of the event
        columns = pd.DataFrame({"prediction": np.exp(outputs.ravel())})
    elif model.predicts:
        columns = response.task.predictions(outputs)
    else:
        columns = numbered("output", outputs)
    if unknown.any() and not fills:
        columns = columns[~unknown].reindex(columns.index)
    table = pd.DataFrame({} if source.client is None else {"client": source.client})
    return pd.concat([table, columns], axis=1)


def _owners(tensors: Arrays, client: pd.Categorical | None, natural: bool) -> np.ndarray | None:
    """Each row's place among the clients' own models, or -1. None if no row can have one."""
    if CLIENT_NAMES not in tensors:
        return None
    if not natural:
        console.warn("This run's clients were made up, so all rows get the global model.")
        return None
    if client is None:
        console.warn("The file names no clients, so all its rows get the global model.")
        return None
    places = pd.Index(from_json_array(tensors[CLIENT_NAMES])).get_indexer(client.categories)
    if (places < 0).any():
        strangers = listed(client.categories[places < 0])
        console.warn(f"These clients have no saved model, and get the global model: {strangers}.")
    return places[client.codes]


def _outputs(model: Model, tensors: Arrays, x: np.ndarray, owners: np.ndarray | None) -> np.ndarray:
    shared = model.from_tensors(tensors)
    if owners is None:
        return model.outputs(shared, x)
    own = {name: tensors[PERSONAL + name] for name in model.layout}
    saved = model.from_tensors(own, (len(next(iter(own.values()))),))
    places, sizes = np.unique(owners, return_counts=True)
    parameters = np.where(places[:, None] < 0, shared, saved[places])
    order = np.argsort(owners, kind="stable")
    return model.own_outputs(parameters, x[order], sizes)[np.argsort(order)]


def _unknown_rows(source: Source, schema: Schema, fills: bool) -> np.ndarray:
    """Which rows have a missing cell or a level that training lacked, with warnings."""
    unknown = np.zeros(len(source.y), bool)
    fate = "its training mean" if fills else "no prediction"
    for name, levels in schema.columns.items():
        column: pd.Series = source.x[name]
        if missing := column.isna().sum():
            console.warn(f"{name} is missing in {missing:,} rows, which get {fate}.")
        if levels is not None and len(unseen := column.cat.categories.difference(levels)):
            taken = "taken as missing" if fills else "whose rows get no prediction"
            console.warn(f"{name} has levels that training lacked, {taken}: {listed(unseen)}.")
        unknown |= (column.isna() if levels is None else ~column.isin(levels)).to_numpy()
    return unknown
