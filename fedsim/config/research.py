"""The groups that a config may leave out: rules, attacks, compression and the clock."""

from typing import Any

from fedsim.aggregation.updates import UpdateSteps
from fedsim.base.errors import InputError
from fedsim.base.settings import build
from fedsim.config.config import Config
from fedsim.config.options import OPTIONAL_GROUPS, option_files
from fedsim.method.adapter import FlowerAdapter
from fedsim.method.declaration import is_built_in
from fedsim.privacy.settings import UPDATE


def add_to(config: Config) -> None:
    """Builds them, and refuses any that couldn't take effect, or hold, in this run."""
    built = {group: _built(group, config.tree.get(group)) for group in OPTIONAL_GROUPS}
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
        names = ", ".join(option_files()[group])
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
