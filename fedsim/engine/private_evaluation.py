"""A private run's scales and final scores, with noise, each for a share of the budget."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedsim.base import files
from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.config.config import Config
from fedsim.data.statistics import Description
from fedsim.engine.connecting import pooled_schema
from fedsim.method.federation import Federation
from fedsim.method.node import ODDS_BINS
from fedsim.metrics import ranking
from fedsim.privacy.plan import Plan
from fedsim.privacy.settings import SCALES, SCORES, Statistic
from fedsim.protocol.messages import RESCALE, Request, to_json_array
from fedsim.stats.families import Response

# -- Columns' means and deviations, from their public bounds.

USUAL_SHARE = 0.1
PASSES = 2  # the second looks only near the first one's mean, which mends loose bounds
NEAR = 4  # deviations
LEARNT = (
    "center",
    "scale",
    "fill",
    "target_mean",
    "target_variance",
    "target_center",
    "target_scale",
)


def scale_statistics(config: Config) -> tuple[Statistic, ...]:
    assert config.privacy is not None
    share, bounded = config.privacy.scale_share, _bounded(config.strategy.federation.description)
    obstacle = None
    if not bounded:
        obstacle = "no column of a table has bounds, such as 'data.public={age:{low:18,high:90}}'"
    elif config.init is not None or config.data.scale != "standard":
        obstacle = "the run has init, or a data.scale other than standard"
    elif config.strategy.declaration.works_from_bounds:
        obstacle = f"strategy={config.strategy_name} works from the bounds themselves"
    if obstacle and share not in ("auto", 0):
        raise InputError(f"privacy.scale_share would have no effect, as {obstacle}. Leave it out.")
    if obstacle or share == 0:
        return ()
    bound = math.sqrt(3 * len(bounded))
    return (Statistic(SCALES, "moments", bound, USUAL_SHARE if share == "auto" else share, PASSES),)


def learn_scales(config: Config, plan: Plan, secrets_folder: Path) -> None:
    """Has the server and the nodes encode by the private scales. A resume reads them back."""
    if not plan.bounds(SCALES):
        return
    federation, path = config.strategy.federation, secrets_folder / "scales.safetensors"
    if not path.exists():
        mean, variance = _estimated(federation, plan)
        files.write_arrays(path, {"mean": mean, "variance": variance}, {})
    description = _described(federation, files.read_arrays(path)[0])
    schema = pooled_schema(config, [description], federation.target)
    learnt = {name: getattr(schema, name) for name in LEARNT}
    federation.ask(Request(RESCALE, options={"scales": json.dumps(learnt)}))
    federation.schema = federation.model.schema = replace(federation.schema, **learnt)


def _bounded(description: Description) -> dict[str | None, tuple[float, float]]:
    """By the column's name, or None for the target."""
    if "columns" not in description:
        return {}
    columns = description["columns"] | {None: description["target"]}
    return {name: tuple(each["bounds"]) for name, each in columns.items() if "bounds" in each}


def _estimated(federation: Federation, plan: Plan) -> tuple[np.ndarray, np.ndarray]:
    bounded = _bounded(federation.description)
    names, (low, high) = to_json_array(list(bounded)), np.array(list(bounded.values())).T
    noise = plan.deviation(SCALES, "moments", federation.population)

    def ask(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        arrays = {"names": names, "low": low, "high": high}
        return federation.ask(Request(SCALES, arrays))["moments"]

    first = ask(low, high)
    mean, variance = _moments(first, low, high, noise)
    reach = NEAR * np.sqrt(variance)
    near_low, near_high = np.maximum(low, mean - reach), np.minimum(high, mean + reach)
    narrows = near_high - near_low < (high - low) / 2
    low, high = np.where(narrows, near_low, low), np.where(narrows, near_high, high)
    second = ask(low, high)
    sums = np.where(narrows, second, (first + second) / 2)
    return _moments(sums, low, high, np.where(narrows, noise, noise / math.sqrt(2)))


def _moments(
    sums: np.ndarray, low: np.ndarray, high: np.ndarray, noise: Any
) -> tuple[np.ndarray, np.ndarray]:
    count = np.maximum(sums[0], np.maximum(2 * noise, 1))
    mean = np.clip(sums[1] / count, -1, 1)
    # A variance that the noise hides is taken to be large, as too small a scale blows rows up.
    variance = np.clip((sums[2] / count + 1) / 2 - mean**2, np.minimum(noise / count, 1), 1)
    half = (high - low) / 2
    return low + half * (1 + mean), half**2 * variance


def _described(federation: Federation, learnt: dict[str, np.ndarray]) -> Description:
    description = federation.description
    columns = description["columns"] | {None: description["target"]}
    for place, name in enumerate(_bounded(description)):
        columns[name] = columns[name] | {key: [float(learnt[key][place])] for key in learnt}
    return {"target": columns.pop(None), "columns": columns}


# -- The final scores.

CAP = 9  # on a row's squared error, in variances of the target


def score_statistics(config: Config) -> tuple[Statistic, ...]:
    federation, share = config.strategy.federation, config.score_share
    if not share or config.privacy is None:
        return ()
    if obstacle := why_no_scores(config):
        if config.privacy.score_share == "auto":
            return ()
        raise InputError(f"privacy.score_share can't take effect, as {obstacle}. Leave it out.")
    releases, classes = len(_parts(federation)), federation.schema.classes
    if classes is None:
        return (Statistic(SCORES, "error", 0.5, share, releases),)
    if len(classes) > 2:
        return (Statistic(SCORES, "right", 0.5, share, releases),)
    right = Statistic(SCORES, "right", 0.5, share / 2, releases)
    return right, Statistic(SCORES, "odds", 1.0, share / 2, releases)


def why_no_scores(config: Config) -> str | None:
    """Why the run can't have scores with noise, if it can't."""
    federation = config.strategy.federation
    if federation.schema.target_shape or not federation.model.predicts:
        return "noisy scores need a model that predicts one number or class for each row"
    if config.privacy and config.privacy.trust == "central" and not federation.scored.all():
        return (
            "under central trust the server would see each site's scores before their noise, and "
            "some site doesn't set allow_scores"
        )
    return None if config.score_share else "it spends none of its budget on them"


def noisy_scores(federation: Federation, plan: Plan, fitted: Arrays) -> dict[str, Any]:
    """Each mean comes with the deviation of its noise."""
    found: dict[str, Any] = {f"test_{Response.marked(federation.schema, fitted).task.metric}": None}
    cap, everyone = _cap(federation), federation.channel.everyone
    for part in _parts(federation):
        options = {"part": part, "cap": cap, "statistics": " ".join(plan.bounds(SCORES))}
        reply = federation.poll(federation.about_model(SCORES, fitted, **options), everyone)
        if len(reply.clients) < len(everyone):
            federation.warnings.append(f"There are no {part} scores, as some site is absent.")
            continue
        sizes = federation.sizes[part]
        units = sizes.sum() if federation.unit == "example" else np.count_nonzero(sizes)
        if "error" in reply.sums:
            name, key, size = "error", "mse", cap
        else:
            name, key, size = "right", "accuracy", 1
        found[f"{part}_rows"] = int(sizes.sum())
        found[f"{part}_{key}"] = size * float(np.clip(0.5 + reply[name].item() / units, 0, 1))
        found[f"{part}_{key}_noise"] = size * plan.deviation(SCORES, name, len(everyone)) / units
        if "odds" in reply.sums:
            noise = plan.deviation(SCORES, "odds", len(everyone))
            found[f"{part}_auc"] = _auc(reply["odds"], noise)
    return found


def _parts(federation: Federation) -> list[str]:
    first = "test" if federation.sizes["test"].any() else "train"
    return [first, "validation"] if federation.sizes["validation"].any() else [first]


def _cap(federation: Federation) -> float:
    low, high = federation.description.get("target", {}).get("bounds", (-math.inf, math.inf))
    return min(CAP * (federation.schema.target_variance or 1.0), (high - low) ** 2 / 2)


def _auc(bins: np.ndarray, noise: float) -> float | None:
    """None where either class is lost in the noise."""
    histograms = bins.reshape(1, 2, ODDS_BINS)
    if histograms.sum(axis=2).min() < 3 * noise * math.sqrt(ODDS_BINS):
        return None
    # Negative counts stay, as raising them to zero would pull the AUC towards ½.
    return float(np.clip(ranking.pooled_auc(histograms) or 0.0, 0, 1))
