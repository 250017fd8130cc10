"""A study: the rows, opened once, and each fit of them, from its config to its finished folder."""

import tempfile
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import pandas as pd

from fedsim.base import console, files
from fedsim.base.errors import InputError, NodeLost, RunError, explained, explanation, listed
from fedsim.base.settings import REQUIRED, locate
from fedsim.config import implied, overrides, written_words
from fedsim.config.checking import check
from fedsim.config.config import Config, Runtime
from fedsim.config.options import OPTIONAL_GROUPS
from fedsim.data.formula.terms import criteria
from fedsim.data.source import Loader
from fedsim.data.tables.cohort import FLOW
from fedsim.data.tables.reader import Csv
from fedsim.data.tables.settings import NO_TARGET
from fedsim.engine import connecting, display, frames
from fedsim.engine.folder import Checkpoint, Progress, RunFolder, refuse_used
from fedsim.engine.loop import Loop, begin
from fedsim.engine.notebook import usual_torch_modes
from fedsim.engine.results import Run
from fedsim.engine.resuming import refitting, store_plan
from fedsim.engine.summary import secure_statement, write_results
from fedsim.engine.training_checks import check_training, refuse_idle_keys
from fedsim.method.strategy import Report
from fedsim.privacy.plan import Plan
from fedsim.protocol.state import refuse_without_room

Tree = dict[str, Any]
OnRound = Callable[[dict[str, Any]], object]

RECOVERIES = 3  # from the death of a node, before the run gives up
CONNECTION_KEYS = {"cluster", "sites", "secure"}  # of the runtime
DESCRIBE = {
    "name": "describe",
    "_target_": "fedsim.strategies.regression.describe.Describe",
    "client": {"_target_": "fedsim.clients.regression.describe.DescribeClient"},
}
NO_NOISE = {"_target_": "fedsim.privacy.settings.no_privacy"}
OWN_KEYS = ("strategy.min_cell", "strategy.by")  # of `describe`
FOR_TRAINING = {"strategy", "model", "rounds", "evaluate_every", "init", "device", "tensorboard"}
FOR_TRAINING |= set(OPTIONAL_GROUPS)
FOR_NOISE = {"privacy", "experiment"}  # an experiment may choose privacy
FOR_SAMPLING = {"participation", "data.split", "data.test_fraction", "data.validation_fraction"}


@explained()
def connect(overrides: Sequence[str] = (), data: pd.DataFrame | None = None) -> "Study":
    """Open a study, which reads the rows once, and then fits any number of models to them.

    Args:
        overrides: The KEY=VALUE words that all its fits share, as a list or as one string.
        data: A table, in place of `data=csv data.path=FILE`. The study holds a copy.

    Raises:
        InputError: For a file that can't be opened, or a bad config.

    Example:
        with fedsim.connect("data=csv data.path=exam.csv data.client=school") as study:
            study.fit("normexam ~ standLRT").coefficients
    """
    study = Study(overrides, data)
    study._hold()
    return study


class Study:
    """An open study, as `fedsim.connect` gives it. Leaving its `with` block closes it.

    Example:
        fedsim.connect("data=csv data.path=exam.csv data.client=school").describe()
    """

    def __init__(self, words: Sequence[str], frame: pd.DataFrame | None = None) -> None:
        """Alone it holds nothing, so that a study of one fit frees the cells once it has begun."""
        self._words = written_words.split(words) if isinstance(words, str) else list(words)
        self._frame, self._is_closed = frame, False
        self._held: Loader | None = None
        self._runtime: Runtime | None = None  # whose session lasts until the study is closed
        self._session = ExitStack()
        # By group and key, what no fit may change: as it was given, and with absolute paths.
        self._fixed: dict[tuple[str, str], tuple[Any, Any]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._held, self._frame, self._is_closed = None, None, True
        self._session.close()

    @explained()
    def fit(self, formula: str | None = None, *words: str, on_round: OnRound | None = None) -> Run:
        """Fit a model, and give its finished `Run`, as `fedsim.run` would with all the words.

        Args:
            formula: As in `data.formula`. With None, the words say what to fit.
            words: KEY=VALUE words for this fit alone. They follow the study's, and so win.
            on_round: As for `fedsim.run`.

        Example:
            study.fit("normexam ~ standLRT + (1 | school)", "out=runs/mixed")
        """
        if not isinstance(formula, str | None) or not all(isinstance(w, str) for w in words):
            raise InputError('Give a fit each word as text, as in fit("y ~ age", "seed=1").')
        every = [*self._words, *([] if formula is None else [f"data.formula={formula}"]), *words]
        tree = overrides.with_stated_groups(self._tree(every), every)
        run = start(self._config(tree), on_round)
        run.refit = self._refit
        return run

    def _refit(self, tree: Tree) -> Run:
        return start(_with_file(tree) if self._is_closed else self._config(tree))

    @explained()
    def describe(self, *words: str) -> pd.DataFrame:
        """The cohort's table, as in the cohort.csv of `fedsim describe`, which `out=` saves.

        Args:
            words: KEY=VALUE words for this table alone.

        Example:
            study.describe("strategy.min_cell=10")
        """
        for_fits = FOR_TRAINING | FOR_SAMPLING
        shared = [w for w in self._words if _key(w) in OWN_KEYS or not _is_among(w, for_fits)]
        config = self.config_to_describe([*shared, *words])
        report = tabulate(config)
        if config.out is not None:
            save_tables(report, Path(config.out))
        return report.files["cohort.csv"]

    def config_to_describe(self, words: Sequence[str]) -> Config:
        own = [word for word in words if _key(word) in OWN_KEYS]
        idle = [_key(w) for w in words if w not in own and _is_among(w, FOR_TRAINING | FOR_NOISE)]
        if idle:
            raise InputError(
                f"`fedsim describe` trains nothing and adds no noise, so {listed(idle)} would have "
                "no effect. Leave that out."
            )
        all_rows = [] if "data.test_fraction" in map(_key, words) else ["data.test_fraction=0"]
        tree = self._tree([*words, *all_rows])
        settings = {k: v for k, v in tree["strategy"].items() if f"strategy.{k}" in OWN_KEYS}
        if settings.get("by") is not None and "where" in tree["data"]:
            tree["data"] = _with_groups(tree["data"], str(settings["by"]))
        return self._config(_with_any_target(tree) | {"strategy": DESCRIBE | settings})

    def _hold(self) -> None:
        tree = self._tree(self._words)
        if tree.get("out") is not None:
            raise InputError("Each fit has a folder of its own, so give `out` to fit().")
        # The study's own method may be undecided, or need a formula. Its stand-in isn't private.
        config = self._config(_with_any_target(tree) | {"strategy": DESCRIBE, "privacy": NO_NOISE})
        with ExitStack() as stack:
            stack.enter_context(config.runtime.session())
            self._held, self._runtime = config.runtime.hold(config), config.runtime
            self._session = stack.pop_all()
        weakref.finalize(self, self._session.close)
        for group, keys in (("data", config.data.reading_keys), ("runtime", CONNECTION_KEYS)):
            for key in ["_target_", *sorted(keys)]:
                self._fixed[group, key] = tree[group].get(key), config.tree[group].get(key)

    def _tree(self, words: Sequence[str]) -> Tree:
        if self._is_closed:
            raise InputError("This study is closed. Open another with fedsim.connect.")
        frame = self._frame
        tree = overrides.compose(words) if frame is None else frames.tree_for(frame, words)
        for (group, key), (given, checked) in self._fixed.items():
            if (tree.get(group) or {}).get(key) != given:
                name = group if key == "_target_" else f"{group}.{key}"
                raise InputError(
                    f"{name} can't change in an open study, as it says where the rows are or how "
                    "they are read. Give it to fedsim.connect, which opens another study."
                )
            if key in tree[group]:  # the current folder may have changed
                tree[group][key] = checked
        return tree

    def _config(self, tree: Tree) -> Config:
        config = check(tree)
        config.held = self._held
        if self._runtime is not None:
            config.runtime.join_study(self._runtime)
        if self._frame is not None:
            frames.attach(self._frame, config)
        return config


def _key(word: str) -> str:
    return word.lstrip("+~").partition("=")[0]


def _is_among(word: str, keys: set[str]) -> bool:
    """Whether it sets one of them, or a key below one."""
    return any(f"{_key(word)}.".startswith(f"{key}.") for key in keys)


def _with_any_target(tree: Tree) -> Tree:
    if not isinstance(tree.get("data"), dict) or tree["data"].get("target") != REQUIRED:
        return tree
    # Only unscaled may a target be constant.
    return tree | {"data": tree["data"] | {"target": NO_TARGET, "scale": "none"}}


def _with_groups(data: Tree, by: str) -> Tree:
    """The column of a cohort's groups is read as categories, in the rows that have it."""
    if "(" in by:  # a formula's term
        return data
    data = data | {"categorical": [*_listed(data["categorical"]), by]}
    if data["formula"] is not None:
        return data
    if data["features"] is not None and by != data["target"]:
        data["features"] = list(dict.fromkeys([*_listed(data["features"]), by]))
    steps = [] if data["where"] is None else [data["where"]]
    if steps and criteria(steps[0])[0].is_operator("|"):
        steps = [f"({steps[0]})"]
    return data | {"where": " & ".join([*steps, f"!is.na(`{by}`)"])}


def _listed(names: Any) -> list[Any]:
    return names if isinstance(names, list) else [names]


@explained()
def load(folder: str | Path, trust: Sequence[str] = (), model: Any = None) -> Run:
    """Open a finished run.

    Args:
        folder: Its run folder. Reading its results imports nothing that it names.
        trust: The modules that `predict` may import, besides those of the current folder.
        model: For a run that was given a module from Python, that module or one like it.

    Example:
        history = fedsim.load("runs/alone").history
    """
    run = Run(folder, trust or (), model)

    def refit(tree: Tree) -> Run:
        with refitting(RunFolder(run.folder), tree, run.trust) as safe:
            return start(_with_file(safe))

    run.refit = refit
    return run


def _with_file(tree: Tree) -> Config:
    """For a further fit, once no study holds the rows."""
    data = tree["data"]
    had_frame = locate(data["_target_"], "data._target_") is Csv and data["path"] is None
    if had_frame and not tree["runtime"].get("cluster"):
        raise InputError(
            "This takes a second fit, but the run's DataFrame is no longer held. Ask for it inside "
            "`with fedsim.connect(words, data=frame) as study:`, of a run from study.fit()."
        )
    return check(tree)


# -- One fit. A cohort's table has no run folder, whose other files would hold the hidden counts.


def tabulate(config: Config) -> Report:
    strategy = config.strategy
    if config.out is not None:
        refuse_used(Path(config.out).expanduser().absolute())
    with tempfile.TemporaryDirectory() as secrets_folder, config.runtime.session():
        federation = strategy.federation = connecting.connect(config)
        strategy.check()
        first = Checkpoint(Progress(federation.fingerprint), {})
        begin(strategy, None, first, Path(secrets_folder), fresh=True)
        state = strategy.initial_state()
        report = strategy.report(strategy.update(state, federation.ask(strategy.request(state))))
    if (flow := federation.flow_table) is not None:
        report.files["flow.csv"], report.shown = flow, {FLOW: flow} | report.shown
    for message in federation.warnings:
        console.warn(message)
    if federation.secure:
        display.show_secure(secure_statement(federation, config))
    return report


def save_tables(report: Report, folder: Path) -> None:
    folder = folder.expanduser().absolute()
    folder.mkdir(parents=True, exist_ok=True)
    for name, table in report.files.items():
        files.write_csv(folder / name, table)
    console.say(f"Saved {listed(report.files)} in {folder}", stderr=False)


@explained()
def start(config: Config, on_round: OnRound | None = None) -> Run:
    started = time.perf_counter()
    implied.refuse_imputing(config.tree)
    if config.out is not None:
        refuse_used(Path(config.out).expanduser())
    with config.runtime.session(), hiding_overflows(config), usual_torch_modes():
        plan = prepare(config)
        refuse_idle_keys(config)
        federation = config.strategy.federation
        if federation.state_on_disk:
            place = Path(config.out or "runs").expanduser().absolute()
            refuse_without_room(federation.state_bytes, place)
        folder = RunFolder.create(config.out, config.strategy_name, config.tree)
        with folder.locked(), saying_how_to_go_on(config, folder):
            return finish(config, folder, plan, started, on_round)


def prepare(config: Config, plan: Plan | None = None) -> Plan | None:
    """All that comes before round 1, and can refuse the run."""
    if config.tensorboard:
        display.require_tensorboard()
    strategy = config.strategy
    federation = strategy.federation = connecting.connect(config)
    display.show_data(federation, config.hides_clients)
    config.participation.size(federation.units)
    if config.privacy is not None:
        from fedsim.engine import protection  # it needs SciPy, which is slow to load

        federation.unit_noise = protection.noise_for(config)
    strategy.check()
    check_training(config)
    if config.privacy is None:
        return None
    plan = plan or protection.plan_for(config)
    protection.announce(plan, config)
    return plan


def finish(
    config: Config,
    folder: RunFolder,
    plan: Plan | None,
    started: float,
    on_round: OnRound | None = None,
) -> Run:
    for _ in range(RECOVERIES if config.strategy.resumable else 0):
        try:
            return _attempt(config, folder, plan, started, on_round)
        except NodeLost as error:
            console.warn(f"{error} Going on from the last checkpoint, with new nodes.")
        started = time.perf_counter()
        kept: Any = {"runtime": config.runtime, "data": config.data, "held": config.held}
        config = replace(check(config.tree), **kept)
        prepare(config, plan)
    return _attempt(config, folder, plan, started, on_round)


def _attempt(
    config: Config, folder: RunFolder, plan: Plan | None, started: float, on_round: OnRound | None
) -> Run:
    if plan is not None and not folder.plan.exists():
        store_plan(plan, config, folder)
    loop = Loop(config, folder, plan, started)
    progress = loop.progress
    progress.planned = progress.planned or folder.read_config()["rounds"]
    folder.write_goal(config.tree)
    watchers = [console.progress_bar(config.strategy_name, progress.round, config.rounds)]
    if config.tensorboard:
        watchers.append(display.tensorboard_writer(folder, progress.metrics_bytes))
    with ExitStack() as stack:
        callbacks = [stack.enter_context(watcher) for watcher in watchers]
        loop.run(callbacks if on_round is None else [*callbacks, on_round])
    warned = list(loop.federation.warnings)
    loop.federation.warnings.extend(_early_end_warnings(loop, plan))
    with folder.new_results(config.tree) as draft:
        summary, shown = write_results(loop, draft)
    display.show_summary(summary, shown, folder.path, already_warned=warned)
    return Run(folder.path)


def _early_end_warnings(loop: Loop, plan: Plan | None) -> Iterator[str]:
    made = loop.progress.round
    planned = plan.schedule.rounds if plan else loop.progress.planned or 0
    if loop.progress.is_ruined:
        yield (
            f"Training diverged under the attack in round {made:,}, and was ended. The scores are "
            "those of the model before that round."
        )
        return
    if made >= planned or loop.strategy.finished(loop.checkpoint.server):
        return
    ended = f"The run was ended after {made:,} of its {planned:,} planned rounds."
    if plan is not None and plan.own_releases and not plan.protects:
        yield (
            f"{ended} The noise is that of the whole plan. A client's own ε in clients.csv leaves "
            "out any later rounds that were sent before the run stopped."
        )
    elif plan is not None:
        yield f"{ended} The noise and its ε are those of the whole plan."
    elif not loop.strategy.extendable:
        yield f"{ended} The method made its choices for all of them."


@contextmanager
def hiding_overflows(config: Config) -> Iterator[None]:
    """In a release, where NumPy's warning would tell that some row has an extreme value."""
    with ExitStack() as stack:
        if config.is_release:
            stack.enter_context(warnings.catch_warnings(action="ignore", category=RuntimeWarning))
        yield


@contextmanager
def saying_how_to_go_on(config: Config, folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        console.say(f"Stopped. {folder.ways_on(config.strategy.resumable)}")
        raise
    except Exception as error:
        if (cause := explanation(error)) is None:
            for line in folder.about_key():
                console.say(line)
            raise
        if isinstance(error, FileNotFoundError) and not folder.config.exists():
            raise RunError(
                f"{folder.path} was moved or deleted during the run. If it was moved, continue "
                "with `fedsim resume` and its new path."
            ) from error
        raise RunError(f"{cause}\n{folder.ways_on(config.strategy.resumable)}") from error
