"""Whom each client learned from, and what it gained."""

from typing import Any

import numpy as np
import pandas as pd

from fedsim.base.arrays import Arrays
from fedsim.method.report import Report

from .personal_ridge import RidgeLearner
from .personal_settings import PersonalSettings
from .personal_sgd import SgdLearner

Learner = RidgeLearner | SgdLearner

MOST_PAIRS = 10**6  # past this many, the weight spread over everyone is one row with no source


def report(method: PersonalSettings, learner: Learner, state: Arrays) -> Report:
    federation, targets = method.federation, method.target_ids
    sizes = federation.sizes["train"][: federation.population]
    own, pooled = learner.shares(state)
    direct = (1 - own - pooled).clip(0)[:, None] * state["proposed"]
    direct[np.arange(len(targets)), targets] += own
    weights = direct + pooled[:, None] * sizes / sizes.sum()

    clients = pd.DataFrame(index=targets)
    clients["own_weight"] = weights[np.arange(len(targets)), targets]
    clients["effective_rows"] = 1 / (weights**2 / sizes).sum(axis=1)
    gains, table = _gains(method, learner, state)
    clients = clients.join(gains).reindex(range(federation.population))

    number, count = pd.Series(state["chosen"]).value_counts().reset_index().iloc[0]
    recipe = learner.recipes.iloc[number].to_dict()
    proposal = int(recipe.pop("proposal"))
    recipe["proposal"] = method.proposals()[proposal] if proposal >= 0 else None
    shrinks = "alone" in state
    return Report(
        result={
            "targets": len(targets),
            "most_chosen": None if shrinks else recipe | {"targets": count},
            "shrinkage": {"alone": float(state["alone"])} if shrinks else None,
            "median_effective_rows": float(clients["effective_rows"].median()),
            "against": table.set_index("model").to_dict("index") if len(table) else None,
            "seconds": dict(zip(("validation", "weights"), state["seconds"].tolist(), strict=True)),
        },
        clients=clients.to_dict("series"),
        files={"weights.csv": _long_form(method, weights, direct, pooled)},
        shown={"The personal models against the two baselines": table} if len(table) else {},
    )


def _gains(
    method: PersonalSettings, learner: Learner, state: Arrays
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """On test rows: each target's gain over its local and the global model, and the totals."""
    federation = method.federation
    tested = np.intersect1d(method.target_ids, federation.scorable("test"))
    if not len(tested):
        return pd.DataFrame(), pd.DataFrame()
    shared, alone, personal = learner.models(state)
    score = federation.model.metric
    sign = 1 if score == "accuracy" else -1
    gains, lines, ours = pd.DataFrame(index=tested), [], None
    for name, own in (("personal", personal), ("local", alone), ("global", shared)):
        request = federation.about_model(
            "score", method.with_own(shared, own), part="test", detailed=False
        )
        reply = federation.poll(request, tested)
        if not len(reply.clients):
            return pd.DataFrame(), pd.DataFrame()
        values = pd.Series(reply[score] / reply["rows"], reply.clients)
        line: dict[str, Any] = {
            "model": name,
            f"test_{score}": reply[score].sum() / reply["rows"].sum(),
        }
        if ours is None:
            ours = values
        else:
            gain = gains[f"gain_over_{name}"] = (sign * (ours - values)).dropna()
            line |= {
                "share_that_gain": (gain > 1e-9).mean(),
                "share_that_lose": (gain < -1e-9).mean(),
            }
        lines.append(line)
    return gains, pd.DataFrame(lines)


def _long_form(
    method: PersonalSettings, weights: np.ndarray, direct: np.ndarray, pooled: np.ndarray
) -> pd.DataFrame:
    sources = np.append(method.federation.names[: method.federation.population], "")
    if np.count_nonzero(weights) > MOST_PAIRS:
        weights = np.column_stack([direct, pooled])
    rows, columns = np.nonzero(weights)
    names = {"target": sources[method.target_ids[rows]], "source": sources[columns]}
    return pd.DataFrame(names | {"weight": weights[rows, columns]})
