"""What a resume may change in a run, and what it checks before any work."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fedsim.base.errors import InputError
from fedsim.config.config import Config
from fedsim.config.overrides import parse_values
from fedsim.engine.folder import Progress, RunFolder
from fedsim.engine.history import History
from fedsim.engine.plan_storage import PATH_KEYS, PATIENCE_KEYS


@contextmanager
def opened(
    folder: RunFolder, overrides: Sequence[str], trust: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """Lock the folder, and give the config to go on with."""
    with folder.locked():
        yield changed(folder, overrides)


def changed(folder: RunFolder, overrides: Sequence[str]) -> dict[str, Any]:
    """The config that the run is working towards, with the command's words."""
    tree = folder.read_goal()
    patience = [f"runtime.{key}" for key in PATIENCE_KEYS if key in tree.get("runtime", ())]
    allowed = ("rounds", "device", *_data_paths(tree), *patience)
    values = parse_values(overrides, allowed, ["resume", str(folder.path)], tree)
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
        words = shlex.join(f"{key}=NEW_PATH" for key in paths)
        raise InputError(
            f"{error} If the data have moved, say where to:\n  {folder.command()} {words}"
        ) from None


def _data_paths(tree: dict[str, Any]) -> dict[str, str | None]:
    if tree.get("runtime", {}).get("cluster"):  # each site says where its own data are
        return {}
    return {f"data.{key}": tree["data"][key] for key in PATH_KEYS if key in tree.get("data", ())}
