"""The plan in the run folder: a resumed run keeps the plan that it began with."""

import json
from typing import Any

from fedsim.base import files
from fedsim.base.errors import InputError
from fedsim.config.config import Config
from fedsim.engine.folder import RunFolder
from fedsim.privacy.plan import Plan

FREE_KEYS = ("device", "out", "workdir", "evaluate_every")
PATIENCE_KEYS = ("deadline", "min_nodes", "wait")  # of a cluster
PATH_KEYS = ("path", "test_path", "client_file")  # the data may move: a fingerprint tells them


def store_plan(plan: Plan, config: Config, folder: RunFolder) -> None:
    stored = {"plan": plan.stored(), "config": _bound_keys(config.tree)}
    marks = {"format": files.FORMAT, "checksum": files.checksum(stored, {})}
    files.write_text(folder.plan, json.dumps(marks | stored))


def stored_plan(config: Config, folder: RunFolder) -> Plan | None:
    """The plan that the run began with. It is never made afresh once anything was released."""
    if not folder.plan.exists():
        if config.privacy is not None and folder.metrics.exists():
            raise InputError(
                f"{folder.plan} is missing, so what this run has spent is unknown. It can't go on."
            )
        return None
    plan, then = _read_plan(folder)
    now = _bound_keys(config.tree)
    if config.rounds > plan.turns.rounds:
        raise InputError(
            f"This run's privacy budget was planned for {plan.turns.rounds} rounds, so it can't be "
            "extended. A new run on the same data would spend a new budget."
        )
    if plan.statistics and folder.finished and config.rounds > folder.read_config()["rounds"]:
        raise InputError(
            "This run's results may hold the last releases of its statistics, so it can't go on "
            "from them. A new run on the same data would spend a new budget."
        )
    if changed := [key for key in then if then[key] != now.get(key)]:
        raise InputError(
            f"`{changed[0]}` in {folder.config} differs from what the privacy plan was made for. "
            "Change it back."
        )
    return plan


def _read_plan(folder: RunFolder) -> tuple[Plan, dict[str, Any]]:
    """With the config that it was made for."""
    damaged = InputError(f"{folder.plan} is damaged. {files.RESTORE}")
    try:
        stored = json.loads(folder.plan.read_text(encoding="utf-8"))
    except ValueError:
        raise damaged from None
    files.check_format(stored, folder.plan)
    expected = stored.pop("checksum", None)  # earlier releases wrote none
    if stored.keys() != {"plan", "config"} or expected not in (None, files.checksum(stored, {})):
        raise damaged
    try:
        return Plan.from_stored(stored["plan"]), _bound_keys(stored["config"])
    except (TypeError, KeyError):
        raise damaged from None


def _bound_keys(tree: dict[str, Any]) -> dict[str, Any]:
    # The plan has the most rounds itself, and fewer only release less.
    bound = {key: value for key, value in tree.items() if key not in (*FREE_KEYS, "rounds")}
    bound["runtime"] = {k: v for k, v in bound["runtime"].items() if k not in PATIENCE_KEYS}
    bound["data"] = {k: v for k, v in bound["data"].items() if k not in FREE_KEYS + PATH_KEYS}
    return json.loads(json.dumps(bound))
