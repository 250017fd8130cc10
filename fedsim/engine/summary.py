"""The files that a finished run leaves: the model, the clients' table and the summary."""

import platform
import re
import shutil
import sys
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base import files
from fedsim.base.arrays import Arrays
from fedsim.base.errors import RunError, listed
from fedsim.config.config import Config
from fedsim.config.options import is_inference
from fedsim.data import threads
from fedsim.data.schema import Schema
from fedsim.engine import convergence
from fedsim.engine.folder import RunFolder
from fedsim.engine.loop import Loop
from fedsim.engine.private_evaluation import noisy_scores
from fedsim.engine.results import CLIENT_NAMES, PERSONAL
from fedsim.method.client import Client
from fedsim.method.federation import Federation
from fedsim.method.strategy import Report
from fedsim.metrics import ranking, scores, whole_sets
from fedsim.metrics.scores import GROUPS_FILE, groups_of
from fedsim.privacy.settings import SCORES
from fedsim.protocol.messages import (
    ALL_COARSE,
    EXPORT,
    GROUPED,
    INFLUENCE,
    SCORE,
    SHARED,
    Reply,
    to_json_array,
)
from fedsim.stats.families import FAMILY, MIXTURE, Response

# -- A finished model's scores: over all rows, by client, by random group, and its calibration.


@dataclass
class FinalScores:
    metrics: dict[str, Any] = field(default_factory=dict)  # of summary.json
    by_client: list[pd.DataFrame] = field(default_factory=list)  # columns of clients.csv
    by_group: Arrays = field(default_factory=dict)
    calibration: pd.DataFrame | None = None

    def add(self, name: str, other: "FinalScores") -> None:
        """Those of another model of the same run, under its name."""
        self.metrics |= {f"{name}_{k}": v for k, v in other.metrics.items() if _is_score(k)}
        self.by_group |= {f"{name}_{k}": v for k, v in other.by_group.items() if _is_score(k)}
        self.by_client += [
            each.filter(filter(_is_score, each)).add_prefix(f"{name}_") for each in other.by_client
        ]

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {GROUPS_FILE: pd.DataFrame(self.by_group)} if self.by_group else {}
        if self.calibration is not None:
            tables[ranking.CALIBRATION_FILE] = self.calibration
        return tables


def final_scores(loop: Loop, fitted: Arrays, **options: Any) -> FinalScores:
    """On validation and test rows; where there are no test rows, on training rows instead."""
    noisy: dict[str, Any] = {}
    # The budget has no part for a report's other models.
    if loop.private is not None and loop.private.plan.bounds(SCORES) and not options:
        noisy = noisy_scores(loop.federation, loop.private.plan, fitted)
    if loop.config.is_release:
        return FinalScores(noisy)
    found = _exact_scores(loop, fitted, options)
    for name, value in noisy.items():  # what a release would have shown
        if name.endswith("_noise"):
            found.metrics[name] = value
        elif isinstance(value, float):
            found.metrics[f"noisy_{name}"] = value
    return found


def _exact_scores(loop: Loop, fitted: Arrays, options: dict[str, Any]) -> FinalScores:
    federation = loop.federation
    # An event is no class to be scored.
    if federation.schema.is_survival or not loop.strategy.declaration.predicts:
        return FinalScores()
    response = Response.marked(federation.schema, fitted)
    metric = federation.model.metric if response.is_usual else response.task.metric
    found = FinalScores({f"test_{metric}": None})
    for part in ("test" if federation.sizes["test"].any() else "train", "validation"):
        asked = options | {"part": part, "detailed": True} | _grouping(loop, part)
        asked |= {ALL_COARSE: True} if federation.all_coarse else {}
        reply = _poll(federation, fitted, asked)
        if not len(reply.clients):
            continue
        found.metrics |= scores.pool(reply, part, federation.population)
        of_all = whole_sets.values(federation.model, reply.sums)
        found.metrics |= {f"{part}_{name}": value for name, value in of_all.items()}
        found.by_client.append(pd.DataFrame(scores.by_client(reply, part), reply.clients))
        groups = groups_of(reply.sums)
        if "calibration" in reply.sums and part != "validation":
            found.calibration = ranking.calibration(reply["calibration"])
        if groups and found.metrics.get(f"{part}_auc") is not None:
            groups |= _auc_by_group(federation, fitted, asked, reply)
        found.by_group |= {f"{part}_{name}": totals for name, totals in groups.items()}
    return found


def _grouping(loop: Loop, part: str) -> dict[str, str | int]:
    federation = loop.federation
    if part == "train":
        return {}
    if not federation.secure:
        return {GROUPED: "clients" if loop.config.data.split == "clients" else "rows"}
    # Every site must fill every group, or a group's total would be that of fewer sites.
    count = federation.most_groups[part]
    return {GROUPED: count} if count > 1 else {}


def _poll(federation: Federation, fitted: Arrays, options: dict[str, Any]) -> Reply:
    """With warnings of what the scores lack."""
    part, warnings = options["part"], federation.warnings
    clients = federation.scorable(part)
    reply = federation.poll(federation.about_model(SCORE, fitted, **options), clients)
    has_rows = (federation.sizes[part] * federation.scored).any()
    if federation.secure and has_rows and not len(clients):
        warnings.append(
            f"There are no {part} scores, as a secure sum needs {part} rows at every site."
        )
    if len(absent := np.setdiff1d(clients, reply.clients, assume_unique=True)):
        names = listed(federation.names[absent])
        warnings.append(f"The {part} scores lack these absent clients: {names}.")
    if reply.sums.get("coarse"):
        warnings.append(
            f"{part}_auc is approximate: a site with min_cell or without allow_rows sends "
            "only coarse bins, and leaves out a class with very few rows."
        )
    return reply


def _auc_by_group(
    federation: Federation, fitted: Arrays, options: dict[str, Any], first: Reply
) -> Arrays:
    """A row's part in the AUC depends on all the others, so it takes a second request."""
    if first["coarse"] or len(first["histograms"]) > 1:
        return {}
    influence = {INFLUENCE: ranking.auc_influence(first["histograms"][0])}
    request = federation.about_model(SCORE, fitted | influence, **options)
    reply = federation.poll(request, first.clients)
    is_whole = np.array_equal(reply.clients, first.clients)
    return {"auc": groups_of(reply.sums)["auc"]} if is_whole else {}


def _is_score(key: str) -> bool:
    """Whether it is about the model, and not only about the rows."""
    return not (key.startswith("constant_") or key.endswith(("_rows", "_observed_share")))


# -- Who learns what in a run with secure sums, in plain words.


def secure_statement(federation: Federation, config: Config) -> dict[str, Any]:
    """The `secure` block of summary.json."""
    sites, privacy = len(federation.bounds) - 1, config.privacy
    bare = f"its clients' names{' and sizes' * federation.has_own_sizes}, its columns' names"
    if not federation.public:
        bare += " and levels, any number of token ids"
    if privacy is None:
        bare += ", which of its columns disagree with the other sites'"
    noisy = privacy is not None and privacy.trust != "central"
    sentences = [
        f"The analyst learns only the total of each sum over all {sites} sites. Together with some "
        "of the sites, she learns the total of the others. The server can read no message.",
        f"Without masks, she learns each site's timings, {bare}, and any results for each client "
        "that the method asks for.",
        "The sites learn the config, the pooled scales, and all that she sends in a round.",
        "The totals have the sites' own noise."
        if noisy
        else "The totals have no noise when she sees them, and can still reveal a site, for "
        "example through a level that only it has.",
        "An analyst who rewrites the program can choose a model that isolates one site, and a site "
        "can send wrong numbers unnoticed. The protocol has had no outside review.",
    ]
    return {"sites": sites, "statement": sentences}


# -- Writing the files.

MODEL_NAME = re.compile(r"(?!(train|validation|test|constant|seen|unseen)(_|$))[a-z0-9_]+")
MOST_COEFFICIENTS = 10**6  # past this many, clients' own coefficients are only in the model file


def write_results(loop: Loop, folder: RunFolder) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    """Returns the summary, and the tables to show with it."""
    strategy, federation, state = loop.strategy, loop.federation, loop.checkpoint.server
    report = strategy.report(state)
    fitted = strategy.fitted(state)
    scores = final_scores(loop, fitted)
    own, owners = _personal(loop, fitted)
    for name, other in report.models.items():
        _check_model(name, other, federation)
        path = folder.model.with_stem(f"model_{name}")
        _write_model(federation, path, {"parameters": other}, {}, owners)
        shutil.copymode(folder.config, path)  # safetensors ignores the umask
        scores.add(name, final_scores(loop, {"parameters": other}, **{SHARED: True}))
    privacy, spent = _privacy(loop)

    tables = _tables(loop, scores, report.clients | spent) | report.files
    schema, verdict, predicts = federation.schema, Report(), strategy.declaration.predicts
    has_terms = predicts and federation.linear and not (schema.unit_rows or schema.target_shape)
    if has_terms and "coefficients.csv" not in tables:
        parameters, personal = fitted["parameters"], own.get("personal")
        tables["coefficients.csv"] = _coefficients(federation, parameters, personal, owners)
        if "converged" not in report.result:
            verdict = convergence.judge(loop, parameters, personal)
    result = report.result | verdict.result | _modelled(schema)
    if "coefficients.csv" in tables:
        tables["coefficients.csv"] = convergence.marked(tables["coefficients.csv"], result)
    threads.both(
        lambda: _write_model(federation, folder.model, fitted, own, owners),
        lambda: _write_tables(folder.path, tables),
        federation.population,
    )

    summary = _summary(loop, scores.metrics, result, privacy, [*report.warnings, *verdict.warnings])
    files.write_text(folder.summary, files.to_json(summary, indent=2) + "\n")
    return summary, report.shown | verdict.shown


def _tables(loop: Loop, scores: FinalScores, by_client: Arrays) -> dict[str, pd.DataFrame]:
    """Those that any method may have, by their files' names."""
    federation, tables = loop.federation, scores.tables()
    clients = pd.DataFrame({"client": federation.names})
    for part, sizes in federation.sizes.items():
        clients[f"{part}_rows"] = sizes if federation.has_own_sizes else np.nan
    reported = pd.DataFrame(by_client | _simulated(federation)).convert_dtypes()
    clients = clients.join([reported, *scores.by_client])
    if loop.config.hides_clients:
        clients = clients[:0]
    elif loop.config.is_release and loop.config.data.steps:  # names would tell who meets them
        totals = {f"{part}_rows": sizes.sum() for part, sizes in federation.sizes.items()}
        clients = pd.DataFrame([{"client": "(all)"} | totals])
    tables["clients.csv"] = clients
    if federation.missing is not None:
        cells = federation.missing.rename_axis(columns="column").stack()
        tables["missing.csv"] = cells[cells > 0].reset_index(name="missing")
    if (flow := federation.flow_table) is not None:
        tables["flow.csv"] = flow
    return tables


def _summary(
    loop: Loop,
    metrics: dict[str, Any],
    result: dict[str, Any],
    privacy: dict[str, Any] | None,
    warnings: list[str],
) -> dict[str, Any]:
    federation, declaration = loop.federation, loop.strategy.declaration
    updates = {
        name: getattr(loop.progress, name) for name in ("dropped", "non_finite", "malformed")
    }
    seconds = loop.checkpoint.round_seconds
    summary = {
        "format": files.FORMAT,
        "strategy": loop.config.strategy_name,
        "rounds": loop.progress.round,
        "clients": federation.population,
        "versions": _versions(),
        "warnings": [*dict.fromkeys(federation.warnings), *warnings, *_warnings(loop, metrics)],
        "metrics": metrics,
        "updates": None if privacy else updates,
        # It would give away the sizes of secret cohorts.
        "bytes_sent": None if loop.has_secret_cohorts else loop.progress.bytes_sent,
        "bytes_received": None if loop.has_secret_cohorts else loop.progress.bytes_received,
        "timing": {
            "seconds_per_round": float(np.median(seconds)) if seconds else None,
            "seconds_total": loop.seconds,
        },
        "result": result,
        "privacy": privacy,
    }
    if declaration.directions:
        summary["directions"] = dict(declaration.directions)
    if not declaration.predicts:
        summary["predicts"] = False
    if loop.progress.is_ruined:
        summary["ruined"] = True
    if federation.secure:
        summary["secure"] = secure_statement(federation, loop.config)
    return summary


def _simulated(federation: Federation) -> Arrays:
    """What the simulation made of each client that trains."""
    columns = {} if federation.clock is None else {"seconds": federation.clock.seconds}
    if federation.attackers is not None:
        columns["attacker"] = np.isin(np.arange(federation.population), federation.attackers)
    return columns


def _modelled(schema: Schema) -> dict[str, str]:
    """Which of two classes the coefficients and the scores of chances are about."""
    if len(classes := schema.classes or []) != 2:
        return {}
    return {"modelled_class": classes[1], "reference_class": classes[0]}


def _check_model(name: str, parameters: np.ndarray, federation: Federation) -> None:
    if not MODEL_NAME.fullmatch(name):
        raise RunError(
            f"Report(models=...) has the name {name!r}. Use small letters, digits and _, and don't "
            "begin with train, validation, test, constant, seen or unseen, as other scores do."
        )
    if np.shape(parameters) != (federation.model.size,):
        raise RunError(
            f"Report(models=...) gives {name} the shape {np.shape(parameters)}. Give one vector of "
            f"{federation.model.size:,} numbers under each name."
        )


def _personal(loop: Loop, fitted: Arrays) -> tuple[Arrays, pd.Index]:
    """Own models, and whose they are. They have no noise, so a private release has none."""
    federation = loop.federation
    own = "personal" in fitted or type(loop.config.make_client()).personal is not Client.personal
    if not own or loop.config.is_release:
        return {}, federation.names[:0]
    asked, tested = np.arange(federation.population), federation.sizes["test"]
    if tested.any() and not tested[asked].any() and federation.has_own_sizes:
        federation.warnings.append(
            "The test scores are those of the global model, as no client with a model of its own "
            "has test rows. To score the clients' own models, hold out some rows of each."
        )
    if federation.kept_back is not None and (kept := federation.kept_back[asked]).any():
        federation.warnings.append(
            "These clients' own models stay at their sites, which don't set allow_rows, so the "
            f"saved model gives them the global one: {listed(federation.names[asked[kept]])}."
        )
        if not len(asked := asked[~kept]):
            return {}, federation.names[:0]
    reply = federation.poll(federation.about_model(EXPORT, fitted), asked)
    if len(absent := np.setdiff1d(asked, reply.clients, assume_unique=True)):
        federation.warnings.append(
            "These absent clients have no model of their own in the results, and get the global "
            f"model: {listed(federation.names[absent])}."
        )
    return reply.rows, federation.names[reply.clients]


def _write_model(
    federation: Federation, path: Path, fitted: Arrays, own: Arrays, owners: pd.Index
) -> None:
    model = federation.model
    shared, left_out = model.to_tensors(fitted["parameters"]), model.left_out()
    tensors = shared | {
        name: each for name, each in model.constants.items() if name not in left_out
    }
    is_slim = bool(left_out)
    tensors |= {alias: tensors[name] for alias, name in model.aliases.items()}
    tensors |= {name: values for name, values in (fitted | own).items() if name.startswith(MIXTURE)}
    if (personal := own.get("personal")) is not None:
        own_rows = model.to_tensors(personal)
        differing = [name for name, rows in own_rows.items() if (rows != shared[name]).any()]
        kept = list(own_rows) if federation.linear else differing
        is_slim |= len(kept) < len(own_rows)
        tensors |= {PERSONAL + name: own_rows[name] for name in kept}
        tensors[CLIENT_NAMES] = to_json_array(owners.tolist())
    response = Response.marked(federation.schema, fitted)
    notes: dict[str, Any] = {"schema": federation.schema.stored()}
    if not response.is_usual:
        notes[FAMILY] = response.name
    if left_out:
        notes["left_out"] = left_out
    files.write_arrays(path, tensors, notes, files.SLIM_FORMAT if is_slim else files.FORMAT)


def _write_tables(folder: Path, tables: dict[str, pd.DataFrame]) -> None:
    for name, table in tables.items():
        files.write_csv(folder / name, table)


def _coefficients(
    federation: Federation, parameters: np.ndarray, personal: np.ndarray | None, owners: pd.Index
) -> pd.DataFrame:
    schema, axes = federation.schema, {}
    if personal is not None and personal.size <= MOST_COEFFICIENTS:
        parameters, axes["client"] = personal, owners
    if schema.classes is not None:
        axes["class"] = schema.classes[-schema.outputs :]
    axes["term"] = ["intercept", *schema.terms]
    weight, bias = federation.model.to_tensors(parameters).values()
    theta = np.concatenate([weight, bias[..., None]], axis=-1).reshape(-1, schema.inputs + 1)
    index = pd.MultiIndex.from_product(list(axes.values()), names=list(axes))
    return pd.DataFrame({"estimate": schema.coefficients(theta).ravel()}, index).reset_index()


def _warnings(loop: Loop, metrics: dict[str, Any]) -> list[str]:
    warnings = []
    if count := loop.progress.non_finite:
        fix = " Lower strategy.lr." if loop.federation.attackers is None else ""
        warnings.append(f"{count:,} client updates were not finite, and were left out.{fix}")
    if count := loop.progress.unguarded_rounds:
        warnings.append(
            f"In {count:,} of the {loop.progress.round:,} rounds, so few updates arrived that the "
            "robust rule was only their mean. Let more clients take part in a round."
        )
    if count := loop.progress.malformed:
        warnings.append(f"{count:,} replies were malformed, and were left out.")
    if count := loop.progress.unanswered:
        warnings.append(f"Requests that a site did not answer: {count:,}. The run went on without.")
    # A regression is right as it maximises its likelihood, whatever else its own rows score.
    parts = ("test",) if is_inference(loop.config.tree["strategy"]) else ("test", "train")
    for name in (f"{part}_{kind}" for kind in ("mse", "accuracy") for part in parts):
        score, sign = metrics.get(name), 1 if name.endswith("_mse") else -1
        if score is None or not loop.federation.schema.target_variance:
            continue
        noise, variance = metrics.get(f"{name}_noise"), loop.federation.schema.target_variance
        if np.isnan(score):
            warnings.append(f"Some of the model's outputs are not numbers, so it has no {name}.")
        elif noise and sign > 0 and score - 3 * noise > 1.5 * variance:  # no constant is scored
            warnings.append(
                f"The model's {name} is well above {variance:.3g}, which the run takes for the "
                "target's variance, so a constant would predict better. If the noise is the "
                "cause, use fewer rounds, more clients or a larger privacy.epsilon."
            )
        elif sign * score > sign * metrics.get(f"constant_{name}", score):
            warnings.append(f"The model's {name} is worse than that of a constant prediction.")
    return warnings


def _versions() -> dict[str, str]:
    used = [name for name in ("flwr", "numpy", "pandas", "torch") if name in sys.modules]
    versions = {"fedsim": _version("flwr-fedsim"), "python": platform.python_version()}
    return versions | {name: _version(name) for name in used}


@cache
def _version(package: str) -> str:
    return metadata.version(package)


def _privacy(loop: Loop) -> tuple[dict[str, Any] | None, Arrays]:
    if loop.private is None:
        return None, {}
    from fedsim.engine import protection  # it needs SciPy, which is slow to load

    return protection.account(loop.private, loop.config)
