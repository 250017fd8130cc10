"""metrics.jsonl, whose length and checksum are part of each checkpoint."""

import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedsim.base import files
from fedsim.base.errors import InputError
from fedsim.engine.folder import Progress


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
