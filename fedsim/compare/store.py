"""A comparison's runs. Each is named by a digest of its config, data and code, and is run once."""

import hashlib
import json
import re
import shlex
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from fedsim.base import console, files
from fedsim.base.errors import InputError
from fedsim.compare import code, starts
from fedsim.config import trust
from fedsim.config.config import Config
from fedsim.engine.plan_storage import PATIENCE_KEYS
from fedsim.runtimes.simulation import simulated_data

RESULTS = (
    "command.txt",
    "table.csv",
    "table.tex",
    "by_client.csv",
    "report.html",
    "report_figures",
)


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder, mark = folder, folder / "compare.yaml"
        if mark.is_file():
            trust.refuse_links(folder)
            files.read_yaml(mark)
        elif folder.is_file() or (folder.is_dir() and any(folder.iterdir())):
            raise InputError(f"{folder} exists, and holds no comparison. Give another out=.")
        else:
            try:
                (folder / "runs").mkdir(parents=True)
                files.write_text(mark, f"format: {files.FORMAT}\n")
            except OSError as error:
                raise InputError(f"{folder} can't be made: {error}. Give another out=.") from None
        self._fingerprints: dict[str, str] = {}

    def path(self, config: Config) -> Path:
        """Runs that differ only in their starting weights are numbered."""
        name = re.sub(r"[^\w.-]", "_", config.strategy_name)
        first = self.folder / "runs" / f"{name}_{self._digest(config)}"
        path, numbers = first, count(2)
        while starts.is_own(config) and path.exists() and not starts.is_same(config, path):
            path = first.with_name(f"{first.name}_{next(numbers)}")
        return path

    def claim_results(self, texts: Sequence[str]) -> None:
        """Set aside the table and the page of any other command."""
        texts = [text for text in texts if not text.startswith("jobs=")]  # it changes no result
        command, path = shlex.join(["fedsim", "compare", *texts]) + "\n", self.folder / RESULTS[0]
        if path.exists() and path.read_bytes() != command.encode():
            places = (self.folder / "earlier" / str(number) for number in count(1))
            place = next(place for place in places if not place.exists())
            place.mkdir(parents=True)
            for name in RESULTS:
                if (self.folder / name).exists():
                    (self.folder / name).rename(place / name)
            console.say(f"The table and the page of the last comparison here are now in {place}")
        files.write_text(path, command)

    def _digest(self, config: Config) -> str:
        idle = ("out", "workdir", "edition")
        tree = {key: value for key, value in config.tree.items() if key not in idle}
        if tree["runtime"].get("min_nodes") is None:  # then waiting longer changes no result
            tree["runtime"] = {k: v for k, v in tree["runtime"].items() if k not in PATIENCE_KEYS}
        parts = [tree, self._fingerprint(config), code.digests(config)]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]

    def _fingerprint(self, config: Config) -> str:
        if getattr(config.runtime, "cluster", None):  # the sites keep their data to themselves
            return ""
        key = json.dumps([config.tree[part] for part in ("data", "partition", "seed")])
        if key not in self._fingerprints:
            self._fingerprints[key] = simulated_data(config)[1].fingerprint
        return self._fingerprints[key]
