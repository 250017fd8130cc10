"""The methods that suit the data, where none are named."""

from dataclasses import replace

from fedsim.base import console
from fedsim.base.errors import InputError
from fedsim.compare.design import Choices, Design
from fedsim.config import overrides
from fedsim.config.checking import load_config
from fedsim.config.overrides import as_words
from fedsim.engine.connecting import connect
from fedsim.method.federation import Federation

RATES = {"strategy.lr": ["0.01", "0.03", "0.1", "0.3"]}
CLIPPED = {"strategy.lr": ["0.03", "0.1", "0.3"], "strategy.clip": ["0.03", "0.3", "3"]}


def with_suitable_methods(design: Design) -> Design:
    settings = design.fixed() | next(design.cases()) | {"seed": design.seeds[0]}
    # These depend on the method or the mechanism, and don't bear on which methods suit the data.
    others = ("strategy.", "privacy") + (() if "participation" in settings else ("participation.",))
    settings = {k: v for k, v in settings.items() if not k.startswith(others)}
    config = load_config(as_words(settings | {"strategy": "fedavg"}))
    with config.runtime.session():
        federation = connect(config)
    given = design.shared.keys() | overrides.set_in_own_files(as_words(design.fixed())).keys()
    private = config.privacy is not None
    if "privacy" in design.shared:
        private = design.shared["privacy"] != ["none"]
    methods = {}
    for name, choices in _candidates(federation, private).items():
        strategy = load_config(as_words(settings | {"strategy": name})).strategy
        strategy.federation = federation
        try:
            strategy.check()
        except InputError as error:
            console.say(f"Left out {name}: {error}")
            continue
        free = {key: values for key, values in choices.items() if key not in given}
        methods[name] = {"strategy": [name]} | free
    return replace(design, methods=methods)


def _candidates(federation: Federation, private: bool) -> dict[str, Choices]:
    if private:
        return dict.fromkeys(["fedavg", "clip21_sgd2m", "dp_sgd"], CLIPPED)
    if federation.least_squares:
        exact: dict[str, Choices] = {"local": {}, "pooled": {"strategy.ridge": ["auto"]}}
        methods = exact | {"fedavg": RATES, "fedem": {}, "blend": {}, "qagg": {}}
    else:
        methods = dict.fromkeys(["local", "pooled", "fedavg", "finetune", "qagg"], RATES)
        methods |= {"glm": {}} if federation.linear and federation.schema.outputs == 1 else {}
    return {n: own for n, own in methods.items() if n != "pooled" or not federation.deployed}
