"""`fedsim compare`: search each method's grid, run its seeds, and write the table and the page."""

import re
import shutil
import sys
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd

from fedsim.base import console, files, given
from fedsim.base.errors import InputError, RunError, explained
from fedsim.comparisons import folds
from fedsim.comparisons.design import (
    Design,
    config_of,
    design,
    holding_out,
    on_same_rows,
    with_formulas_method,
)
from fedsim.comparisons.running import Job, Outcome, Runner, runner, workers
from fedsim.comparisons.store import Store
from fedsim.comparisons.suitable import with_suitable_methods
from fedsim.config.overrides import Settings, as_words
from fedsim.data.partition import Artificial
from fedsim.engine import notebook
from fedsim.engine.results import Run
from fedsim.engine.training_checks import require_equal_batches
from fedsim.report import scoring
from fedsim.report.standings import Row
from fedsim.report.table import ASIDES, ComparisonTable
from fedsim.runtimes.local import LocalRuntime

VALIDATION_FRACTION = "0.2"  # for a grid, unless the data's own is set


@dataclass(frozen=True)
class Contest:
    """One method in one case, and the points of its grid."""

    label: str
    case: Settings
    candidates: list[Settings]
    fold: Settings = field(default_factory=dict)

    @property
    def title(self) -> str:
        return " ".join([self.label, *as_words(self.case | self.fold)])


@explained()
def compare(overrides: Sequence[str] = (), data: Any = None, model: Any = None) -> pd.DataFrame:
    """Tune and compare methods, and give the table of table.csv. `attrs["folder"]` has the rest.

    Args:
        overrides: The words of `fedsim compare`, as a list or as one string.
        data: As for `fedsim.run`.
        model: As for `fedsim.run`. A module gives all seeds the same first weights.

    Example:
        table = fedsim.compare("strategy=fedavg,scaffold rounds=20", data=by_client, model=net)
    """
    texts = notebook.words_with(overrides, data, model)
    if isinstance(data, pd.DataFrame):
        typed = notebook.keys_of(texts)
        if "data.path" in typed:
            raise InputError("Both data.path and a DataFrame are given. Drop one.")
        if "data" not in typed:
            texts.append("data=csv")
        texts.append("data.path=null")
    with given.using(data, model), notebook.usual_torch_modes():
        plan = design(texts)
        if plan.jobs > 1 and not (data is None and model is None):
            raise InputError("Other processes can't be given `data` or `model`. Drop jobs=.")
        with workers(plan.jobs) as pool:
            return _compare(texts, plan, pool)


def _compare(texts: Sequence[str], plan: Design, pool: Executor | None) -> pd.DataFrame:
    plan = with_formulas_method(holding_out(plan))
    if not plan.methods:
        plan = with_suitable_methods(plan)
    plan.check_size()
    plan = on_same_rows(plan)
    contests = _contests(plan)
    of_data = folds.Folds()
    folded = [_in_folds(plan, contest, of_data) for contest in contests]
    plan.check_size(max(map(len, folded)))
    store = Store(Path(plan.out or f"runs/compare_{_name(plan)}").expanduser().absolute(), texts)
    with files.locked(store.folder / "lock", f"{store.folder} is still running."):
        try:
            every = iter(_rows(plan, store, pool, list(chain(*folded))))
        except KeyboardInterrupt:
            console.say("Stopped. The same command goes on from here.")
            raise
        rows = [folds.joined(list(islice(every, len(each)))) for each in folded]
        if not any(row.runs for row in rows):
            first = next(error for row in rows for error in row.failures)
            kind = InputError if isinstance(first, InputError) else RunError
            raise kind(f"No run finished. {first}")
        table = ComparisonTable(rows, plan.metric, plan.direction)
        store.claim_results()
        _publish(table, store.folder)
    if faults := sum(len(row.faults) for row in rows):
        raise RunError(f"{faults} runs failed, and are missing from the table.")
    numbers = table.numbers()
    numbers.attrs["folder"] = str(store.folder)
    return numbers


def _contests(plan: Design) -> list[Contest]:
    """Each method in each case that differs for it. All their configs are checked."""
    if "result.against" in (plan.metric or "") and any(map(plan.grid, plan.methods)):
        raise InputError(f"metric={plan.metric} is from test rows, so it can't choose in a grid.")
    contests: list[Contest] = []
    for case in plan.cases():
        for label in plan.methods:
            candidates = plan.candidates(label, case)
            own_keys = candidates[0].keys() - plan.methods[label].keys()
            contest = Contest(label, {k: v for k, v in case.items() if k in own_keys}, candidates)
            if contest not in contests:
                for settings in candidates:
                    _check(plan, label, settings)
                contests.append(contest)
    for seed in plan.seeds[1:]:
        config_of(contests[0].candidates[0] | {"seed": seed})
    return contests


def _check(plan: Design, label: str, settings: Settings) -> None:
    try:
        config = config_of(settings | {"seed": plan.seeds[0]})
    except InputError as error:
        raise InputError(f"For {label}: {error}") from None
    if plan.jobs > 1 and not isinstance(config.runtime, LocalRuntime):
        raise InputError("jobs= needs runtime=local, as others have their own nodes.")


def _in_folds(plan: Design, contest: Contest, of_data: folds.Folds) -> list[Contest]:
    candidates = _pinned(plan, contest.candidates)
    return [
        replace(contest, candidates=[each | fold for each in candidates], fold=fold)
        for fold in of_data.of(candidates[0] | {"seed": plan.seeds[0]})
    ]


def _rows(plan: Design, store: Store, pool: Executor | None, contests: list[Contest]) -> list[Row]:
    """First all the grids' trials, and then each winner with all the seeds."""
    trials = [_trials(plan, contest) for contest in contests]
    total = sum(map(len, trials)) + len(contests) * len(plan.seeds)
    with runner(store, pool, plan.jobs, total) as work:
        direction = _try_metric(plan, plan.metric, work, contests) if plan.metric else None
        tried = _grouped(work, trials)
        for group in tried:
            _require_same_batches(group, plan)
        winners = [scoring.best(each, plan.metric, direction) if each else 0 for each in tried]
        finals = [
            [] if isinstance(winner, Exception) else _finals(plan, contest, winner)
            for contest, winner in zip(contests, winners, strict=True)
        ]
        outcomes = _grouped(work, finals)
    _require_same_batches(list(chain(*outcomes)), plan)
    return [_row(plan, *parts) for parts in zip(contests, winners, outcomes, strict=True)]


def _try_metric(plan: Design, name: str, work: Runner, contests: list[Contest]) -> str | None:
    """Its direction. Only a run can tell whether a method gives it, so a few runs go first."""
    firsts = [(_trials(plan, each) or _finals(plan, each, 0))[0] for each in contests]
    by_method = {each.label: job for each, job in zip(contests, firsts, strict=True)}
    outcomes: list[Outcome] = []
    for jobs in (list(by_method.values()), [j for j in firsts if j not in by_method.values()]):
        outcomes += work.ahead(jobs)
        runs = [outcome for outcome in outcomes if isinstance(outcome, Run)]
        if any(scoring.is_given(run, name) for run in runs):
            break
    else:
        if len(runs) == len(outcomes):  # a method that failed may give it with other settings
            raise InputError(f"No method gives metric={name}. {scoring.hint(runs[0], name)}")
    metric = scoring.Metric.of(name, plan.direction, runs)
    metric.require_direction()
    return metric.direction


def _require_same_batches(outcomes: list[Outcome], plan: Design) -> None:
    if runs := [outcome for outcome in outcomes if isinstance(outcome, Run)]:
        warnings = (message for run in runs for message in run.summary["warnings"])
        require_equal_batches(plan.metric or scoring.usual_metric(runs[0]), warnings)


def _grouped(work: Runner, groups: list[list[Job]]) -> list[list[Outcome]]:
    outcomes = iter(work.outcomes([job for group in groups for job in group]))
    return [list(islice(outcomes, len(group))) for group in groups]


def _pinned(plan: Design, candidates: list[Settings]) -> list[Settings]:
    if isinstance(partition := config_of(candidates[0]).partition, Artificial):
        # The split is by client, so all seeds need the same clients.
        pinned = {"partition.seed": plan.seeds[0]} if partition.seed is None else {}
        candidates = [settings | pinned for settings in candidates]
    return list(map(_validated, candidates)) if "validation_" in (plan.metric or "") else candidates


def _trials(plan: Design, contest: Contest) -> list[Job]:
    grid, trials = plan.grid(contest.label), []
    # The winner is then trained on the rows that its trial held out, too.
    from_test_rows = plan.metric is None or "test_" in plan.metric
    for each in contest.candidates if grid else ():
        point = " ".join(as_words({key: each[key] for key in grid}))
        trial = (_validated(each) if from_test_rows else each) | {"seed": plan.seeds[0]}
        trials.append((trial, f"{contest.title}, trying {point}"))
    return trials


def _finals(plan: Design, contest: Contest, winner: int) -> list[Job]:
    settings = contest.candidates[winner]
    return [(settings | {"seed": seed}, f"{contest.title}, seed {seed}") for seed in plan.seeds]


def _row(plan: Design, contest: Contest, winner: int | Exception, outcomes: list[Outcome]) -> Row:
    label, case, candidates = contest.label, contest.case, contest.candidates
    if isinstance(winner, Exception):
        return Row(label, case, failures=[winner])
    grid, settings = plan.grid(label), candidates[winner]
    return Row(
        label,
        case,
        runs=[outcome for outcome in outcomes if isinstance(outcome, Run)],
        failures=[outcome for outcome in outcomes if isinstance(outcome, Exception)],
        chosen={key: settings[key] for key in grid},
        at_edge=[key for key, values in grid.items() if _at_edge(settings[key], values)],
    )


def _validated(settings: Settings) -> Settings:
    """With some of the training rows held out."""
    if config_of(settings).data.validation_fraction:
        return settings
    return settings | {"data.validation_fraction": VALIDATION_FRACTION}


def _at_edge(value: str, values: list[str]) -> bool:
    try:
        numbers = [float(each) for each in values]
    except ValueError:  # names have no edge
        return False
    return float(value) in (min(numbers), max(numbers))


def _name(plan: Design) -> str:
    """The same each time, so that running again finds the earlier runs."""
    fixed = plan.fixed()
    name = (
        fixed.get("experiment")
        or Path(fixed.get("data.path", "").removesuffix("null")).stem
        or fixed.get("data")
    )
    return re.sub(r"[^\w-]+", "_", name or "gapminder").strip("_")


# -- A comparison's results: on the terminal, as tables and as a page.

MOST_PRINTED = 12  # clients


def _publish(table: ComparisonTable, folder: Path) -> None:
    from fedsim.report import latex, page  # they need Matplotlib, which is slow to load

    saved = {
        "table.csv": files.to_csv(table.numbers()),
        "table.tex": latex.for_a_paper(table),
    }
    if by_site := [each.numbers().assign(case=each.case) for each in table.by_site]:
        saved["by_client.csv"] = files.to_csv(pd.concat(by_site))
    for name, text in saved.items():
        files.write_text(folder / name, text)
    _print(table)
    page.write(table, folder / "report.html")
    console.say(f"\nSaved {folder / 'report.html'}, with {', '.join(saved)}", stderr=False)


def _print(table: ComparisonTable) -> None:
    console.say("")
    for verdict in table.verdicts():
        console.say(f"{verdict}\n", "bold", stderr=False)
    shown = table.shown()
    width = sum(max(len(name), shown[name].astype(str).str.len().max()) + 2 for name in shown)
    if sys.stdout.isatty() and width > shutil.get_terminal_size().columns:  # it would break words
        keys = shown.columns[: shown.columns.get_loc(table.metric.name)]
        asides = shown.filter(ASIDES)
        console.show_table(table.title, shown.drop(columns=asides.columns), most_rows=None)
        console.show_table("More about each", shown[keys].join(asides), most_rows=None)
    else:
        console.show_table(table.title, shown, most_rows=None)
    if len(table.by_site) == 1 and len((sites := table.by_site[0]).rows) <= MOST_PRINTED:
        _print_upright(
            f"{table.metric.name} by client, where a small lead may be luck", sites.shown()
        )
        if (shares := sites.shown_shares()) is not None:
            _print_upright(f"The share of {sites.outcome}, observed and predicted", shares)
    for note in table.notes():
        console.say(note, stderr=False)
    for message in table.warnings():
        console.warn(message)


def _print_upright(title: str, by_client: pd.DataFrame) -> None:
    """The longer side goes down, as a terminal is narrow."""
    if len(by_client.columns) > len(by_client) + 1:
        by_client = by_client.iloc[:, 1:].set_axis(by_client.iloc[:, 0]).T.astype(str)
        by_client = by_client.reset_index(names="", allow_duplicates=True)
    console.show_table(title, by_client)
