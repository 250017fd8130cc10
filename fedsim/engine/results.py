"""A finished run, read back, and its predictions for new rows."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedsim.base import console, files, given
from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError, listed, suggest
from fedsim.base.renames import in_current_names
from fedsim.base.settings import build
from fedsim.config.migrations import imputed_unlisted
from fedsim.config.trust import OTHER_KEYS, Untrusted, all_of, vetted
from fedsim.data.arrays.images import ImageFolder
from fedsim.data.formula.design import cell_names
from fedsim.data.partition import Natural
from fedsim.data.schema import Schema, numbered
from fedsim.data.source import Source
from fedsim.engine import frames, notebook
from fedsim.engine.folder import RunFolder
from fedsim.models.model import Model
from fedsim.models.settings import ModelSettings
from fedsim.protocol.messages import from_json_array
from fedsim.stats.cox import PartialLikelihood
from fedsim.stats.curves import estimates
from fedsim.stats.families import FAMILY, GROUPS, OWN, POSTERIOR, PRIOR, Response, mixed_outputs
from fedsim.stats.fit import stored_fit
from fedsim.stats.likelihood import named_likelihood

if TYPE_CHECKING:
    from torch import nn

# -- Predictions for new rows, from a finished run's model file.

# In model.safetensors, beside the global model's tensors.
FAR_SCALES = 20  # standard deviations
PERSONAL = "personal/"
CLIENT_NAMES = "personal_clients"
READING_KEY = re.compile(
    r"\bdata\.(date_format|decimal|thousands|delimiter|encoding|header_line|sheet|columns"
    r"|na_values|categorical|as_written|missing)\b"
)


def predictions(
    source: Source, response: Response, tensors: Arrays, config: dict[str, Any], model: Model
) -> pd.DataFrame:
    schema = response.schema
    for message in source.warnings:
        console.warn(message)
    # Only a model that was fitted to filled-in cells can be given them.
    fills = config["data"].get("missing", "impute") == "impute" or imputed_unlisted(config)
    unknown = _unknown_rows(source, schema, fills)
    natural = isinstance(build("partition", config["partition"]), Natural)
    x, owners = schema.encode_features(source.x), _owners(tensors, source.client, natural)
    _warn_of_other_scale(schema, x)
    is_private_em = config["strategy"].get("name") == "fedem" and "mechanism" in config["privacy"]
    if is_private_em and owners is None:
        console.warn("A private run stores no client's group, so all rows get the groups' mean.")
    offset = schema.extra(source.x).get("offset", 0.0) / response.units.target_scale
    if GROUPS in tensors:
        weights = tensors[PRIOR]
        if owners is not None:
            weights = np.vstack([tensors[POSTERIOR], weights])[owners]
        outputs = mixed_outputs(response.family, tensors[GROUPS], weights, x, offset)
    else:
        outputs = _outputs(model, tensors, x, owners)
    outputs = response.outputs(outputs, offset, x)

    if schema.is_survival:  # a relative hazard, and no chance of the event
        columns = pd.DataFrame({"prediction": outputs.ravel()})
    elif model.predicts:
        columns = response.task.predictions(outputs)
    else:
        columns = numbered("output", outputs)
    if unknown.any() and not fills:
        columns = columns[~unknown].reindex(columns.index)
    table = pd.DataFrame({} if source.client is None else {"client": source.client})
    return pd.concat([table, columns], axis=1)


def _warn_of_other_scale(schema: Schema, x: Any) -> None:
    """Standardised arrays are near 1 in size, unless they were saved otherwise than in training."""
    is_standardised = any(schema.center) and not schema.columns and isinstance(x, np.ndarray)
    if is_standardised and np.abs(x[:100]).mean() > FAR_SCALES:
        console.warn(
            "The rows' values are far larger than those in training. Save them in the same units "
            "and type: in an npz file, only uint8 is divided by 255."
        )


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
    places, sizes = np.unique(owners, return_counts=True)
    parameters = np.where(places[:, None] < 0, shared, _own_parameters(model, tensors, places))
    order = np.argsort(owners, kind="stable")
    return model.own_outputs(parameters, x[order], sizes)[np.argsort(order)]


def _own_parameters(model: Model, tensors: Arrays, places: np.ndarray) -> np.ndarray:
    """A row for each of those clients. Tensors that all of them share are stored only once."""
    own = {
        name: tensors[PERSONAL + name][places]
        if PERSONAL + name in tensors
        else np.broadcast_to(tensors[name], (len(places), *shape))
        for name, (_, shape) in model.layout.items()
    }
    return model.from_tensors(own, (len(places),))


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
    if (no_offset := np.isnan(schema.extra(source.x).get("offset", 0.0))).any():
        console.warn(f"The offset is missing in {no_offset.sum():,} rows, which get no prediction.")
        unknown |= no_offset
    return unknown


@contextmanager
def _without_keys() -> Iterator[None]:
    """A reader's advice is written for training, where its keys can be set."""
    try:
        yield
    except InputError as error:
        if READING_KEY.search(str(error)):
            error.args = (f"{error}\npredict keeps the run's keys, so change the rows instead.",)
        raise


def _survival_chances(
    source: Source,
    schema: Schema,
    relative: pd.Series,
    baseline: pd.DataFrame,
    covariance: pd.DataFrame,
) -> pd.DataFrame:
    """At a Cox run's stated times, from its baseline.csv and covariance.csv.

    With the baseline's cumulative hazard H, its variance v and its mean terms m, a row with the
    terms x and the relative hazard r has the cumulative hazard rH, with the variance

        r² (v + H² (x − m)ᵀ Var β (x − m))
    """
    clients, count = baseline["client"].unique(), len(relative)
    owners = source.client
    if owners is None:
        owners = pd.Categorical([clients[0] if len(clients) == 1 else None] * count)
    if not owners.isin(clients).all():
        console.warn("Only a row of a client that was in the fit gets chances of survival.")
    strata = np.array([*cell_names(schema.strata), None])
    places = np.nan_to_num(schema.extra(source.x).get("stratum", np.zeros(count)), nan=-1)
    wanted = pd.MultiIndex.from_arrays([np.asarray(owners), strata[places.astype(np.int64)]])
    x = schema.encode_features(source.x) * schema.scale + schema.center
    matrix, columns = np.nan_to_num(covariance.iloc[:, 1:].to_numpy(np.float64)), Arrays()
    for time, rows in baseline.astype({"stratum": object}).fillna({"stratum": ""}).groupby("time"):
        own = rows.set_index(["client", "stratum"]).reindex(wanted)
        hazard, away = own["hazard"].to_numpy(), x - own.iloc[:, -x.shape[1] :].to_numpy()
        variance = own["hazard_variance"].to_numpy() + hazard**2 * np.vecdot(away @ matrix, away)
        found = estimates(relative.to_numpy() * hazard, relative.to_numpy() * np.sqrt(variance))
        columns |= {f"{name}_{time:g}": values for name, values in found.items()}
    return pd.DataFrame(columns)


# -- The run.

TEXT_COLUMNS = ("term", "client", "site", "group", "class", "stratum", "step")


class Run:
    """A finished run, as `fedsim.run` and `fedsim.load` give it.

    Attributes:
        folder: The path of its run folder.
        config: Its whole config, as in config.yaml.
        summary: Its scores, results and privacy statement, as in summary.json.
        history: A DataFrame with a row for each round.
        clients: A DataFrame with a row for each client.
        coefficients: A DataFrame with a row for each term of a regression.

    Example:
        fedsim.load("runs/alone").summary["metrics"]["test_mse"]
    """

    def __init__(
        self, folder: str | Path, trust: Sequence[str] | None = None, model: Any = None
    ) -> None:
        self.given_module = model
        self._folder = RunFolder.open(folder)
        self.folder: Path = self._folder.path
        self.config: dict[str, Any] = in_current_names(self._folder.read_config())
        self.summary: dict[str, Any] = self._folder.read_summary()
        if trust is None:  # it has just run
            trust = all_of(self.config)
        self.trust = [trust] if isinstance(trust, str) else list(trust)
        self.refit: Callable[[dict[str, Any]], Run] | None = None  # runs a config on its rows

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    def _repr_html_(self) -> str:
        return notebook.as_html(self.summary, self.folder)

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
            return notebook.History(map(json.loads, lines))
        except ValueError as error:
            raise InputError(f"{path} is damaged ({error}). {files.RESTORE}") from None

    @cached_property
    def clients(self) -> pd.DataFrame:
        """clients.csv: a row for each client."""
        return self._table("clients.csv", "client")

    @cached_property
    def coefficients(self) -> pd.DataFrame:
        """coefficients.csv: a row for each term, with its estimate, error and 95% interval."""
        if not (self.folder / "coefficients.csv").exists():
            raise InputError(
                f"{self.folder} has no coefficients.csv. A regression such as strategy=glm "
                "writes one."
            )
        names = ["class"] if self.summary["result"].get("family") == "multinomial" else []
        return self._table("coefficients.csv", "term", *names)

    def table(self, name: str) -> pd.DataFrame:
        """Any table of its folder, such as `tests`, `survival`, `sites` or `flow`.

        Args:
            name: That of the file, without .csv.

        Example:
            run.table("tests")
        """
        if not self._folder.result(f"{name}.csv").is_file():
            present = listed(sorted(path.stem for path in self.folder.glob("*.csv")), 20)
            raise InputError(f"{self.folder} has no {name}.csv. Its tables are {present}.")
        return self._table(f"{name}.csv", *TEXT_COLUMNS)

    def contrast(self, *sums: str) -> pd.DataFrame:
        """Sums of a regression's coefficients, with their errors, intervals and any ratios.

        Args:
            sums: Each adds or subtracts terms, which may have a factor, as in `10 * age`.

        Example:
            run.contrast("stage=III - stage=II")
        """
        table, covariance = self.coefficients, self.table("covariance")
        return stored_fit(table, covariance, self.summary).contrasts(sums)

    def against(self, formula: str) -> pd.DataFrame:
        """The likelihood-ratio test against a smaller model, on this one's rows. It fits both.

        Args:
            formula: This run's, without the terms to test.

        Example:
            run.against("normexam ~ standLRT")
        """
        return self._again("against", formula, "likelihood_ratio")

    def standardise(self, column: str) -> pd.DataFrame:
        """The mean prediction with everyone given each level in turn, and the differences.

        Args:
            column: A term with categories, or with 0 and 1. The model is fitted again.

        Example:
            run.standardise("smoker")
        """
        return self._again("standardise", column, "standardised")

    def _again(self, key: str, value: str, name: str) -> pd.DataFrame:
        """A table that the run would have written with that key of its strategy."""
        block = self.config["strategy"]
        if key not in block or self.refit is None or self.summary["privacy"]:
            raise InputError(
                f"This run has no strategy.{key}. Start a new run of glm, without privacy."
            )
        if block[key] == value:
            return self.table(name)
        with tempfile.TemporaryDirectory() as folder, console.silenced():
            changes = {"strategy": block | {key: value}, "out": f"{folder}/run"}
            with self._saying_how_to_trust():
                again = self.refit(self.config | changes)
            then, now = (each.coefficients["estimate"].fillna(0) for each in (self, again))
            if len(then) != len(now) or not np.allclose(then, now, 1e-6, 1e-9):
                raise InputError("The rows have changed since this run. Fit the model anew.")
            table, known = again.table(name), self.summary["warnings"]
        for message in again.summary["warnings"]:
            if message not in known:
                console.warn(message)
        return table

    def _table(self, name: str, *text_columns: str) -> pd.DataFrame:
        return pd.read_csv(
            self._folder.result(name),
            converters=dict.fromkeys(text_columns, files.from_csv_cell),
            keep_default_na=False,
            na_values=[""],
        )

    def predict(
        self, file: str | Path | pd.DataFrame, device: str = "auto", download: bool = False
    ) -> pd.DataFrame:
        """A row for each row of a file like the training data, from that row's client's model.

        Args:
            file: Its path, or a DataFrame, whose index the result keeps. It needs the columns
                that the run trained on, but not the target. After `data=torch` it is an npz
                file with `x`, and after `data=image_folder` an image or a folder of them.
            device: Where a torch model computes: auto, cpu or cuda.
            download: Whether to fetch a text run's encoder, if this machine lacks it.

        Example:
            run.predict("new_pupils.csv")["prediction"]
        """
        if device not in ("auto", "cpu", "cuda"):
            raise InputError(f"device={device} must be auto, cpu or cuda.")
        if not isinstance(file, str | Path | pd.DataFrame):
            raise InputError(
                "predict takes a file's path or a DataFrame. For arrays and tensors, call module()."
            )
        with self._vetted(download):
            return self._predict(file, device)

    def module(self, client: object = None) -> "nn.Module":
        """The trained torch module, on the CPU and ready to evaluate. It takes encoded rows.

        Args:
            client: A client's name, for its own model in a method that has those.

        Example:
            logits = run.module()(x)
        """
        tensors, notes = self._folder.read_model()
        if GROUPS in tensors or FAMILY in notes or not self.summary.get("predicts", True):
            raise InputError("This run's model is more than a torch module. Use its predict().")
        with self._vetted(download=False):
            model, tensors = self._model(tensors, notes, "cpu")
            parameters = model.from_tensors(tensors)
            if client is not None:
                parameters = _own_parameters(model, tensors, self._place(tensors, str(client)))[0]
            return model.network.released(parameters)

    def _place(self, tensors: Arrays, client: str) -> np.ndarray:
        if CLIENT_NAMES not in tensors:
            raise InputError("This run has no model for each client. Use module(), with no name.")
        if client not in (names := from_json_array(tensors[CLIENT_NAMES])):
            raise InputError(f"No client {client} has a model of its own. {suggest(client, names)}")
        return np.array([names.index(client)])

    def _model(self, tensors: Arrays, notes: dict[str, Any], device: str) -> tuple[Model, Arrays]:
        """And the tensors with any that were left out, which the module may no longer freeze."""
        settings, schema = ModelSettings.check(self.config["model"]), Schema(**notes["schema"])
        model = settings.build(schema, self.config["seed"], device)
        left_out = notes.get("left_out", {})
        if model.constants or left_out:  # a new module's frozen parameters may be others
            model.adopt(model.constants | tensors, "The run", left_out)
        return model, model.to_tensors(model.initial) | tensors

    @contextmanager
    def _vetted(self, download: bool) -> Iterator[None]:
        """A model's use builds no method, and calls no factory and no transform."""
        built = {key: self.config.get(key) for key in ("workdir", "model", "partition")}
        built["data"] = {
            key: value
            for key, value in self.config["data"].items()
            if f"data.{key}" not in OTHER_KEYS
        }
        built["strategy"] = {"likelihood": self.config["strategy"].get("likelihood")}
        with (
            self._saying_how_to_trust(),
            vetted(self.folder, built, self.trust, download),
            given.using(None, self.given_module),
        ):
            yield

    @contextmanager
    def _saying_how_to_trust(self) -> Iterator[None]:
        try:
            yield
        except Untrusted as error:
            error.way = f"fedsim.load({str(self.folder)!r}, trust={error.modules!r})"
            raise

    def _response(self, schema: Schema, family: str, tensors: Arrays) -> Response:
        if family != OWN and not schema.is_survival:
            return Response(schema, family)
        block = self.config["strategy"].get("likelihood")
        likelihood = named_likelihood(block) if family == OWN else PartialLikelihood()
        further = [self.summary["result"]["coefficients"][n] for n in likelihood.start(schema)]
        parameters = np.append(tensors["weight"], tensors["bias"])
        return Response.predicted_by(likelihood, schema, parameters, further)

    def _predict(self, path: str | Path | pd.DataFrame, device: str) -> pd.DataFrame:
        if not self.summary.get("predicts", True):
            raise InputError(f"strategy={self.summary['strategy']} has no model to predict with.")
        tensors, notes = self._folder.read_model()
        schema = Schema(**notes["schema"])
        response = self._response(schema, notes.get(FAMILY, "auto"), tensors)
        columns = {name: levels is not None for name, levels in schema.columns.items()}
        data = self.config["data"]
        reader = build("data", data | {"device": device} if "device" in data else data)
        with _without_keys():
            if isinstance(path, pd.DataFrame):
                source, index = frames.rows_to_predict(reader, path, columns)
            else:
                source = reader.read_new(path := Path(path).absolute(), columns)
        model, tensors = self._model(tensors, notes, device)
        table = predictions(source, response, tensors, self.config, model)
        if self._folder.result("baseline.csv").is_file():
            stored = self.table("baseline"), self.table("covariance")
            table = table.join(_survival_chances(source, schema, table["prediction"], *stored))
        if isinstance(path, pd.DataFrame):
            return table.set_axis(index)
        if isinstance(reader, ImageFolder):
            table.insert(0, "file", [str(file) for file in reader.new_files(path)])
        return table
