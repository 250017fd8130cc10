"""What the server refuses of a secure run, before any site is asked."""

from fedsim.base.errors import InputError
from fedsim.cluster.roster import FEWEST_SITES
from fedsim.config.config import Config


def check_run(config: Config) -> None:
    pass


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
