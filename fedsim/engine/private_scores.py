"""The final scores of a private run, with noise, for a share of the budget."""

import math
from typing import Any

import numpy as np

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.config.config import Config
from fedsim.data import ranking
from fedsim.method.federation import Federation
from fedsim.method.survey import ODDS_BINS
from fedsim.privacy.form import SCORES, Statistic
from fedsim.privacy.plan import Plan
from fedsim.stats.response import Response

CAP = 9  # on a row's squared error, in variances of the target


def declared(config: Config) -> tuple[Statistic, ...]:
    federation, share = config.strategy.federation, config.score_share
    if not share or config.privacy is None:
        return ()
    if obstacle := why_none(config):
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


def why_none(config: Config) -> str | None:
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


def metrics(federation: Federation, plan: Plan, fitted: Arrays) -> dict[str, Any]:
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
        name, key, size = (
            ("error", "mse", cap) if "error" in reply.sums else ("right", "accuracy", 1)
        )
        found[f"{part}_rows"] = int(sizes.sum())
        found[f"{part}_{key}"] = size * float(np.clip(0.5 + reply[name].item() / units, 0, 1))
        found[f"{part}_{key}_noise"] = size * plan.deviation(SCORES, name, len(everyone)) / units
        if "odds" in reply.sums:
            found[f"{part}_auc"] = _auc(
                reply["odds"], plan.deviation(SCORES, "odds", len(everyone))
            )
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
