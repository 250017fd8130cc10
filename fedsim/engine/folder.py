"""The run folder: its files, its checkpoint, its log of rounds and the parameters' trail."""

import json
import os
import secrets
import shlex
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from fedsim.base import files
from fedsim.base.arrays import Arrays
from fedsim.base.errors import InputError

SIDES = ("server", "clients", "spend")
# New results are written in the first folder. They count once it is renamed to the second.
DRAFT, NEWEST = ".draft", ".newest"


@dataclass
class Progress:
    """How far a run has come."""

    fingerprint: str  # of its data
    round: int = 0
    metrics_bytes: int = 0  # the length of metrics.jsonl
    metrics_checksum: int | None = None
    planned: int | None = None  # the rounds that the run began with
    seconds: float = 0.0
    dropped: int = 0
    non_finite: int = 0
    malformed: int = 0
    bytes_sent: int = 0  # by clients, for training
    bytes_received: int | None = None  # likewise, if it has been counted from the start
    fruitless_rounds: int = 0  # in a row, in which no update was finite
    unguarded_rounds: int = 0  # with so few updates that the robust rule was their mean
    clock: float = 0.0  # simulated seconds
    is_ruined: bool = False  # by an attack, so that it has ended with its last sound model
    trail: list[tuple[int, list[float]]] | None = None  # see `extend_trail`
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
        # What an unfinished extension changes in the config. Its rounds follow the result's own.
        self.extension = path / "extension.yaml"
        self._checkpoint = self.secrets / "state.safetensors"

    @classmethod
    def create(cls, out: str | None, name: str, tree: dict[str, Any]) -> "RunFolder":
        try:
            path = new_path(name) if out is None else Path(out).expanduser().absolute()
            refuse_used(path)
            # A new folder appears with its config in it, so that it can always be resumed.
            draft = cls(path if path.exists() else path.with_name(f".{path.name}.{os.getpid()}"))
            draft.secrets.mkdir(mode=0o700, parents=True)  # fails for the second of two racers
            try:
                draft.write_config(tree)
                if draft.path != path:
                    draft.path.rename(path)
            except OSError:  # so that the same out= can be tried again
                shutil.rmtree(draft.secrets if draft.path == path else draft.path)
                raise
        except OSError as error:
            raise InputError(f"The run folder can't be made: {error}. Give another out=.") from None
        return cls(path)

    @classmethod
    def open(cls, path: str | Path) -> "RunFolder":
        folder = cls(Path(path).expanduser().absolute())
        if not folder.config.is_file():
            inside = sorted(file.parent.name for file in folder.path.glob("[!.]*/config.yaml"))
            cause = "it has no config.yaml" if folder.path.exists() else "it doesn't exist"
            hint = f" Name one inside it, such as {Path(path, inside[0])}." if inside else ""
            raise InputError(f"{path} is not a run folder: {cause}.{hint}")
        return folder

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Also clears up after a kill."""
        self.secrets.mkdir(mode=0o700, exist_ok=True)
        busy = f"{self.path} is still running. Wait for it, or stop it."
        with files.locked(self.secrets / "lock", busy):
            files.remove_leftovers(self.path)
            shutil.rmtree(self.path / DRAFT, ignore_errors=True)
            self._move_newest()
            yield

    @property
    def finished(self) -> bool:
        return self.result(self.summary.name).exists()

    def result(self, name: str) -> Path:
        """A file of the latest results, even if a kill kept some from reaching their places."""
        waiting = self.path / NEWEST / name
        return waiting if waiting.exists() else self.path / name

    @contextmanager
    def new_results(self, tree: dict[str, Any]) -> Iterator["RunFolder"]:
        """A folder whose files replace the earlier results, all of them or none."""
        draft = RunFolder(self.path / DRAFT)
        draft.path.mkdir()
        try:
            draft.write_config(tree)
            yield draft
            shutil.copymode(draft.config, draft.model)  # safetensors ignores the umask
            draft.path.rename(self.path / NEWEST)
        finally:
            shutil.rmtree(draft.path, ignore_errors=True)
        files.sync_folder(self.path)
        self._move_newest()
        self.extension.unlink(missing_ok=True)

    def _move_newest(self) -> None:
        if (newest := self.path / NEWEST).exists():
            if self.read_config()["privacy"].get("noise_source") == "entropy":
                self._discard_secrets()
            for file in sorted(newest.iterdir(), key=lambda file: file.name == self.summary.name):
                file.replace(self.path / file.name)
            files.sync_folder(self.path)
            newest.rmdir()

    def _discard_secrets(self) -> None:
        """Before a release's results appear, as its key and its clients' state tell of the rows."""
        for path in self.secrets.iterdir():
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            elif path.name != "lock":
                path.unlink()
        files.sync_folder(self.secrets)

    @property
    def is_sealed(self) -> bool:
        """Whether it is a finished release, which keeps nothing to go on from."""
        kind = (self.read_summary()["privacy"] or {}).get("kind") if self.finished else None
        return kind == "release"

    def write_config(self, tree: dict[str, Any]) -> None:
        _write_yaml(self.config, tree)

    def read_config(self) -> dict[str, Any]:
        return _read_yaml(self.result(self.config.name))

    def write_goal(self, tree: dict[str, Any]) -> None:
        """The config to go on with. A finished run's config.yaml stays that of its results."""
        if self.finished:
            stored = self.read_config()
            _write_yaml(self.extension, {k: v for k, v in tree.items() if v != stored.get(k)})
        else:
            self.write_config(tree)
            self.extension.unlink(missing_ok=True)

    def read_goal(self) -> dict[str, Any]:
        return self.read_config() | (_read_yaml(self.extension) if self.extension.exists() else {})

    def drop_goal(self) -> None:
        """The file stays, as the rounds that the extension has made do."""
        if self.extension.exists():
            _write_yaml(self.extension, {})

    def command(self, rounds: int | None = None) -> str:
        words = [] if rounds is None else [f"rounds={rounds}"]
        return shlex.join(["fedsim", "resume", str(self.path), *words])

    def saved_round(self) -> int | None:
        """None where the checkpoint can't be read, as by anyone but its owner."""
        try:
            return files.read_notes(self._checkpoint)["round"] if self._checkpoint.exists() else 0
        except (InputError, OSError, KeyError):
            return None

    def ways_on(self, resumable: bool = True) -> str:
        """The commands that continue a stopped run, and that finish it as it is."""
        ways = [f"Continue with:\n  {self.command()}"] if resumable else []
        if rounds := self.saved_round():
            ways.append(f"To finish it with the rounds that it has:\n  {self.command(rounds)}")
        elif rounds == 0 and resumable:
            ways.append(f"No round is saved yet. To finish it after one:\n  {self.command(1)}")
        return "\n".join([*self.about_key(), *ways])

    def about_key(self) -> Iterator[str]:
        if any(self.secrets.glob("*/key")):
            yield f"Until it has finished, keep {self.secrets} secret: it holds the key."

    def read_summary(self) -> dict[str, Any]:
        if not self.finished:
            raise InputError(f"{self.path} has not finished. {self.ways_on()}")
        path = self.result(self.summary.name)
        try:
            summary = json.loads(path.read_text(encoding="utf-8"))
        except PermissionError:
            raise files.unreadable(path) from None
        except ValueError:
            raise InputError(f"{path} is damaged. Delete it, and resume the run.") from None
        files.check_format(dict(summary) if isinstance(summary, dict) else None, path)
        return summary

    def read_model(self) -> tuple[Arrays, dict[str, Any]]:
        fix = f"Restore it from a copy, or delete {self.summary.name} and resume the run."
        return files.read_arrays(self.result(self.model.name), fix)

    def write_checkpoint(self, checkpoint: Checkpoint) -> None:
        arrays = {"round_seconds": np.array(checkpoint.round_seconds)}
        for side in SIDES:
            arrays |= {f"{side}/{name}": a for name, a in getattr(checkpoint, side).items()}
        files.write_arrays(self._checkpoint, arrays, asdict(checkpoint.progress))

    def read_checkpoint(self) -> Checkpoint | None:
        if not self._checkpoint.exists():
            return None
        arrays, notes = files.read_arrays(self._checkpoint)
        try:
            progress, seconds = Progress(**notes), arrays.pop("round_seconds").tolist()
        except (TypeError, KeyError):
            raise InputError(f"{self._checkpoint} is damaged. {files.RESTORE}") from None
        checkpoint = Checkpoint(progress, {}, round_seconds=seconds)
        for key, array in arrays.items():
            side, _, name = key.partition("/")
            getattr(checkpoint, side)[name] = array
        return checkpoint


def _write_yaml(path: Path, tree: dict[str, Any]) -> None:
    stored = {"format": files.FORMAT} | tree
    files.write_text(path, yaml.safe_dump(stored, sort_keys=False, allow_unicode=True))


def _read_yaml(path: Path) -> dict[str, Any]:
    try:
        tree = yaml.safe_load(path.read_text(encoding="utf-8"))
    except PermissionError:
        raise files.unreadable(path) from None
    except (yaml.YAMLError, UnicodeError):
        tree = None
    files.check_format(tree, path)
    return tree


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
        resume = ""
        if (path / "config.yaml").exists():
            resume = " Or continue that run with `fedsim resume`."
        raise InputError(
            f"{path} already exists, and is never overwritten. Give another out=.{resume}"
        )


# -- metrics.jsonl, whose length and checksum are part of each checkpoint.


class History:
    """The lines that `progress` accounts for. A kill may have left more, which are dropped."""

    def __init__(self, path: Path, progress: Progress) -> None:
        self._path, self._progress = path, progress
        kept = self._kept()
        checksum = zlib.crc32(kept)
        if (
            len(kept) < progress.metrics_bytes
            or progress.metrics_checksum not in (None, checksum)
            or b"\0" in kept  # all that can be told without a checksum
        ):
            raise InputError(
                f"{path} is missing, cut short or damaged: it differs from what the checkpoint "
                "recorded. Restore it from a copy, or start a new run."
            )
        progress.metrics_checksum = checksum

    @contextmanager
    def opened(self) -> Iterator[None]:
        with self._path.open("ab") as self._file:
            yield

    def trim(self) -> None:
        self._file.truncate(self._progress.metrics_bytes)

    def append(self, line: dict[str, Any]) -> None:
        text, progress = files.to_json(line).encode() + b"\n", self._progress
        self._file.write(text)
        self._file.flush()
        progress.metrics_bytes += len(text)
        progress.metrics_checksum = zlib.crc32(text, progress.metrics_checksum or 0)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def take_back(self) -> dict[str, Any]:
        """The last line, which no longer counts as written."""
        kept = self._kept()
        start = kept.rfind(b"\n", 0, -1) + 1
        self._progress.metrics_bytes = start
        self._progress.metrics_checksum = zlib.crc32(kept[:start])
        return json.loads(kept[start:])

    def _kept(self) -> bytes:
        written = self._path.read_bytes() if self._path.exists() else b""
        return written[: self._progress.metrics_bytes]


# -- A linear model's parameters over the later half of the rounds, and which of them still drift.

MOST_IN_TRAIL = 1000
SPACING = 1.1  # between the numbers of two rounds that are kept, so that there are about eight
# If the gap to the limit shrinks at a steady rate, 5% of it is left when the later half of the
# rounds makes this share of the way.
DRIFT = 0.2
SLIGHT = 0.05  # as a share of the largest slope
STRAIGHT = 0.8  # of the way gone; noise goes to and fro
SLOWED = 1 / 3  # of its mean speed: a parameter that ends slower than this has arrived


def extend_trail(progress: Progress, parameters: np.ndarray) -> None:
    number, trail = progress.round, progress.trail
    if number == 1:
        progress.trail = [(1, parameters.tolist())] if len(parameters) <= MOST_IN_TRAIL else []
    elif trail and number >= SPACING * trail[-1][0]:
        later = [(round_, values) for round_, values in trail if round_ >= number / 2 - 1]
        progress.trail = [*later, (number, parameters.tolist())]


def drifting(progress: Progress, parameters: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """For each parameter. `slopes` marks those that aren't intercepts."""
    number, trail = progress.round, progress.trail or []
    earlier = {round_: values for round_, values in trail if number / 2 - 1 <= round_ < number}
    if len(earlier) < 2:
        return np.zeros(len(parameters), bool)
    steps = np.diff([*earlier.values(), parameters], axis=0)
    spans, moved, sizes = np.diff([*earlier, number]), steps.sum(axis=0), np.abs(parameters)
    far = np.abs(moved) > np.maximum(DRIFT * sizes, SLIGHT * sizes[slopes].max(initial=0))
    straight = np.abs(moved) > STRAIGHT * np.abs(steps).sum(axis=0)
    steady = np.count_nonzero(steps * moved <= 0, axis=0) <= len(steps) // 5
    lately = np.abs(steps[-2:].sum(axis=0)) / spans[-2:].sum()
    return far & straight & steady & (lately > SLOWED * np.abs(moved) / spans.sum())
