"""The files that a finished run leaves: the model, the clients' table and the summary."""

import platform
import re
import shutil
import sys
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base import files
from fedsim.base.arrays import Arrays
from fedsim.base.errors import RunError, listed
from fedsim.data import threads
from fedsim.data.schema import Schema
from fedsim.engine import convergence, secure_statement
from fedsim.engine.final_scores import final_scores
from fedsim.engine.loop import Loop
from fedsim.engine.predicting import CLIENT_NAMES, PERSONAL
from fedsim.method.client import Client
from fedsim.method.federation import Federation
from fedsim.method.report import Report
from fedsim.protocol.messages import EXPORT, SHARED, to_json_array
from fedsim.stats.mixture_mean import MIXTURE
from fedsim.stats.response import FAMILY, Response

MODEL_NAME = re.compile(r"(?!(train|validation|test|constant|seen|unseen)(_|$))[a-z0-9_]+")
MOST_COEFFICIENTS = 10**6  # past this many, clients' own coefficients are only in the model file


def write_results(loop: Loop) -> tuple[dict[str, Any], dict[str, pd.DataFrame]]:
    """Returns the summary, and the tables to show with it."""
    strategy, federation, folder = loop.strategy, loop.federation, loop.folder
    state = loop.checkpoint.server
    report = strategy.report(state)
    fitted = strategy.fitted(state)
    scores = final_scores(loop, fitted)
    parameters = fitted["parameters"]
    own, owners = _personal(loop, fitted)
    personal = own.get("personal")
    for name, other in report.models.items():
        _check_model(name, other, federation)
        path = folder.model.with_stem(f"model_{name}")
        _write_model(loop, path, {"parameters": other}, {}, owners)
        shutil.copymode(folder.config, path)  # safetensors ignores the umask
        scores.add(name, final_scores(loop, {"parameters": other}, **{SHARED: True}))
    privacy, spent = _privacy(loop)

    clients = pd.DataFrame({"client": federation.names})
    clients = clients.assign(**{f"{part}_rows": sizes for part, sizes in federation.sizes.items()})
    tables = scores.tables() | {
        "clients.csv": clients.join(
            [pd.DataFrame(report.clients | spent).convert_dtypes(), *scores.by_client]
        )
    }
    if loop.config.hides_clients:
        tables["clients.csv"] = tables["clients.csv"][:0]
    if federation.missing is not None:
        cells = federation.missing.rename_axis(columns="column").stack()
        tables["missing.csv"] = cells[cells > 0].reset_index(name="missing")
    schema, verdict = federation.schema, Report()
    tables |= report.files
    has_terms = federation.linear and not (schema.unit_rows or schema.target_shape)
    if has_terms and "coefficients.csv" not in tables:
        tables["coefficients.csv"] = _coefficients(federation, parameters, personal, owners)
        if "converged" not in report.result:
            verdict = convergence.judge(loop, fitted, personal)
    result = report.result | verdict.result | _modelled(schema)
    if "coefficients.csv" in tables:
        tables["coefficients.csv"] = convergence.marked(tables["coefficients.csv"], result)
    threads.both(
        lambda: _write_model(loop, folder.model, fitted, own, owners),
        lambda: _write_tables(folder.path, tables),
        federation.population,
    )

    updates = {
        name: getattr(loop.progress, name) for name in ("dropped", "non_finite", "malformed")
    }
    seconds = loop.checkpoint.round_seconds
    secret_cohorts = loop.private is not None and loop.private.plan.secret_cohorts
    summary = {
        "format": files.FORMAT,
        "strategy": loop.config.strategy_name,
        "rounds": loop.progress.round,
        "clients": federation.population,
        "versions": _versions(),
        "warnings": [
            *dict.fromkeys(federation.warnings),
            *report.warnings,
            *verdict.warnings,
            *_warnings(loop, scores.metrics),
        ],
        "metrics": scores.metrics,
        "updates": None if privacy else updates,
        # It would give away the sizes of secret cohorts.
        "bytes_sent": None if secret_cohorts else loop.progress.bytes_sent,
        "timing": {
            "seconds_per_round": float(np.median(seconds)) if seconds else None,
            "seconds_total": loop.seconds,
        },
        "result": result,
        "privacy": privacy,
    }
    if federation.secure:
        summary["secure"] = secure_statement.statement(federation, loop.config)
    files.write_text(folder.summary, files.to_json(summary, indent=2) + "\n")
    return summary, report.shown | verdict.shown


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
    asked = np.arange(federation.population)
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


def _write_model(loop: Loop, path: Path, fitted: Arrays, own: Arrays, owners: pd.Index) -> None:
    federation, model = loop.federation, loop.federation.model
    tensors: Arrays = model.to_tensors(fitted["parameters"]) | model.constants
    tensors |= {alias: tensors[name] for alias, name in model.aliases.items()}
    tensors |= {name: values for name, values in (fitted | own).items() if name.startswith(MIXTURE)}
    if (personal := own.get("personal")) is not None:
        tensors |= {PERSONAL + name: rows for name, rows in model.to_tensors(personal).items()}
        tensors[CLIENT_NAMES] = to_json_array(owners.tolist())
    response = Response.marked(federation.schema, fitted)
    family = {} if response.is_usual else {FAMILY: response.name}
    files.write_arrays(path, tensors, {"schema": federation.schema.stored(), **family})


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
        warnings.append(f"{count:,} client updates were not finite, and were left out.")
    if count := loop.progress.malformed:
        warnings.append(f"{count:,} replies were malformed, and were left out.")
    if count := loop.progress.unanswered:
        warnings.append(f"Requests that a site did not answer: {count:,}. The run went on without.")
    for name, sign in (
        ("test_mse", 1),
        ("train_mse", 1),
        ("test_accuracy", -1),
        ("train_accuracy", -1),
    ):
        score = metrics.get(name)
        if score is None or not loop.federation.schema.target_variance:
            continue
        if np.isnan(score):
            warnings.append(f"Some of the model's outputs are not numbers, so it has no {name}.")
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
