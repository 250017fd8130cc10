"""Before round 1: the settings for training must take effect, and the user is told the path."""

import re
from collections.abc import Iterable

import yaml

from fedsim.base import console
from fedsim.base.errors import InputError, listed
from fedsim.config.catalogue import keys_of
from fedsim.config.config import Config
from fedsim.config.options import BUILT_IN
from fedsim.data import limits
from fedsim.method.declaration import is_built_in
from fedsim.metrics import whole_sets
from fedsim.training.settings import Local, local_settings

# -- A module's scores that depend on the size of the batch, as a contrastive loss does.

SAID = re.compile(r"The module's (\w+) depends on its batch, and is scored on (.+?)\. ")


def _batch_warning(name: str, size: int | None) -> str:
    batches = f"batches of {size:,} rows" if size else "all of a client's rows at once"
    return (
        f"The module's {name} depends on its batch, and is scored on {batches}. Compare it only "
        "between runs with the same batch size."
    )


def require_equal_batches(metric: str, warnings: Iterable[str]) -> None:
    """`warnings` are those of runs that are to be ranked. The smallest batches would win."""
    found = filter(None, map(SAID.match, warnings))
    if len(ways := sorted({each[2] for each in found if metric.endswith(f"_{each[1]}")})) > 1:
        raise InputError(
            f"These runs can't be ranked by {metric}, which depends on the batch, as they take it "
            f"on {listed(ways)}. Give them all one strategy.batch_size, or choose another metric=."
        )


# -- The checks.


def check_training(config: Config) -> None:
    strategy, federation = config.strategy, config.strategy.federation
    _check_room_for_rule(config)
    is_exact = strategy.needs_every_client and not strategy.declaration.trains_linear_models
    if is_exact and federation.linear:
        _refuse_idle_settings(config)
        return
    if config.init is not None:
        console.say(f"Start    the model of {config.init}, with its encoding of the rows")
        if federation.deployed:
            _refuse_start_that_sites_lack(config)
    if not federation.linear:  # or NumPy methods would import torch
        from fedsim.training.trial import choose_path

        _check_own_scores(config)
        network = federation.model.network
        if not (network.has_known_encoder and federation.unit == "example"):  # it has its own path
            console.say(f"Training {choose_path(network, config.is_release)}")


def _check_room_for_rule(config: Config) -> None:
    federation = config.strategy.federation
    if config.update_steps.rule is not None:
        count = config.participation.size(federation.population) * federation.model.size
        fix = "A robust rule holds them all, so lower participation.per_round."
        limits.check_size("A round", count, "numbers in its updates", limits.CELLS, fix)


def _check_own_scores(config: Config) -> None:
    federation = config.strategy.federation
    network = federation.model.network
    if network.summed_metrics:
        whole_sets.check(network)
    if network.mixing.in_loss and federation.unit == "example":
        raise InputError(
            f"strategy={config.strategy_name} takes each row's own gradient, but {network.name}."
            "loss of a batch isn't the mean of its rows' losses. On one row, class weights in a "
            "mean cancel, and a loss across rows has nothing to compare. Return a loss for each "
            "row that depends on that row alone, as F.cross_entropy(outputs, y, weight=weights, "
            "reduction='none') does. Or train on batches, with strategy=fedavg."
        )
    for name in sorted(network.mixing.sized):
        warning = _batch_warning(name, getattr(config.make_client(), "batch_size", None))
        federation.warnings.append(warning)
        console.warn(warning)


def _refuse_idle_settings(config: Config) -> None:
    if not is_built_in(config.strategy):  # it may train all the same
        return
    given = {
        "init": config.init is not None,
        "data.transform": config.data.transform is not None,
        "strategy.local": local_settings(config.make_client()) != Local(),
    }
    if idle := [key for key, is_given in given.items() if is_given]:
        raise InputError(
            f"strategy={config.strategy_name} solves this model exactly, so {listed(idle)} would "
            "have no effect. Leave that out, or train by rounds with model=mlp or strategy=fedavg."
        )


def refuse_idle_keys(config: Config) -> None:
    """Only for a new run by itself: a comparison gives one setting to all its methods."""
    if config.is_measuring:
        return
    privacy = config.privacy
    if privacy is not None and privacy.mechanism == "gaussian" and privacy.bands not in ("auto", 1):
        raise InputError(
            "privacy.bands would have no effect, as privacy=gaussian mixes no rounds. Leave it "
            "out, or use privacy=bisr."
        )
    file = BUILT_IN / "strategy" / f"{config.strategy_name}.yaml"
    if not (is_built_in(config.strategy) and is_built_in(config.make_client()) and file.is_file()):
        return
    idle, everyone = config.strategy.idle_keys(), config.strategy.federation.units
    if "participation" in idle and config.participation.size(everyone) < everyone:
        raise InputError(f"participation would have no effect, as {idle['participation']}")
    block, usual = config.tree["strategy"], keys_of(file)
    for key, reason in idle.items():
        if key in usual and key in block and block[key] != yaml.safe_load(usual[key].default):
            raise InputError(f"strategy.{key} would have no effect, as {reason}")


def _refuse_start_that_sites_lack(config: Config) -> None:
    """Sites build the module afresh, and are sent only its vector."""
    from fedsim.method.gradient_client import GradientClient  # it loads torch

    federation = config.strategy.federation
    fresh = config.model.build(federation.schema, config.seed, "cpu")
    constants = federation.model.constants.items()
    if changed := [name for name, value in constants if (value != fresh.constants[name]).any()]:
        raise InputError(
            f"init={config.init} has its own values of {listed(changed)}, which don't train and so "
            "never reach the sites. Load them in the module's constructor instead."
        )
    if federation.state_bytes and not isinstance(config.make_client(), GradientClient):
        raise InputError(
            f"The clients of strategy={config.strategy_name} keep a state that may start from the "
            "model, and sites don't have that of init. Leave init out, or use strategy=fedavg."
        )
