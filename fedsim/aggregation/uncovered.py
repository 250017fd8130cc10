"""What a private run lets through without noise. A rehearsal lists it, and a release refuses."""

import json
from pathlib import Path

from fedsim.base import files
from fedsim.base.errors import InputError, RunError


class Uncovered:
    """Each item is on disk before it is used, so that no kill or resume shortens the list."""

    def __init__(self, path: Path, refuses: bool = False) -> None:
        self._path, self.refuses = path, refuses
        self.items: list[str] = []
        if path.exists():
            try:
                stored = json.loads(path.read_bytes())
                files.check_format(stored, path)
                self.items = list(stored["items"])
            except (json.JSONDecodeError, UnicodeError, KeyError):
                raise InputError(f"{path} is damaged. {files.RESTORE}") from None

    def begin(self, unrecorded: bool) -> None:
        """`unrecorded` says that, without the file, the strategy may have asked anything so far."""
        if self._path.exists():
            return
        if unrecorded and not self.refuses:
            self.items.append("whatever the strategy asked outside the rounds before this resume")
        self._store()

    def add_phase(self, phase: str) -> None:
        self._add(f"the clients' answers to '{phase}', which the strategy asks for without noise")

    def add_sum(self, phase: str, name: str) -> None:
        self._add(f"the sum '{name}' in the clients' answers to '{phase}', which has no noise")

    def add_own_models(self) -> None:
        self._add(
            "the clients' own models, which have no noise: under personal/ in model.safetensors, "
            "and in any coefficients.csv"
        )

    def _add(self, item: str) -> None:
        if self.refuses:
            raise RunError(
                f"A private release can't use {item}. Declare a Statistic for that in the "
                "PrivateForm, or rehearse with privacy.noise_source=seed."
            )
        if item not in self.items:
            self.items.append(item)
            self._store()

    def _store(self) -> None:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        files.write_text(self._path, json.dumps({"format": files.FORMAT, "items": self.items}))
