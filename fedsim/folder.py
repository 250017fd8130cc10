"""The run folder."""

import json
import os
import secrets
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fedsim import files
from fedsim.errors import InputError
from fedsim.messages import Arrays

SIDES = ("server", "clients", "spend")


@dataclass
class Progress:
    """How far a run has come."""

    fingerprint: str  # of its data
    round: int = 0
    metrics_bytes: int = 0  # the length of metrics.jsonl
    seconds: float = 0.0
    dropped: int = 0
    non_finite: int = 0
    malformed: int = 0
    bytes_sent: int = 0  # by clients, for training
    fruitless_rounds: int = 0  # in a row, in which no update was finite
    # For a cluster:
    run: str = field(default_factory=lambda: secrets.token_hex(16))  # as the sites know it
    unanswered: int = 0  # requests to a site
    accepted: list[int] = field(default_factory=list)  # the name of each node's state
    unlogged: dict[str, Any] | None = None  # the latest round's line, until it has its scores


@dataclass
class Checkpoint:
    progress: Progress
    server: Arrays
    clients: Arrays = field(default_factory=dict)  # a row for each client
    spend: Arrays = field(default_factory=dict)  # the server's count of participations
    round_seconds: list[float] = field(default_factory=list)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"  # written last: a run that has it is finished
        self.model = path / "model.safetensors"
        self.secrets = path / "checkpoint"
        self.plan = self.secrets / "plan.json"
        self._checkpoint = self.secrets / "state.safetensors"

    @classmethod
    def create(cls, out: str | None, name: str, tree: dict[str, Any]) -> "RunFolder":
        try:
            path = new_path(name) if out is None else Path(out).expanduser().absolute()
            refuse_used(path)
            # A new folder appears with its config in it, so that it can always be resumed.
            draft = cls(path if path.exists() else path.with_name(f".{path.name}.{os.getpid()}"))
            draft.secrets.mkdir(mode=0o700, parents=True)  # fails for the second of two racers
            draft.write_config(tree)
            if draft.path != path:
                draft.path.rename(path)
        except OSError as error:
            raise InputError(f"The run folder can't be made: {error}. Give another out=.") from None
        return cls(path)

    @classmethod
    def open(cls, path: str | Path) -> "RunFolder":
        folder = cls(Path(path).expanduser().absolute())
        if not folder.config.is_file():
            raise InputError(f"{path} is not a run folder: it has no config.yaml.")
        return folder

    def locked(self) -> AbstractContextManager[None]:
        self.secrets.mkdir(mode=0o700, exist_ok=True)
        busy = f"{self.path} is still running. Wait for it, or stop it."
        return files.locked(self.secrets / "lock", busy)

    def write_config(self, tree: dict[str, Any]) -> None:
        stored = {"format": files.FORMAT} | tree
        files.write_text(self.config, yaml.safe_dump(stored, sort_keys=False, allow_unicode=True))

    def read_config(self) -> dict[str, Any]:
        try:
            tree = yaml.safe_load(self.config.read_text(encoding="utf-8"))
        except (yaml.YAMLError, UnicodeError):
            tree = None
        files.check_format(tree, self.config)
        return tree

    def read_summary(self) -> dict[str, Any]:
        if not self.summary.exists():
            raise InputError(f"{self.path} has not finished. Continue it with `fedsim resume`.")
        try:
            summary = json.loads(self.summary.read_text(encoding="utf-8"))
            files.check_format(dict(summary), self.summary)
        except (json.JSONDecodeError, UnicodeError):
            raise InputError(f"{self.summary} is damaged. Delete it, and resume the run.") from None
        return summary

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        arrays = {"round_seconds": np.array(checkpoint.round_seconds)}
        for side in SIDES:
            arrays |= {f"{side}/{name}": a for name, a in getattr(checkpoint, side).items()}
        files.write_arrays(self._checkpoint, arrays, asdict(checkpoint.progress))

    def read_checkpoint(self) -> Checkpoint | None:
        if not self._checkpoint.exists():
            return None
        arrays, notes = files.read_arrays(self._checkpoint)
        checkpoint = Checkpoint(
            Progress(**notes), {}, round_seconds=arrays.pop("round_seconds").tolist()
        )
        for key, array in arrays.items():
            side, _, name = key.partition("/")
            getattr(checkpoint, side)[name] = array
        return checkpoint


def new_path(name: str) -> Path:
    """A new, empty folder under runs/."""
    stem = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{name}"
    for attempt in count(1):
        path = Path("runs", stem if attempt == 1 else f"{stem}_{attempt}").absolute()
        try:
            path.mkdir(parents=True)
            break
        except FileExistsError:
            continue
    return path


def refuse_used(path: Path) -> None:
    if path.is_file() or (path.is_dir() and any(path.iterdir())):
        resume = " Or continue that run with `fedsim resume`." * (path / "config.yaml").exists()
        raise InputError(
            f"{path} already exists, and is never overwritten. Give another out=.{resume}"
        )
