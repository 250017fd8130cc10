"""What the server refuses of a secure run, before any site is asked."""

from fedsim.base.errors import InputError
from fedsim.cluster.roster import FEWEST_SITES
from fedsim.config.config import Config
from fedsim.data.split import EACH_CLIENT
from fedsim.method.strategy import Strategy
from fedsim.participation import All


def check_run(config: Config) -> None:
    strategy, privacy = config.strategy, config.privacy
    for hook in ("configure_train", "aggregate_train"):
        if getattr(type(strategy), hook) is not getattr(Strategy, hook):
            raise InputError(
                f"strategy={config.strategy_name} reads each site's reply itself, which secure "
                "sums hide. Use a method written with `request` and `update`, such as fedavg."
            )
    if config.participation.dropout:
        raise InputError("A secure sum needs every site. Use participation.dropout=0.")
    if config.data.test_client is not None or config.data.split == EACH_CLIENT:
        raise InputError(
            "Secure sums can't leave a client out, as the sums with it and without it would show "
            "its own. Use data.split=rows."
        )
    asks_everyone = privacy is not None and strategy.unit == "example"
    adds_noise = privacy is not None and privacy.trust != "central"
    if not (isinstance(config.participation, All) or asks_everyone or adds_noise):
        raise InputError(
            "Secure sums over changing clients would show the difference between them. Use "
            "participation=all, or have the sites add noise with privacy.trust=distributed."
        )


def check_sites(sites: list[str], min_nodes: int | None) -> None:
    if len(sites) < FEWEST_SITES:
        raise InputError(
            f"Secure sums need {FEWEST_SITES} sites or more, as each of two could subtract its own "
            "sum from the total. Add a site, or use runtime.secure=false."
        )
    if min_nodes not in (None, len(sites)):
        raise InputError(
            "A secure sum needs every site, as two sums that differ by one site would show that "
            "site's. Leave runtime.min_nodes out."
        )
