"""The plan in the run folder: a resumed run keeps the plan that it began with."""

import json
from dataclasses import asdict
from typing import Any

from fedsim import files
from fedsim.config import Config
from fedsim.errors import InputError
from fedsim.folder import RunFolder
from fedsim.privacy.plan import Plan

FREE_KEYS = ("device", "out", "workdir", "evaluate_every")
PATIENCE_KEYS = ("deadline", "min_nodes", "wait")  # of a cluster


def store_plan(plan: Plan, config: Config, folder: RunFolder) -> None:
    stored = {"format": files.FORMAT, "plan": asdict(plan), "config": _bound_keys(config)}
    files.write_text(folder.plan, json.dumps(stored))


def stored_plan(config: Config, folder: RunFolder) -> Plan | None:
    """The plan that the run began with. It is never made afresh once anything was released."""
    if not folder.plan.exists():
        if config.privacy is not None and folder.metrics.exists():
            raise InputError(
                f"{folder.plan} is missing, so what this run has spent is unknown. It can't go on."
            )
        return None
    try:
        stored = json.loads(folder.plan.read_text(encoding="utf-8"))
    except ValueError:
        stored = None
    files.check_format(stored, folder.plan)
    plan, now = Plan(**stored["plan"]), _bound_keys(config)
    if config.rounds != plan.rounds:
        raise InputError(
            f"This run's privacy budget was planned for {plan.rounds} rounds, so it can't be "
            "extended. A new run on the same data would spend a new budget."
        )
    if changed := [key for key in stored["config"] if stored["config"][key] != now.get(key)]:
        raise InputError(
            f"`{changed[0]}` in {folder.config} differs from what the privacy plan was made for. "
            "Change it back."
        )
    return plan


def _bound_keys(config: Config) -> dict[str, Any]:
    bound = {key: value for key, value in config.tree.items() if key not in FREE_KEYS}
    bound["runtime"] = {k: v for k, v in bound["runtime"].items() if k not in PATIENCE_KEYS}
    bound["data"] = {k: v for k, v in bound["data"].items() if k not in FREE_KEYS}
    return json.loads(json.dumps(bound))
