"""Whether a private run is a release or a rehearsal, and the settings that a release refuses."""

from typing import Any

from fedsim.base.errors import InputError
from fedsim.base.settings import locate
from fedsim.config.config import Config, Runtime
from fedsim.data.partition import Iid, Natural

REHEARSE = "To measure the cost of privacy, with no guarantee, simulate with privacy.noise_source=seed."


def decide_noise(tree: dict[str, Any], runtime: Runtime, is_measuring: bool) -> None:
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


def refuse_uncovered(config: Config, scores_in_rounds: bool) -> None:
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
