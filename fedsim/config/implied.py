"""The defaults that follow from a formula, and from a method of inference."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from omegaconf import DictConfig, OmegaConf

from fedsim.base.errors import InputError
from fedsim.config.options import BUILT_IN, group_keys, is_inference
from fedsim.data.formula.terms import ANY_CLIENT, Formula, parse

# -- `data.formula` as a word of a command, and the strategies that can fit it.

UNQUOTED = re.compile(r"(\+*data\.formula)=(?!null$|[\"'])(.*)", re.DOTALL)
# Each special part in words, with a strategy that fits it.
PARTS = {
    "no intercept": ("a model with no intercept", "glm"),
    "offset": ("offset()", "glm"),
    "random": ("random terms", "mixed"),
    "Surv": ("Surv()", "cox"),
    "strata": ("strata()", "cox"),
}


def refuse_unfit(formula: Formula | None, name: str, fitted: Collection[str]) -> None:
    for part in formula.parts if formula else ():
        if part not in fitted:
            words, other = PARTS[part]
            raise InputError(
                f"strategy={name} can't fit {words}. Change data.formula, or use strategy={other}."
            )


def method_for(formula: Formula) -> str:
    needed = {PARTS[part][1] for part in formula.parts}
    return next((name for name in ("cox", "mixed") if name in needed), "glm")


# -- Filling in the defaults.

AUTO = "auto"
CHOICES = {"strategy", "strategy._target_", "strategy.client"}  # each of them chooses a method


def fill_in(config: DictConfig, given: Collection[str]) -> None:
    """Sets the keys that aren't `given` by a word, an experiment or a file of the user's."""
    data, strategy = config.get("data"), config.get("strategy")
    if not (isinstance(data, DictConfig) and isinstance(strategy, DictConfig)):
        return
    values: dict[str, Any] = {}
    text = OmegaConf.select(data, "formula")
    if formula := parse(text) if isinstance(text, str) else None:
        _choose_method(config, formula, given)
        values = {"target": formula.target, "features": None, "missing": "drop"}
        if formula.group not in (None, ANY_CLIENT):
            values["client"] = formula.group
    elif not is_inference(config.strategy):
        return
    elif needs_complete_rows(config):
        values["missing"] = "drop"
    if "test_fraction" in data and "data.split" not in given:  # a split needs rows to hold out
        values["test_fraction"] = 0
    for key, value in values.items():
        if f"data.{key}" not in given:
            OmegaConf.update(data, key, value, merge=False, force_add=True)


def _choose_method(config: DictConfig, formula: Formula, given: Collection[str]) -> None:
    block: Any = OmegaConf.to_container(config.strategy)
    if block.get("name") == AUTO:
        own = {key: value for key, value in block.items() if key != "name"}
    elif CHOICES.isdisjoint(given):  # the block is that of a default
        own = {key: value for key, value in block.items() if f"strategy.{key}" in given}
    else:
        return
    file = BUILT_IN / "strategy" / f"{method_for(formula)}.yaml"
    config.strategy = group_keys(file) | own


def refuse_undecided(strategy: Mapping[str, Any]) -> None:
    if strategy.get("name") == AUTO and "_target_" not in strategy:
        raise InputError(
            "strategy=auto picks the method by data.formula, and there is none. Add one, as in "
            "'data.formula=y ~ age + sex', or name a method, as in strategy=glm. "
            "`fedsim compare` with no strategy tries those that suit the data."
        )


def refuse_imputing(tree: Mapping[str, Any]) -> None:
    """Only for a new run: a stored one goes on as it began."""
    if tree["data"].get("missing") == "impute" and needs_complete_rows(tree):
        raise InputError(
            f"strategy={tree['strategy'].get('name')} can't take data.missing=impute, as its "
            "standard errors would count the filled cells as observed. Use data.missing=drop, "
            "leave the incomplete columns out, or fill in the file yourself."
        )


def needs_complete_rows(tree: Mapping[Any, Any]) -> bool:
    """A private fit skips incomplete rows itself, and under `impute` their number stays secret."""
    is_private = isinstance(tree.get("privacy"), Mapping) and "mechanism" in tree["privacy"]
    has_cells = "features" in tree["data"]
    return has_cells and not is_private and is_inference(tree["strategy"])
