"""A finished run, read back."""

import json
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base import console, files
from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed
from fedsim.base.settings import build
from fedsim.config.checking import allow_imports
from fedsim.data import scores
from fedsim.data.partition import Natural
from fedsim.data.schema import Schema
from fedsim.data.source import Source
from fedsim.engine.folder import RunFolder
from fedsim.models.model import Model
from fedsim.models.settings import ModelSettings
from fedsim.protocol.messages import from_json_array

# In model.safetensors, beside the global model's tensors.
PERSONAL = "personal/"
CLIENT_NAMES = "personal_clients"


class Run:
    """A finished run, as `fedsim.run` and `fedsim.load` give it.

    Attributes:
        folder: The path of its run folder.
        config: Its whole config, as in config.yaml.
        summary: Its scores, results and privacy statement, as in summary.json.
        history: A DataFrame with a row for each round.
        clients: A DataFrame with a row for each client.

    Example:
        fedsim.load("runs/alone").summary["metrics"]["test_mse"]
    """

    def __init__(self, folder: str | Path) -> None:
        self._folder = RunFolder.open(folder)
        self.folder: Path = self._folder.path
        self.config: dict[str, Any] = self._folder.read_config()
        self.summary: dict[str, Any] = self._folder.read_summary()

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @cached_property
    def history(self) -> pd.DataFrame:
        """metrics.jsonl: a row for each round."""
        # An extension that has not finished has added lines of its own.
        rounds, path = self.summary["rounds"], self._folder.metrics
        with path.open("rb") as file:
            lines = list(islice(file, rounds if self._folder.extension.exists() else None))
        if len(lines) < rounds:
            raise InputError(f"{path} is damaged (it is cut short). {files.RESTORE}")
        try:
            return pd.DataFrame(map(json.loads, lines))
        except ValueError as error:
            raise InputError(f"{path} is damaged ({error}). {files.RESTORE}") from None

    @cached_property
    def clients(self) -> pd.DataFrame:
        """clients.csv: a row for each client."""
        return pd.read_csv(
            self._folder.result("clients.csv"),
            converters={"client": files.from_csv_cell},
            keep_default_na=False,
            na_values=[""],
        )

    def predict(self, path: str | Path) -> pd.DataFrame:
        """A row for each row of a file like the training data, from that row's client's model.

        Args:
            path: The file. It needs the columns that the run trained on, but not the target.

        Example:
            run.predict("new_pupils.csv")["prediction"]
        """
        tensors, notes = self._folder.read_model()
        schema = Schema(**notes["schema"])
        allow_imports(self.config["workdir"])
        columns = {name: levels is not None for name, levels in schema.columns.items()}
        source = build("data", self.config["data"]).read_new(Path(path).absolute(), columns)
        for message in source.warnings:
            console.warn(message)
        _warn_of_unknown_cells(source, schema)
        model = ModelSettings.check(self.config["model"]).build(schema, self.config["seed"], "auto")
        natural = isinstance(build("partition", self.config["partition"]), Natural)
        outputs = _outputs(model, tensors, schema.encode_features(source.x), source.client, natural)

        table = pd.DataFrame({} if source.client is None else {"client": source.client})
        if schema.classes is None:
            values = outputs[:, 0].astype(np.float64)
            return table.assign(prediction=values * schema.target_scale + schema.target_center)
        chances = np.exp(scores.log_probabilities(outputs))
        table["prediction"] = np.array(schema.classes)[chances.argmax(axis=1)]
        return table.join(pd.DataFrame(chances, columns=schema.classes).add_prefix("probability_"))


def load(folder: str | Path) -> Run:
    """Open a finished run.

    Args:
        folder: Its run folder. Opening it may import the modules that its config names.

    Example:
        history = fedsim.load("runs/alone").history
    """
    return Run(folder)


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
        console.warn(f"These clients were not in training, and get the global model: {strangers}.")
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
