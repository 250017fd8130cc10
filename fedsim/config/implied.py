"""The defaults that follow from a formula, from a method, and from a network."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from fedsim.base.errors import InputError
from fedsim.base.settings import locate
from fedsim.config.options import BUILT_IN, group_keys, is_inference
from fedsim.data.files import is_many
from fedsim.data.formula.terms import ANY_CLIENT, Formula, parse

# -- The strategies that can fit a formula.

REGRESSIONS = ("glm", "mixed", "cox")
# Each special part, in words.
PARTS = {
    "no intercept": "a model with no intercept",
    "offset": "offset()",
    "random": "random terms",
    "Surv": "Surv()",
    "entry": "late entry",
    "strata": "strata()",
    "cbind": "cbind()",
    "weights": "data.weights",
    "person": "data.person",
}
LORA = "fedsim.models.text.Lora"
SHALLOW = {f"fedsim.models.zoo.{name}" for name in ("Linear", "NonconvexLogistic", "Quadratic")}


def refuse_unfit(parts: list[str], name: str, fitted: Collection[str], is_private: bool) -> None:
    unfit = next((PARTS[part] for part in parts if part not in fitted), None)
    if unfit is None:
        return
    fix = "Leave that out" if unfit.startswith("data.") else "Change data.formula"
    able = next((each for each in REGRESSIONS if set(parts) <= _parts_fitted_by(each)), None)
    if able == name and is_private:
        fix += ", or do without privacy"
    elif able not in (None, name):
        fix += f", or use strategy={able}"
        fix += " without privacy" if is_private and parts != ["no intercept"] else ""
    raise InputError(f"strategy={name} can't fit {unfit}. {fix}.")


def _parts_fitted_by(name: str) -> set[str]:
    target = group_keys(BUILT_IN / "strategy" / f"{name}.yaml")["_target_"]
    return set(locate(target, "strategy").declaration.formula_parts)


def method_for(formula: Formula) -> str:
    if formula.time or formula.is_stratified:
        return "cox"
    return "mixed" if formula.random else "glm"


# -- Filling in the defaults.

AUTO = "auto"
CHOICES = {"strategy", "strategy._target_", "strategy.client"}  # each of them chooses a method


def fill_in(config: DictConfig, given: Collection[str]) -> None:
    """Sets the keys that aren't `given` by a word, an experiment or a file of the user's."""
    data, strategy = config.get("data"), config.get("strategy")
    if not (isinstance(data, DictConfig) and isinstance(strategy, DictConfig)):
        return
    _suit_clip21(config, given)
    _suit_lora(config, given)
    _refuse_search(strategy, given)
    if strategy.get("name") == "fedbuff" and "_target_" not in (config.get("clock") or {}):
        keys = group_keys(BUILT_IN / "clock" / "simulated.yaml") | dict(config.get("clock") or {})
        OmegaConf.update(config, "clock", keys, force_add=True)
    values: dict[str, Any] = {}
    text = OmegaConf.select(data, "formula")
    if formula := parse(text) if isinstance(text, str) else None:
        _choose_method(config, formula, given)
        values = {"target": formula.target, "features": None, "missing": "drop"}
        if (group := formula.group or _stratum_of_sites(config, formula)) not in (None, ANY_CLIENT):
            values["client"] = group
        if config.strategy.get("name") == "km":  # numbers name its groups too
            values["categorical"] = formula.plain
    elif not is_inference(config.strategy):
        return
    elif needs_complete_rows(config):
        values["missing"] = "drop"
    if config.strategy.get("family") in ("ordinal", "multinomial") and "task" in data:
        values["task"] = "classification"
    if "test_fraction" in data and "data.split" not in given:  # a split needs rows to hold out
        values["test_fraction"] = 0
    for key, value in values.items():
        if f"data.{key}" not in given:
            OmegaConf.update(data, key, value, merge=False, force_add=True)


def _stratum_of_sites(config: DictConfig, formula: Formula) -> str | None:
    """Where nothing else says who the clients are, the first column in strata() does."""
    path = OmegaConf.select(config, "data.path")
    has_sites = OmegaConf.select(config, "runtime.cluster") is not None
    if has_sites or (isinstance(path, str) and is_many(Path(path).expanduser())):
        return None
    return next((each.name for each in formula.strata if not each.is_computed), None)


def _suit_clip21(config: DictConfig, given: Collection[str]) -> None:
    """A network's gradients are long. Under privacy, a larger clip would add more noise."""
    model = str(OmegaConf.select(config, "model._target_"))
    is_private = OmegaConf.select(config, "privacy.mechanism") is not None
    if config.strategy.get("name") != "clip21_sgd2m" or is_private or model in SHALLOW:
        return
    # The two suit each other, so a command that sets either keeps the usual value of the other.
    if {"strategy.clip", "strategy.beta"}.isdisjoint(given):
        config.strategy.clip, config.strategy.beta = 1.0, 0.1


def _refuse_search(strategy: DictConfig, given: Collection[str]) -> None:
    for key in ("strategy.blend", "strategy.folds", "strategy.ridge"):
        if key in given and strategy.get("name") == "qagg" and strategy.get("mix") == "models":
            raise InputError(
                f"strategy.mix=models searches for no recipe, so {key} would have no effect. "
                "Leave that out, or use strategy.mix=losses."
            )


def _suit_lora(config: DictConfig, given: Collection[str]) -> None:
    """A table of texts has few clients, so privacy is for its rows."""
    if OmegaConf.select(config, "model._target_") != LORA or "form" not in config.data:
        return
    values: dict[str, Any] = {"data.form": "tokens"}
    if OmegaConf.select(config, "privacy.mechanism") is not None and CHOICES.isdisjoint(given):
        _swap_method(config, "dp_sgd", given)
    if config.strategy.get("name") == "dp_sgd":
        values |= {"rounds": 50, "evaluate_every": 0, "strategy.lr": 0.1, "strategy.momentum": 0.9}
    for key, value in values.items():
        if key not in given:
            OmegaConf.update(config, key, value)


def _swap_method(config: DictConfig, name: str, given: Collection[str]) -> None:
    """It keeps the keys that were given."""
    block: Any = OmegaConf.to_container(config.strategy)
    own = {key: value for key, value in block.items() if f"strategy.{key}" in given}
    config.strategy = group_keys(BUILT_IN / "strategy" / f"{name}.yaml") | own


def _choose_method(config: DictConfig, formula: Formula, given: Collection[str]) -> None:
    block: Any = OmegaConf.to_container(config.strategy)
    if block.get("name") == AUTO:
        _swap_method(config, method_for(formula), [f"strategy.{k}" for k in block if k != "name"])
    elif CHOICES.isdisjoint(given):
        _swap_method(config, method_for(formula), given)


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
