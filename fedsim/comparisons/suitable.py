"""The methods that suit the data, where none are named."""

import json
from dataclasses import replace
from typing import Any

from fedsim.base import console
from fedsim.base.errors import InputError
from fedsim.comparisons import folds
from fedsim.comparisons.design import Choices, Design, config_of
from fedsim.config import implied, overrides
from fedsim.config.config import Config
from fedsim.config.options import OPTIONAL_GROUPS, Problem, declared_strategies
from fedsim.config.overrides import Settings, as_words
from fedsim.engine.connecting import connect
from fedsim.method.federation import Federation
from fedsim.method.strategy import Strategy
from fedsim.site.allowed import TRY_GLM


def with_suitable_methods(design: Design) -> Design:
    settings = design.fixed() | next(design.cases()) | {"seed": design.seeds[0]}
    # These depend on the method or the mechanism, and don't bear on which methods suit the data.
    others = ("strategy.", "privacy") + (() if "participation" in settings else ("participation.",))
    settings = {k: v for k, v in settings.items() if not k.startswith(others)}
    config, federation = _opened(settings)
    given = design.shared.keys() | overrides.set_in_own_files(as_words(design.fixed())).keys()
    private = config.privacy is not None
    if "privacy" in design.shared:
        private = design.shared["privacy"] != ["none"]
    methods = {}
    candidates = _candidates(_problems(federation, private))
    if config.data.parsed_formula and not private:
        candidates.setdefault(implied.method_for(config.data.parsed_formula), {})
    for name, choices in candidates.items():
        try:
            own = config_of(settings | {"strategy": name})
        except InputError as error:
            if settings.keys().isdisjoint(OPTIONAL_GROUPS):
                raise
            console.say(f"Left out {name}: {error}")
            continue
        strategy = own.strategy
        if federation.deployed and _moves_rows(strategy, federation):
            continue
        strategy.federation = federation
        try:
            if not (private or federation.methods is None or name in federation.methods):
                raise InputError("a site doesn't allow it.")
            strategy.check()
            implied.refuse_imputing(own.tree)
            if federation.imputed and implied.needs_complete_rows(own.tree):
                raise InputError(
                    "it needs complete rows. To compare on those, add data.missing=drop."
                )
        except InputError as error:
            console.say(f"Left out {name}: {error}")
            continue
        free = {key: values for key, values in choices.items() if key not in given}
        methods[name] = {"strategy": [name]} | free
    return replace(design, methods=methods)


def _opened(settings: Settings, method: str | None = None) -> tuple[Config, Federation]:
    config = config_of(folds.openable(settings | {"strategy": method or _most_general()}))
    try:
        with config.runtime.session():
            return config, connect(config)
    except InputError as error:
        if method is None and TRY_GLM in str(error):
            return _opened(settings, "glm")
        raise


def _most_general() -> str:
    """The data can be opened only under some strategy, so take one that accepts any."""
    built_in = declared_strategies(own=False)
    return max(built_in, key=lambda name: len(built_in[name].suits))


def _problems(federation: Federation, private: bool) -> list[Problem]:
    """The kinds that this problem is of, with the narrowest first."""
    if private:
        return ["private"]
    if federation.least_squares:
        return ["least_squares"]
    if federation.linear and federation.schema.outputs == 1:
        return ["two_classes", "trained"]
    return ["trained"]


def _candidates(problems: list[Problem]) -> dict[str, Choices]:
    found = {}
    for name, about in declared_strategies().items():
        if grids := [about.suits[problem] for problem in problems if problem in about.suits]:
            found[name] = {f"strategy.{key}": _typed(values) for key, values in grids[0].items()}
    return found


def _typed(values: Any) -> list[str]:
    several = values if isinstance(values, list) else [values]
    return [value if isinstance(value, str) else json.dumps(value) for value in several]


def _moves_rows(strategy: Strategy, federation: Federation) -> bool:
    """Whether it wants other nodes than the sites. A lone site would hide that."""
    sites = max(2, len(federation.bounds) - 1)
    return strategy.nodes(sites, federation.population) != sites
