"""`fedsim describe`. It leaves no run folder, whose other files would hold the hidden counts."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

from fedsim.base import console, files
from fedsim.base.errors import InputError, explained, listed
from fedsim.base.settings import REQUIRED
from fedsim.config import overrides
from fedsim.config.checking import check
from fedsim.config.config import Config
from fedsim.data.tables.settings import NO_TARGET
from fedsim.engine.connecting import connect
from fedsim.engine.display import show_secure
from fedsim.engine.folder import Checkpoint, Progress, new_path, refuse_used
from fedsim.engine.loop import begin
from fedsim.engine.summary import secure_statement

METHOD = {
    "name": "describe",
    "_target_": "fedsim.strategies.regression.describe.Describe",
    "client": {"_target_": "fedsim.clients.regression.describe.DescribeClient"},
}
FOR_TRAINING = "strategy model privacy experiment rounds evaluate_every init device tensorboard"
OWN_KEY = "strategy.min_cell"


@explained()
def describe(words: Sequence[str]) -> None:
    config = _config(words)
    folder = None if config.out is None else Path(config.out).expanduser().absolute()
    if folder is not None:
        refuse_used(folder)
    strategy = config.strategy
    with tempfile.TemporaryDirectory() as secrets_folder, config.runtime.session():
        federation = strategy.federation = connect(config)
        strategy.check()
        begin(
            strategy,
            None,
            Checkpoint(Progress(federation.fingerprint), {}),
            Path(secrets_folder),
            True,
        )
        state = strategy.initial_state()
        report = strategy.report(strategy.update(state, federation.ask(strategy.request(state))))
    for message in federation.warnings:
        console.warn(message)
    for title, table in report.shown.items():
        console.show_table(title, table, most_rows=None)
    if federation.secure:
        show_secure(secure_statement(federation, config))
    folder = folder or new_path("describe")
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in report.files.items():
        files.write_csv(folder / name, table)
        console.say(f"Saved {folder / name}", stderr=False)


def _config(words: Sequence[str]) -> Config:
    keys = [word.lstrip("+~").partition("=")[0] for word in words]
    if idle := [k for k in keys if k != OWN_KEY and k.partition(".")[0] in FOR_TRAINING.split()]:
        raise InputError(
            f"`fedsim describe` trains nothing and adds no noise, so {listed(idle)} would have no "
            "effect. Leave that out."
        )
    words = [f"++{w.lstrip('+')}" if k == OWN_KEY else w for k, w in zip(keys, words, strict=True)]
    all_rows = [] if "data.test_fraction" in keys else ["data.test_fraction=0"]
    tree = overrides.compose([*words, *all_rows])
    if tree["data"].get("target") == REQUIRED:  # only unscaled may a target be constant
        tree["data"] |= {"target": NO_TARGET, "scale": "none"}
    own = {key: value for key, value in tree["strategy"].items() if key == "min_cell"}
    return check(tree | {"strategy": METHOD | own})
