"""What a resume may change in a run, and what it checks before any work."""

import json
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from fedsim.base import files, given
from fedsim.base.errors import InputError
from fedsim.base.settings import allow_imports, locate
from fedsim.config import trust
from fedsim.config.config import Config
from fedsim.config.migrations import reading_advice
from fedsim.config.overrides import parse_values
from fedsim.engine.folder import History, Progress, RunFolder
from fedsim.privacy.plan import Plan

# -- The plan in the run folder: a resumed run keeps the plan that it began with.

FREE_KEYS = ("device", "out", "workdir", "evaluate_every")
PATIENCE_KEYS = ("deadline", "min_nodes", "wait")  # of a cluster
CLUSTER_KEYS = ("cluster", *PATIENCE_KEYS)  # her folder may move: a fingerprint tells the sites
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
    if config.rounds > plan.schedule.rounds:
        raise InputError(
            f"This run's privacy budget was planned for {plan.schedule.rounds} rounds, so it can't "
            "be extended. A new run on the same data would spend a new budget."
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
    bound["runtime"] = {k: v for k, v in bound["runtime"].items() if k not in CLUSTER_KEYS}
    bound["data"] = {k: v for k, v in bound["data"].items() if k not in FREE_KEYS + PATH_KEYS}
    return json.loads(json.dumps(bound))


# -- The command's words, and the checkpoint.

# The user's to give at each resume, as they reach other machines.
DOWNLOAD, ADDRESS = "data.download", "runtime.address"


@contextmanager
def given_again(folder: RunFolder, words: Sequence[str]) -> Iterator[Sequence[str]]:
    """Functions may stand in for the objects that Python gave a run. Gives the other words."""
    stored = {each.target for each in trust.named(folder.read_config())}
    objects = {}
    for key, target in (("data.factory", given.DATA), ("model._target_", given.MODULE)):
        for word in [word for word in words if word.startswith(f"{key}=") and target in stored]:
            allow_imports(str(Path.cwd()))
            objects[target] = locate(word.partition("=")[2], key)()
            words = [other for other in words if other != word]
    data, module = objects.get(given.DATA), objects.get(given.MODULE)
    with given.using(data, module) if objects else nullcontext():
        yield words


@contextmanager
def opened(
    folder: RunFolder, overrides: Sequence[str], trusted: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Lock the folder, and give the config to go on with, if it asks for nothing untrusted."""
    trust.refuse_links(folder.path)
    command = ["resume", str(folder.path), *overrides]
    download = f"{DOWNLOAD}=true" in map(str.lower, overrides)
    with folder.locked(), ExitStack() as stack:
        tree = folder.read_goal()
        try:
            workdir = stack.enter_context(trust.vetted(folder.path, tree, trusted, download))
        except trust.Untrusted as error:
            raise error.in_command(*command) from None
        _refuse_unknown_nodes(folder, tree, [*command, *(f"--trust={name}" for name in trusted)])
        yield _changed(folder, _importing_from(workdir, tree), overrides)


@contextmanager
def refitting(
    folder: RunFolder, tree: dict[str, Any], trusted: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """A stored config for a new fit, which may ask for no more than in a resume."""
    with trust.vetted(folder.path, tree, trusted) as workdir:
        _refuse_unknown_nodes(folder, tree, ["run", "..."])
        yield _importing_from(workdir, tree)


def _importing_from(workdir: Path, tree: dict[str, Any]) -> dict[str, Any]:
    """Nodes in processes of their own import from the config's workdir."""
    is_local = str(tree.get("runtime", {}).get("_target_")).endswith(".LocalRuntime")
    return tree if is_local else tree | {"workdir": str(workdir)}


def _refuse_unknown_nodes(folder: RunFolder, tree: dict[str, Any], command: list[str]) -> None:
    runtime = tree.get("runtime", {})
    is_given = any(word.startswith(f"{ADDRESS}=") for word in command)
    if runtime.get("address") not in (None, "auto") and not is_given:
        raise InputError(
            "This run would send its rows to a Ray cluster, which can run code here. If that "
            "cluster is yours, name it:\n  "
            + shlex.join(["fedsim", *command, f"{ADDRESS}={runtime['address']}"])
        )
    cluster = runtime.get("cluster")
    if cluster and Path(str(cluster)).expanduser().resolve().is_relative_to(folder.path.resolve()):
        raise InputError(
            f"runtime.cluster={cluster} lies in the run's folder, and could lead to any server. "
            f"Name your own cluster's folder in {folder.config}."
        )


def _changed(folder: RunFolder, tree: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """The config that the run is working towards, with the command's words."""
    keys = [f"runtime.{key}" for key in CLUSTER_KEYS] + [DOWNLOAD, ADDRESS]
    others = [key for key in keys if key.partition(".")[2] in tree.get(key.partition(".")[0], ())]
    allowed = ("rounds", "device", *_data_paths(tree), *others)
    values = parse_values(overrides, allowed, ["resume", str(folder.path)], tree)
    cluster = values.get("runtime.cluster")
    if "runtime.cluster" in values and not (cluster and tree["runtime"]["cluster"]):
        raise InputError("A run can't move between real sites and a rehearsal. Start a new run.")
    values.pop(DOWNLOAD, None)  # it holds for this command alone
    if "device" in values and "device" in tree.get("data", ()):  # where text is encoded
        values["data.device"] = values["device"]
    for word, value in values.items():
        group, _, key = word.rpartition(".")
        tree |= {group: tree[group] | {key: value}} if group else {key: value}
    return tree


def checked_progress(folder: RunFolder) -> Progress:
    """How far the run has come, if its checkpoint and its history are whole."""
    saved = folder.read_checkpoint()
    progress = saved.progress if saved else Progress(fingerprint="")
    History(folder.metrics, progress)
    return progress


def nothing_to_do(config: Config, folder: RunFolder) -> bool:
    """A method that converges may have made fewer rounds than it was given."""
    if not folder.finished:
        return False
    stored = folder.read_config()
    if _data_paths(stored) != _data_paths(config.tree):  # their new place is checked, and kept
        return False
    return config.rounds in (stored["rounds"], folder.read_summary()["rounds"])


def check_rounds(config: Config, folder: RunFolder, progress: Progress) -> None:
    name, strategy = config.strategy_name, config.strategy
    if folder.finished and progress.round < folder.read_summary()["rounds"]:
        raise InputError(
            f"The checkpoint in {folder.secrets} is missing, or older than the run's results. "
            "Restore it from a copy, or start a new run."
        )
    if config.rounds < progress.round:
        refuse_fewer(folder, progress)
    if not strategy.resumable and config.rounds > progress.round:
        ending = ""
        if progress.round and not folder.finished:
            ending = (
                f" Or finish it with the rounds that it has:\n  {folder.command(progress.round)}"
            )
        raise InputError(
            f"strategy={name} can't be resumed, as it keeps its state to itself. "
            f"Start the run again.{ending}"
        )
    planned = progress.planned or folder.read_config()["rounds"]
    if not strategy.extendable and config.rounds > planned:
        raise InputError(
            f"strategy={name} plans its rounds from the start, so it can't be extended past "
            f"{planned:,}. Start a new run with more rounds."
        )


def refuse_fewer(folder: RunFolder, progress: Progress) -> None:
    raise InputError(
        f"This run has already made {progress.round:,} rounds, and can't go back. "
        f"To end it there:\n  {folder.command(progress.round)}"
    )


@contextmanager
def finding_data(config: Config, folder: RunFolder) -> Iterator[None]:
    """Adds to an error about the data's files that a resume takes their new place."""
    try:
        yield
    except InputError as error:
        paths = {key: path for key, path in _data_paths(config.tree).items() if path}
        if not any(key in str(error) or path in str(error) for key, path in paths.items()):
            raise
        if (advice := reading_advice(config)) and all(Path(p).exists() for p in paths.values()):
            raise InputError(f"{error}{advice}") from None
        words = shlex.join(f"{key}=NEW_PATH" for key in paths)
        raise InputError(
            f"{error} If the data have moved, say where to:\n  {folder.command()} {words}"
        ) from None


def _data_paths(tree: dict[str, Any]) -> dict[str, str | None]:
    if tree.get("runtime", {}).get("cluster"):  # each site says where its own data are
        return {}
    return {f"data.{key}": tree["data"][key] for key in PATH_KEYS if key in tree.get("data", ())}
