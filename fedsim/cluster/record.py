"""A site's record of all that it sent: a line of JSON for each reply, only ever appended."""

import json
import os
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from flwr.app import Message, RecordDict

from fedsim.base import files
from fedsim.protocol.messages import ErrorCode

FILE = "record.jsonl"  # in a site's folder


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def append(folder: Path, entry: dict[str, Any]) -> None:
    """It is on disk when this returns."""
    line = json.dumps({"format": files.FORMAT, "time": now()} | entry, separators=(",", ":"))
    with open(folder / FILE, "a+b", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        if size := file.seek(0, os.SEEK_END):
            file.seek(size - 1)
            line = line if file.read(1) == b"\n" else "\n" + line  # a crash tore the last one
        file.write(line.encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())
    if not size:
        files.sync_folder(folder)


def entries(folder: Path) -> Iterator[dict[str, Any] | None]:
    """None stands for a line that is torn or damaged."""
    path = folder / FILE
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            try:
                entry = json.loads(line)
            except ValueError:
                entry = None
            if isinstance(entry, dict) and isinstance(entry.get("format"), int):
                files.check_format(entry, path)
                yield entry
            else:
                yield None


def contents(reply: Message) -> dict[str, Any]:
    if reply.has_error():
        return {"error": ErrorCode(reply.error.code).name.lower(), "reason": reply.error.reason}
    return {"sent": list(_items(reply.content))}


def _items(content: RecordDict) -> Iterator[tuple[str, str, list[int], int]]:
    """The name, type, shape and bytes of each."""
    for arrays in content.array_records.values():
        for name, array in arrays.items():
            yield name, array.dtype, list(array.shape), len(array.data)
    records: list[Any] = [*content.metric_records.values(), *content.config_records.values()]
    for values in records:
        for name, value in values.items():
            parts: list[Any] = value if isinstance(value, list) else [value]
            shape = [len(parts)] if isinstance(value, list) else []
            parts = [part.encode() if isinstance(part, str) else part for part in parts]
            size = sum(len(part) if isinstance(part, bytes) else 8 for part in parts)
            yield name, "text" if parts and isinstance(parts[0], bytes) else "number", shape, size
