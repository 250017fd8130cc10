"""From a config tree to a checked Config."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fedsim.aggregation.updates import UpdateSteps
from fedsim.base import given
from fedsim.base.errors import InputError, listed
from fedsim.base.renames import current
from fedsim.base.settings import allow_imports, arguments, build, locate, unknown_key
from fedsim.config import catalogue, implied, migrations, options, overrides
from fedsim.config.config import Config, RunSettings, Runtime
from fedsim.data.dataset import site_stratifies
from fedsim.data.partition import Iid, Natural
from fedsim.data.tables.reader import Csv
from fedsim.method.adapter import FlowerAdapter
from fedsim.method.client import Client
from fedsim.method.declaration import Declaration, is_built_in
from fedsim.method.strategy import Strategy
from fedsim.models.settings import ModelSettings
from fedsim.privacy.settings import UPDATE, Privacy
from fedsim.training.settings import Local, local_settings

# -- Whether a private run is a release or a rehearsal, and the settings that a release refuses.

REHEARSE = (
    "To measure the cost of privacy, with no guarantee, simulate with privacy.noise_source=seed."
)


def _decide_noise(tree: dict[str, Any], runtime: Runtime, is_measuring: bool) -> None:
    """Puts what `privacy.noise_source=auto` stands for in its place."""
    source = tree["privacy"].get("noise_source") if "mechanism" in tree["privacy"] else None
    if source == "seed" and runtime.deployed:
        raise InputError(
            "Sites take no noise from a seed. Leave privacy.noise_source out, or rehearse with "
            "runtime=local."
        )
    if source == "auto":
        reader = locate(tree["data"].get("_target_"), "data._target_")
        has_no_secret = is_measuring or getattr(reader, "is_published", False)
        source = "seed" if has_no_secret and not runtime.deployed else "entropy"
        tree["privacy"] = tree["privacy"] | {"noise_source": source}


def _refuse_uncovered(config: Config, scores_in_rounds: bool) -> None:
    """With these settings, the rows would show in a release by a way that has no noise."""
    if scores_in_rounds:
        raise InputError(
            "A private release is scored once, with noise, at its end. Leave evaluate_every out. "
            + REHEARSE
        )
    if config.data.is_published:
        return
    if not isinstance(config.partition, Natural | Iid):
        raise InputError(
            "This partition deals the rows by their values, which a private release can't cover. "
            f"Use the data's own clients, or partition=iid. {REHEARSE}"
        )
    if config.data.time_column is not None and config.strategy.unit == "example":
        raise InputError(
            f"With data.split={config.data.split}, one row decides which others train, which a "
            f"release that protects rows can't cover. Use data.split=rows. {REHEARSE}"
        )


# -- Building each group.

GROUPS = ("strategy", "data", "partition", "model", "participation", "privacy", "runtime")


def load_config(words: Sequence[str], is_measuring: bool = False) -> Config:
    return check(overrides.with_stated_groups(overrides.compose(words), words), is_measuring)


def check(tree: dict[str, Any], is_measuring: bool = False) -> Config:
    """A run that `is_measuring` is one of many, so by default it only rehearses any privacy."""
    tree = {"workdir": str(Path.cwd())} | tree
    tree.pop("compare", None)  # an experiment's words for `fedsim compare`
    known = [*GROUPS, *options.OPTIONAL_GROUPS, *RunSettings.__annotations__, "experiment"]
    for key in tree:
        if key not in known:
            raise InputError(unknown_key("", key, known))
    for key in GROUPS:
        if not isinstance(tree.get(key), dict):
            raise InputError(f"No {key} is chosen. `fedsim list` shows the options.")
    implied.refuse_undecided(tree["strategy"])
    allow_imports(str(tree["workdir"]))

    runtime = build("runtime", tree["runtime"])
    runtime.adapt(tree)
    _decide_noise(tree, runtime, is_measuring)
    privacy = _privacy(tree["privacy"])
    name, strategy, make_client = _method(tree["strategy"], privacy)
    if privacy is not None and make_client().declaration.steps_after_noise:
        privacy = _with_local_trust(privacy, name)
        tree["privacy"] = tree["privacy"] | {"trust": privacy.trust}
    chosen_every = tree["evaluate_every"]
    if tree["rounds"] is None:
        tree["rounds"] = strategy.default_rounds
    if tree["evaluate_every"] is None and isinstance(tree["rounds"], int):
        tree["evaluate_every"] = max(1, tree["rounds"] // 20)
    top = {key: tree[key] for key in RunSettings.__annotations__ if key in tree}
    top = arguments("", top, RunSettings)[0]
    if top.get("init") is not None:
        tree["init"] = str(top["init"])
    data = build("data", tree["data"])
    if isinstance(data, Csv) and data.path is None:
        data.frame = given.present_data()
    if tree["model"].get("_target_") == given.MODULE or tree["data"].get("factory") == given.DATA:
        runtime.check_given_objects()
    implied.refuse_unfit(data.parts, name, strategy.declaration.formula_parts, privacy is not None)
    if privacy is not None and type(strategy).private_form is Strategy.private_form:
        raise no_private_form(name)  # before the user is asked for the columns' bounds
    paths = {key: str(value) for key, value in vars(data).items() if isinstance(value, Path)}
    tree["data"] = tree["data"] | paths
    tree["model"] = _model(tree, strategy)
    config = Config(
        **top,
        strategy_name=name,
        strategy=strategy,
        make_client=make_client,
        data=data,
        partition=build("partition", tree["partition"]),
        model=ModelSettings.check(tree["model"]),
        participation=build("participation", tree["participation"]),
        privacy=privacy,
        runtime=runtime,
        tree=tree,
        unlisted_levels=getattr(data, "missing", None),
        is_measuring=is_measuring,
    )
    config.must_cover = config.is_release
    is_covered = config.is_release or config.score_share
    config.stratifies = site_stratifies(strategy.unit if is_covered else None)
    migrations.restore_defaults(config)
    if config.must_cover:
        _refuse_uncovered(config, scores_in_rounds=bool(chosen_every))
    if config.is_release:
        config.evaluate_every = tree["evaluate_every"] = 0
    _add_optional_groups(config)
    return config


def targets(block: Any, group: object = None) -> Iterator[str]:
    """All the classes and functions that a config names, in its lists too."""
    entries = enumerate(block) if isinstance(block, list) else ()
    for key, value in block.items() if isinstance(block, dict) else entries:
        is_stock = group == "strategy" and key == "stock"  # a column may have that name too
        if key == "_target_" or (is_stock and "." in str(value)):
            yield str(value)
        yield from targets(value, group or key)


def _model(tree: dict[str, Any], strategy: Strategy) -> dict[str, Any]:
    """The model's block, with the values that other groups decide."""
    block = dict(tree["model"])
    if block.get("norm") == "auto":  # in any model: a batch's statistics would mix its rows
        by_row = "mechanism" in tree["privacy"] or strategy.unit == "example"
        block["norm"] = "group" if by_row else "batch"
    from_data = options.from_data(current(str(block.get("_target_"))))
    return block | {key: tree["data"].get(key) for key in from_data}


def _privacy(block: dict[str, Any]) -> Privacy | None:
    if "mechanism" not in block and len(block) > 1:
        raise InputError("The privacy settings need a mechanism. Add privacy=bisr or gaussian.")
    return build("privacy", block)


def no_private_form(name: str) -> InputError:
    return InputError(
        f"strategy={name} has no private form. Use fedavg, fedavgm, fedadam, dp_sgd, "
        "clip_sgd, clip21_sgd2m or glm, or privacy=none. For a model of each client's own, "
        "use private EM: strategy=fedem strategy.components=3."
    )


def _with_local_trust(privacy: Privacy, name: str) -> Privacy:
    """For clients that work on their own noisy sums. It gives all that central trust would."""
    if privacy.trust == "distributed":
        raise InputError(
            f"strategy={name} clips each client's gradient after its noise, so shares of the noise "
            "wouldn't add up, and each client must add it all. Use privacy.trust=local, or "
            "strategy=dp_sgd."
        )
    return replace(privacy, trust="local")


def _method(
    block: dict[str, Any], privacy: Privacy | None
) -> tuple[str, Strategy, Callable[[], Client]]:
    """The two halves of a method. Each takes the keys of the block that it declares."""
    server = _subclass(block, "strategy._target_", Strategy)
    client = _subclass(block.get("client"), "strategy.client._target_", Client)
    if privacy is not None:
        server, client = _private_halves(server, client, privacy.unit)
    settings = {key: value for key, value in block.items() if key not in ("name", "client")}
    # A user's halves may take the place of those that the option's file was written for.
    declares = any("local" in inspect.signature(half).parameters for half in (server, client))
    local = settings.get("local")
    if not declares and isinstance(local, dict) and local.items() <= Local().model_dump().items():
        del settings["local"]
    name = str(block.get("name", server.__name__))
    _refuse_other_methods_keys(name, settings, server, client)
    for_server, for_client = arguments("strategy", settings, server, client)
    for base, keys in ((Strategy, for_server), (Client, for_client)):
        if clashes := keys.keys() & {*dir(base), *base.__annotations__}:
            key = clashes.pop()
            raise InputError(f"strategy.{key} would hide {base.__name__}.{key}. Rename that field.")
    if server.unit != client.unit:
        raise InputError(f"{server.__name__} and {client.__name__} differ in their `unit`.")
    strategy, make_client = server(**for_server), partial(client, **for_client)
    has_local = isinstance(for_client.get("local"), Local)
    if has_local and local_settings(make_client()).schedule in ("cosine", "linear"):
        strategy.extendable = False
    return name, strategy, make_client


def _refuse_other_methods_keys(name: str, settings: dict[str, Any], *halves: type) -> None:
    """Such a key is no slip of the pen, so the nearest spelling would mislead."""
    declared = [each for half in halves for each in inspect.signature(half).parameters.values()]
    if any(each.kind is each.VAR_KEYWORD for each in declared):
        return
    for key in sorted(settings.keys() - {"_target_", *(each.name for each in declared)}):
        owners = ["glm"] if key == "likelihood" else catalogue.options_with("strategy", key)
        if owners and name not in owners:
            raise InputError(
                f"There is no setting strategy.{key} in strategy={name}. Leave it out, or use a "
                f"method that has it: {listed(owners, 20)}."
            )


def _private_halves(server: Any, client: Any, unit: str) -> tuple[Any, Any]:
    """Some built-in methods have other halves under privacy, for `any` unit or for one.

    A subclass of either half is the user's own method, and is never replaced.
    """
    declared = server.declaration  # a property, where it depends on the settings
    halves = declared.private_halves if isinstance(declared, Declaration) else {}
    names = halves.get(unit, halves.get("any"))
    if names is None or not (is_built_in(server) and is_built_in(client)):
        return server, client
    return locate(names[0], "strategy"), locate(names[1], "strategy.client")


def _subclass(block: object, key: str, base: type) -> Any:
    found = locate(block.get("_target_") if isinstance(block, dict) else None, key)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(
            f"{key} must name a subclass of fedsim.{base.__name__}. "
            "To run one of Flower's own strategies, use strategy=flower strategy.stock=NAME."
        )
    return found


# -- The groups that a config may leave out: rules, attacks, compression and the clock.


def _add_optional_groups(config: Config) -> None:
    """Builds them, and refuses any that couldn't take effect, or hold, in this run."""
    built = {group: _built(group, config.tree.get(group)) for group in options.OPTIONAL_GROUPS}
    if not any(built.values()):
        return
    client = config.make_client()
    config.speeds = built["clock"]
    config.update_steps = UpdateSteps(
        names=client.declaration.updates or (() if is_built_in(client) else (UPDATE,)),
        attack=built["attack"],
        compression=built["compression"],
        rule=built["aggregate"],
    )
    for group in filter(built.get, built):
        if obstacle := _obstacle(group, config):
            raise InputError(f"This run can't have {group}=, as {obstacle}")


def _built(group: str, block: Any) -> Any:
    if block is None:
        return None
    if not isinstance(block, dict) or "_target_" not in block:
        names = ", ".join(options.option_files()[group])
        raise InputError(f"The keys of {group} need an option. Add {group}= with one of {names}.")
    return build(group, block)


def _obstacle(group: str, config: Config) -> str | None:
    strategy, name = config.strategy, config.strategy_name
    if isinstance(strategy, FlowerAdapter):
        return f"strategy={name} reads each client's reply itself. Use strategy=fedavg."
    if group == "clock":
        return _obstacle_to_clock(config)
    if strategy.unit != "client" or not config.update_steps.names:
        return f"the clients of strategy={name} send no update of their own. Use strategy=fedavg."
    if group == "attack":
        return "sites run no attacks. Use runtime=local." if config.runtime.deployed else None
    if config.privacy is not None:
        return "privacy lets the server see only a noisy sum, and no client's update. Drop one."
    if config.runtime.masks_sums():
        return "secure sums hide each client's update. Drop it, or add runtime.secure=false."
    return None


def _obstacle_to_clock(config: Config) -> str | None:
    if config.is_release or config.runtime.masks_sums():
        return "it would show the clients' sizes. Drop it, or simulate with no secret noise."
    if config.strategy.unit != "client" or config.strategy.needs_every_client:
        return (
            f"the clients of strategy={config.strategy_name} take no turns of their own. "
            "Use strategy=fedavg."
        )
    return None
