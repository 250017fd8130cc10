"""`fedsim compare`: search each method's grid, run its seeds, and write the table and the page."""

import re
from collections.abc import Sequence
from concurrent.futures import Executor
from itertools import islice
from pathlib import Path

from fedsim.base import console, files
from fedsim.base.errors import InputError, RunError
from fedsim.compare.design import Design, design
from fedsim.compare.running import Job, Outcome, Runner, runner
from fedsim.compare.store import Store
from fedsim.compare.suitable import with_suitable_methods
from fedsim.compare.workers import workers
from fedsim.config.checking import load_config
from fedsim.config.overrides import Settings, as_words
from fedsim.data.partition import Artificial
from fedsim.engine.results import Run
from fedsim.report import scoring
from fedsim.report.row import Row
from fedsim.report.table import ComparisonTable
from fedsim.runtimes.local import LocalRuntime

VALIDATION_FRACTION = "0.2"  # for a grid, unless the data's own is set

Contest = tuple[str, Settings, list[Settings]]  # a method's label, a case, and its candidates


def compare(texts: Sequence[str]) -> Path:
    """Returns the comparison's folder."""
    plan = design(texts)
    with workers(plan.jobs) as pool:
        return _compare(texts, plan, pool)


def _compare(texts: Sequence[str], plan: Design, pool: Executor | None) -> Path:
    if not plan.methods:
        plan = with_suitable_methods(plan)
    plan.check_size()
    contests = _contests(plan)
    store = Store(Path(plan.out or f"runs/compare_{_name(plan)}").expanduser().absolute())
    with files.locked(store.folder / "lock", f"{store.folder} is still running."):
        try:
            rows = _rows(plan, store, pool, contests)
        except KeyboardInterrupt:
            console.say("Stopped. The same command goes on from here.")
            raise
        failures = [error for row in rows for error in row.failures]
        if not any(row.runs for row in rows):
            kind = InputError if isinstance(failures[0], InputError) else RunError
            raise kind(f"No run finished. {failures[0]}")
        table = ComparisonTable(rows, plan.metric)
        store.claim_results(texts)
        _publish(table, store.folder)
    if failures:
        raise RunError(f"{len(failures)} runs failed, and are missing from the table.")
    return store.folder


def _contests(plan: Design) -> list[Contest]:
    """Each method in each case that differs for it, with its candidates. All are checked."""
    if "result.against" in (plan.metric or "") and any(map(plan.grid, plan.methods)):
        raise InputError(f"metric={plan.metric} is from test rows, so it can't choose in a grid.")
    contests = []
    for case in plan.cases():
        for label in plan.methods:
            candidates = plan.candidates(label, case)
            own_case = {
                k: v
                for k, v in case.items()
                if k in candidates[0].keys() - plan.methods[label].keys()
            }
            if (label, own_case, candidates) not in contests:
                for settings in candidates:
                    try:
                        config = load_config(as_words(settings | {"seed": plan.seeds[0]}))
                    except InputError as error:
                        raise InputError(f"For {label}: {error}") from None
                    if plan.jobs > 1 and not isinstance(config.runtime, LocalRuntime):
                        raise InputError(
                            "jobs= needs runtime=local, as others have their own nodes."
                        )
                contests.append((label, own_case, candidates))
    for seed in plan.seeds[1:]:
        load_config(as_words(contests[0][2][0] | {"seed": seed}))
    return contests


def _rows(plan: Design, store: Store, pool: Executor | None, contests: list[Contest]) -> list[Row]:
    """First all the grids' trials, and then each winner with all the seeds."""
    contests = [(label, case, _pinned(plan, each)) for label, case, each in contests]
    trials = [_trials(plan, *contest) for contest in contests]
    with runner(
        store, pool, plan.jobs, sum(map(len, trials)) + len(contests) * len(plan.seeds)
    ) as work:
        tried = _grouped(work, trials)
        winners = [scoring.best(each, plan.metric) if each else 0 for each in tried]
        finals = [
            []
            if isinstance(winner, Exception)
            else [
                (each[winner] | {"seed": s}, f"{Row(label, case).name}, seed {s}")
                for s in plan.seeds
            ]
            for (label, case, each), winner in zip(contests, winners, strict=True)
        ]
        outcomes = _grouped(work, finals)
    return [_row(plan, *parts) for parts in zip(contests, winners, outcomes, strict=True)]


def _grouped(work: Runner, groups: list[list[Job]]) -> list[list[Outcome]]:
    outcomes = iter(work.outcomes([job for group in groups for job in group]))
    return [list(islice(outcomes, len(group))) for group in groups]


def _pinned(plan: Design, candidates: list[Settings]) -> list[Settings]:
    if isinstance(partition := load_config(as_words(candidates[0])).partition, Artificial):
        # The split is by client, so all seeds need the same clients.
        pinned = {"partition.seed": plan.seeds[0]} if partition.seed is None else {}
        candidates = [settings | pinned for settings in candidates]
    return list(map(_validated, candidates)) if "validation_" in (plan.metric or "") else candidates


def _trials(plan: Design, label: str, case: Settings, candidates: list[Settings]) -> list[Job]:
    grid, trials = plan.grid(label), []
    # The winner is then trained on the rows that its trial held out, too.
    from_test_rows = plan.metric is None or "test_" in plan.metric
    for each in candidates if grid else ():
        point = " ".join(as_words({key: each[key] for key in grid}))
        trial = (_validated(each) if from_test_rows else each) | {"seed": plan.seeds[0]}
        trials.append((trial, f"{Row(label, case).name}, trying {point}"))
    return trials


def _row(plan: Design, contest: Contest, winner: int | Exception, outcomes: list[Outcome]) -> Row:
    label, case, candidates = contest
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
    if load_config(as_words(settings)).data.validation_fraction:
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
    name = fixed.get("experiment") or Path(fixed.get("data.path", "")).stem or fixed.get("data")
    return re.sub(r"[^\w-]+", "_", name or "gapminder").strip("_")


def _publish(table: ComparisonTable, folder: Path) -> None:
    from fedsim.report import page

    files.write_text(folder / "table.csv", files.to_csv(table.numbers()))
    console.say("")
    console.show_table(table.title, table.shown(), most_rows=None)
    for note in table.notes():
        console.say(note, stderr=False)
    for message in table.warnings():
        console.warn(message)
    page.write(table.entries(), folder / "report.html", table.shown(), table.notes(), table.metric)
    console.say(f"\nSaved {folder / 'report.html'} and table.csv", stderr=False)
