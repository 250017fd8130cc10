"""All that is known of what earlier releases stored.

A stored config is never rewritten, as sites hash it. Its `edition` says under which defaults the
run began, so that it can go on under them. Version 0.2 and those before it stored none.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError
from fedsim.config.config import Config
from fedsim.data.schema import Schema
from fedsim.data.spelling import is_among, look_up
from fedsim.data.tables.column import level
from fedsim.data.tables.reader import TableReader
from fedsim.data.tables.settings import TableColumns
from fedsim.stats.fit import Fit
from fedsim.stats.moments import rank


def restore_defaults(config: Config) -> None:
    """Those that decide which rows a run has, and how they are encoded."""
    if config.edition > 1:
        return
    config.unlisted_levels = "impute"
    if isinstance(config.data, TableColumns):
        config.data.level_order = "sorted"
    if isinstance(config.data, TableReader):
        formula = config.data.parsed_formula
        if formula is not None and formula.response.is_computed and not formula.time:
            config.data.task = "regression"
    if (privacy := config.privacy) is not None:
        if privacy.score_share == "auto" and not config.data.has_bounds:
            config.privacy = replace(privacy, score_share=0)
        config.must_cover = False
        config.stratifies |= not config.score_share


def restore_reading(config: Config) -> None:
    """Only in a resume, and never at a site, whose reading no config may change."""
    if config.edition == 1 and isinstance(config.data, TableColumns):
        config.data.keeps_placeholders = True


def reading_advice(config: Config) -> str:
    """For a resume that doesn't find the rows that it began with."""
    if config.edition > 1 or not isinstance(config.data, TableReader):
        return ""
    return (
        " An earlier release began this run, and took durations and numbers with units as "
        "categories. If the files are unchanged, finish it with that release."
    )


def imputed_unlisted(tree: dict[str, Any]) -> bool:
    """Whether the run filled in levels that data.public lacks, whatever data.missing said."""
    return "edition" not in tree and bool(tree["data"].get("public"))


def not_covered(config: Config) -> list[str]:
    """What a release may have given away before it was resumed."""
    if config.edition > 1:
        return []
    return ["any scores that an earlier version of fedsim has logged"]


def with_sizes(components: list[dict[str, Any]], clients: pd.DataFrame) -> list[dict[str, Any]]:
    """Version 0.1 didn't count the clients of EM's components in its summary."""
    return [
        {"clients": (clients["component"] == number).sum()} | each
        for number, each in enumerate(components, 1)
    ]


def current_state(state: Arrays, schema: Schema, config: Config) -> Arrays:
    """A checkpoint's state of the server, in today's form."""
    refuse_miscoded(state, schema, config.tree["strategy"])
    _refuse_renamed_clients(schema, config)
    return _newton_state(_search_state(state), config.tree["strategy"])


def _search_state(state: Arrays) -> Arrays:
    """Version 0.1 gave EM's search only `pooled`, `directions`, `counters` and two sets of fits."""
    if "champions.theta" not in state or "null" in state:
        return state
    steps = {
        f"{fits}.step": np.zeros_like(state[f"{fits}.theta"]) for fits in ("running", "champions")
    }
    state, gram = steps | state, state["pooled"][:-1, :-1]
    collapsed = state["champions.collapsed"].any(axis=1)
    set_aside = {
        key.replace("champions.", "set_aside."): values[collapsed]
        for key, values in state.items()
        if key.startswith("champions.")
    }
    later = {
        "null": np.linalg.eigh(gram).eigenvectors[:, : len(gram) - rank(gram)],
        "careful": np.array(False),
        "records": np.full(state["counters"].shape[1], np.inf),
    }
    return set_aside | later | state


def refuse_miscoded(state: Arrays, schema: Schema, strategy: dict[str, object]) -> None:
    """Version 0.2 gave some formulas too few columns, so their fits can't go on."""
    if strategy.get("name") == "mixed" and "to_u" in state:
        inputs = len(state["to_u"]) - 2
    elif strategy.get("name") == "glm" and "point" in state and not schema.has_intercept:
        inputs = len(state["point"]) - 1
    else:
        return
    if inputs != schema.inputs:
        raise InputError(
            "An earlier release began this run, and left a column out of its formula's model. "
            "Start a new run, which fits the model that the formula asks for."
        )


def _refuse_renamed_clients(schema: Schema, config: Config) -> None:
    """Version 0.2 took the public level 007 for 7, which that client's rows then didn't have."""
    data = config.data
    if config.edition > 1 or not (isinstance(data, TableColumns) and data.client and data.public):
        return
    names = look_up(schema.columns, data.client) or ()
    if not is_among(data.client, data.as_written) and any(level(name) != name for name in names):
        raise InputError(
            f"An earlier release began this run, and didn't match data.public.{data.client} to "
            "the clients' ids. Start a new run, which does."
        )


def _newton_state(state: Arrays, strategy: dict[str, Any]) -> Arrays:
    """Version 0.2 gave Cox's model a state of its own."""
    if not (str(strategy.get("_target_")).endswith(".cox.Cox") and "slopes" in state):
        return state
    kept = {"step": state["step"], "done": state["done"]}
    return kept | {"point": state["slopes"], "deviance": np.array(-2 * state["log_likelihood"])}


def with_intervals(table: pd.DataFrame, result: dict[str, Any]) -> pd.DataFrame:
    """A coefficients.csv from before 0.2 gets them from the distribution of its p-values."""
    if {"low", "high"} <= {*table}:
        return table
    degrees = None if "odds_ratio" in table else result.get("degrees_of_freedom")
    fit = Fit(table["term"], table["estimate"], None, degrees, variances=table["std_error"] ** 2)
    return table.join(fit.table[["low", "high"]])
