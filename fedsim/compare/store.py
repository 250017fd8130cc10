"""A comparison's runs. Each is named by a digest of its config, data and code, and is run once."""

import hashlib
import inspect
import io
import json
import re
import shutil
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from importlib.metadata import version
from pathlib import Path

from fedsim import console, experiment, files
from fedsim.compare.design import Settings, words
from fedsim.config import Config, check, load_config, targets
from fedsim.errors import InputError, RunError
from fedsim.results import Run
from fedsim.runtimes.runtime import simulated_data


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder, mark = folder, folder / "compare.yaml"
        if mark.is_file():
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

    def outcome(self, settings: Settings, title: str) -> Run | Exception:
        """The finished run, or why there is none."""
        config = load_config(words(settings))
        name = re.sub(r"[^\w.-]", "_", config.strategy_name)
        path = self.folder / "runs" / f"{name}_{self._digest(config)}"
        if (path / "summary.json").exists():
            console.say(f"{title}: already done")
            return Run(path)
        began, said = time.perf_counter(), io.StringIO()
        try:
            with console.activity(title), redirect_stdout(said), redirect_stderr(said):
                run = _finish(config, path)
        except Exception as error:  # a bug in one method must not lose the others
            known = isinstance(error, InputError | RunError)
            console.say(f"{title}: failed. {error if known else repr(error)}", "red")
            return error
        console.say(f"{title}: {time.perf_counter() - began:.1f} s")
        return run

    def _digest(self, config: Config) -> str:
        tree = {key: value for key, value in config.tree.items() if key not in ("out", "workdir")}
        modules = sorted({target.rpartition(".")[0] for target in targets(tree)})
        own = [_source(name) for name in modules if name.partition(".")[0] != "fedsim"]
        parts = [tree, self._fingerprint(config), own, version("flwr-fedsim")]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]

    def _fingerprint(self, config: Config) -> str:
        if getattr(config.runtime, "cluster", None):  # the sites keep their data to themselves
            return ""
        key = json.dumps([config.tree[part] for part in ("data", "partition", "seed")])
        if key not in self._fingerprints:
            self._fingerprints[key] = simulated_data(config)[1].fingerprint
        return self._fingerprints[key]


def _finish(config: Config, path: Path) -> Run:
    if path.exists():
        if config.strategy.resumable:
            return experiment.resume(path)
        shutil.rmtree(path)
    return experiment.start(check(config.tree | {"out": str(path)}))


def _source(module: str) -> str:
    try:
        return inspect.getsource(sys.modules[module])
    except (KeyError, OSError, TypeError):
        return ""
